"""One entry's scan: the functions that it chooses, less those that must stay, each with its health."""

from collections.abc import Mapping, Sequence
from importlib import import_module

from msgspec.structs import replace

from hardpoint.api.model import Device, DeviceNode, Grant, Hardware, Held, Resource, Scan
from hardpoint.core.limits import MAX_DEVICES
from hardpoint.linux import rdma
from hardpoint.linux.host import Host
from hardpoint.linux.in_use import REMEDY, InUse
from hardpoint.linux.interface_use import HAS_VIRTUAL_FUNCTIONS, netns_problem
from hardpoint.linux.netdev import Interface
from hardpoint.linux.pci import (
    PciFunction,
    functions_with_interfaces,
    interface_problem,
    is_for_user_space,
    may_have_interface,
    pci_function,
    pci_functions,
    virtual_functions,
)
from hardpoint.linux.sriov import ParentLinks
from hardpoint.ports import vf
from hardpoint.ports.network import CHILD_KINDS, Network
from hardpoint.ports.offers import (
    Candidate,
    Variables,
    as_before_the_move,
    attributes_of,
    bond_attributes,
    bond_warnings,
    holders_of,
    left_behind,
    offer,
    under_held_card,
)
from hardpoint.ports.parents import offer_children
from hardpoint.ports.provider import PortProvider
from hardpoint.providers.pci.diagnosis import why_none_is_chosen
from hardpoint.providers.pci.grants import GROUPS, VHOST_NET, Environment, Files, FunctionFiles
from hardpoint.providers.pci.settings import Settings
from hardpoint.providers.selectors import Selector

