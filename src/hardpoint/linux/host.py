"""The node's files, read-only, under any root."""

import contextlib
import errno
import fcntl
import functools
import itertools
import os
import re
import stat
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, TypeVar

from hardpoint._util.watch_set import WatchSet
from hardpoint.linux.globs import compile_glob, has_wildcards
from hardpoint.linux.questions import Questions, read_file

T = TypeVar("T")

CNI_BIN_DIR = "/opt/cni/bin"
UDEV_SECONDS = 10  # the longest that udev is waited for
BUNDLE = "/.bundle"  # in a root from `doctor --bundle`: what its files cannot show
NUMBERS = f"{BUNDLE}/numbers"  # for each FIFO that stands for a device, a file such as "c 188:0"

_UNSEEN_UDEV_SECONDS = 1
_DEVICE_TYPES = (stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO)
_MAX_LINKS = 40
_MAX_MATCHES = 100_000
# EINVAL means that a link was replaced between two calls, which the watch will notice.
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL, errno.ESRCH)
_WITHOUT_INOTIFY = ("/sys/", "/proc/")


class _Found(NamedTuple):
    path: str  # with every symlink followed; empty for the root
    status: os.stat_result


class Reading:
    """What Hosts found, by real path."""

    def __init__(self) -> None:
        self.paths: set[str] = set()
        self.contents: dict[str, bytes] = {}
        self.answers: dict[str, bytes] = {}  # what came from no file, by its path in a bundle


_reading: ContextVar[Reading | None] = ContextVar("reading", default=None)


@contextlib.contextmanager
def recording(reading: Reading | None = None) -> Iterator[Reading]:
    """Records every Host that this thread makes meanwhile, since a scan may make more than it is given."""
    reading = reading or Reading()
    token = _reading.set(reading)
    try:
        yield reading
    finally:
        _reading.reset(token)


