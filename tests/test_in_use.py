"""The guard of the node's own disks and consoles."""

import pytest

from hardpoint import Host
from hardpoint.linux.in_use import InUse
from hardpoint.linux.pci import pci_function
from hardpoint.testing import pci_host, simulate
from tests.disks import CONTROLLER, mount, plug, plug_disk

SDA1 = f"{CONTROLLER}/host0/0:0:0:0/block/sda/sda1"


def use_of(host, path):
    return InUse(Host(host.root)).behind_path(path)


def udev_says(label):
    return lambda host: host.write("/run/udev/data/b8:1", f"I:1\nE:ID_FS_TYPE={label}\nG:systemd")


def back_a_loop(host):
    plug(host, "/dev/loop0", "block", "7:0", "/sys/devices/virtual/block/loop0", "block")
    host.write("/sys/devices/virtual/block/loop0/loop/backing_file", "/dev/sda1")


USES = [
    ("is mounted", lambda host: mount(host, "8:1")),
    ("is mounted", lambda host: mount(host, "0:30", "/dev/sda1")),
    ("is mounted", lambda host: mount(host, "0:30", "/dev/nvme9n1:/dev/sda1")),
    ("is mounted", lambda host: mount(host, "259:9", options="rw,logdev=/dev/sda1,noquota")),
    ("is mounted", lambda host: host.directory("/sys/fs/ext4/sda1")),
    ("is mounted", lambda host: host.link("/sys/fs/btrfs/0a1b/devices/sda1", SDA1)),
    ("is swap", lambda host: host.write("/proc/swaps", "Filename Type\n/dev/sda1   partition\t1024")),
    ("is swap", lambda host: host.write("/proc/swaps", "Filename Type\n/sda1   partition\t1024")),
    ("is part of md0", lambda host: host.directory(f"{SDA1}/holders/md0")),
    ("is part of loop0", back_a_loop),
    ("is a member of LVM", lambda host: host.link("/dev/disk/by-id/lvm-pv-uuid-x", "/dev/sda1")),
    ("is a member of LVM", udev_says("LVM2_member")),
    ("is a member of RAID", udev_says("linux_raid_member")),
    ("is a member of ZFS", udev_says("zfs_member")),
    ("is a member of ZFS", lambda host: host.write(f"{SDA1}/uevent", "MAJOR=8\nPARTNAME=zfs-01ab")),
]


@pytest.mark.parametrize(("reason", "start_using"), USES)
def test_a_use_of_one_partition_takes_every_way_to_its_disk(host, reason, start_using):
    plug_disk(host, "sda")
    plug_disk(host, "sdb")
    host.link("/dev/disk/by-id/ata-first", "/dev/sda")
    host.write("/run/udev/data/b8:17", "E:ID_FS_TYPE=ext4")
    ways = ["/dev/sda", "/dev/sda1", "/dev/sda2", "/dev/sg0", "/dev/disk/by-id/ata-first", "/dev"]
    assert {use_of(host, path) for path in ways} == {""}
    start_using(host)
    assert {use_of(host, path) for path in ways} == {f"sda1, which {reason}"}
    assert {use_of(host, path) for path in ("/dev/sdb", "/dev/sdb1", "/dev/sg1")} == {""}


def test_the_usb_device_of_a_mounted_disk_is_in_use(host):
    bus = "/sys/devices/pci0000:00/0000:00:14.0/usb1"
    plug(host, "/dev/bus/usb/001/002", "char", "189:1", f"{bus}/1-1", "usb")
    plug(host, "/dev/bus/usb/001/003", "char", "189:2", f"{bus}/1-10", "usb")
    plug_disk(host, "sda", under=f"{bus}/1-1/1-1:1.0")
    mount(host, "8:2")
    assert use_of(host, "/dev/bus/usb/001/002") == "sda2, which is mounted"
    assert use_of(host, "/dev/bus/usb/001/003") == ""


def test_the_console_is_in_use_and_the_next_serial_port_is_not(host):
    for name, numbers in (("ttyS1", "4:65"), ("ttyS10", "4:74")):
        plug(host, f"/dev/{name}", "char", numbers, f"/sys/devices/platform/serial8250/tty/{name}", "tty")
    plug(host, "/dev/console", "char", "5:1", "/sys/devices/virtual/tty/console", "tty")
    host.write("/sys/devices/virtual/tty/console/active", "tty0 ttyS1")
    uses = [use_of(host, f"/dev/{name}") for name in ("console", "ttyS1", "ttyS10")]
    assert uses == ["the node's console", "the node's console", ""]


def test_a_controller_is_in_use_through_nvme_multipath(host):
    simulate(host.root, "pci").write("/proc/1/mountinfo", "")

    def use():
        node = Host(host.root)
        return InUse(node).behind_function(pci_function(node, pci_host.DISK))

    subsystem = "/sys/devices/virtual/nvme-subsystem/nvme-subsys0"
    plug(host, "/dev/nvme1n1", "block", "259:7", f"{subsystem}/nvme1n1", "block")
    plug(host, "/dev/nvme1n2", "block", "259:8", f"{subsystem}/nvme1n2", "block")
    host.link(f"{subsystem}/nvme0", f"{pci_host.home(host, pci_host.DISK)}/nvme/nvme0")
    assert use() == ""
    mount(host, "259:7")
    assert (use(), use_of(host, "/dev/nvme1n2")) == ("nvme1n1, which is mounted", "")
