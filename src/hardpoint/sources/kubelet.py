"""Asks the kubelet which pods hold devices: PodResources for their names, and its checkpoint for their UIDs.

PodResources has no watch. The checkpoint announces each grant, but nothing announces a pod's end, so holders
are polled for. That is more often while something waits for such an end. A container's exit would not do as a
sign, since the kubelet lets go of a force-deleted pod before that.
"""

import asyncio
import functools
import glob
import logging
import math
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from grpclib.client import Channel

from hardpoint._util.aio import Latest, Wakeup, in_daemon_thread, reconcile
from hardpoint._util.logs import ErrorLog
from hardpoint._util.watching import Subscription, Watcher
from hardpoint.api.conditions import Kind
from hardpoint.api.model import DRA_DRIVER, DeviceNode, natural_order
from hardpoint.clients import cdi_names
from hardpoint.clients.checkpoint import CHECKPOINT, PodDevicesEntry, read_checkpoint
from hardpoint.clients.grpc import RpcError, dial, socket_identity
from hardpoint.clients.podresources import CALL_SECONDS, list_pods, list_pods_over, socket_path
from hardpoint.clients.proto.podresources_pb2 import PodResources
from hardpoint.config import Options
from hardpoint.core.allocations import CONFIRM_SECONDS, Holder, Phase
from hardpoint.core.events import Checkpoint, ClaimInUse, KubeletAsked, PodList, RecordedGrant
from hardpoint.core.links import split_target
from hardpoint.core.snapshot import Snapshot
from hardpoint.core.state import State
from hardpoint.linux.host import Host, uptime, watch_set_for
from hardpoint.loop import CoreLoop

log = logging.getLogger(__name__)

_POLL_SECONDS = 5
_END_SECONDS = 0.7  # With this, a pod's end shows within a second.
_ADMISSION_SECONDS = 0.1  # The kubelet lists a device a moment after it has asked for it.
_SYNC_SECONDS = 30  # After this, a kubelet that lists no pod from the API server is believed.
_QUIET_FAILURES = 2  # So many are part of any restart of the kubelet.


def kubelet_identity(options: Options) -> str:
    """This changes when the kubelet restarts, as soon as it has made either of its sockets."""
    sockets = os.path.join(options.plugin_directory, "kubelet.sock"), socket_path(options.kubelet_root)
    return " ".join(str(socket_identity(path)) for path in sockets)


def checkpoint_version(options: Options) -> str:
    """Empty if there is no checkpoint."""
    try:
        status = os.stat(os.path.join(options.plugin_directory, CHECKPOINT))
    except OSError:
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


def pod_list(pods: Sequence[PodResources], node_name: str) -> PodList:
    """It has every plugin's devices, and this driver's claims."""
    devices, claims = [], []
    for pod in pods:
        for container in pod.containers:
            where = pod.namespace, pod.name, container.name
            held = [(entry.resource_name, id) for entry in container.devices for id in entry.device_ids]
            held.sort(key=lambda device: (device[0], natural_order(device[1])))
            devices += [Holder(*device, "device-plugin", *where) for device in held]
            for claim in container.dynamic_resources:
                ours = (device for device in claim.claim_resources if device.driver_name == DRA_DRIVER)
                claims += [ClaimInUse(*where, claim.claim_name, device.device_name) for device in ours]
    # The kubelet ends each static pod's name with the node's.
    synced = any(not (node_name and pod.name.endswith(f"-{node_name}")) for pod in pods)
    return PodList(frozenset((pod.namespace, pod.name) for pod in pods), devices, claims, synced)


def recorded_grant(entry: PodDevicesEntry, links: str, host: Host) -> RecordedGrant:
    """Blocks."""
    response = entry.response
    nodes = tuple(
        DeviceNode(spec.host_path, spec.container_path, spec.permissions) for spec in response.devices
    )
    ours = [node.host_path for node in nodes if node.host_path.startswith(f"{links}/")]
    paths, witnessed = {}, set()
    for link in ours:
        witness, paths[link] = split_target(os.readlink(link) if os.path.islink(link) else "")
        if witness and host.exists(witness):
            witnessed.add(link)
    uses = {cdi_names.use_of(device.name) for device in response.cdi_devices}
    return RecordedGrant(
        entry.pod_uid,
        entry.container_name,
        entry.resource_name,
        tuple(entry.ids),
        nodes,
        paths,
        frozenset(witnessed),
        owned=cdi_names.Use.OWNER in uses,
        by_cdi=cdi_names.Use.ALONE in uses,
    )


