"""Discovery, health, shared mode and settings."""

import fcntl
import os

import pytest

from hardpoint import Held, Host
from hardpoint._util.errors import ConfigError
from hardpoint.testing import simulate
from hardpoint.testing.onload_host import BRIDGE, PORTS, VERSION, library, plug_port, show_interface
from tests.support import hardpoint, load, scan

SHARED = "amd.com/onload"
KEY = "device.sfc.onload-version"
FIRST, SECOND = PORTS
LIBRARY = "/opt/onload/usr/lib64/libonload.so"
MODULE = "/sys/module/onload"
PIDS = "/proc/driver/onload/cp_server_pids"
SERVER = "/proc/1234"


@pytest.fixture
def node(host):
    return simulate(host.root, "onload")


def look(node, settings=""):
    return scan(node, f"onload: {{{settings}}}", "onload")


def slot(node, settings=""):
    return look(node, settings).resources[0].devices[0]


def set_version(node, version):
    node.write(f"{MODULE}/version", version)
    node.write(LIBRARY, library(version))


async def test_pods_share_one_card_and_get_what_amds_plugin_gives(node, kubelet, start_agent):
    await start_agent()
    await kubelet.until_allocatable(SHARED, 100)
    assert list(kubelet.devices[SHARED]) == [f"sfc-{number}" for number in range(100)]
    grant, *others = [await kubelet.admit(f"pod{count}", SHARED, count) for count in (1, 2, 3)]
    assert others == [grant, grant]
    assert [(each.host_path, each.target, each.permissions) for each in grant.nodes] == [
        (path, path, "mrw") for path in ("/dev/onload", "/dev/onload_epoll", "/dev/sfc_char")
    ]
    names = ("libonload.so", "libonload_ext.so", "libonload_ext.so.1", "libonload_ext.so.1.2.0")
    assert [(each.host_path, each.target, each.read_only) for each in grant.mounts] == [
        (f"/opt/onload/usr/lib64/{name}",) * 2 + (True,) for name in names
    ]
    assert grant.env == {"LD_PRELOAD": LIBRARY}


