"""Tells a port's neighbours who has its addresses now, so that a replacement pod is reached at once."""

import ipaddress
import logging
import socket
import struct
import threading
import time
from collections.abc import Collection, Mapping, Sequence

from hardpoint.api.model import Sandbox
from hardpoint.linux.netdev import has_carrier
from hardpoint.ports import netns

log = logging.getLogger(__name__)

_ANNOUNCE_WITHIN_SECONDS = 60
_REPEATS = 3  # a switch may drop a link's first frames
_ARP, _IPV6, _ICMPV6 = 0x0806, 0x86DD, 58
_ALL_NODES = ipaddress.ip_address("ff02::1").packed
_ALL_NODES_MAC = bytes.fromhex("333300000001")
_BROADCAST_MAC = b"\xff" * 6


def announce(sandbox: Sandbox, addresses: Mapping[int, Sequence[str]]) -> None:
    """`addresses` are by link index. Returns at once: each link is announced when it has a carrier."""
    if any(addresses.values()):
        threading.Thread(target=_announce_all, args=(sandbox, addresses), daemon=True).start()


def _announce_all(sandbox: Sandbox, addresses: Mapping[int, Sequence[str]]) -> None:
    deadline = time.monotonic() + _ANNOUNCE_WITHIN_SECONDS
    left = {index: _REPEATS for index, own in addresses.items() if own}
    due = dict.fromkeys(left, 0.0)
    while left and time.monotonic() < deadline:
        ready = {index: addresses[index] for index in left if due[index] <= time.monotonic()}
        try:
            sent, present = _announce_once(sandbox, ready)
        except OSError as error:
            remedy = "; the agent needs CAP_NET_RAW" if isinstance(error, PermissionError) else ""
            named = ", ".join(address for index in left for address in addresses[index])
            log.warning("cannot announce %s: %s%s", named, error.strerror, remedy)
            return
        for index in sent:
            left[index] -= 1
            due[index] = time.monotonic() + 1
        left = {index: count for index, count in left.items() if count and index in present}
        time.sleep(0.1)


def _announce_once(sandbox: Sandbox, ready: Mapping[int, Sequence[str]]) -> tuple[list[int], Collection[int]]:
    """Gives the links that were announced, and all that the pod has."""
    # The namespace is opened each time, so that it can end with its pod.
    with netns.open_netns(sandbox.netns, sandbox.netns_inode) as namespace:
        if namespace is None:
            return [], []
        with netns.inside(namespace):
            names = dict(socket.if_nameindex())
            sent = [index for index in ready if index in names and has_carrier(names[index])]
            for index in sent:
                _send(names[index], ready[index])
    return sent, names


def _send(name: str, addresses: Sequence[str]) -> None:
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as wire:
        wire.bind((name, 0))
        mac = wire.getsockname()[4]
        for address in map(ipaddress.ip_address, addresses):
            if address.version == 4:
                wire.sendto(_gratuitous_arp(mac, address.packed), (name, _ARP, 0, 0, _BROADCAST_MAC))
            else:
                wire.sendto(_advertisement(mac, address.packed), (name, _IPV6, 0, 0, _ALL_NODES_MAC))


def _gratuitous_arp(mac: bytes, address: bytes) -> bytes:
    """A request for its own address: RFC 5227."""
    return struct.pack("!HHBBH6s4s6x4s", 1, 0x0800, 6, 4, 1, mac, address, address)


def _advertisement(mac: bytes, address: bytes) -> bytes:
    """Unsolicited, with the override flag: RFC 4861."""
    body = struct.pack("!BBHB3x16sBB6s", 136, 0, 0, 0x20, address, 2, 1, mac)
    summed = address + _ALL_NODES + struct.pack("!II", len(body), _ICMPV6) + body
    checksum = -int.from_bytes(summed) % 0xFFFF  # the one's complement sum of 16-bit words
    header = struct.pack("!IHBB16s16s", 6 << 28, len(body), _ICMPV6, 255, address, _ALL_NODES)
    return header + body[:2] + checksum.to_bytes(2) + body[4:]
