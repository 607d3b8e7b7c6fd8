"""Whole PCI functions in pods, of any vendor: offering them, and moving ports. The ID is the PCI address."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import msgspec
from msgspec.structs import replace

from hardpoint.api.model import (
    DRA_DRIVER,
    Attachment,
    Device,
    DeviceNode,
    Hardware,
    Held,
    NetworkData,
    Sandbox,
)
from hardpoint.api.provider import Provider
from hardpoint.linux.guards import used_by_node
from hardpoint.linux.host import Host, cni_bin_dir_of
from hardpoint.linux.netdev import Interface, spare_name
from hardpoint.linux.pci import (
    DEVICES,
    PciFunction,
    has_interface_away,
    interface_problem,
    may_have_interface,
)
from hardpoint.linux.sriov import ParentLinks
from hardpoint.ports.network import Network, PortConfig, PortNetwork, link_name, resolve

if TYPE_CHECKING:
    from hardpoint.ports.duplicates import Holder
    from hardpoint.ports.saved_link import SavedLink

_ONE_CLOCK_TO_A_CARD = ("sfc", "ice")  # drivers
_CLOCK = re.compile(r"/dev/ptp[0-9]+")


class Candidate(NamedTuple):
    """A function that a provider would like to offer."""

    function: PciFunction  # from `as_before_the_move`
    resource: str
    base: Device  # what the provider adds: files, a problem, attributes and other hardware
    driver: str | None  # the network driver that it should have, or empty. None: it needs no interface
    refusal: str = ""  # the provider's own reason to leave it out: "holds a mounted disk"
    idle: bool = False  # the node is known not to use its interface


class Offered(NamedTuple):
    devices: dict[str, list[Device]]  # by resource
    left_out: list[Candidate]  # each with its `refusal`


class Variables(msgspec.Struct, frozen=True):
    """A `Resource.environment`. Each variable has one item for each of the container's functions."""

    resource: str
    network: Network | None  # None if hardpoint moves nothing
    driver: str = ""  # for devices that have no such attribute

    def __call__(self, devices: Sequence[Device]) -> Mapping[str, str]:
        found = {"PCIDEVICE": [device.id for device in devices], "NETDEVICE": [], "PTPDEVICE": []}
        for device in devices if self.network is not None else ():
            network = resolve(self.network or Network(), port_configs(device))
            driver = str(device.attributes.get("driver", self.driver))
            clocks = (node.target for node in device.grant.nodes if _CLOCK.fullmatch(node.target))
            found["NETDEVICE"].append(link_name(name_in_pod(device, driver, network), network.vlan))
            found["PTPDEVICE"].append(next(clocks, ""))
        suffix = variable_suffix(self.resource)
        return {f"{kind}_{suffix}": ",".join(items) for kind, items in found.items() if any(items)}


class Wanted(NamedTuple):
    device: Device
    driver: str  # the one that its function should have
    network: PortNetwork


class PortProvider(Provider, frozen=True):
    """Its `attach` calls `attach_ports`, and the other hooks come with it."""

    check_seconds = 0.5
    driver: ClassVar[str] = ""  # for a record that names none

    def served(self, host: Host, held: Held) -> Collection[str]:
        """The addresses of the functions that it gives to pods whole, which `pci` entries leave to it."""
        return ()

    @classmethod
    def release(cls, host: Host, attachment: Attachment) -> None:
        from hardpoint.ports.move import move_out

        saved, sandbox = _saved(attachment), attachment.sandbox
        driver = saved.pod.driver if saved.pod else cls.driver
        move_out(host, attachment.id, driver, saved, sandbox.netns, sandbox.netns_inode)

    @classmethod
    def release_after_reboot(cls, host: Host, attachment: Attachment) -> None:
        from hardpoint.ports.move import release_addresses

        release_addresses(attachment.id, _saved(attachment))

    @classmethod
    def check_attachment(cls, host: Host, attachment: Attachment) -> str:
        from hardpoint.ports.held_link import Fault, fault

        saved, sandbox = _saved(attachment), attachment.sandbox
        port, pod = f"{attachment.id} ({saved.name})", f"{sandbox.namespace}/{sandbox.pod}"
        match fault(attachment.id, saved, sandbox.netns, sandbox.netns_inode):
            case Fault.LEFT:
                return (
                    f"{port} is no longer in pod {pod}, as after its driver is unbound: "
                    "restart the container, or create the pod again"
                )
            case Fault.NO_CARRIER:
                return f"{port} has no carrier in pod {pod}: check the cable and the switch"
        return ""


