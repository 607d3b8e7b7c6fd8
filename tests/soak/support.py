"""What the soak tests share."""

import contextlib
import hashlib
import os
import random
import re
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple

from tests.support import eventually

SEED = int(os.environ.get("SOAK_SEED", "1"))
CALM_SECONDS = 1
GRANT_SECONDS = 2  # a grant counts as held this long, even if its pod ends before the kubelet has listed it

# The agent, which also says at SIGUSR1 what only it can count.
COUNTING_AGENT = (
    sys.executable,
    "-c",
    """
import asyncio, gc, os, signal
from hardpoint.cli import main

def count(*_):
    gc.collect()
    os.write(2, f"counted {len(asyncio.all_tasks())} tasks, {len(gc.get_objects())} objects\\n".encode())

signal.signal(signal.SIGUSR1, count)
main()
""",
    "agent",
)


class Soak:
    """One test's length, its dice, and its figures."""

    def __init__(self, long):
        self.long = long
        self.random = random.Random(SEED)
        self.figures = []
        self.slowest = None
        self.due_from = 0

    def pick(self, short, long):
        return long if self.long else short

    async def calm(self, invariant):
        """The faults have stopped, so `invariant()` must become true: in the long form, within a second."""
        self.due_from = time.monotonic()
        await eventually(invariant, timeout=60)
        self.slowest = max(self.slowest or 0, time.monotonic() - self.due_from)

    def summary(self):
        calm = [] if self.slowest is None else [f"slowest recovery {self.slowest:.2f} s"]
        return "; ".join(calm + self.figures)


class Usage(NamedTuple):
    kibibytes: int
    descriptors: int
    threads: int

    @classmethod
    def of(cls, pid):
        status = Path(f"/proc/{pid}/status").read_text()
        resident, threads = (int(re.search(rf"{key}:\s*(\d+)", status)[1]) for key in ("VmRSS", "Threads"))
        return cls(resident, len(os.listdir(f"/proc/{pid}/fd")), threads)

    def is_flat_since(self, before):
        """A poll or a scan in flight may hold a descriptor or a thread."""
        return (
            self.kibibytes <= before.kibibytes + 3072
            and self.descriptors <= before.descriptors + 1
            and self.threads <= before.threads + 1
        )


async def tasks_and_objects(agent):
    """Of a COUNTING_AGENT."""

    def counts():
        return re.findall(r"counted (\d+) tasks, (\d+) objects\n", agent.log())

    earlier = len(counts())
    agent.process.send_signal(signal.SIGUSR1)
    return tuple(map(int, (await eventually(lambda: counts()[earlier:]))[0]))


@contextlib.contextmanager
def frozen(agent):
    agent.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        agent.process.send_signal(signal.SIGCONT)


WIDGET = "devic.es/widget"
WIDGETS = "devices: [{name: widget, groups: [{paths: [{path: /dev/widget*}]}]}]"


class Widgets:
    """Exclusive devices that come and go, and pods that hold them."""

    def __init__(self, host, kubelet, soak):
        self.plugged = set()
        self._host, self._kubelet, self._soak, self._dice = host, kubelet, soak, soak.random
        self._paths = {}  # by pod
        self._granted = {}  # when, by device ID
        self._ended = {}  # when its pod ended, by device ID

    def toggle(self, number):
        (self._host.remove if number in self.plugged else self._host.plug)(f"/dev/widget{number}")
        self.plugged ^= {number}

    def are_advertised(self):
        """The kubelet's healthy devices are exactly the host's, apart from lost ones that pods hold."""
        listed = self._kubelet.devices.get(WIDGET)
        held = {id for pod in self._paths for id in self._kubelet.pods[pod][WIDGET]}
        fresh = {id for id, when in self._granted.items() if time.monotonic() - when < GRANT_SECONDS}
        plugged, healthy = set(map(_id, self.plugged)), {id for id in listed or () if listed[id]}
        if plugged <= healthy and (extra := healthy - plugged - held) and extra <= fresh:
            self._soak.due_from = time.monotonic()
        return listed is not None and plugged <= healthy <= plugged | held

    def note_new_kubelet(self):
        """A new kubelet may have yet to list a pod, so one that just ended counts as held for a moment."""
        now = time.monotonic()
        self._granted |= {id: now for id, when in self._ended.items() if now - when < GRANT_SECONDS}

    async def change_holders(self):
        """End one pod or start one, which must get a present device that no other has."""
        free = {f"/dev/widget{number}" for number in self.plugged} - set(self._paths.values())
        if free and self._dice.random() < 0.6:
            pod = f"pod-{self._dice.getrandbits(48):x}"
            (self._paths[pod],) = (await self._kubelet.admit(pod, WIDGET)).host_paths
            assert self._paths[pod] in free
            self._granted |= dict.fromkeys(self._kubelet.pods[pod][WIDGET], time.monotonic())
        elif self._paths:
            pod = self._dice.choice(sorted(self._paths))
            self._ended |= dict.fromkeys(self._kubelet.pods[pod][WIDGET], time.monotonic())
            self._kubelet.delete(pod)
            del self._paths[pod]


def _id(number):
    return hashlib.sha1(f"0/dev/widget{number}".encode()).hexdigest()
