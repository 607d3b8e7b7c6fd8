"""What the agent's parts share with the one that uses the API server. Importing it loads no API client."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, NamedTuple

from hardpoint._util.aio import Latest

if TYPE_CHECKING:
    from hardpoint.clients.kube import Client


class Told(NamedTuple):
    """The counts in the list of devices that the kubelet was last sent for one resource."""

    capacity: int
    allocatable: int


class Connection:
    def __init__(self) -> None:
        # This is None until the agent has credentials.
        self.client: Latest[Client | None] = Latest(None)
        # This is empty while the Node is not seen.
        self.node_uid = Latest("")
        # This is true while DRA devices can be claimed.
        self.sliced = Latest(False)
        # This has an entry for each device plugin resource that has sent a list on a stream still open.
        self.told: Latest[Mapping[str, Told]] = Latest({})

    async def with_each_client(self, work: "Callable[[Client], Coroutine[None, None, None]]") -> None:
        """Run `work` once there is a client, and start it anew with each later one."""
        async with asyncio.TaskGroup() as tasks:
            working = None
            async for client in self.client.values():
                if working:
                    working.cancel()
                working = tasks.create_task(work(client)) if client else None
