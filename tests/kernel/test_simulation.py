"""Each entry that `hardpoint simulate` writes is also in the kernel's own tree, with its type and format."""

import json
import os
import re
import sys

import pytest

from tests.cluster.standin_ports import show_interface
from tests.kernel import entries
from tests.support import hardpoint
from tests.usb import plug_usb

UP, DOWN = "enp1s0", "enp129s0"
# Only the vendors' own drivers, and SGX processors, make these.
VENDORS_OWN = re.compile(
    r"/dev/(sgx_|onload|sfc_char)|/proc/(driver/|1234)|/sys/devices/system/node/node0/x86"
    r"|/sys/module/\w+/(parameters|version)"
)
_CPUS = r"(\d+(-\d+)?(,\d+(-\d+)?)*)?"
_HEADING = "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT".ljust(127)
_ROUTE = r"(?=.{127}\n)\S+\t[0-9A-F]{8}\t[0-9A-F]{8}\t[0-9A-F]{4}(\t\d+){3}\t[0-9A-F]{8}(\t\d+){3} *"
_IPV6_ROUTE = r"([0-9a-f]{32} [0-9a-f]{2} ){2}[0-9a-f]{32}( [0-9a-f]{8}){4} [ \w]{8,}"
_MAJORS = r"(\n[ \d]{2}\d \S+)+"
# By the file's name. The simulated and the real content must both match, with a newline at the end.
FORMATS = {
    name: pattern
    for names, pattern in {
        "idVendor idProduct": r"[0-9a-f]{4}",
        "vendor device subsystem_vendor": r"0x[0-9a-f]{4}",
        "sriov_vf_device": r"[0-9a-f]{1,4}",
        "class": r"0x[0-9a-f]{6}",
        "flags": r"0x100[23]",
        "busnum devnum ifindex mtu type sriov_totalvfs": r"[1-9]\d*",
        "sriov_numvfs dev_port refcnt nr_hugepages free_hugepages": r"0|[1-9]\d*",
        "numa_node": r"-1|\d+",
        "speed": r"\d*",
        "carrier": r"[01]?",
        "operstate": r"up|down",
        "dev": r"\d+:\d+",
        "address": r"[0-9a-f]{2}(:[0-9a-f]{2}){5}",
        "serial product_name": r"\S.*",
        "online offline thread_siblings_list": _CPUS,
        "ne_cpus": r"\d+([-,]\d+)*\n?",  # as it was written, with its newline
        "meminfo": r"Node 0 MemTotal: +\d+ kB\nNode 0 MemFree: +\d+ kB(\nNode 0 \S+: +\d+( kB)?)+",
        "route": rf"{_HEADING}(\n{_ROUTE})+",
        "ipv6_route": rf"{_IPV6_ROUTE}(\n{_IPV6_ROUTE})*",
        "devices": rf"Character devices:{_MAJORS}\n\nBlock devices:{_MAJORS}",
    }.items()
    for name in names.split()
}
SAME_CONTENT = {"flags", "operstate", "carrier", "type"}  # where the two are in the same state


def differences(vm, host, names, same_content=SAME_CONTENT, skipped=VENDORS_OWN):
    """`names` maps patterns in simulated paths to what the guest has in their place, in order."""

    def translate(path):
        for pattern, real in names.items():
            path = re.sub(pattern, real, path)
        return path

    root = str(host.root.resolve())
    found = (
        os.path.join(at, name).removeprefix(root)
        for top in ("/dev", "/proc", "/sys")
        for at, directories, files in os.walk(root + top)
        for name in directories + files
    )
    paths = sorted(path for path in found if not (skipped and skipped.match(path)))
    assert paths
    (vm.share / "paths.json").write_text(json.dumps([translate(path) for path in paths]))
    reals = json.loads(vm.run(sys.executable, "-IS", entries.__file__, vm.share / "paths.json").stdout)

    wrong = {}
    for path, real in zip(paths, reals, strict=True):
        ours, name = entries.describe(root, path), os.path.basename(path)
        if ours[0] == real[0] == "file" and name not in same_content:
            alike = all(re.fullmatch(f"(?:{FORMATS[name]})\n", each[1]) for each in (ours, real))
            alike = alike and (name != "speed" or (ours[1] == "\n") == (real[1] == "\n"))
        elif ours[0] == real[0] == "link":
            named = [last == os.path.basename(target) for _, last, target in (ours, real)]
            alike = translate(ours[2]) == real[2] and named[0] == named[1]
        else:
            alike = ours == real
        if not alike:
            wrong[path] = {"simulated": ours, translate(path): real}
    return wrong


