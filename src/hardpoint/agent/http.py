"""/healthz, /readyz and /metrics, which anyone may read, and the pages that commands ask."""

import asyncio
import contextlib
import http.client
import http.server
import io
import json
import logging
import socket
import socketserver
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hardpoint._util.listening import listen_on
from hardpoint._util.logs import ErrorLog, printable
from hardpoint.agent.page_access import KEY_HEADER, REFUSAL, PageAccess
from hardpoint.api.model import EMPTY

log = logging.getLogger(__name__)

Page = Callable[[], tuple[int, bytes]]  # It gives a status and a body.

MAX_CONNECTIONS = 64  # Each costs a thread.
_MAX_HEAD_BYTES = 65 * 1024  # This is past the longest first line, which has an answer of its own.
_PLAIN_TEXT = "text/plain; version=0.0.4; charset=utf-8"  # The version is for Prometheus.
_OPEN_PATHS = ("/healthz", "/health", "/readyz", "/metrics")


class _Head(io.BufferedReader):
    """http.server alone would keep 6 MiB of headers for each client that stalls."""

    _left = _MAX_HEAD_BYTES

    def readline(self, size: int | None = -1) -> bytes:
        line = super().readline(size)
        self._left -= len(line)
        if self._left < 0:
            raise http.client.LineTooLong("the headers")
        return line


class _Handler(http.server.BaseHTTPRequestHandler):
    timeout = 10
    rbufsize = 0
    server: "_Server"

    def setup(self) -> None:
        super().setup()
        self.rfile = _Head(self.rfile)

    def do_GET(self) -> None:
        status, body = self._page()()
        self.send_response(status)
        self.send_header("Content-Type", _PLAIN_TEXT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _page(self) -> Page:
        path = self.path.partition("?")[0]
        if path not in self.server.pages:
            return _not_found
        if path in _OPEN_PATHS or self.server.access.admits(
            self.connection, self.headers.get(KEY_HEADER, "")
        ):
            return self.server.pages[path]
        return _refused

    def log_message(self, format: str, *args: object) -> None:
        pass


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    timeout = 0
    pages: Mapping[str, Page]
    access: PageAccess
    _open: tuple[socket.socket, ...] = ()

    def process_request(self, request: Any, client_address: Any) -> None:
        """Idle connections make room for a new one, which may be the kubelet's probe."""
        still_open = [connection for connection in self._open if connection.fileno() >= 0]
        self._open = (*still_open, request)
        if len(self._open) > MAX_CONNECTIONS:
            with contextlib.suppress(OSError):
                self._open[0].shutdown(socket.SHUT_RDWR)
            self._open = self._open[1:]
        super().process_request(request, client_address)

    def handle_error(self, request: object, client_address: object) -> None:
        """A prober that hangs up early is no news."""


def _not_found() -> tuple[int, bytes]:
    return 404, b"try /healthz, /readyz or /metrics\n"


def _refused() -> tuple[int, bytes]:
    """This is JSON as the API server writes it, so that a client shows the message."""
    return 403, json.dumps({"message": REFUSAL}).encode()


def _alive() -> tuple[int, bytes]:
    return 200, b"ok\n"


def _ready(reasons: list[str]) -> tuple[int, bytes]:
    if not reasons:
        return _alive()
    return 503, "".join(f"{printable(reason)}\n" for reason in reasons).encode()


def _guarded(path: str, page: Page) -> Page:
    error_log = ErrorLog(log, f"answering {path}")  # Anyone may ask, and Prometheus does all day.

    def answer() -> tuple[int, bytes]:
        try:
            result = page()
        except BaseException as error:  # A provider's check may even call exit().
            error_log.report(traceback.format_exc())
            return 500, f"{type(error).__name__}; see the agent's log\n".encode()
        error_log.clear()
        return result

    return answer


@contextlib.contextmanager
def serving(
    address: str,
    unready: Callable[[], list[str]],
    pages: Mapping[str, Page] = EMPTY,
    access: PageAccess | None = None,
) -> Iterator[None]:
    """The event loop accepts each connection, so /healthz answers only while the loop is alive."""
    if not address:
        yield
        return
    pages = {"/healthz": _alive, "/health": _alive, "/readyz": lambda: _ready(unready()), **pages}
    listener = listen_on(address)
    with _Server(listener.getsockname(), _Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        server.pages = {path: _guarded(path, page) for path, page in pages.items()}
        server.access = access or PageAccess()
        listener.setblocking(False)
        loop = asyncio.get_running_loop()
        loop.add_reader(listener, server.handle_request)
        try:
            yield
        finally:
            loop.remove_reader(listener)
