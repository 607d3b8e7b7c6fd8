"""A node for the model test: a kubelet, a runtime and an API server around the agent, on one clock.

Nothing here waits or runs beside anything else, so a day can be repeated exactly. Nothing here judges either:
the oracle is told of each container that starts, and of each that the agent or its lists bring to an end.
"""

import itertools
import shutil
from dataclasses import dataclass, field

import msgspec

from hardpoint._util.errors import HardpointError
from hardpoint.api.model import DRA_DRIVER, dra_device_name
from hardpoint.cli.cordon.names import hardware_named
from hardpoint.clients.checkpoint import PodDevicesEntry
from hardpoint.clients.proto import podresources_pb2
from hardpoint.config import Options
from hardpoint.core.cordons import Cordon
from hardpoint.core.events import CordonsRead
from hardpoint.linux.host import Host
from hardpoint.sources.cordons import device_list
from hardpoint.testing import SimulatedHost
from tests.container_processes import end_container, start_container
from tests.model.agent import Agent
from tests.model.bus import Bus
from tests.model.runtimes import Files, StartError, device_files

PLUGIN, DRA = "device-plugin", "dra"
_START_SECONDS = 0.05


@dataclass
class Request:
    resource: str
    api: str
    device: str  # its ID, or its name in a slice
    response: object = None  # to Allocate. The kubelet replays it at each start.


@dataclass(eq=False)
class Pod:
    """It has one container, and one claim for all that it asks of DRA."""

    name: str
    requests: list
    privileged: bool = False
    is_init: bool = False  # Its container is an init container, which PodResources leaves out.
    deleted: bool = False  # from the API server, by force
    cdi_names: list = field(default_factory=list)  # of its claim
    is_prepared: bool = False
    is_pulling: bool = False  # It is admitted, and the kubelet has yet to try its container.
    files: Files | None = None  # while its container runs
    why_waiting: str = ""
    started: float = 0
    starts: int = 0

    @property
    def uid(self):
        return f"uid-{self.name}"

    @property
    def claim_uid(self):
        return f"claim-{self.name}"

    def through(self, api):
        return [request for request in self.requests if request.api == api]


@dataclass
class _Endpoint:
    """What the kubelet has of one resource. It keeps the options of a plugin that has gone."""

    connected: bool = False
    pre_start: bool = False
    healthy: tuple = ()


