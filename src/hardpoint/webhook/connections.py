"""What clients may cost, however they stall: uvicorn limits neither their time nor their memory.

At a limit the oldest client goes, not the newest, so stalled ones cannot shut the API server out.
"""

import asyncio
import socket
import ssl
import time
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from hardpoint.webhook import review

# A handshake, or a request, has this long to arrive. By default the API server waits no longer either.
DEADLINE_SECONDS = 10
# The API server drops an idle connection after 90 s. Closing first would race with its next request.
IDLE_SECONDS = 120
MAX_CONNECTIONS = 100  # Each may have half a MiB of TLS buffers.
MAX_BUFFERED_BYTES = 2 * review.MAX_BYTES
_MAX_HEADER_BYTES = 64 * 1024
_MAX_HEADERS = 100
_MAX_PIPELINED = 8
_BACKLOG = 2048
_GRACE_SECONDS = 1  # A connection is safe from newer ones for this long, so that a burst only queues.


class ConnectionLimits:
    """This counts the connections of every port, from accept to close, and ends those past a limit."""

    def __init__(self) -> None:
        # This has the size of each one's latest request, oldest first. An unread answer may hold as much.
        self._bytes: dict[ClientConnection, int] = {}
        self._total = 0

    def begin(self, connection: "ClientConnection") -> None:
        """Make it the newest, since it has connected or has started a request."""
        self.forget(connection)
        self._bytes[connection] = 0
        connection.active_since = time.monotonic()

    async def make_room(self) -> None:
        while len(self._bytes) >= MAX_CONNECTIONS:
            oldest = next(iter(self._bytes))
            if time.monotonic() - oldest.active_since > _GRACE_SECONDS:
                oldest.abort()
            await asyncio.sleep(0.001)

    def received(self, connection: "ClientConnection", count: int) -> None:
        before = self._bytes.get(connection)
        if before is not None:
            after = min(before + count, review.MAX_BYTES)  # The server discards the rest.
            self._bytes[connection] = after
            self._total += after - before
        while self._total > MAX_BUFFERED_BYTES:
            oldest = next(sender for sender, size in self._bytes.items() if size)
            oldest.abort()

    def forget(self, connection: "ClientConnection") -> None:
        self._total -= self._bytes.pop(connection, 0)

    def abort_all(self) -> None:
        for connection in list(self._bytes):
            connection.abort()

    async def enforce_deadlines(self) -> None:
        """All share this timer, since one for each request would slow every review."""
        while True:
            await asyncio.sleep(0.5)
            now = time.monotonic()
            overdue = [connection for connection in self._bytes if connection.expires < now]
            for connection in overdue:
                connection.abort()


class ClientConnection(HttpToolsProtocol):
    active_since: float
    _bytes_without_progress = 0

    def __init__(self, peer: socket.socket, limits: ConnectionLimits, **settings: Any) -> None:
        super().__init__(**settings)
        self.expires = time.monotonic() + DEADLINE_SECONDS
        self._limits = limits
        self._handshake = asyncio.create_task(self._connect(peer, self.config.ssl))
        limits.begin(self)

    async def _connect(self, peer: socket.socket, tls: ssl.SSLContext | None) -> None:
        try:
            await self.loop.connect_accepted_socket(lambda: self, peer, ssl=tls)
        except OSError:  # It hung up, or speaks no TLS.
            self._limits.forget(self)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        # The API server may dial a connection that it needs only later.
        self.expires = time.monotonic() + IDLE_SECONDS
        super().connection_made(transport)

    def abort(self) -> None:
        self._limits.forget(self)
        self._handshake.cancel()
        if self.transport:
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._limits.forget(self)
        super().connection_lost(exc)
        # Without this, the request's body would wait for the garbage collector.
        self.cycle = None  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self._bytes_without_progress += len(data)
        super().data_received(data)
        too_long = self._bytes_without_progress > _MAX_HEADER_BYTES or len(self.headers or ()) > _MAX_HEADERS
        if too_long and not self.transport.is_closing():
            self.send_400_response(
                f"headers larger than the limit of {_MAX_HEADER_BYTES // 1024} KiB or {_MAX_HEADERS} lines\n"
            )
            self.headers = []
        self._limits.received(self, len(data))

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= _MAX_PIPELINED:
            raise ValueError("too many requests wait for an answer")  # uvicorn answers 400, and closes.
        self.expires = time.monotonic() + DEADLINE_SECONDS
        self._limits.begin(self)
        super().on_message_begin()

    def on_body(self, body: bytes) -> None:
        self._bytes_without_progress = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._bytes_without_progress = 0
        self.expires = time.monotonic() + IDLE_SECONDS
        super().on_message_complete()


class Acceptor:
    """The event loop's own server would hide each connection until its handshake is over."""

    def __init__(self, listener: socket.socket, limits: ConnectionLimits, **settings: Any) -> None:
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._accepting = asyncio.create_task(self._accept(listener, limits, settings))

    async def _accept(self, listener: socket.socket, limits: ConnectionLimits, settings: Any) -> None:
        while True:
            try:
                peer, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # The process may be out of descriptors.
                await asyncio.sleep(0.1)
            else:
                await limits.make_room()
                ClientConnection(peer, limits, **settings)

    def close(self) -> None:
        self._accepting.cancel()

    async def wait_closed(self) -> None:
        pass
