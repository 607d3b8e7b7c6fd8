"""What `hardpoint suggest` prints is a config that serves each device, and only what a pod should have."""

import asyncio

import msgspec
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hardpoint._util.errors import HardpointError
from hardpoint.agent.context import look_now
from hardpoint.agent.report import Report
from hardpoint.cli.suggest import as_config, as_values, ask_node
from hardpoint.config import Source
from hardpoint.providers import installed
from hardpoint.suggest import Suggestion, Suggestions
from hardpoint.suggest.finding import find
from hardpoint.testing import plug, simulate, unplug
from tests.doctor.cluster import LABELS, Cluster
from tests.support import hardpoint, load, scan
from tests.usb import plug_two_radios

USB = "/sys/bus/usb/devices"


def suggested(host, config=""):
    config = load(config, hostRoot=str(host.root))
    return as_config(find(look_now(config).offers, config.options, Source(installed)))


def served(host, text):
    """Each entry's devices, by their files."""
    config = load(text, hostRoot=str(host.root))
    snapshot = look_now(config)
    assert not config.warnings and not snapshot.warnings
    return {
        name.removeprefix("devic.es/"): {each.grant.host_paths for each in offer.resource.devices}
        for name, offer in snapshot.offers.items()
    }


def describe(host, port, interface="", **facts):
    at = host.path(f"{USB}/{port}").resolve()
    for name, value in facts.items():
        (at / name).write_text(f"{value}\n")
    for part, value in zip(("Class", "SubClass", "Protocol"), interface.split(":"), strict=False):
        (at / f"{port}:1.0/bInterface{part}").write_text(f"{value}\n")
    return at / f"{port}:1.0"


def test_the_command_prints_a_config_that_leaves_nothing_to_suggest(host, tmp_path):
    describe(host, plug(host, "10c4:ea60", serial="0001"), product="Sonoff Zigbee 3.0")
    plug(host, "046d:0825", kinds=["video"])
    plug(host, "1a6e:089a", kinds=[])
    for path in ("/dev/fuse", "/dev/net/tun", "/dev/vhost-net"):
        host.plug(path)
    done = hardpoint("suggest", "--host-root", host.root)
    assert (done.returncode, done.stderr) == (0, "")
    assert "limits: {devic.es/sonoff-zigbee-3-0: 1}" in done.stdout
    assert served(host, done.stdout) == {
        "tun": {("/dev/net/tun",)},
        "fuse": {("/dev/fuse",)},
        "vhost-net": {("/dev/vhost-net", "/dev/net/tun")},
        "sonoff-zigbee-3-0": {("/dev/ttyUSB0",)},
        "usb-046d-0825": {("/dev/video0",)},
        "usb-1a6e-089a": {("/dev/bus/usb/001/004",)},
    }
    assert yaml.safe_load(suggested(host, done.stdout)) == {"devices": []}


@pytest.mark.parametrize(("serials", "returns_at"), [("AB", "1-7"), ("AA", "1-1"), (["", ""], "1-1")])
def test_twins_get_an_entry_each_that_survives_a_replug(host, serials, returns_at):
    for serial in serials:
        plug(host, "0403:6001", serial=serial)
    text = suggested(host)
    unplug(host, "1-1")
    plug(host, "1234:5678", port="1-9")  # takes ttyUSB0
    plug(host, "0403:6001", serial=serials[0], port=returns_at)
    assert served(host, text) == {
        "usb-0403-6001": {("/dev/ttyUSB2",)},
        "usb-0403-6001-2": {("/dev/ttyUSB1",)},
    }


def test_a_stick_has_one_path_in_the_container_whatever_the_host_calls_it(host):
    plug(host, "1234:5678")
    describe(host, plug(host, "10c4:ea60"), product="null")
    resource = scan(host, suggested(host), "devices/devic.es/null").resources[0]
    (node,) = resource.devices[0].grant.nodes
    assert (node.host_path, node.container_path) == ("/dev/ttyUSB1", "/dev/serial/null")


def test_a_coral_with_its_firmware_is_the_twin_of_one_without(host):
    plug(host, "1a6e:089a", kinds=[])
    plug(host, "18d1:9302", serial="A", kinds=[])
    assert served(host, suggested(host)) == {
        "usb-1a6e-089a": {("/dev/bus/usb/001/002",)},
        "usb-18d1-9302": {("/dev/bus/usb/001/003",)},
    }


