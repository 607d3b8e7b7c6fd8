import os

import pytest

from hardpoint import DeviceNode, Grant, Mount
from hardpoint.api.model import GrantConflictError, merge
from tests.support import scan
from tests.usb import plug_usb


def found(host, *groups):
    return scan(host, f"devices: [{{name: thing, groups: [{', '.join(groups)}]}}]")


def devices(host, *groups):
    return found(host, *groups).resources[0].devices


def plug(host, *names):
    for name in names:
        host.plug(f"/dev/{name}")


@pytest.mark.parametrize(
    ("paths", "units"),
    [
        ("{path: /dev/a*}", "a1 a2 a3"),
        ("{path: /dev/a*}, {path: /dev/b*}", "a1+b1 a2+b2"),
        ("{path: /dev/a*}, {path: /dev/b*, limit: 2}", "a1+b1 a2+b2 a3+b1"),
        ("{path: /dev/a*, limit: 5}", "a1 a2 a3"),
        ("{path: /dev/a*}, {path: /dev/ctl, optional: true}", "a1+ctl"),
        ("{path: /dev/a*}, {path: /dev/x}", ""),
        ("{path: /dev/a*}, {path: /dev/x, optional: true}", "a1 a2 a3"),
        ("{path: /dev/x, optional: true}", ""),
        ("{path: '/dev/a[!1]'}", "a1"),
        ("{path: '/dev/a[^1]'}", "a2 a3"),
        ("{path: ' //dev/../dev//ctl/ '}", "ctl"),
    ],
)
def test_matching_and_zipping(host, paths, units):
    plug(host, "a1", "a2", "a3", "b1", "b2", "ctl")
    listed = devices(host, f"{{paths: [{paths}]}}")
    assert " ".join("+".join(each.grant.host_paths) for each in listed).replace("/dev/", "") == units


@pytest.mark.parametrize(
    ("group", "ids"),
    [
        (
            "{count: 2, paths: [{path: /dev/fuse, mountPath: /x}]}",
            ["a68db766f638034740111848aafee2d2dcd6b642", "e599ef874758d327fa12ad6d44bcd43b1af19dfb"],
        ),
        (
            "{paths: [{path: /dev/snd/controlC0}, {path: /dev/snd/pcm*}]}",
            ["8e312365c4c43caed695c0e3bad2b52cb3dd6fa4"],
        ),
        ("{count: 0, paths: [{path: /dev/dri/}]}", ["468699806ad15bf9586c732e17f26930004195fe"]),
        ("{usb: [{vendor: 0403, product: 6001}]}", ["b2ec54a5efda0370096e2d20258d35c2319b5634"]),
        ("{usb: [{vendor: 1E10, product: 0x4e8}]}", ["72e5a9b7640eb38e62b90083dd2224c509fa1d46"]),
    ],
)
def test_ids_are_generic_device_plugins(host, group, ids):
    plug(host, "fuse", "snd/controlC0", "snd/pcmC0D0c", "dri/card0")
    plug_usb(host, "3-1", "0403:6001", 14, bus=3)
    plug_usb(host, "1-1", "1e10:04e8", 5)
    plug_usb(host, "1-2", "1e10:04e8", 4)
    assert [device.id for device in devices(host, group)] == ids


def test_grants(host):
    plug(host, "ttyUSB1", "fuse")
    host.directory("/run/udev")
    (device,) = devices(
        host,
        "{paths: [{path: /dev/ttyUSB*, mountpath: /dev/serial/}, {path: /dev/fuse, permissions: r},"
        " {path: /run/udev, type: Mount, READONLY: yes, mountPath: /udev}]}",
    )
    assert device.grant.nodes == (
        DeviceNode("/dev/ttyUSB1", "/dev/serial/ttyUSB1", "mrw"),
        DeviceNode("/dev/fuse", "", "r"),
    )
    assert device.grant.mounts == (Mount("/run/udev", "/udev", read_only=True),)


