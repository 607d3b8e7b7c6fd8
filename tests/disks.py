"""Disks and consoles on a simulated host. tests/kernel/test_in_use.py has the same cases on a real kernel."""

from hardpoint.linux.host import NUMBERS

CONTROLLER = "/sys/devices/pci0000:00/0000:00:17.0"


def plug(host, path, kind, numbers, directory, subsystem):
    """A device file whose numbers lead into sysfs. They are kept as in a bundle, since mknod needs root."""
    host.plug(path)
    host.write(NUMBERS + path, f"{kind[0]} {numbers}")
    host.write(f"{directory}/dev", numbers)
    host.directory(f"/sys/class/{subsystem}")
    host.link(f"{directory}/subsystem", f"/sys/class/{subsystem}")
    host.link(f"/sys/dev/{kind}/{numbers}", directory)
    host.link(f"/sys/class/{subsystem}/{directory.rpartition('/')[2]}", directory)


def plug_disk(host, name, partitions=2, under=CONTROLLER):
    """A SCSI disk such as sdb, with its partitions and its generic file."""
    number = ord(name[-1]) - ord("a")
    unit = f"{under}/host{number}/{number}:0:0:0"
    plug(host, f"/dev/{name}", "block", f"8:{16 * number}", f"{unit}/block/{name}", "block")
    for part in range(1, partitions + 1):
        directory = f"{unit}/block/{name}/{name}{part}"
        plug(host, f"/dev/{name}{part}", "block", f"8:{16 * number + part}", directory, "block")
        host.write(f"{directory}/partition", part)
    plug(host, f"/dev/sg{number}", "char", f"21:{number}", f"{unit}/scsi_generic/sg{number}", "scsi_generic")
    host.link(f"{unit}/scsi_generic/sg{number}/device", unit)


def mount(host, numbers, source="/dev/root", options="rw"):
    host.write("/proc/1/mountinfo", f"26 1 {numbers} / / rw shared:1 - somefs {source} {options}")
