"""No address is given twice on a node."""

import socket
import threading
from collections.abc import Collection, Mapping
from typing import NamedTuple

from hardpoint.linux import routing


class AddressReservation(NamedTuple):
    pod: str  # namespace/name
    addresses: Collection[str]  # without prefix lengths


# By device ID. Pods start side by side, and each knows the records only as they were when it began.
_reserved: dict[str, AddressReservation] = {}
_lock = threading.Lock()


def reserve(
    port: str, wanted: AddressReservation, recorded: Mapping[str, AddressReservation], own_link: int = 0
) -> None:
    """Lasts until `unreserve`. `own_link` is the port's index while it is on the node. Raises ValueError."""
    packed = {routing.as_bytes(address) for address in wanted.addresses}
    for address, link in routing.addresses() if packed else ():
        if address in packed and link != own_link:
            owner = f"the node's interface {socket.if_indextoname(link)}"
            raise ValueError(f"{port} cannot have {routing.as_text(address)}: {owner} has it")
    for route in routing.routes() if packed else ():
        for gateway in packed.intersection(route.gateways):
            raise ValueError(f"{port} cannot have {routing.as_text(gateway)}: it is a gateway of the node")
    with _lock:
        for other, reservation in (*recorded.items(), *_reserved.items()):
            both = set(wanted.addresses).intersection(reservation.addresses)
            if both and other != port:
                raise ValueError(
                    f"{port} cannot have {min(both)}: port {other} of pod {reservation.pod} has it"
                )
        _reserved[port] = wanted


def unreserve(port: str) -> None:
    with _lock:
        _reserved.pop(port, None)
