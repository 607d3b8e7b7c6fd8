"""Passes the Node's cordons to the core."""

from hardpoint._util.aio import reconcile
from hardpoint.clients.kube import Object
from hardpoint.controllers.node.mirror import NodeMirror
from hardpoint.core.cordons import PREFIX
from hardpoint.core.events import CordonsRead
from hardpoint.loop import CoreLoop


async def follow_cordons(mirror: NodeMirror, core: CoreLoop) -> None:
    """While the Node is not seen, the cordons stay as they are."""

    sent = None

    async def read_cordons() -> None:
        nonlocal sent
        node = mirror.latest.value
        if node and core.snapshot.value.cordons.keys() - _annotations(node).keys():
            # A watch starts from a cache, which may be older than a cordon. So ask before lifting one.
            node = await mirror.fetch()
        if node and _annotations(node) != sent:
            sent = _annotations(node)
            core.send(CordonsRead(sent))

    await reconcile("reading cordons", read_cordons, on=[mirror.latest])


def _annotations(node: Object) -> dict[str, str]:
    """Only those that are cordons."""
    annotations = node["metadata"].get("annotations") or {}
    return {key: text for key, text in annotations.items() if key.startswith(PREFIX)}
