"""Device files, as a container runtime finds them."""

import posixpath
import stat
from collections.abc import Iterator

from hardpoint.linux.host import Host

_NOT_WALKED = frozenset({"pts", "shm", "fd", "mqueue", ".lxc", ".lxd-mounts", ".udev"})


def device_files(host: Host, path: str, target: str = "") -> Iterator[tuple[str, str]]:
    """The real path of a granted file, or of each one in a granted directory, with its place in `target`."""
    path = host.resolve(path) or path
    status = host.stat(path)
    if status is None or not stat.S_ISDIR(status.st_mode):
        yield path, target
        return
    for name in host.listdir(path):
        below = posixpath.join(path, name)
        status = host.stat(below)
        is_link = host.resolve(below) != below
        if status is None or is_link:
            continue
        if stat.S_ISDIR(status.st_mode):
            wanted = name not in _NOT_WALKED
        else:
            wanted = name != "console" and (host.is_device(below) or stat.S_ISBLK(status.st_mode))
        if wanted:
            yield from device_files(host, below, posixpath.join(target, name))


def is_utf8(path: str) -> bool:
    return path.isascii() or not any("\ud800" <= character <= "\udfff" for character in path)
