"""Reads the scheduler's choice out of a ResourceClaim. Pure."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct, field

from hardpoint.api.model import DRA_DRIVER
from hardpoint.core.claims import Claimed, ClaimRecord
from hardpoint.core.grants import RefusedError
from hardpoint.core.snapshot import Snapshot


class _Result(Struct, frozen=True):
    request: str
    driver: str
    pool: str
    device: str
    admin: bool | None = field(default=None, name="adminAccess")
    share: str | None = field(default=None, name="shareID")


class _Opaque(Struct, frozen=True):
    driver: str
    parameters: Any = None


class _Config(Struct, frozen=True):
    source: str = ""
    requests: tuple[str, ...] | None = None  # With none, it is for all of them.
    opaque: _Opaque | None = None

    def covers(self, result: _Result) -> bool:
        main_request = result.request.partition("/")[0]
        return not self.requests or result.request in self.requests or main_request in self.requests


class _Devices(Struct, frozen=True):
    results: tuple[_Result, ...] | None = None
    config: tuple[_Config, ...] | None = None


def reserved_for(claim: Mapping[str, Any] | None) -> dict[str, str]:
    """Pods' UIDs by name."""
    status = (claim or {}).get("status") or {}
    consumers = status.get("reservedFor") or ()
    return {consumer["name"]: consumer["uid"] for consumer in consumers if consumer["resource"] == "pods"}


def claim_record(
    claim: Mapping[str, Any] | None, uid: str, namespace: str, name: str, pool: str, snapshot: Snapshot
) -> ClaimRecord:
    """With this driver's devices. Raises RefusedError."""
    devices = _allocated_devices(claim, uid)
    results = [result for result in devices.results or () if result.driver == DRA_DRIVER]
    ours = (config for config in devices.config or () if config.opaque and config.opaque.driver == DRA_DRIVER)
    configs = sorted(ours, key=lambda config: config.source != "FromClass")
    earlier = (snapshot.claims or {}).get(uid)
    attached = {resource for resource, offer in snapshot.offers.items() if offer.resource.attached}
    attached.update(claimed.resource for claimed in (earlier.attached if earlier else ()))

    claimed = [_claimed(result, configs, pool, snapshot, attached) for result in results]
    configurable = [
        result for result, device in zip(results, claimed, strict=True) if device.resource in attached
    ]
    for config in configs:
        # One for an alternative that the scheduler did not choose covers no result.
        if any(map(config.covers, devices.results or ())) and not any(map(config.covers, configurable)):
            where = "DeviceClass" if config.source == "FromClass" else "claim"
            raise RefusedError(f"such a device takes no opaque parameters; remove `config` from the {where}")
    return ClaimRecord(namespace, name, tuple(claimed), pods=reserved_for(claim))


def _allocated_devices(claim: Mapping[str, Any] | None, uid: str) -> _Devices:
    if claim is None:
        raise RefusedError("the claim does not exist")
    if claim["metadata"]["uid"] != uid:
        raise RefusedError("the claim has been replaced by another of the same name")
    allocation = (claim.get("status") or {}).get("allocation")
    if not allocation:
        raise RefusedError("the claim is not allocated")
    try:
        return msgspec.convert(allocation.get("devices") or {}, _Devices)
    except msgspec.ValidationError as error:
        raise RefusedError(f"the claim's allocation cannot be read: {error}") from error


def _claimed(
    result: _Result, configs: Sequence[_Config], pool: str, snapshot: Snapshot, attached: Collection[str]
) -> Claimed:
    if result.pool != pool:
        raise RefusedError(f"device {result.device} is in the pool {result.pool}, and this node is {pool}")
    device = snapshot.device_in_slices(result.device)
    if device is None:
        raise RefusedError(f"this node has no device {result.device} now")
    # Containers name the main request, also where the scheduler chose `main/alternative`.
    request = result.request.partition("/")[0]
    is_moved = device[0] in attached and not result.admin
    covering = [config for config in configs if is_moved and config.covers(result)]
    parameters = tuple(config.opaque.parameters for config in covering if config.opaque)
    of_class = sum(config.source == "FromClass" for config in covering)
    return Claimed(request, *device, bool(result.admin), result.share or "", is_moved, parameters, of_class)