class Host:
    """Every path is absolute, as the node sees it. Absolute symlinks resolve inside the root.

    The agent watches whatever a scan looked at, present or not, and scans again when it changes.
    A Host remembers what it has seen, so each scan gets a new one.
    """

    def __init__(
        self, root: str | Path = "/", state_dir: str | Path | None = None, *, cni_bin_dir: str = CNI_BIN_DIR
    ) -> None:
        self._cni_bin_dir = os.path.abspath(cni_bin_dir)
        self._root = os.path.abspath(root).rstrip("/")
        self._state_dir = state_dir
        self._entries: dict[str, _Found | None] = {}
        self._watch_set = WatchSet()
        self._questions = Questions()
        self._reading = _reading.get()

    def exists(self, path: str) -> bool:
        return self._find(path) is not None

    def is_device(self, path: str) -> bool:
        """A character device. A FIFO counts too, so that a simulated host needs no root."""
        status = self.stat(path)
        return status is not None and (stat.S_ISCHR(status.st_mode) or stat.S_ISFIFO(status.st_mode))

    def device_problem(self, path: str) -> str:
        """Why `path` is no device, for `Device.problem`; empty if it is one."""
        status = self.stat(path)
        if status is None:
            return f"{path} does not exist"
        if stat.S_ISDIR(status.st_mode):
            return f"{path} is a directory, as a hostPath mount leaves behind: remove it, reload the driver"
        return "" if self.is_device(path) else f"{path} is not a character device"

    def stat(self, path: str) -> os.stat_result | None:
        """Follows symlinks. None if nothing is there."""
        found = self._find(path)
        if found is None:
            return None
        self._questions.inspected.add(self._root + found.path)
        return found.status

    def resolve(self, path: str) -> str | None:
        """The path with every symlink followed. None if nothing is there."""
        found = self._find(path)
        return (found.path or "/") if found else None

    def read(self, path: str) -> str | None:
        """A small text file, stripped. None if it is absent or the kernel refuses the read."""
        content = self.read_bytes(path)
        return None if content is None else content.decode(errors="replace").strip()

    def read_int(self, path: str) -> int | None:
        """A decimal or 0x number. None if the file is absent or holds none."""
        text = self.read(path) or ""
        try:
            return int(text, 16 if text.startswith("0x") else 10)
        except ValueError:
            return None

    def read_bytes(self, path: str) -> bytes | None:
        found = self._find(path)
        if found is None or stat.S_ISCHR(found.status.st_mode) or stat.S_ISBLK(found.status.st_mode):
            return None  # opening a device can have effects
        try:
            content = self._questions.ask(read_file, self._root + found.path)
        except OSError:
            return None
        if self._reading:
            self._reading.contents[self._root + found.path] = content
        return content

    def listdir(self, path: str) -> list[str]:
        """Sorted names. Empty if there is no such directory."""
        found = self._find(path)
        if found is None or not stat.S_ISDIR(found.status.st_mode):
            return []
        self._note(found.path, None)
        directory = f"{self._root}{found.path}/"
        try:
            names = sorted(self._questions.ask(os.listdir, directory))
        except (FileNotFoundError, NotADirectoryError, ProcessLookupError):
            return []
        if self._reading:
            self._reading.paths.update(directory + name for name in names)
        return names

    def glob(self, pattern: str) -> list[str]:
        """Sorted matches, by Go's rules, not resolved. A wildcard also matches a dangling symlink."""
        matches = [""]
        for part in filter(None, pattern.split("/")):
            if not has_wildcards(part):
                matches = [f"{parent}/{part}" for parent in matches if self.exists(f"{parent}/{part}")]
                continue
            fits = compile_glob(part).fullmatch
            found = (f"{parent}/{name}" for parent in matches for name in self.listdir(parent) if fits(name))
            # There must be a limit, since the links in /sys and /proc go round in circles.
            matches = list(itertools.islice(found, _MAX_MATCHES + 1))
            if len(matches) > _MAX_MATCHES:
                raise ValueError(f"{pattern} visits more than the limit of {_MAX_MATCHES:,} paths; narrow it")
        return sorted(match or "/" for match in matches)

    def watch_links(self) -> None:
        """Also scan again when a network interface, address or route changes."""
        self._watch_set.links = True

    def maintenance(self, name: str) -> str:
        """The text of `<state dir>/<name>.lock` while a program holds that lock; otherwise empty."""
        if self._state_dir is None:
            return ""
        outside = Host()
        outside._watch_set, outside._questions = self._watch_set, self._questions
        path = outside.resolve(os.path.abspath(f"{self._state_dir}/{name}.lock"))
        return poll(self, _text_while_locked, path) if path else ""  # Taking a lock makes no event.

    def _note(self, directory: str, name: str | None) -> None:
        if not f"{directory}/".startswith(_WITHOUT_INOTIFY):
            self._watch_set.note(self._root + directory or "/", name)

    def _find(self, path: str, links_left: int = _MAX_LINKS) -> _Found | None:
        if path not in self._entries:
            # A symlink loop comes back to this None, and ends.
            self._entries[path] = None
            try:
                self._entries[path] = self._look_up(path, links_left)
            except OSError as error:
                if error.errno not in _NOT_THERE:
                    raise
        return self._entries[path]

    def _look_up(self, path: str, links_left: int) -> _Found | None:
        if not path:
            return _Found("", self._questions.ask(os.lstat, f"{self._root}/"))
        parent_path, _, name = path.rpartition("/")
        parent = self._find(parent_path, links_left)
        if parent is None or name in ("", "."):
            return parent
        if name == "..":
            return self._find(parent.path.rpartition("/")[0])
        found = self._entry_in(parent, name)
        if not stat.S_ISLNK(found.status.st_mode):
            return found
        if links_left == 0:
            return None
        target = self._questions.ask(os.readlink, self._root + found.path)
        return self._find(target if target.startswith("/") else f"{parent.path}/{target}", links_left - 1)

    def _entry_in(self, parent: _Found, name: str) -> _Found:
        """Does not follow a symlink. Notes the name for the watch, whether it is there or not."""
        if stat.S_ISDIR(parent.status.st_mode):
            self._note(parent.path, name)
        path = f"{parent.path}/{name}"
        status = self._questions.ask(os.lstat, self._root + path)
        if self._reading:
            self._reading.paths.add(self._root + path)
        if stat.S_ISREG(status.st_mode):
            self._watch_set.with_files.add(self._root + parent.path or "/")
        elif stat.S_ISFIFO(status.st_mode) and self._is_bundle:
            status = self._as_recorded(path, status)
        return _Found(path, status)

    @functools.cached_property
    def _is_bundle(self) -> bool:
        return os.path.isdir(self._root + BUNDLE)

    def _as_recorded(self, path: str, status: os.stat_result) -> os.stat_result:
        """A device's numbers lead to its place in sysfs, and only root could unpack a real device file."""
        recorded = re.fullmatch(r"([bc]) ([0-9]{1,4}):([0-9]{1,7})", self.read(NUMBERS + path) or "")
        if not recorded:
            return status
        mode = stat.S_IMODE(status.st_mode) | (stat.S_IFCHR if recorded[1] == "c" else stat.S_IFBLK)
        times = {f"st_{kind}time{unit}" for kind in "amc" for unit in ("", "_ns")}
        rest = {name: getattr(status, name) for name in times}
        rest["st_rdev"] = os.makedev(int(recorded[2]), int(recorded[3]))
        return os.stat_result((mode, *status[1:]), rest)


