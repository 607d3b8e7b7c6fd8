"""Takes and releases leases through a CNI IPAM plugin, by CNI's protocol."""

import errno
import fcntl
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
        addresses = [parse_address(each.address, repr(each.address[:60])) for each in result.ips]
        # By CNI's convention, a route without a gateway goes through that of the address.
        gateways = {":" in each.address: each.gateway for each in reversed(result.ips) if each.gateway}
        routes = [Route(each.dst, each.gw or gateways.get(":" in each.dst)) for each in result.routes or ()]
        if not addresses:
            raise ValueError("it has no address")
    except ValueError as error:
        raise ValueError(f"cannot use the answer of the IPAM plugin {lease.ipam['type']}: {error}") from error
    return replace(lease, addresses=tuple(map(str, addresses)), routes=tuple(routes))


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
    config = {"cniVersion": _VERSION, "name": _NETWORK, "type": _NETWORK, "ipam": lease.ipam}
    environment = {
        "PATH": os.environ.get("PATH", os.defpath),
        "CNI_COMMAND": command,
        "CNI_CONTAINERID": lease.container_id,
        "CNI_NETNS": lease.netns if command == "ADD" else "",  # by then, the path may be another's
        "CNI_IFNAME": lease.interface,
        "CNI_PATH": lease.directory,
        "CNI_ARGS": ";".join(map("=".join, {"IgnoreUnknown": "1", **lease.pod}.items())),
    }
    failed = f"cannot {step} through the IPAM plugin {lease.ipam['type']}"
    try:
        with open(lease.plugin, "rb") as lock:
            # An ADD can outlive a killed agent. It keeps this lock, so that no DEL overtakes it.
            if lease.addresses is None:
                fcntl.flock(lock, fcntl.LOCK_SH if command == "ADD" else fcntl.LOCK_EX | fcntl.LOCK_NB)
            if command != "ADD":
                fcntl.flock(lock, fcntl.LOCK_UN)
            done = subprocess.run(
                [lease.plugin],
                input=msgspec.json.encode(config),
                env=environment,
                capture_output=True,
                timeout=SECONDS,
                check=False,
                pass_fds=[lock.fileno()],
            )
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
    why = " ".join("; ".join(filter(None, (failure.msg, failure.details))).split())[:500]
    passing = failure.code == _TRY_AGAIN or done.returncode < 0
    raise (OSError if passing else _RefusedError)(errno.EIO, f"{failed}: {why}")
