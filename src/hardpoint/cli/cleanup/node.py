"""Takes hardpoint's keys off the Node."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from hardpoint._util.errors import HardpointError
from hardpoint.agent.page_access import KEY_ANNOTATION
from hardpoint.api.model import NodeFacts
from hardpoint.clients.kube import ApiError, Client, Object, url
from hardpoint.controllers.missing import FORGET
from hardpoint.controllers.node.facts import PUBLISHED, plan, published_keys, served_resources
from hardpoint.core.cordons import PREFIX

_POLL_SECONDS = 2
_TIMEOUT_SECONDS = 420  # This is the kubelet's five minutes, with room to spare.
_STAYS_AWAY_SECONDS = 12  # The kubelet rewrites its status every 10 s.


async def fetch(client: Client, name: str) -> Object:
    return await client.get(url("/api/v1/nodes/{}", name))


async def withdraw_facts(client: Client, name: str, dry_run: bool) -> list[str]:
    """Removes the keys that the agent listed as its own, and gives them in words."""
    while True:
        node = await fetch(client, name)
        patch = plan(node, NodeFacts()).patch
        if patch is None:
            return []
        if dry_run or await _try_patch(client, name, patch):
            return _removed_keys(node, patch)


def _removed_keys(node: Object, patch: Object) -> list[str]:
    keys = set(published_keys(node))
    if not served_resources(node):
        keys.add(("annotations", PUBLISHED))
    edits = patch["metadata"] | patch.get("status", {})
    return [f"{kind.removesuffix('s')} {key}" for kind, key in sorted(keys) if key in edits.get(kind, ())]


async def withdraw_annotations(client: Client, name: str, dry_run: bool) -> list[str]:
    """Removes the cordons and the other annotations that are not in the agent's list."""
    annotations = (await fetch(client, name))["metadata"].get("annotations") or {}
    keys = sorted(key for key in annotations if key.startswith(PREFIX) or key in (KEY_ANNOTATION, FORGET))
    if keys and not dry_run:
        await _try_patch(client, name, {"metadata": {"annotations": dict.fromkeys(keys)}})
    return keys


async def withdraw_list(client: Client, name: str, dry_run: bool) -> bool:
    """The agent's list stays to the last if it names resources. Gives False if it went with the keys."""
    node = await fetch(client, name)
    if dry_run:
        return bool(served_resources(node))
    listed = PUBLISHED in (node["metadata"].get("annotations") or {})
    if listed:
        await _try_patch(client, name, {"metadata": {"annotations": {PUBLISHED: None}}})
    return listed


async def withdraw_resources(
    client: Client,
    name: str,
    resources: set[str],
    handed_back: set[str],
    is_ours: Callable[[str], bool],
    dry_run: bool,
    say: Callable[[str], None],
) -> AsyncIterator[str]:
    """The kubelet lists a stopped plugin's resource for five minutes, and then leaves it at 0 for ever."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    settled_at = 0.0
    removed: set[str] = set()
    said_waiting = False
    while True:
        node = await fetch(client, name)
        listed = _still_listed(node, resources, handed_back, is_ours)
        if dry_run:
            for resource in listed:
                yield resource
            return
        if not listed and time.monotonic() >= settled_at:
            return
        if time.monotonic() > deadline:
            raise _not_withdrawn(node, listed)
        at_zero = [resource for resource in listed if node["status"]["capacity"][resource] == "0"]
        if at_zero and await _try_patch(client, name, _removal(node, at_zero)):
            settled_at = time.monotonic() + _STAYS_AWAY_SECONDS
            for resource in sorted(set(at_zero) - removed):
                yield resource
            removed.update(at_zero)
        if len(at_zero) < len(listed) and not said_waiting:
            said_waiting = True
            say("waiting for the kubelet to drop the resources, five minutes after the agent stopped")
        await asyncio.sleep(_POLL_SECONDS)


def _still_listed(
    node: Object, resources: set[str], handed_back: set[str], is_ours: Callable[[str], bool]
) -> list[str]:
    capacity = node["status"].get("capacity") or {}
    allocatable = node["status"].get("allocatable") or {}
    listed = resources & capacity.keys()
    # An earlier config may have served more. Nothing serves a resource that is at 0.
    listed |= {resource for resource, amount in capacity.items() if amount == "0" and is_ours(resource)}
    listed |= {
        resource for resource in served_resources(node) - handed_back if allocatable.get(resource) == "0"
    }
    return sorted(listed)


def _not_withdrawn(node: Object, listed: list[str]) -> HardpointError:
    allocatable = node["status"].get("allocatable") or {}
    served = ", ".join(resource for resource in listed if allocatable.get(resource, "0") != "0")
    if served:
        return HardpointError(
            f"another program serves {served}; disable that in --config, and run this again"
        )
    return HardpointError(f"the kubelet still lists {', '.join(listed)}; run this again")


def _removal(node: Object, resources: list[str]) -> Object:
    nulls = dict.fromkeys(resources)
    version = {"resourceVersion": node["metadata"]["resourceVersion"]}
    return {"metadata": version, "status": {"capacity": nulls, "allocatable": nulls}}


async def _try_patch(client: Client, name: str, patch: Object) -> bool:
    """Gives False if the Node has changed since it was read."""
    try:
        await client.patch(url("/api/v1/nodes/{}/status", name), patch)
    except ApiError as error:
        if error.status != 409:
            raise
        return False
    return True
