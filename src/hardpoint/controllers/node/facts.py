"""What to change on the Node so that it shows the providers' facts. Pure."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import msgspec

from hardpoint.api.model import NodeFacts
from hardpoint.linux.quantity import parse_quantity

# Lists the keys that hardpoint set. Only those are ever changed or withdrawn. For doctor it also lists
# those that were refused, and for cleanup the resources that the kubelet will leave behind.
PUBLISHED = "hardpoint/published"

_NFD_LISTS = {
    "labels": "nfd.node.kubernetes.io/feature-labels",
    "capacity": "nfd.node.kubernetes.io/extended-resources",
    "annotations": "nfd.node.kubernetes.io/feature-annotations",
}

Key = tuple[str, str]  # "capacity", "labels" or "annotations", and the name there


class Plan(NamedTuple):
    patch: dict[str, Any] | None  # a merge patch for nodes/status
    owned: frozenset[Key]  # once it is applied
    foreign: frozenset[Key]  # wanted, but another program's


def _listing(node: Mapping[str, Any]) -> dict[str, list[str]]:
    try:
        text = _section(node, "annotations").get(PUBLISHED, "{}")
        return msgspec.json.decode(text, type=dict[str, list[str]])
    except msgspec.DecodeError:
        return {}


def published_keys(node: Mapping[str, Any]) -> frozenset[Key]:
    return frozenset((kind, name) for kind in _NFD_LISTS for name in _listing(node).get(kind, ()))


def refused_keys(node: Mapping[str, Any]) -> frozenset[Key]:
    return frozenset(
        (kind, name) for kind in _NFD_LISTS for name in _listing(node).get(f"refused-{kind}", ())
    )


def served_resources(node: Mapping[str, Any]) -> set[str]:
    """Those in its capacity that an agent has served, under any config."""
    return _section(node, "capacity").keys() & _listing(node).get("resources", ())


def changed_keys(patch: Mapping[str, Any] | None) -> list[Key]:
    keys = {(kind, name) for kind in _NFD_LISTS for name in _section(patch or {}, kind)}
    return sorted(keys - {("annotations", PUBLISHED)})


def plan(
    node: Mapping[str, Any],
    facts: NodeFacts,
    withdraw: bool = True,
    remembered: frozenset[Key] = frozenset(),
    serving: Collection[str] = (),
    refused: Collection[Key] = (),
    later: Collection[Key] = (),
) -> Plan:
    """`remembered` is what this process published, in case the annotation was wiped.

    Keys in `refused` and `later` are left as they are.
    """
    untouched = {*refused, *later}
    wanted = {(kind, name): str(value) for kind in _NFD_LISTS for name, value in getattr(facts, kind).items()}
    owned = {key for key in published_keys(node) | remembered if not _listed_by_nfd(node, key)}
    edits: dict[str, dict[str, str | None]] = {kind: {} for kind in _NFD_LISTS}
    foreign = set()
    for key, value in wanted.items():
        if key in untouched:
            continue
        kind, name = key
        current = _section(node, kind).get(name)
        # A kubelet that registers again zeroes extended resources, whoever set them.
        unset = current is None or (kind == "capacity" and current == "0")
        if key in owned or (unset and not _listed_by_nfd(node, key)):
            owned.add(key)
            if not _same(kind, current, value):
                edits[kind][name] = value
        else:
            foreign.add(key)
    for kind, name in owned - wanted.keys() - untouched if withdraw else ():
        owned.remove((kind, name))
        if name in _section(node, kind):
            edits[kind][name] = None

    resources = served_resources(node) | (_section(node, "capacity").keys() & serving)
    rows = {*owned, *((f"refused-{kind}", name) for kind, name in refused)}
    listing: dict[str, list[str]] = {}
    for kind, name in sorted(rows | {("resources", name) for name in resources}):
        listing.setdefault(kind, []).append(name)
    record = msgspec.json.encode(listing).decode() if listing else None
    if _section(node, "annotations").get(PUBLISHED) != record:
        edits["annotations"][PUBLISHED] = record
    return Plan(_patch(node, edits) if any(edits.values()) else None, frozenset(owned), frozenset(foreign))


def _patch(node: Mapping[str, Any], edits: Mapping[str, Mapping[str, str | None]]) -> dict[str, Any]:
    # The version makes the patch fail if another program set one of these keys in the meantime.
    metadata = {kind: edits[kind] for kind in ("labels", "annotations") if edits[kind]}
    patch: dict[str, Any] = {"metadata": {"resourceVersion": node["metadata"]["resourceVersion"], **metadata}}
    if edits["capacity"]:
        # The kubelet would follow with allocatable, but only at its next status update.
        patch["status"] = {"capacity": edits["capacity"], "allocatable": edits["capacity"]}
    return patch


def _section(node: Mapping[str, Any], kind: str) -> Mapping[str, str]:
    return node.get("status" if kind == "capacity" else "metadata", {}).get(kind) or {}


def _listed_by_nfd(node: Mapping[str, Any], key: Key) -> bool:
    kind, name = key
    return name in _section(node, "annotations").get(_NFD_LISTS[kind], "").split(",")


def _same(kind: str, current: str | None, wanted: str) -> bool:
    if kind == "capacity" and current is not None:
        with contextlib.suppress(ValueError):
            return parse_quantity(current) == int(wanted)  # 4096000 reads back as 4096k
    return current == wanted
