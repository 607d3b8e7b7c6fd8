"""Binds an allocation to hardware, and keeps it bound.

A grant binds at once. An allocation that was adopted knows at most the paths that the kubelet recorded, and
is bound when a scan lists its ID. From then on its promises say what it has: a later scan may put other
hardware under that ID, and then has no say in it.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hardpoint._util.errors import HardpointError
from hardpoint.api.identity import Hardware, function_of
from hardpoint.api.model import EMPTY, Device, Grant, GrantConflictError
from hardpoint.core.allocations import Allocation
from hardpoint.core.catalog import Catalog
from hardpoint.core.claims import ClaimRecord
from hardpoint.core.events import RecordedGrant
from hardpoint.core.links import link_for
from hardpoint.core.promises import Promise, follow_provider, moved_to, promises_for
from hardpoint.core.snapshot import Offer
from hardpoint.core.state import State


def bind(
    allocation: Allocation, catalog: Catalog, offer: Offer, device: Device, sources: Mapping[str, str]
) -> Allocation:
    """`sources` has the links that its grant names, by host path."""
    resource, by_cdi = allocation.resource, allocation.api == "dra"
    names = map(str, device.hardware or ()) if catalog.shared else ()
    beside = [(other, name) for name in names for other in catalog.shared.get(name, ()) if other != resource]
    return replace(
        allocation,
        ours=True,
        bound=True,
        promises=tuple(promises_for(resource, device, sources, by_cdi)),
        hardware=_beside_files(device),
        beside=tuple(beside),
        replaces=offer.resource.replaces,
        worked_under=catalog.settings_digest(resource) if device.healthy else "",
    )


def links_for(state: State, resource: str, devices: Sequence[Device]) -> dict[str, str]:
    """By host path: the link that a device plugin grant names in place of each file that moves."""
    return {
        node.host_path: link_for(state.links, resource, device, node)
        for device in devices
        for node in device.grant.nodes
        if node.moves
    }


def with_links(grant: Grant, links: Mapping[str, str]) -> Grant:
    if not links:
        return grant
    nodes = [
        replace(node, host_path=links.get(node.host_path, node.host_path), container_path=node.target)
        for node in grant.nodes
    ]
    return replace(grant, nodes=tuple(nodes))


def request_grant(offer: Offer, record: ClaimRecord, request: str) -> Grant:
    """What one request of a claim gets of one resource. Raises HardpointError."""
    chosen = [
        claimed.configured(offer.devices[claimed.id])
        for claimed in record.devices
        if (claimed.request, claimed.resource) == (request, offer.resource.name)
    ]
    try:
        return offer.resource.grant(chosen)
    except HardpointError:
        raise
    except Exception as error:  # A provider's `environment` must not stop the others.
        raise HardpointError(f"the variables of {offer.resource.name} cannot be made: {error!r}") from error


def claim_env(offer: Offer, record: ClaimRecord) -> Mapping[str, str]:
    """As in Allocation: the variables that one request for all of them would get. Raises HardpointError."""
    of_resource = [claimed for claimed in record.devices if claimed.resource == offer.resource.name]
    has_several_requests = len({claimed.request for claimed in of_resource}) > 1
    if not (has_several_requests and all(claimed.id in offer.devices for claimed in of_resource)):
        return EMPTY
    by_id = {claimed.id: replace(claimed, request="") for claimed in of_resource}
    try:
        return request_grant(offer, replace(record, devices=tuple(by_id.values())), "").env
    except GrantConflictError:  # No container starts with the whole of such a claim.
        return EMPTY


def _beside_files(device: Device) -> tuple[Hardware, ...]:
    """Its hardware without the numbers of its files, which the promises follow."""
    of_files = {str(piece) for file in device.files.values() for piece in (file.numbers, *file.behind)}
    return tuple(piece for piece in device.hardware or () if str(piece) not in of_files)


def stands_for(allocation: Allocation, device: Device) -> bool:
    """Whether the device that a scan has under an allocation's ID is the hardware that was granted."""
    moving = [promise for promise in allocation.promises if promise.moves and not promise.is_left_to_provider]
    if not moving or function_of(device.hardware):
        return True  # The ID of a PCI function is its address.
    promised_paths = {promise.path for promise in moving}
    files = [file for path, file in device.files.items() if file.hardware or path in promised_paths]
    strangers = [file for file in files if not any(promise.matches(file) for promise in moving)]
    found = [file for file in files if file not in strangers]
    all_found = all(any(map(promise.matches, found)) for promise in moving)
    # Its own hardware may have gained a file since the grant.
    own_hardware = {file.hardware for file in found}
    return not strangers or (all_found and all(file.hardware in own_hardware for file in strangers))


