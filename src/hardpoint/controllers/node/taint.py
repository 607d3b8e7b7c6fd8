"""When the taint that a new node starts with may go. Pure."""

from collections.abc import Mapping
from typing import Any

from hardpoint.inventory import Snapshot
from hardpoint.linux.quantity import parse_quantity


def shortfalls(
    node: Mapping[str, Any], snapshot: Snapshot, expected: Mapping[str, int], sliced: bool
) -> list[str]:
    """What is not allocatable yet. `sliced` says that DRA devices are published."""
    allocatable = node.get("status", {}).get("allocatable") or {}
    short = []
    for name, least in expected.items():
        amount = int(parse_quantity(allocatable.get(name, 0)))
        if offer := snapshot.offers.get(name):
            # The Node's figure may be left from before a reboot.
            healthy = len(offer.schedulable)
            amount = healthy * sliced if offer.api == "dra" else min(amount, healthy)
            short += [f"{name}: {offer.resource.unusable}"] if offer.resource.unusable else []
            needs = [need for need in offer.resource.needs if not parse_quantity(allocatable.get(need, 0))]
            short += [f"{name} needs {need}, which is not allocatable" for need in needs]
        elif name in snapshot.missing:
            amount = 0
        if amount < least:
            short.append(f"{name} has {amount} of {least}")
    return short


def removal(node: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    """A JSON patch that removes the taints with this key, and fails if the list has shifted."""
    patch: list[dict[str, Any]] = []
    for index, taint in reversed(list(enumerate(node.get("spec", {}).get("taints") or []))):
        if taint["key"] == key:
            at = f"/spec/taints/{index}"
            patch += [{"op": "test", "path": f"{at}/key", "value": key}, {"op": "remove", "path": at}]
    return patch
