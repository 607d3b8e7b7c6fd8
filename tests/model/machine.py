"""Random days on a node with USB serial sticks.

The oracle knows no device ID. It follows device numbers: on a simulated host, the name of a device file.
"""

import itertools
import json
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from hardpoint.controllers.recovery.executor import RESTARTS
from tests.model.node import Node
from tests.usb import plug_usb

SERIALS = {"a": "A", "twin": "A", "b": "B", "blank": None}
NAMES = ("one", "two", "three")
_USB = {"vendor": "0403", "product": "6001"}
_TTY = [{"kind": "tty", "mountPath": "/dev/stick"}]
SPELLINGS = {
    "glob": {"paths": [{"path": "/dev/ttyUSB*"}]},
    "first": {"paths": [{"path": "/dev/ttyUSB0"}]},
    "by-id": {"paths": [{"path": "/dev/serial/by-id/*"}]},
    "nodes": {"usb": [_USB | {"nodes": _TTY}]},
    "serial": {"usb": [_USB | {"serial": "A", "nodes": _TTY}]},
    "bundle": {"usb": [_USB]},
}


class Entry(NamedTuple):
    spelling: str
    count: int
    api: str
    recovery: str = "none"


class Stick(NamedTuple):
    port: int
    tty: str
    bus_node: str
    unplug: object

    @property
    def numbers(self):
        return {self.tty, self.bus_node}


entries = st.builds(
    Entry,
    st.sampled_from(list(SPELLINGS)),
    st.sampled_from([1, 1, 2]),
    st.sampled_from(["device-plugin", "dra"]),
    st.sampled_from(["none", "restart", "replace"]),
)
sticks, names, index = st.sampled_from(list(SERIALS)), st.sampled_from(NAMES), st.integers(0, 7)
with_agent = precondition(lambda self: self.node.agent)
with_both = precondition(lambda self: self.node.agent and self.node.kubelet_runs)
with_pods = precondition(lambda self: self.node.agent and self.node.kubelet_runs and self.node.pods)


