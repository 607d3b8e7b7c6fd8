"""What a scan needs a timer for, and what the timer does.

There is a timer only if the kernel sends no event for something that the scan read. A scan's result follows
from the kernel's answers, so the timer only asks the same questions again, which costs a small part of a
scan. The scan is repeated if an answer differs.
"""

import os
import re
import stat
from collections.abc import Callable, Iterator
from typing import Any

from hardpoint._util.watch_set import WatchSet
from hardpoint.linux.host import Host, looked_up, questions_of, real_path, root_of, watch_set_of
from hardpoint.linux.questions import Failure, Question, Questions, read_file

# Entries come and go with a uevent here. Those of an interface reach only its own network namespace.
_DEVICE_MODEL = re.compile(r"/sys/(?!.*/net(/|$))((bus|class|dev|devices)(/.*)?|module(/[^/]*)?)", re.DOTALL)
# These files stay as they are for as long as their device does.
_FIXED = frozenset({"vendor", "device", "class", "dev", "idVendor", "idProduct", "busnum", "devnum"})
# A NUMA node's processor features are set at boot.
_SET_AT_BOOT = re.compile(r"/sys/devices/system/node/node[0-9]+/x86/[^/]+")
# So do these links. A `driver` link is not one: it goes with no uevent when a probe fails.
_FIXED_LINK = re.compile(r"/sys/(bus/[^/]+/devices|class/[^/]+|dev/[^/]+)/[^/]+|.*/(physfn|virtfn[0-9]+)")
_NODES_MOUNTS = "/proc/1/mountinfo"


def watch_set_after_scan(host: Host) -> WatchSet:
    """What `host` has read, with whether that needs uevents and polling."""
    watch_set = watch_set_of(host)
    for path, status in looked_up(host):
        watch_set.uevents |= path.startswith("/sys/")
        # The files of /proc have no size, and a copy would announce nothing.
        if path == _NODES_MOUNTS and status and not status.st_size:
            watch_set.mount_table = real_path(host, path)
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
    if _is_copied_directory(status):
        return False
    if status and stat.S_ISREG(status.st_mode) and not _is_fixed_file(path):
        return False
    return path == "/sys" or bool(_DEVICE_MODEL.fullmatch(path))


class Recheck:
    """Tells whether another look at the host could find anything new. It relies on uevents being heard."""

    def __init__(self, host: Host) -> None:
        self._root = real_path(host, "")
        self._questions: Questions | None = questions_of(host)
        self._expected: list[tuple[Question, object]] = []

    def finds_change(self) -> bool:
        """Blocks."""
        if self._questions:  # Most scans are followed by another before the timer, so this waits until now.
            self._expected = list(_worth_asking(self._questions, self._root))
            self._questions = None
        return any(_answer(*question) != expected for question, expected in self._expected)


def _answer(function: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    try:
        return function(*arguments)
    except OSError as error:
        return Failure(error.errno)


def _worth_asking(questions: Questions, root: str) -> Iterator[tuple[Question, object]]:
    """Each question with its answer, in the scan's order, but for those that others or a uevent cover."""
    covered = _covered_lookups(questions, root) - questions.inspected
    has_uevents = not _has_copy_of_sysfs(questions, root)
    for question, answer in questions.answers.items():
        function, arguments = question
        if function not in (os.lstat, os.readlink, read_file) or isinstance(answer, Failure):
            yield question, answer
            continue
        (path,) = arguments
        is_fixed = _is_fixed_file if function is read_file else _is_fixed_entry
        if has_uevents and is_fixed(path.removeprefix(root)):
            continue
        if function is os.readlink:
            yield question, answer
        elif function is read_file:
            yield (_hash_of_file, arguments), hash(answer)
        elif path.rstrip("/") in questions.inspected:
            yield (_read_version, arguments), _version(answer)
        elif path not in covered:
            yield (_read_identity, arguments), _identity(answer)


def _covered_lookups(questions: Questions, root: str) -> set[str]:
    """The paths that cannot go or be replaced without a change in the answer to another question."""
    covered: set[str] = set()
    for (function, arguments), answer in questions.answers.items():
        if isinstance(answer, Failure):
            continue
        if function is os.lstat and arguments[0] != f"{root}/":
            parent = arguments[0].rpartition("/")[0]
            covered.update((parent, f"{parent}/"))
        elif function in (os.readlink, os.listdir):
            covered.add(arguments[0].rstrip("/"))
        # Elsewhere a file could be replaced by a device, which must not be opened.
        elif function is read_file and arguments[0].startswith((f"{root}/sys/", f"{root}/proc/")):
            covered.add(arguments[0])
    return covered


def _has_copy_of_sysfs(questions: Questions, root: str) -> bool:
    return any(
        _is_copied_directory(answer)
        for (function, arguments), answer in questions.answers.items()
        if function is os.lstat and f"{arguments[0]}/".startswith(f"{root}/sys/")
    )


def _is_copied_directory(status: object) -> bool:
    """The directories of sysfs have no size."""
    return isinstance(status, os.stat_result) and stat.S_ISDIR(status.st_mode) and status.st_size > 0


def _is_fixed_file(path: str) -> bool:
    """Whether its content stays as it is for as long as its device does."""
    is_lasting = os.path.basename(path) in _FIXED or _SET_AT_BOOT.fullmatch(path)
    return bool(is_lasting and _DEVICE_MODEL.fullmatch(path))


def _is_fixed_entry(path: str) -> bool:
    """Whether it is there, and leads to the same place, for as long as its device is."""
    return _is_fixed_file(path) or bool(_FIXED_LINK.fullmatch(path) and _DEVICE_MODEL.fullmatch(path))


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_mode, status.st_rdev


def _version(status: os.stat_result) -> tuple[int, ...]:
    """It leaves out the times that the use of a terminal changes."""
    owner = status.st_uid, status.st_gid
    return *_identity(status), *owner, status.st_nlink, status.st_size, status.st_ctime_ns


def _read_identity(path: str) -> tuple[int, ...]:
    return _identity(os.lstat(path))


def _read_version(path: str) -> tuple[int, ...]:
    return _version(os.lstat(path))


def _hash_of_file(path: str) -> int:
    return hash(read_file(path))
