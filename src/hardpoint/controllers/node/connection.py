"""What the agent's parts share with the one that uses the API server. Importing it loads no API client."""

from collections.abc import Mapping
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
