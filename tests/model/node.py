"""A node for the model test: a kubelet, a runtime and an API server around the agent, on one clock.

Nothing here waits or runs beside anything else, so a day can be repeated exactly.
"""

import itertools
import os
from dataclasses import dataclass, field

import msgspec

from hardpoint._util.errors import HardpointError
from hardpoint.api.model import DRA_DRIVER
from hardpoint.cli.cordon.names import hardware_named
from hardpoint.clients.checkpoint import PodDevicesEntry
from hardpoint.clients.proto import podresources_pb2
from hardpoint.core.cordons import Cordon
from hardpoint.core.events import CordonsRead
from hardpoint.kubelet.dra.devices import pages, untainted
from hardpoint.linux.host import Host
from hardpoint.sources.cordons import device_list
from hardpoint.testing import SimulatedHost
from tests.container_processes import end_container, start_container
from tests.dra_kubelet import cdi_devices
from tests.model.agent import Agent
from tests.support import load


@dataclass
class Pod:
    name: str
    resource: str
    api: str
    device: str  # its ID, or its name in a slice
    response: object = None  # replayed at each start of its container
    deleted: bool = False  # from the API server, by force
    numbers: set = field(default_factory=set)  # of the running container's device files
    plugs: set = field(default_factory=set)  # the plugged sticks that those led to when it started
    started: float = 0
    stops: int = 0  # by the agent


