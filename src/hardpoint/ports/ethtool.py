"""The settings that `ethtool` changes, of an interface in this thread's network namespace."""

import array
import contextlib
import fcntl
import os
import socket
import struct
from collections.abc import Sequence

_SIOCETHTOOL = 0x8946
# The command that reads each, the one that writes it, and its size in words. Each needs those before it.
_GROUPS = {
    "private flags": (0x27, 0x28, 1),
    "channels": (0x3C, 0x3D, 8),
    "rings": (0x10, 0x11, 8),
    "coalescing": (0x0E, 0x0F, 22),
    "pause frames": (0x12, 0x13, 3),
}
_OFFLOADS = "offloads"
_GET_FEATURES, _SET_FEATURES = 0x3A, 0x3B


def read(name: str) -> dict[str, list[int]]:
    """Each group that the driver has, in the kernel's own words, for `write`."""
    found = {}
    with contextlib.suppress(OSError):
        (count,) = _call(name, _GET_FEATURES, [0])
        blocks = _call(name, _GET_FEATURES, [count, *[0] * 4 * count])[1:]
        found[_OFFLOADS] = [count]
        for changeable, wanted in zip(blocks[0::4], blocks[1::4], strict=True):
            found[_OFFLOADS] += changeable, wanted & changeable
    for group, (command, _, size) in _GROUPS.items():
        with contextlib.suppress(OSError):
            found[group] = _call(name, command, [0] * size)
    return found


def write(name: str, group: str, words: Sequence[int]) -> None:
    try:
        _call(name, _SET_FEATURES if group == _OFFLOADS else _GROUPS[group][1], words)
    except OSError as error:
        raise OSError(error.errno, f"cannot set its {group}: {error.strerror}") from error


def _call(name: str, command: int, words: Sequence[int]) -> list[int]:
    data = array.array("I", [command, *words])
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
        fcntl.ioctl(
            any_socket, _SIOCETHTOOL, struct.pack("16sP16x", os.fsencode(name), data.buffer_info()[0])
        )
    return data.tolist()[1:]
