"""Offers whole PCI functions to pods, whatever their vendor. A device's ID is its PCI address."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hardpoint.api.model import Attachment, Device, DeviceNode, Hardware, Held
from hardpoint.linux.host import Host, poll
from hardpoint.linux.interface_use import used_by_node
from hardpoint.linux.netdev import Interface
from hardpoint.linux.pci import (
    DEVICES,
    PciFunction,
    has_interface_away,
    interface_problem,
    may_have_interface,
)
from hardpoint.linux.sriov import ParentLinks
from hardpoint.ports.network import Network
from hardpoint.ports.vf_lending import has_link

_ONE_CLOCK_TO_A_CARD = ("sfc", "ice")  # drivers


class Candidate(NamedTuple):
    """A function that a provider would like to offer."""

    function: PciFunction  # from `as_before_the_move`
    resource: str
    base: Device  # what the provider adds: files, a problem, attributes and other hardware
    driver: str | None  # the network driver that it should have, or empty. None: it needs no interface
    refusal: str = ""  # the provider's own reason to leave it out: "holds a mounted disk"


class Offered(NamedTuple):
    devices: dict[str, list[Device]]  # by resource
    left_out: list[Candidate]  # each with its `refusal`


def as_before_the_move(host: Host, function: PciFunction, held: Held, multus: bool) -> PciFunction:
    """sysfs shows nothing of a port in a pod, and whatever the pod left on one that has just come back."""
    attachment = held.attachments.get(function.address)
    if attachment and has_link(attachment):
        saved = attachment.saved
        return function.with_interfaces(Interface(saved["name"], saved.get("mac", ""), saved["speed"]))
    # Multus leaves no record. What it has left on the node is the function's other interface.
    is_with_multus = multus and is_held(function.address, held)
    if is_with_multus and function.interface_names and has_interface_away(host, function):
        return function.with_interfaces()
    return function


def is_held(address: str, held: Held) -> bool:
    return any(device_id == address for _, device_id in held.devices)


def holders_of(held: Held) -> dict[str, str]:
    """The resource that each device is held as, by ID."""
    return {device_id: resource for resource, device_id in sorted(held.devices)}


def offer(host: Host, held: Held, candidates: Sequence[Candidate], moved: bool) -> Offered:
    """Makes devices of those that the node can do without. `moved`: by hardpoint, and not by Multus."""
    on_node = [candidate.function for candidate in candidates if _is_port_on_node(candidate, held)]
    uses = used_by_node(host, on_node, held.lifelines)
    holders = holders_of(held)
    parent_links = ParentLinks()
    offered = Offered({}, [])
    for candidate in candidates:
        function = candidate.function
        refusal = candidate.refusal or uses.get(function.address) or under_held_card(function, holders, held)
        if refusal:
            offered.left_out.append(candidate._replace(refusal=refusal))
            continue
        holder = holders.get(function.address)
        is_bonded = _is_bonded(held.attachments.get(function.address))
        link_problem = "" if is_bonded else parent_links.problem(function)  # A bond is judged in its pod.
        problem = link_problem or _problem(candidate, held, holder, moved)
        clock = clock_of(host, function) if moved else ()
        offered.devices.setdefault(candidate.resource, []).append(_device(candidate, problem, clock))
    return offered


def attributes_of(function: PciFunction) -> dict[str, str | int | bool]:
    known: dict[str, str | int | bool] = {
        "pciAddress": function.address,
        "resource.kubernetes.io/pcieRoot": function.pcie_root,
    }
    if function.interfaces:
        known["interface"] = function.interfaces[0].name
        known["linkSpeedMbps"] = function.interfaces[0].speed
    return {name: value for name, value in known.items() if value}


def left_behind(attachment: Attachment) -> str:
    return (
        f"{attachment.id} was moved into pod {attachment.sandbox}, and only an agent with exclusive mode's "
        "privileges can return it: set that mode again until the pod has gone"
    )


def bond_attributes(function: PciFunction, network: Network | None) -> dict[str, str]:
    """What two members of a bond had better not share. The kubelet's choice goes by these."""
    if not (network and network.bond):
        return {}
    port = function.physfn or function.address
    return {"bondCard": port.rpartition(".")[0], "bondPort": port}


def _is_bonded(attachment: Attachment | None) -> bool:
    saved = attachment.saved if attachment else None
    return isinstance(saved, dict) and bool((saved.get("pod") or {}).get("bond"))


def bond_warnings(host: Host, held: Held, resource: str) -> list[str]:
    """A bond that has lost a member still works, so that is no fault of the device."""
    members = [
        attachment
        for attachment in held.attachments.values()
        if attachment.resource == resource and _is_bonded(attachment)
    ]
    if not members:
        return []
    from hardpoint.ports import lending

    warnings = [poll(host, functools.partial(lending.bond_warning, member)) for member in members]
    return [warning for warning in warnings if warning]


def clock_of(host: Host, function: PciFunction) -> tuple[DeviceNode, ...]:
    """Its PTP clock, if it has one. A clock that serves other ports too can only be read."""
    is_shared = function.driver in _ONE_CLOCK_TO_A_CARD and not function.physfn
    names = host.listdir(f"{DEVICES}/{function.address}/ptp")
    if is_shared and not names:
        of_the_card = host.glob(f"{DEVICES}/{function.address[:-1]}?/ptp/*")
        names = [path.rpartition("/")[2] for path in of_the_card]
    if len(names) != 1 or not host.is_device(f"/dev/{names[0]}"):
        return ()
    # A rebind may give its number to another port's clock.
    return (DeviceNode(f"/dev/{names[0]}", permissions="r" if is_shared else "rw", moves=True),)


def _is_port_on_node(candidate: Candidate, held: Held) -> bool:
    """An accelerator is none, so its parent can have an entry of its own, for the pod that sets it up."""
    function = candidate.function
    is_port = function.is_network or bool(function.interface_names)
    return is_port and not candidate.refusal and function.address not in held.attachments


def under_held_card(function: PciFunction, holders: Mapping[str, str], held: Held) -> str:
    """An accelerator's parent is meant to be held, by the pod that sets it up."""
    card = function.physfn
    if function.is_network and (card in holders or card in held.attachments):
        return f"belongs to {card}, whose pod can change its VLAN and its MAC"
    return ""


def _problem(candidate: Candidate, held: Held, holder: str | None, moved: bool) -> str:
    """`holder` is the resource that a pod holds it as."""
    function = candidate.function
    if holder not in (None, candidate.resource):
        return f"a pod still holds {function} as {holder}"
    attachment = held.attachments.get(function.address)
    if attachment and attachment.problem:
        return attachment.problem
    # Multus leaves no record, so only the kubelet knows of its pods.
    may_be_in_pod = bool(holder) or not (moved or held.known)
    is_away = may_be_in_pod and not function.interfaces and may_have_interface(function.driver)
    if is_away or candidate.driver is None:
        return ""
    return interface_problem(function, candidate.driver)


def _device(candidate: Candidate, problem: str, clock: tuple[DeviceNode, ...]) -> Device:
    function, base = candidate.function, candidate.base
    return Device(
        function.address,
        replace(base.grant, nodes=(*base.grant.nodes, *clock)) if clock else base.grant,
        base.problem or problem,
        base.numa_node,
        {**base.attributes, **attributes_of(function)},
        exclusive=True,
        hardware=(Hardware("pci", function.address), *(base.hardware or ())),
    )
