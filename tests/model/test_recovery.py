"""What recovery does, and when. The model's runtime and API server fail a test that stops the wrong thing."""

import os

import pytest

from hardpoint.providers.files import DeviceFiles
from tests.container_processes import end_container
from tests.model.machine import Entry, Machine

both_apis = pytest.mark.parametrize("api", ["device-plugin", "dra"])
SAME_NUMBERS, OTHER_NUMBERS = 0, 4


@pytest.fixture
def machine():
    made = Machine()
    yield made
    made.teardown()


def hold(machine, recovery, api="device-plugin", spelling="nodes"):
    machine.begin(Entry(spelling, 1, api, recovery), "a")
    machine.start_another_pod(0, 0)
    (pod,) = machine.node.pods.values()
    return pod


def faults(machine):
    return [fault.kind for fault in machine.node.agent.snapshot.faults]


@both_apis
@pytest.mark.parametrize("place", [SAME_NUMBERS, OTHER_NUMBERS])
def test_by_default_a_container_is_stale_until_it_restarts(machine, api, place):
    pod = hold(machine, "none", api)
    machine.plug_or_unplug("a", 0)
    assert faults(machine) == ["lost"]
    machine.plug_or_unplug("a", place)
    machine.stop_or_start_agent(killed=True, at_once=True)
    machine.settle(100)
    assert (faults(machine), pod.stops) == (["stale"], 0)
    machine.restart_container(0)
    assert (faults(machine), pod.numbers) == ([], {machine.sticks["a"].tty})


@both_apis
def test_a_replug_while_no_agent_ran_is_mended(machine, api):
    pod = hold(machine, "restart", api)
    machine.stop_or_start_agent(killed=True, at_once=False)
    machine.replug("a", SAME_NUMBERS)
    machine.stop_or_start_agent(killed=True, at_once=False)
    assert (pod.stops, faults(machine)) == (1, [])


def test_old_numbers_are_free_once_the_container_has_restarted(machine):
    hold(machine, "none")
    machine.replug("a", OTHER_NUMBERS)
    machine.plug_or_unplug("b", SAME_NUMBERS)
    assert machine.node.room("devic.es/one") == 0
    machine.restart_container(0)
    assert machine.node.room("devic.es/one") == 1


def test_without_the_nodes_proc_no_restart_is_assumed_and_none_is_repeated(machine, monkeypatch):
    pod = hold(machine, "restart")
    end_container(machine.node.host, pod.name)
    monkeypatch.setattr("tests.model.node.start_container", lambda *_, **__: None)
    machine.replug("a", SAME_NUMBERS)
    machine.stop_or_start_agent(killed=False, at_once=True)
    assert (pod.stops, faults(machine)) == (1, ["stale"])


@both_apis
def test_a_pod_is_replaced_only_after_the_wait(machine, api):
    hold(machine, "replace", api)
    machine.plug_or_unplug("a", 0)
    assert machine.node.pods
    machine.settle(5)
    assert not machine.node.pods


def test_a_device_that_returns_in_time_costs_only_a_restart(machine):
    pod = hold(machine, "replace")
    for _ in range(4):
        machine.plug_or_unplug("a", 0)
    machine.settle(100)
    assert (list(machine.node.pods), pod.stops) == ([pod.name], 2)


@pytest.mark.parametrize("unplugged", [False, True])
def test_a_scan_that_fails_costs_no_pod(machine, monkeypatch, unplugged):
    pod = hold(machine, "replace")
    if unplugged:
        machine.plug_or_unplug("a", 0)
    monkeypatch.setattr(DeviceFiles, "scan", lambda *_: os.stat("/nonexistent"))
    machine.node.agent.notice_host()
    machine.settle(100)
    assert list(machine.node.pods) == [pod.name]


@both_apis
def test_holders_are_followed_after_the_last_entry_has_left_the_config(machine, api):
    hold(machine, "none", api)
    machine.edit_entry("one", None)
    machine.stop_or_start_kubelet(at_once=False)
    machine.stop_or_start_agent(killed=False, at_once=True)
    machine.stop_or_start_kubelet(at_once=False)
    machine.plug_or_unplug("a", 0)
    assert faults(machine) == ["lost"]
    machine.end_pod(0)
    machine.settle(30)
    assert not machine.node.agent.snapshot.allocations


def test_a_restart_waits_for_the_spec_of_a_device_that_is_served_again(machine):
    pod = hold(machine, "restart", "dra", "glob")
    machine.rename_entry("one", "two")
    machine.settle(12)
    machine.replug("a", 3)
    machine.truncate_claims(restarted=True)
    machine.rename_entry("two", "one")
    assert (pod.stops, faults(machine)) == (1, [])


@both_apis
def test_a_holder_is_mended_after_its_entry_has_changed_api(machine, api):
    pod = hold(machine, "restart", api)
    machine.edit_entry("one", Entry("nodes", 1, "device-plugin" if api == "dra" else "dra", "restart"))
    machine.replug("a", OTHER_NUMBERS)
    assert (pod.stops, faults(machine), pod.numbers) == (1, [], {machine.sticks["a"].tty})