def test_the_rest_of_a_preset_that_is_partly_served(host):
    for name in (
        "dri/renderD128",
        "dri/renderD129",
        "snd/controlC0",
        "snd/controlC1",
        "snd/pcmC1D0p",
        "video9",
    ):
        host.plug(f"/dev/{name}")
    plug(host, "046d:0825", kinds=["video"])
    text = suggested(host, "devices: [{name: a, path: /dev/dri/renderD128}, {name: b, path: /dev/snd/*C0}]")
    assert served(host, text) == {
        "renderd129": {("/dev/dri/renderD129",)},
        "video9": {("/dev/video9",)},
        "usb-046d-0825": {("/dev/video0",)},
    }
    assert "/dev/snd/controlC1 has several files" in text


def test_with_dra_the_snippet_is_a_claims(host):
    host.plug("/dev/fuse")
    text = suggested(host, "api: dra")
    assert "deviceClassName: fuse.devic.es" in text and "limits" not in text


def test_what_the_node_needs_is_left_out(host):
    describe(host, plug(host, "0001:0001", kinds=[]), "08:06:50")
    describe(host, plug(host, "0001:0002", kinds=[]), bDeviceClass="09")
    describe(host, plug(host, "0001:0003", kinds=["hidraw"]), "03:01:01")
    (describe(host, plug(host, "0001:0004", kinds=[]), "ff:ff:00") / "net/eth0").mkdir(parents=True)
    plug(host, "0001:0005")
    (describe(host, plug(host, "0001:0006", kinds=[]), "ff:00:00") / "host3").mkdir()
    keys = describe(host, plug(host, "0001:0007", kinds=["hidraw"]), "03:00:00")
    (keys := keys / "0003:0001:0007.0001/input/input9/capabilities").mkdir(parents=True)
    (keys / "key").write_text("1000000000007 ff9f207ac14057ff febeffdfffefffff fffffffffffffffe\n")
    (describe(host, plug(host, "0001:0008", kinds=[]), "ff:01:01") / "bluetooth/hci0").mkdir(parents=True)
    for name, kind in (("ttyS0", 4), ("ttyS1", 4), ("ttyS2", 0)):
        host.write(f"/sys/class/tty/{name}/type", kind)
        host.plug(f"/dev/{name}")
    host.write("/sys/class/tty/console/active", "ttyS0 ttyUSB0")
    host.plug("/dev/sda")
    text = suggested(host)
    assert served(host, text) == {"ttys1": {("/dev/ttyS1",)}}
    assert text.count("is a disk") == text.count("is a console") == text.count("is a keyboard") == 2


def test_each_interface_of_a_stick_gets_an_entry_that_recovers(host):
    plug_two_radios(host)
    text = suggested(host)
    assert served(host, text) == {
        "usb-10c4-8a2a-if0": {("/dev/ttyUSB0",)},
        "usb-10c4-8a2a-if1": {("/dev/ttyUSB1",)},
    }
    assert [entry["recovery"] for entry in yaml.safe_load(text)["devices"]] == ["restart"] * 2
    rest = suggested(host, "devices: [{name: a, usb: '10c4:8a2a', interface: 0}]")
    assert list(served(host, rest).values()) == [{("/dev/ttyUSB1",)}]


@pytest.mark.parametrize(("descriptor", "kind"), [(b"\x05\x84\x09\x04", "bus"), (b"\x06\xd0\xf1", "hidraw")])
def test_a_ups_is_opened_through_libusb(host, descriptor, kind):
    interface = describe(host, plug(host, "051d:0002", kinds=["hidraw"]), "03:00:00")
    (next(interface.glob("0003:*")) / "report_descriptor").write_bytes(descriptor)
    assert yaml.safe_load(suggested(host))["devices"][0]["kind"] == kind


def test_accelerators_are_suggested_or_named(host):
    for name in ("apex_0", "apex_1", "accel/accel0", "kfd", "dri/renderD128", "nvidia0"):
        host.plug(f"/dev/{name}")
    host.directory("/sys/bus/pci/drivers/amdgpu")
    host.link("/sys/class/drm/renderD128/device/driver", "/sys/bus/pci/drivers/amdgpu")
    host.write("/sys/bus/pci/devices/0000:3b:00.0/class", "0x120000")
    text = suggested(host, "devices: [render]")
    assert served(host, text) == {
        "npu": {("/dev/accel/accel0",)},
        "coral": {("/dev/apex_0",), ("/dev/apex_1",)},
        "rocm": {("/dev/dri/renderD128", "/dev/kfd")},
    }
    assert "NVIDIA" in text and "0000:3b:00.0 is an accelerator with no driver" in text


