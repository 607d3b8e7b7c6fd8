"""The last checks: before a device goes to a new holder, and before a container starts with it.

The kubelet and the scheduler choose from a list that can be a moment old, so each choice is checked against
the state as it is. An Allocate call does not say which pod it is for. So where it clashes only with a
container that is still being admitted, which may be the same one, it is granted provisionally. Its start then
waits until the other is known to be of the same pod, or has ended.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hardpoint._util.errors import HardpointError
from hardpoint.api.conditions import Kind
from hardpoint.api.model import Device, Grant, merge
from hardpoint.core.allocations import ADMISSION_SECONDS, Allocation, Phase
from hardpoint.core.binding import bind, claim_env, links_for, request_grant, with_links
from hardpoint.core.claim_holders import unlisted_holders
from hardpoint.core.claims import Claimed, ClaimRecord
from hardpoint.core.derive import while_admitting
from hardpoint.core.events import Granted
from hardpoint.core.exclusivity import clash, is_contested
from hardpoint.core.faults import why_missing
from hardpoint.core.names import name_of, name_of_allocation
from hardpoint.core.offers import Excuse, build_offers, is_in_the_way, who_has
from hardpoint.core.snapshot import Offer, Snapshot, moves
from hardpoint.core.state import State


class RefusedError(HardpointError):
    """The message reaches the pod's status or its Events."""


class NotVacatedError(RefusedError):
    """Only a holder that is on its way out is in the way, so it is worth asking again."""


class ContainerRequest(NamedTuple):
    """An Allocate call."""

    resource: str
    ids: Sequence[str]
    checkpoint: str = ""  # the present version of the kubelet's
    by_cdi: bool = False  # as in Allocation


def grant_to_container(
    state: State, snapshot: Snapshot, request: ContainerRequest, now: float
) -> tuple[Granted, Grant]:
    """The grant names a link in place of each file that moves. Raises HardpointError."""
    resource = request.resource
    offer = snapshot.offers.get(resource)
    if offer is None or offer.api != "device-plugin":
        raise RefusedError("it is no longer offered")
    devices = _devices(offer, request.ids)
    for device in devices:
        for earlier in state.allocations.get((resource, device.id), ()):
            if earlier.phase is Phase.TERMINATING and is_in_the_way(offer, earlier):
                place = name_of(device).place
                raise NotVacatedError(f"device {place} is withheld: {who_has(earlier)} has not stopped")
    provisional = _check_for_container(state, offer, devices, now)

    links = links_for(state, resource, devices)
    grant = with_links(offer.resource.grant(devices), links)
    allocation = Allocation(
        resource,
        "",
        "device-plugin",
        Phase.GRANTED,
        since=now,
        granted_at=now,
        grant=Grant(grant.nodes),
        owned=offer.container_owns,
        by_cdi=request.by_cdi and bool(links),
        checkpoint=request.checkpoint,
        admitting_until=now + ADMISSION_SECONDS,
        provisional=provisional,
        kubelet=state.kubelet,
    )
    allocations = [
        bind(replace(allocation, id=device.id), state.catalog, offer, device, links) for device in devices
    ]
    return Granted(allocations), grant


def _devices(offer: Offer, ids: Sequence[str]) -> list[Device]:
    try:
        return [offer.devices[id] for id in dict.fromkeys(ids)]
    except KeyError as error:
        raise RefusedError(f"unknown device ID {error}") from None


def _check_for_container(state: State, offer: Offer, devices: Sequence[Device], now: float) -> bool:
    """Gives whether the grant is provisional. Raises RefusedError."""
    contested = any(is_contested(device, offer, state.catalog) for device in devices)
    if not (contested or _refusal(offer, devices)):
        return False
    wanted = {(offer.resource.name, device.id) for device in devices}
    others = [held for held in state.holding if held.holders or held.device not in wanted]
    _check(state, offer, devices, others, while_admitting(state, now))
    return bool(_refusal(build_offers(state, others)[offer.resource.name], devices))


def _check(
    state: State,
    offer: Offer,
    devices: Sequence[Device],
    others: Sequence[Allocation],
    excused: Excuse | None,
) -> None:
    """Raises RefusedError if these allocations keep one of the devices from a new holder."""
    name = offer.resource.name
    refusal = _refusal(build_offers(state, others, excused)[name], devices)
    if not refusal:
        return
    staying = [held for held in others if held.phase in (Phase.GRANTED, Phase.RUNNING)]
    if len(staying) < len(others) and not _refusal(build_offers(state, staying, excused)[name], devices):
        raise NotVacatedError(refusal)
    raise RefusedError(refusal)


def _refusal(offer: Offer, devices: Sequence[Device]) -> str:
    for device in devices:
        if device.id not in offer.devices:
            return f"device {name_of(device)} is no longer offered"
        condition = offer.condition(device.id)
        if not condition.schedulable:
            return f"device {name_of(device).place} is {condition.kind.word}: {condition.message}"
    return ""


def active_allocations(state: State, resource: str, ids: Sequence[str]) -> list[Allocation]:
    """Those of the container that has these IDs, on the device plugin API."""
    allocations = (held for id in ids for held in state.allocations.get((resource, id), ()))
    return [held for held in allocations if held.api == "device-plugin" and held.is_active]