def as_before_the_move(host: Host, function: PciFunction, held: Held, multus: bool) -> PciFunction:
    """sysfs shows nothing of a port in a pod, and whatever the pod left on one that has just come back."""
    if attachment := held.attachments.get(function.address):
        saved = attachment.saved
        return function.with_interfaces(Interface(saved["name"], saved.get("mac", ""), saved["speed"]))
    # Multus leaves no record. What it has left on the node is the function's other interface.
    if (
        multus
        and function.interfaces
        and is_held(function.address, held)
        and has_interface_away(host, function)
    ):
        return function.with_interfaces()
    return function


def is_held(address: str, held: Held) -> bool:
    return any(id == address for _, id in held.devices)


def holders_of(held: Held) -> dict[str, str]:
    """By ID: the resource that it is held as."""
    return {id: resource for resource, id in sorted(held.devices)}


def offer(host: Host, held: Held, candidates: Sequence[Candidate], moved: bool) -> Offered:
    """Makes devices of those that the node can do without. `moved`: by hardpoint, and not by Multus."""
    on_node = [
        each.function for each in candidates if not (each.idle or each.function.address in held.attachments)
    ]
    staying = used_by_node(host, on_node, held.lifelines) if on_node else {}
    holders, offered = holders_of(held), Offered({}, [])
    parent_links = ParentLinks()
    for each in candidates:
        function, base = each.function, each.base
        if why := each.refusal or staying.get(function.address) or _under_held_card(function, holders, held):
            offered.left_out.append(each._replace(refusal=why))
            continue
        holder = holders.get(function.address)
        if holder in (None, each.resource):
            # Multus leaves no record, so only the kubelet knows of its pods.
            problem = _problem(each, held, in_pod=bool(holder) or not (moved or held.known))
        else:
            problem = f"a pod still holds {function} as {holder}"
        clock = clock_of(host, function) if moved else ()
        offered.devices.setdefault(each.resource, []).append(
            Device(
                function.address,
                replace(base.grant, nodes=(*base.grant.nodes, *clock)) if clock else base.grant,
                base.problem or parent_links.problem(function) or problem,
                base.numa_node,
                {**base.attributes, **attributes_of(function)},
                exclusive=True,
                hardware=(Hardware("pci", function.address), *(base.hardware or ())),
            )
        )
    return offered


def _under_held_card(function: PciFunction, holders: Mapping[str, str], held: Held) -> str:
    """An accelerator's parent is meant to be held, by the pod that sets it up."""
    card = function.physfn
    if function.is_network and (card in holders or card in held.attachments):
        return f"belongs to {card}, whose pod can change its VLAN and its MAC"
    return ""


def _problem(candidate: Candidate, held: Held, in_pod: bool) -> str:
    function = candidate.function
    if (attachment := held.attachments.get(function.address)) and attachment.problem:
        return attachment.problem
    away = in_pod and not function.interfaces and may_have_interface(function.driver)
    return "" if away or candidate.driver is None else interface_problem(function, candidate.driver)


def attributes_of(function: PciFunction) -> dict[str, str | int | bool]:
    known: dict[str, str | int | bool] = {
        "pciAddress": function.address,
        "resource.kubernetes.io/pcieRoot": function.pcie_root,
    }
    for interface in function.interfaces[:1]:
        known |= {"interface": interface.name, "linkSpeedMbps": interface.speed}
    return {name: value for name, value in known.items() if value}


def left_behind(attachment: Attachment) -> str:
    pod = f"{attachment.sandbox.namespace}/{attachment.sandbox.pod}"
    return (
        f"{attachment.id} was moved into pod {pod}, and only an agent with exclusive mode's "
        "privileges can return it: set that mode again until the pod has gone"
    )


