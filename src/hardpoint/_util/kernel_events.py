"""The kernel's news that inotify does not bring. Each source is a file that turns readable."""

import contextlib
import errno
import os
import re
import select
import socket
from pathlib import Path
from typing import Protocol

# RTMGRP_: links; IPv4 and IPv6 addresses and routes; next-hop objects
_LINK_GROUPS = 0x1 | 0x10 | 0x40 | 0x100 | 0x400 | 0x80000000
_NETLINK_KOBJECT_UEVENT = 15
_HEAD_BYTES = 64  # of a uevent, which starts with ACTION@DEVPATH
# Every pod's start makes these.
_NO_HARDWARE = (b"/devices/virtual/net/", b"/devices/virtual/bdi/", b"/kernel/")
_ESCAPE = re.compile(rb"\\([0-7]{3})")


class EventSource(Protocol):
    def fileno(self) -> int: ...

    def close(self) -> None: ...

    def drain(self) -> bool:
        """True if there was news."""


class _Netlink(socket.socket):
    def __init__(self, protocol: int, groups: int) -> None:
        super().__init__(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
        try:
            self.bind((0, groups))
        except OSError:
            self.close()
            raise

    def drain(self) -> bool:
        news = False
        try:
            while head := self.recv(_HEAD_BYTES):
                news |= self.matters(head)
        except BlockingIOError:
            pass
        except OSError:
            # The queue has overflowed, and may have lost anything.
            news = True
        return news

    @staticmethod
    def matters(head: bytes) -> bool:
        return True


class LinkEvents(_Netlink):
    """Changes to the links, addresses and routes of this process's network namespace."""

    def __init__(self) -> None:
        super().__init__(socket.NETLINK_ROUTE, _LINK_GROUPS)


class Uevents(_Netlink):
    """They reach a pod with no host network too, apart from those of network interfaces."""

    def __init__(self) -> None:
        if Path("/proc/self/uid_map").read_text().split() != ["0", "0", "4294967295"]:
            raise OSError(errno.EPERM, "the kernel sends none into a user namespace")
        super().__init__(_NETLINK_KOBJECT_UEVENT, 1)

    @staticmethod
    def matters(head: bytes) -> bool:
        return not head.partition(b"@")[2].startswith(_NO_HARDWARE)


class MountEvents:
    """A mount changes what a path leads to. mountinfo is always readable, and marks a change as urgent."""

    def __init__(self, table: str = "/proc/self/mountinfo") -> None:
        with contextlib.ExitStack() as opened:
            self._table = opened.enter_context(open(table, "rb", buffering=0))
            self._lines = self._read()
            self._urgent = opened.enter_context(select.epoll())
            self._urgent.register(self._table, select.EPOLLPRI)
            self._opened = opened.pop_all()

    def fileno(self) -> int:
        return self._urgent.fileno()

    def close(self) -> None:
        self._opened.close()

    def drain(self) -> bool:
        return True  # the kernel clears its mark as the event loop looks at it

    def changed(self) -> set[str]:
        """The mount points that have come or gone since the last call."""
        before, self._lines = self._lines, self._read()
        return {_mount_point(line) for line in before ^ self._lines}

    def _read(self) -> set[bytes]:
        self._table.seek(0)
        return set(self._table.readall().split(b"\n")) - {b""}


class DiskMountEvents(MountEvents):
    """A disk's first mount, or the end of its last, in another process's table."""

    def drain(self) -> bool:
        before, self._lines = self._lines, self._read()
        return _disks(before) != _disks(self._lines)


def _disks(lines: set[bytes]) -> set[bytes]:
    sources = (line.split(b" ")[-2] for line in lines)
    return {source for source in sources if source.startswith(b"/dev/")}


def _mount_point(line: bytes) -> str:
    """mountinfo writes a space, and a few other bytes, in octal."""
    escaped = line.split(b" ")[4]
    return os.fsdecode(_ESCAPE.sub(lambda octal: bytes([int(octal[1], 8)]), escaped))