class Node:
    shuffle = staticmethod(list)

    def __init__(self, root, runtime, oracle):
        self.root, self.runtime, self.oracle = root, runtime, oracle
        self.pods, self.agent = {}, None
        self.annotations = {}  # A new agent is not told of them, as while the API server is down.
        self.kubelet_runs, self.kubelet_identity = True, "0"
        self.checkpoint = "", []  # its version, and its entries
        self.container_changes = 0
        self._knows_pods = True
        self._endpoints = {}
        self._to_unprepare = []
        self._serial = itertools.count(1)
        self._names = (f"pod{number}" for number in itertools.count())
        self._boot()

    # The host.

    def _boot(self):
        self.now, self.boot_id = 100.0, f"boot{next(self._serial)}"
        self.host = SimulatedHost(self.root / self.boot_id)
        self.bus = Bus(self.host)
        self.host.write("/proc/7/comm", {"cri-o": "crio"}.get(self.runtime, self.runtime))
        start_container(self.host, "coredns", running=False, started=1)

    def reboot(self):
        """No stick is plugged in afterwards, and neither the kubelet nor the agent runs."""
        self.agent, self.kubelet_runs = None, False
        for pod in list(self.pods.values()):
            pod.files, pod.is_prepared = None, False
            if pod.deleted:
                self.end(pod)
        shutil.rmtree(self.host.root)
        shutil.rmtree(self.root / "cdi", ignore_errors=True)  # It is in /var/run.
        self._boot()

    def plug(self, stick, port, skipped_minors=0):
        self.now += 0.05
        self.bus.plug(stick, port, self.now, skipped_minors)
        self._host_changed()

    def unplug(self, stick):
        self.now += 0.05
        self.bus.unplug(stick)
        self._host_changed()

    def _host_changed(self):
        self.oracle.bus_changed()
        if self.agent:
            self.agent.notice_host()
            self.oracle.agent_may_look()

    def settle(self, seconds):
        end = self.now + seconds
        if self.agent:
            self.oracle.agent_looks()
            self.agent.run_until(end)
            while self._to_unprepare and self.kubelet_runs and self._knows_pods:
                self.agent.unprepare(self._to_unprepare.pop())
                self.agent.catch_up()
        self.now = max(self.now, end)

    # The agent.

    def start_agent(self, providers):
        options = Options(
            host_root=str(self.host.root),
            state_dir=str(self.root / "state"),
            cdi_dir=str(self.root / "cdi"),
            kubelet_root=str(self.root / "kubelet"),
            node_name="node",
        )
        self.oracle.agent_may_look()
        self.agent = Agent(self, options, providers)

    def stop_agent(self, killed):
        if not killed:
            self.agent.save()
        self.agent = None
        self._hear({})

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

    # The kubelet.

    def stop_kubelet(self):
        self.kubelet_runs = False
        if self.agent:
            self.agent.notice_kubelet()

    def start_kubelet(self, sync_seconds=1):
        """It admits each pod again once the API server has told it of them, and lists them a moment before.

        It spares a container that it finds running, but of a restarted one it may find the dead instance.
        """
        self.kubelet_runs, self.kubelet_identity, self._knows_pods = True, str(next(self._serial)), False
        self._endpoints = {resource: _Endpoint() for resource in self._endpoints}
        for seconds in (sync_seconds, 0.3):
            if self.agent:
                self.agent.notice_kubelet()
            self.settle(seconds)
            self._knows_pods = True
        for pod in list(self.pods.values()):
            is_checked = not pod.deleted and (pod.starts > 1 or not pod.files)
            if is_checked and not all(map(self._is_healthy, pod.through(PLUGIN))):
                self.oracle.rejected(pod)
                self.end(pod)

    def _is_healthy(self, request):
        return request.device in self._endpoints[request.resource].healthy

    def hear_lists(self):
        if self.kubelet_runs and self.agent.snapshot.listings:
            self.agent.connect()
        self._hear(self.agent.snapshot.listings)

    def _hear(self, listings):
        if not self.kubelet_runs:
            return
        endpoints = {name: _Endpoint(pre_start=old.pre_start) for name, old in self._endpoints.items()}
        for name, listing in listings.items():
            old = self._endpoints.get(name, _Endpoint())
            healthy = tuple(id for id in listing.offer.devices if id not in listing.unhealthy)
            endpoints[name] = _Endpoint(True, listing.pre_start or (old.connected and old.pre_start), healthy)
        if endpoints != self._endpoints:
            self._endpoints = endpoints
            self._write_checkpoint()

    def _write_checkpoint(self):
        """A pod that has ended stays in it until then. One that is starting rewrites what it has read."""
        entries = [
            PodDevicesEntry(
                pod.uid,
                "app",
                request.resource,
                {"-1": [request.device]},
                request.response.SerializeToString(),
            )
            for pod in self.pods.values()
            for request in pod.through(PLUGIN)
            if request.response and not pod.deleted
        ]
        self.checkpoint = str(next(self._serial)), entries if self._knows_pods else self.checkpoint[1]
        if self.agent:
            self.agent.notice_kubelet()

    @property
    def kubelet_view(self):
        """This changes whenever its answers do."""
        pods = [(pod.name, bool(pod.cdi_names)) for pod in self.pods.values() if not pod.deleted]
        return self.kubelet_runs, self.kubelet_identity, self._knows_pods, self.checkpoint[0], pods

    def pod_resources(self):
        """None if the kubelet gives no answer."""
        if not self.kubelet_runs:
            return None
        reply = podresources_pb2.ListPodResourcesResponse()
        if not self._knows_pods:
            return []
        reply.pod_resources.add(name="coredns", namespace="kube-system")
        for pod in (pod for pod in self.pods.values() if not pod.deleted):
            container = reply.pod_resources.add(name=pod.name, namespace="default").containers.add(name="app")
            if pod.is_init:
                container.name = "later"
                continue
            for request in pod.through(PLUGIN):
                if request.response:
                    container.devices.add(resource_name=request.resource, device_ids=[request.device])
            if pod.cdi_names:
                claimed = [{"driver_name": DRA_DRIVER, "device_name": one.device} for one in pod.through(DRA)]
                container.dynamic_resources.add(claim_name=pod.name, claim_resources=claimed)
        return list(reply.pod_resources)

    def admit(self, requests, privileged=False, is_init=False):
        """Gives the pod, whose container has yet to start. Raises HardpointError if the agent refuses it."""
        pod = Pod(next(self._names), requests, privileged, is_init)
        self.pods[pod.name] = pod
        try:
            for request in pod.through(PLUGIN):
                request.response = self.agent.allocate(request.resource, [request.device])
                self._write_checkpoint()
                self.settle(0.4)  # The next call comes after this, and a sandbox takes longer.
            self._prepare(pod)
        except HardpointError:
            self.end(pod)
            raise
        return pod

    def _prepare(self, pod):
        """The kubelet does so before it makes a sandbox, and so again after a reboot."""
        if pod.through(DRA) and not pod.is_prepared:
            if not self.agent:
                raise HardpointError("the driver is not registered")
            pod.cdi_names = self.agent.prepare(pod.name, pod.claim_uid)
            pod.is_prepared = True

    def start_container(self, pod):
        self.stop_container(pod)
        pod.is_pulling = False
        try:
            self._prepare(pod)
            for request in pod.through(PLUGIN):
                self._pre_start(request)
            pod.files = self.device_files(pod)
        except (HardpointError, StartError) as error:
            pod.why_waiting = str(error)
            return
        self.now += _START_SECONDS
        pod.started, pod.starts = self.now, pod.starts + 1
        start_container(self.host, pod.name, started=self.now, mount_points=pod.files.mount_points)
        self.container_changes += 1
        self.oracle.started(pod)

    def _pre_start(self, request):
        """A kubelet that has restarted knows no options until the plugin registers, and so makes no call."""
        endpoint = self._endpoints[request.resource]
        if endpoint.pre_start and not endpoint.connected:
            raise HardpointError("the plugin's endpoint is stopped")
        if endpoint.pre_start:
            self.agent.before_start(request.resource, [request.device])

    def device_files(self, pod):
        """What the runtime would give its container now. Raises StartError."""
        responses = [request.response for request in pod.through(PLUGIN)]
        devices = [device for response in responses for device in response.devices]
        names = [device.name for response in responses for device in response.cdi_devices] + pod.cdi_names
        return device_files(
            self.runtime, Host(self.host.root), self.root / "cdi", devices, names, pod.privileged
        )

    def stop_container(self, pod):
        if pod.files:
            pod.files = None
            end_container(self.host, pod.name)
            self.container_changes += 1

    def end(self, pod):
        self.stop_container(pod)
        del self.pods[pod.name]
        if pod.through(DRA):
            self._to_unprepare.append(pod.claim_uid)

    def unprepare_deleted(self):
        """The kubelet does this once a minute, and does not ask whether their containers have stopped."""
        self._to_unprepare += [
            pod.claim_uid for pod in self.pods.values() if pod.deleted and pod.through(DRA)
        ]

    # The API server and the scheduler.

    def claim_named(self, name):
        pod = self.pods.get(name)
        if pod is None or pod.deleted:
            return None
        results = [
            {"request": f"r{index}", "driver": DRA_DRIVER, "pool": "node", "device": request.device}
            for index, request in enumerate(pod.through(DRA))
        ]
        user = {"resource": "pods", "name": pod.name, "uid": pod.uid}
        status = {"allocation": {"devices": {"results": results}}, "reservedFor": [user]}
        return {"metadata": {"uid": pod.claim_uid}, "status": status}

    def listed(self, resource):
        """The API that has the resource, and what it calls healthy."""
        offer = self.agent.snapshot.offers.get(resource)
        if offer and offer.api == DRA:
            return DRA, [dra_device_name(resource, device.id) for device in offer.schedulable]
        return PLUGIN, self._endpoints.get(resource, _Endpoint()).healthy

    def _taken(self, resource, api):
        pods = (pod for pod in self.pods.values() if not pod.deleted)
        return [
            request.device for pod in pods for request in pod.through(api) if request.resource == resource
        ]

    def unheld(self, resource, api, healthy):
        """What could be chosen for a new pod."""
        taken = self._taken(resource, api)
        return [device for device in healthy if device not in taken]

    def room(self, resource):
        """How many more pods fit. Without DRA, the scheduler subtracts each holder from the healthy count."""
        api, healthy = self.listed(resource)
        if api == DRA:
            return len(self.unheld(resource, api, healthy))
        return max(len(healthy) - len(self._taken(resource, api)), 0)

    # What the agent does to pods.

    def stop_for_wrong_hardware(self, case):
        pod = self.pods.get(case.container[0].removeprefix("uid-"))
        if pod and pod.files and case.covers(pod.started):
            self.oracle.stopped_for_wrong_hardware(pod)
            self.stop_container(pod)
            if pod.deleted:
                self.end(pod)

    def carry_out(self, remedy):
        holder = remedy.fault.holder
        pod = self.pods.get(holder.pod)
        if pod is None or pod.deleted:
            return
        if remedy.action == "replace":
            self.oracle.evicted(pod, holder.resource)
            self.end(pod)
        elif pod.files and pod.started <= remedy.files_changed_at:
            self.oracle.restarted(pod, holder.resource)
            self.stop_container(pod)
