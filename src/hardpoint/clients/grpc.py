"""gRPC on Unix sockets, driven by the service definitions in the .proto files."""

import asyncio
import contextlib
import functools
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from typing import Any, Self

from google.protobuf.descriptor import FileDescriptor, MethodDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpclib.client import Channel
from grpclib.const import Cardinality, Handler
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from grpclib.protocol import H2Protocol
from grpclib.server import Server, Stream

from hardpoint._util.errors import HardpointError

MAX_SOCKET_PATH = 107


class RpcError(HardpointError):
    """The peer is not there, took too long, or refused."""


class Service:
    """One service of a generated module: `Service(module.DESCRIPTOR, "Name")`."""

    def __init__(self, file: FileDescriptor, name: str) -> None:
        self._descriptor = file.services_by_name[name]

    def routes(self, **handlers: Callable[[Any], Any]) -> dict[str, Handler]:
        """By method name: a coroutine function of the request or, for a stream, an async generator."""
        routes = {}
        for name, handler in handlers.items():
            method, path, types = self._method(name)
            serve = _serve_stream if method.server_streaming else _serve_once
            cardinality = Cardinality.UNARY_STREAM if method.server_streaming else Cardinality.UNARY_UNARY
            routes[path] = Handler(functools.partial(serve, handler), cardinality, *types)
        return routes

    async def call(self, channel: Channel, name: str, request: object, timeout: float | None) -> Any:
        """Make one unary call. Raises RpcError."""

        async def attempt() -> Any:
            # The error is returned, because asyncio would log a raised one if the caller had gone.
            try:
                return await self._call(channel, name, request, timeout)
            except RpcError as error:
                return error

        # The call has a task of its own, as grpclib swallows a cancellation that comes just as the peer dies.
        calling = asyncio.create_task(attempt())
        try:
            outcome = await asyncio.shield(calling)
        finally:
            calling.cancel()
        if isinstance(outcome, RpcError):
            raise outcome
        return outcome

    async def _call(self, channel: Channel, name: str, request: object, timeout: float | None) -> Any:
        _, path, types = self._method(name)
        with _as_rpc_errors():
            async with channel.request(path, Cardinality.UNARY_UNARY, *types, timeout=timeout) as stream:
                await stream.send_message(request, end=True)
                return await stream.recv_message()

    async def stream(self, channel: Channel, name: str, request: object) -> AsyncGenerator[Any, None]:
        _, path, types = self._method(name)
        with _as_rpc_errors():
            async with channel.request(path, Cardinality.UNARY_STREAM, *types) as stream:
                await stream.send_message(request, end=True)
                async for message in stream:
                    yield message

    def _method(self, name: str) -> tuple[MethodDescriptor, str, tuple[Any, Any]]:
        method = self._descriptor.methods_by_name[name]
        types = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        return method, f"/{self._descriptor.full_name}/{name}", types


async def _serve_once(handler: Callable[[Any], Any], stream: Stream[Any, Any]) -> None:
    request = await stream.recv_message()
    await stream.send_message(await handler(request))


async def _serve_stream(handler: Callable[[Any], Any], stream: Stream[Any, Any]) -> None:
    request = await stream.recv_message()
    async with contextlib.aclosing(handler(request)) as messages:
        async for message in messages:
            await stream.send_message(message)


@contextlib.contextmanager
def _as_rpc_errors() -> Iterator[None]:
    try:
        yield
    except GRPCError as error:
        raise RpcError(error.message or error.status.name) from error
    except TimeoutError as error:
        raise RpcError("no answer in time") from error
    except OSError as error:
        raise RpcError(error.strerror or str(error)) from error
    except (StreamTerminatedError, ProtocolError) as error:
        raise RpcError("the connection was lost") from error
    except AttributeError as error:
        # This is how grpclib fails when the peer dies just as a call starts.
        if error.name != "_transport":
            raise
        raise RpcError("the connection was lost") from error


def dial(path: str | os.PathLike[str]) -> contextlib.closing[Channel]:
    """A channel that connects at its first call, and again after losing its connection."""
    return contextlib.closing(Channel(path=os.fspath(path)))


def socket_identity(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """Tells a socket file from its successor, which may reuse the inode. None if there is none."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


class _Server(Server):
    """grpclib's own close() leaves connections open, and goes on serving them."""

    def __init__(self, listener: "Listener") -> None:
        super().__init__([listener])
        self._protocols: weakref.WeakSet[H2Protocol] = weakref.WeakSet()

    def _protocol_factory(self) -> H2Protocol:
        protocol = super()._protocol_factory()
        self._protocols.add(protocol)
        return protocol

    def close(self) -> None:
        super().close()
        for protocol in self._protocols:
            if hasattr(protocol, "processor"):
                protocol.processor.close()


class Listener:
    """A server on a socket file of its own."""

    def __init__(self, path: str | os.PathLike[str], routes: Mapping[str, Handler]) -> None:
        self.path = os.fspath(path)
        self._routes = routes
        self._server: Server | None = None
        self._identity: tuple[int, int] | None = None

    def __mapping__(self) -> Mapping[str, Handler]:
        return self._routes

    @property
    def intact(self) -> bool:
        """A listener whose file was deleted gets no error, and no new caller."""
        return self._identity is not None and socket_identity(self.path) == self._identity

    async def bind(self) -> Self:
        """Listen, unless the socket file is still ours. Raises OSError."""
        if not self.intact:
            self.close()
            server = _Server(self)
            await server.start(path=self.path)
            self._server, self._identity = server, socket_identity(self.path)
        return self

    def close(self) -> None:
        """Remove the socket file if it is still ours, and hang up on every peer."""
        if self.intact:
            with contextlib.suppress(OSError):
                os.unlink(self.path)
        if self._server:
            self._server.close()
        self._server = self._identity = None