def with_recorded_grant(allocation: Allocation, recorded: Sequence[RecordedGrant]) -> Allocation:
    """Gives an adopted allocation the paths that the kubelet will name at each start of its containers."""
    if allocation.bound or allocation.grant.nodes:
        return allocation
    if any(grant.by_cdi for grant in recorded):  # The record has only CDI names for the files that move.
        return replace(allocation, ours=True, by_cdi=True)
    if not any(grant.nodes for grant in recorded):
        return allocation
    nodes = tuple(dict.fromkeys(node for grant in recorded for node in grant.nodes))
    targets = {link: target for grant in recorded for link, target in grant.link_targets.items()}
    owned = any(grant.owned for grant in recorded)
    remembered = {promise.path: promise for promise in allocation.promises}
    promises = []
    for source in dict.fromkeys(node.host_path for node in nodes):
        path = targets.get(source, source)
        promise = remembered.get(path) or Promise(source, path, away=not path)
        witnessed = any(source in grant.witnessed for grant in recorded)
        promises.append(replace(promise, source=source, direct=source not in targets, witnessed=witnessed))
    ours = allocation.ours or owned or bool(targets)
    return replace(allocation, grant=Grant(nodes), promises=tuple(promises), owned=owned, ours=ours)


def with_scans(state: State, allocation: Allocation, now: float) -> Allocation:
    """Takes from the scans whatever they have to say of an allocation."""
    catalog = state.catalog
    device = catalog.device(*allocation.device)
    if device is None:
        return _with_namesake(catalog, allocation, now)
    if not allocation.bound:
        return _adopted(state, allocation, device, now)
    if not stands_for(allocation, device):
        return allocation
    offer = catalog.offers[allocation.resource]
    if offer.condition(device.id).schedulable:
        allocation = replace(allocation, worked_under=catalog.settings_digest(allocation.resource))
    allocation = replace(allocation, hardware=_beside_files(device))
    promises = [_as_scanned(promise, device, now) for promise in allocation.promises]
    return allocation.with_promises(tuple(promises), now)


def _as_scanned(promise: Promise, device: Device, now: float) -> Promise:
    """The config says on what terms a file is shared, also while it is held."""
    if promise.is_left_to_provider:
        promise = follow_provider(promise, device, now)
    for piece in device.hardware or ():
        if promise.file and str(piece) == str(promise.file.numbers):
            return replace(promise, shareable=piece.shareable, companion=piece.companion)
    return promise


def _with_namesake(catalog: Catalog, allocation: Allocation, now: float) -> Allocation:
    """An ID that is a PCI address, or a hash of paths, means the same in any resource."""
    left_to_provider = any(promise.is_left_to_provider for promise in allocation.promises)
    if allocation.bound and not left_to_provider:
        return allocation
    namesakes = (catalog.device(resource, allocation.id) for resource in catalog.offers)
    device = next((device for device in namesakes if device and device.exclusive), None)
    if device is None:
        return allocation
    if not allocation.bound:
        hardware = _beside_files(device) if allocation.promises else device.hardware
        return replace(allocation, hardware=hardware or allocation.hardware)
    promises = [
        follow_provider(promise, device, now) if promise.is_left_to_provider else promise
        for promise in allocation.promises
    ]
    return allocation.with_promises(tuple(promises), now)


def _adopted(state: State, allocation: Allocation, device: Device, now: float) -> Allocation:
    offer = state.catalog.offers[allocation.resource]
    if allocation.api == "dra":
        claimed = _with_claimed_grant(state, allocation, offer)
        if claimed is None:
            return replace(allocation, hardware=device.hardware or ())
        allocation, grant, sources = claimed, claimed.grant, {}
        owned = offer.container_owns
    else:
        sources = links_for(state, allocation.resource, [device])
        grant = allocation.grant if allocation.grant.nodes else Grant(with_links(device.grant, sources).nodes)
        named = {node.host_path for node in grant.nodes}
        sources = {path: link for path, link in sources.items() if link in named}
        owned = allocation.owned if allocation.grant.nodes else offer.container_owns
        paths = device.files.keys() - _mounted(device)
        was_edited = not all(sources.get(path, path) in named for path in paths)
        witnessed = {promise.path for promise in allocation.promises if promise.witnessed}
        has_moved = not witnessed <= {file.path for file in device.files.values()}
        if was_edited or has_moved or not stands_for(allocation, device):
            # The ID no longer says what was granted, so the recorded paths are all there is to go by.
            return replace(allocation, ours=True, bound=True, hardware=_beside_files(device))
    fresh = bind(replace(allocation, grant=grant, owned=owned), state.catalog, offer, device, sources)
    promises = [_with_history(promise, allocation.promises, now) for promise in fresh.promises]
    return replace(fresh, promises=tuple(promises), changed_at=now)


def _mounted(device: Device) -> set[str]:
    return {mount.host_path for mount in device.grant.mounts}


def _with_claimed_grant(state: State, allocation: Allocation, offer: Offer) -> Allocation | None:
    """None until the claim's record is known, and all of the request's devices are there."""
    record = (state.claims or {}).get(allocation.claim_uid)
    if record is None:
        return None
    request = allocation.request, allocation.resource
    ids = [claimed.id for claimed in record.devices if (claimed.request, claimed.resource) == request]
    if not (ids and all(map(offer.present, ids))):
        return None
    try:
        grant = request_grant(offer, record, allocation.request)
        return replace(allocation, grant=grant, claim_env=claim_env(offer, record))
    except HardpointError:
        return None


def _with_history(promise: Promise, before: Sequence[Promise], now: float) -> Promise:
    """Running containers may have the files that were known before the allocation was bound."""
    for old in before:
        if old.last and (len(before) == 1 or promise.source == old.source or promise.path == old.path):
            return moved_to(
                replace(promise, last=old.last, away=old.away, earlier=old.earlier), promise.last, now
            )
    return promise
