"""A scan is repeated on a timer only if the kernel sends no event for something that it read."""

import os
import re
import stat

from hardpoint._util.watch_set import WatchSet
from hardpoint.linux.host import Host, looked_up, root_of, watch_set_of

# Entries come and go with a uevent here. Those of an interface reach only its own network namespace.
_DEVICE_MODEL = re.compile(r"/sys/(?!.*/net(/|$))((bus|class|dev|devices)(/.*)?|module(/[^/]*)?)", re.DOTALL)
# These files stay as they are for as long as their device does.
_FIXED = frozenset({"vendor", "device", "class", "dev", "idVendor", "idProduct", "busnum", "devnum"})
_NODES_MOUNTS = "/proc/1/mountinfo"


def watch_set_after_scan(host: Host) -> WatchSet:
    """What `host` has read, with whether that needs uevents and polling."""
    watch_set = watch_set_of(host)
    for path, status in looked_up(host):
        watch_set.uevents |= path.startswith("/sys/")
        # The files of /proc have no size, and a copy would announce nothing.
        if path == _NODES_MOUNTS and status and not status.st_size:
            watch_set.mount_table = root_of(host).rstrip("/") + path
        watch_set.needs_polling = watch_set.needs_polling or not _makes_events(path, status)
    # The root itself can be replaced. Mounts are named by real paths, which a root behind a link is not.
    outside = Host()
    root = root_of(host)
    try:
        watch_set.needs_polling = watch_set.needs_polling or outside.resolve(root) != root
    except OSError:
        watch_set.needs_polling = True
    watch_set.add(watch_set_of(outside))
    return watch_set


def _makes_events(path: str, status: os.stat_result | None) -> bool:
    if path == "/sys" or path.startswith("/sys/"):
        return _makes_uevents(path, status)
    if path.startswith("/proc/"):
        return False
    if status is None:
        return True
    if stat.S_ISREG(status.st_mode):
        # A file can change while its writer keeps it open.
        return False
    if not stat.S_ISDIR(status.st_mode) or not path or f"{path}/".startswith("/dev/"):
        return True
    # A file system with no disk behind it may be another machine's, of which inotify hears nothing.
    return os.major(status.st_dev) != 0


def _makes_uevents(path: str, status: os.stat_result | None) -> bool:
    if status and stat.S_ISDIR(status.st_mode) and status.st_size:
        # The directories of sysfs have no size, so this is a copy.
        return False
    if status and stat.S_ISREG(status.st_mode) and os.path.basename(path) not in _FIXED:
        return False
    return path == "/sys" or bool(_DEVICE_MODEL.fullmatch(path))
