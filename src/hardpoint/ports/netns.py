"""Network namespaces."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

_CLONE_NEWNET = 0x40000000
_OWN = "/proc/thread-self/ns/net"


@contextlib.contextmanager
def open_netns(path: str, inode: int | None = None) -> Iterator[int | None]:
    """None if that namespace is gone. An open descriptor keeps it alive, with its devices."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, ProcessLookupError):
        yield None
        return
    try:
        status = os.fstat(descriptor)
        is_namespace = status.st_dev == os.stat(_OWN).st_dev
        yield descriptor if is_namespace and inode in (None, status.st_ino) else None
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def inside(namespace: int) -> Iterator[int]:
    """Put this thread, and no other, in `namespace`. Gives the namespace that it came from."""
    with open(_OWN, "rb") as previous:
        _setns(namespace)
        try:
            yield previous.fileno()
        finally:
            _setns(previous.fileno())


def _setns(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, _CLONE_NEWNET):  # os.setns came with Python 3.12
        code = ctypes.get_errno()
        raise OSError(code, f"cannot enter a network namespace: {os.strerror(code)}; it takes CAP_SYS_ADMIN")
