"""The kubelet's plugin directory: which sockets are in it, and who is behind them."""

import contextlib
import fnmatch
import itertools
import math
import os
import socket
import stat
import threading
import time
from collections.abc import Iterable

from hardpoint._util.aio import Latest, Wakeup
from hardpoint._util.errors import ConfigError
from hardpoint._util.watching import Watcher
from hardpoint.api.model import Resource, short_hash
from hardpoint.clients.grpc import MAX_SOCKET_PATH, socket_identity
from hardpoint.linux.host import watch_set_for

KUBELET_SOCKET = "kubelet.sock"
REGISTRY = "plugins_registry"  # under the kubelet's root: it finds the plugins there by itself
SOCKET_PREFIX = "hardpoint-"
POLL_SECONDS = 1.0

_GREETING_SECONDS = 1  # how long one question waits for the kubelet
_TRUSTED_SECONDS = 10  # how long its answer holds


def connect_error(path: str) -> str:
    """Why nothing can be asked on this socket; empty if something listens."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        try:
            probe.connect(path)
        except BlockingIOError:  # its backlog is full
            pass
        except OSError as error:
            return error.strerror or str(error)
    return ""


def answers(path: str) -> bool:
    return not connect_error(path)


class KubeletProbe:
    """Finds out whether the kubelet hangs, which leaves its streams open. It works only when asked.

    A gRPC server greets each new connection with its HTTP/2 settings, so no call is needed.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._answered_at = -math.inf
        # This is kept until it is greeted, so that a late answer counts.
        self._connection: socket.socket | None = None
        self._lock = threading.Lock()

    def note_answer(self) -> None:
        self._answered_at = time.monotonic()

    def problems(self) -> list[str]:
        """Blocks for a moment if the kubelet hangs. One that is not there at all does not hang."""
        problem = f"the kubelet at {self._path} does not answer"
        if not self._lock.acquire(timeout=_GREETING_SECONDS):
            return [problem]
        try:
            is_trusted = time.monotonic() - self._answered_at < _TRUSTED_SECONDS
            return [problem] if not is_trusted and self._hangs() else []
        finally:
            self._lock.release()

    def _hangs(self) -> bool:
        try:
            if self._connection is None:
                self._connection = socket.socket(socket.AF_UNIX)
                self._connection.settimeout(_GREETING_SECONDS)
                self._connection.connect(self._path)
            if self._connection.recv(4096):
                self.note_answer()
        except TimeoutError:
            return True
        except OSError as error:
            self._close()
            # A kubelet that accepts no connection fills its backlog in the end.
            return isinstance(error, BlockingIOError)
        self._close()
        return False

    def _close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def _sockets_in(directory: str) -> dict[str, tuple[int, int]]:
    """Each socket's `socket_identity`, by its name."""
    found = {}
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                status = entry.stat()
                if stat.S_ISSOCK(status.st_mode):
                    found[entry.name] = status.st_ino, status.st_mtime_ns
    return found


class PluginDirectory:
    def __init__(self, path: str, kubelet_root: str | None = None) -> None:
        """With `kubelet_root`, it also has the sockets that are named plugins_registry/NAME."""
        self.path = os.path.abspath(path)
        # The key is what the names of a directory's sockets start with.
        self._directories = {"": self.path}
        if kubelet_root:
            self._directories[f"{REGISTRY}/"] = os.path.abspath(f"{kubelet_root}/{REGISTRY}")
        self.kubelet_socket = f"{self.path}/{KUBELET_SOCKET}"
        self.kubelet_probe = KubeletProbe(self.kubelet_socket)
        self.sockets: Latest[dict[str, tuple[int, int]]] = Latest({})
        # This tells our sockets from another agent's, so that neither can unlink the other's.
        self._token = os.urandom(3).hex()
        self._socket_numbers = itertools.count()

    def check_length(self) -> None:
        excess = len(os.fsencode(self.new_socket(""))) - MAX_SOCKET_PATH
        if excess > 0:
            raise ConfigError(
                f"--plugin-directory {self.path} is {excess} bytes too long for a socket in it; "
                "mount it at a shorter path"
            )

    def new_socket(self, resource: str) -> str:
        """A path for one attempt to register.

        A kubelet after 1.34 refuses a path whose last connection it has not yet seen end, and may go on
        refusing it until it restarts.
        """
        number = next(self._socket_numbers) % 16**4
        return f"{self.path}/{self._own_prefix(resource)}{number:04x}.sock"

    def _own_prefix(self, resource: str) -> str:
        return f"{SOCKET_PREFIX}{short_hash(resource)}-{self._token}"

    def kubelet(self) -> tuple[int, int] | None:
        """Changes when the kubelet restarts."""
        return socket_identity(self.kubelet_socket)

    def named(self, patterns: Iterable[str]) -> list[str]:
        return sorted(name for pattern in patterns for name in fnmatch.filter(self.sockets.value, pattern))

    def replaced_plugin(self, resource: Resource) -> str | None:
        """The socket of a replaced plugin that serves this resource now."""
        alive = (name for name in self.named(resource.replaces) if answers(self._path_of(name)))
        return next(alive, None)

    def _path_of(self, name: str) -> str:
        directory, slash, rest = name.rpartition("/")
        return f"{self._directories[directory + slash]}/{rest}"

    def siblings(self, resource: str) -> list[str]:
        """Sockets of other hardpoint agents for this resource, dead or alive."""
        names = self.named([f"{SOCKET_PREFIX}{short_hash(resource)}-*"])
        return [f"{self.path}/{name}" for name in names if not name.startswith(self._own_prefix(resource))]

    def sweep(self) -> None:
        """Remove the sockets that killed agents left."""
        for name in self.named([f"{SOCKET_PREFIX}*.sock"]):
            if not answers(f"{self.path}/{name}"):
                with contextlib.suppress(OSError):
                    os.unlink(f"{self.path}/{name}")

    def look(self) -> None:
        found = {}
        for prefix, directory in self._directories.items():
            for name, identity in _sockets_in(directory).items():
                found[prefix + name] = identity
        self.sockets.set(found)

    async def watch(self, watcher: Watcher) -> None:
        wake = Wakeup()
        with watcher.subscribe(wake.set) as watching:
            while True:
                if watching.follow(watch_set_for(self._directories.values())):
                    wake.set()
                self.look()
                await wake.sleep(watching.timeout(POLL_SECONDS))
