"""The node being changed: its files, running the vendor's scripts on it, and the locks."""

import contextlib
import fcntl
import logging
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

from hardpoint._util.errors import ConfigError, HardpointError
from hardpoint.linux.host import Host

log = logging.getLogger(__name__)

SEARCH_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_INIT_ROOT = "/proc/1/root"
_ENTER_INIT = ("--target", "1", "--mount", "--uts", "--ipc", "--")
_PROGRESS_SECONDS = 10
_QUOTED_LINES = 15
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Machine:
    def __init__(self, host_root: str, state_dir: str, in_pod: bool) -> None:
        self.root = _INIT_ROOT if in_pod else os.path.abspath(host_root)
        self.state_dir = Path(os.path.abspath(state_dir))
        self.build_dir = self.state_dir / "onload-build"
        self.log_file = self.state_dir / "onload-install.log"
        self._enter = _way_into_the_node(self.state_dir) if in_pod else []
        self._locks: list[int] = []

    @property
    def host(self) -> Host:
        """A Host remembers what it has seen, so each use gets a new one."""
        return Host(self.root)

    @property
    def kernel(self) -> str:
        return self.host.read("/proc/sys/kernel/osrelease") or os.uname().release

    def program(self, name: str) -> str | None:
        """Where the node has it, as `run` needs it."""
        host = self.host
        root = "" if self._enter else self.root.rstrip("/")
        for directory in SEARCH_PATH:
            status = host.stat(f"{directory}/{name}")
            if status and status.st_mode & 0o111:
                return f"{root}{directory}/{name}"
        return None

    def run(self, program: str | Path | None, *arguments: str, success_text: str = "") -> None:
        """Output goes to a file, not a pipe, so the script outlives a lost terminal or a killed installer."""
        assert program
        name = " ".join([os.path.basename(program), *arguments])
        log.info("running %s", name)
        with self.log_file.open("ab", buffering=0) as output:
            output.write(f"+ {name}\n".encode())
            start = output.tell()
            process = subprocess.Popen(
                [*self._enter, program, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                env={"PATH": ":".join(SEARCH_PATH), "HOME": "/root", "LC_ALL": "C"},
                umask=0o022,
                pass_fds=self._locks,
                start_new_session=True,
            )
        self._wait(process, start)
        lines = self._output(start)
        if process.returncode:
            sign = f"exit status {process.returncode}"
        elif success_text and not any(success_text in line for line in lines):
            sign = f"no {success_text!r}"
        else:
            return
        for line in lines[-_QUOTED_LINES:]:
            log.error("  %s", line)
        raise HardpointError(f"{name} failed ({sign}; its output is in {self.log_file})")

    def _wait(self, process: "subprocess.Popen[bytes]", output_start: int) -> None:
        """Logs its latest line now and then, and kills it if the wait is interrupted."""
        try:
            while process.returncode is None:
                try:
                    process.wait(_PROGRESS_SECONDS)
                except subprocess.TimeoutExpired:
                    lines = self._output(output_start) or ["..."]
                    log.info("  %s", lines[-1][:200])
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def _output(self, start: int) -> list[str]:
        with self.log_file.open("rb") as file:
            file.seek(start)
            return file.read().decode(errors="replace").strip().splitlines()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Keeps other installers out. The agent's lock would also withdraw Onload during the build."""
        self.state_dir.mkdir(parents=True, exist_ok=True)
        try:
            with self._locked("onload-installer.lock", fcntl.LOCK_NB):
                self.log_file.unlink(missing_ok=True)
                yield
        except BlockingIOError:
            raise HardpointError("another `hardpoint onload` is running, or a script of its own") from None

    @contextlib.contextmanager
    def maintenance(self, reason: str) -> Iterator[None]:
        """What `Host.maintenance("onload")` reads. Waits, since the agent takes it for a moment to look."""
        with self._locked("onload.lock", 0) as descriptor:
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"{reason}\n".encode())
            os.utime(descriptor)  # wakes the agent, whose watch ignores writes to an open file
            yield

    @contextlib.contextmanager
    def _locked(self, name: str, how: int) -> Iterator[int]:
        """Scripts inherit the lock, so it lasts as long as they do, even if this process is killed."""
        path = self.state_dir / name
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | how)
            self._locks.append(descriptor)
            try:
                yield descriptor
            finally:
                self._locks.remove(descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # before the close, which wakes the agent
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def on_stop(finish: bool) -> Iterator[None]:
    """What a request to stop does meanwhile: raise, or be put off until the work is finished."""

    def handle(number: int, _: object) -> None:
        if not finish:
            raise HardpointError(f"stopped by {signal.Signals(number).name}")
        log.warning("finishing first: stopping now would leave the node without its drivers")

    before = {number: signal.getsignal(number) for number in _STOPS}
    for number, handler in before.items():
        if handler != signal.SIG_IGN:  # as under nohup
            signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _way_into_the_node(state_dir: Path) -> list[str]:
    try:
        if os.path.samefile("/proc/1/ns/mnt", "/proc/self/ns/mnt"):
            raise ConfigError("--in-pod needs a pod with hostPID: true; on the node itself, leave it out")
        if not os.path.samefile("/proc/1/ns/net", "/proc/self/ns/net"):
            raise ConfigError("--in-pod needs a pod with hostNetwork: true, to find the node's uplink")
    except PermissionError:
        raise ConfigError("--in-pod needs a privileged container that runs as root") from None
    on_node = Host(_INIT_ROOT).stat(str(state_dir))
    if not (on_node and state_dir.exists() and os.path.samestat(on_node, state_dir.stat())):
        raise ConfigError(f"--in-pod needs the node's {state_dir} mounted at that same path")
    nsenter = shutil.which("nsenter")
    if not nsenter:
        raise ConfigError("--in-pod needs nsenter in the image; install util-linux")
    return [nsenter, *_ENTER_INIT]
