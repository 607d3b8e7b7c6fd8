"""What recovery does, and when. The oracle fails a day on which the wrong thing is stopped."""

import os

import pytest

from hardpoint.providers.files import DeviceFiles
from tests.container_processes import end_container, start_container
from tests.model.machine import Entry

both_apis = pytest.mark.parametrize("api", ["device-plugin", "dra"])
SAME_NUMBERS, OTHER_NUMBERS = 0, 4


def hold(machine, recovery, api="device-plugin", spelling="nodes"):
    machine.do("edit_entry", "one", Entry(spelling, 1, api, recovery))
    machine.do("plug_or_unplug", "a")
    machine.do("start_pod")
    (pod,) = machine.node.pods.values()
    return pod


def faults(machine):
    return [fault.kind for fault in machine.node.agent.snapshot.faults]


def restarts(machine):
    return machine.oracle.counts["restarts"]


def has_its_tty(machine, pod):
    plug = machine.node.bus.plugs["a"]
    return pod.files.allowed == {plug.files[plug.tty]}


@both_apis
@pytest.mark.parametrize("place", [SAME_NUMBERS, OTHER_NUMBERS])
def test_by_default_a_container_is_stale_until_it_restarts(machine, api, place):
    pod = hold(machine, "none", api)
    machine.do("plug_or_unplug", "a")
    assert faults(machine) == ["lost"]
    machine.do("plug_or_unplug", "a", place)
    machine.do("restart_agent")
    machine.do("wait", 100)
    assert (faults(machine), pod.starts) == (["stale"], 1)
    machine.do("restart_container")
    assert faults(machine) == [] and has_its_tty(machine, pod)


@both_apis
def test_a_replug_while_no_agent_ran_is_mended(machine, api):
    hold(machine, "restart", api)
    machine.do("stop_agent")
    machine.do("replug", 0, SAME_NUMBERS)
    machine.do("start_agent")
    assert (restarts(machine), faults(machine)) == (1, [])


@both_apis
def test_a_container_that_was_starting_as_its_stick_went_is_stopped_too(machine, api):
    pod, node = hold(machine, "none", api), machine.node
    end_container(node.host, pod.name)  # The runtime has read its files, and it has no process yet.
    node.unplug("a")
    node.settle(0.3)
    start_container(node.host, pod.name, started=node.now)
    node.container_changes += 1
    node.settle(10)
    machine.do("plug_or_unplug", "b", SAME_NUMBERS)
    assert pod.files is None


def test_with_no_stored_holders_a_link_counts_for_more_than_an_id(machine):
    pod = hold(machine, "restart", spelling="glob")
    machine.do("plug_or_unplug", "b")
    machine.do("reset_hub")
    machine.node.stop_agent(killed=True)
    (machine.root / "state/hardware.json").unlink()
    machine.do("start_agent")
    machine.do("restart_container")
    assert has_its_tty(machine, pod)


def test_old_numbers_are_withheld_until_the_container_has_been_stopped(machine, monkeypatch):
    """The operator has withheld the runtime's socket, so only a restart of its own ends the container."""
    hold(machine, "none")
    monkeypatch.setattr(machine.node, "stop_for_wrong_hardware", lambda _: None)
    machine.replug(0, OTHER_NUMBERS)
    machine.plug_or_unplug("b", SAME_NUMBERS)
    assert machine.node.room("devic.es/one") == 0
    machine.do("restart_container")
    assert machine.node.room("devic.es/one") == 1


def test_without_the_nodes_proc_no_restart_is_assumed_and_none_is_repeated(machine, monkeypatch):
    pod = hold(machine, "restart")
    for name in (pod.name, "coredns"):
        end_container(machine.node.host, name)
    monkeypatch.setattr("tests.model.node.start_container", lambda *_, **__: None)
    machine.replug(0, SAME_NUMBERS)
    machine.restart_agent(killed=False)
    assert (restarts(machine), faults(machine)) == (1, ["stale"])


@both_apis
def test_a_pod_is_replaced_only_after_the_wait(machine, api):
    hold(machine, "replace", api)
    machine.do("plug_or_unplug", "a")
    assert machine.node.pods
    machine.do("wait", 5)
    assert not machine.node.pods


def test_a_device_that_returns_in_time_costs_only_a_restart(machine):
    pod = hold(machine, "replace")
    for _ in range(4):
        machine.do("plug_or_unplug", "a")
    machine.do("wait", 100)
    assert (list(machine.node.pods), restarts(machine)) == ([pod.name], 2)


@pytest.mark.parametrize("unplugged", [False, True])
def test_a_scan_that_fails_costs_no_pod(machine, monkeypatch, unplugged):
    pod = hold(machine, "replace")
    if unplugged:
        machine.do("plug_or_unplug", "a")
    monkeypatch.setattr(DeviceFiles, "scan", lambda *_: os.stat("/nonexistent"))
    machine.node.agent.notice_host()
    machine.wait(100)
    assert list(machine.node.pods) == [pod.name]


@both_apis
def test_holders_are_followed_after_the_last_entry_has_left_the_config(machine, api):
    hold(machine, "none", api)
    machine.do("edit_entry", "one", None)
    for step in ("stop_kubelet", "restart_agent", "start_kubelet"):
        machine.do(step)
    machine.do("plug_or_unplug", "a")
    assert faults(machine) == ["lost"]
    machine.do("end_pod")
    assert not machine.node.agent.snapshot.allocations


def test_a_claim_is_mended_after_its_record_was_lost_and_its_entry_was_away(machine):
    hold(machine, "restart", "dra", "glob")
    machine.do("rename_entry", "one", "two")
    machine.do("replug", 0, 3)
    machine.do("truncate_claims", True)
    machine.do("rename_entry", "two", "one")
    assert (restarts(machine), faults(machine)) == (1, [])


@both_apis
def test_a_holder_is_mended_after_its_entry_has_changed_api(machine, api):
    pod = hold(machine, "restart", api)
    machine.do("edit_entry", "one", Entry("nodes", 1, "device-plugin" if api == "dra" else "dra", "restart"))
    machine.do("replug", 0, OTHER_NUMBERS)
    assert (restarts(machine), faults(machine)) == (1, []) and has_its_tty(machine, pod)


def test_a_holder_that_was_adopted_by_its_link_keeps_its_stick_through_a_reboot(machine):
    machine.do("edit_entry", "one", Entry("glob"))
    machine.do("plug_or_unplug", "a", OTHER_NUMBERS)
    machine.do("start_pod")
    machine.do("replug", 0, SAME_NUMBERS)
    machine.do("restart_container")
    machine.do("lose_stored_holders")
    machine.do("plug_or_unplug", "b", OTHER_NUMBERS)
    machine.do("reboot", True)
    (pod,) = machine.node.pods.values()
    assert has_its_tty(machine, pod)


@both_apis
def test_a_pod_whose_stick_has_lost_only_a_name_is_left_alone(machine, api):
    hold(machine, "replace", api, "by-id")
    node = machine.node
    node.host.remove(node.bus.plugs["a"].by_id)
    node.agent.notice_host()
    node.settle(30)
    assert (len(node.pods), faults(machine)) == (1, [])


def test_a_new_agent_knows_the_spare_id_that_a_pod_holds(machine):
    hold(machine, "none", spelling="first")
    machine.do("plug_or_unplug", "a")
    machine.do("plug_or_unplug", "b")
    machine.do("end_pod")
    machine.do("start_pod")
    (held,) = machine.node.agent.snapshot.allocations
    machine.do("restart_agent")
    assert list(machine.node.agent.snapshot.offers[held.resource].devices) == [held.id]
