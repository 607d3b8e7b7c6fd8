"""Passes the Node's cordons to the inventory."""

from hardpoint._util.aio import reconcile
from hardpoint.clients.kube import Object
from hardpoint.controllers.node.mirror import NodeMirror
from hardpoint.inventory import Inventory


async def follow_cordons(mirror: NodeMirror, inventory: Inventory) -> None:
    """While the Node is not seen, the cordons stay as they are."""

    async def read_cordons() -> None:
        node = mirror.latest.value
        if node and inventory.cordons.by_key.keys() - _annotations(node).keys():
            # A watch starts from a cache, which may be older than a cordon. So ask before lifting one.
            node = await mirror.fetch()
        if node:
            inventory.cordon(_annotations(node))

    await reconcile("reading cordons", read_cordons, on=[mirror.latest])


def _annotations(node: Object) -> dict[str, str]:
    return node["metadata"].get("annotations") or {}
