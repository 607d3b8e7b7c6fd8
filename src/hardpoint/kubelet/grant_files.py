"""What the links and CDI specs that grants name must say. Every function that writes blocks.

The kubelet replays a grant at each start of a container, so a grant cannot name a file that moves. On the
device plugin API it names a link, and through DRA a CDI device. Both lead to the promised hardware's present
file, or to nothing. Both also depend on that file's witness, so they stop working at a replug even while no
agent runs.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from hardpoint._util.errors import HardpointError
from hardpoint.api.conditions import Kind
from hardpoint.api.identity import DeviceFile
from hardpoint.api.model import (
    NO_ACCESS,
    Device,
    DeviceNode,
    Grant,
    GrantConflictError,
    Mount,
    merge,
    short_hash,
)
from hardpoint.clients import cdi_names
from hardpoint.clients.cdi_names import Use
from hardpoint.core.allocations import Allocation
from hardpoint.core.claims import ClaimRecord, sandbox_guard
from hardpoint.core.links import (
    OWN_MOUNTS,
    is_numbered,
    link_for,
    link_target,
    path_in_container,
    witness_name,
)
from hardpoint.core.promises import Promise
from hardpoint.core.snapshot import Offer, Snapshot
from hardpoint.kubelet import cdi
from hardpoint.linux.host import Host

_SERIES_IN_ADVANCE = 32  # A container that gets a later path of a series has its spec a moment later.

# These stand where a request's name does. No request can have them, since its name has no dot.
ALL_REQUESTS = "all.requests"
COLLIDING_REQUESTS = "requests.have.colliding.paths"  # No spec has this one, so the runtime's error says it.


def cdi_use(allocation: Allocation, node: DeviceNode, links: str) -> Use | None:
    """Why a device plugin grant names this file by CDI; None if it does not."""
    is_link = node.host_path.startswith(f"{links}/")
    if is_link and allocation.by_cdi:
        return Use.ALONE
    if allocation.owned:
        return Use.OWNER
    return Use.NUMBER if is_link and is_numbered(node.target) else None


def names_files(allocation: Allocation) -> bool:
    """Whether its containers need a link or a spec of the agent's in order to start."""
    has_links = any(promise.source != promise.path for promise in allocation.promises)
    return allocation.api == "dra" or allocation.owned or has_links


def write_for_resource(snapshot: Snapshot, resource: str, host: Host, links: str, cdi_dir: str) -> None:
    """For the device plugin API. Free devices have their files before they are listed. Raises OSError."""
    offer = snapshot.offers.get(resource)
    offer = offer if offer and offer.api == "device-plugin" else None
    present = [device for device in offer.resource.devices if offer.present(device.id)] if offer else []
    holders = [
        allocation
        for allocation in snapshot.allocations
        if allocation.resource == resource and allocation.api == "device-plugin" and allocation.is_active
    ]
    _write_links(Path(links, short_hash(resource)), _link_targets(resource, present, holders, links))
    for filesystem in {filesystem for device in present for filesystem in device.grant.filesystems}:
        cdi.write_filesystem_spec(Path(cdi_dir), filesystem)
    edits = dict(_edits_in_advance(offer, present, host, links)) if offer and offer.container_owns else {}
    for allocation in holders:
        edits |= _edits_of_holder(allocation, host, links)
    spec = Path(cdi_dir, f"{cdi.PLUGIN_SPEC_PREFIX}{short_hash(resource)}.json")
    cdi.write_spec(spec, cdi_names.KIND, {name: edits[name] for name in sorted(edits) if edits[name]})


def _link_targets(
    resource: str, present: Sequence[Device], holders: Sequence[Allocation], links: str
) -> dict[str, str | None]:
    """By link. One that is left out is removed, and one with None stays as it is."""
    targets: dict[str, str | None] = {}
    for device in present:
        for node in device.grant.nodes:
            if node.moves:
                file = device.files.get(node.host_path)
                targets[link_for(links, resource, device, node)] = (
                    link_target(file) if file else node.host_path
                )
    for allocation in holders:
        for promise in allocation.promises:
            if not promise.source.startswith(f"{links}/"):
                continue
            if promise.away or allocation.provisional:
                targets.pop(promise.source, None)
            else:
                targets[promise.source] = link_target(promise.last) if promise.last else None
    return targets


def _write_links(directory: Path, targets: Mapping[str, str | None]) -> None:
    existing = {str(link): os.readlink(link) for link in directory.iterdir()} if directory.is_dir() else {}
    for link, target in existing.items():
        if targets.get(link, "") not in (target, None):
            os.unlink(link)
    for link, wanted in targets.items():
        if wanted and existing.get(link) != wanted:
            directory.mkdir(parents=True, exist_ok=True)
            os.symlink(wanted, link)