def _text_while_locked(path: str) -> str:
    with contextlib.suppress(FileNotFoundError), open(path, errors="replace") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read().strip() or f"{path} is locked"
    return ""


def poll(host: Host, function: Callable[..., T], *arguments: Hashable) -> T:
    """Calls a function whose answer can change with no event.

    The timer calls it again, on another thread, and repeats the scan if the answer differs. So the function
    must not use `host`, and the caller must not change the answer.
    """
    host._watch_set.needs_polling = True
    return host._questions.ask(function, *arguments)


def record(host: Host, path: str, answer: bytes) -> None:
    if host._reading:
        host._reading.answers[path] = answer


def is_recording(host: Host) -> bool:
    return host._reading is not None


def with_recorded(host: Host, topic: str, answers: dict[str, str]) -> dict[str, str]:
    """What this kernel says of some names, and on a bundle also what its node's kernel said."""
    directory = f"{BUNDLE}/{topic}"
    for name, answer in answers.items():
        record(host, f"{directory}/{name}", answer.encode())
    names = host.listdir(directory) if host._is_bundle else ()
    return {name: host.read(f"{directory}/{name}") or "" for name in names} | answers


def root_of(host: Host) -> str:
    return host._root or "/"


def real_path(host: Host, resolved: str) -> str:
    """Where this process finds a path of the node that has no symlink in it."""
    return host._root + resolved


def cni_bin_dir_of(host: Host) -> str:
    """As the agent sees it, and so not under the root."""
    return host._cni_bin_dir


def watch_set_of(host: Host) -> WatchSet:
    return host._watch_set


def questions_of(host: Host) -> Questions:
    return host._questions


def watch_set_for(paths: Iterable[str]) -> WatchSet:
    """For this process's own files: each of these, and what is in those that are directories."""
    host = Host()
    for path in map(os.path.abspath, paths):
        # A link such as /proc/1/root can come to lead elsewhere with no event.
        host._watch_set.needs_polling |= path.startswith("/proc/")
        with contextlib.suppress(OSError):
            for name in host.listdir(path):
                if os.path.islink(f"{path}/{name}"):
                    host.stat(f"{path}/{name}")
    return host._watch_set


def looked_up(host: Host) -> Iterator[tuple[str, os.stat_result | None]]:
    """Each path that `host` was asked about or went through, resolved if something is there."""
    return (found or (path, None) for path, found in host._entries.items())


def awaits_udev(host: Host) -> bool:
    """Whether a device file that `host` saw may not have its mode yet: the kernel makes each one 0600."""
    for found in list(host._entries.values()):
        if found is None:
            continue
        mode = found.status.st_mode
        if stat.S_IFMT(mode) in _DEVICE_TYPES and stat.S_IMODE(mode) == 0o600:
            # udev keeps this file while it has work. An agent in a pod cannot see it.
            seconds = UDEV_SECONDS if host.exists("/run/udev/queue") else _UNSEEN_UDEV_SECONDS
            if abs(time.time() - found.status.st_ctime) < seconds:
                return True
    return False


@functools.cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def uptime() -> float:
    """The clock of processes' start times."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
