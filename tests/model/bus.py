"""USB serial sticks on a simulated host, with the numbers, the sysfs links and the udev links of a kernel.

A FIFO stands for each device file, and has its numbers as in a bundle, so this needs no root.
"""

import itertools
from typing import NamedTuple

from hardpoint.linux.host import NUMBERS
from hardpoint.testing.usb_host import plug_usb

FTDI, ZIGBEE = "0403:6001", "10c4:ea60"
# By name: all that each stick says of itself, which is its IDs and its serial.
STICKS = {
    "a": (FTDI, "A"),
    "twin": (FTDI, "A"),
    "b": (FTDI, "B"),
    "blank": (FTDI, None),
    "blank twin": (FTDI, None),
    "zigbee": (ZIGBEE, "Z"),
}
_TTY_MAJOR, _BUS_MAJOR = 188, 189


class Plug(NamedTuple):
    """One stick, from when it is plugged in until it is pulled."""

    stick: str
    port: int
    minor: int  # of its tty
    number: int  # on the bus
    at: float

    @property
    def label(self):
        return STICKS[self.stick]

    @property
    def tty(self):
        return f"/dev/ttyUSB{self.minor}"

    @property
    def bus_node(self):
        return f"/dev/bus/usb/001/{self.number:03}"

    @property
    def files(self):
        """The numbers of each."""
        return {self.tty: (_TTY_MAJOR, self.minor), self.bus_node: (_BUS_MAJOR, self.number - 1)}

    @property
    def by_id(self):
        """Sticks with one label have one such name, which leads to the last that was plugged in."""
        return "/dev/serial/by-id/usb-{}_{}-if00-port0".format(*self.label)


class Bus:
    def __init__(self, host):
        self.host = host
        self.plugs = {}  # by stick, in the order of their plugging
        self._removers = {}
        self._numbers = itertools.cycle(range(2, 128))
        host.directory("/dev")
        host.directory(NUMBERS)

    def free_ports(self):
        taken = {plug.port for plug in self.plugs.values()}
        return [port for port in range(1, 9) if port not in taken]

    def plug(self, stick, port, now, skipped_minors=0):
        """The kernel takes the lowest minor that is free, and one stays taken while a dead file is open."""
        host, plugs = self.host, self.plugs.values()
        minor = [minor for minor in range(9) if minor not in {plug.minor for plug in plugs}][skipped_minors]
        number = next(number for number in self._numbers if number not in {plug.number for plug in plugs})
        plug = self.plugs[stick] = Plug(stick, port, minor, number, now)
        ids, serial = plug.label
        tty = f"ttyUSB{minor}/tty/ttyUSB{minor}"
        self._removers[stick] = plug_usb(host, f"1-{port}", ids, number, serial, [tty])
        home = f"/sys/devices/pci0000:00/0000:00:14.0/usb1/1-{port}"
        for path, directory in ((plug.tty, f"{home}/1-{port}:1.0/{tty}"), (plug.bus_node, home)):
            numbers = "{}:{}".format(*plug.files[path])
            host.write(NUMBERS + path, f"c {numbers}")
            host.write(f"{directory}/uevent", f"DEVNAME={path.removeprefix('/dev/')}")
            host.link(f"/sys/dev/char/{numbers}", directory)
        host.link(plug.by_id, plug.tty)

    def unplug(self, stick):
        plug = self.plugs.pop(stick)
        self._removers.pop(stick)()
        for numbers in plug.files.values():
            self.host.remove("/sys/dev/char/{}:{}".format(*numbers))
        self.host.remove(plug.by_id)
        for other in self.alike(plug.label)[-1:]:
            self.host.link(other.by_id, other.tty)

    def alike(self, label):
        return [plug for plug in self.plugs.values() if plug.label == label]

    def behind(self, numbers):
        """What a device file with these numbers opens; None if nothing."""
        return next((plug for plug in self.plugs.values() if numbers in plug.files.values()), None)

    def made_at(self, path):
        return next(plug.at for plug in self.plugs.values() if path in plug.files)
