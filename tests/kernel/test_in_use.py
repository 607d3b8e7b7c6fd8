"""The guard of the node's disks and console, on disks of the kernel's scsi_debug driver."""

import json
import os
import sys

import pytest

from tests.kernel.node import CONFIG

DISK = "example.com/disk"
# It sees the node as the chart's agent does: from a mount namespace of its own, with the node's /dev, /sys,
# /proc and udev data under a root, and with no capability.
LOOK = """import json, sys
from hardpoint import Host
from hardpoint.linux.in_use import InUse
print(json.dumps({path: InUse(Host("/run/host")).behind_path(path) for path in sys.argv[1:]}))"""
AS_A_POD = """for path in /dev /sys /proc /run/udev/data; do
      mkdir -p /run/host$path; mount --bind $path /run/host$path
    done
    umount /run/mounted
    exec setpriv --bounding-set -all --inh-caps -all "$@" """
SET_UP = """modprobe scsi_debug dev_size_mb=16 num_parts=2 add_host=5 per_host_store=1
    modprobe -a md_mod ext4 loop; udevadm settle
    mkfs.ext4 -q /dev/sda1; mkdir -p /run/mounted; mount /dev/sda1 /run/mounted
    mkswap -q /dev/sdb2; swapon /dev/sdb2
    echo md9 >/sys/module/md_mod/parameters/new_array; echo none >/sys/block/md9/md/metadata_version
    cat /sys/class/block/sdc1/dev >/sys/block/md9/md/new_dev"""
# This is as much of a ZFS label as udev looks at: the magic number of some uberblocks.
ZFS = r"""truncate -s 80M /run/pool
    for block in 128 129 130 131 132; do
      printf '\014\261\272\000\000\000\000\000\210\023' | dd of=/run/pool bs=1k seek=$block conv=notrunc
    done
    losetup /dev/loop5 /run/pool; udevadm settle"""
HOLDING = """mkfs.ext4 -qF $1
    unshare --mount sh -c "mount $1 /mnt; exec sleep 600" >/dev/null 2>&1 & echo $!"""
TEAR_DOWN = """umount /run/mounted; swapoff /dev/sdb2; echo clear >/sys/block/md9/md/array_state
    losetup -d /dev/loop5; rm /run/pool; udevadm settle; rmmod scsi_debug"""


@pytest.fixture(scope="module", autouse=True)
def disks(vm):
    """The node uses sda, sdb, sdc and loop5."""
    vm.shell(SET_UP)
    vm.shell(ZFS)
    yield
    vm.run("sh", "-c", TEAR_DOWN, check=False)


def test_an_agent_in_a_pod_sees_what_the_node_uses(vm):
    generic = "/dev/" + vm.shell("ls /sys/block/sda/device/scsi_generic")
    expected = {
        "/dev/sda2": "sda1, which is mounted",
        generic: "sda1, which is mounted",
        "/dev/sdb": "sdb2, which is swap",
        "/dev/sdc": "sdc1, which is part of md9",
        "/dev/sdd": "",
        "/dev/loop5": "loop5, which is a member of ZFS",
        "/dev/console": "the node's console",
        "/dev/ttyS0": "the node's console",
        "/dev/ttyS1": "",
    }
    look = ("env", f"LD_LIBRARY_PATH={os.environ.get('LD_LIBRARY_PATH', '')}", sys.executable, "-c", LOOK)
    seen = vm.run("unshare", "--mount", "sh", "-ec", AS_A_POD, "sh", *look, *expected)
    assert json.loads(seen.stdout) == expected


def test_a_glob_gives_the_free_disks_and_a_holders_own_mount_is_no_fault(vm, node):
    node.configure("devices: [{name: disk, domain: example.com, path: /dev/sd*}]")
    node.wait_allocatable(DISK, 2)
    vm.shell("mkfs.ext4 -qF /dev/sde1; udevadm settle")
    vm.shell("mount /dev/sde1 /mnt")  # This agent has no timer, so only the mount itself can tell it.
    node.wait_allocatable(DISK, 1)
    vm.shell("umount /mnt")
    node.wait_allocatable(DISK, 2)
    (own,) = node.admit("database", DISK).nodes
    assert own.container_path in ("/dev/sdd", "/dev/sde")

    partition = f"{own.container_path}1"
    holder = vm.shell(HOLDING, partition)
    try:
        vm.wait(lambda: partition in vm.shell("cat /proc/$1/mounts", holder))
        vm.shell("mkfifo /dev/sd_wake; rm /dev/sd_wake")  # A mount in a pod's namespace sends no event.
        vm.wait(lambda: f"{own.container_path} is not offered" in node.http_get("/report")[1])
        assert "hardpoint_held_device_fault{" not in node.http_get("/metrics")[1]
    finally:
        vm.shell("kill $1; while cat /proc/$1/mounts; do sleep 0.1; done", holder)
        node.configure(CONFIG)
