"""What to change on the Node: the providers' facts, and the taint that a new node starts with. No I/O.

A fact is an extended resource, a label or an annotation. The agent lists the keys that it has set in one
annotation, and changes or withdraws only those. A key that another program has set is left to it.
"""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import msgspec

from hardpoint.api.model import NodeFacts
from hardpoint.core.snapshot import Snapshot
from hardpoint.linux.quantity import parse_quantity

# Beside the agent's keys, this lists for doctor those that were refused, and for cleanup the resources that
# the kubelet will leave behind.
PUBLISHED = "hardpoint/published"

_KINDS = ("labels", "capacity", "annotations")
# Node Feature Discovery lists its own keys in these annotations.
_NFD_LISTS = {
    "labels": "nfd.node.kubernetes.io/feature-labels",
    "capacity": "nfd.node.kubernetes.io/extended-resources",
    "annotations": "nfd.node.kubernetes.io/feature-annotations",
}

Node = Mapping[str, Any]
# A key is one of the kinds, and a name in that part of the Node.
Key = tuple[str, str]


class Plan(NamedTuple):
    """A merge patch for nodes/status, the keys that are then the agent's, and wanted keys that are not."""

    patch: dict[str, Any] | None
    owned: frozenset[Key]
    foreign: frozenset[Key]


def published_keys(node: Node) -> frozenset[Key]:
    return _listed_keys(node, prefix="")


def refused_keys(node: Node) -> frozenset[Key]:
    return _listed_keys(node, prefix="refused-")


def served_resources(node: Node) -> set[str]:
    """The resources in the Node's capacity that an agent has served, under any config."""
    return _section(node, "capacity").keys() & _read_listing(node).get("resources", ())


def changed_keys(patch: Mapping[str, Any] | None) -> list[Key]:
    keys = {(kind, name) for kind in _KINDS for name in _section(patch or {}, kind)}
    return sorted(keys - {("annotations", PUBLISHED)})


def status_amount(node: Node, section: str, resource: str) -> int | None:
    """The Node's `capacity` or `allocatable` of a resource, or None if it has no such entry."""
    amounts = node.get("status", {}).get(section) or {}
    if resource not in amounts:
        return None
    return int(parse_quantity(amounts[resource]))


def plan(
    node: Node,
    facts: NodeFacts,
    withdraw: bool = True,
    remembered: frozenset[Key] = frozenset(),
    serving: Collection[str] = (),
    refused: Collection[Key] = (),
    later: Collection[Key] = (),
) -> Plan:
    """`remembered` is what this process has published, in case the annotation was wiped.

    Keys in `refused` and `later` are left as they are.
    """
    untouched = {*refused, *later}
    wanted = _wanted_values(facts)
    owned = {key for key in published_keys(node) | remembered if not _is_listed_by_nfd(node, key)}
    foreign = set()
    edits: dict[Key, str | None] = {}

    for key, value in wanted.items():
        if key in untouched:
            continue
        if key not in owned and not _is_free(node, key):
            foreign.add(key)
            continue
        owned.add(key)
        if not _has_value(node, key, value):
            edits[key] = value

    if withdraw:
        for key in owned - wanted.keys() - untouched:
            owned.remove(key)
            if _value(node, key) is not None:
                edits[key] = None

    resources = served_resources(node) | (_section(node, "capacity").keys() & serving)
    listing = _write_listing(owned, refused, resources)
    if _value(node, ("annotations", PUBLISHED)) != listing:
        edits["annotations", PUBLISHED] = listing

    patch = _merge_patch(node, edits) if edits else None
    return Plan(patch, frozenset(owned), frozenset(foreign))


def why_taint_stays(node: Node, snapshot: Snapshot, expected: Mapping[str, int], sliced: bool) -> list[str]:
    """Empty once the startup taint can go. `sliced` says that DRA devices are published."""
    reasons = []
    for name, least in expected.items():
        offer = snapshot.offers.get(name)
        if offer:
            if offer.resource.unusable:
                reasons.append(f"{name}: {offer.resource.unusable}")
            for need in offer.resource.needs:
                if not status_amount(node, "allocatable", need):
                    reasons.append(f"{name} needs {need}, which is not allocatable")
        amount = _schedulable_amount(node, snapshot, name, sliced)
        if amount < least:
            reasons.append(f"{name} has {amount} of {least}")
    return reasons


