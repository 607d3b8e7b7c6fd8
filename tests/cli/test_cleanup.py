"""`hardpoint cleanup` after a real agent. The chart's cluster test runs it against the real kubelet."""

import asyncio
import fcntl
import signal

import pytest

from hardpoint.testing import AgentProcess, simulate
from tests.fake_api import NODE, NODES, SLICES, FakeApi
from tests.support import HARDPOINT, eventually, hardpoint, http_get
from tests.usb import plug_usb

NITRO = "aws.ec2.nitro/nitro_enclaves"
CONFIG = """
sgx: {dcapInfraResources: true}
devices:
  - {name: stick, groups: [{usb: [{vendor: 0403, product: 6001, nodes: [{kind: tty, mountPath: /dev/s}]}]}]}
  - {name: fuse, api: dra, groups: [{paths: [{path: /dev/fuse}]}]}
"""


@pytest.fixture
def api(tmp_path):
    with FakeApi(tmp_path) as server:
        metadata = {"name": NODE, "labels": {"theirs": "1"}, "annotations": {"theirs": "1"}}
        status = {"capacity": {"example.com/theirs": "0"}, "allocatable": {"example.com/theirs": "0"}}
        server.put(NODES, {"metadata": metadata, "spec": {}, "status": status})
        yield server


@pytest.fixture
def cleanup(host, kubelet, api):
    simulate(host.root, "nitro", "sgx")
    host.plug("/dev/fuse")
    plug_usb(host, "1-1", "0403:6001", 5, "A1", ["ttyUSB0/tty/ttyUSB0"])
    host.write("/config.yaml", CONFIG)
    for path in ("cdi/theirs.yaml", "plugins_registry/theirs", "plugins/theirs"):
        (kubelet.root / path).parent.mkdir(exist_ok=True)
        (kubelet.root / path).write_text("theirs")
    places = {
        "plugin-directory": "device-plugins",
        "kubelet-root": "",
        "state-dir": "hardpoint",
        "cdi-dir": "cdi",
    }
    flags = [f"--{flag}={kubelet.root / path}" for flag, path in places.items()]
    flags += ["--host-root", host.root, "--config", host.path("/config.yaml"), *api.flags]
    return lambda *more: asyncio.to_thread(hardpoint, "cleanup", *flags, *more)


async def serve(host, kubelet, api, start_agent):
    agent = await start_agent("--config", host.path("/config.yaml"), *api.flags)
    await kubelet.until(lambda: all(map(kubelet.allocatable, (NITRO, "devic.es/stick", "sgx.intel.com/qe"))))
    await kubelet.until_allocatable("sgx.intel.com/registration", 1)
    await eventually(lambda: "sgx.intel.com/epc" in node(api)["status"]["capacity"])
    return agent


def node(api):
    return api.objects(NODES)[NODE]


def everything(kubelet, api):
    facts = [node(api)["metadata"][key] for key in ("labels", "annotations")], node(api)["status"]
    return (
        sorted({*kubelet.root.rglob("*")} - {kubelet.plugin_directory / "kubelet_internal_checkpoint"}),
        facts,
        api.objects(SLICES),
    )


async def test_it_refuses_until_it_is_safe_and_then_removes_only_its_own(
    host, kubelet, api, cleanup, start_agent
):
    before = everything(kubelet, api)
    agent = await serve(host, kubelet, api, start_agent)
    await kubelet.admit("busy", NITRO)
    assert "an agent still serves" in (await cleanup()).stderr
    await agent.stop(signal.SIGKILL)
    api.put(SLICES, {"metadata": {"name": "left"}, "spec": {"driver": "dra.hardpoint", "nodeName": NODE}})
    zeroed = node(api)
    for amounts in zeroed["status"].values():
        # The kubelet leaves these at 0: what the agent served, and what an earlier config did.
        earlier = ["solarflare/smartNIC", "solarflare/orders", "devic.es/old"]
        amounts |= dict.fromkeys([*kubelet.devices, *earlier], "0")
    zeroed["metadata"]["annotations"]["cordon.hardpoint/spoilt"] = "{"
    (agent.state_dir / "cordons.json").write_text('{"version": 1, "records": {}}')
    api.put(NODES, zeroed)
    left = everything(kubelet, api)

    refused = await cleanup()
    assert (refused.returncode, f"pod default/busy ({NITRO}); drain" in refused.stderr) == (1, True)
    kubelet.delete("busy")
    planned = await cleanup("--dry-run")
    assert everything(kubelet, api) == left

    done = await cleanup()
    assert (done.returncode, done.stderr) == (0, "")
    assert everything(kubelet, api) == before
    assert [line.split(maxsplit=2)[2] for line in planned.stdout.splitlines()[:-1]] == [
        line.split(maxsplit=1)[1] for line in done.stdout.splitlines()[:-1]
    ]
    assert (await cleanup()).stdout == "This node is clean.\n"