def test_copies_merge_and_a_collision_names_both_paths(host):
    plug(host, "a1", "a2")
    (resource,) = found(host, "{count: 2, paths: [{path: /dev/a*, mountPath: /dev/a}]}").resources
    assert resource.grant(resource.devices[:2]).host_paths == ("/dev/a1",)
    with pytest.raises(GrantConflictError, match=r"(?=.*/dev/a1)(?=.*/dev/a2)"):
        resource.grant(resource.devices)


def test_the_later_of_two_equal_groups_wins(host):
    plug(host, "a")
    (device,) = devices(host, "{paths: [{path: /dev/a}]}", "{paths: [{path: /dev/a, mountPath: /b}]}")
    assert device.grant.nodes[0].target == "/b"


def test_symlinks_keep_their_name_and_dangling_ones_are_not_healthy(host):
    plug(host, "ttyUSB0")
    host.link("/dev/by-id/alive", "/dev/ttyUSB0")
    host.link("/dev/by-id/dead", "/dev/ttyUSB1")
    listed = devices(host, "{paths: [{path: /dev/by-id/*}]}")
    assert [(each.grant.host_paths, each.healthy) for each in listed] == [
        (("/dev/by-id/alive",), True),
        (("/dev/by-id/dead",), False),
    ]
    assert devices(host, "{paths: [{path: /dev/by-id/dead}]}") == []


def test_a_name_that_is_not_utf8_is_unhealthy_and_printable(host):
    host.plug(os.fsdecode(b"/dev/odd\xff"))
    (device,) = devices(host, "{paths: [{path: /dev/odd*}]}")
    assert b"not valid UTF-8" in device.problem.encode()


def test_an_empty_group_says_what_emptied_it(host):
    plug(host, "fuse")
    result = found(
        host, "{paths: [{path: /dev/gone}, {path: /dev/fuse}]}", "{usb: [{vendor: 1, product: 2}]}"
    )
    assert result.resources[0].devices == []
    assert result.missing == {"devic.es/thing": "nothing matches /dev/gone; no USB device 0001:0002"}


def test_usb_serials_are_the_characters_typed_and_only_the_bus_node_is_granted(host):
    plug_usb(host, "1-1", "1209:0001", 5, "00000010", ["input/input7/event4"])
    plug_usb(host, "1-2", "1209:0001", 6, "8")
    (device,) = devices(host, "{usb: [{vendor: 1209, product: 1, serial: 00000010}]}")
    assert device.grant.nodes == (DeviceNode("/dev/bus/usb/001/005", permissions="rw", moves=True),)
    assert device.attributes == {"usbVendor": "1209", "usbProduct": "0001", "usbSerial": "00000010"}


STICK = "{usb: [{vendor: 0403, product: 6001, nodes: [{kind: %s, mountPath: %s}]}]}"


def placements(device):
    return [(node.host_path, node.target) for node in device.grant.nodes]


@pytest.mark.parametrize(("serial", "new_port"), [("A1", "1-2"), (None, "1-1")])
def test_a_replugged_stick_is_the_same_device(host, serial, new_port):
    unplug = plug_usb(host, "1-1", "0403:6001", 5, serial, ["ttyUSB0/tty/ttyUSB0"])
    (before,) = devices(host, STICK % ("tty", "/dev/zigbee"))
    unplug()
    plug_usb(host, new_port, "0403:6001", 6, serial, ["ttyUSB1/tty/ttyUSB1"])
    (after,) = devices(host, STICK % ("tty", "/dev/zigbee"))
    assert before.id == after.id
    assert placements(before) + placements(after) == [
        ("/dev/ttyUSB0", "/dev/zigbee"),
        ("/dev/ttyUSB1", "/dev/zigbee"),
    ]


def test_sticks_that_share_a_serial_are_told_apart_by_port(host):
    for number in (1, 2):
        plug_usb(host, f"1-{number}", "0403:6001", number, "0001", [f"tty/ttyACM{number}"])
    assert len({device.id for device in devices(host, STICK % ("tty", "/dev/stick"))}) == 2


