"""`owner: container` on the device plugin API. tests/cluster/test_owner.py has the runtime's half."""

import asyncio
import json
import shutil
import signal

import pytest

from hardpoint import Provider
from hardpoint._util.errors import ConfigError
from hardpoint.clients.checkpoint import read_checkpoint
from hardpoint.clients.proto.deviceplugin_pb2 import ContainerAllocateResponse
from hardpoint.config import Source
from tests.dra_kubelet import cdi_devices
from tests.support import eventually, hardpoint, http_get
from tests.usb import plug_usb

STICK = "{usb: [{vendor: 0403, product: 6001, nodes: [{kind: tty, mountPath: /dev/stick}]}]}"
FUSE = "{count: 1000, paths: [{path: /dev/fuse}]}"


def entry(name, group, owner="container"):
    return f"devices: [{{name: {name}, owner: {owner}, groups: [{group}]}}]"


def plug_stick(host, serial, tty):
    return plug_usb(host, f"1-{ord(serial)}", "0403:6001", ord(serial), serial, [f"{tty}/tty/{tty}"])


def replayed(kubelet, agent, pod):
    """The host paths that the CDI names in the kubelet's record lead to; None if one is unknown."""
    (record,) = (each for each in read_checkpoint(kubelet.plugin_directory) if each.pod_uid == f"uid-{pod}")
    names = [each.name for each in ContainerAllocateResponse.FromString(record.alloc_resp).cdi_devices]
    specs = cdi_devices(agent.cdi_dir)
    if not specs.keys() >= set(names):
        return None
    return [node["hostPath"] for name in names for node in specs[name]["deviceNodes"]]


async def test_replicas_share_one_entry_that_is_there_before_they_are_advertised(host, kubelet, start_agent):
    host.plug("/dev/fuse")
    agent = await start_agent("--rescan-interval", "3600", config=entry("fuse", FUSE))
    await kubelet.until_allocatable("devic.es/fuse", 1000)
    ((node,),) = (each["deviceNodes"] for each in cdi_devices(agent.cdi_dir).values())
    assert (node["fileMode"], node["permissions"], "uid" in node) == (0o660, "m", False)
    assert (await kubelet.admit("a", "devic.es/fuse", 2)).host_paths == ("/dev/fuse",)
    assert set(replayed(kubelet, agent, "a")) == {"/dev/fuse"}
    served = json.loads(http_get(agent.port, "/report")[1])["resources"]["devic.es/fuse"]
    assert (served["cdi"], served["containerOwns"], served["otherOwner"]) == (True, True, [])

    host.path("/dev/fuse").chmod(0o640)
    await eventually(lambda: f"'fileMode': {0o640}" in str(cdi_devices(agent.cdi_dir)))
    next(agent.cdi_dir.iterdir()).unlink()
    await eventually(lambda: replayed(kubelet, agent, "a"))


@pytest.mark.parametrize("after", [entry("renamed", STICK), entry("stick", STICK, "host"), "devices: []"])
async def test_a_pods_names_outlive_the_setting_the_agent_and_its_files(host, kubelet, start_agent, after):
    unplug = plug_stick(host, "A", "ttyUSB0")
    agent = await start_agent(config=entry("stick", STICK))
    await kubelet.until_allocatable("devic.es/stick", 1)
    await kubelet.admit("a", "devic.es/stick")
    assert replayed(kubelet, agent, "a") == ["/dev/ttyUSB0"]
    unplug()
    await eventually(lambda: replayed(kubelet, agent, "a") is None)
    plug_stick(host, "A", "ttyUSB1")
    await eventually(lambda: replayed(kubelet, agent, "a") == ["/dev/ttyUSB1"])

    await agent.stop(signal.SIGKILL)
    shutil.rmtree(agent.cdi_dir)
    (agent.state_dir / "hardware.json").unlink(missing_ok=True)
    await start_agent(config=after)
    await eventually(lambda: replayed(kubelet, agent, "a") == ["/dev/ttyUSB1"])
    if "renamed" in after:
        await kubelet.until(lambda: "devic.es/renamed" in kubelet.devices)
        assert kubelet.allocatable("devic.es/renamed") == 0


async def test_a_renamed_entrys_spec_never_names_the_next_stick(host, kubelet, start_agent, tmp_path):
    unplug = plug_stick(host, "A", "ttyUSB0")
    agent = await start_agent(config=entry("stick", STICK))
    await kubelet.until_allocatable("devic.es/stick", 1)
    await kubelet.admit("a", "devic.es/stick")
    (tmp_path / "config.yaml").write_text(entry("renamed", STICK))
    await kubelet.until(lambda: "devic.es/renamed" in kubelet.devices)
    assert replayed(kubelet, agent, "a") == ["/dev/ttyUSB0"]
    unplug()
    plug_stick(host, "B", "ttyUSB0")
    await eventually(lambda: replayed(kubelet, agent, "a") is None)


async def test_devices_are_unhealthy_until_their_spec_can_be_written(host, kubelet, start_agent):
    host.plug("/dev/fuse")
    (blocker := kubelet.root / "cdi").write_text("in the way")
    await start_agent("--rescan-interval", "0.1", config=entry("fuse", FUSE))
    await kubelet.until_allocatable("devic.es/fuse", 0)
    blocker.unlink()
    await kubelet.until_allocatable("devic.es/fuse", 1000)


async def test_cleanup_waits_for_the_holder_and_then_removes_the_spec(host, kubelet, start_agent):
    host.plug("/dev/fuse")
    agent = await start_agent(config=entry("fuse", FUSE))
    await kubelet.until_allocatable("devic.es/fuse", 1000)
    await kubelet.admit("a", "devic.es/fuse")
    await agent.stop()
    flags = ["--host-root", host.root, "--kubelet-root", kubelet.root, "--cdi-dir", agent.cdi_dir]
    flags += ["--plugin-directory", kubelet.plugin_directory, "--state-dir", agent.state_dir]
    assert "held by pod default/a" in (await asyncio.to_thread(hardpoint, "cleanup", *flags)).stderr
    assert cdi_devices(agent.cdi_dir)
    kubelet.delete("a")
    await asyncio.to_thread(hardpoint, "cleanup", *flags)
    assert not list(agent.cdi_dir.iterdir())


def test_every_section_takes_an_owner_so_no_provider_may_have_a_setting_of_that_name():
    class Plain(Provider, frozen=True):
        pass

    def load(text):
        return Source(lambda _: {"plain": Plain}, environ={}).load(text.encode()).providers["plain"]

    assert load("plain: {Owner: Container}").device_owner == "container"
    with pytest.raises(ConfigError, match=r"plain\.owner: .* write host or container"):
        load("plain: {owner: 1000}")
    with pytest.raises(ConfigError, match="unknown key"):
        load("plain: {deviceOwner: container}")
    with pytest.raises(ValueError, match="same name"):

        class Badge(Provider, frozen=True):
            owner: str = "nobody"