def attach_ports(
    host: Host,
    held: Held,
    ports: Sequence[Wanted],
    sandbox: Sandbox,
    save: Callable[[Device, Any], None],
    wait: bool = True,
) -> dict[str, NetworkData]:
    """As `Provider.attach`. A port that has a record keeps the network in it. `wait` is for the carrier."""
    from hardpoint.ports.move import Move, Target, move_in

    records = [held.attachments[each.device.id] for each in ports if each.device.id in held.attachments]
    if any(each.claim and each.problem for each in records):
        # Its containers run on, so a port that is still there stays as they have set it up.
        there = {each.id for each in records if not _has_left(each)}
        if not (ports := [each for each in ports if each.device.id not in there]):
            return {}
    devices = {each.device.id: each.device for each in ports}
    moves = [
        Move(
            device.id,
            driver,
            name_in_pod(device, driver, network),
            network,
            _saved(held.attachments[device.id]) if device.id in held.attachments else None,
        )
        for device, driver, network in ports
    ]
    target = Target(
        sandbox.id, sandbox.namespace, sandbox.pod, sandbox.uid, sandbox.netns, sandbox.netns_inode
    )
    arrived = move_in(
        host,
        moves,
        target,
        held.lifelines,
        dict(_holders(held)),
        cni_bin_dir_of(host),
        lambda id, saved: save(devices[id], saved),
        wait,
    )
    return {id: NetworkData(*each) for id, each in arrived.items()}


def port_configs(device: Device) -> list[PortConfig]:
    """From its class and its claim. Raises ValueError, which names the key."""
    configs = []
    for parameters in device.parameters:
        keys = dict(parameters) if isinstance(parameters, Mapping) else {}
        for key, wanted in {"apiVersion": f"{DRA_DRIVER}/v1", "kind": "PortConfig"}.items():
            if keys.pop(key, None) != wanted:
                raise ValueError(f"{key}: write {wanted}")
        configs.append(msgspec.convert(keys, PortConfig, strict=False))
    return configs


def check_claim(ports: Sequence[tuple[Device, Network]]) -> None:
    """As `Provider.check_parameters`, given each port's pool's network."""
    owners: dict[tuple[str, str], str] = {}
    for device, network in ports:
        resolved = resolve(network, port_configs(device))
        addresses = [("addresses", each.partition("/")[0]) for each in resolved.addresses]
        named = any(each.name for each in port_configs(device))
        for key, value in [*addresses, *([("name", resolved.name or "")] if named else [])]:
            if owners.setdefault((key, value), device.id) != device.id:
                raise ValueError(
                    f"{key}: two ports would have {value}; ask for each port in a request of its own, "
                    "and name that in the config's `requests`"
                )


def name_in_pod(device: Device, driver: str, network: Network) -> str:
    """Settled in advance, since the container's variables are. CNI plugins take eth0 and net<N>."""
    name = str(device.attributes.get("interface", ""))
    return network.name or (spare_name(driver, device.id) if re.fullmatch(r"eth0|net[0-9]+|", name) else name)


def variable_suffix(resource: str) -> str:
    return re.sub(r"[^A-Z0-9]", "_", resource.upper())


def clock_of(host: Host, function: PciFunction) -> tuple[DeviceNode, ...]:
    """Its PTP clock, if it has one. A clock that serves other ports too can only be read."""
    shared = function.driver in _ONE_CLOCK_TO_A_CARD and not function.physfn
    names = host.listdir(f"{DEVICES}/{function.address}/ptp")
    if shared and not names:
        names = [path.rpartition("/")[2] for path in host.glob(f"{DEVICES}/{function.address[:-1]}?/ptp/*")]
    if len(names) != 1 or not host.is_device(path := f"/dev/{names[0]}"):
        return ()
    # A rebind may give its number to another port's clock.
    return (DeviceNode(path, permissions="r" if shared else "rw", moves=True),)


def _saved(attachment: Attachment) -> "SavedLink":
    from hardpoint.ports.saved_link import SavedLink

    return msgspec.convert(attachment.saved, SavedLink)


def _has_left(attachment: Attachment) -> bool:
    from hardpoint.ports.held_link import Fault, fault

    sandbox = attachment.sandbox
    return fault(attachment.id, _saved(attachment), sandbox.netns, sandbox.netns_inode) is Fault.LEFT


def _holders(held: Held) -> Iterator[tuple[str, "Holder"]]:
    from hardpoint.ports.duplicates import Holder

    for id, each in held.attachments.items():
        with contextlib.suppress(msgspec.ValidationError):  # another kind of device
            yield id, Holder(f"{each.sandbox.namespace}/{each.sandbox.pod}", _saved(each).reserved)
