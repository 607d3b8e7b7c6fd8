"""Follows pods' sandboxes through NRI, for the devices of claims."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence

from hardpoint._util.aio import reconcile
from hardpoint._util.errors import HardpointError
from hardpoint.clients import nri
from hardpoint.clients.grpc import RpcError
from hardpoint.clients.proto import cri_pb2, nri_pb2
from hardpoint.core.claims import is_guarded_for_another
from hardpoint.core.events import NriChanged
from hardpoint.loop import CoreLoop
from hardpoint.ports.attach.executor import Executor
from hardpoint.ports.attach.plan import claimed_by

log = logging.getLogger(__name__)

# The runtime waits for 2 s. A slower move, as for a carrier, goes on: the CDI spec holds the containers.
ANSWER_SECONDS = 1
REDIAL_SECONDS = 0.5
RESTART_SECONDS = 15  # A runtime that is back by then has not turned NRI off.


class Sandboxes:
    def __init__(
        self, socket: str, core: CoreLoop, executor: Executor, write_spec: Callable[[str], Awaitable[object]]
    ) -> None:
        """`write_spec` returns once the CDI spec of the claim with that UID is true."""
        self._socket = socket
        self._core = core
        self._executor = executor
        self._write_spec = write_spec
        self._is_connected = False
        self._lost_at = -math.inf

    async def run(self) -> None:
        await reconcile("following sandboxes", self._serve)

    async def _serve(self) -> float:
        try:
            await nri.serve(self._socket, self)
        except RpcError as error:
            if self._is_connected:
                log.warning("NRI at %s: %s", self._socket, error)
                self._is_connected, self._lost_at = False, time.monotonic()
            if time.monotonic() - self._lost_at > RESTART_SECONDS:
                self._report(str(error))
        return REDIAL_SECONDS

    def connected(self) -> None:
        log.info("connected to NRI at %s", self._socket)
        self._is_connected = True
        self._report("")

    def _report(self, error: str) -> None:
        if error != self._core.state.nri_error:
            self._core.send(NriChanged(error))

    async def run_sandbox(self, pod: nri_pb2.PodSandbox) -> None:
        claimed = claimed_by(self._core.snapshot.value, pod.uid)
        if not claimed:
            return
        metadata = cri_pb2.PodSandboxMetadata(name=pod.name, uid=pod.uid, namespace=pod.namespace)
        sandbox = cri_pb2.PodSandbox(id=pod.id, metadata=metadata, annotations=pod.annotations)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._executor.run_sandbox(sandbox, nri.netns_path(pod), claimed.keys())
                for claim_uid in {claim_uid for claim_uid, _ in claimed.values()}:
                    await self._write_spec(claim_uid)

    async def stop_sandbox(self, pod: nri_pb2.PodSandbox) -> None:
        with contextlib.suppress(TimeoutError, HardpointError):  # The executor's poll tries again.
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._executor.stop_sandbox(pod.id)

    def create_container(self, pod: nri_pb2.PodSandbox, mounts: Sequence[str]) -> None:
        """The kubelet does not prepare a claim again for a second pod, which would get the first's spec."""
        if is_guarded_for_another(pod.id, mounts):
            raise HardpointError(
                "a device of this container's claim is in another pod, and can be in only one; "
                "give each pod a claim of its own, from a ResourceClaimTemplate"
            )