# The node cannot see what these keys ask for while a pod has the function's interface.
_KEYS_HIDDEN_BY_A_POD = ("linkTypes", "isRdma")
_CONFINED = "RDMA devices work only in the node's network namespace: run `rdma system set netns shared`"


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
        self._matchers = entry.matchers()
        self._holders = holders_of(held)
        self._finder = FunctionFiles(host, follow=not compat)
        self._in_use = InUse(host)
        self._lost: dict[str, str] = {}
        self._warnings: set[str] = set()

    def run(self) -> Scan:
        host, name = self._host, self._name
        # sysfs sends no events, but a function that is made or bound gets an interface or a file.
        host.watch_links()
        host.listdir(rdma.DIRECTORY)

        chosen = self._choose()
        if not chosen:
            why = why_none_is_chosen(self._matchers, pci_functions(host))
            return Scan(missing={name: f"nothing matches: {why}"}, lost=self._lost)
        if self._entry.shares_rdma:
            return self._share(chosen)
        ports = [function for function in chosen if _shows_interface(function)]
        why = netns_problem(host, [ports[0].address, ports[-1].address]) if ports else ""
        if why:
            return Scan(warnings=[f"{name}: no function is offered: {why}"], missing={name: why})
        if self._entry.gives_links:
            # It is loaded now, so that the first pod's start does not wait for it.
            import_module("hardpoint.ports.lending")

        refusals = self._refusals(chosen)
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

    def _refusals(self, chosen: Mapping[PciFunction, Selector]) -> dict[str, str]:
        """By address: the refusals that hold in every mode."""
        refusals = {}
        for function in chosen:
            if why := under_held_card(function, self._holders, self._held):
                refusals[function.address] = why
        return refusals | self._served_by_others(list(chosen))

    def _offer_children(self, chosen: Mapping[PciFunction, Selector], refusals: Mapping[str, str]) -> Scan:
        entry = self._entry
        parents = []
        for function, selector in chosen.items():
            base = self._base_device(function, selector)
            parents.append(Candidate(function, self._name, base, "", refusals.get(function.address, "")))
        offered, left_out = offer_children(self._host, self._held, parents, entry.mode, entry.count)
        return self._result(offered.get(self._name, []), left_out, has_network=False)

    def _share(self, chosen: Mapping[PciFunction, Selector]) -> Scan:
        """Slots on each function's RDMA files. Nothing moves, so the node may go on using the function."""
        refusals = self._refusals(chosen)
        parent_links = ParentLinks()
        devices: list[Device] = []
        left_out = []
        for function, selector in chosen.items():
            if function.address in refusals:
                left_out.append(Candidate(function, self._name, Device(""), None, refusals[function.address]))
                continue
            base = self._base_device(function, selector)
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
        warnings = [*_summary(notable), *sorted(self._warnings), *bond_warnings(self._held, name)]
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
            lost=self._lost,
        )

    def _choose(self) -> dict[PciFunction, Selector]:
        """The functions that match, each with the first selector that it matches."""
        chosen = {}
        for function in self._functions_to_try():
            selector = self._selector_for(function)
            if selector:
                chosen[function] = selector
        return chosen

    def _functions_to_try(self) -> list[PciFunction]:
        """If every selector names its cards, the other cards' functions need not be read."""
        parents = [selector.parents for selector in self._entry.selectors]
        if not all(parents):
            return pci_functions(self._host)
        patterns = [pattern for group in parents for pattern in group]
        addresses = {pattern.name for pattern in patterns if pattern.is_address}
        addresses |= functions_with_interfaces(self._host, (pattern.name for pattern in patterns))
        cards = [pci_function(self._host, address) for address in sorted(addresses)]
        return [function for card in cards if card for function in virtual_functions(card)]

    def _selector_for(self, function: PciFunction) -> Selector | None:
        ignored: tuple[str, ...] = ()
        if self._holders.get(function.address) == self._name:
            ignored = _KEYS_HIDDEN_BY_A_POD if function.driver else (*_KEYS_HIDDEN_BY_A_POD, "drivers")
        for matcher in self._matchers:
            obstacle = matcher.obstacle(function, ignored)
            if obstacle is None:
                return matcher.selector
            if obstacle == "drivers":
                self._lost[function.address] = (
                    f"{function.address} is bound to {function.driver or 'no driver'}: "
                    f"bind it to {' or '.join(matcher.selector.drivers)}"
                )
        return None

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

        base = self._base_device(described, selector)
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

    def _base_device(self, function: PciFunction, selector: Selector) -> Device:
        """What the entry adds to any function: its files, and what is wrong with them."""
        rdma_devices = function.rdma if selector.is_rdma else rdma.RdmaDevices()
        files = self._finder.files_of(function, rdma_devices.files)
        if not (files.nodes or files.problem):
            files = self._lost_files(function, selector)
        nodes = files.nodes + self._vhost_net() if selector.need_vhost_net else files.nodes
        problem = files.problem or self._driver_problem(function, selector, bool(files.nodes))
        problem = problem or self._vf_problem(function)
        # In multus mode, a CNI plugin can move the RDMA device along with the interface.
        stays_on_node = self._entry.gives_links or self._entry.shares_rdma
        if rdma_devices.names and stays_on_node and rdma.is_confined(self._host):
            problem = problem or _CONFINED
        return Device(
            "",
            Grant(nodes, env=self._entry.env),
            problem,
            None if self._entry.exclude_topology else function.numa_node,
            {**_attributes(function, rdma_devices), **bond_attributes(function, self._entry.network)},
            hardware=files.hardware,
        )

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

    def _lost_files(self, function: PciFunction, selector: Selector) -> Files:
        """Pods of a function that has had VFIO expect it. Its group stays listed, so the next scan knows."""
        if selector.drivers or self._entry.moves or self._compat:
            return Files()
        before = self._held.hardware.get((self._name, function.address), ())
        groups = tuple(piece for piece in before if piece.name.startswith(GROUPS))
        if not (groups and function.driver):
            return Files(hardware=groups)
        problem = (
            f"{function} is bound to {function.driver} now, so a pod would get no device file: "
            f"bind it back, or add drivers: [{function.driver}] to its selector"
        )
        return Files(hardware=groups, problem=problem)

    def _needs_interface(self, function: PciFunction, selector: Selector) -> bool:
        if self._entry.moves:
            return True
        if not function.is_network or is_for_user_space(function.driver):
            return False
        # InfiniBand needs no interface, and has none without its ib_ipoib module.
        has_rdma = selector.is_rdma and function.rdma.names
        return not has_rdma or self._host.exists(function.net_directory)

    def _driver_problem(self, function: PciFunction, selector: Selector, has_files: bool) -> str:
        if function.address in self._held.attachments:
            return ""
        if not function.driver:
            return f"{function} is bound to no driver: bind it to {' or '.join(selector.drivers) or 'one'}"
        if has_files or selector.drivers or self._compat or function.is_network or function.interface_names:
            return ""
        return (
            f"{function} is bound to {function.driver}, so a pod would get no device file: "
            f"bind it to vfio-pci, or add drivers: [{function.driver}] to its selector"
        )

    def _vf_problem(self, function: PciFunction) -> str:
        if self._entry.vf is None:
            return ""
        why = vf.obstacle(function)
        # Multus would hand the link to the pod before the parent had these settings.
        if not why and not self._entry.moves and may_have_interface(function.driver):
            why = f"is bound to {function.driver}, with which `vf` needs mode: exclusive"
        return f"{function} {why}" if why else ""

    def _vhost_net(self) -> tuple[DeviceNode, ...]:
        for path in VHOST_NET:
            why = self._host.device_problem(path)
            if why:
                self._warnings.add(f"needVhostNet adds nothing, since {why}: load the vhost_net module")
                return ()
        return tuple(DeviceNode(path) for path in VHOST_NET)


def _shows_interface(function: PciFunction) -> bool:
    return may_have_interface(function.driver) and bool(function.interface_names)


def _attributes(function: PciFunction, rdma_devices: rdma.RdmaDevices) -> dict[str, str | int | bool]:
    attributes: dict[str, str | int | bool] = {
        "vendor": f"{function.vendor:04x}",
        "device": f"{function.device:04x}",
        "class": f"{function.class_code:06x}",
    }
    if function.driver:
        attributes["driver"] = function.driver
    if rdma_devices.names:
        attributes["rdmaDevice"] = ",".join(rdma_devices.names)
    if is_for_user_space(function.driver) and function.iommu_group:
        attributes["iommuGroup"] = int(function.iommu_group)
    if function.parent:
        attributes["pfAddress"] = function.parent.address
        attributes["vfNumber"] = function.vf_number or 0
        for port in function.parent.ports[:1]:
            attributes["pfName"] = port.name
            if port.speed:
                attributes["linkSpeedMbps"] = port.speed
    return attributes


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
