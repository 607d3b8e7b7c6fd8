"""Presets, and entries of one line."""

from typing import get_args

import pytest

from hardpoint import DeviceNode
from hardpoint._util.errors import ConfigError
from hardpoint.providers.files.presets import Preset
from tests.support import load, scan
from tests.usb import plug_usb

FILES = """kvm net/tun fuse vhost-net vhost-vsock dri/card0 dri/renderD128 dri/renderD129 ttyS0 ttyUSB0
    ttyACM0 tpm0 tpmrm0 tdx_guest sev-guest sev video0 snd/timer snd/seq snd/controlC1 snd/pcmC1D0c
    snd/pcmC1D0p snd/controlC10 snd/pcmC10D3p snd/hwC10D0"""
OFFERED = {
    "kvm": (110, ["kvm"]),
    "tun": (110, ["net/tun"]),
    "fuse": (110, ["fuse"]),
    "vhost-net": (110, ["vhost-net net/tun"]),
    "vhost-vsock": (110, ["vhost-vsock"]),
    "render": (20, ["dri/renderD128", "dri/renderD129"]),
    "video": (1, ["video0"]),
    "sound": (
        2,
        [
            "snd/controlC1 snd/pcmC1D0c snd/pcmC1D0p snd/timer",
            "snd/controlC10 snd/pcmC10D3p snd/hwC10D0 snd/timer",
        ],
    ),
    "serial": (2, ["ttyUSB0", "ttyACM0"]),
    "tpm": (110, ["tpmrm0"]),
    "tdx": (110, ["tdx_guest"]),
    "sev": (110, ["sev-guest"]),
}


def resource(host, entry):
    return scan(host, f"devices: [{entry}]").resources[0]


def files(resource):
    paths = (" ".join(each.grant.host_paths).replace("/dev/", "") for each in resource.devices)
    return list(dict.fromkeys(paths))


@pytest.mark.parametrize("preset", get_args(Preset))
def test_what_each_preset_offers(host, preset):
    assert "nothing matches /dev/" in scan(host, f"devices: [{preset}]").missing[f"devic.es/{preset}"]
    for name in FILES.split():
        host.plug(f"/dev/{name}")
    offered = resource(host, preset)
    assert (offered.name, (len(offered.devices), files(offered))) == (f"devic.es/{preset}", OFFERED[preset])


@pytest.mark.parametrize(("preset", "file"), [("tdx", "/dev/tdx_guest"), ("sev", "/dev/sev-guest")])
def test_a_confidential_guest_gives_quotes_where_the_kernel_can_and_keeps_its_ids(host, preset, file):
    host.plug(file)
    before = resource(host, preset).devices[0]
    host.directory("/sys/kernel/config/tsm/report")
    after = resource(host, preset).devices[0]
    assert (before.id, before.grant.filesystems) == (after.id, ())
    assert [mount.source for mount in after.grant.filesystems] == ["", "/sys/kernel/config/tsm/report"]


def test_a_camera_is_one_device_with_all_its_files(host):
    for number in (0, 1):
        nodes = [f"video4linux/video{2 * number}", f"video4linux/video{2 * number + 1}", f"media{number}"]
        plug_usb(host, f"1-{number + 1}", "046d:0825", number + 2, nodes=nodes)
    for name in ("video8", "video9"):  # as v4l2loopback makes them
        host.directory(f"/sys/devices/virtual/video4linux/{name}")
        host.link(f"/sys/class/video4linux/{name}", f"/sys/devices/virtual/video4linux/{name}")
        host.plug(f"/dev/{name}")
    host.plug("/dev/media7")
    assert files(resource(host, "video")) == [
        "video0 video1 media0",
        "video2 video3 media1",
        "video8",
        "video9",
    ]
    moved = resource(host, "{preset: video, mountPath: /dev/cam}").devices[1]
    assert [node.target for node in moved.grant.nodes] == ["/dev/cam", "/dev/video3", "/dev/media1"]


