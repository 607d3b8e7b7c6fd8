"""What /proc/*/net says of the node's network namespace, also to a process that is in another."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator

from hardpoint.linux.host import Host, is_recording, poll, real_path
from hardpoint.linux.pci import interface_names
from hardpoint.linux.questions import read_file


def netns_problem(host: Host, addresses: Iterable[str]) -> str:
    """Why this process cannot judge or move those PCI functions' interfaces; empty if it can."""
    ours = _inode(host, "/proc/self/net/dev")
    nodes = _inode(host, "/proc/1/net/dev")
    if ours is None:
        return ""
    # Each network namespace has procfs inodes of its own. But without hostPID, process 1 may be the pod's.
    is_elsewhere = nodes not in (None, ours)
    visible = _names_in_table(host, "/proc/self/net/dev", _any_interface)
    names = {name for address in addresses for name in interface_names(host, address)}
    if is_elsewhere or (names and names.isdisjoint(visible)):
        return "hardpoint is not in the node's network namespace; give it hostNetwork"
    return ""


def with_default_route(host: Host) -> Iterator[str]:
    """The interfaces that have one in the node's main table."""
    yield from _names_in_table(host, "/proc/1/net/route", _ipv4_uplink)
    yield from _names_in_table(host, "/proc/1/net/ipv6_route", _ipv6_uplink)


def _inode(host: Host, path: str) -> int | None:
    """The rest of a procfs file's status changes at each look, which would repeat the scan each time."""
    resolved = host.resolve(path)
    return poll(host, _read_inode, real_path(host, resolved)) if resolved else None


def _read_inode(path: str) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        return os.lstat(path).st_ino
    return None


def _names_in_table(host: Host, path: str, name_in: Callable[[str], str]) -> Collection[str]:
    """The interfaces that lines of a procfs file name. Its counters must not repeat the scan either."""
    if is_recording(host):
        host.read(path)
    resolved = host.resolve(path)
    return poll(host, _read_names, real_path(host, resolved), name_in) if resolved else ()


def _read_names(path: str, name_in: Callable[[str], str]) -> set[str]:
    with contextlib.suppress(OSError):
        return set(map(name_in, read_file(path).decode(errors="replace").splitlines())) - {""}
    return set()


def _any_interface(line: str) -> str:
    return line.partition(":")[0].strip()


def _ipv4_uplink(line: str) -> str:
    fields = line.split()
    return fields[0] if len(fields) > 7 and fields[1] == fields[7] == "00000000" else ""


def _ipv6_uplink(line: str) -> str:
    fields = line.split()
    return fields[9] if len(fields) == 10 and fields[1] == "00" else ""
