"""Whether a link of this thread's network namespace has a carrier. By ioctl, which is cheap to poll."""

import errno
import fcntl
import os
import socket
import struct

_GET_FLAGS, _GET_MAC = 0x8913, 0x8927
_RUNNING = 0x40


def has_carrier(name: str) -> bool:
    """False too for one that is set down or gone."""
    return bool(struct.unpack_from("H", _ask(name, _GET_FLAGS))[0] & _RUNNING)


def all_have_carrier(mac: str) -> bool:
    """Whether there are links with that MAC, and each has one."""
    names = [name for _, name in socket.if_nameindex() if _ask(name, _GET_MAC)[2:8].hex(":") == mac]
    return bool(names) and all(map(has_carrier, names))


def _ask(name: str, request: int) -> bytes:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
        try:
            return fcntl.ioctl(any_socket, request, struct.pack("16s24x", os.fsencode(name)))[16:]
        except OSError as error:
            if error.errno != errno.ENODEV:
                raise
            return bytes(24)