@pytest.mark.parametrize(
    ("kind", "target", "expected"),
    [
        ("input", "/dev/input/", [("/dev/input/event4", "/dev/input/event0")]),
        ("hidraw", "/dev/key", [("/dev/hidraw3", "/dev/key")]),
        ("video", "/dev/cam", [("/dev/video9", "/dev/cam"), ("/dev/video10", "/dev/cam.1")]),
        ("tty", "/dev/stick", []),
    ],
)
def test_a_stick_grants_its_own_nodes_of_that_kind(host, kind, target, expected):
    hid = "0003:0403:6001.0001"
    nodes = [
        f"{hid}/input/input7/event4",
        f"{hid}/hidraw/hidraw3",
        "video4linux/video10",
        "video4linux/video9",
    ]
    plug_usb(host, "1-1", "0403:6001", 5, nodes=nodes)
    plug_usb(host, "1-2", "1209:0001", 6, nodes=["input/input8/event5", "tty/ttyACM0"])
    (device,) = devices(host, STICK % (kind, target))
    assert (placements(device), device.healthy) == (expected, bool(expected))


def test_two_names_for_one_file_are_one_device_with_the_first_ones_id(host):
    plug(host, "ttyUSB0")
    host.link("/dev/serial/by-id/stick", "/dev/ttyUSB0")
    first, second = "{paths: [{path: /dev/ttyUSB*}]}", "{paths: [{path: /dev/serial/by-id/*}]}"
    assert devices(host, first, second) == devices(host, first)


def test_a_directory_that_grants_nothing_is_unhealthy(host):
    host.directory("/dev/ttyUSB0")
    (device,) = devices(host, "{paths: [{path: /dev/ttyUSB0}]}")
    assert "an empty directory" in device.problem
    assert devices(host, "{paths: [{path: /dev/ttyUSB0, type: Mount}]}")[0].healthy


def test_a_directory_of_other_files_stays_healthy_as_released_with_a_warning(host):
    host.write("/run/udev/data/c188:0", "")
    result = found(host, "{paths: [{path: /run/udev/data}]}")
    assert result.resources[0].devices[0].healthy and "type: Mount" in result.warnings[0]


def test_groups_with_different_counts_stay_apart(host):
    plug(host, "video0")
    host.link("/dev/camera", "/dev/video0")
    assert (
        len(devices(host, "{paths: [{path: /dev/video0}]}", "{count: 5, paths: [{path: /dev/camera}]}")) == 6
    )


@pytest.mark.parametrize(("api", "healthy"), [("device-plugin", True), ("dra", False)])
def test_a_name_that_cdi_cannot_hold_is_unhealthy_only_through_dra(host, api, healthy):
    host.plug(os.fsdecode(b"/dev/cards/\xff"))
    entry = f"{{name: thing, api: {api}, groups: [{{paths: [{{path: /dev/cards}}]}}]}}"
    (device,) = scan(host, f"devices: [{entry}]").resources[0].devices
    assert (device.healthy, "not valid UTF-8" in device.problem) == (healthy, not healthy)


@pytest.mark.parametrize("order", [1, -1])
def test_a_path_that_is_granted_twice_gets_the_access_of_both(order):
    weak = Grant((DeviceNode("/dev/a", permissions="r"),), (Mount("/b", read_only=True),))
    strong = Grant((DeviceNode("/dev/a", permissions="w"),), (Mount("/b", read_only=False),))
    assert merge([weak, strong][::order]) == Grant((DeviceNode("/dev/a"),), strong.mounts)


@pytest.mark.parametrize(("mount_path", "warned"), [("/dev/snd", True), ("/dev/snd/", False)])
def test_a_glob_that_would_replace_its_own_directory_is_warned_of(host, mount_path, warned):
    warnings = found(host, f"{{paths: [{{path: /dev/snd/*, mountPath: {mount_path}}}]}}").warnings
    assert any("write mountPath: /dev/snd/" in each for each in warnings) == warned


def test_the_serial_of_a_device_that_no_entry_matches_is_not_read(host):
    plug_usb(host, "1-1", "0403:6001", 2, "A", ["ttyUSB0/tty/ttyUSB0"])
    plug_usb(host, "1-2", "dead:beef", 3)
    host.plug("/sys/bus/usb/devices/1-2/serial")  # a read of a FIFO blocks, as the kernel's does
    assert len(devices(host, "{usb: [{vendor: 0403, product: 6001, serial: A}]}")) == 1