def test_an_accelerator_that_has_an_entry_is_not_also_left_out(host):
    for name in ("hailo0", "h1x-0", "memx0", "memx0_feature"):
        host.plug(f"/dev/{name}")
    for slot, driver in enumerate(("hailo", "memx_pcie_ai_chip")):
        host.directory(f"/sys/bus/pci/drivers/{driver}")
        host.write(f"/sys/bus/pci/devices/0000:0{slot}:00.0/class", "0x0b4000")
        host.link(f"/sys/bus/pci/devices/0000:0{slot}:00.0/driver", f"/sys/bus/pci/drivers/{driver}")
    text = suggested(host)
    assert served(host, text) == {
        "hailo": {("/dev/hailo0",)},
        "hailo-2": {("/dev/h1x-0",)},
        "memryx": {("/dev/memx0", "/dev/memx0_feature")},
    }
    assert "Left out" not in text


def test_a_function_that_a_pci_entry_serves_is_not_left_out(host):
    simulate(host.root, "pci")
    assert "0000:da:00.0 is an accelerator" in suggested(host)
    entry = "{name: a, deviceType: accelerator, selectors: [{pciAddresses: ['0000:da:00.0']}]}"
    assert "0000:da:00.0" not in suggested(host, f"pci: [{entry}]")


def test_values_keep_the_entries_that_helm_would_otherwise_drop(host, tmp_path):
    plug(host, "0403:6001", serial="0012")
    host.plug("/dev/fuse")
    host.plug("/dev/kvm")
    config = tmp_path / "config.yaml"
    stick = '{name: a, usb: "0403:6001:0012", count: 2, env: {NOTE: "😀: on\\n# 0403", ID: 0403}}'
    config.write_text(f"devices: [fuse, {stick}]")
    printed = hardpoint("suggest", "--host-root", host.root, "--config", config, "-o", "values").stdout
    assert yaml.safe_load(printed)["config"]["devices"] == [
        "fuse",
        {"name": "a", "usb": "0403:6001:0012", "count": "2", "env": {"NOTE": "😀: on\n# 0403", "ID": "0403"}},
        "kvm",
    ]


def test_a_name_that_is_taken_is_not_suggested_again(host):
    host.plug("/dev/fuse")
    host.plug("/dev/other")
    text = suggested(host, "devices: [{name: fuse, path: /dev/other}]")
    assert served(host, text) == {"fuse-2": {("/dev/fuse",)}}


AWKWARD = st.lists(
    st.sampled_from(
        ["\n  - kvm\n", "\r", "\x85", "\u2028", "\x1b", "#", '"', "\\", ": ", "*", "é", "😀", "a", " "]
    ),
    max_size=5,
).map("".join)


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(AWKWARD, AWKWARD)
def test_a_devices_own_strings_stay_text(host, product, serial):
    describe(host, plug(host, "0403:6001"), product=product, manufacturer=product, serial=serial)
    try:
        assert list(served(host, suggested(host)).values()) == [{("/dev/ttyUSB0",)}]
    finally:
        unplug(host, "1-1")


class Agents(Cluster):
    async def get(self, path, headers=None, /, **params):
        if path.endswith("/suggestions"):
            return msgspec.to_builtins(Suggestions("devic.es", self.entries[path.split("/")[-3]]))
        return await super().get(path, **params)


def test_from_a_laptop_what_any_agent_of_the_node_serves_is_left_out():
    cluster, kvm, tun = Agents(), Suggestion("kvm", "/dev/kvm"), Suggestion("tun", "/dev/net/tun")
    cluster.node("a", report=Report())
    cluster.compat_agent("old", "a", "generic")
    cluster.entries = {"agent-a:8080": [kvm, tun], "old:8080": [tun]}
    assert asyncio.run(ask_node(cluster, "", "")).found.entries == [tun]
    cluster.node("b")
    assert asyncio.run(ask_node(cluster, "a", "")).found.entries == [tun]
    with pytest.raises(HardpointError, match="--node: a, b"):
        asyncio.run(ask_node(cluster, "", ""))


def test_from_a_laptop_the_values_are_those_of_the_nodes_pool():
    cluster = Agents()
    cluster.node("a", report=Report())
    cluster.objects["pods"][0]["metadata"]["labels"] = LABELS | {"hardpoint/pool": "edge"}
    cluster.entries = {"agent-a:8080": [Suggestion("kvm", "/dev/kvm")]}
    printed = as_values(*asyncio.run(ask_node(cluster, "a", "")))
    assert yaml.safe_load(printed) == {"pools": {"edge": {"config": {"devices": ["kvm"]}}}}


def test_virtual_functions_that_no_entry_serves_are_named(host):
    simulate(host.root, "pci")
    assert "need a `pci` entry" in suggested(host)
    assert "need a `pci` entry" not in suggested(
        host, "pci: [{name: all, selectors: [{pfNames: [ens2f0, ens3f0]}]}]"
    )
