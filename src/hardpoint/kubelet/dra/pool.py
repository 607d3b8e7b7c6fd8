"""The writes that bring a node's pool of slices from what it is to what it should be. Pure."""

from collections.abc import Mapping, Sequence
from typing import Any

from hardpoint.api.model import DRA_DRIVER, short_hash
from hardpoint.kubelet.dra.devices import Entry

Object = dict[str, Any]

SLICES = "/apis/resource.k8s.io/v1/resourceslices"


def selector(node: str) -> str:
    return f"spec.nodeName={node},spec.driver={DRA_DRIVER}"


def plan(
    existing: Mapping[str, Object], pages: Sequence[Sequence[Entry]], node: str, node_uid: str
) -> tuple[list[Object], list[str]]:
    """The slices to write, and the names of those to delete afterwards."""
    newest = max((each["spec"]["pool"]["generation"] for each in existing.values()), default=1)

    def wanted(generation: int) -> dict[str, Object]:
        pool = {"name": node, "generation": generation, "resourceSliceCount": len(pages)}
        made = (_slice(number, page, pool, node_uid) for number, page in enumerate(pages))
        return {each["metadata"]["name"]: each for each in made}

    slices = wanted(newest)
    surplus = sorted(existing.keys() - slices.keys())
    wrong = [name for name in slices if name not in existing or not _same(existing[name], slices[name])]
    # The scheduler reads the newest generation only, and must never find old and new mixed in it.
    visible = [
        name
        for name in wrong + surplus
        if name in existing and existing[name]["spec"]["pool"]["generation"] == newest
    ]
    if visible and len(wrong + surplus) > 1:
        return list(wanted(newest + 1).values()), surplus
    return [slices[name] for name in wrong], surplus


def _slice(number: int, page: Sequence[Entry], pool: Object, node_uid: str) -> Object:
    node = pool["name"]
    # A fixed name makes a repeated create harmless. The hash keeps long node names apart.
    name = f"{node[:200].rstrip('.-')}-hardpoint-{short_hash(node)}-{number}"
    owner = {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node_uid, "controller": True}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": name, "ownerReferences": [owner]},
        "spec": {"driver": DRA_DRIVER, "nodeName": node, "pool": pool, "devices": page},
    }


def _same(one: Object, other: Object) -> bool:
    def essence(item: Object) -> object:
        spec = item["spec"]
        return item["metadata"].get("ownerReferences"), spec["pool"], spec.get("devices") or []

    return essence(one) == essence(other)