class Node:
    boot_id = "first"
    gives_runtime_socket = False
    shuffle = staticmethod(list)

    def __init__(self, root, plugs_at):
        """`plugs_at` gives the sticks that have any of some numbers now, each as it was last plugged in."""
        self._plugs_at = plugs_at
        self.now = 1000.0
        self.host, self.root = SimulatedHost(root / "host"), root
        self.host.directory("/dev")
        self.pods, self.agent = {}, None
        self.stopped = []  # the pods that the agent has restarted or deleted
        self.annotations = {}  # a new agent is not told of them, as while the API server is down
        self.checkpoint = "", []  # its version, and its entries
        self.container_changes = 0
        self.kubelet_runs, self.kubelet_identity = True, "0"
        self._asks_before_starts = set()  # resources
        self._files, self._made_at = {}, {}
        self._serial = itertools.count(1)
        self._names = (f"pod{n}" for n in itertools.count())

    def _load(self, config):
        places = ("state_dir", "cdi_dir", "kubelet_root", "plugin_directory")
        flags = {name: str(self.root / name) for name in places}
        return load(config, host_root=str(self.host.root), node_name="node", **flags)

    def start_agent(self, text):
        self._asks_before_starts.clear()
        self.agent = Agent(self, self._load(text))

    def configure(self, text):
        self.agent.configure(self._load(text).providers)

    def cordon(self, name):
        """As the command does. Gives the annotation; None if no device has that name now."""
        snapshot = self.agent.snapshot
        units = device_list(snapshot.offers, snapshot.cordons, Host(self.host.root)).units
        if not any(name in unit.names and unit.present for unit in units):
            return None
        cordon = Cordon(name, hardware_named(name, units, "node"))
        self.annotations[cordon.key] = msgspec.json.encode(cordon).decode()
        self.agent.send(CordonsRead(dict(self.annotations)))
        return cordon.key

    def uncordon(self, key):
        del self.annotations[key]
        self.agent.send(CordonsRead(dict(self.annotations)))

    def stop_agent(self, killed=False):
        if not killed:
            self.agent.save()
        self.agent = None

    def stop_or_start_kubelet(self):
        self.kubelet_runs = not self.kubelet_runs
        if self.kubelet_runs:
            self.kubelet_identity = str(next(self._serial))
        if self.agent:
            self.agent.notice_kubelet()

    def host_changed(self):
        self.now += 0.05
        host = Host(self.host.root)
        for path in host.glob("/dev/tty*") + host.glob("/dev/bus/usb/*/*"):
            inode = self.host.path(path).stat().st_ino
            if self._files.get(path) != inode:
                self._files[path], self._made_at[path] = inode, self.now
        if self.agent:
            self.agent.notice_host()

    def made_at(self, path):
        return self._made_at[path]

    def settle(self, seconds=2.5):
        end = self.now + seconds
        self.agent.run_until(end)
        self.now = max(self.now, end)

    def hear_lists(self):
        listings = self.agent.snapshot.listings
        if self.kubelet_runs and listings:
            self.agent.connect()
            self._asks_before_starts.update(name for name, listing in listings.items() if listing.pre_start)

    def listed(self, resource):
        """The API that has the resource, and what it calls healthy."""
        snapshot = self.agent.snapshot
        listing = snapshot.listings.get(resource)
        if listing and not listing.retained:
            return "device-plugin", [id for id in listing.offer.devices if id not in listing.unhealthy]
        offers = {name: offer for name, offer in snapshot.served_by("dra").items() if name == resource}
        slices, _ = pages(offers, Host(self.host.root))
        return "dra", [entry["name"] for page in slices for entry in untainted(page)]

    def _holders(self, resource, api):
        return [p for p in self.pods.values() if (p.resource, p.api, p.deleted) == (resource, api, False)]

    def unheld(self, resource, api, healthy):
        """What could be chosen for a new pod."""
        return [each for each in healthy if each not in {pod.device for pod in self._holders(resource, api)}]

    def room(self, resource):
        """How many more pods fit. Without DRA, the scheduler subtracts each holder from the healthy count."""
        api, healthy = self.listed(resource)
        unheld = len(self.unheld(resource, api, healthy))
        return unheld if api == "dra" else max(len(healthy) - len(self._holders(resource, api)), 0)

    def admit(self, resource, api, device):
        """The pod, running; None if the agent refuses it."""
        pod = Pod(next(self._names), resource, api, device)
        try:
            if api == "dra":
                self.pods[pod.name] = pod
                pod.response = self.agent.prepare(pod.name, f"claim-{pod.name}")
            else:
                pod.response = self.agent.allocate(resource, [device])
                self.pods[pod.name] = pod
                self._write_checkpoint()
        except HardpointError:
            return self.end(pod) if api == "dra" else None
        self.start_container(pod)
        return pod

    def numbers_at_start(self, pod):
        """What the runtime would give its container now; nothing if that could not start."""
        if pod.api == "dra":
            specs = cdi_devices(self.root / "cdi_dir")
            nodes = [node for name in pod.response for node in specs.get(name, {}).get("deviceNodes", ())]
            paths = [node["hostPath"] for node in nodes]
        else:
            paths = [each.host_path for each in pod.response.devices]
            paths = [
                os.readlink(path) if os.path.islink(path) and "state_dir" in path else path for path in paths
            ]
        real = {Host(self.host.root).resolve(path) for path in paths}
        return set() if None in real else real

    def start_container(self, pod):
        end_container(self.host, pod.name)
        try:
            if pod.api == "device-plugin" and pod.resource in self._asks_before_starts:
                self.agent.before_start(pod.resource, [pod.device])
            pod.numbers = self.numbers_at_start(pod)
        except HardpointError:
            pod.numbers = set()
        self.now += 0.05
        pod.plugs, pod.started = self._plugs_at(pod.numbers), self.now
        start_container(self.host, pod.name, running=bool(pod.numbers), started=self.now)
        self.container_changes += 1

    def is_stale(self, pod):
        return self._plugs_at(pod.numbers) != pod.plugs

    def running_pod(self, uid):
        pod = self.pods.get(uid.removeprefix("uid-"))
        return pod if pod and pod.numbers else None

    def carry_out(self, remedy):
        pod = self.pods.get(remedy.fault.holder.pod)
        if pod is None or pod.deleted:
            return
        if remedy.action == "replace":
            assert not self.numbers_at_start(pod), "a pod whose device is there was deleted"
            self.stopped.append(pod)
            self.end(pod)
        elif pod.numbers and pod.started <= remedy.files_changed_at:
            assert self.is_stale(pod), "a container that works was stopped"
            assert self.numbers_at_start(pod), "a container was stopped while its device was away"
            pod.stops += 1
            self.stopped.append(pod)
            self.start_container(pod)

    def end(self, pod):
        end_container(self.host, pod.name)
        self.container_changes += 1
        del self.pods[pod.name]
        if pod.api == "dra":
            self.agent.unprepare(f"claim-{pod.name}")

    def claim_named(self, name):
        """As the API server has it."""
        pod = self.pods.get(name)
        if pod is None or pod.deleted:
            return None
        result = {"request": "main", "driver": DRA_DRIVER, "pool": "node", "device": pod.device}
        user = {"resource": "pods", "name": pod.name, "uid": f"uid-{pod.name}"}
        status = {"allocation": {"devices": {"results": [result]}}, "reservedFor": [user]}
        return {"metadata": {"uid": f"claim-{pod.name}"}, "status": status}

    def _write_checkpoint(self):
        entries = [
            PodDevicesEntry(
                f"uid-{pod.name}", "app", pod.resource, {"-1": [pod.device]}, pod.response.SerializeToString()
            )
            for pod in self.pods.values()
            if pod.api == "device-plugin" and not pod.deleted
        ]
        self.checkpoint = str(next(self._serial)), entries
        self.agent.notice_kubelet()

    def pod_resources(self):
        """None if the kubelet gives no answer."""
        if not self.kubelet_runs:
            return None
        reply = podresources_pb2.ListPodResourcesResponse()
        reply.pod_resources.add(name="coredns", namespace="kube-system")
        for pod in (pod for pod in self.pods.values() if not pod.deleted):
            container = reply.pod_resources.add(name=pod.name, namespace="default").containers.add(name="app")
            if pod.api == "dra":
                claimed = [{"driver_name": DRA_DRIVER, "device_name": pod.device}]
                container.dynamic_resources.add(
                    claim_name=pod.name, claim_resources=claimed if pod.response else []
                )
            else:
                container.devices.add(resource_name=pod.resource, device_ids=[pod.device])
        return list(reply.pod_resources)
