"""Netlink messages as bytes.

pyroute2 takes a tenth of a millisecond to decode a message, and a scan may have to look at thousands. It also
cannot send back what it has read of a queueing discipline. Those two jobs use this module.
"""

import os
import socket
import struct
from collections.abc import Iterator

SOCK_DIAG, XFRM, GENERIC = 4, 6, 16  # protocols, beside socket.NETLINK_ROUTE
CREATE = 0x600  # NLM_F_CREATE and NLM_F_EXCL

_HEADER = struct.Struct("IHHII")
_ATTRIBUTE = struct.Struct("HH")
_LINK = struct.Struct("4xi8x")  # ifinfomsg
_GET_LINK, _SET_LINK = 18, 19
_REQUEST, _ACKNOWLEDGE, _DUMP = 0x1, 0x4, 0x300
_ERROR, _DONE = 2, 3
_KIND_BITS = 0x3FFF  # the others are flags
_BUFFER_BYTES = 2**17  # enough for a link with all of its virtual functions


def dump(kind: int, payload: bytes, protocol: int = socket.NETLINK_ROUTE) -> Iterator[bytes]:
    """The body of each answer, from this thread's network namespace. Raises OSError."""
    return _exchange(kind, payload, _DUMP, protocol)


def request(kind: int, payload: bytes, flags: int = 0, protocol: int = socket.NETLINK_ROUTE) -> bytes:
    """Asks about one thing, or changes it. Gives the body of the answer, if there is one. Raises OSError."""
    return b"".join(_exchange(kind, payload, flags | _ACKNOWLEDGE, protocol))


def link_attributes(index: int) -> dict[int, bytes]:
    """Raises OSError."""
    return attributes(request(_GET_LINK, _LINK.pack(index)), _LINK.size)


def set_link(index: int, kind: int, content: bytes) -> None:
    """Sets one attribute. Raises OSError."""
    request(_SET_LINK, _LINK.pack(index) + attribute(kind, content))


def attribute(kind: int, content: bytes) -> bytes:
    padding = bytes(-len(content) % 4)
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(content), kind) + content + padding


def attributes(data: bytes, offset: int = 0) -> dict[int, bytes]:
    """The content of each attribute from `offset` on, by its kind."""
    return dict(attribute_list(data, offset))


def attribute_list(data: bytes, offset: int = 0) -> Iterator[tuple[int, bytes]]:
    """The kind and the content of each, for a list in which a kind repeats."""
    # A node with a thousand links runs this loop 50,000 times in a scan, so it calls nothing but `unpack`.
    header, unpack = _ATTRIBUTE.size, _ATTRIBUTE.unpack_from
    last = len(data) - header
    while offset <= last:
        length, kind = unpack(data, offset)
        yield kind & _KIND_BITS, data[offset + header : offset + length]
        offset += (length + 3) & ~3 or header


def number(content: bytes) -> int:
    """Of an attribute that holds 32 bits."""
    return int(struct.unpack_from("I", content)[0])


def _exchange(kind: int, payload: bytes, flags: int, protocol: int) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(payload), kind, flags | _REQUEST, 0, 0) + payload)
        while True:
            data = kernel.recv(_BUFFER_BYTES)
            offset = 0
            while offset < len(data):
                length, answer, _, _, _ = _HEADER.unpack_from(data, offset)
                body = data[offset + _HEADER.size : offset + length]
                if answer in (_ERROR, _DONE):
                    (code,) = struct.unpack_from("i", body)
                    if code < 0:
                        raise OSError(-code, os.strerror(-code))
                    return
                yield body
                offset += _aligned(length)


def _aligned(length: int) -> int:
    return (length + 3) & ~3
