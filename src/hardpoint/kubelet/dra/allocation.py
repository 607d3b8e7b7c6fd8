"""Reads the scheduler's choice out of a ResourceClaim. Pure."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec
from msgspec import Struct, field

from hardpoint.api.model import DRA_DRIVER
from hardpoint.kubelet.dra.records import Claimed, ClaimError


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
    requests: tuple[str, ...] | None = None  # none: all
    opaque: _Opaque | None = None

    def covers(self, result: _Result) -> bool:
        return not self.requests or not {result.request, result.request.partition("/")[0]}.isdisjoint(
            self.requests
        )


class _Devices(Struct, frozen=True):
    results: tuple[_Result, ...] | None = None
    config: tuple[_Config, ...] | None = None


def reserved_for(claim: Mapping[str, Any] | None) -> dict[str, str]:
    """Pods' UIDs by name."""
    consumers = ((claim or {}).get("status") or {}).get("reservedFor") or ()
    return {each["name"]: each["uid"] for each in consumers if each["resource"] == "pods"}


def allocated(
    claim: Mapping[str, Any] | None,
    uid: str,
    pool: str,
    names: Mapping[str, tuple[str, str]],
    attached: Collection[str],
) -> tuple[Claimed, ...]:
    """This driver's devices. Raises ClaimError.

    `names` has resource and ID by name in a slice. Only the resources in `attached` take parameters.
    """
    if claim is None:
        raise ClaimError("the claim does not exist")
    if claim["metadata"]["uid"] != uid:
        raise ClaimError("the claim has been replaced by another of the same name")
    if not (allocation := (claim.get("status") or {}).get("allocation")):
        raise ClaimError("the claim is not allocated")
    try:
        devices = msgspec.convert(allocation.get("devices") or {}, _Devices)
    except msgspec.ValidationError as error:
        raise ClaimError(f"the claim's allocation cannot be read: {error}") from error

    ours = (each for each in devices.config or () if each.opaque and each.opaque.driver == DRA_DRIVER)
    configs = sorted(ours, key=lambda each: each.source != "FromClass")
    claimed, takers = [], []
    for result in devices.results or ():
        if result.driver != DRA_DRIVER:
            continue
        if result.pool != pool:
            raise ClaimError(f"device {result.device} is in the pool {result.pool}, and this node is {pool}")
        if result.device not in names:
            raise ClaimError(f"this node has no device {result.device} now")
        # Containers name the main request, also where the scheduler chose `main/alternative`.
        request = result.request.partition("/")[0]
        (resource, id), admin = names[result.device], bool(result.admin)
        moved = resource in attached and not admin
        parameters = tuple(
            each.opaque.parameters for each in configs if moved and each.opaque and each.covers(result)
        )
        claimed.append(Claimed(request, resource, id, admin, result.share or "", moved, parameters))
        takers += [result] if resource in attached else []
    for config in configs:
        # One for an alternative that the scheduler did not choose covers no result.
        if any(map(config.covers, devices.results or ())) and not any(map(config.covers, takers)):
            where = "DeviceClass" if config.source == "FromClass" else "claim"
            raise ClaimError(f"such a device takes no opaque parameters; remove `config` from the {where}")
    return tuple(claimed)