def start_obstacle(state: State, resource: str, ids: Sequence[str]) -> str:
    """Why a container with these devices may not start now; empty if it may."""
    allocations = active_allocations(state, resource, ids)
    # The kubelet does not list an init container, so one that an earlier plugin served may be unknown.
    for id in set(ids) - {allocation.id for allocation in allocations} if state.holders_known else ():
        device = state.catalog.device(resource, id)
        if device and moves(device):
            return f"nothing shows that {name_of(device)} is what this pod was given: create the pod again"
    for allocation in allocations:
        name = name_of_allocation(allocation)
        if any(promise.moves or not promise.direct for promise in allocation.missing_files):
            return name.within(why_missing(state, allocation))
        for other in state.holding if allocation.provisional else ():
            was_being_admitted = 0 < allocation.granted_at - other.granted_at < ADMISSION_SECONDS
            if was_being_admitted and not allocation.is_of_same_pod(other) and clash(allocation, other):
                holder = f"{who_has(other)}, as {other.resource}"
                return f"device {name.place} is withheld: its hardware is held by {holder}"
    return ""


def grant_to_claim(state: State, snapshot: Snapshot, uid: str, record: ClaimRecord, now: float) -> Granted:
    """For a claim that is being prepared, which may have been before. Raises HardpointError."""
    granted = {
        (held.request, held.device): held
        for held in state.all_allocations
        if held.claim_uid == uid and held.is_active
    }
    new = [claimed for claimed in record.devices if (claimed.request, claimed.device) not in granted]
    for claimed in record.devices:
        _check_usable(snapshot, claimed, granted.get((claimed.request, claimed.device)))
    _check_parameters(snapshot.offers, new)

    pods = set(record.pods.values())
    others = [held for held in state.holding if held.claim_uid != uid]
    for claimed in (claimed for claimed in new if not claimed.admin):
        offer = snapshot.offers[claimed.resource]
        _check_unprepared(offer, claimed, others)
        devices = [offer.devices[claimed.id]]
        if is_contested(devices[0], offer, state.catalog) or _refusal(offer, devices):
            _check(state, offer, devices, others, lambda _, held: not pods.isdisjoint(held.pod_uids))

    requests = dict.fromkeys((claimed.request, claimed.resource) for claimed in new)
    grants = {key: request_grant(snapshot.offers[key[1]], record, key[0]) for key in requests}
    for request in {request for request, _ in requests}:
        # This raises if two paths collide.
        merge(grant for key, grant in grants.items() if key[0] == request)
    variables = {resource: claim_env(snapshot.offers[resource], record) for _, resource in requests}
    allocations = []
    for claimed in new:
        offer = snapshot.offers[claimed.resource]
        allocation = Allocation(
            *claimed.device,
            "dra",
            Phase.GRANTED,
            since=now,
            granted_at=now,
            holders=unlisted_holders(record, claimed.device),
            claim_uid=uid,
            request=claimed.request,
            admin=claimed.admin,
            grant=grants[claimed.request, claimed.resource],
            claim_env=variables[claimed.resource],
            owned=offer.container_owns,
        )
        allocations.append(bind(allocation, state.catalog, offer, offer.devices[claimed.id], {}))
    return Granted(allocations)


def _check_usable(snapshot: Snapshot, claimed: Claimed, granted: Allocation | None) -> None:
    """What a claim has been granted stays usable through any edit of the config."""
    offer = snapshot.offers.get(claimed.resource)
    device = f"device {snapshot.name_of(*claimed.device).place} of {claimed.resource}"
    if granted is None:
        if not claimed.admin and not (offer and offer.api == "dra"):
            raise RefusedError(f"{claimed.resource} is not served through DRA on this node now")
        if (
            offer is None
            or claimed.id not in offer.devices
            or (claimed.admin and not offer.present(claimed.id))
        ):
            raise RefusedError(f"{device} is no longer found")
    condition = offer.uncordoned(claimed.id) if offer else None
    if condition and not claimed.admin:
        is_withdrawn = condition.kind is Kind.WITHDRAWN and granted is None
        if condition.kind.is_fault or is_withdrawn:
            raise RefusedError(f"{device} cannot be used: {condition.message}")


def _check_parameters(offers: Mapping[str, Offer], devices: Sequence[Claimed]) -> None:
    """Asks each provider about its devices of one claim."""
    by_provider: dict[str, list[Claimed]] = {}
    for claimed in devices:
        if claimed.attached:
            by_provider.setdefault(offers[claimed.resource].key, []).append(claimed)
    for group in by_provider.values():
        if not any(claimed.parameters for claimed in group):
            continue
        configured = [claimed.configured(offers[claimed.resource].devices[claimed.id]) for claimed in group]
        try:
            offers[group[0].resource].provider.check_parameters(configured)
        except ValueError as error:
            raise RefusedError(f"the opaque parameters for {group[0].resource}: {error}") from error


def _check_unprepared(offer: Offer, claimed: Claimed, others: Sequence[Allocation]) -> None:
    """A force-deleted pod frees its claim for the scheduler while its containers may still run."""
    for other in others:
        is_prepared = other.api == "dra" and other.phase is not Phase.DETACHING
        if other.device == claimed.device and is_prepared and is_in_the_way(offer, other):
            device = f"device {name_of(offer.devices[claimed.id])} of {claimed.resource}"
            claim = f"{other.holders[0].namespace}/{other.holders[0].claim}"
            raise NotVacatedError(f"{device} is still prepared for the claim {claim}")
