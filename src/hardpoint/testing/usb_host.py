"""USB devices, as the kernel lays them out."""

import itertools
import re
import string
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from hardpoint.linux.host import Host
from hardpoint.testing.tree import SimulatedHost

_CONTROLLER = "/sys/devices/pci0000:00/0000:00:14.0"
_DEVICES = "/sys/bus/usb/devices"
_PORT = r"[0-9]+-[0-9]+(\.[0-9]+)*"


class _Driver(NamedTuple):
    major: int
    first_minor: int
    listing: str  # the directory that has a link to each of its devices


# By the name of a device file, without its number.
_DRIVERS = {
    "ttyUSB": _Driver(188, 0, "/sys/class/tty"),
    "ttyACM": _Driver(166, 0, "/sys/class/tty"),
    "hidraw": _Driver(244, 0, "/sys/class/hidraw"),
    "video": _Driver(81, 0, "/sys/class/video4linux"),
    "media": _Driver(243, 0, "/sys/bus/media/devices"),
    "event": _Driver(13, 64, "/sys/class/input"),
}
# By kind: a node's name, and its path below the interface.
_LAYOUTS = {
    "tty": ("ttyUSB", "ttyUSB{n}/tty/ttyUSB{n}"),
    "hidraw": ("hidraw", "{hid}/hidraw/hidraw{n}"),
    "video": ("video", "video4linux/video{n}"),
    "input": ("event", "{hid}/input/input{n}/event{n}"),
}


def usb(host: SimulatedHost) -> None:
    """Two FTDI serial sticks."""
    for port, serial in (("1-1", "A50285BI"), ("1-2", "A10KZP45")):
        if not host.path(f"{_DEVICES}/{port}").exists():
            plug(host, "0403:6001", port=port, serial=serial)


def plug(
    host: SimulatedHost, ids: str, *, port: str = "", serial: str = "", kinds: Sequence[str] = ("tty",)
) -> str:
    """Plug in a USB device, such as "10c4:ea60", and give its port. The default is the first free one.

    Beside its bus node it gets a file for each of `kinds`: "tty", "hidraw", "video" or "input".
    """
    ids = ids.lower()
    if not re.fullmatch(r"[0-9a-f]{4}:[0-9a-f]{4}", ids):
        raise ValueError(f"{ids!r} is not VENDOR:PRODUCT, such as 10c4:ea60")
    if not set(kinds) <= _LAYOUTS.keys():
        raise ValueError(f"kinds is a list of {', '.join(_LAYOUTS)}, not {kinds!r}")
    files = Host(host.root)
    port = port or _first_free_port(files)
    if not re.fullmatch(_PORT, port) or files.exists(f"{_DEVICES}/{port}"):
        raise ValueError(f"{port!r} is not a free port, such as 1-2")

    bus = int(port.partition("-")[0])
    number = _next_device_number(host, bus)
    nodes = []
    taken: set[str] = set()
    for kind in kinds:
        name, layout = _LAYOUTS[kind]
        index = _lowest_free_index(files, name, taken)
        taken.add(f"{name}{index}")
        nodes.append(layout.format(n=index, hid=f"0003:{ids.upper()}.{number:04X}"))
    plug_usb(host, port, ids, number, serial or None, nodes, bus)
    return port


def _first_free_port(files: Host) -> str:
    ports = (f"1-{number}" for number in itertools.count(1))
    return next(port for port in ports if not files.exists(f"{_DEVICES}/{port}"))


def _next_device_number(host: SimulatedHost, bus: int) -> int:
    """The kernel counts on from the last number that it gave on this bus, and starts again after 127."""
    files = Host(host.root)
    counter = f"/.unplugged/usb{bus}"
    last = files.read_int(counter) or 1
    for number in itertools.chain(range(last + 1, 128), range(2, last + 1)):
        if not files.exists(_bus_node(bus, number)):
            host.write(counter, number)
            return number
    raise ValueError(f"bus {bus} is full")


def _lowest_free_index(files: Host, name: str, taken: set[str]) -> int:
    index = 0
    while f"{name}{index}" in taken or files.exists(_device_file(f"{name}{index}")):
        index += 1
    return index


def unplug(host: SimulatedHost, port: str) -> None:
    """Take out the USB device at this port, with all its files."""
    files = Host(host.root)
    if not (re.fullmatch(_PORT, port) and files.exists(f"{_DEVICES}/{port}")):
        raise ValueError(f"no USB device is at port {port!r}")
    bus, number = (files.read_int(f"{_DEVICES}/{port}/{name}") or 0 for name in ("busnum", "devnum"))
    home = f"{_CONTROLLER}/usb{bus}/{port}"
    names = [numbers.parent.name for numbers in host.path(home).rglob("dev")]
    links = [f"{_DRIVERS[name.rstrip(string.digits)].listing}/{name}" for name in names]
    links += [f"{_DEVICES}/{port}", f"{_DEVICES}/{port}:1.0"]
    for path in (*map(_device_file, names), _bus_node(bus, number), *links, home):
        host.remove(path)


def _bus_node(bus: int, number: int) -> str:
    return f"/dev/bus/usb/{bus:03}/{number:03}"


def _device_file(name: str) -> str:
    return f"/dev/input/{name}" if name.startswith("event") else f"/dev/{name}"


def plug_usb(
    host: SimulatedHost,
    port: str,
    ids: str,
    number: int,
    serial: str | None = None,
    nodes: Sequence[str] = (),
    bus: int = 1,
) -> Callable[[], None]:
    """`nodes` are paths below the first interface, such as ttyUSB0/tty/ttyUSB0. Gives what unplugs it."""
    home = f"{_CONTROLLER}/usb{bus}/{port}"
    interface = f"{home}/{port}:1.0"
    vendor, product = ids.split(":")
    facts = {"idVendor": vendor, "idProduct": product, "busnum": bus, "devnum": number, "serial": serial}
    for name, value in facts.items():
        if value is not None:
            host.write(f"{home}/{name}", str(value))
    links = {f"{_DEVICES}/{port}:1.0": interface, f"{_DEVICES}/{port}": home}
    files = [_bus_node(bus, number)]
    for below in nodes:
        node = PurePosixPath(interface, below)
        driver = _describe_node(host, node)
        links[f"{driver.listing}/{node.name}"] = str(node)
        files.append(_device_file(node.name))
    for path, target in {f"{interface}/subsystem": "/sys/bus/usb", **links}.items():
        host.link(path, target)
    for file in files:
        host.plug(file)

    def remove() -> None:
        still_there = [file for file in files if host.path(file).exists()]
        for path in (*reversed(still_there), *reversed(links), home):
            host.remove(path)

    return remove


def _describe_node(host: SimulatedHost, node: PurePosixPath) -> _Driver:
    """Write a device file's directory in sysfs."""
    kind = node.name.rstrip(string.digits)
    driver = _DRIVERS[kind]
    host.write(f"{node}/dev", f"{driver.major}:{driver.first_minor + int(node.name.removeprefix(kind))}")
    # A class's directory lies between a node and its device, unless the device is of that class too.
    # A media node is on a bus and in no class, so it has no such link.
    if kind == "event":
        host.link(f"{node}/device", str(node.parent))
    elif kind != "media":
        host.link(f"{node}/device", str(node.parent.parent))
    return driver
