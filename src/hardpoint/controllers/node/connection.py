"""What the parts that use the API server know of it."""

from typing import TYPE_CHECKING

from hardpoint._util.aio import Latest

if TYPE_CHECKING:
    from hardpoint.clients.kube import Client


class Connection:
    def __init__(self) -> None:
        self.client: Latest[Client | None] = Latest(None)  # None while there is none
        self.node_uid = Latest("")  # empty while the Node is not seen
        self.sliced = Latest(False)  # DRA devices can be claimed now
