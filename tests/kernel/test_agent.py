"""The agent on a real kernel's /dev and /sys, with real drivers and udev."""

import sys

import pytest

from hardpoint._util import kernel_events
from hardpoint.testing import AdmissionError
from tests.kernel.node import CONFIG
from tests.kernel.vm import STICKS

FUSE, TPM, STICK = "devic.es/fuse", "example.com/tpm", "devic.es/stick"


def serial_at(vm, path):
    """Opens the device file, then asks udev which stick has its numbers."""
    script = """stty -F "$1" >/dev/null; udevadm settle
        udevadm info --query property --property ID_SERIAL_SHORT --value "$(realpath "$1")" """
    return vm.shell(script, path)


def admit_sticks(node, resource=STICK):
    """A pod for each stick. Gives the ID and the granted host path, by the stick's serial."""
    node.wait_allocatable(resource, 2)
    given = {}
    for pod in ("one", "two"):
        (device,) = node.admit(pod, resource).nodes
        assert device.container_path == "/dev/stick"
        given[serial_at(node.vm, device.host_path)] = node.pods[pod][resource][0], device.host_path
    assert given.keys() == {"LAB-A", "LAB-B"}
    return given


def test_fuse_is_the_kernels_device(vm, node):
    node.wait_allocatable(FUSE, 3)
    (device,) = node.admit("mounter", FUSE).nodes
    assert (device.host_path, device.container_path) == ("/dev/fuse", "/dev/fuse")
    assert vm.shell('exec 3<>"$1"; stat -c "%F %Hr:%Lr" "$1"', device.host_path) == (
        "character special file 10:229"
    )


def test_the_example_provider_grants_a_tpm_that_answers(vm, node):
    node.wait_allocatable(TPM, 2)
    (device,) = node.admit("signer", TPM).nodes
    get_random = r"\200\001\0\0\0\014\0\0\001\173\0\010"  # TPM2_GetRandom, for eight bytes
    script = 'exec 3<>"$1"; printf "$2" >&3; dd bs=64 count=1 status=none <&3 | od -An -tx1'
    answer = bytes.fromhex(vm.shell(script, device.host_path, get_random))
    assert (answer[:12], len(answer)) == (bytes.fromhex("8001 00000014 00000000 0008"), 20)


def test_a_replugged_stick_is_the_same_device_under_another_name(vm, node):
    given = admit_sticks(node)
    (a, path), (b, _) = given["LAB-A"], given["LAB-B"]
    before = vm.shell('realpath "$1"', path)

    vm.unplug("stick-a")
    vm.wait(lambda: node.devices(STICK) == {a: False, b: True})
    with pytest.raises(AdmissionError, match="Insufficient"):
        node.admit("three", STICK)

    # Another stick takes the free name, and must not reach the first one's pod.
    # That pod's container could still open those numbers, so the stick is withheld too.
    vm.plug_stick("stranger", "wire2", "LAB-C")
    vm.wait(lambda: sorted(node.devices(STICK).values()) == [False, False, True])
    assert serial_at(vm, before) == "LAB-C"
    assert vm.run("test", "-e", path, check=False).returncode == 1

    vm.plug_stick("stick-a", *STICKS["stick-a"])
    vm.wait(lambda: node.devices(STICK)[a])
    assert serial_at(vm, path) == "LAB-A"

    node.delete("one", "two")
    node.wait_allocatable(STICK, 3)
    vm.unplug("stranger")
    vm.wait(lambda: {id for id, healthy in node.devices(STICK).items() if healthy} == {a, b})


def test_a_changed_config_is_served_without_a_restart(vm, node):
    node.configure(
        CONFIG.replace("slots: 2", "slots: 5")
        + "  - {name: gpu, groups: [{paths: [{path: /dev/dri/card*}]}]}"
    )
    node.wait_allocatable(TPM, 5)
    node.wait_allocatable("devic.es/gpu", 1)
    (device,) = node.admit("painter", "devic.es/gpu").nodes
    assert vm.shell('realpath "$1"', device.host_path) == device.container_path == "/dev/dri/card0"


def test_a_restarted_kubelet_hears_of_every_resource_again(vm, node):
    known = len(node.registrations)
    node.restart_kubelet()
    vm.wait(lambda: {FUSE, TPM, STICK} <= set(node.registrations[known:]))
    for resource, count in ((FUSE, 3), (TPM, 2), (STICK, 2)):
        node.wait_allocatable(resource, count)


def test_after_a_kill_the_pods_have_the_same_sticks_though_one_was_replugged(vm, node):
    given = admit_sticks(node)
    node.kill_agent()
    node.wait_allocatable(STICK, 0)
    vm.unplug("stick-a")
    vm.wait(lambda: "LAB-A" not in vm.shell("ls /dev/serial/by-id"))
    vm.plug_stick("stick-a", *STICKS["stick-a"])
    vm.wait(lambda: "LAB-A" in vm.shell("ls /dev/serial/by-id"))

    node.start_agent()
    vm.wait(lambda: node.devices(STICK) == {id: True for id, _ in given.values()})
    assert [serial_at(vm, path) for _, path in given.values()] == list(given)
    with pytest.raises(AdmissionError, match="Insufficient"):
        node.admit("three", STICK)


def test_uevents_reach_a_pod_with_no_host_network_and_mounts_are_heard(vm):
    script = """
import os, runpy, select, sys
sources = runpy.run_path(sys.argv[1])
changes = {"Uevents": "echo change >/sys/class/mem/null/uevent", "MountEvents": "mount -t tmpfs x /mnt"}
for kind, change in changes.items():
    source = sources[kind]()
    os.system(change)
    print(bool(select.select([source], [], [], 60)[0]) and source.drain())
"""
    run = '"$1" -IS -c "$2" "$3"'
    said = vm.shell(f"unshare --net --mount {run}", sys.executable, script, kernel_events.__file__)
    assert said.split() == ["True", "True"]
