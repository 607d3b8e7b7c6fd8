"""Set days for the model, whose oracle says that a cordoned stick goes to no new pod and blocks no other."""

import pytest

from tests.model.machine import Entry


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
@pytest.mark.parametrize("spelling", ["glob", "by-id", "nodes"])
def test_a_cordon_follows_its_stick(machine, spelling, api):
    """The stick `a` is cordoned as ttyUSB0. It returns as ttyUSB1, while no agent runs."""
    machine.do("edit_entry", "one", Entry(spelling, 2, api))
    machine.do("plug_or_unplug", "a")
    machine.do("cordon", 0)
    machine.do("stop_agent")
    for stick in ("a", "b", "a"):
        machine.do("plug_or_unplug", stick)
    machine.do("rename_entry", "one", "two")
    machine.do("start_agent")
    for _ in range(3):
        machine.do("start_pod")
    plug = machine.node.bus.plugs["b"]
    assert [pod.files.allowed for pod in machine.node.pods.values()] == [{plug.files["/dev/ttyUSB0"]}] * 2
    machine.do("uncordon")
    machine.do("start_pod")
    assert len(machine.node.pods) == 3


def test_a_cordon_on_a_stick_that_took_a_holders_id_is_not_the_holders(machine):
    machine.do("edit_entry", "one", Entry("glob", 1, "dra"))
    machine.do("plug_or_unplug", "a")
    machine.do("start_pod")
    for stick in ("a", "b"):
        machine.do("plug_or_unplug", stick)
    machine.do("cordon", 0)
    machine.do("plug_or_unplug", "b")
    (fault,) = machine.node.agent.snapshot.faults
    assert (fault.kind, fault.cordoned) == ("lost", False)
