"""What must hold on the node. It knows no device ID and none of the agent's state, only physical sticks.

A container has paths and numbers, and the bus says which stick those lead to. A pod's own sticks are those
that it first started with. Two sticks that nothing on the host could tell apart count as one thing.
"""

from collections import Counter
from typing import NamedTuple

from tests.model.node import DRA


class Belief(NamedTuple):
    """What someone who watches the host could know of a stick, besides its label."""

    port: int  # where it was last seen
    by_port: bool  # Its label is not enough: it has no serial, or it has been seen beside a twin.


class Own:
    """One file of a stick that a pod was given.

    The agent may or may not have seen a state of the host that lasted only a moment, so there can be several
    beliefs. A stick is possibly the pod's if one of them says so, and surely if all do.
    """

    def __init__(self, bus, plug, path, is_tty, beliefs, any_serial):
        self.granted, self.label, self.is_tty = plug, plug.label, is_tty
        self._path, self._beliefs, self._any_serial = path, beliefs, any_serial
        self.look(bus, surely=True)

    def _alike(self, bus):
        if self._any_serial:
            return [plug for plug in bus.plugs.values() if plug.label[0] == self.label[0]]
        return bus.alike(self.label)

    def forget(self, bus):
        """The agent has lost its notes, and so may no longer know that there is a twin."""
        if self.label[1]:
            self._beliefs.add(Belief(self.surely(bus).port, False))
        self.look(bus, surely=True)

    def look(self, bus, surely):
        alike = self._alike(bus)
        after = {self._after_look(belief, alike) for belief in self._beliefs}
        self._beliefs = after if surely else after | self._beliefs

    @staticmethod
    def _after_look(belief, alike):
        if belief.by_port or not alike:
            return belief
        return Belief(alike[0].port, False) if len(alike) == 1 else Belief(belief.port, True)

    def possibly(self, bus):
        """The plugs that could be this stick. None among them says that it could be absent."""
        alike = self._alike(bus)
        in_port = {plug.port: plug for plug in alike}
        return {in_port.get(self._after_look(belief, alike).port) for belief in self._beliefs}

    def surely(self, bus):
        plugs = self.possibly(bus)
        return plugs.pop() if len(plugs) == 1 else None

    def numbers_of(self, plug):
        return plug.files[plug.tty if self.is_tty else plug.bus_node]

    def is_in(self, files, plug):
        """libusb works a bus node's path out from its present number. Any other path stays as it was."""
        path = plug.bus_node if self._path.startswith("/dev/bus/usb/") else self._path
        numbers = self.numbers_of(plug)
        return files.by_path.get(path) == numbers and numbers in files.allowed


class Holding(NamedTuple):
    entries: dict  # by resource: as the config had them at the grant
    own: list
    sharers: set  # the earlier pods that it was meant to share a stick with


