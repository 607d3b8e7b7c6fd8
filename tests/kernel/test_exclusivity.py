"""Twin sticks, replugs and late modes, with the real driver and the real udev."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hardpoint.testing import AdmissionError
from tests.kernel.test_agent import STICK, admit_sticks, serial_at
from tests.kernel.vm import STICKS

RULE = "/etc/udev/rules.d/40-slow.rules"


def healthy(node):
    return {id for id, healthy in node.devices(STICK).items() if healthy}


def test_a_twin_is_the_only_free_stick_and_leaves_the_held_one_alone(vm, node):
    given = admit_sticks(node)
    held, path = {id for id, _ in given.values()}, given["LAB-A"][1]
    tty = vm.shell('realpath "$1"', path)

    vm.plug_stick("twin", "wire2", "LAB-A")
    vm.wait(lambda: len(healthy(node) - held) == 1)
    assert held < healthy(node)
    (device,) = node.admit("three", STICK).nodes
    assert vm.shell('realpath "$1"', device.host_path) != tty
    with pytest.raises(AdmissionError, match="Insufficient"):
        node.admit("four", STICK)

    vm.unplug("twin")
    vm.wait(lambda: healthy(node) == held)
    assert vm.shell('realpath "$1"', path) == tty


def test_a_stick_is_offered_only_once_udev_has_set_its_mode(vm, node):
    node.wait_allocatable(STICK, 2)
    before = set(node.devices(STICK))
    rule = 'ACTION=="add", SUBSYSTEM=="tty", PROGRAM="/bin/sleep 4", MODE="0666"'
    vm.shell('mkdir -p "${1%/*}"; echo "$2" >"$1"; udevadm control --reload', RULE, rule)
    try:
        vm.plug_stick("late", "wire3", "LAB-L")
        (id,) = vm.wait(lambda: healthy(node) - before)
        (device,) = node.allocate(STICK, [id]).nodes
        assert vm.shell('stat -L -c %a "$1"', device.host_path) == "666"
    finally:
        vm.shell('udevadm settle; rm "$1"; udevadm control --reload', RULE)
        vm.unplug("late")


def test_a_replug_that_keeps_its_numbers_leaves_the_holder_stale(vm, node):
    given = admit_sticks(node)
    id, path = given["LAB-A"]
    numbers = vm.shell('stat -L -c %t:%T "$1"', path)

    def faults():
        samples = text_string_to_metric_families(node.http_get("/metrics")[1])
        found = (each for family in samples for each in family.samples if each.name.endswith("_device_fault"))
        return {(each.labels["device"], each.labels["fault"]) for each in found}

    vm.unplug("stick-a")
    vm.wait(lambda: faults() == {(id, "lost")})
    vm.plug_stick("stick-a", *STICKS["stick-a"])
    vm.wait(lambda: faults() == {(id, "stale")})
    assert vm.shell('stat -L -c %t:%T "$1"', path) == numbers


def reset_hub(vm, paths):
    """Both sticks go, and the one with the higher name returns first, so that they trade names."""
    ttys = {serial: vm.shell('realpath "$1"', path) for serial, path in paths.items()}
    for name in STICKS:
        vm.unplug(name)
    vm.wait(lambda: not vm.shell("ls /dev | grep ttyUSB || true"))
    by_name = sorted(STICKS, key=lambda name: ttys[STICKS[name][1]], reverse=True)
    for name, tty in zip(by_name, sorted(ttys.values()), strict=True):
        vm.plug_stick(name, *STICKS[name])
        vm.wait(lambda tty=tty: exists(vm, tty))
        assert serial_at(vm, tty) == STICKS[name][1] and ttys[STICKS[name][1]] != tty


def exists(vm, path):
    return vm.run("test", "-e", path, check=False).returncode == 0


@pytest.mark.parametrize("agent", ["running", "killed"])
def test_after_a_hub_reset_each_grant_leads_to_its_own_stick_or_to_nothing(vm, node, agent):
    resource = f"devic.es/{agent}"
    node.configure(f"devices: [{{name: {agent}, path: /dev/ttyUSB*, mountPath: /dev/stick}}]")
    paths = {serial: path for serial, (_, path) in admit_sticks(node, resource).items()}
    if agent == "killed":
        node.kill_agent()

    reset_hub(vm, paths)
    if agent == "killed":
        assert not any(exists(vm, path) for path in paths.values())
        node.start_agent()

    vm.wait(lambda: all(exists(vm, path) for path in paths.values()))
    assert [serial_at(vm, path) for path in paths.values()] == list(paths)
    with pytest.raises(AdmissionError):
        node.admit("three", resource)