def _edits_in_advance(
    offer: Offer, present: Sequence[Device], host: Host, links: str
) -> Iterator[tuple[str, cdi.Edits]]:
    """For each name that an Allocate could give under `owner: container`.

    The grant has the file as usual too, which is what gives access. CDI only replaces it with the user's own.
    So numbers that went out of date while no agent ran open nothing.
    """
    resource = offer.resource.name
    nodes = {(node.series, node.host_path) for device in present for node in device.grant.nodes}
    series_lengths = Counter(series for series, _ in nodes)
    placed = {}
    for device in present:
        for node in device.grant.nodes:
            source = link_for(links, resource, device, node) if node.moves else node.host_path
            later = range(1, min(series_lengths[node.series], _SERIES_IN_ADVANCE)) if node.series else ()
            for target in (node.target, *(f"{node.series}{number}" for number in later)):
                placed[source, target] = node
    for (source, target), node in placed.items():
        name = cdi_names.device_name(Use.OWNER, resource, source, target)
        yield name, _edits_or_none(Grant((DeviceNode(node.host_path, target, NO_ACCESS),)), host, owned=True)


def _edits_of_holder(allocation: Allocation, host: Host, links: str) -> dict[str, cdi.Edits]:
    """A name whose file is away has no edits, and so keeps its container from starting."""
    edits: dict[str, cdi.Edits] = {}
    for node in allocation.grant.nodes:
        use = cdi_use(allocation, node, links)
        if use is None:
            continue
        name = cdi_names.device_name(use, allocation.resource, node.host_path, node.target)
        grant = None if allocation.provisional else _present_grant(Grant((node,)), [allocation], host)
        if grant is None:
            edits[name] = {}
        elif use is Use.ALONE:
            edits[name] = _edits_or_none(grant, host, allocation.owned)
        elif use is Use.NUMBER and grant.nodes[0].target == node.target:
            edits[name] = cdi.NO_EDITS
        else:
            node_alone = Grant((replace(grant.nodes[0], permissions=NO_ACCESS),))
            edits[name] = _edits_or_none(node_alone, host, allocation.owned)
    return edits


def _edits_or_none(grant: Grant, host: Host, owned: bool) -> cdi.Edits:
    try:
        return cdi.container_edits(grant, host, grant.nodes if owned else ())
    except HardpointError:  # Such a device is unhealthy.
        return {}


def _present_grant(grant: Grant, allocations: Sequence[Allocation], host: Host) -> Grant | None:
    """The grant with each promised file where it is now, and that file's witness; None if one is away."""
    promised = {promise.source: promise for allocation in allocations for promise in allocation.promises}
    promises = {source: promised[source] for source in grant.host_paths if source in promised}
    if any(_must_wait(promise, host) for promise in promises.values()):
        return None
    moved = {source: promise.last for source, promise in promises.items() if promise.moves and promise.last}

    def present_node(node: DeviceNode) -> DeviceNode:
        file, promise = moved.get(node.host_path), promises.get(node.host_path)
        if file:
            return DeviceNode(file.path, path_in_container(node.target, file), node.permissions)
        return DeviceNode(promise.path, node.target, node.permissions) if promise else node

    def present_mount(mount: Mount) -> Mount:
        file = moved.get(mount.host_path)
        return Mount(file.path, mount.target, mount.read_only) if file else mount

    witnesses = _witness_mounts(allocations[0].claim_uid, moved.values())
    mounts = (*map(present_mount, grant.mounts), *witnesses)
    return replace(grant, nodes=tuple(map(present_node, grant.nodes)), mounts=mounts)


def _must_wait(promise: Promise, host: Host) -> bool:
    """A file that never moves may be named while it is absent, so that it can return while no agent runs."""
    return promise.away and (promise.moves or not promise.path or host.exists(promise.path))


def _witness_mounts(claim_uid: str, files: Iterable[DeviceFile]) -> list[Mount]:
    """The runtime starts no container whose spec mounts a file that has gone."""
    witnesses = {witness_name(claim_uid, file): file.witness for file in files if file.witness}
    return [Mount(f"{witness}/uevent", f"{OWN_MOUNTS}/{name}") for name, witness in witnesses.items()]


