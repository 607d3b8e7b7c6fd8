"""Joins a pod's ports of one resource into a bond, which then has their addresses. Steps may be repeated."""

import errno

from hardpoint.ports import links
from hardpoint.ports.links import Link, Socket, attempting
from hardpoint.ports.network import Bond

_MODES = {"active-backup": 1, "balance-xor": 2, "802.3ad": 4}
_CARRIER_CHECK_MILLISECONDS = 100  # without one, a bond never notices a lost carrier
# The bond takes the active port's MAC. A virtual function may not be allowed to take the bond's.
_FOLLOW_THE_ACTIVE_PORT = 1


def join(pod: Socket, port: Link, name: str, settings: Bond) -> Link:
    """Gives the bond, which is made if the port is its first member."""
    if port.master:  # the pod may have renamed the bond since
        return links.link_at(pod, port.master)
    options = {"bond_mode": _MODES[settings.mode], "bond_miimon": _CARRIER_CHECK_MILLISECONDS}
    if settings.mode == "active-backup":
        options["bond_fail_over_mac"] = _FOLLOW_THE_ACTIVE_PORT
    with attempting(f"add the bond {name}", fine=errno.EEXIST):
        pod.link("add", ifname=name, kind="bond", **options)
    bond = links.link_named(pod, name)
    if bond is None or bond.kind != "bond":
        raise ValueError(f"the bond cannot be named {name}: the pod has another interface of that name")
    with attempting(f"add {port.name} to the bond {name}"):
        pod.link("set", index=port.ifindex, state="down")
        if not _members(pod, bond) and bond.mtu != port.mtu:  # a member is given its bond's MTU
            pod.link("set", index=bond.ifindex, mtu=port.mtu)
        pod.link("set", index=port.ifindex, master=bond.ifindex)
    return links.link_at(pod, bond.ifindex)


def left_empty_by(pod: Socket, port: Link, name: str) -> Link | None:
    """The bond, if it has no member but this port. After a kill, it may not even have that."""
    bond = links.link_at(pod, port.master) if port.master else links.link_named(pod, name)
    if bond is None or bond.kind != "bond":
        return None
    return None if any(member.ifindex != port.ifindex for member in _members(pod, bond)) else bond


def _members(pod: Socket, bond: Link) -> list[Link]:
    return [link for link in links.all_links(pod) if link.master == bond.ifindex]
