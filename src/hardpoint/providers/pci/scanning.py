"""One entry's scan: the functions that it chooses, less those that must stay, each with its health."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hardpoint.api.model import Device, Hardware, Held, Resource, Scan
from hardpoint.core.limits import MAX_DEVICES
from hardpoint.linux import rdma
from hardpoint.linux.host import Host
from hardpoint.linux.in_use import REMEDY, InUse
from hardpoint.linux.interface_use import HAS_VIRTUAL_FUNCTIONS
from hardpoint.linux.netdev import Interface
from hardpoint.linux.pci import (
    PciFunction,
    interface_problem,
    is_for_user_space,
    may_have_interface,
    pci_functions,
)
from hardpoint.linux.proc_net import netns_problem
from hardpoint.linux.sriov import ParentLinks
from hardpoint.ports.names import Variables
from hardpoint.ports.network import CHILD_KINDS, Network
from hardpoint.ports.offers import (
    Candidate,
    as_before_the_move,
    attributes_of,
    bond_warnings,
    holders_of,
    left_behind,
    offer,
    under_held_card,
)
from hardpoint.ports.parents import offer_children
from hardpoint.ports.provider import PortProvider
from hardpoint.providers.pci.choice import Choice
from hardpoint.providers.pci.devices import BaseDevices
from hardpoint.providers.pci.diagnosis import why_none_is_chosen
from hardpoint.providers.pci.settings import Settings
from hardpoint.providers.pci.variables import Environment
from hardpoint.providers.selectors import Selector


class EntryScan:
    def __init__(
        self, entry: Settings, earlier: Mapping[str, PortProvider], compat: bool, host: Host, held: Held
    ) -> None:
        """`earlier` are the providers that have the first choice of functions, by their keys."""
        self._entry = entry
        self._earlier = earlier
        self._compat = compat
        self._host = host
        self._held = held
        self._name = entry.resource
        self._holders = holders_of(held)
        self._choice = Choice(entry, host, held)
        self._bases = BaseDevices(entry, compat, host, held)
        self._in_use = InUse(host)

    def run(self) -> Scan:
        host, name = self._host, self._name
        # A function that is made or bound gets its interface or its files after its own uevent.
        host.watch_links()
        host.listdir(rdma.DIRECTORY)

        chosen = self._choice.functions()
        if not chosen:
            why = why_none_is_chosen(self._choice.matchers, pci_functions(host))
            return Scan(missing={name: f"nothing matches: {why}"}, lost=self._choice.lost)
        if self._entry.shares_rdma:
            return self._share(chosen)
        ports = [function for function in chosen if _shows_interface(function)]
        why = netns_problem(host, [ports[0].address, ports[-1].address]) if ports else ""
        if why:
            return Scan(warnings=[f"{name}: no function is offered: {why}"], missing={name: why})

        refusals = self._served_by_others(list(chosen))
        if self._entry.mode in CHILD_KINDS:
            return self._offer_children(chosen, refusals)
        # A pod that asks for one of a pool must not be given the card, which resets the others.
        refusals |= {function.physfn: HAS_VIRTUAL_FUNCTIONS for function in chosen if function.parent}
        candidates = [
            self._candidate(function, selector, refusals.get(function.address, ""))
            for function, selector in chosen.items()
        ]
        offered, left_out = offer(host, self._held, candidates, self._entry.moves)
        has_network = any(function.is_network for function in chosen)
        return self._result(offered.get(name, []), left_out, has_network)

    def _offer_children(self, chosen: Mapping[PciFunction, Selector], refusals: Mapping[str, str]) -> Scan:
        entry = self._entry
        parents = []
        for function, selector in chosen.items():
            base = self._bases.of(function, selector)
            parents.append(Candidate(function, self._name, base, "", refusals.get(function.address, "")))
        offered, left_out = offer_children(self._host, self._held, parents, entry.mode, entry.count)
        return self._result(offered.get(self._name, []), left_out, has_network=False)

    def _share(self, chosen: Mapping[PciFunction, Selector]) -> Scan:
        """Slots on each function's RDMA files. Nothing moves, so the node may go on using the function."""
        refusals = self._served_by_others(list(chosen))
        parent_links = ParentLinks()
        devices: list[Device] = []
        left_out = []
        for function, selector in chosen.items():
            refusal = refusals.get(function.address) or under_held_card(function, self._holders, self._held)
            if refusal:
                left_out.append(Candidate(function, self._name, Device(""), None, refusal))
                continue
            base = self._bases.of(function, selector)
            no_carrier = function.ports and all(port.no_carrier for port in function.ports)
            slot = replace(
                base,
                problem=base.problem
                or parent_links.problem(function)
                or (interface_problem(function, "") if no_carrier else ""),
                attributes={**base.attributes, **attributes_of(function)},
                hardware=(Hardware("pci", function.address, shareable=True), *(base.hardware or ())),
            )
            if len(devices) <= MAX_DEVICES:  # The agent refuses a longer list.
                numbers = range(self._entry.count or 1)
                devices += [replace(slot, id=f"{function.address}-{number}") for number in numbers]
        return self._result(devices, left_out, has_network=False)

    def _result(self, devices: Sequence[Device], left_out: Sequence[Candidate], has_network: bool) -> Scan:
        entry, name = self._entry, self._name
        network = (entry.network or Network()) if entry.gives_links else None
        resource = Resource(
            name,
            devices,
            Environment(Variables(name, network), entry.info_by_address, for_kubevirt=not self._compat),
            entry.old_sockets,
            attached=entry.attaches,
            for_multus=has_network and not entry.moves,
        )
        # To choose a card by its vendor is to choose the parent too, and nothing is wrong with that.
        notable = [candidate for candidate in left_out if not (devices and candidate.function.num_vfs)]
        warnings = [
            *_summary(notable),
            *sorted(self._bases.warnings),
            *bond_warnings(self._host, self._held, name),
        ]
        if not entry.attaches:
            attachments = self._held.attachments.values()
            warnings += [left_behind(attachment) for attachment in attachments if attachment.resource == name]
        return Scan(
            [resource] if devices or name in self._holders.values() else [],
            warnings=[f"{name}: {warning}" for warning in warnings],
            missing={} if devices else {name: "; ".join(_summary(left_out))},
            withdrawn={
                candidate.function.address: f"{candidate.function} is not offered: it {candidate.refusal}"
                for candidate in left_out
            },
            lost=self._choice.lost,
        )

    def _served_by_others(self, chosen: Sequence[PciFunction]) -> dict[str, str]:
        """A refusal for each function that an earlier provider has, by address."""
        refusals: dict[str, str] = {}
        for key, provider in self._earlier.items():
            if isinstance(provider, Settings):
                owner, addresses = provider.resource, provider.addresses_among(chosen)
            else:
                owner, addresses = key, set(provider.served(self._host, self._held))
            for address in addresses:
                refusals.setdefault(address, f"is served by {owner}")
        return refusals

    def _candidate(self, function: PciFunction, selector: Selector, refusal: str) -> Candidate:
        described = self._as_offered(function)
        refusal = refusal or self._needed_by_node(function)
        if refusal:
            return Candidate(described, self._name, Device(""), None, refusal)

        base = self._bases.of(described, selector)
        driver = "" if self._needs_interface(function, selector) else None
        return Candidate(described, self._name, base, driver)

    def _needed_by_node(self, function: PciFunction) -> str:
        if self._entry.moves and function.rdma.soft and function.rdma.names:
            remedy = "to share that, set count in place of mode"
            return (
                f"carries the soft RDMA device {function.rdma.names[0]}, which a move would destroy; {remedy}"
            )
        use = "" if self._entry.allow_in_use else self._in_use.behind_function(function)
        return f"holds {use}; {REMEDY}" if use else ""

    def _as_offered(self, function: PciFunction) -> PciFunction:
        """The function with the interface that its holder gets."""
        if function.parent and len(function.interface_names) == 1:
            # Only its carrier matters, which saves five reads. The kernel refuses this one for a link that
            # is down.
            name = function.interface_names[0]
            no_carrier = function.read(f"net/{name}/carrier") == "0"
            function = function.with_interfaces(Interface(name, no_carrier=no_carrier))
        if function.address in self._holders or function.address in self._held.attachments:
            return as_before_the_move(self._host, function, self._held, not self._entry.moves)
        return function

    def _needs_interface(self, function: PciFunction, selector: Selector) -> bool:
        if self._entry.moves:
            return True
        if not function.is_network or is_for_user_space(function.driver):
            return False
        # InfiniBand needs no interface, and has none without its ib_ipoib module.
        has_rdma = selector.is_rdma and function.rdma.names
        return not has_rdma or self._host.exists(function.net_directory)


def _shows_interface(function: PciFunction) -> bool:
    return may_have_interface(function.driver) and bool(function.interface_names)


def _summary(left_out: Sequence[Candidate]) -> list[str]:
    """One line for each reason."""
    by_reason: dict[str, list[PciFunction]] = {}
    for candidate in left_out:
        by_reason.setdefault(candidate.refusal, []).append(candidate.function)
    lines = []
    for reason, (first, *others) in by_reason.items():
        if others:
            lines.append(f"{first} and {len(others)} more are not offered: each {reason}")
        else:
            lines.append(f"{first} is not offered: it {reason}")
    return lines