def write_for_claim(snapshot: Snapshot, uid: str, record: ClaimRecord, host: Host, cdi_dir: str) -> list[str]:
    """Gives the requests that have something for a container. Raises OSError and HardpointError.

    A request is left out of the spec while one of its files is away, or its attached device is in no sandbox.
    The runtime then cannot resolve its name, and starts no container that has it. The last name given may be
    that of `_name_of_whole_claim`.
    """
    spec = cdi.claim_spec(cdi_dir, uid)
    allocations = [held for held in snapshot.allocations if held.claim_uid == uid and held.is_active]
    # Files are numbered in this order, which must be the same for every agent and at every write.
    allocations.sort(key=lambda held: (held.request, held.resource))
    requests = list(dict.fromkeys(claimed.request for claimed in record.devices))
    if _is_still_true(snapshot, uid, record, allocations) and spec.exists():
        return requests
    edits, waiting = {}, []
    for request in requests:
        of_request = _edits_of_requests(snapshot, uid, record, [request], allocations, host)
        if of_request is None:
            waiting.append(request)
        elif of_request:
            edits[request] = of_request
    named = {f"{uid}_{request}": of_request for request, of_request in edits.items()}
    if len(edits) > 1 and not waiting:  # An earlier prepare may have named it, under other settings.
        with contextlib.suppress(GrantConflictError):
            of_all = _edits_of_requests(snapshot, uid, record, list(edits), allocations, host)
            named[f"{uid}_{ALL_REQUESTS}"] = of_all or cdi.NO_EDITS
    if waiting and not named:  # A spec shows that its claim is prepared, should the record be lost.
        named = {short_hash(uid): cdi.NO_EDITS}
    cdi.write_spec(spec, cdi.CLAIM_KIND, named)
    whole_claim = _name_of_whole_claim(allocations)
    return [*edits, *waiting, whole_claim] if whole_claim else [*edits, *waiting]


def _name_of_whole_claim(allocations: Sequence[Allocation]) -> str:
    """What a container with the whole claim needs on top of each request's edits; empty if it needs nothing.

    Each request is numbered and counted by itself, so of two cameras both would be /dev/video0.
    """
    by_request: dict[str, list[Grant]] = {}
    for (request, _), held in _one_for_each_grant(allocations).items():
        by_request.setdefault(request, []).append(held.grant)
    if len(by_request) < 2:
        return ""
    grants = [merge(of_request) for of_request in by_request.values()]
    try:
        together = merge(grants)
    except GrantConflictError:
        return COLLIDING_REQUESTS
    paths = {node.target for grant in grants for node in grant.nodes}
    is_renumbered = any(node.target not in paths for node in together.nodes)
    shares_variables = len(together.env) < sum(len(grant.env) for grant in grants)
    return ALL_REQUESTS if is_renumbered or shares_variables else ""


def _one_for_each_grant(allocations: Iterable[Allocation]) -> dict[tuple[str, str], Allocation]:
    """Each device of one request and resource has the grant of all of them."""
    return {(held.request, held.resource): held for held in allocations}


def _is_still_true(
    snapshot: Snapshot, uid: str, record: ClaimRecord, allocations: Sequence[Allocation]
) -> bool:
    """An adopted claim's spec cannot be made while no scan lists it, so it stays while its files do."""
    adopted = [allocation for allocation in allocations if not allocation.bound]
    is_known = all(allocation.promises or allocation.hardware for allocation in adopted)
    is_disturbed = any(held.missing_files or held.has_earlier_files for held in allocations)
    in_sandboxes = all(_guard(snapshot, uid, claimed.id) for claimed in record.attached)
    return bool(adopted) and is_known and in_sandboxes and not is_disturbed


def _edits_of_requests(
    snapshot: Snapshot,
    uid: str,
    record: ClaimRecord,
    requests: Sequence[str],
    allocations: Sequence[Allocation],
    host: Host,
) -> cdi.Edits | None:
    """None while its containers must wait."""
    allocations = [allocation for allocation in allocations if allocation.request in requests]
    guards = [_guard(snapshot, uid, claimed.id) for claimed in record.attached if claimed.request in requests]
    if not allocations or None in guards or any(_is_gone(snapshot, held) for held in allocations):
        return None
    granted = _one_for_each_grant(allocations).values()
    grants = [held.grant for held in granted]
    if len(requests) > 1:
        grants += [Grant(env=held.claim_env) for held in granted]
    grant = merge([*grants, Grant(mounts=tuple(filter(None, guards)))])
    present = _present_grant(grant, allocations, host)
    if present is None:
        return None
    owned_sources = {node.host_path for held in granted if held.owned for node in held.grant.nodes}
    pairs = zip(grant.nodes, present.nodes, strict=True)
    return cdi.container_edits(present, host, [now for then, now in pairs if then.host_path in owned_sources])


def _is_gone(snapshot: Snapshot, allocation: Allocation) -> bool:
    """Hardware with no file, such as a PCI function, has only its scan to say so."""
    offer = snapshot.offers.get(allocation.resource)
    is_lost = offer is not None and offer.uncordoned(allocation.id).kind is Kind.LOST
    return not allocation.bound or (is_lost and not allocation.promises)


def _guard(snapshot: Snapshot, uid: str, id: str) -> Mount | None:
    outcome = snapshot.outcomes.get(id)
    return (
        sandbox_guard(outcome.sandbox) if outcome and outcome.claim_uid == uid and outcome.sandbox else None
    )