async def test_the_installers_lock_makes_onload_unhealthy_while_it_is_held(node, kubelet, start_agent):
    agent = await start_agent("--rescan-interval", "0.2")
    await kubelet.until_allocatable(SHARED, 100)
    agent.state_dir.mkdir(exist_ok=True)
    with (agent.state_dir / "onload.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        print("installing 9.0.2", file=lock, flush=True)
        await kubelet.until_allocatable(SHARED, 0)
        result = load().providers["onload"].scan(Host(node.root, agent.state_dir), Held())
    assert "installing 9.0.2" in result.resources[0].devices[0].problem
    assert result.node.annotations == {KEY: ""}
    await kubelet.until_allocatable(SHARED, 100)


def test_shared_mode_loads_no_netlink_library(node, tmp_path):
    flags = ["--host-root", node.root, "--kubelet-root", tmp_path, "--state-dir", tmp_path]
    done = hardpoint("scan", *flags, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert SHARED in done.stdout and "msgspec" in done.stderr and "pyroute2" not in done.stderr


def test_without_a_card_there_is_no_resource_unless_none_is_needed(node):
    for address in PORTS:
        node.remove(f"/sys/bus/pci/devices/{address}")
    result = look(node)
    assert (result.resources, result.node.annotations) == ((), {})
    assert "no Solarflare" in result.missing[SHARED]
    assert slot(node, "needNic: false").healthy
    (finding,) = load().providers["onload"].checks(Host(node.root))
    assert "needNic" in finding.remedy


@pytest.mark.parametrize(
    ("vendor", "device", "driver", "kind", "found"),
    [
        ("0x1924", "0x1b03", "sfc", "0x020000", True),
        ("0x1924", "0x3c03", "sfc", "0x020000", True),
        ("0x1924", "0x0d03", "sfc", "0x020000", True),
        ("0x1924", "0x0d03", "other", "0x020000", False),
        ("0x1924", "0x0b03", "sfc", "0x120000", False),
        ("0x10ee", "0x5084", "xilinx_efct", "0x020000", True),
        ("0x10ee", "0x5000", "xocl", "0x020000", False),
        ("0x8086", "0x0b03", "sfc", "0x020000", False),
    ],
)
def test_cards_are_known_by_their_pci_ids(host, vendor, device, driver, kind, found):
    plug_port(host, FIRST, device, vendor)
    host.write(f"{BRIDGE}/{FIRST}/class", kind)
    host.directory(f"/sys/bus/pci/drivers/{driver}")
    host.link(f"{BRIDGE}/{FIRST}/driver", f"/sys/bus/pci/drivers/{driver}")
    assert bool(look(host).resources) == found


FAULTS = {
    "the onload module is not loaded: run `onload_tool reload`": lambda node: node.remove(MODULE),
    "libonload.so is in none of": lambda node: (node.remove(LIBRARY), node.remove("/usr/lib64")),
    "holds no Onload version": lambda node: node.write(LIBRARY, b"\x7fELF"),
    "is version 9.0.2.140 and the onload module is 8.1.2.26": lambda node: node.write(
        LIBRARY, library("9.0.2.140 ")
    ),
    "/dev/onload_epoll does not exist": lambda node: node.remove("/dev/onload_epoll"),
    "/dev/sfc_char is a directory": lambda node: (
        node.remove("/dev/sfc_char"),
        node.directory("/dev/sfc_char"),
    ),
    "/proc/devices lists no onload driver": lambda node: node.write(
        "/proc/devices", "Character devices:\n237 onload_epoll\n239 sfc_char\n\nBlock devices:\n238 onload"
    ),
    "cannot start /sbin/onload_cp_server": lambda node: (
        node.remove(SERVER),
        node.write("/sbin/onload_cp_server", "not executable"),
    ),
    "cplane_spawn_server is off": lambda node: (
        node.remove(SERVER),
        node.write(f"{MODULE}/parameters/cplane_spawn_server", "N"),
    ),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_each_fault_has_its_reason_and_empties_the_annotation(node, reason):
    assert look(node).node.annotations == {KEY: VERSION}
    FAULTS[reason](node)
    assert reason in slot(node).problem
    assert look(node).node.annotations == {KEY: ""}


def test_a_device_file_left_from_an_earlier_load_is_noticed(node):
    class StaleHost(Host):  # making a character device needs root
        def stat(self, path):
            return os.stat("/dev/null") if path == "/dev/onload" else super().stat(path)

    problem = load().providers["onload"].software(StaleHost(node.root)).problem
    assert problem.startswith("/dev/onload has major 1, and its driver now has 238")


def test_versions_agree_but_for_whitespace_which_gets_a_warning(node):
    assert "not 201811" in slot(node, "version: 201811").problem
    set_version(node, "9.0.2.140 ")
    result = look(node, "version: 9.0.2.140, annotationKey: example.com/onload")
    assert (result.node.annotations, result.warnings) == ({"example.com/onload": "9.0.2.140"}, [])
    node.write(f"{MODULE}/version", "9.0.2.140")
    assert slot(node).healthy and "may refuse" in look(node).warnings[0]


def test_an_old_release_has_more_device_files_and_no_server(node):
    set_version(node, "201606-u1.3")
    node.write(
        LIBRARY,
        b"OpenOnload 201606-u1.3\nCopyright 2006-2016 Solarflare\nBuilt: Dec  3 2016 10:00:00 (release)\n\0",
    )
    node.remove(SERVER)
    node.remove(f"{MODULE}/parameters")
    for name in ("onload_cplane", "sfc_affinity"):
        node.plug(f"/dev/{name}")
    assert slot(node).healthy
    assert {"/dev/onload_cplane", "/dev/sfc_affinity"} < set(slot(node).grant.host_paths)


def test_files_and_a_control_plane_from_amds_containers_are_healthy(node):
    for path in ("/usr/lib64", "/usr/bin/onload", "/sbin"):
        node.remove(path)
    node.remove(SERVER)
    node.write(f"{MODULE}/parameters/cplane_server_path", b"/usr/bin/crictl")
    node.write("/usr/bin/crictl", "", 0o755)
    assert slot(node).healthy

    def findings():
        return {each.cause: each.level for each in load().providers["onload"].checks(Host(node.root))}

    assert any("onload-worker" in cause for cause in findings()) and set(findings().values()) == {"ok"}
    node.write("/proc/4711/comm", "onload-device-p")
    (warning,) = (cause for cause, level in findings().items() if level == "warning")
    assert "empties /opt/onload as it stops" in warning


def test_a_control_plane_started_by_hand_is_seen_from_a_pod_and_from_the_node(node):
    node.write(f"{MODULE}/parameters/cplane_spawn_server", "N")
    assert node.path(PIDS).read_text() == "" and slot(node).healthy
    node.write(f"{SERVER}/comm", "sshd")  # it has ended, and its PID is used again
    assert "no control plane runs" in slot(node).problem
    node.write("/proc/77/comm", "onload_cp_serve")
    assert slot(node).healthy
    node.remove("/proc/77")
    node.write(PIDS, 77)
    assert slot(node).healthy


@pytest.mark.parametrize("mode", ["shared", "exclusive", "multus"])
@pytest.mark.parametrize(
    ("driver", "version", "warned"),
    [
        ("sfc", "5.3.16.1004", False),
        ("sfc", "4.1", True),
        ("sfc", None, True),
        ("sfc_siena", "5.3.16.1004", True),
        ("xilinx_efct", None, False),
    ],
)
def test_a_driver_that_onload_cannot_use_is_warned_of_unless_af_xdp_serves(
    node, mode, driver, version, warned
):
    node.remove("/sys/module/sfc/version")
    if version:
        node.write("/sys/module/sfc/version", version)
    node.directory(f"/sys/bus/pci/drivers/{driver}")
    node.link(f"{BRIDGE}/{FIRST}/driver", f"/sys/bus/pci/drivers/{driver}")
    settings = f"mode: {mode}, exclude: [ens1f1]"
    found = [
        FIRST in each and driver in each and "afxdp/register" in each
        for each in look(node, settings).warnings
    ]
    assert found == [True] * warned and slot(node, settings).healthy
    node.directory("/proc/driver/sfc_resource/ens1f0")
    assert look(node, settings).warnings == []


def test_each_interface_of_a_function_counts_for_the_slots(node):
    show_interface(node, FIRST, "second", "00:0f:53:00:00:12")
    node.write(f"{BRIDGE}/{FIRST}/net/ens1f0/carrier", 0)
    assert slot(node, "exclude: [ens1f1]").healthy
    assert "no carrier" in slot(node, "exclude: [ens1f1, second]").problem
    assert look(node, "exclude: [ens1f1, second]").warnings == []


def test_libraries_come_from_a_debian_install_too(node):
    node.remove("/opt")
    node.directory("/usr/lib")
    node.path("/usr/lib64").rename(node.path("/usr/lib/x86_64-linux-gnu"))
    node.link("/usr/lib/x86_64-linux-gnu/libonload.so.dangling", "/nowhere")
    mounts = slot(node).grant.mounts
    assert (mounts[0].host_path, mounts[0].target) == ("/usr/lib/x86_64-linux-gnu/libonload.so", LIBRARY)
    assert len(mounts) == 4


def test_one_good_link_is_enough_and_a_port_set_down_is_not_a_fault(node):
    node.write(f"{BRIDGE}/{FIRST}/net/ens1f0/carrier", 0)
    assert slot(node).healthy
    assert "ens1f0) is up but has no carrier" in slot(node, "exclude: [ens1f1]").problem
    assert look(node, "exclude: [ens1f1]").node.annotations == {KEY: VERSION}
    warning = [each for each in load().providers["onload"].checks(Host(node.root)) if each.level != "ok"]
    assert [each.remedy for each in warning] == ["Check the cable and the switch."]
    show_interface(node, FIRST, *PORTS[FIRST], up=False)
    assert slot(node, "exclude: [ens1f1]").healthy


def test_slots_have_the_attributes_that_hold_for_every_port(node):
    node.write(f"{BRIDGE}/{SECOND}/net/ens1f1/speed", 10000)
    common = {"onloadVersion": VERSION, "numaNode": 0, "resource.kubernetes.io/pcieRoot": "pci0000:3a"}
    assert slot(node).attributes == common | {"linkSpeedMbps": 10000}
    only = {"linkSpeedMbps": 25000, "pciAddress": FIRST, "interface": "ens1f0"}
    assert slot(node, "exclude: [ens1f1]").attributes == common | only
    assert slot(node).numa_node is None


def test_the_container_side_paths_and_the_script_follow_the_settings(node):
    settings = (
        "setPreload: false, mountOnload: true, baseMountPath: /, libMountPath: lib/, binMountPath: /bin"
    )
    grant = slot(node, settings).grant
    assert not grant.env
    assert {each.target: each.host_path for each in grant.mounts}.items() > {
        "/lib/libonload.so": LIBRARY,
        "/bin/onload": "/opt/onload/usr/bin/onload",
    }.items()
    for path in ("/opt/onload/usr/bin/onload", "/usr/bin/onload"):
        node.remove(path)
    assert "turn mountOnload off" in slot(node, settings).problem


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("mode: whole", "write shared or exclusive or multus"),
        ("mode: multus, api: dra", "api: dra is not possible"),
        ("mountOnload: true", "set setPreload: false"),
        ("hostOnloadPath: opt", "not an absolute path"),
        ('profile: "a\\0b"', "control character"),
        ("resourceName: onload", "not a resource name"),
        ("annotationKey: a b", "not an annotation's key"),
        ("match: '('", "not a regular expression"),
        ("exclude: ['0000:3b:00']", "names no port"),
        ("exclude: ['ens1f0, ens1f1']", "one to an item"),
        ("exclude: ['ens1f0#3-1']", "names no virtual function"),
        ("pools: [{name: a, ports: [x]}]", "set mode to exclusive, multus"),
        ("mode: multus, pools: [{name: a, ports: []}]", "has no ports"),
        ("mode: multus, pools: [{name: a-b, ports: [x]}, {name: A_b, ports: [y]}]", "repeats a name"),
    ],
)
def test_a_bad_setting_says_what_to_write(settings, message):
    with pytest.raises(ConfigError, match=message):
        load(f"onload: {{{settings}}}")


def test_a_global_dra_default_holds_for_every_mode_but_multus():
    config = load("onload: {mode: multus}", api="dra")
    assert config.providers["onload"].api == "device-plugin" and len(config.warnings) == 1
    config = load("onload: {mode: exclusive}", api="dra")
    assert (config.providers["onload"].api, config.warnings) == ("dra", ())
    assert load(api="dra").providers["onload"].api == "dra"
