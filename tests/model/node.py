"""A node for the model test: the agent's inventory and both of its APIs, under a kubelet and a runtime.

The agent's parts are real, and read a simulated host. They are called directly, not over gRPC.
"""

import asyncio
import functools
import itertools
import os
import time
from dataclasses import dataclass, field

import msgspec
from grpclib.exceptions import GRPCError

from hardpoint._util.aio import Latest
from hardpoint._util.state import write_atomically
from hardpoint.agent import dra
from hardpoint.agent.context import Context
from hardpoint.api.model import DRA_DRIVER
from hardpoint.cli.cordon.names import hardware_named
from hardpoint.clients.checkpoint import CHECKPOINT, PodDevicesEntry
from hardpoint.clients.grpc import RpcError
from hardpoint.clients.proto import cri_pb2, dra_pb2, podresources_pb2
from hardpoint.clients.proto import deviceplugin_pb2 as wire
from hardpoint.controllers.node.events import raise_events
from hardpoint.controllers.node.recorder import Recorder
from hardpoint.controllers.recovery.executor import Executor
from hardpoint.core.cordons import Cordon
from hardpoint.kubelet.deviceplugin import manager
from hardpoint.kubelet.dra.devices import pages, untainted
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.kubelet.dra.prepared import PreparedClaims
from hardpoint.kubelet.dra.server import DraServer
from hardpoint.linux.host import Host
from hardpoint.sources.cordons import listing
from hardpoint.testing import SimulatedHost
from tests.container_processes import end_container, start_container
from tests.dra_kubelet import cdi_devices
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
    def __init__(self, root, monkeypatch, plugs_at):
        """`plugs_at` gives the sticks that have any of some numbers now, each as it was last plugged in."""
        self._plugs_at = plugs_at
        self.host, self.root = SimulatedHost(root / "host"), root
        self.host.directory("/dev")
        self.pods, self.servers, self.tasks, self.inventory = {}, {}, [], None
        self.kubelet_runs = True
        self.events, self.pod_spec, self.owner = [], {}, "ReplicaSet"
        self.stopped = []  # the pods that the agent has restarted or deleted
        self.annotations = {}  # a new agent is not told of them, as while the API server is down
        self._names = (f"pod{n}" for n in itertools.count())
        monkeypatch.setattr("hardpoint.inventory.tracker.list_pods", self._list_pods)
        monkeypatch.setattr(manager, "Registration", functools.partial(_Registered, self.servers))

    def _load(self, config):
        places = ("state_dir", "cdi_dir", "kubelet_root", "plugin_directory")
        flags = {name: str(self.root / name) for name in places}
        return load(config, host_root=str(self.host.root), node_name="node", **flags)

    async def start_agent(self, text):
        config = self._load(text)
        context, options = Context.create(config.options), config.options
        inventory = self.inventory = context.inventory
        dra.restore(context)
        await inventory.start(config.providers)
        self._offered, clients = Latest({}), Latest(self)
        inventory.snapshot.listen(lambda: self._offered.set(inventory.snapshot.value.served_by("dra")))
        prepared = PreparedClaims(options, inventory, DraPaths(options))
        await prepared.load()
        self._dra = DraServer(options, inventory, prepared, self._offered, clients, "")
        parts = [
            inventory.tracker.run(),
            inventory.keep_memory(),
            inventory.staleness.run(),
            raise_events(Recorder(self, "node"), inventory),
            Executor(inventory, self, self, "node").run(),
            manager.Manager(options, inventory, context.directory, {}, None, context.connection.told).run(),
            prepared.keep_specs(context.watcher, clients),
        ]
        self.tasks = list(map(asyncio.create_task, parts))

    async def configure(self, text):
        self.inventory.configure(self._load(text).providers)

    async def cordon(self, name):
        """As the command does. Gives the annotation; None if no device has that name now."""
        offers, records = self.inventory.snapshot.value.offers, self.inventory.cordons.records
        units = listing(offers, records, Host(self.host.root)).units
        if not any(name in each.names and each.present for each in units):
            return None
        cordon = Cordon(name, hardware_named(name, units, "node"))
        self.annotations[cordon.key] = msgspec.json.encode(cordon).decode()
        self.inventory.cordon(self.annotations)
        return cordon.key

    async def uncordon(self, key):
        del self.annotations[key]
        self.inventory.cordon(self.annotations)

    async def stop_agent(self, killed=False):
        if killed:
            self.inventory._memory.save = lambda *_: True
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self.tasks, self.inventory = [], None

    async def settle(self, seconds=2.5):
        await asyncio.sleep(seconds)
        for task in filter(asyncio.Task.done, self.tasks):
            task.result()

    def listed(self, resource):
        """The API that has the resource, and what it calls healthy."""
        if server := self.servers.get(resource):
            return "device-plugin", [e.ID for e in server._listing.value.devices if e.health == "Healthy"]
        offers = {name: offer for name, offer in self._offered.value.items() if name == resource}
        return "dra", [
            each["name"] for page in pages(offers, Host(self.host.root))[0] for each in untainted(page)
        ]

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

    async def admit(self, resource, api, device):
        """The pod, running; None if the agent refuses it."""
        pod = Pod(next(self._names), resource, api, device)
        if api == "dra":
            self.pods[pod.name] = pod
            outcome = await self._dra._prepare(_claim(pod))
            if outcome.error:
                return await self.end(pod)
            pod.response = [name for each in outcome.devices for name in each.cdi_device_ids]
        elif resource in self.servers:
            request = wire.AllocateRequest(container_requests=[{"devices_ids": [device]}])
            try:
                (pod.response,) = (await self.servers[resource]._allocate(request)).container_responses
            except GRPCError:
                return None
            self.pods[pod.name] = pod
            self._checkpoint()
        else:
            return None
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
        pod.numbers = self.numbers_at_start(pod)
        pod.plugs, pod.started = self._plugs_at(pod.numbers), time.time()
        start_container(self.host, pod.name, running=bool(pod.numbers))

    def is_stale(self, pod):
        return self._plugs_at(pod.numbers) != pod.plugs

    async def running(self, uid, _):
        """As the runtime, with `stop`."""
        pod = self.pods.get(uid.removeprefix("uid-"))
        return (
            [cri_pb2.Container(id=pod.name, created_at=int(pod.started * 1e9))] if pod and pod.numbers else []
        )

    async def stop(self, name, _):
        pod = self.pods[name]
        assert self.is_stale(pod), "a container that works was stopped"
        assert self.numbers_at_start(pod), "a container was stopped while its device was away"
        pod.stops += 1
        self.stopped.append(pod)
        self.start_container(pod)

    async def end(self, pod):
        end_container(self.host, pod.name)
        del self.pods[pod.name]
        if pod.api == "dra":
            assert not (await self._dra._unprepare(_claim(pod))).error

    async def find(self, path):
        """As the API server's client, with `create` and `delete`."""
        pod = self.pods.get(path.rpartition("/")[2])
        if pod is None or pod.deleted:
            return None
        if "/pods/" in path:
            owners = [{"kind": self.owner, "controller": True}] if self.owner else None
            metadata = {"uid": f"uid-{pod.name}", "ownerReferences": owners}
            return {"metadata": metadata, "spec": {"containers": [{"name": "app"}], **self.pod_spec}}
        result = {"request": "main", "driver": DRA_DRIVER, "pool": "node", "device": pod.device}
        user = {"resource": "pods", "name": pod.name, "uid": f"uid-{pod.name}"}
        status = {"allocation": {"devices": {"results": [result]}}, "reservedFor": [user]}
        return {"metadata": {"uid": f"claim-{pod.name}"}, "status": status}

    async def create(self, _, event):
        self.events.append(event)

    async def delete(self, path, _):
        pod = self.pods[path.rpartition("/")[2]]
        assert not self.numbers_at_start(pod), "a pod whose device is there was deleted"
        self.stopped.append(pod)
        await self.end(pod)

    def _checkpoint(self):
        entries = [
            PodDevicesEntry(
                f"uid-{pod.name}", "app", pod.resource, {"-1": [pod.device]}, pod.response.SerializeToString()
            )
            for pod in self.pods.values()
            if pod.api == "device-plugin" and not pod.deleted
        ]
        content = msgspec.json.encode({"Data": {"PodDeviceEntries": entries}})
        write_atomically(self.root / "plugin_directory" / CHECKPOINT, content)

    async def _list_pods(self, *_):
        if not self.kubelet_runs:
            raise RpcError("no answer")
        reply = podresources_pb2.ListPodResourcesResponse()
        for pod in (pod for pod in self.pods.values() if not pod.deleted):
            container = reply.pod_resources.add(name=pod.name, namespace="default").containers.add(name="app")
            if pod.api == "dra":
                claimed = [{"driver_name": DRA_DRIVER, "device_name": pod.device}]
                container.dynamic_resources.add(claim_name=pod.name, claim_resources=claimed)
            else:
                container.devices.add(resource_name=pod.resource, device_ids=[pod.device])
        return list(reply.pod_resources)


class _Registered:
    """In place of the registration with the kubelet."""

    def __init__(self, servers, server, *_):
        self._servers, self._server, self.wake = servers, server, asyncio.Event()

    async def run(self):
        self._servers[self._server.name] = self._server
        try:
            await asyncio.Event().wait()
        finally:
            del self._servers[self._server.name]


def _claim(pod):
    return dra_pb2.Claim(namespace="default", name=pod.name, uid=f"claim-{pod.name}")
