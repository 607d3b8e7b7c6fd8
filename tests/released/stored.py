"""The node whose state is recorded: what it has, what its pods hold, and what is cordoned."""

from hardpoint.testing import simulate
from tests.usb import plug_usb

FTDI = "0403:6001"
CONFIG = """
nitro: {maxEnclaves: 4}
devices:
  - {name: stick, usb: "0403:6001", mountPath: /dev/stick}
  - {name: modem, path: /dev/ttyACM*}
  - {name: zigbee, usb: "10c4:ea60"}
  - {name: widget, path: /dev/widget*, exclusive: true}
pci:
  - {name: dpdk, selectors: [{drivers: [vfio-pci]}]}
"""
# Each pod has one device of the resource that it is named for. The stick's pod has the one with serial A.
HOLDERS = ("stick", "modem", "widget", "dpdk")
# As an operator names them. Between them they use every way to store a piece of hardware.
CORDONED = {
    "zigbee": ["/dev/ttyUSB2", "/dev/ttyUSB3"],
    "widget": ["/dev/widget1"],
    "dpdk": ["0000:18:01.5"],
    "nitro_enclaves": ["nitro_enclaves_0"],
}


def plug_stick(host, port, ids, number, serial, tty):
    return plug_usb(host, port, ids, number, serial, [f"ttyUSB{tty}/tty/ttyUSB{tty}"])


def busy_host(root):
    """Gives the host, and a function that replugs stick A, which then has another port and another name."""
    host = simulate(root, "nitro", "pci")
    unplug = plug_stick(host, "1-1", FTDI, 2, "A", tty=0)
    plug_usb(host, "1-2", "1546:01a8", 3, None, ["tty/ttyACM0"])
    plug_stick(host, "1-3", "10c4:ea60", 4, "Z", tty=2)
    plug_stick(host, "1-4", "10c4:ea60", 5, None, tty=3)
    plug_stick(host, "1-5", "10c4:ea60", 6, "FREE", tty=4)
    for number in range(3):
        host.plug(f"/dev/widget{number}")

    def replug():
        unplug()
        plug_stick(host, "1-6", FTDI, 7, "A", tty=5)

    return host, replug


def inodes(host):
    """Of each device file, by path. A replug makes a new one."""
    files = sorted(path for path in host.path("/dev").rglob("*") if path.is_fifo())
    return {f"/{path.relative_to(host.root)}": path.stat().st_ino for path in files}
