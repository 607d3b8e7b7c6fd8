import asyncio
import socket

from hardpoint.agent.api_server import protect_api_server
from tests.support import eventually


async def test_a_failed_lookup_of_the_api_server_is_tried_again(monkeypatch):
    lookups = []

    def getaddrinfo(host, port):
        lookups.append(host)
        if len(lookups) == 1:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("192.0.2.7", 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    protected = []
    protecting = asyncio.create_task(protect_api_server("api.example", protected.extend))
    await eventually(lambda: protected)
    protecting.cancel()
    assert (protected, lookups) == (["192.0.2.7"], ["api.example"] * 2)
