"""Network namespaces."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from hardpoint.linux.netlink import Socket, connect

_CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def open_netns(path: str, inode: int | None = None) -> Iterator[int | None]:
    """None if that namespace is gone. An open descriptor keeps it alive, with its devices."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, ProcessLookupError):
        yield None
        return
    try:
        status, ours = os.fstat(descriptor), os.stat("/proc/thread-self/ns/net")
        yield descriptor if status.st_dev == ours.st_dev and inode in (None, status.st_ino) else None
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def inside(namespace: int) -> Iterator[int]:
    """Put this thread, and no other, in `namespace`. Gives the namespace that it came from."""
    with open("/proc/thread-self/ns/net", "rb") as previous:
        _setns(namespace)
        try:
            yield previous.fileno()
        finally:
            _setns(previous.fileno())


@contextlib.contextmanager
def enter(namespace: int) -> Iterator[tuple[Socket, int]]:
    """As `inside`, and gives a socket there first."""
    with inside(namespace) as previous, connect() as netlink:
        yield netlink, previous


@contextlib.contextmanager
def connect_in(namespace: int) -> Iterator[Socket]:
    """A socket there, for a thread that stays where it is."""
    with contextlib.ExitStack() as stack:
        with inside(namespace):
            netlink = stack.enter_context(connect())
        yield netlink


def _setns(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, _CLONE_NEWNET):  # os.setns came with Python 3.12
        code = ctypes.get_errno()
        raise OSError(code, f"cannot enter a network namespace: {os.strerror(code)}; it takes CAP_SYS_ADMIN")
