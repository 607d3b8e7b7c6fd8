"""Tells a port's neighbours of its addresses, which they may still know by another port's MAC."""

import ipaddress
import logging
import socket
import struct
import threading
import time
from collections.abc import Mapping, Sequence

from hardpoint.ports import netns
from hardpoint.ports.carrier import has_carrier

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 60
_REPEATS = 3  # a switch may drop a link's first frames
_ARP, _IPV6, _ICMPV6 = 0x0806, 0x86DD, 58
_ALL_NODES, _ALL_NODES_MAC = ipaddress.ip_address("ff02::1").packed, bytes.fromhex("333300000001")


def announce(path: str, inode: int, addresses: Mapping[int, Sequence[str]]) -> None:
    """`addresses` are by link index. Returns at once: each link is announced when it has a carrier."""
    if left := {index: _REPEATS for index, own in addresses.items() if own}:
        threading.Thread(target=_repeat, args=(path, inode, addresses, left), daemon=True).start()


def _repeat(path: str, inode: int, addresses: Mapping[int, Sequence[str]], left: dict[int, int]) -> None:
    deadline, due = time.monotonic() + _PATIENCE_SECONDS, dict.fromkeys(left, 0.0)
    while left and (now := time.monotonic()) < deadline:
        try:
            with netns.open_netns(path, inode) as namespace:  # each time, so that it can end with its pod
                if namespace is None:
                    return
                with netns.inside(namespace):
                    names = dict(socket.if_nameindex())
                    for index in left.keys() & names.keys():
                        if due[index] <= now and has_carrier(names[index]):
                            _send(names[index], addresses[index])
                            left[index], due[index] = left[index] - 1, now + 1
        except OSError as error:
            remedy = "; the agent needs CAP_NET_RAW" if isinstance(error, PermissionError) else ""
            named = ", ".join(address for index in left for address in addresses[index])
            log.warning("cannot announce %s: %s%s", named, error.strerror, remedy)
            return
        left = {index: count for index, count in left.items() if count and index in names}
        time.sleep(0.1)


def _send(name: str, addresses: Sequence[str]) -> None:
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as wire:
        wire.bind((name, 0))
        mac = wire.getsockname()[4]
        for address in map(ipaddress.ip_address, addresses):
            if address.version == 4:
                wire.sendto(_gratuitous_arp(mac, address.packed), (name, _ARP, 0, 0, b"\xff" * 6))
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
