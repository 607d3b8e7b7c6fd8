"""The kubelet's two calls. Each claim gets its own answer: a gRPC error would discard them all."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping

from msgspec.structs import replace

from hardpoint._util import metrics
from hardpoint._util.aio import Latest
from hardpoint._util.errors import HardpointError
from hardpoint.api.model import dra_device_name
from hardpoint.clients.grpc import RpcError, Service
from hardpoint.clients.kube import ApiError, Client, url
from hardpoint.clients.proto import dra_pb2 as wire
from hardpoint.controllers.stored import StateKeeper
from hardpoint.core.claims import ClaimRecord
from hardpoint.core.events import PrepareEnded
from hardpoint.core.grants import RefusedError, grant_to_claim
from hardpoint.core.snapshot import Offer
from hardpoint.kubelet.cdi import CLAIM_KIND
from hardpoint.kubelet.dra.allocation import claim_record
from hardpoint.kubelet.dra.prepared import CLAIM, PreparedClaims
from hardpoint.kubelet.dra.store import is_safe_name
from hardpoint.kubelet.writer import GrantWriter
from hardpoint.linux.host import uptime
from hardpoint.loop import CoreLoop
from hardpoint.sources.all import Sources

log = logging.getLogger(__name__)

DRA_PLUGIN = Service(wire.DESCRIPTOR, "DRAPlugin")
_CALL_SECONDS = 38  # The kubelet waits for 45.
_FETCH_SECONDS = 20
_REFETCH_SECONDS = 5  # This is for a claim whose record can stand in.
# This outlasts a pod's default grace period. After a refusal, the kubelet waits a minute or more.
_VACATE_SECONDS = 33


class DraServer:
    def __init__(
        self,
        pool: str,
        core: CoreLoop,
        sources: Sources,
        prepared: PreparedClaims,
        writer: GrantWriter,
        keeper: StateKeeper,
        offered: Latest[Mapping[str, Offer] | None],
        clients: Latest[Client | None],
        why_no_api_server: str,
    ) -> None:
        self.routes = DRA_PLUGIN.routes(
            NodePrepareResources=self._prepare_all, NodeUnprepareResources=self._unprepare_all
        )
        self._pool = pool
        self._core = core
        self._sources = sources
        self._prepared = prepared
        self._writer = writer
        self._keeper = keeper
        self._offered = offered
        self._clients = clients
        self._why_no_api_server = why_no_api_server

    async def _prepare_all(
        self, request: wire.NodePrepareResourcesRequest
    ) -> wire.NodePrepareResourcesResponse:
        claims = {claim.uid: claim for claim in request.claims}
        outcomes = await asyncio.gather(*map(self._answer_prepare, claims.values()))
        return wire.NodePrepareResourcesResponse(claims=dict(zip(claims, outcomes, strict=True)))

    async def _unprepare_all(
        self, request: wire.NodeUnprepareResourcesRequest
    ) -> wire.NodeUnprepareResourcesResponse:
        claims = {claim.uid: claim for claim in request.claims}
        outcomes = await asyncio.gather(*map(self._answer_unprepare, claims.values()))
        return wire.NodeUnprepareResourcesResponse(claims=dict(zip(claims, outcomes, strict=True)))

    async def _answer_prepare(self, claim: wire.Claim) -> wire.NodePrepareResourceResponse:
        began = time.perf_counter()
        record = ClaimRecord(claim.namespace, claim.name, ())
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                await self._offered.until(lambda offered: offered is not None)
                record = await self._read(claim)
                outcome = self._outcome(claim.uid, record, await self._prepare(claim.uid, record))
        except Exception as error:
            outcome = wire.NodePrepareResourceResponse(error=_refusal("prepare", claim, error))
            await self._prepared.note_refusal(claim.uid, claim.namespace, claim.name)
        else:
            log.info("prepared the claim %s: %s", record, ", ".join(claimed.id for claimed in record.devices))
        finally:
            self._core.send(PrepareEnded(claim.uid))
        for resource in {claimed.resource for claimed in record.devices}:
            metrics.count_allocation(resource, time.perf_counter() - began, 1, bool(outcome.error))
        return outcome

    async def _answer_unprepare(self, claim: wire.Claim) -> wire.NodeUnprepareResourceResponse:
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                if await self._prepared.unprepare(claim.uid):
                    log.info("unprepared the claim %s/%s", claim.namespace, claim.name)
        except Exception as error:
            return wire.NodeUnprepareResourceResponse(error=_refusal("unprepare", claim, error))
        return wire.NodeUnprepareResourceResponse()

    async def _read(self, claim: wire.Claim) -> ClaimRecord:
        """Asks even about a recorded claim: one whose unprepare was missed may have been allocated anew."""
        earlier = (self._core.snapshot.value.claims or {}).get(claim.uid)
        earlier = earlier if earlier and earlier.devices else None
        try:
            if self._why_no_api_server:
                raise ApiError(0, self._why_no_api_server)
            async with asyncio.timeout(_REFETCH_SECONDS if earlier else _FETCH_SECONDS):
                client = await self._clients.until(bool)
                assert client
                found = await client.find(url(CLAIM, claim.namespace, claim.name))
        except (ApiError, TimeoutError) as error:
            if earlier:
                return earlier
            raise RefusedError(f"cannot read it: {str(error) or 'the API server does not answer'}") from error
        return claim_record(found, claim.uid, claim.namespace, claim.name, self._pool, self._core.latest())

    async def _prepare(self, uid: str, record: ClaimRecord) -> list[str]:
        """Gives the requests that have a CDI name."""
        if not record.devices:
            return []
        for name in (uid, *(claimed.request for claimed in record.devices)):
            if not is_safe_name(name):
                raise RefusedError(f"{name!r} cannot be part of a CDI name")
        core = self._core
        if not core.snapshot.value.held.known:  # A kubelet that has just started can call first.
            with contextlib.suppress(RpcError):
                await self._sources.kubelet.refresh()
        with contextlib.suppress(HardpointError):  # It is tried again, and reported, in the background.
            await self._prepared.rebuild_lost_records()

        def grant() -> None:
            granted = grant_to_claim(core.state, core.latest(), uid, record, uptime())
            for allocation in granted.allocations:
                if not allocation.admin and allocation.resource not in (self._offered.value or {}):
                    raise RefusedError(f"{allocation.resource} is not served through DRA on this node now")
            core.send(granted)

        await core.once_vacated(grant, _VACATE_SECONDS)
        moves = any(held.claim_uid == uid and held.has_files_that_move for held in core.state.all_allocations)
        await self._prepared.put(uid, replace(record, moves=moves))
        requests = await self._writer.write_claim(uid)
        if moves:
            await self._keeper.save()
        return requests

    def _outcome(
        self, uid: str, record: ClaimRecord, requests: list[str]
    ) -> wire.NodePrepareResourceResponse:
        claimed_devices = list(record.devices)
        own = {claimed.request for claimed in record.devices}
        # The kubelet gives a device of no known request only to containers that name the whole claim.
        # It comes last, so that its edits win.
        for name in requests:
            if name not in own:
                claimed_devices.append(replace(record.devices[-1], request=name))
        outcome = wire.NodePrepareResourceResponse()
        for claimed in claimed_devices:
            cdi_names = [f"{CLAIM_KIND}={uid}_{claimed.request}"] if claimed.request in requests else []
            outcome.devices.add(
                request_names=[claimed.request],
                pool_name=self._pool,
                device_name=dra_device_name(*claimed.device),
                cdi_device_ids=cdi_names,
                share_id=claimed.share or None,
            )
        return outcome


def _refusal(call: str, claim: wire.Claim, error: Exception) -> str:
    expected = isinstance(error, HardpointError | TimeoutError)
    cause = (str(error) or f"not done in {_CALL_SECONDS} s") if expected else repr(error)
    log.warning(
        "cannot %s the claim %s/%s: %s", call, claim.namespace, claim.name, cause, exc_info=not expected
    )
    return cause.encode(errors="backslashreplace").decode()