def test_a_preset_takes_overrides(host):
    host.plug("/dev/kvm")
    entry = "{Preset: KVM, name: virt, domain: a.b, count: '2', mount-path: /kvm, env: {A_b: 010}}"
    offered = resource(host, entry)
    assert (offered.name, len(offered.devices)) == ("a.b/virt", 2)
    grant = offered.grant(offered.devices)
    assert (grant.nodes, grant.env) == ((DeviceNode("/dev/kvm", "/kvm", "mrw"),), {"A_b": "010"})


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("fuse", "{name: fuse, groups: [{count: 110, paths: [{path: /dev/fuse}]}]}"),
        (
            "{name: a, path: /dev/tty*, count: 2, mountPath: /x/, exclusive: yes, env: {A: b}}",
            "{name: a, exclusive: yes, env: {A: b}, "
            "groups: [{count: 2, paths: [{path: /dev/tty*, mountPath: /x/}]}]}",
        ),
        (
            "{name: a, path: /run/udev, type: Mount, readOnly: true}",
            "{name: a, groups: [{paths: [{path: /run/udev, type: Mount, readOnly: true}]}]}",
        ),
        (
            "{name: a, usb: '0403:6001:E0:5A', mountPath: /x, recovery: restart}",
            "{name: a, recovery: restart, groups: [{usb: "
            "[{vendor: 0403, product: 6001, serial: 'E0:5A', nodes: [{kind: tty, mountPath: /x}]}]}]}",
        ),
        (
            "{name: a, usb: [' 1:2'], kind: Bus, port: 1-2.3}",
            "{name: a, groups: [{usb: [{vendor: 1, product: 2, port: 1-2.3, nodes: [{kind: bus}]}]}]}",
        ),
    ],
)
def test_a_short_form_is_its_long_form(short, long):
    assert load(f"devices: [{short}]").providers == load(f"devices: [{long}]").providers


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ("kwm", r"devices\[0\]: 'kwm' will not do; write kvm or tun"),
        ("kvm, {preset: kvm}", "used twice"),
        ("{path: /dev/a}", "name is missing"),
        ("/dev/ttyS1", "write {name: NAME, path: /dev/ttyS1}"),
        ("{name: a, usb: {vendor: 1, product: 2}}", "such as 10c4:ea60"),
        ("{name: a, path: dev/a}", "absolute"),
        ("{name: a, path: /dev/a, usb: '1:2'}", "path or usb, never both"),
        ("{name: a, path: /dev/a, kind: tty}", "kind: unknown key"),
        ("{name: a, usb: '1:2', prt: 1-2}", "did you mean port"),
        ("{name: a, usb: 10c4}", r"devices\[0\].usb: '10c4' will not do; write VENDOR:PRODUCT"),
        ("{name: a, usb: '1:2:'}", "VENDOR:PRODUCT"),
        ("{name: a, usb: '1:2', port: 2}", "port: '2' will not do.*1-1.2"),
        ("{name: a, usb: '1:2', kind: disk}", "input or bus"),
        ("{preset: kvm, name: a/b}", "not a resource name"),
        ("{preset: kvm, env: {A=B: c}}", "not a variable's name"),
        ("{preset: kvm, env: {A: [c]}}", "env.A: a list will not do"),
        ("{preset: kvm, env: [{name: A, value: b}]}", "'key: value' lines"),
    ],
)
def test_a_bad_entry_names_the_remedy(entries, words):
    with pytest.raises(ConfigError, match=words):
        load(f"devices: [{entries}]")


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("{name: kvm, count: 4}", "add preset or path or usb"),
        ("{name: kvm}", "offers nothing; add preset"),
        ("{name: a, pth: /dev/a}", "did you mean path?"),
        ("{name: a, usb: [{vendor: 1}], groups: []}", "move it into groups"),
    ],
)
def test_a_key_that_the_long_form_ignores_is_only_warned_of(entry, words):
    (warning,) = load(f"devices: [{entry}]").warnings
    assert words in warning
