"""How a port is while a pod has it. The node hears nothing of that, so it is polled."""

import enum
import logging
import socket
import time
from collections.abc import Mapping

from hardpoint.api.model import Sandbox
from hardpoint.linux.netdev import has_carrier, mac_of
from hardpoint.ports import identity, links, netns, sysctls
from hardpoint.ports.links import Link, Socket
from hardpoint.ports.record import PortRecord, SavedChild, SavedLink

log = logging.getLogger(__name__)

CARRIER_SECONDS = 10  # a link trains for seconds after it is set up; the kubelet waits 30
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.02

# By device ID: until when a missing carrier is only a link that is coming up. 0 once it has had one.
_training: dict[str, float] = {}


class PortFault(enum.Enum):
    LEFT = enum.auto()  # the namespace lives on without it
    NO_CARRIER = enum.auto()
    FAILED_OVER = enum.auto()  # it has no carrier, but its bond has


def note(device_id: str, link: Link) -> None:
    """Call it with every look at the link. One that is down may be set up at any moment."""
    if link.running:
        _training[device_id] = 0
    elif not link.up or device_id not in _training:
        _training[device_id] = time.monotonic() + CARRIER_SECONDS


def fault(device_id: str, saved: PortRecord, sandbox: Sandbox) -> PortFault | None:
    with netns.open_netns(sandbox.netns, sandbox.netns_inode) as namespace:
        if namespace is None:
            return None
        with netns.inside(namespace):
            if isinstance(saved, SavedChild):  # its carrier is its parent's, which the node sees
                return None if saved.index in dict(socket.if_nameindex()) else PortFault.LEFT
            return _fault_here(device_id, saved)


def await_carrier(pod: Socket, ports: Mapping[str, Link]) -> None:
    """`ports` are by device ID. A port that has none in time holds up no container."""
    deadline = time.monotonic() + CARRIER_SECONDS
    pause = _FIRST_PAUSE_SECONDS
    while True:
        waiting = []
        for device_id, port in ports.items():
            link = links.link_at(pod, port.ifindex)
            note(device_id, link)
            if not link.running:
                waiting.append(link.name)
        if not waiting:
            return
        if time.monotonic() > deadline:
            names = ", ".join(waiting)
            log.warning("%s: no carrier after %d s; the container starts anyway", names, CARRIER_SECONDS)
            return
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _fault_here(device_id: str, saved: SavedLink) -> PortFault | None:
    names = [name for _, name in socket.if_nameindex() if mac_of(name) == saved.mac]
    is_bonded = bool(saved.pod and saved.pod.bond)  # then its MAC may be another member's
    # This is nearly always so, and far cheaper than netlink.
    if names and not is_bonded and all(map(has_carrier, names)):
        _training[device_id] = 0
        return None
    with links.connect() as pod:
        present = links.all_links(pod)
    link = identity.in_pod(present, saved)
    if link is None:
        return PortFault.LEFT
    # IPv6, which remembers this, takes no notice of a bond's member.
    if (
        _training.get(device_id) == 0
        and not link.master
        and sysctls.families(link.ifindex).awaits_first_carrier
    ):
        del _training[device_id]  # the pod has set it down and up since the last look
    note(device_id, link)
    if link.running or time.monotonic() < _training[device_id]:
        return None
    bonds = [other for other in present if other.ifindex == link.master and other.kind == "bond"]
    return PortFault.FAILED_OVER if any(bond.running for bond in bonds) else PortFault.NO_CARRIER
