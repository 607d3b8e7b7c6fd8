"""Passes the Node's cordons to the inventory."""

import logging

from hardpoint._util.aio import Backoff, Latest, Wakeup
from hardpoint._util.logs import ErrorLog
from hardpoint.clients.kube import ApiError, Client, Object, url
from hardpoint.inventory import Inventory

log = logging.getLogger(__name__)


async def follow_cordons(
    client: Client, name: str, watched: Latest[Object | None], inventory: Inventory
) -> None:
    """While the Node is not seen, the cordons stay as they are."""
    error_log, backoff, wake = ErrorLog(log, "reading cordons"), Backoff(0.5, 60), Wakeup()
    with watched.listening(wake.set):
        while True:
            node = watched.value
            try:
                # A watch starts from a cache, which may be older than a cordon.
                if node and inventory.cordons.by_key.keys() - _annotations(node).keys():
                    node = await client.find(url("/api/v1/nodes/{}", name))
            except ApiError as error:
                error_log.report(error)
                await wake.sleep(error.retry_after + backoff.next())
                continue
            error_log.clear()
            backoff.reset()
            if node:
                inventory.cordon(_annotations(node))
            await wake.sleep()


def _annotations(node: Object) -> dict[str, str]:
    return node["metadata"].get("annotations") or {}