class Urgency(NamedTuple):
    poll_seconds: float  # It is infinite while nothing is held.
    grants: frozenset[object]  # These wait for their pods' names.

    def exceeds(self, before: "Urgency") -> bool:
        """Whether the next question must come sooner than was planned."""
        return self.poll_seconds < before.poll_seconds or not self.grants <= before.grants


def urgency(snapshot: Snapshot) -> Urgency:
    granted = frozenset(
        (held.device, held.since) for held in snapshot.allocations if held.phase is Phase.GRANTED
    )
    if _waits_for_an_end(snapshot):
        return Urgency(_END_SECONDS, granted)
    if is_confirming(snapshot):
        return Urgency(CONFIRM_SECONDS, granted)
    return Urgency(_POLL_SECONDS if snapshot.allocations else math.inf, granted)


def is_confirming(snapshot: Snapshot) -> bool:
    """Whether the same answer, given later, could change the same state: an absence must last to count."""
    return any(held.phase in (Phase.GRANTED, Phase.UNLISTED) for held in snapshot.allocations)


def _waits_for_an_end(snapshot: Snapshot) -> bool:
    """Whether what new pods are offered will change when some pod ends."""
    for name, offer in snapshot.offers.items():
        listing = snapshot.listings.get(name)
        if listing and not listing.retained and len(listing.unhealthy) < len(offer.statuses):
            return True
        if any(status.condition.kind is Kind.WITHHELD for status in offer.statuses.values()):
            return True
    return False


def is_kubelet_needed(snapshot: Snapshot) -> bool:
    """Holders outlast their resource, even when it was the last one in the config."""
    return snapshot.ready and bool(snapshot.offers or any(held.ours for held in snapshot.allocations))


