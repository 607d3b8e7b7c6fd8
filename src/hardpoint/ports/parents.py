"""Offers one port to many pods. The port stays on the node, and each device is a child link of it."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hardpoint.api.model import Device, Hardware, Held
from hardpoint.core.limits import MAX_DEVICES
from hardpoint.linux.host import Host
from hardpoint.linux.netdev import Interface, read_interface
from hardpoint.linux.pci import interface_problem
from hardpoint.linux.sriov import ParentLinks
from hardpoint.ports.network import CHILD_KIND
from hardpoint.ports.offers import Candidate, Offered, attributes_of, holders_of, under_held_card

DEFAULT_COUNT = 110  # as many pods as a kubelet runs by default


class _Parent(NamedTuple):
    interface: Interface  # a port, or the bond that it is a member of
    members: list[Candidate]
    is_bond: bool


def offer_children(
    host: Host, held: Held, candidates: Sequence[Candidate], kind: str, count: int | None, prefix: str = ""
) -> Offered:
    """`count` links of that `kind` for each port or bond. Their IDs start with `prefix`."""
    offered = Offered({}, [])
    parents: dict[str, _Parent] = {}  # by PCI address, or by a bond's name
    holders = holders_of(held)
    for candidate in candidates:
        function = candidate.function
        interface = function.interfaces[0] if function.interfaces else Interface("")
        key = function.address
        is_bond = bool(interface.master) and host.exists(f"/sys/class/net/{interface.master}/bonding")
        if is_bond:
            key, interface = interface.master, read_interface(host, interface.master)
        refusal = candidate.refusal or under_held_card(function, holders, held)
        if interface.master and not refusal:
            refusal = f"belongs to {interface.master}, so the kernel makes no {kind} link on it"
        if refusal:
            offered.left_out.append(candidate._replace(refusal=refusal))
        else:
            parents.setdefault(key, _Parent(interface, [], is_bond)).members.append(candidate)

    vf_links = ParentLinks()
    for key, parent in parents.items():
        shared = _shared(parent, kind, _problem(host, held, parent, vf_links))
        devices = offered.devices.setdefault(parent.members[0].resource, [])
        if len(devices) > MAX_DEVICES:  # The agent refuses a longer list.
            continue
        for number in range(count or DEFAULT_COUNT):
            device_id = f"{prefix}{key}-{number}"
            hardware = (Hardware("net", device_id), *(shared.hardware or ()))
            attachment = held.attachments.get(device_id)
            problem = shared.problem or (attachment.problem if attachment else "")
            devices.append(replace(shared, id=device_id, hardware=hardware, problem=problem))
    return offered


def _shared(parent: _Parent, kind: str, problem: str) -> Device:
    """What all of a parent's children have. Its functions among their hardware keep those from other uses."""
    first = parent.members[0]
    attributes = {**first.base.attributes, **attributes_of(first.function), CHILD_KIND: kind}
    attributes.pop("mac", None)
    numa_nodes = {member.base.numa_node for member in parent.members}
    if parent.is_bond:
        # Only what holds for every member is true of the bond.
        for member in parent.members[1:]:
            facts = {**member.base.attributes, **attributes_of(member.function), CHILD_KIND: kind}
            attributes = {name: value for name, value in attributes.items() if facts.get(name) == value}
        attributes.pop("pciAddress", None)
        attributes["interface"] = parent.interface.name
    functions = (Hardware("pci", member.function.address, shareable=True) for member in parent.members)
    return Device(
        "",
        first.base.grant,
        first.base.problem or problem,
        numa_nodes.pop() if len(numa_nodes) == 1 else None,
        attributes,
        hardware=(*functions, *(first.base.hardware or ())),
    )


def _problem(host: Host, held: Held, parent: _Parent, vf_links: ParentLinks) -> str:
    name, first = parent.interface.name, parent.members[0]
    whole = held.attachments.get(first.function.address)
    if whole:
        return f"{first.function} is still in pod {whole.sandbox}"
    if not parent.is_bond:
        problem = vf_links.problem(first.function) or interface_problem(first.function, first.driver or "")
        if problem:
            return problem
    if parent.interface.no_carrier:
        return f"no member of {name} has a carrier: check the cables and the switch"
    if not (host.read_int(f"/sys/class/net/{name}/flags") or 0) & 1:
        return f"{name} is down: run `ip link set {name} up`, at each boot"
    return ""
