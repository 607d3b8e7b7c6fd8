"""ttrpc's unary calls, in both directions over one socket, as NRI multiplexes them."""

import asyncio
import itertools
import logging
import struct
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpclib.const import Status

from hardpoint._util.errors import HardpointError
from hardpoint.clients.grpc import RpcError
from hardpoint.clients.proto import ttrpc_pb2 as wire

log = logging.getLogger(__name__)

_FRAME = struct.Struct(">II")  # channel, length
_HEADER = struct.Struct(">IIBx")  # length, stream, type
_SERVED, _CALLED = 1, 2  # channels: the peer's calls, and ours
_REQUEST, _RESPONSE = 1, 2
_FRAME_BYTES = 4096  # the runtime hangs up on a longer one
_MAX_BYTES = 4 * 2**20 + _HEADER.size

Handler = Callable[[Any], Awaitable[Message]]  # a HardpointError's text goes to the caller


class Connection:
    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        service: ServiceDescriptor,
        handlers: Mapping[str, Handler],
    ) -> None:
        self._reader, self._writer = reader, writer
        self._service, self._handlers = service, handlers
        self._streams = itertools.count(1, 2)
        self._calls: dict[int, asyncio.Future[wire.Response]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    async def call(self, method: MethodDescriptor, request: Message) -> Any:
        """Only while `serve` runs. Raises RpcError."""
        stream = next(self._streams)
        service = method.containing_service.full_name
        answer = self._calls[stream] = asyncio.get_running_loop().create_future()
        envelope = wire.Request(service=service, method=method.name, payload=request.SerializeToString())
        self._send(_CALLED, stream, _REQUEST, envelope)
        try:
            response = await answer
        finally:
            del self._calls[stream]
        if response.status.code:
            raise RpcError(f"{method.name} is refused: {response.status.message}")
        return GetMessageClass(method.output_type).FromString(response.payload)

    async def serve(self) -> None:
        """Until the connection ends, which raises RpcError."""
        buffers = {_SERVED: bytearray(), _CALLED: bytearray()}
        try:
            while True:
                channel, length = _FRAME.unpack(await self._reader.readexactly(_FRAME.size))
                if channel not in buffers or length > _MAX_BYTES:
                    raise DecodeError
                buffers[channel] += await self._reader.readexactly(length)
                for stream, kind, body in _messages(buffers[channel]):
                    self._receive(channel, stream, kind, body)
        except (OSError, asyncio.IncompleteReadError) as error:
            raise RpcError("the connection was closed") from error
        except DecodeError as error:
            raise RpcError("what it sends is not ttrpc") from error
        finally:
            for task in self._answering:
                task.cancel()

    def _receive(self, channel: int, stream: int, kind: int, body: bytes) -> None:
        if (channel, kind) == (_SERVED, _REQUEST):
            task = asyncio.create_task(self._answer(stream, wire.Request.FromString(body)))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        elif channel == _CALLED and stream in self._calls and not self._calls[stream].done():
            self._calls[stream].set_result(wire.Response.FromString(body))

    async def _answer(self, stream: int, request: wire.Request) -> None:
        try:
            if request.service == self._service.full_name and request.method in self._handlers:
                kind = GetMessageClass(self._service.methods_by_name[request.method].input_type)
                reply = await self._handlers[request.method](kind.FromString(request.payload))
                response = wire.Response(payload=reply.SerializeToString())
            else:
                response = _failure(Status.UNIMPLEMENTED, f"no method {request.method}")
        except HardpointError as error:
            response = _failure(Status.UNKNOWN, str(error))
        except Exception as error:
            log.exception("%s failed", request.method)
            response = _failure(Status.INTERNAL, repr(error))
        self._send(_SERVED, stream, _RESPONSE, response)

    def _send(self, channel: int, stream: int, kind: int, message: Message) -> None:
        body = message.SerializeToString()
        data = _HEADER.pack(len(body), stream, kind) + body
        for start in range(0, len(data), _FRAME_BYTES):
            piece = data[start : start + _FRAME_BYTES]
            self._writer.write(_FRAME.pack(channel, len(piece)) + piece)


def _messages(buffer: bytearray) -> Iterator[tuple[int, int, bytes]]:
    """Takes the whole ones out of a channel's bytes: each one's stream, type and body."""
    while len(buffer) >= _HEADER.size:
        length, stream, kind = _HEADER.unpack_from(buffer)
        end = _HEADER.size + length
        if end > _MAX_BYTES:
            raise DecodeError
        if len(buffer) < end:
            return
        yield stream, kind, bytes(buffer[_HEADER.size : end])
        del buffer[:end]


def _failure(status: Status, text: str) -> wire.Response:
    message = text.encode(errors="backslashreplace").decode()
    return wire.Response(status=wire.Status(code=status.value, message=message))
