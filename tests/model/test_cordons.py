"""Set days for the model, whose oracle says that a cordoned stick goes to no new pod and blocks no other."""

import pytest

from hardpoint.core.cordons import Cordons
from tests.model.machine import Entry, Machine


@pytest.fixture
def machine():
    made = Machine()
    yield made
    made.teardown()


def day(machine, spelling, api):
    """The stick `a` is cordoned as ttyUSB0. It returns as ttyUSB1, while no agent runs."""
    machine.begin(Entry(spelling, 2, api), "a")
    machine.cordon_or_uncordon(0, 0)
    machine.stop_or_start_agent(killed=True, at_once=False)
    for stick in ("a", "b", "a"):
        machine.plug_or_unplug(stick, 0)
    machine.rename_entry("one", "two")
    machine.stop_or_start_agent(killed=False, at_once=True)
    for _ in range(3):
        machine.check()
        machine.start_another_pod(0, 0)


@pytest.mark.parametrize("api", ["device-plugin", "dra"])
@pytest.mark.parametrize("spelling", ["glob", "by-id", "nodes"])
def test_a_cordon_follows_its_stick(machine, spelling, api):
    day(machine, spelling, api)
    assert [pod.numbers for pod in machine.node.pods.values()] == [{"/dev/ttyUSB0"}] * 2
    machine.cordon_or_uncordon(0, 0)  # and a pod starts
    assert len(machine.node.pods) == 3


def test_the_oracle_finds_an_agent_that_forgets(machine, monkeypatch):
    monkeypatch.setattr(Cordons, "restored", lambda _: Cordons())
    with pytest.raises(AssertionError, match="a cordoned stick went to a new pod"):
        day(machine, "glob", "dra")
