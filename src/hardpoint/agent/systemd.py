"""Readiness for a unit of Type=notify, which holds the kubelet back until the agent can answer it."""

import os
import socket

from hardpoint.loop import CoreLoop


async def notify_when_scanned(core: CoreLoop) -> None:
    """Unlike /readyz, this cannot wait for registration, since the kubelet starts only afterwards."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        # This is how systemd writes an address in the abstract namespace.
        address = "\0" + address[1:]
    await core.until_ready()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as manager:
        manager.sendto(b"READY=1", address)
