"""USB devices on a simulated host."""

from hardpoint.testing.usb_host import plug_usb

__all__ = ["plug_usb"]


def plug_two_radios(host, port="1-1", number=2, first=0, serial="A"):
    """A stick with a tty on each of two interfaces, as Nortek's HUSBZB-1 has. Gives what unplugs it."""
    names = f"ttyUSB{first}", f"ttyUSB{first + 1}"
    nodes = f"{names[0]}/tty/{names[0]}", f"../{port}:1.1/{names[1]}/tty/{names[1]}"
    host.directory(f"/sys/devices/pci0000:00/0000:00:14.0/usb1/{port}/{port}:1.0")
    return plug_usb(host, port, "10c4:8a2a", number, serial, nodes)
