"""Takes and releases leases through a CNI IPAM plugin, by CNI's protocol."""

import errno
import fcntl
import ipaddress
import logging
import os
import subprocess
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hardpoint.ports.network import Route, parse_address

log = logging.getLogger(__name__)

SECONDS = 15  # with the wait for a carrier, this stays within the kubelet's 30
# One for all pools: host-local keeps its leases by network, and two pools may share a subnet.
_NETWORK = "hardpoint"
_VERSION = "0.4.0"  # the newest that old plugins know too
_TRY_AGAIN = 11


class Lease(Struct, frozen=True, rename="camel", omit_defaults=True):
    """All that its release needs. Stored before it is taken."""

    directory: str
    ipam: dict[str, Any]
    container_id: str
    netns: str
    interface: str
    pod: dict[str, str]  # CNI_ARGS
    addresses: tuple[str, ...] | None = None  # None until the plugin's answer is stored
    routes: tuple[Route, ...] = ()

    @property
    def plugin(self) -> str:
        return os.path.join(self.directory, self.ipam["type"])


class _Ip(Struct):
    address: str
    gateway: str | None = None


class _Route(Struct):
    dst: str
    gw: str | None = None


class _Result(Struct):
    ips: list[_Ip] = []
    routes: list[_Route] | None = None


class _Failure(Struct):
    code: int
    msg: str = ""
    details: str = ""


class _RefusedError(OSError):
    """The plugin ran, and asking again will not help."""


def check_installed(lease: Lease) -> None:
    if not (os.path.isfile(lease.plugin) and os.access(lease.plugin, os.X_OK)):
        raise ValueError(f"the IPAM plugin {lease.plugin} is not installed; install it, or set --cni-bin-dir")


def take(lease: Lease) -> Lease:
    answer = _run(lease, "ADD", "take a lease")
    try:
        result = msgspec.json.decode(answer, type=_Result)
        addresses = [str(parse_address(ip.address, repr(ip.address[:60]))) for ip in result.ips]
        routes = [Route(route.dst, _gateway(route, result.ips)) for route in result.routes or ()]
        if not addresses:
            raise ValueError("it has no address")
    except ValueError as error:
        raise ValueError(f"cannot use the answer of the IPAM plugin {lease.ipam['type']}: {error}") from error
    return replace(lease, addresses=tuple(addresses), routes=tuple(routes))


def _gateway(route: _Route, ips: list[_Ip]) -> str | None:
    """By CNI's convention, a route without one goes through that of the address. All zeros means on-link."""
    of_family = (ip.gateway for ip in ips if ip.gateway and (":" in ip.address) == (":" in route.dst))
    gateway = route.gw or next(of_family, None)
    return gateway if gateway and not ipaddress.ip_address(gateway).is_unspecified else None


def release(lease: Lease) -> None:
    """A plugin frees only what this sandbox has, so a repeat after a crash frees nobody else's lease."""
    try:
        _run(lease, "DEL", "release the lease")
    except _RefusedError as error:
        if lease.addresses is not None:
            raise
        # It refuses a bad config for ever, and then has given nothing.
        log.warning("%s", error.strerror)


def _run(lease: Lease, command: str, step: str) -> bytes:
    failed = f"cannot {step} through the IPAM plugin {lease.ipam['type']}"
    try:
        done = _execute(lease, command)
    except BlockingIOError:
        raise OSError(errno.EAGAIN, f"{failed}: an earlier call is still running") from None
    except subprocess.TimeoutExpired:
        raise OSError(errno.ETIMEDOUT, f"{failed}: no answer in {SECONDS} s") from None
    except OSError as error:
        kind = _RefusedError if error.errno in (errno.ENOEXEC, errno.ENOENT, errno.EACCES) else OSError
        raise kind(error.errno, f"{failed}: {lease.plugin}: {error.strerror}") from error
    if done.returncode == 0:
        return done.stdout
    try:
        failure = msgspec.json.decode(done.stdout, type=_Failure)
    except ValueError:
        failure = _Failure(0, f"exit status {done.returncode}", done.stderr.decode(errors="replace"))
    message = "; ".join(part for part in (failure.msg, failure.details) if part)
    one_line = " ".join(message.split())[:500]
    may_pass = failure.code == _TRY_AGAIN or done.returncode < 0
    kind = OSError if may_pass else _RefusedError
    raise kind(errno.EIO, f"{failed}: {one_line}")


def _execute(lease: Lease, command: str) -> "subprocess.CompletedProcess[bytes]":
    config = {"cniVersion": _VERSION, "name": _NETWORK, "type": _NETWORK, "ipam": lease.ipam}
    arguments = {"IgnoreUnknown": "1", **lease.pod}
    environment = {
        "PATH": os.environ.get("PATH", os.defpath),
        "CNI_COMMAND": command,
        "CNI_CONTAINERID": lease.container_id,
        "CNI_NETNS": lease.netns if command == "ADD" else "",  # by then, the path may be another's
        "CNI_IFNAME": lease.interface,
        "CNI_PATH": lease.directory,
        "CNI_ARGS": ";".join(f"{key}={value}" for key, value in arguments.items()),
    }
    with open(lease.plugin, "rb") as lock:
        # An ADD can outlive a killed agent. It keeps this lock, so that no DEL overtakes it.
        if command == "ADD":
            fcntl.flock(lock, fcntl.LOCK_SH)
        elif lease.addresses is None:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(lock, fcntl.LOCK_UN)
        return subprocess.run(
            [lease.plugin],
            input=msgspec.json.encode(config),
            env=environment,
            capture_output=True,
            timeout=SECONDS,
            check=False,
            pass_fds=[lock.fileno()],
        )