def simulate(host, kind):
    done = hardpoint("simulate", host.root, kind)
    assert done.returncode == 0, done.stderr


def usb_names(vm, port, number, node):
    """For the simulated device at `port`, those of the real one that has this node in /sys/class."""
    at = vm.shell('realpath "/sys/class/$1"', node)
    controller, real_port = re.match(r"/sys/devices/pci0000:00/([^/]+)/usb1/([^/]+)/", at).groups()
    real_number = int(vm.shell('cat "/sys/bus/usb/devices/$1/devnum"', real_port))
    return {
        "0000:00:14.0": controller,
        rf"(?<=/){port}\b": real_port,
        rf"(?<=/usb/001/){number}": f"{real_number:03}",
    }


@pytest.fixture
def cards(vm):
    """One port is up, with a default route. The other is down."""
    vm.shell(
        """busybox ip link set $1 up; busybox ip address add 192.0.2.1/24 dev $1
        busybox ip route add default via 192.0.2.254""",
        UP,
    )
    vm.wait(lambda: vm.shell("cat /sys/class/net/$1/operstate", UP) == "up")
    yield {name: vm.shell("realpath /sys/class/net/$1/device", name).split("/")[3:] for name in (UP, DOWN)}
    vm.shell("busybox ip address flush dev $1; busybox ip link set $1 down", UP)


def test_serial_sticks(vm, host):
    simulate(host, "usb")
    assert sorted(path.name for path in host.path("/dev").glob("tty*")) == ["ttyUSB0", "ttyUSB1"]
    tty = vm.shell("cd /sys/class/tty; ls -d ttyUSB*").split()[0]
    names = usb_names(vm, r"1-\d", r"\d+", f"tty/{tty}") | {r"ttyUSB\d": tty}
    assert differences(vm, host, names, {"idVendor", "idProduct", "busnum"}) == {}


def test_a_keyboard(vm, host):
    """With the guest's own names for its nodes, so that their device numbers can be compared too."""
    hid = vm.shell("realpath /sys/class/hidraw/hidraw0/device")
    event = vm.shell('cd "$1"; echo input/input*/event*', hid)
    nodes = [f"{os.path.basename(hid)}/{node}" for node in (event, "hidraw/hidraw0")]
    plug_usb(host, "1-7", "0627:0001", 9, "K1", nodes)
    names = usb_names(vm, "1-7", "009", "hidraw/hidraw0")
    assert differences(vm, host, names, {"idVendor", "idProduct"}) == {}
    numbers = host.path(f"/sys/bus/usb/devices/1-7:1.0/{nodes[0]}/dev").read_text().strip()
    assert numbers == vm.shell('cat "$1/$2/dev"', hid, event)


@pytest.mark.parametrize("interface", [UP, DOWN])
def test_network_cards(vm, host, cards, interface):
    simulate(host, "onload")
    if interface == DOWN:
        for function in (0, 1):
            show_interface(host, f"0000:3b:00.{function}", f"ens1f{function}", "00:0f:53:00:00:10", up=False)
    names = dict(zip(("pci0000:3a", "0000:3a:00.0", r"0000:3b:00.\d"), cards[interface], strict=True))
    names |= {r"ens1f\d": interface, r"(?<=/module/)\w+|(?<=/drivers/)sfc": "igb"}
    # /dev/null stands for Onload's own character devices.
    names |= {r"(class|virtual)/(onload\w*|sfc_char)": r"\1/mem", r"(?<=/mem/)\w+": "null"}
    assert differences(vm, host, names) == {}


def test_the_comparison_notices_each_kind_of_drift(vm, host):
    host.write("/sys/class/net/lo", "not a link")
    host.write("/sys/devices/virtual/net/lo/mtu", "0x5dc")
    host.write("/sys/devices/virtual/net/lo/vendor", "0x1924")
    host.link("/sys/devices/virtual/net/lo/subsystem", "/sys/class")
    host.write("/sys/devices/virtual/net/lo/ifindex", 7)
    wrong = differences(vm, host, {})
    assert {os.path.basename(path) for path in wrong} == {"lo", "mtu", "vendor", "subsystem"}
