"""How a port is while a pod has it."""

import enum
import time

from hardpoint.linux import netlink as net
from hardpoint.ports import devconf, identity, netns
from hardpoint.ports.carrier import all_have_carrier
from hardpoint.ports.saved_link import SavedLink

CARRIER_SECONDS = 10  # a link trains for seconds after it is set up; the kubelet waits 30

# By PCI address: until when a missing carrier is only a link that is coming up. 0 once it has had one.
_training: dict[str, float] = {}


class Fault(enum.Enum):
    LEFT = enum.auto()  # the namespace lives on without it
    NO_CARRIER = enum.auto()


def note(address: str, link: net.Link) -> None:
    """Of any look at the link. One that is down may be set up at any moment."""
    if link.running:
        _training[address] = 0
    elif not link.up or address not in _training:
        _training[address] = time.monotonic() + CARRIER_SECONDS


def fault(address: str, saved: SavedLink, path: str, inode: int) -> Fault | None:
    with netns.open_netns(path, inode) as namespace:
        if namespace is None:
            return None
        with netns.inside(namespace):
            if all_have_carrier(saved.mac):  # nearly always, so netlink's cost is seldom paid
                _training[address] = 0
                return None
            with net.connect() as pod:
                if (link := identity.in_pod(net.links(pod), saved)) is None:
                    return Fault.LEFT
                if _training.get(address) == 0 and devconf.awaits_first_carrier(pod, link):
                    del _training[address]  # the pod has set it down and up since the last look
    note(address, link)
    return None if link.running or time.monotonic() < _training[address] else Fault.NO_CARRIER
