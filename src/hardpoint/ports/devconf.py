"""A link's own sysctls, which each move resets. By netlink, since /proc/sys is read-only in a pod."""

import array
import socket
import struct
from collections.abc import Mapping

from pyroute2.netlink import NLM_F_ACK, NLM_F_REQUEST, nlmsg
from pyroute2.netlink.rtnl import RTM_SETLINK
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

from hardpoint.linux.netlink import Link, Socket, attempting

_INET_CONF, _INET6_ADDR_GEN_MODE = 1, 8
_READY = 0x80000000  # IF_READY
_MC_FORWARDING = 2  # the kernel's own count of multicast routers


class _Request(nlmsg):  # type: ignore[misc]
    """pyroute2 reads IFLA_AF_SPEC, but cannot write it."""

    fields = ifinfmsg.fields
    nla_map = ((26, "IFLA_AF_SPEC", "cdata"),)


def read(netlink: Socket, link: Link) -> tuple[tuple[int, ...], int | None]:
    """All of net.ipv4.conf.<link>, in the kernel's order, and IPv6's addr_gen_mode."""
    families = netlink.link("get", index=link.ifindex)[0].get_attr("IFLA_AF_SPEC")
    four, six = (families and families.get_attr(family) for family in ("AF_INET", "AF_INET6"))
    # Past two headers. pyroute2's names for these values are out by one, and it lacks the newest.
    values = array.array("i", bytes(four.data[four.offset + 8 : four.offset + four.length])) if four else ()
    return tuple(values), six.get_attr("IFLA_INET6_ADDR_GEN_MODE") if six else None


def awaits_first_carrier(netlink: Socket, link: Link) -> bool:
    """Whether it has had none since it was last set up. Only IPv6 remembers, so False where that is off."""
    families = netlink.link("get", index=link.ifindex)[0].get_attr("IFLA_AF_SPEC")
    if not (six := families and families.get_attr("AF_INET6")):
        return False
    return not (six.get_attr("IFLA_INET6_CONF")["disable_ipv6"] or six.get_attr("IFLA_INET6_FLAGS") & _READY)


def write(netlink: Socket, link: Link, ipv4: tuple[int, ...], addr_gen_mode: int | None) -> None:
    """Only what differs: a value that was set no longer follows net.ipv4.conf.default."""
    present, mode = read(netlink, link)
    numbered = enumerate(zip(present, ipv4, strict=False), 1)
    values = {number: wanted for number, (now, wanted) in numbered if now != wanted}
    values.pop(_MC_FORWARDING, None)
    change(netlink, link, values, None if mode in (None, addr_gen_mode) else addr_gen_mode)


def change(netlink: Socket, link: Link, ipv4: Mapping[int, int], addr_gen_mode: int | None = None) -> None:
    """`ipv4` is by the kernel's IPV4_DEVCONF numbers."""
    values = b"".join(_attribute(number, struct.pack("i", value)) for number, value in ipv4.items())
    families = _attribute(socket.AF_INET, _attribute(_INET_CONF, values)) if values else b""
    if addr_gen_mode is not None:
        families += _attribute(socket.AF_INET6, _attribute(_INET6_ADDR_GEN_MODE, bytes([addr_gen_mode])))
    if families:
        request = _Request()
        request.update(index=link.ifindex, attrs=[("IFLA_AF_SPEC", families)])
        request["header"].update(type=RTM_SETLINK, flags=NLM_F_REQUEST | NLM_F_ACK)
        with attempting("set its sysctls"):
            netlink.nlm_request_batch([request])  # IPRoute's nlm_request raises KeyError


def _attribute(kind: int, content: bytes) -> bytes:
    return struct.pack("HH", 4 + len(content), kind) + content + bytes(-len(content) % 4)