class Machine(RuleBasedStateMachine):
    steps = grants = recoveries = 0

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(prefix="hp", dir="/dev/shm"))
        self.node = Node(self.root, self._plugs_at)
        self.sticks, self.config, self.earlier_lists = {}, {}, {}
        self.bus_numbers = itertools.count(2)
        self.could_have = {}  # by pod: the numbers that its container has, or could have had since it started
        self.named = {}  # by pod: the stick that it was given by name, and so keeps wherever that is
        self.serials = {}  # by pod: those of the sticks that it was given
        self.cordons = {}  # by annotation: a serial, and a port if that serial did not tell the stick apart
        self.granted_by = {}  # by pod: the entry's name, and the entry then

    def _plugs_at(self, numbers):
        return {stick.bus_node for stick in self.sticks.values() if stick.numbers & numbers}

    def teardown(self):
        shutil.rmtree(self.root)

    @property
    def config_text(self):
        devices = [
            {"name": name, "api": entry.api, "groups": [SPELLINGS[entry.spelling] | {"count": entry.count}]}
            | {"recovery": entry.recovery, "replaceAfter": 7}
            for name, entry in self.config.items()
        ]
        return json.dumps({"devices": devices})

    def settle(self, seconds=2.5):
        if self.node.agent:
            self.node.settle(seconds)
            while self.node.stopped:
                pod = self.node.stopped.pop()
                self._check_stopped(pod)
                self.could_have[pod.name] = set(pod.numbers)
                self.node.settle(8)
            for pod in self.node.pods.values():
                self.could_have[pod.name] |= self.node.numbers_at_start(pod)
                if stick := self.sticks.get(self.named.get(pod.name)):
                    self.could_have[pod.name].add(stick.tty)
                if pod.deleted:  # Its links have gone, and its hardware is still its own until it stops.
                    own = [key for key in self.sticks if SERIALS[key] in self.serials[pod.name]]
                    self.could_have[pod.name].update(self.sticks[key].tty for key in own)

    def _check_stopped(self, pod):
        Machine.recoveries += 1
        wanted = self.config[pod.resource.partition("/")[2]].recovery
        assert wanted == "replace" or (wanted == "restart" and pod.name in self.node.pods)

    def note_lists(self):
        if self.node.agent:
            self.earlier_lists = {name: self.node.listed(f"devic.es/{name}") for name in self.config}

    @initialize(entry=entries, stick=sticks)
    def begin(self, entry, stick):
        self.config["one"] = entry
        self.plug_or_unplug(stick, 0)
        self.node.start_agent(self.config_text)
        self.settle()

    @rule(stick=sticks, place=index)
    def plug_or_unplug(self, stick, place):
        self.note_lists()
        (self._unplug if stick in self.sticks else self._plug)(stick, place)
        self.settle()

    @rule(stick=sticks, place=index)
    def replug(self, stick, place):
        """Faster than the agent looks."""
        self.note_lists()
        if stick in self.sticks:
            self._unplug(stick)
        self._plug(stick, place)
        self.settle()

    def _plug(self, name, place):
        """The kernel takes the lowest minor that is free, and one stays taken while a dead file is open."""
        host, plugged = self.node.host, self.sticks.values()
        port = [n for n in range(1, 7) if n not in {each.port for each in plugged}][place % 2]
        tty = [n for n in range(6) if f"/dev/ttyUSB{n}" not in {each.tty for each in plugged}][place // 4]
        number = next(self.bus_numbers)
        unplug = plug_usb(
            host, f"1-{port}", "0403:6001", number, SERIALS[name], [f"ttyUSB{tty}/tty/ttyUSB{tty}"]
        )
        self.sticks[name] = Stick(port, f"/dev/ttyUSB{tty}", f"/dev/bus/usb/001/{number:03}", unplug)
        host.link(f"/dev/serial/by-id/{name}", f"/dev/ttyUSB{tty}")
        self.node.host_changed()

    def _unplug(self, name, _=None):
        self.sticks.pop(name).unplug()
        self.node.host.remove(f"/dev/serial/by-id/{name}")
        self.node.host_changed()

    @with_agent
    @rule(choice=index, other=index)
    def cordon_or_uncordon(self, choice, other):
        self.note_lists()
        if self.cordons and other != 1:  # mostly one at a time, or few pods would start
            del self.cordons[key := list(self.cordons)[choice % len(self.cordons)]]
            self.node.uncordon(key)
        elif self.sticks:
            name, stick = list(self.sticks.items())[choice % len(self.sticks)]
            unique = SERIALS[name] and [SERIALS[each] for each in self.sticks].count(SERIALS[name]) == 1
            paths = [stick.tty, f"/dev/serial/by-id/{name}", stick.bus_node]
            if key := self.node.cordon(paths[other % 3]):
                self.cordons[key] = SERIALS[name], None if unique else stick.port
        self.settle()
        if self.node.kubelet_runs:  # a pod tries its luck, perhaps by the list from before
            self.start_pod(other, choice, old_list=other % 2)

    @property
    def cordoned(self):
        """The numbers of the cordoned sticks."""
        return {
            number
            for name, stick in self.sticks.items()
            if {(SERIALS[name], None), (SERIALS[name], stick.port)} & {*self.cordons.values()}
            for number in stick.numbers
        }

    @rule(name=names, entry=st.none() | entries)
    def edit_entry(self, name, entry):
        self._edit({key: each for key, each in (self.config | {name: entry}).items() if each})

    @rule(old=names, new=names)
    def rename_entry(self, old, new):
        self._edit({new if name == old else name: entry for name, entry in self.config.items()})

    def _edit(self, config):
        self.note_lists()
        self.config = config
        if self.node.agent:
            self.node.configure(self.config_text)
        self.settle()

    @rule(killed=st.booleans(), at_once=st.booleans())
    def stop_or_start_agent(self, killed, at_once):
        if running := self.node.agent:
            self.node.stop_agent(killed)
        if at_once or not running:
            self.node.start_agent(self.config_text)
            self.settle()

    @with_pods
    @rule(restarted=st.booleans())
    def truncate_claims(self, restarted):
        """Live claims stand in for the records. A force-deleted pod has none."""
        claims = self.root / "state_dir/claims.json"
        if claims.exists() and not any(pod.deleted for pod in self.node.pods.values()):
            claims.write_text(claims.read_text()[:20])
            if restarted:
                self.stop_or_start_agent(killed=True, at_once=True)
            self.node.agent.notice_claims_file()
            self.settle(11)

    @rule(at_once=st.booleans())
    def stop_or_start_kubelet(self, at_once):
        for _ in range(1 + at_once):
            self.node.stop_or_start_kubelet()
            self.settle(6)

    @with_both
    @rule(entry=index, choice=index, old_list=st.booleans())
    def start_pod(self, entry, choice, old_list):
        if not self.config:
            return
        name = list(self.config)[entry % len(self.config)]
        resource = f"devic.es/{name}"
        listed = (old_list and self.earlier_lists.get(name)) or self.node.listed(resource)
        if not (free := self.node.unheld(resource, *listed)):
            return
        others = [other.numbers | self.node.numbers_at_start(other) for other in self.node.pods.values()]
        if pod := self.node.admit(resource, listed[0], free[choice % len(free)]):
            Machine.grants += 1
            self.granted_by[pod.name] = name, self.config[name]
            assert pod.numbers, "the pod was admitted, and its container cannot start"
            assert not pod.numbers & self.cordoned, "a cordoned stick went to a new pod"
            self.could_have[pod.name] = set(pod.numbers)
            given = [key for key, stick in self.sticks.items() if stick.numbers & pod.numbers]
            self.serials[pod.name] = {SERIALS[key] for key in given}
            for stick in (each for each in self.sticks.values() if each.numbers & pod.numbers):
                if self.config[name].spelling == "by-id":
                    self.named[pod.name] = next(key for key, each in self.sticks.items() if each == stick)
                holders = 1 + sum(bool(numbers & stick.numbers) for numbers in others)
                assert holders <= self.config[name].count, f"two holders of {stick.tty}"
        self.settle()

    @with_both
    @rule(entry=index, choice=index)
    def start_another_pod(self, entry, choice):
        self.start_pod(entry, choice, old_list=False)

    def _pod(self, choice):
        return list(self.node.pods.values())[choice % len(self.node.pods)]

    @with_pods
    @rule(choice=index)
    def end_pod(self, choice):
        self.node.end(self._pod(choice))
        self.settle(8)

    @with_pods
    @rule(choice=index, noticed=st.booleans())
    def force_delete_pod(self, choice, noticed):
        if (pod := self._pod(choice)).numbers:  # with no container to stop, it ends at once
            self.note_lists()
            pod.deleted = True
            self.settle(8 if noticed else 0)

    @with_pods
    @rule(choice=index)
    def restart_container(self, choice):
        if not (pod := self._pod(choice)).deleted:
            self.node.start_container(pod)
            name, entry = self.granted_by[pod.name]
            # A pod keeps a bundle's other dongles, and a stick that it cannot get since its entry changed.
            if entry.spelling != "bundle" and (pod.numbers or self.config.get(name) == entry):
                self.could_have[pod.name] = set(pod.numbers)
            self.settle()

    def check_reports(self):
        reported = {each.holder.pod: each.kind for each in self.node.agent.snapshot.faults}
        for pod in (pod for pod in self.node.pods.values() if not pod.deleted):
            stale, (name, entry) = self.node.is_stale(pod), self.granted_by[pod.name]
            assert stale or reported.get(pod.name) != "stale", "a container that works is called stale"
            assert not stale or pod.name in reported, "nothing is said of a stale container"
            if self.config.get(name) == entry and entry.recovery != "none" and pod.stops < RESTARTS:
                numbers = self.node.numbers_at_start(pod)
                assert not (stale and numbers) or numbers & self.cordoned, "a container is left stale"

    @invariant()
    def check(self):
        Machine.steps += 1
        if self.node.agent and self.node.kubelet_runs:
            self.check_offers()
            self.check_reports()

    def check_offers(self):
        taken = {number for pod in self.node.pods for number in self.could_have[pod]} | self.cordoned
        for name, entry in self.config.items():
            matching = [stick for key, stick in self.sticks.items() if _matches(entry, key, stick)]
            free = [stick for stick in matching if not stick.numbers & taken]
            # A bundle has every match, so it is sure to be offered only if all are free.
            units = len(free) if entry.spelling != "bundle" else bool(free) and free == matching
            assert self.node.room(f"devic.es/{name}") >= units * entry.count, f"{name} keeps back {free}"


def _matches(entry, name, stick):
    return {"first": stick.tty == "/dev/ttyUSB0", "serial": SERIALS[name] == "A"}.get(entry.spelling, True)
