"""The network sysctls of this thread's namespace. Each move resets those of the link that moves.

A container's /proc/sys is read-only. Netlink can set net.ipv4.conf.<link> and IPv6's addr_gen_mode all the
same. The rest needs a writable /proc/sys/net, which the chart mounts at `WRITABLE`.
"""

import array
import contextlib
import errno
import os
import socket
import struct
from collections.abc import Mapping
from typing import NamedTuple

from hardpoint.linux import netlink
from hardpoint.linux.netlink import attribute, attributes
from hardpoint.linux.routing import as_bytes, as_text

WRITABLE = "/writable/proc/sys/net"
RP_FILTER, ARP_ANNOUNCE, ARP_IGNORE = 8, 18, 19  # the kernel's IPV4_DEVCONF numbers

_MC_FORWARDING = 2  # this one is the kernel's own count of multicast routers
_IFLA_AF_SPEC = 26
_INET_CONF = 1
_INET6_FLAGS, _INET6_CONF, _INET6_TOKEN, _INET6_ADDR_GEN_MODE = 1, 2, 7, 8
_DISABLE_IPV6 = 26  # its place in _INET6_CONF
_READY = 0x80000000  # IF_READY

_LONGEST_VALUE = 4096
_DIRECTORIES = ("ipv4/neigh", "ipv6/conf", "ipv6/neigh", "mpls/conf")
# These are read-only, set through netlink, or coarser views of another.
_SKIPPED = ("mc_forwarding", "addr_gen_mode", "base_reachable_time", "retrans_time", "unres_qlen")


class Families(NamedTuple):
    """What netlink says of a link's IPv4 and IPv6."""

    ipv4_conf: tuple[int, ...]  # all of net.ipv4.conf.<link>, in the kernel's order
    addr_gen_mode: int | None
    token: str  # as `ip token` shows it, or empty
    # It has had none since it was last set up. Only IPv6 remembers, so this is false where that is off.
    awaits_first_carrier: bool


def families(index: int) -> Families:
    link = netlink.link_attributes(index)
    by_family = attributes(link.get(_IFLA_AF_SPEC, b""))
    ipv4 = attributes(by_family.get(socket.AF_INET, b""))
    ipv6 = attributes(by_family.get(socket.AF_INET6, b""))
    ipv4_conf = tuple(array.array("i", ipv4.get(_INET_CONF, b"")))
    if not ipv6:
        return Families(ipv4_conf, None, "", False)
    is_disabled = array.array("i", ipv6[_INET6_CONF])[_DISABLE_IPV6]
    is_ready = netlink.number(ipv6[_INET6_FLAGS]) & _READY
    token = as_text(ipv6[_INET6_TOKEN]) if any(ipv6[_INET6_TOKEN]) else ""
    return Families(ipv4_conf, ipv6[_INET6_ADDR_GEN_MODE][0], token, not (is_disabled or is_ready))


def restore_families(index: int, ipv4_conf: tuple[int, ...], addr_gen_mode: int | None) -> None:
    """Only what differs: a value that was set no longer follows net.ipv4.conf.default."""
    present = families(index)
    pairs = enumerate(zip(present.ipv4_conf, ipv4_conf, strict=False), 1)
    changes = {number: wanted for number, (value, wanted) in pairs if value != wanted}
    changes.pop(_MC_FORWARDING, None)
    if changes:
        set_ipv4(index, changes)
    if addr_gen_mode is not None and present.addr_gen_mode not in (None, addr_gen_mode):
        _set_family(index, socket.AF_INET6, attribute(_INET6_ADDR_GEN_MODE, bytes([addr_gen_mode])))


def restore_token(index: int, token: str) -> None:
    """The kernel takes one only while the link's sysctls accept router advertisements."""
    if token and families(index).token != token:
        _set_family(index, socket.AF_INET6, attribute(_INET6_TOKEN, as_bytes(token)), "its IPv6 token")


def set_ipv4(index: int, values: Mapping[int, int]) -> None:
    """`values` are by IPV4_DEVCONF number."""
    content = b"".join(attribute(number, struct.pack("i", value)) for number, value in values.items())
    _set_family(index, socket.AF_INET, attribute(_INET_CONF, content))


def of_link(name: str) -> dict[str, str]:
    """Those that netlink cannot set, by paths such as ipv6/conf/IFNAME/accept_ra."""
    found = {}
    root = _root()
    for directory in _DIRECTORIES:
        try:
            files = os.listdir(f"{root}/{directory}/{name}")
        except FileNotFoundError:  # The kernel lacks that protocol, or the link's MTU is too small for it.
            continue
        for file in sorted(set(files).difference(_SKIPPED)):
            with contextlib.suppress(OSError):  # A stable_secret that is not set cannot be read.
                found[f"{directory}/IFNAME/{file}"] = _text_of(f"{root}/{directory}/{name}/{file}")
    return found


def restore_link(name: str, saved: Mapping[str, str]) -> None:
    """`saved` is from `of_link`."""
    present = of_link(name)
    for key, wanted in saved.items():
        path = key.replace("IFNAME", name)
        if present.get(key) != wanted and os.path.exists(f"{_root()}/{path}"):
            write(path, wanted)


def read(path: str) -> str:
    """`path` is under /proc/sys/net."""
    return _text_of(f"{_root()}/{path}")


def _text_of(path: str) -> str:
    """A pod's start waits for eighty of these, and the kernel clears a buffer as large as each read."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, _LONGEST_VALUE).decode().strip()
    finally:
        os.close(descriptor)


def write(path: str, value: str) -> None:
    try:
        descriptor = os.open(f"{_root()}/{path}", os.O_WRONLY)
        try:
            os.write(descriptor, f"{value}\n".encode())
        finally:
            os.close(descriptor)
    except OSError as error:
        remedy = f"; mount the node's /proc/sys/net at {WRITABLE}" if error.errno == errno.EROFS else ""
        name = f"net.{path.replace('/', '.')}"
        raise OSError(error.errno, f"cannot set {name}: {error.strerror}{remedy}") from error


def _root() -> str:
    return WRITABLE if os.path.isdir(WRITABLE) else "/proc/sys/net"


def _set_family(index: int, family: int, content: bytes, what: str = "its sysctls") -> None:
    try:
        netlink.set_link(index, _IFLA_AF_SPEC, attribute(family, content))
    except OSError as error:
        raise OSError(error.errno, f"cannot set {what}: {error.strerror}") from error
