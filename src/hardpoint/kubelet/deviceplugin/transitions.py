"""Registration with the kubelet, as tables. No I/O and no clock: the caller says what holds, and when.

The kubelet knows connections by resource name only, and never dials again by itself. So:

- A resource is registered only while the kubelet's ListAndWatch stream is open.
- Ending our stream would cut off a plugin that registered later, so the stream stays while one lives.
- Once that plugin has gone, our stream gets no more calls, so we register again.
"""

import math
from collections.abc import Mapping
from enum import Enum, Flag, auto
from typing import Generic, NamedTuple, TypeVar

P = TypeVar("P", bound=Enum)


class Fact(Flag):
    TIMEOUT = auto()  # the phase's time is up
    NEW_KUBELET = auto()  # its socket is not the one that was last dealt with
    NO_KUBELET = auto()
    ACCEPTED = auto()  # it has opened its stream
    REFUSED = auto()
    BROKEN = auto()  # the stream has ended, our socket is gone, or our options have changed
    REPLACED_ALIVE = auto()  # a plugin that hardpoint replaces serves the resource
    REPLACED_GONE = auto()
    LEFT_REGISTRY = auto()  # it has gone from plugins_registry, which the kubelet is slow to see
    OTHER_ALIVE = auto()  # another agent answers, or another plugin's socket has appeared
    OTHERS_GONE = auto()  # no other plugin for the resource has a socket


class Phase(Enum):
    STARTING = auto()
    YIELDED = auto()  # left to a replaced plugin, with no stream of ours
    REGISTERING = auto()
    SERVING = auto()
    SHARED = auto()  # serving, but another plugin may be getting the kubelet's calls
    MUTED = auto()  # left to a replaced plugin that came later: our stream is open, and silent
    BACKING_OFF = auto()


class Replaced(Enum):
    """Whether a plugin that hardpoint replaces has the resource."""

    ABSENT = auto()
    SERVING = auto()
    EXPECTED = auto()  # a starting kubelet deleted its socket, which is not the plugin stopping
    LEAVING = auto()  # the kubelet has yet to deregister it, and would cut off whoever has its name by then


# By phase. The first row with a fact that holds gives the next phase, and starts that phase's time anew.
REGISTRATION: Mapping[Phase, Mapping[Fact, Phase]] = {
    Phase.STARTING: {Fact.REPLACED_ALIVE: Phase.YIELDED, Fact.REPLACED_GONE: Phase.REGISTERING},
    Phase.YIELDED: {Fact.REPLACED_GONE: Phase.REGISTERING},
    Phase.REGISTERING: {
        Fact.NEW_KUBELET: Phase.STARTING,
        Fact.ACCEPTED: Phase.SERVING,
        Fact.REFUSED: Phase.BACKING_OFF,
    },
    Phase.SERVING: {
        Fact.BROKEN: Phase.BACKING_OFF,
        Fact.REPLACED_ALIVE: Phase.MUTED,
        Fact.OTHER_ALIVE: Phase.SHARED,
    },
    Phase.SHARED: {
        Fact.BROKEN: Phase.BACKING_OFF,
        Fact.REPLACED_ALIVE: Phase.MUTED,
        Fact.OTHER_ALIVE: Phase.SHARED,
        Fact.OTHERS_GONE | Fact.TIMEOUT: Phase.BACKING_OFF,
    },
    Phase.MUTED: {Fact.BROKEN: Phase.BACKING_OFF, Fact.REPLACED_GONE: Phase.SHARED},
    Phase.BACKING_OFF: {Fact.NEW_KUBELET | Fact.TIMEOUT: Phase.STARTING},
}
REPLACED: Mapping[Replaced, Mapping[Fact, Replaced]] = {
    Replaced.ABSENT: {Fact.REPLACED_ALIVE: Replaced.SERVING},
    Replaced.SERVING: {
        Fact.REPLACED_ALIVE: Replaced.SERVING,
        Fact.NEW_KUBELET | Fact.NO_KUBELET: Replaced.EXPECTED,
        Fact.LEFT_REGISTRY: Replaced.LEAVING,
        Fact.REPLACED_GONE: Replaced.ABSENT,
    },
    Replaced.LEAVING: {Fact.REPLACED_ALIVE: Replaced.SERVING, Fact.TIMEOUT: Replaced.ABSENT},
    Replaced.EXPECTED: {
        Fact.REPLACED_ALIVE: Replaced.SERVING,
        Fact.NEW_KUBELET | Fact.NO_KUBELET: Replaced.EXPECTED,
        Fact.TIMEOUT: Replaced.ABSENT,
    },
}


class State(NamedTuple, Generic[P]):
    phase: P
    deadline: float = math.inf


def step(table: Mapping[P, Mapping[Fact, P]], state: State[P], facts: Fact, now: float) -> P | None:
    """The phase to enter; None if no row applies."""
    if now >= state.deadline:
        facts |= Fact.TIMEOUT
    return next((phase for cause, phase in table[state.phase].items() if cause & facts), None)