class KubeletSource:
    def __init__(self, options: Options, watcher: Watcher, core: CoreLoop) -> None:
        self._options = options
        self._watcher = watcher
        self._core = core
        self._wake = Wakeup()
        self._turn = asyncio.Lock()  # An older answer must not follow a newer one.
        self._urgency = urgency(core.snapshot.value)
        self._is_needed = core.select(is_kubelet_needed)
        self._checkpoint: Checkpoint | None = None
        self._channel: Channel | None = None  # It stays open while this source runs.
        self._last_answer: tuple[object, State] | None = None  # with the state that came of it
        self._synced_kubelet = ""
        self._lists_claims = False
        self._open_streams: set[Latest[tuple[object, ...]]] = set()
        self._failures = 0
        self._has_news = True
        self._error_log = ErrorLog(log, "tracking holders")
        core.snapshot.listen(self._follow_urgency)

    def rely_on(self, streams: Latest[tuple[object, ...]]) -> None:
        """A kubelet that dies leaves its sockets, so the end of a plugin's stream is the only sign of it."""

        def changed() -> None:
            if streams.value:
                self._open_streams.add(streams)
            else:
                self._open_streams.discard(streams)
            self._on_news()

        streams.listen(changed)

    async def refresh(self, seconds: float = CALL_SECONDS) -> None:
        """Raises RpcError if PodResources gives no answer, once the checkpoint has stood in for it."""
        options = self._options
        async with self._turn:
            asked_at, kubelet = uptime(), kubelet_identity(options)
            try:
                listed = pod_list(await self._list_pods(seconds), options.node_name)
                checkpoint = await self._read_checkpoint()
                self._check_synced(kubelet, listed, checkpoint)
            except RpcError as error:
                self._core.send(KubeletAsked(asked_at, kubelet, None, await self._read_checkpoint()))
                path = socket_path(options.kubelet_root)
                advice = "" if os.path.exists(path) else "; check --kubelet-root"
                raise RpcError(f"asking {path} which pods hold devices: {error}{advice}") from error
            self._lists_claims = bool(listed.claims)
            self._send_if_news(KubeletAsked(asked_at, kubelet, listed, checkpoint))

    async def run(self) -> None:
        path = socket_path(self._options.kubelet_root)
        with self._watcher.subscribe(self._on_news) as subscription, dial(path) as self._channel:
            step = functools.partial(self._step, subscription)
            try:
                await reconcile("tracking holders", step, on=[self._is_needed], wake=self._wake)
            finally:
                self._channel = None

    def _follow_urgency(self) -> None:
        before, self._urgency = self._urgency, urgency(self._core.snapshot.value)
        if self._urgency.exceeds(before):
            self._wake.set()

    async def _list_pods(self, seconds: float) -> Sequence[PodResources]:
        if self._channel is None:
            return await list_pods(self._options.kubelet_root, seconds)
        try:
            return await list_pods_over(self._channel, seconds)
        except RpcError:
            self._channel.close()  # The next call dials again, and so finds a kubelet that has replaced this.
            raise

    def _send_if_news(self, event: KubeletAsked) -> None:
        answer = event.kubelet, event.listed, event.checkpoint
        if is_confirming(self._core.snapshot.value) or self._last_answer != (answer, self._core.state):
            self._core.send(event)
            self._last_answer = answer, self._core.state

    async def _step(self, subscription: Subscription) -> float | None:
        if not self._is_needed.value:
            return None
        options = self._options
        # The kubelet writes its checkpoint for any plugin's allocation, and a new socket when it restarts.
        drivers = f"{options.kubelet_root}/plugins/{DRA_DRIVER}"
        checkpoint = f"{options.plugin_directory}/{CHECKPOINT}"
        if self._has_news or is_confirming(self._core.snapshot.value):
            await asyncio.sleep(_ADMISSION_SECONDS)
        had_news, self._has_news = self._has_news, False
        self._wake.clear()
        if had_news or subscription.lacks_watches:
            subscription.follow(watch_set_for([checkpoint, socket_path(options.kubelet_root), drivers]))
        await self._refresh_and_count_failures()

        poll = self._urgency.poll_seconds
        if 0 < self._failures <= _QUIET_FAILURES:
            return min(poll, CONFIRM_SECONDS)
        # News gets one more look, since the kubelet's list lags behind its checkpoint.
        if poll < math.inf or had_news or self._failures or not self._are_grants_announced(drivers):
            return subscription.interval(min(poll, _POLL_SECONDS))
        return subscription.timeout(_POLL_SECONDS)

    def _are_grants_announced(self, drivers: str) -> bool:
        """The kubelet writes nothing for a claim, which another agent on this node may prepare."""
        return bool(self._open_streams) and not (self._lists_claims or glob.glob("*.sock", root_dir=drivers))

    async def _refresh_and_count_failures(self) -> None:
        try:
            await self.refresh()
        except RpcError as error:
            self._failures += 1
            if self._failures > _QUIET_FAILURES:
                self._error_log.report(error)
        else:
            self._failures = 0
            self._error_log.clear()

    def _on_news(self) -> None:
        self._has_news = True
        self._wake.set()

    async def _read_checkpoint(self) -> Checkpoint | None:
        version = checkpoint_version(self._options)
        if not version:
            return None
        if self._checkpoint and self._checkpoint.version == version:
            return self._checkpoint
        links, host = self._core.state.links, Host(self._options.host_root)

        def read() -> Checkpoint | None:
            entries = read_checkpoint(self._options.plugin_directory)
            if entries is None:
                return None
            return Checkpoint(version, [recorded_grant(entry, links, host) for entry in entries])

        try:
            self._checkpoint = await in_daemon_thread(read)
        except OSError:
            return None
        return self._checkpoint

    def _check_synced(self, kubelet: str, listed: PodList, checkpoint: Checkpoint | None) -> None:
        """A kubelet lists no pods until the API server has told it of them, though they run."""
        if listed.synced:
            self._synced_kubelet = kubelet
        if kubelet == self._synced_kubelet or not (checkpoint and checkpoint.grants):
            return
        socket = socket_identity(socket_path(self._options.kubelet_root))
        if socket and 0 <= time.time() - socket[1] / 1e9 < _SYNC_SECONDS:
            raise RpcError("it has just started, and knows no pods yet")
