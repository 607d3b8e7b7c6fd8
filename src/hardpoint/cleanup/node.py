"""Takes hardpoint's keys off the Node."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from hardpoint._util.errors import HardpointError
from hardpoint.api.model import NodeFacts
from hardpoint.clients.kube import ApiError, Client, Object, url
from hardpoint.controllers.node.facts import PUBLISHED, plan, published_keys, served_resources
from hardpoint.inventory.cordons import PREFIX

_POLL_SECONDS = 2
_PATIENCE_SECONDS = 420  # the kubelet's five minutes, with room to spare
_STAYS_AWAY_SECONDS = 12  # the kubelet rewrites its status every 10


async def fetch(client: Client, name: str) -> Object:
    return await client.get(url("/api/v1/nodes/{}", name))


async def withdraw_facts(client: Client, name: str, dry_run: bool) -> list[str]:
    """The keys that the agent listed as its own, in words."""
    while True:
        node = await fetch(client, name)
        patch = plan(node, NodeFacts()).patch
        if patch is None:
            return []
        if dry_run or await _patched(client, name, patch):
            keys = sorted(published_keys(node) | {("annotations", PUBLISHED)})
            keys = [key for key in keys if key[1] != PUBLISHED or not served_resources(node)]
            edits = patch["metadata"] | patch.get("status", {})
            return [f"{kind.removesuffix('s')} {key}" for kind, key in keys if key in edits.get(kind, ())]


async def withdraw_cordons(client: Client, name: str, dry_run: bool) -> list[str]:
    annotations = (await fetch(client, name))["metadata"].get("annotations") or {}
    keys = sorted(key for key in annotations if key.startswith(PREFIX))
    if keys and not dry_run:
        await _patched(client, name, {"metadata": {"annotations": dict.fromkeys(keys)}})
    return keys


async def withdraw_list(client: Client, name: str, dry_run: bool) -> bool:
    """It stays to the last if it names resources. False if it has gone with the keys."""
    node = await fetch(client, name)
    if dry_run:
        return bool(served_resources(node))
    if listed := PUBLISHED in (node["metadata"].get("annotations") or {}):
        await _patched(client, name, {"metadata": {"annotations": {PUBLISHED: None}}})
    return listed


async def withdraw_resources(
    client: Client,
    name: str,
    resources: set[str],
    theirs: set[str],
    ours: Callable[[str], bool],
    dry_run: bool,
    say: Callable[[str], None],
) -> AsyncIterator[str]:
    """The kubelet lists a stopped plugin's resource for five minutes, and then leaves it at 0 for ever."""
    began = time.monotonic()
    settled_at, removed, announced = began, set[str](), False
    while True:
        node = await fetch(client, name)
        capacity, allocatable = (node["status"].get(key) or {} for key in ("capacity", "allocatable"))
        # An earlier config may have served more. Nothing serves a resource that is at 0.
        earlier = {each for each, amount in capacity.items() if amount == "0" and ours(each)}
        earlier |= {each for each in served_resources(node) - theirs if allocatable.get(each) == "0"}
        listed = sorted(resources & capacity.keys() | earlier)
        if dry_run:
            for resource in listed:
                yield resource
            return
        if not listed and time.monotonic() >= settled_at:
            return
        if time.monotonic() - began > _PATIENCE_SECONDS:
            served = [each for each in listed if allocatable.get(each, "0") != "0"]
            raise HardpointError(
                f"another program serves {', '.join(served)}; disable that in --config, and run this again"
                if served
                else f"the kubelet still lists {', '.join(listed)}; run this again"
            )
        zeroed = dict.fromkeys(each for each in listed if capacity[each] == "0")
        version = {"resourceVersion": node["metadata"]["resourceVersion"]}
        patch = {"metadata": version, "status": {"capacity": zeroed, "allocatable": zeroed}}
        if zeroed and await _patched(client, name, patch):
            settled_at = time.monotonic() + _STAYS_AWAY_SECONDS
            for resource in sorted(zeroed.keys() - removed):
                yield resource
            removed.update(zeroed)
        if len(zeroed) < len(listed) and not announced:
            announced = True
            say("waiting for the kubelet to drop the resources, five minutes after the agent stopped")
        await asyncio.sleep(_POLL_SECONDS)


async def _patched(client: Client, name: str, patch: Object) -> bool:
    """False if the Node has changed since it was read."""
    try:
        await client.patch(url("/api/v1/nodes/{}/status", name), patch)
    except ApiError as error:
        if error.status != 409:
            raise
        return False
    return True