async def test_a_resource_goes_whatever_an_earlier_config_called_it(host, kubelet, api, cleanup, start_agent):
    def kubelet_lists(capacity, allocatable):
        listed = node(api)
        # The agent has put its other resources there too.
        for name in {old, *kubelet.devices} & {old, *listed["status"]["capacity"]}:
            listed["status"]["capacity"][name], listed["status"]["allocatable"][name] = capacity, allocatable
        api.put(NODES, listed)

    old, before = "example.com/fuse", everything(kubelet, api)[1]
    kubelet_lists("1", "1")
    entry = "{name: fuse, domain: example.com, groups: [{paths: [{path: /dev/fuse}]}]}"
    agent = await start_agent(*api.flags, config=f"devices: [{entry}]")
    await eventually(lambda: old in str(node(api)["metadata"]["annotations"]))
    await agent.stop()
    kubelet_lists("1", "0")
    planned = await cleanup("--dry-run")
    cleaning = asyncio.create_task(cleanup())
    await eventually(lambda: node(api)["metadata"]["labels"] == {"theirs": "1"})
    kubelet_lists("0", "0")
    done = await cleaning
    assert (done.returncode, everything(kubelet, api)[1]) == (0, before)
    for said in (planned.stdout, done.stdout):
        assert (said.count(f"capacity {old}"), said.count("annotation hardpoint/published")) == (1, 1)


async def test_it_refuses_when_the_kubelet_cannot_say_who_holds_devices(kubelet, cleanup):
    await kubelet.stop()
    done = await cleanup()
    assert (done.returncode, "cannot tell whether pods hold devices" in done.stderr) == (1, True)


async def test_a_file_that_is_not_its_own_keeps_the_state_directory(kubelet, cleanup):
    notes = kubelet.root / "hardpoint" / "notes.txt"
    notes.parent.mkdir()
    notes.write_text("mine")
    assert ((await cleanup()).returncode, notes.read_text()) == (0, "mine")


async def test_a_held_link_is_kept_though_its_resource_has_left_the_config(
    host, kubelet, api, cleanup, start_agent
):
    agent = await serve(host, kubelet, api, start_agent)
    await kubelet.admit("busy", "devic.es/stick")
    await agent.stop()
    host.write("/config.yaml", "")
    done = await cleanup()
    assert (done.returncode, "pod default/busy (devic.es/stick)" in done.stderr) == (1, True)


async def test_its_files_for_multus_go_whatever_the_config_says_now(host, kubelet, cleanup, start_agent):
    simulate(host.root, "pci")
    agent = await start_agent(config="pci: [{name: intel.com/fast, selectors: [{drivers: [iavf]}]}]")
    await kubelet.until_allocatable("intel.com/fast", 4)
    await kubelet.admit("busy", "intel.com/fast")
    await agent.stop()
    directory = host.path("/var/run/k8s.cni.cncf.io/devinfo/dp")
    files = sorted(directory.iterdir())
    theirs = files[1]
    theirs.write_text('{"type":"pci","version":"1.1.0","pci":{"pci-address":"0000:18:01.1"}}')
    assert ((await cleanup()).returncode, sorted(directory.iterdir())) == (1, files)
    kubelet.delete("busy")
    assert ((await cleanup()).returncode, list(directory.iterdir())) == (0, [theirs])


async def test_a_killed_installers_build_goes_but_not_what_it_links_to(kubelet, cleanup, tmp_path):
    header = tmp_path / "kernel" / "version.h"
    header.parent.mkdir()
    header.write_text("theirs")
    state = kubelet.root / "hardpoint"
    source = state / "onload-build" / "source"
    source.mkdir(parents=True)
    (source / "kernel").symlink_to(header.parent)
    assert f"would remove {source.parent}" in (await cleanup("--dry-run")).stdout
    assert source.exists()
    assert ((await cleanup()).returncode, state.exists(), header.read_text()) == (0, False, "theirs")


async def test_the_installers_files_go_once_it_has_ended(kubelet, cleanup):
    state = kubelet.root / "hardpoint"
    state.mkdir()
    (state / "onload-install.log").touch()
    with (state / "onload-installer.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "`hardpoint onload` is running" in (await cleanup()).stderr
    assert ((await cleanup()).returncode, state.exists()) == (0, False)


async def test_with_stay_it_turns_ready_once_the_holder_has_gone(host, kubelet, api, cleanup):
    kubelet.pods["busy"] = {NITRO: ["nitro_enclaves_0"]}
    async with AgentProcess(host, kubelet, "--stay", *api.flags, command=[*HARDPOINT, "cleanup"]) as process:
        await eventually(lambda: "default/busy" in http_get(process.port, "/readyz")[1])
        flags = "--host-root", host.root, "--listen", f"127.0.0.1:{process.port}"
        said = (await asyncio.to_thread(hardpoint, "doctor", *flags)).stdout
        assert "cleanup: runs in place of the agent" in said and "default/busy" in said
        assert said.endswith("0 failures, 1 warning\n")
        kubelet.delete("busy")
        await eventually(lambda: http_get(process.port, "/readyz")[0] == 200)
        assert await process.stop() == 0
