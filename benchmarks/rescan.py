"""How a rescan grows with the number of devices."""

import asyncio
import contextlib
import os
import statistics
import time

from benchmarks.busy_node import SOCKETS, busy_node
from benchmarks.measuring import print_table, resident_mib, rounded, scratch, timed
from hardpoint import Held, Host
from hardpoint.config import Source
from hardpoint.providers import installed
from hardpoint.sources.validation import well_formed
from hardpoint.testing import AgentProcess, Kubelet, pci_host, simulate
from tests.support import MALLOC

RESOURCE = "devic.es/widget"
CONFIG = "devices: [{name: widget, groups: [{paths: [{path: /dev/widget*}]}]}]"
CARDS, VFS = 8, 128
ONE_ENTRY = 'pci: [{name: vf, selectors: [{vendors: ["8086"], devices: ["1889"], drivers: [%s]}]}]'
BY_CARD = "pci:" + "".join(f"\n- {{name: vf{n}, selectors: [{{pfNames: [ens{n}]}}]}}" for n in range(CARDS))


@contextlib.asynccontextmanager
async def serving_widgets(count):
    """Gives the host, the kubelet and the agent's PID, once the kubelet has that many device files."""
    with scratch() as directory:
        host = simulate(directory / "host")
        host.write("/config.yaml", CONFIG)
        for number in range(count):
            host.plug(f"/dev/widget{number}")
        flags = "--config", host.path("/config.yaml")
        async with Kubelet(directory) as kubelet, AgentProcess(host, kubelet, *flags, env=MALLOC) as agent:
            await kubelet.until_allocatable(RESOURCE, count)
            yield host, kubelet, agent.process.pid


async def _measure(count, rounds):
    samples = []
    async with serving_widgets(count) as (host, kubelet, pid):
        for number in range(count, count + rounds):
            await asyncio.sleep(1.5)  # past the second look that follows every change
            with timed(samples):
                host.plug(f"/dev/widget{number}")
                await kubelet.until_allocatable(RESOURCE, number + 1)
        median = statistics.median(samples)
        return [f"{count:,}", *map(rounded, (median, median / count * 1000, resident_mib(pid)))]


def _rescan_functions(host, config, rounds):
    """All that the entries' threads do for one rescan, one after the other."""
    providers = Source(installed, "config.yaml", environ={}).load(config.encode()).providers
    scans, cpu, wall = dict.fromkeys(key for key in providers if key.startswith("pci/")), [], []
    for _ in range(rounds + 1):
        began = time.thread_time()
        with timed(wall):
            for key, before in scans.items():
                seen = Host(host.root)
                scans[key] = well_formed(providers[key].scan(seen, Held(known=True)), seen, before)
                assert before in (None, scans[key])
        cpu.append((time.thread_time() - began) * 1000)
    healthy = [device for scan in scans.values() for device in scan.resources[0].devices if device.healthy]
    assert len(healthy) == CARDS * VFS
    return len(scans), *(rounded(statistics.median(samples[1:])) for samples in (cpu, wall))


def _functions(rounds):
    for driver in ("iavf", "vfio-pci"):
        with scratch() as directory:
            host = simulate(directory)
            for number in range(CARDS):
                pci_host.plug_card(host, address := f"0000:{0x10 + number * 0x20:02x}:00.0", f"ens{number}")
                pci_host.make_vfs(host, address, [driver] * VFS)
            for config in (ONE_ENTRY % driver, BY_CARD):
                yield driver, *_rescan_functions(host, config, rounds)
            if driver == "iavf" and os.geteuid() == 0:
                cards = [[f"ens{card}v{number}" for number in range(VFS)] for card in range(CARDS)]
                with busy_node(host, cards):
                    for config in (ONE_ENTRY % driver, BY_CARD):
                        yield f"{driver}, with {SOCKETS:,} sockets", *_rescan_functions(host, config, rounds)


async def run(rounds):
    headers = [f"Driver of {CARDS} x {VFS} virtual functions", "Entries", "Rescan, CPU (ms)", "Elapsed (ms)"]
    print_table(headers, list(_functions(rounds)))
    rows = [await _measure(count, rounds) for count in (1_000, 10_000)]
    print_table(
        ["Device files", "Plugged in, to the kubelet told (ms)", "For each device (µs)", "Resident (MiB)"],
        rows,
    )