def taint_removal(node: Node, key: str) -> list[dict[str, Any]]:
    """A JSON patch that removes the taints with this key, and fails if the list has shifted."""
    taints = node.get("spec", {}).get("taints") or []
    patch: list[dict[str, Any]] = []
    for index in reversed(range(len(taints))):
        if taints[index]["key"] == key:
            patch.append({"op": "test", "path": f"/spec/taints/{index}/key", "value": key})
            patch.append({"op": "remove", "path": f"/spec/taints/{index}"})
    return patch


def _schedulable_amount(node: Node, snapshot: Snapshot, name: str, sliced: bool) -> int:
    """The Node's own figure is not enough, since it may be left from before a reboot."""
    on_node = status_amount(node, "allocatable", name) or 0
    offer = snapshot.offers.get(name)
    if offer is None:
        return 0 if name in snapshot.missing else on_node
    healthy = len(offer.schedulable)
    if offer.api == "dra":
        return healthy if sliced else 0
    return min(on_node, healthy)


def _wanted_values(facts: NodeFacts) -> dict[Key, str]:
    wanted = {}
    for kind in _KINDS:
        for name, value in getattr(facts, kind).items():
            wanted[kind, name] = str(value)
    return wanted


def _read_listing(node: Node) -> dict[str, list[str]]:
    text = _section(node, "annotations").get(PUBLISHED, "{}")
    try:
        return msgspec.json.decode(text, type=dict[str, list[str]])
    except msgspec.DecodeError:
        return {}


def _listed_keys(node: Node, prefix: str) -> frozenset[Key]:
    listing = _read_listing(node)
    return frozenset((kind, name) for kind in _KINDS for name in listing.get(prefix + kind, ()))


def _write_listing(owned: Collection[Key], refused: Collection[Key], resources: set[str]) -> str | None:
    rows = set(owned)
    rows.update((f"refused-{kind}", name) for kind, name in refused)
    rows.update(("resources", name) for name in resources)
    listing: dict[str, list[str]] = {}
    for heading, name in sorted(rows):
        listing.setdefault(heading, []).append(name)
    return msgspec.json.encode(listing).decode() if listing else None


def _merge_patch(node: Node, edits: Mapping[Key, str | None]) -> dict[str, Any]:
    # The version makes the patch fail if another program has set one of these keys in the meantime.
    metadata = {"resourceVersion": node["metadata"]["resourceVersion"]}
    capacity = {}
    for (kind, name), value in edits.items():
        if kind == "capacity":
            capacity[name] = value
        else:
            metadata.setdefault(kind, {})[name] = value
    if not capacity:
        return {"metadata": metadata}
    # The kubelet would follow with allocatable, but only at its next status update.
    return {"metadata": metadata, "status": {"capacity": capacity, "allocatable": capacity}}


def _section(node: Node, kind: str) -> Mapping[str, str]:
    parent = "status" if kind == "capacity" else "metadata"
    return node.get(parent, {}).get(kind) or {}


def _value(node: Node, key: Key) -> str | None:
    kind, name = key
    return _section(node, kind).get(name)


def _is_listed_by_nfd(node: Node, key: Key) -> bool:
    kind, name = key
    return name in _section(node, "annotations").get(_NFD_LISTS[kind], "").split(",")


def _is_free(node: Node, key: Key) -> bool:
    if _is_listed_by_nfd(node, key):
        return False
    kind, _ = key
    current = _value(node, key)
    # A kubelet that registers again zeroes extended resources, whoever set them.
    return current is None or (kind == "capacity" and current == "0")


def _has_value(node: Node, key: Key, wanted: str) -> bool:
    kind, _ = key
    current = _value(node, key)
    if kind == "capacity" and current is not None:
        # The API server stores 4096000 as 4096k.
        with contextlib.suppress(ValueError):
            return parse_quantity(current) == int(wanted)
    return current == wanted
