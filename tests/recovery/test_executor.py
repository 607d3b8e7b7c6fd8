"""The real Executor and Events, between snapshots and stand-ins. tests/model has when a remedy is due."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from hardpoint import Device, Held, Provider, Resource
from hardpoint._util.aio import Latest
from hardpoint.clients.kube import ApiError
from hardpoint.clients.proto import cri_pb2
from hardpoint.controllers.node.events import raise_events
from hardpoint.controllers.node.recorder import Recorder
from hardpoint.controllers.recovery import executor, plan
from hardpoint.core.allocations import Allocation, Holder, Phase
from hardpoint.core.snapshot import Fault, Offer, Snapshot
from hardpoint.linux.host import uptime
from tests.support import eventually

HOLDER = Holder("devic.es/stick", "a", "device-plugin", "default", "pod", "app", pod_uid="uid")


class Node:
    """It is also the API server's client and the runtime."""

    def __init__(self):
        self.snapshot = Latest(Snapshot())
        self.spec, self.owner = {}, "ReplicaSet"
        self.refusal = None  # of evictions
        self.events, self.evictions = [], []
        self.stops, self.tries = 0, 0
        self._created_at = time.time_ns() - 10**9

    def show(self, kind=None, recovery="restart"):
        """The pod has a fault of this kind from now on."""
        provider = Provider(device_recovery=recovery, device_replace_after=0)
        offer = Offer(Resource(HOLDER.resource, (Device("a"),)), "device-plugin", "stick", provider)
        held = Allocation(
            *HOLDER.device, "device-plugin", Phase.RUNNING, holders=(HOLDER,), changed_at=uptime()
        )
        faults = [Fault(HOLDER, kind, f"it is {kind}", hardware_failed=kind == "lost")] if kind else []
        self.snapshot.set(
            Snapshot(
                {HOLDER.resource: offer}, allocations=(held,), held=Held(known=True), faults=frozenset(faults)
            )
        )

    def told(self, reason):
        return [event["message"] for event in self.events if event["reason"] == reason]

    async def find(self, _):
        self.tries += 1
        owners = [{"kind": self.owner, "controller": True}] if self.owner else None
        metadata = {"uid": "uid", "ownerReferences": owners}
        return {"metadata": metadata, "spec": {"containers": [{"name": "app"}], **self.spec}}

    async def create(self, path, body):
        if not path.endswith("/eviction"):
            assert body["involvedObject"]["uid"] == "uid"
            self.events.append(body)
        elif self.refusal:
            raise self.refusal
        else:
            self.evictions.append(body)

    async def running(self, *_):
        return [cri_pb2.Container(id="container", created_at=self._created_at)]

    async def stop(self, *_):
        self.stops += 1
        self.show(None)


@pytest.fixture
async def node(monkeypatch):
    monkeypatch.setattr(plan, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(executor, "RETRY_SECONDS", 0.01)
    node = Node()
    core = SimpleNamespace(snapshot=node.snapshot)
    parts = (
        executor.Executor(core, node, node, "node").run(),
        raise_events(Recorder(node, "node"), node.snapshot),
    )
    tasks = list(map(asyncio.create_task, parts))
    yield node
    assert not any(task.done() for task in tasks)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def test_a_pod_is_told_of_each_fault_and_of_its_restart(node):
    node.show("lost")
    await eventually(lambda: node.events)
    node.show("stale")
    await eventually(lambda: len(node.events) == 3)
    assert {event["reason"] for event in node.events} == {"DeviceLost", "DeviceStale", "DeviceRecovering"}
    assert (node.stops, node.evictions) == (1, [])


async def test_a_flapping_cable_gets_few_restarts(node):
    for stops in range(executor.RESTARTS):
        node.show("stale")
        await eventually(lambda stops=stops: node.stops > stops)
    node.show("stale")
    await eventually(lambda: node.tries > executor.RESTARTS + 3)
    assert (node.stops, len(node.told("DeviceFlapping"))) == (executor.RESTARTS, 1)


async def test_the_restart_that_had_to_wait_comes_in_the_end(node, monkeypatch):
    answers = iter([False, False, True])
    monkeypatch.setattr(executor, "RateLimiter", lambda *_: SimpleNamespace(take=answers.__next__))
    node.show("stale")
    await eventually(lambda: node.stops)
    assert (node.tries, len(node.told("DeviceFlapping"))) == (3, 1)


SIDECAR = {"name": "app", "restartPolicy": "Always"}


@pytest.mark.parametrize(
    ("spec", "stops"),
    [
        ({"restartPolicy": "Never"}, 0),
        ({"restartPolicy": "OnFailure"}, 0),
        ({"containers": [{"name": "app", "restartPolicy": "Never"}]}, 0),
        ({"containers": [], "initContainers": [{"name": "app"}]}, 0),
        ({"restartPolicy": "Never", "initContainers": [SIDECAR], "containers": []}, 1),
    ],
)
async def test_only_a_container_that_would_start_again_is_stopped(node, spec, stops):
    node.spec = spec
    node.show("stale")
    await eventually(lambda: node.stops or node.told("DeviceRecoveryBlocked"))
    assert (node.stops, len(node.told("DeviceRecoveryBlocked"))) == (stops, 1 - stops)


@pytest.mark.parametrize(("owner", "evicted"), [("ReplicaSet", 1), ("Node", 0), (None, 0)])
async def test_only_a_controllers_pod_is_replaced(node, owner, evicted):
    node.owner = owner
    node.show("lost", "replace")
    await eventually(lambda: node.evictions or node.told("DeviceRecoveryBlocked"))
    assert (len(node.evictions), len(node.told("DeviceRecoveryBlocked"))) == (evicted, 1 - evicted)


@pytest.mark.parametrize(
    ("status", "words"), [(403, 'cannot create resource "pods/eviction"'), (429, "disruption budget")]
)
async def test_a_refused_eviction_is_told_once_and_tried_until_it_is_allowed(node, status, words):
    node.refusal = ApiError(status, words)
    node.show("lost", "replace")
    await eventually(lambda: node.tries > 3)
    (blocked,) = node.told("DeviceRecoveryBlocked")
    assert words in blocked
    node.refusal = None
    (eviction,) = await eventually(lambda: node.evictions)
    assert eviction["deleteOptions"] == {"preconditions": {"uid": "uid"}}
