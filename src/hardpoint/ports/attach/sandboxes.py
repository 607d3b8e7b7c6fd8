"""Follows pods' sandboxes through NRI, for the devices of claims."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Sequence

from hardpoint._util.errors import HardpointError
from hardpoint.clients import nri
from hardpoint.clients.grpc import RpcError
from hardpoint.clients.proto import cri_pb2, nri_pb2
from hardpoint.inventory.handover import Handover, guarded_for_another
from hardpoint.ports.attach.executor import Executor

log = logging.getLogger(__name__)

# The runtime waits for 2 s. A slower move, as for a carrier, goes on: the CDI spec holds the containers.
ANSWER_SECONDS = 1
REDIAL_SECONDS = 0.5
RESTART_SECONDS = 15  # a runtime that is back by then has not turned NRI off


class Sandboxes:
    def __init__(self, socket: str, handover: Handover, executor: Executor) -> None:
        self._socket = socket
        self._handover = handover
        self._executor = executor
        self._connected = False

    async def run(self) -> None:
        lost_at = -math.inf
        while True:
            try:
                await nri.serve(self._socket, self)
            except RpcError as error:
                if self._connected:
                    log.warning("NRI at %s: %s", self._socket, error)
                    self._connected, lost_at = False, time.monotonic()
                if time.monotonic() - lost_at > RESTART_SECONDS:
                    self._handover.nri_error.set(str(error))
            await asyncio.sleep(REDIAL_SECONDS)

    def connected(self) -> None:
        log.info("connected to NRI at %s", self._socket)
        self._connected = True
        self._handover.nri_error.set("")

    async def run_sandbox(self, pod: nri_pb2.PodSandbox) -> None:
        handover = self._handover
        if not (ids := {id for id, order in handover.orders.value.items() if pod.uid in order.pods}):
            return
        metadata = cri_pb2.PodSandboxMetadata(name=pod.name, uid=pod.uid, namespace=pod.namespace)
        sandbox = cri_pb2.PodSandbox(id=pod.id, metadata=metadata, annotations=pod.annotations)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._executor.run_sandbox(sandbox, nri.netns_path(pod), ids)
                await handover.in_specs.until(lambda written: written == handover.deliveries.value)

    async def stop_sandbox(self, pod: nri_pb2.PodSandbox) -> None:
        with contextlib.suppress(TimeoutError, HardpointError):  # the executor's poll tries again
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._executor.stop_sandbox(pod.id)

    def create_container(self, pod: nri_pb2.PodSandbox, mounts: Sequence[str]) -> None:
        """The kubelet does not prepare a claim again for a second pod, which would get the first's spec."""
        if guarded_for_another(pod.id, mounts):
            raise HardpointError(
                "a device of this container's claim is in another pod, and can be in only one; "
                "give each pod a claim of its own, from a ResourceClaimTemplate"
            )
