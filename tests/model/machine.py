"""Days on a node with USB serial sticks: the steps that can happen, and how random days are drawn.

Each step is a method. Its arguments are small numbers and names that mean something in any state, so that a
day that fails can be cut down to the steps that matter.
"""

import contextlib
import functools
import json
import random
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from hardpoint._util.errors import HardpointError
from hardpoint.core.allocations import START_SECONDS
from hardpoint.core.grants import NotVacatedError
from tests.model.bus import FTDI, STICKS, ZIGBEE
from tests.model.node import DRA, PLUGIN, Node, Request
from tests.model.oracle import Oracle
from tests.support import load

NAMES = ("one", "two", "three")
SPELLINGS = ("glob", "first", "by-id", "nodes", "serial", "zigbee", "port", "bus", "bundle")
STEPS_A_DAY = 60
_STEP_SECONDS = START_SECONDS + 0.5  # Old numbers stay withheld while a container could be starting.
_END_SECONDS = 8  # The agent polls for a pod's end, and then confirms it.


class Entry(NamedTuple):
    spelling: str
    count: int = 1
    api: str = PLUGIN
    recovery: str = "none"
    mount: str = ""  # the end of its mountPath
    owner: str = "host"

    def mount_path(self, resource):
        """An entry for a port has one in any case, by which the oracle tells its file."""
        is_placed = self.mount or self.spelling == "port"
        return f"/dev/{resource.partition('/')[2]}-{self.mount}" if is_placed else ""

    def names_port_at(self, path, resource):
        """Its pod asked for whichever stick of the model is in that port."""
        return self.spelling == "port" and path == self.mount_path(resource)

    def group(self, resource):
        placed = {"mountPath": self.mount_path(resource)}
        paths = {"glob": "/dev/ttyUSB*", "first": "/dev/ttyUSB0", "by-id": "/dev/serial/by-id/*"}
        if self.spelling == "pair":
            return {"paths": [{"path": "/dev/ttyUSB0"}, {"path": "/dev/ttyUSB1"}]}
        if self.spelling == "mount":  # Only a privileged container can open such a file.
            return {"paths": [{"path": "/dev/ttyUSB0", "type": "Mount"}]}
        if self.spelling in paths:
            return {"paths": [{"path": paths[self.spelling]} | placed]}
        vendor, product = (ZIGBEE if self.spelling == "zigbee" else FTDI).split(":")
        nodes = [{"kind": "bus" if self.spelling == "bus" else "tty"} | placed]
        rest = {"serial": {"serial": "A"}, "port": {"port": "1-1"}, "bundle": {"nodes": []}}
        return {"usb": [{"vendor": vendor, "product": product, "nodes": nodes} | rest.get(self.spelling, {})]}

    def matches(self, plug, bus):
        ids, serial = plug.label
        return {
            "glob": True,
            "first": plug.minor == 0,
            "mount": plug.minor == 0,
            "pair": plug.minor < 2 and {0, 1} <= {other.minor for other in bus.plugs.values()},
            "by-id": plug == bus.alike(plug.label)[-1],
            "serial": serial == "A",
            "zigbee": ids == ZIGBEE,
            "port": ids == FTDI and plug.port == 1,
        }.get(self.spelling, ids == FTDI)


@functools.cache
def _provider(resource, entry):
    settings = {"api": entry.api, "recovery": entry.recovery, "replaceAfter": 7, "owner": entry.owner}
    groups = [entry.group(resource) | {"count": entry.count}]
    text = json.dumps({"devices": [{"name": resource.partition("/")[2], "groups": groups, **settings}]})
    (provider,) = (item for item in load(text).providers.items() if item[0].startswith("devices/"))
    return provider


def _resource(name):
    return f"devic.es/{name}"


