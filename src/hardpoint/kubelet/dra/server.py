"""The kubelet's two calls. Each claim gets its own answer: a gRPC error would discard them all."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping

from hardpoint._util import metrics
from hardpoint._util.aio import Latest
from hardpoint._util.errors import HardpointError
from hardpoint.api.model import dra_device_name
from hardpoint.clients.grpc import RpcError, Service
from hardpoint.clients.kube import ApiError, Client, url
from hardpoint.clients.proto import dra_pb2 as wire
from hardpoint.config import Options
from hardpoint.inventory import Inventory, Offer
from hardpoint.kubelet.dra.allocation import allocated, reserved_for
from hardpoint.kubelet.dra.prepared import CLAIM, PreparedClaims
from hardpoint.kubelet.dra.records import Claimed, ClaimError, ClaimRecord

log = logging.getLogger(__name__)

DRA_PLUGIN = Service(wire.DESCRIPTOR, "DRAPlugin")
_CALL_SECONDS = 35  # the kubelet waits for 45
_FETCH_SECONDS = 20
_REFETCH_SECONDS = 5  # for a claim whose record can stand in


class DraServer:
    def __init__(
        self,
        options: Options,
        inventory: Inventory,
        prepared: PreparedClaims,
        offered: Latest[Mapping[str, Offer] | None],
        clients: Latest[Client | None],
        why_no_api_server: str,
    ) -> None:
        self.routes = DRA_PLUGIN.routes(
            NodePrepareResources=self._prepare_all, NodeUnprepareResources=self._unprepare_all
        )
        self._options = options
        self._inventory = inventory
        self._prepared = prepared
        self._offered = offered
        self._clients = clients
        self._why_no_api_server = why_no_api_server

    async def _prepare_all(
        self, request: wire.NodePrepareResourcesRequest
    ) -> wire.NodePrepareResourcesResponse:
        claims = {claim.uid: claim for claim in request.claims}
        outcomes = await asyncio.gather(*map(self._prepare, claims.values()))
        return wire.NodePrepareResourcesResponse(claims=dict(zip(claims, outcomes, strict=True)))

    async def _unprepare_all(
        self, request: wire.NodeUnprepareResourcesRequest
    ) -> wire.NodeUnprepareResourcesResponse:
        claims = {claim.uid: claim for claim in request.claims}
        outcomes = await asyncio.gather(*map(self._unprepare, claims.values()))
        return wire.NodeUnprepareResourcesResponse(claims=dict(zip(claims, outcomes, strict=True)))

    async def _prepare(self, claim: wire.Claim) -> wire.NodePrepareResourceResponse:
        began = time.perf_counter()
        devices: tuple[Claimed, ...] = ()
        outcome = wire.NodePrepareResourceResponse()
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                await self._offered.until(lambda offered: offered is not None)
                earlier = (self._prepared.records.value or {}).get(claim.uid)
                earlier = earlier if earlier and earlier.devices else None
                record = await self._read(claim, earlier)
                await self._check(devices := record.devices, earlier, [*record.pods.values()] or [claim.uid])
                names = await self._prepared.prepare(claim.uid, record) if devices else {}
        except Exception as error:
            outcome.error = _refusal("prepare", claim, error)
            await self._prepared.note_refusal(claim.uid, claim.namespace, claim.name)
        else:
            for each in devices:
                outcome.devices.add(
                    request_names=[each.request],
                    pool_name=self._options.node_name,
                    device_name=dra_device_name(each.resource, each.id),
                    cdi_device_ids=[names[each.request]] if each.request in names else [],
                    share_id=each.share or None,
                )
            log.info("prepared the claim %s: %s", record, ", ".join(each.id for each in devices))
        self._inventory.settle([(each.resource, each.id) for each in devices])
        for resource in {each.resource for each in devices}:
            metrics.count_allocation(resource, time.perf_counter() - began, 1, bool(outcome.error))
        return outcome

    async def _unprepare(self, claim: wire.Claim) -> wire.NodeUnprepareResourceResponse:
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                if await self._prepared.unprepare(claim.uid):
                    log.info("unprepared the claim %s/%s", claim.namespace, claim.name)
        except Exception as error:
            return wire.NodeUnprepareResourceResponse(error=_refusal("unprepare", claim, error))
        return wire.NodeUnprepareResourceResponse()

    async def _read(self, claim: wire.Claim, earlier: ClaimRecord | None) -> ClaimRecord:
        """Asks even about a recorded claim: one whose unprepare was missed may have been allocated anew."""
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
            raise ClaimError(f"cannot read it: {str(error) or 'the API server does not answer'}") from error
        catalog = self._prepared.catalog
        devices = allocated(found, claim.uid, self._options.node_name, catalog.names, catalog.attached)
        return ClaimRecord(claim.namespace, claim.name, devices, pods=reserved_for(found))

    async def _check(
        self, devices: tuple[Claimed, ...], earlier: ClaimRecord | None, pods: list[str]
    ) -> None:
        """The scheduler may have chosen from a slice that was out of date."""
        if not self._inventory.assignments.value.known:  # a kubelet that has just started can call first
            with contextlib.suppress(RpcError):
                await self._inventory.tracker.refresh()
        with contextlib.suppress(HardpointError):  # keep_specs reports it
            await self._prepared.recover(self._clients.value)
        kept, catalog = earlier.held if earlier else set(), self._prepared.catalog
        new = [each for each in devices if not each.admin and (each.resource, each.id) not in kept]
        for each in devices:
            key = each.resource, each.id
            if each in new and each.resource not in (self._offered.value or {}):
                raise ClaimError(f"{each.resource} is not served through DRA on this node now")
            if not each.admin and (problem := catalog.problem(key)):
                name = self._inventory.naming.of(*key).place
                raise ClaimError(f"device {name} of {each.resource} cannot be used: {problem}")
        catalog.check_parameters(devices)
        for resource in {each.resource for each in new}:
            self._inventory.grant(
                resource,
                [catalog.devices[resource, each.id] for each in new if each.resource == resource],
                pods,
            )


def _refusal(call: str, claim: wire.Claim, error: Exception) -> str:
    expected = isinstance(error, HardpointError | TimeoutError)
    cause = (str(error) or f"not done in {_CALL_SECONDS} s") if expected else repr(error)
    log.warning(
        "cannot %s the claim %s/%s: %s", call, claim.namespace, claim.name, cause, exc_info=not expected
    )
    return cause.encode(errors="backslashreplace").decode()
