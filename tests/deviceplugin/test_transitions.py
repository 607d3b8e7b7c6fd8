import pytest

from hardpoint.kubelet.deviceplugin.transitions import (
    REGISTRATION,
    REPLACED,
    Fact,
    Phase,
    Replaced,
    State,
    step,
)

ALONE = Fact.REPLACED_GONE | Fact.OTHERS_GONE


def walk(table, phase, *steps):
    """The phase after each set of facts."""
    return [phase := step(table, State(phase), facts, 0) or phase for facts in steps]


def test_a_stream_stays_open_while_a_later_plugin_lives_and_is_renewed_when_it_has_gone():
    steps = ALONE, ALONE | Fact.ACCEPTED, Fact.REPLACED_ALIVE, Fact.REPLACED_ALIVE, ALONE, ALONE
    assert walk(REGISTRATION, Phase.STARTING, *steps) == [
        Phase.REGISTERING,
        Phase.SERVING,
        Phase.MUTED,
        Phase.MUTED,
        Phase.SHARED,
        Phase.BACKING_OFF,
    ]


def test_a_pause_ends_at_its_deadline_or_with_a_new_kubelet():
    paused = State(Phase.BACKING_OFF, deadline=2)
    assert step(REGISTRATION, paused, ALONE, 1) is None
    assert (
        step(REGISTRATION, paused, ALONE, 2)
        is step(REGISTRATION, paused, Fact.NEW_KUBELET, 1)
        is Phase.STARTING
    )


def test_a_replaced_plugin_is_awaited_only_if_the_kubelet_took_its_socket():
    assert walk(REPLACED, Replaced.SERVING, Fact.REPLACED_GONE) == [Replaced.ABSENT]
    steps = Fact.REPLACED_GONE | Fact.NEW_KUBELET, Fact.REPLACED_GONE, Fact.REPLACED_GONE | Fact.TIMEOUT
    assert walk(REPLACED, Replaced.SERVING, *steps) == [Replaced.EXPECTED, Replaced.EXPECTED, Replaced.ABSENT]


def test_the_kubelet_is_given_time_to_deregister_a_plugin_that_has_left_its_registry():
    left = Fact.REPLACED_GONE | Fact.LEFT_REGISTRY
    phases = walk(REPLACED, Replaced.SERVING, left, left, left | Fact.TIMEOUT)
    assert phases == [Replaced.LEAVING, Replaced.LEAVING, Replaced.ABSENT]


@pytest.mark.parametrize("phase", Phase)
def test_from_any_phase_a_working_kubelet_is_served(phase):
    working = ALONE | Fact.ACCEPTED | Fact.TIMEOUT
    assert walk(REGISTRATION, phase, *[working] * len(Phase))[-1] is Phase.SERVING