class Machine(contextlib.AbstractContextManager):
    def __init__(self, runtime="containerd"):
        self.root = Path(tempfile.mkdtemp(prefix="hp", dir="/dev/shm"))
        self.oracle = Oracle()
        self.node = self.oracle.node = Node(self.root, runtime, self.oracle)
        self._earlier_lists = {}
        self._has_unnoticed_deletion = False
        self.start_agent()

    def __exit__(self, *_):
        shutil.rmtree(self.root)

    def do(self, step, *arguments, order=0):
        """One step, if it can happen, and then the oracle's questions. `order` shuffles the agent's work."""
        if step not in self.possible_steps():
            return
        shuffler = random.Random(order)
        self.node.shuffle = (lambda parts: shuffler.sample(parts, len(parts))) if order else list
        getattr(self, step)(*arguments)
        self.oracle.counts["steps"] += 1
        self.oracle.check()

    def possible_steps(self):
        node, oracle = self.node, self.oracle
        has = {"agent": node.agent, "no agent": not node.agent, "pods": node.pods, "sticks": node.bus.plugs}
        has |= {"kubelet": node.kubelet_runs, "no kubelet": not node.kubelet_runs}
        has |= {"config": oracle.config, "cordons": oracle.cordons}
        has["room"] = node.agent and (self._requests(0, None, 0, False) or self._requests(0, None, 0, True))
        met = {need for need, is_met in has.items() if is_met}
        return [name for name, step in STEPS.items() if met.issuperset(step.needs)]

    def settle(self, seconds=_STEP_SECONDS):
        """The kubelet keeps trying containers that wait. Only the tries that must work are made here."""
        node = self.node
        pods = len(node.pods)
        node.settle(seconds)
        self._has_unnoticed_deletion &= not (node.agent and node.kubelet_runs and seconds >= _END_SECONDS)
        if node.agent and node.kubelet_runs:
            waiting = [pod for pod in node.pods.values() if not (pod.files or pod.deleted or pod.is_pulling)]
            for pod in waiting:
                if pod.name in node.pods and self.oracle.has_its_hardware(pod):
                    self._start(pod)
                    node.settle(1.5)
        if len(node.pods) < pods:
            self.settle(_END_SECONDS)

    def _start(self, pod):
        self.node.start_container(pod)
        if not pod.files:
            self.oracle.did_not_start(pod)

    def _note_lists(self):
        if self.node.agent:
            self._earlier_lists = {resource: self.node.listed(resource) for resource in self.oracle.config}

    def _pod(self, choice):
        return list(self.node.pods.values())[choice % len(self.node.pods)]

    def wait(self, seconds):
        self.settle(seconds)

    # Hardware.

    def plug_or_unplug(self, stick, place=0):
        self._note_lists()
        if stick in self.node.bus.plugs:
            self.node.unplug(stick)
        else:
            self._plug(stick, place)
        self.settle()

    def replug(self, choice, place=0):
        """It is faster than the agent looks."""
        self._note_lists()
        stick = list(self.node.bus.plugs)[choice % len(self.node.bus.plugs)]
        self.node.unplug(stick)
        self._plug(stick, place)
        self.settle()

    def _plug(self, stick, place):
        self.node.plug(stick, self.node.bus.free_ports()[place % 2], skipped_minors=place // 4)

    def reset_hub(self, pace="unseen", then="nothing"):
        """Every stick returns to its port, in the other order. `then` comes before the agent has looked."""
        self._note_lists()
        node = self.node
        plugs = sorted(node.bus.plugs.values(), key=lambda plug: plug.minor)
        for plug in plugs:
            node.unplug(plug.stick)
        for plug in reversed(plugs):
            if pace == "seen":
                node.settle(0.2)
            node.plug(plug.stick, plug.port)
        if then == "restarts" and node.kubelet_runs:
            for pod in [pod for pod in node.pods.values() if not pod.deleted]:
                node.start_container(pod)
        if then == "kill" and node.agent:
            node.stop_agent(killed=True)
        self.settle()

    def reboot(self, agent_first, shift=0):
        """The sticks are found in the other order. With a `shift`, they have also traded ports."""
        node = self.node
        plugs = sorted(node.bus.plugs.values(), key=lambda plug: plug.minor, reverse=True)
        node.reboot()
        for index, plug in enumerate(plugs):
            node.plug(plug.stick, plugs[(index + shift) % len(plugs)].port)
        if agent_first:  # It is a systemd unit.
            self.start_agent()
        self.start_kubelet()
        if not agent_first:
            self.start_agent()

    # The operator.

    def edit_entry(self, name, entry):
        config = self.oracle.config | {_resource(name): entry}
        self._configure({resource: entry for resource, entry in config.items() if entry})

    def edit_mount_path(self, choice, mount):
        resource, entry = list(self.oracle.config.items())[choice % len(self.oracle.config)]
        self._configure(self.oracle.config | {resource: entry._replace(mount=mount)})

    def rename_entry(self, old, new):
        renamed = {_resource(old): _resource(new)}
        self._configure({renamed.get(name, name): entry for name, entry in self.oracle.config.items()})

    def _configure(self, config):
        self._note_lists()
        self.oracle.config = config
        if self.node.agent:
            self.node.agent.configure(self.providers())
        self.settle()

    def providers(self):
        return dict(_provider(resource, entry) for resource, entry in self.oracle.config.items())

    def cordon(self, choice, by="tty"):
        self._note_lists()
        bus = self.node.bus
        plug = list(bus.plugs.values())[choice % len(bus.plugs)]
        if by == "by_id":
            plug = bus.alike(plug.label)[-1]
        key = self.node.cordon(getattr(plug, by))
        if key:
            is_unique = plug.label[1] and len(bus.alike(plug.label)) == 1
            self.oracle.cordons[key] = plug.label, None if is_unique else plug.port
        self.settle()

    def uncordon(self):
        for key in list(self.oracle.cordons):
            del self.oracle.cordons[key]
            self.node.uncordon(key)
        self.settle()

    # The agent and the kubelet.

    def start_agent(self):
        self.node.start_agent(self.providers())
        self.settle(_END_SECONDS)

    def stop_agent(self, killed=True):
        self.node.stop_agent(killed)
        self.settle()

    def restart_agent(self, killed=True):
        self.node.stop_agent(killed)
        self.start_agent()

    def truncate_claims(self, restarted):
        """Live claims stand in for the records. A force-deleted pod has none."""
        claims = self.root / "state/claims.json"
        if claims.exists() and not any(pod.deleted for pod in self.node.pods.values()):
            claims.write_text(claims.read_text()[:20])
            if restarted:
                self.restart_agent()
            self.node.agent.notice_claims_file()
            self.settle()

    def lose_stored_holders(self):
        """A new agent has only the kubelet's checkpoint, the claims' records and its own links to go by."""
        if self.oracle.can_be_adopted():
            self.node.stop_agent(killed=True)
            (self.root / "state/hardware.json").unlink(missing_ok=True)
            self.oracle.agent_forgets()
            self.start_agent()

    def stop_kubelet(self):
        self.node.stop_kubelet()
        self.settle()

    def start_kubelet(self, sync_seconds=1):
        self.node.start_kubelet(sync_seconds)
        self.settle(_END_SECONDS)

    def restart_kubelet(self, sync_seconds=1):
        self.node.stop_kubelet()
        self.start_kubelet(sync_seconds)

    # Pods.

    def start_pod(self, entry=0, choice=0, second=None, old_list=False, privileged=False, then="runs"):
        """`second` picks another entry, of which its container asks for a device too."""
        requests = self._requests(entry, second, choice, old_list)
        if not requests:
            return
        try:
            pod = self.node.admit(requests, privileged, is_init=then == "initialises")
        except HardpointError as error:
            # A claim's device stays in its slice while it is prepared, and the next claim has to wait.
            is_prepared = any(pod.deleted and pod.through(DRA) for pod in self.node.pods.values())
            must_wait = is_prepared and isinstance(error, NotVacatedError)
            is_excused = old_list or self._has_unnoticed_deletion or must_wait
            assert is_excused, f"what was offered is refused: {error}"
            self.settle(_END_SECONDS)
            return
        if then == "pulls" and len(requests) == 1:
            pod.is_pulling = True
            self.node.settle(0.2)
            self.oracle.granted(pod, self.node.device_files(pod))
            self.settle(_END_SECONDS)
        else:
            self._start(pod)
            pod.deleted = then == "is force-deleted"
            self.settle(_END_SECONDS if pod.deleted else _STEP_SECONDS)

    def _requests(self, entry, second, choice, old_list):
        """The entries that have room are the ones to pick from."""
        possible = []
        for resource in self.oracle.config:
            api, healthy = (old_list and self._earlier_lists.get(resource)) or self.node.listed(resource)
            free = self.node.unheld(resource, api, healthy)
            if free and (old_list or self.node.room(resource)):
                possible.append(Request(resource, api, free[choice % len(free)]))
        picked = (index % len(possible) for index in (entry, second) if possible and index is not None)
        return [possible[index] for index in dict.fromkeys(picked)]

    def restart_container(self, choice=0):
        pod = self._pod(choice)
        if not pod.deleted:
            self._start(pod)
        self.settle()

    def end_pod(self, choice=0):
        self.node.end(self._pod(choice))
        self.node.settle(0)
        self.settle(_END_SECONDS)

    def force_delete_pod(self, choice=0, noticed=True):
        pod = self._pod(choice)
        if not pod.files:  # With no container to stop, it ends at once.
            return self.end_pod(choice)
        self._note_lists()
        pod.deleted = self._has_unnoticed_deletion = True
        return self.settle(_END_SECONDS if noticed else 0)

    def unprepare_deleted(self):
        self.node.unprepare_deleted()
        self.settle()


class _Step(NamedTuple):
    weight: float
    needs: tuple
    arguments: tuple = ()  # For each, the values to draw from, or the name of a list that each day has.


_INDEX, _BOOL, _RARELY = range(8), (False, True), (False, False, False, True)
_FATES = ("runs",) * 7 + ("pulls", "pulls", "initialises", "is force-deleted")
_BOTH = "agent", "kubelet"
STEPS = {
    "wait": _Step(1, ("agent",), ((8, 8, 8, 700),)),
    "plug_or_unplug": _Step(10, (), ("sticks", _INDEX)),
    "replug": _Step(4, ("sticks",), (_INDEX, _INDEX)),
    "reset_hub": _Step(4, ("sticks",), (("seen", "unseen"), ("nothing", "nothing", "restarts", "kill"))),
    "reboot": _Step(1, ("pods",), (_BOOL, (0, 0, 1))),
    "edit_entry": _Step(4, (), (NAMES, "entries")),
    "edit_mount_path": _Step(2, ("config", "pods"), (_INDEX, ("", "x", "y"))),
    "rename_entry": _Step(1, ("config",), (NAMES, NAMES)),
    "cordon": _Step(2, ("agent", "sticks"), (_INDEX, ("tty", "by_id", "bus_node"))),
    "uncordon": _Step(4, ("agent", "cordons")),
    "start_agent": _Step(10, ("no agent",)),
    "stop_agent": _Step(2, ("agent", "pods"), (_BOOL,)),
    "restart_agent": _Step(2, ("agent",), (_BOOL,)),
    "truncate_claims": _Step(1, (*_BOTH, "pods"), (_BOOL,)),
    "lose_stored_holders": _Step(2, (*_BOTH, "pods")),
    "stop_kubelet": _Step(1, ("kubelet", "pods")),
    "start_kubelet": _Step(15, ("no kubelet",), ((1, 40),)),
    "restart_kubelet": _Step(4, ("kubelet", "pods"), ((1, 40),)),
    "start_pod": _Step(
        30, (*_BOTH, "room"), (_INDEX, _INDEX, (None, None, None, 0, 1), _RARELY, _RARELY, _FATES)
    ),
    "restart_container": _Step(10, ("kubelet", "pods"), (_INDEX,)),
    "end_pod": _Step(3, ("kubelet", "pods"), (_INDEX,)),
    "force_delete_pod": _Step(2, ("kubelet", "pods"), (_INDEX, _BOOL)),
    "unprepare_deleted": _Step(2, (*_BOTH, "pods")),
}


def _cast(generator):
    """A day has few sticks and few kinds of entry, so that the same ones keep meeting."""
    spellings = [generator.choice(["glob", "nodes"]), *generator.sample(SPELLINGS, 2)]
    settings = (1, 1, 2), (PLUGIN, DRA), ("none", "restart", "replace"), ("", "x"), ("host", "container")
    entries = [Entry(*map(generator.choice, (spellings, *settings))) for _ in range(6)]
    pair = generator.choice([("a", "twin"), ("a", "twin"), ("a", "b"), ("blank", "blank twin")])
    return {
        "sticks": [*pair, *generator.sample(list(STICKS), generator.randrange(3))],
        "entries": [*entries, None],
    }


def random_day(seed):
    """Gives what happened, in counts. A failure has its `day`, for `shortest`."""
    generator = random.Random(seed)
    runtime, cast = generator.choice(["containerd", "cri-o"]), _cast(generator)
    weights = {name: step.weight * generator.choice([0.3, 1, 2]) for name, step in STEPS.items()}
    first = ["edit_entry", "edit_entry", "plug_or_unplug"]
    day = []
    try:
        with Machine(runtime) as machine:
            while len(day) < STEPS_A_DAY:
                possible = [first.pop()] if first else machine.possible_steps()
                (step,) = generator.choices(possible, [weights[step] for step in possible])
                arguments = [generator.choice(cast.get(values, values)) for values in STEPS[step].arguments]
                order = generator.randrange(1000)
                day.append(((step, *arguments), order))
                machine.do(step, *arguments, order=order)
            return machine.oracle.counts
    except Exception as error:
        error.day = runtime, day
        raise


def shortest(error):
    """The day of this failure, without each step that it can do without, as code."""
    runtime, day = error.day

    def fails(steps):
        try:
            with Machine(runtime) as machine:
                for call, order in steps:
                    machine.do(*call, order=order)
        except Exception as other:
            return _place(other) == _place(error)
        return False

    for _ in range(2):
        for index in reversed(range(len(day))):
            shorter = day[:index] + day[index + 1 :]
            day = shorter if fails(shorter) else day
    in_order = [(call, 0) for call, _ in day]
    day = in_order if fails(in_order) else day
    lines = [
        f"machine.do({repr(call)[1:-1].rstrip(',')}{f', order={order}' * bool(order)})" for call, order in day
    ]
    return "\n".join([f"machine = Machine({runtime!r})", *lines])


def _place(error):
    traceback = error.__traceback__
    while traceback.tb_next:
        traceback = traceback.tb_next
    return traceback.tb_frame.f_code.co_name, traceback.tb_lineno
