"""How long a container's start waits for its port. The ports are veth links, whose carrier comes at once."""

import asyncio
import contextlib
import json
import statistics
import subprocess

from benchmarks.measuring import print_table, rounded, scratch, timed
from hardpoint.testing import AgentProcess, Kubelet, SimulatedHost
from tests.cluster.ports_rig import NIC, rigged
from tests.support import HARDPOINT

PLUGINS = "/usr/lib/cni"
SANDBOX_SECONDS = 0.4  # from a pod's admission to its container's start, as on the real cluster
ROUTES = "routes: [{dst: 239.0.0.0/8}, {dst: 10.9.0.0/16, gw: 192.0.2.254}]"
CASES = {
    "A move with an address": ("192.0.2.7/24", ""),
    "With an address, a name, an MTU and two routes": ("192.0.2.7/24", f"name: feed0, mtu: 9000, {ROUTES}"),
    "The same, with the address from host-local": (
        "",
        f"name: feed0, mtu: 9000, {ROUTES}, ipam: {{type: host-local, subnet: 192.0.2.0/24, dataDir: DATA}}",
    ),
}


@contextlib.asynccontextmanager
async def _node(network="", mode="exclusive"):
    """With one port."""
    with scratch() as directory:
        host, config = SimulatedHost(directory / "host"), directory / "config.yaml"
        network = network.replace("DATA", str(directory))
        count = "" if mode == "exclusive" else "count: 1, "
        config.write_text(f"onload: {{mode: {mode}, {count}exclude: [ens1f1], network: {{{network}}}}}")
        async with Kubelet(directory) as kubelet, rigged(host, kubelet, None) as rig:
            await rig.configure("link set ens1f0 up")
            flags = "--config", config, "--cni-bin-dir", PLUGINS
            command = [*rig.node.prefix, *HARDPOINT, "agent"]
            async with AgentProcess(host, kubelet, *flags, command=command) as rig.agent:
                await kubelet.until_allocatable(NIC, 1)
                yield rig


async def _move(address, network, rounds):
    samples = []
    async with _node(network) as rig:
        for _ in range(rounds):
            await asyncio.sleep(1.5)  # past the scans that follow a return
            with contextlib.closing(rig.schedule("trader", address)):
                await asyncio.sleep(SANDBOX_SECONDS)
                with timed(samples):
                    await rig.start_container()
                rig.delete("trader")
                await rig.returned()
    return samples


async def _child(rounds):
    """hardpoint and the macvlan CNI plugin take turns. Each makes a link with a lease from host-local."""
    ours, theirs = [], []
    async with _node("ipam: {type: host-local, subnet: 192.0.2.0/25, dataDir: DATA}", "macvlan") as rig:
        (child,) = rig.kubelet.devices[NIC]
        ipam = {"type": "host-local", "subnet": "192.0.2.128/25", "dataDir": str(rig.kubelet.root)}
        config = {"cniVersion": "0.4.0", "name": "peer", "type": "macvlan", "master": "ens1f0", "ipam": ipam}
        for number in range(rounds):
            await asyncio.sleep(1.5)
            with contextlib.closing(rig.schedule("trader", "", [child])):
                await asyncio.sleep(SANDBOX_SECONDS)
                with timed(ours):
                    await rig.start_container(child)
                rig.delete("trader")
                await rig.returned()
            await asyncio.sleep(1.5)
            with contextlib.closing(rig.namespace()) as pod, rig.node.entered():
                call = {"COMMAND": "ADD", "CONTAINERID": f"c{number}", "NETNS": pod.path, "IFNAME": "net1"}
                environment = {f"CNI_{key}": value for key, value in (call | {"PATH": PLUGINS}).items()}
                with timed(theirs):
                    how = {"input": json.dumps(config), "env": environment, "text": True}
                    subprocess.run([f"{PLUGINS}/macvlan"], capture_output=True, check=True, **how)
    return {
        "A macvlan link with a lease from host-local": ours,
        "The same from the macvlan CNI plugin": theirs,
    }


async def _pull_cable(rounds):
    samples = []
    async with _node() as rig:
        rig.schedule("trader")
        await rig.start_container()
        for number in range(rounds):
            await asyncio.sleep(1.5 + number / rounds / 2)  # at each point between two looks
            with timed(samples):
                rig.far.ip("link set far0 down")
                await rig.kubelet.until_allocatable(NIC, 0)
            rig.far.ip("link set far0 up")
            await rig.kubelet.until_allocatable(NIC, 1)
    return samples


async def run(rounds):
    results = {name: await _move(*case, rounds) for name, case in CASES.items()}
    results |= await _child(rounds)
    results["A held port's carrier lost, to the kubelet told"] = await _pull_cable(rounds)
    rows = [[name, rounded(statistics.median(each)), rounded(max(each))] for name, each in results.items()]
    print_table(["", "Median (ms)", "Slowest (ms)"], rows)
