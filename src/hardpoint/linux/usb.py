"""USB devices, from sysfs."""

import functools
import re
import threading
import time
import weakref
from typing import Literal, NamedTuple

from hardpoint.linux.host import Host, questions_of, root_of

NodeKind = Literal["tty", "hidraw", "video", "input"]

_DEVICES = "/sys/bus/usb/devices"
# For each kind of node: its directory under /dev, and its name there and in sysfs.
_KINDS = {
    "tty": ("/dev", r"tty[A-Za-z]+\d+"),
    "hidraw": ("/dev", r"hidraw\d+"),
    "video": ("/dev", r"video\d+"),
    "input": ("/dev/input", r"event\d+"),
}
_MAX_STRING = 64
_NAME_SECONDS = 2
_LISTING_SECONDS = 0.25  # This is shorter than the wait for the second scan that follows each change.


class UsbDevice:
    def __init__(self, host: Host, node: str, port: str, vendor: str, product: str) -> None:
        self.node = node  # /dev/bus/usb/003/014
        self.port = port  # 3-1.2
        self.vendor = vendor  # 0403
        self.product = product
        self._root = root_of(host)
        bus_node = host.stat(node)
        self._plugged_at = bus_node.st_ctime_ns if bus_node else time.time_ns()

    @property
    def serial(self) -> str:
        """It is read only when asked for, since the read blocks while a device does not answer."""
        return _read_serial(self._root, self.port, self.node, self._plugged_at)

    @property
    def title(self) -> str:
        """What it calls itself, such as "Sonoff Zigbee 3.0 at port 1-2"."""
        maker, name = _read_names(self._root, self.port, self.node, self._plugged_at)
        if not name:
            name = f"USB device {self.vendor}:{self.product}"
        elif maker and maker.split()[0].lower() not in name.lower():
            name = f"{maker} {name}"
        return f"{name} at port {self.port}"

    def nodes(self, host: Host, kind: NodeKind, interface: int | None = None) -> list[str]:
        """Its device files, in interface order, and none of a device behind it if it is a hub."""
        directory, pattern = _KINDS[kind]
        in_dev = set(host.listdir(directory))
        found: list[str] = []

        def descend(at: str) -> None:
            for name in sorted(host.listdir(at), key=lambda name: (len(name), name)):
                below = f"{at}/{name}"
                if host.resolve(below) != below:  # sysfs links lead to drivers and other devices
                    continue
                if re.fullmatch(pattern, name) and host.exists(f"{below}/dev"):
                    found.append(name)
                else:
                    descend(below)

        home = host.resolve(f"{_DEVICES}/{self.port}")
        for name in host.listdir(home) if home else []:
            # An interface's directory is named PORT:CONFIGURATION.INTERFACE.
            if ":" in name and (interface is None or name.endswith(f".{interface}")):
                descend(f"{home}/{name}")
        return [f"{directory}/{name}" for name in found if name in in_dev]


@functools.lru_cache(maxsize=1024)
def _read_serial(root: str, port: str, *plug: object) -> str:
    """It is read once for each plug, so that a device which hangs later holds up no scan."""
    return Host(root).read(f"{_DEVICES}/{port}/serial") or ""


@functools.lru_cache(maxsize=1024)
def _read_names(root: str, port: str, *plug: object) -> tuple[str, str]:
    """Its maker and its product. They are only for people, so a device that does not answer goes without."""
    names = {"manufacturer": "", "product": ""}

    def read() -> None:
        for key in names:
            text = Host(root).read(f"{_DEVICES}/{port}/{key}") or ""
            names[key] = " ".join(text.split())[:_MAX_STRING]

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    reader.join(_NAME_SECONDS)
    return names["manufacturer"], names["product"]


class _Listing(NamedTuple):
    state: object  # of the bus
    expires: float
    devices: list[UsbDevice]
    reader: "weakref.ref[Host]"


_listing_lock = threading.Lock()
_last_listing: _Listing | None = None


def usb_devices(host: Host) -> list[UsbDevice]:
    """Scans that run at the same moment share one reading, as a plug starts one for each entry."""
    global _last_listing
    ports = host.listdir(_DEVICES)
    # sysfs sends no inotify events. Looking in /dev makes a plug cause a scan.
    buses = [(bus, host.listdir(bus), host.stat(bus)) for bus in host.glob("/dev/bus/usb/*")]
    changes = [(bus, names, status and status.st_mtime_ns) for bus, names, status in buses]
    state = root_of(host), ports, changes
    with _listing_lock:
        if not _last_listing or state != _last_listing.state or time.monotonic() > _last_listing.expires:
            found = [usb_device_at(host, port) for port in ports if ":" not in port]  # Interfaces have a ':'.
            devices = sorted(filter(None, found), key=lambda device: device.node)
            _last_listing = _Listing(state, time.monotonic() + _LISTING_SECONDS, devices, weakref.ref(host))
        elif _last_listing.reader() is not host:
            questions_of(host).are_repeatable = False  # Another scan has asked for it.
        return list(_last_listing.devices)


def usb_device_at(host: Host, port: str) -> UsbDevice | None:
    directory = f"{_DEVICES}/{port}"
    vendor, product = host.read(f"{directory}/idVendor"), host.read(f"{directory}/idProduct")
    bus, number = host.read_int(f"{directory}/busnum"), host.read_int(f"{directory}/devnum")
    if not (vendor and product and bus is not None and number is not None):
        return None
    node = f"/dev/bus/usb/{bus:03}/{number:03}"
    return UsbDevice(host, node, port, vendor.zfill(4).lower(), product.zfill(4).lower())


def is_still_plugged_in(device: UsbDevice) -> bool:
    """It looks afresh, since a scan's Host remembers what it saw before the device was pulled."""
    present = usb_device_at(Host(device._root), device.port)
    return present is not None and present.node == device.node


def usb_directory(host: Host, device: UsbDevice) -> str:
    """Its directory under /sys/devices; empty once it has gone."""
    return host.resolve(f"{_DEVICES}/{device.port}") or ""