class Oracle:
    def __init__(self):
        self.node = None
        self.config = {}  # entries, by resource
        self.cordons = {}  # by annotation: a label, and a port if that did not tell the stick apart
        self.counts = Counter()
        self._holdings, self._plugs_at_start = {}, {}  # by pod
        self._own_behind = {}  # by pod: the numbers that its container started with, each with its Own
        self._twins_seen = set()  # labels
        self._has_changed_under_a_holder = False  # After that, an ID may not be what a first scan would give.

    @property
    def _bus(self):
        return self.node.bus

    def _holders(self):
        return [(pod, self._holdings[pod]) for pod in self.node.pods.values() if pod in self._holdings]

    # What a pod has.

    def _reached(self, pod):
        """The plugs that its running container can open now."""
        return set(map(self._bus.behind, pod.files.allowed)) - {None} if pod.files else set()

    def _files_now(self, pod):
        """For each file of its running container that opens anything: what it was for, and what it opens."""
        files = self._own_behind[pod] if pod.files else ()
        return [(own, self._bus.behind(numbers)) for numbers, own in files if self._bus.behind(numbers)]

    def _possibly_own(self, pod):
        return {plug for own in self._holdings[pod].own for plug in own.possibly(self._bus)} - {None}

    def _surely_own(self, pod):
        return {own.surely(self._bus) for own in self._holdings[pod].own} - {None}

    def has_its_hardware(self, pod):
        """Whether its sticks are surely there, and no other pod has as good a claim to one."""
        if not all(own.surely(self._bus) for own in self._holdings[pod].own):
            return False
        return not self._surely_own(pod) & self._disputed(pod)

    def _disputed(self, pod):
        """A stick has one owner. So one that has moved into the port of its pod's other stick is not both."""
        stands_for = {(own.surely(self._bus), own.granted) for own in self._holdings[pod].own}
        times = Counter(plug for plug, _ in stands_for if plug)
        return self._claimed_by_rivals(pod) | {plug for plug in times if times[plug] > 1}

    def _claimed_by_rivals(self, pod):
        rivals = (other for other, _ in self._holders() if not self._may_share(pod, other))
        return {plug for other in rivals for plug in self._possibly_own(other)}

    def _may_share(self, pod, other):
        return pod is other or other in self._holdings[pod].sharers or pod in self._holdings[other].sharers

    def is_stale(self, pod):
        return bool(pod.files) and self._reached(pod) != self._plugs_at_start[pod]

    def cordoned(self):
        named = set(self.cordons.values())
        return {
            plug for plug in self._bus.plugs.values() if {(plug.label, None), (plug.label, plug.port)} & named
        }

    # What the node reports.

    def can_be_adopted(self):
        """Whether the host and the kubelet still show which hardware each pod was given."""
        entries = [entry for _, holding in self._holders() for entry in holding.entries.values()]
        if any(entry.spelling == "port" for entry in [*entries, *self.config.values()]):
            return False
        for pod, holding in self._holders():
            # The checkpoint has a link's path. What is behind a CDI name, only a scan can say.
            has_links = self.node.runtime == "containerd" and not pod.through(DRA)
            has_same_entries = holding.entries.items() <= self.config.items()
            is_as_granted = has_same_entries and not self._has_changed_under_a_holder
            is_known = all(own.surely(self._bus) for own in holding.own)
            if not (is_known and (has_links or is_as_granted)):
                return False
        pods = self.node.pods.values()
        return all(pod.files and not (pod.deleted or pod.is_init or self.is_stale(pod)) for pod in pods)

    def agent_forgets(self):
        for _, holding in self._holders():
            for own in holding.own:
                own.forget(self._bus)

    def bus_changed(self):
        self._has_changed_under_a_holder |= bool(self.node.pods)

    def agent_may_look(self):
        self._look(surely=False)

    def agent_looks(self):
        self._look(surely=True)

    def _look(self, surely):
        labels = Counter(plug.label for plug in self._bus.plugs.values())
        self._twins_seen.update(label for label, count in labels.items() if count > 1)
        claimed = {pod: self._claimed_by_rivals(pod) for pod, _ in self._holders()}
        for pod, holding in self._holders():
            for own in holding.own:
                # A look-alike that is another pod's says nothing of where this pod's stick is.
                is_anothers = not claimed[pod].isdisjoint(own.possibly(self._bus))
                own.look(self._bus, surely and not is_anothers)

    def started(self, pod):
        self.counts["starts"] += 1
        self._plugs_at_start[pod] = self._reached(pod)
        if pod not in self._holdings:
            self.granted(pod, pod.files)
        assert self._reached(pod) <= self._possibly_own(pod), f"{pod.name} starts with other hardware"
        self._own_behind[pod] = []
        for own in self._holdings[pod].own:
            plugs = [plug for plug in own.possibly(self._bus) if plug and own.is_in(pod.files, plug)]
            assert plugs, f"{pod.name} starts without its stick"
            self._own_behind[pod].append((own.numbers_of(plugs[0]), own))

    def granted(self, pod, files):
        self.counts["grants"] += 1
        entries = {request.resource: self.config[request.resource] for request in pod.requests}
        plugs, sharers = set(map(self._bus.behind, files.allowed)), set()
        assert plugs, f"{pod.name} starts without its stick"
        assert not plugs & self.cordoned(), "a cordoned stick went to a new pod"
        for plug in plugs:
            counts = [entry.count for entry in entries.values() if entry.matches(plug, self._bus)]
            assert counts, f"{pod.name} has {plug}, which it did not ask for"
            others = {other for other, _ in self._holders() if plug in self._surely_own(other)}
            assert len(others) < max(counts), f"two holders of {plug.tty}"
            if max(counts) > 1:
                sharers.update(other for other, _ in self._holders() if plug in self._possibly_own(other))
        own = [self._own(path, numbers, entries) for path, numbers in files.by_path.items()]
        self._holdings[pod] = Holding(entries, own, sharers)

    def _own(self, path, numbers, entries):
        plug = self._bus.behind(numbers)
        any_serial = any(entry.names_port_at(path, resource) for resource, entry in entries.items())
        beliefs = {Belief(plug.port, any_serial or plug.label[1] is None)}
        if plug.label in self._twins_seen:
            beliefs.add(Belief(plug.port, True))
        return Own(self._bus, plug, path, numbers == plug.files[plug.tty], beliefs, any_serial)

    def did_not_start(self, pod):
        """The agent, if it runs, has seen the host as it is."""
        why = f"{pod.name} has its hardware, and does not start: {pod.why_waiting}"
        assert pod in self._holdings, why
        if self.node.agent:
            assert not self.has_its_hardware(pod), why
        elif pod.through(DRA) == pod.requests and pod.is_prepared:
            is_undisturbed = self._plugs_at_start.get(pod) == self._surely_own(pod)
            assert not (is_undisturbed and self.has_its_hardware(pod)), why

    def stopped_for_wrong_hardware(self, pod):
        self.counts["stops"] += 1
        disputed = self._disputed(pod)
        changed = ((own, plug) for own, plug in self._files_now(pod) if plug not in self._plugs_at_start[pod])
        is_wrong = any(plug != own.surely(self._bus) or plug in disputed for own, plug in changed)
        assert is_wrong, f"{pod.name} was stopped, though each of its files leads to its own stick"

    def restarted(self, pod, resource):
        self.counts["restarts"] += 1
        assert self.config[resource].recovery != "none", f"{pod.name} was restarted, which nobody asked for"
        assert self.is_stale(pod), f"{pod.name} was restarted, though it works"
        is_there = all(own.possibly(self._bus) - {None} for own in self._holdings[pod].own)
        assert is_there, f"{pod.name} was restarted while its stick was away"

    def evicted(self, pod, resource):
        self.counts["evictions"] += 1
        assert self.config[resource].recovery == "replace", f"{pod.name} was evicted, which nobody asked for"
        assert not self.has_its_hardware(pod), f"{pod.name} was evicted, though its hardware works"

    def rejected(self, pod):
        """With no agent there is no list, and nothing that hardpoint could do."""
        self.counts["rejections"] += 1
        is_working = self.node.agent and self.has_its_hardware(pod)
        assert not is_working, f"the kubelet killed {pod.name}, though its hardware works"

    # What is asked after every step.

    def check(self):
        """While no agent runs, nothing can stop a running container whose numbers go to another stick."""
        if not self.node.agent:
            return
        self.check_containers()
        if self.node.kubelet_runs:
            self.check_offers()
            self.check_reports()

    def check_containers(self):
        reached = {pod: self._reached(pod) for pod, _ in self._holders()}
        for pod, plugs in reached.items():
            for own, plug in self._files_now(pod):
                assert plug in own.possibly(self._bus), f"{pod.name} reaches other hardware"
            for other in reached:
                is_apart = plugs.isdisjoint(reached[other])
                assert is_apart or self._may_share(pod, other), f"{pod.name} and {other.name} have one stick"

    def check_offers(self):
        taken = self.cordoned().union(*(self._possibly_own(pod) for pod, _ in self._holders()))
        for resource, entry in self.config.items():
            matching = [plug for plug in self._bus.plugs.values() if entry.matches(plug, self._bus)]
            free = [plug for plug in matching if plug not in taken]
            # These have every match in one device, which is sure to be offered only if all are free.
            is_whole = entry.spelling in ("bundle", "pair")
            units = (bool(free) and free == matching) if is_whole else len(free)
            assert self.node.room(resource) >= units * entry.count, f"{resource} keeps back {free}"

    def check_reports(self):
        faults = self.node.agent.snapshot.faults
        for pod, holding in self._holders():
            if pod.deleted or pod.is_init:  # The kubelet names no holder to report on.
                continue
            kinds = {fault.kind for fault in faults if fault.holder.pod == pod.name}
            if not self.is_stale(pod):
                assert not (pod.files and kinds), f"{pod.name} works, and is called {kinds}"
                continue
            assert kinds, f"nothing is said of {pod.name}, which is stale"
            entries = holding.entries.items()
            is_asked_for = all(
                self.config.get(name) == entry and entry.recovery != "none" for name, entry in entries
            )
            can_restart = self.has_its_hardware(pod) and not self._surely_own(pod) & self.cordoned()
            assert not (is_asked_for and can_restart), f"{pod.name} is left stale"
