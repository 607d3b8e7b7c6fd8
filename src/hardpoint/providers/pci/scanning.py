"""One entry's look at the host."""

from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from itertools import chain

from hardpoint.api.model import Device, DeviceNode, Grant, Held, Resource, Scan
from hardpoint.linux.guards import HAS_VIRTUAL_FUNCTIONS, netns_problem
from hardpoint.linux.host import Host
from hardpoint.linux.netdev import Interface
from hardpoint.linux.pci import PciFunction, is_for_user_space, may_have_interface, read_interfaces
from hardpoint.ports.network import Network
from hardpoint.ports.provider import (
    Candidate,
    PortProvider,
    Variables,
    as_before_the_move,
    holders_of,
    left_behind,
    offer,
)
from hardpoint.providers.pci.bus import Function, functions, functions_under
from hardpoint.providers.pci.diagnosis import why_none_is_chosen
from hardpoint.providers.pci.files import VHOST_NET, DeviceFiles
from hardpoint.providers.pci.guards import Guards, idle
from hardpoint.providers.pci.rdma import DIRECTORY, Found, Rdma
from hardpoint.providers.pci.selectors import Matcher, Selector
from hardpoint.providers.pci.settings import Settings
from hardpoint.providers.pci.variables import WithInfo

_HIDDEN_BY_A_POD = ("linkTypes", "isRdma")
_NO_RDMA = Found((), ())


class Look:
    def __init__(
        self, entry: Settings, earlier: Mapping[str, PortProvider], follow: bool, host: Host, held: Held
    ) -> None:
        self._entry, self._host, self._held = entry, host, held
        self._name = entry.resource
        self._earlier, self._files = earlier, DeviceFiles(host, follow)
        self._rdma, self._guards = Rdma(host), Guards(host)
        self._holders = holders_of(held)
        self._lost: dict[str, str] = {}
        self._warnings: dict[str, None] = {}

    def scan(self) -> Scan:
        entry, host, name = self._entry, self._host, self._name
        # sysfs sends no events, but a function that is made or bound gets an interface or a file.
        host.watch_links()
        host.listdir(DIRECTORY)
        matchers, parents = entry.matchers(self._rdma), [each.parents for each in entry.selectors]
        present = functions_under(host, chain(*parents)) if all(parents) else functions(host)
        chosen = {each: selector for each in present if (selector := self._choose(each, matchers))}
        if not chosen:
            why = f"nothing matches: {why_none_is_chosen(matchers, list(functions(host)))}"
            return Scan(missing={name: why}, lost=self._lost)
        ports = [each for each in chosen if may_have_interface(each.driver) and each.names]
        if ports and (why := netns_problem(host, [ports[0].address, ports[-1].address])):
            return Scan(warnings=[f"{name}: no function is offered: {why}"], missing={name: why})

        if entry.moves:  # now, so that the first pod's start does not wait for it
            import_module("hardpoint.ports.move")
        refusals = {address: f"is served by {other}" for address, other in self._taken(list(chosen)).items()}
        # A pod that asks for one of a pool must not be given the card, which resets the others.
        refusals |= {each.parent.address: HAS_VIRTUAL_FUNCTIONS for each in chosen if each.parent}
        unused = idle(host, ports)
        candidates = [
            self._candidate(each, selector, refusals.get(each.address, ""), each.address in unused)
            for each, selector in chosen.items()
        ]
        offered, left_out = offer(host, self._held, candidates, entry.moves)
        devices, reasons = offered.get(name, []), list(_summary(left_out))
        # To choose a card by its vendor is to choose the parent too, and nothing is wrong with that.
        notable = _summary([each for each in left_out if not (devices and each.function.num_vfs)])
        stranded = () if entry.moves else self._held.attachments.values()
        warnings = [*notable, *self._warnings, *(left_behind(it) for it in stranded if it.resource == name)]
        network = (entry.network or Network()) if entry.moves else None
        resource = Resource(
            name,
            devices,
            WithInfo(Variables(name, network), entry.extra),
            entry.old_sockets,
            attached=entry.moves,
            for_multus=not entry.moves and any(each.is_network for each in chosen),
        )
        return Scan(
            [resource] if devices or name in self._holders.values() else [],
            warnings=[f"{name}: {each}" for each in warnings],
            missing={} if devices else {name: "; ".join(reasons)},
            withdrawn={
                it.function.address: f"{it.function} is not offered: it {it.refusal}" for it in left_out
            },
            lost=self._lost,
        )

    def _choose(self, function: Function, matchers: Sequence[Matcher]) -> Selector | None:
        ours = self._holders.get(function.address) == self._name
        excused = (*_HIDDEN_BY_A_POD, *(() if function.driver else ("drivers",))) if ours else ()
        for matcher in matchers:
            if (key := matcher.obstacle(function, excused)) is None:
                return matcher.selector
            if key == "drivers":
                self._lost[function.address] = (
                    f"{function.address} is bound to {function.driver or 'no driver'}: "
                    f"bind it to {' or '.join(matcher.selector.drivers)}"
                )
        return None

    def _taken(self, chosen: Sequence[Function]) -> dict[str, str]:
        """By address: the first of the earlier providers that serves it."""
        taken: dict[str, str] = {}
        for key, other in reversed(list(self._earlier.items())):
            if isinstance(other, Settings):
                for matcher in other.matchers(self._rdma):
                    taken |= {each.address: other.resource for each in chosen if matcher.matches(each)}
            else:
                taken |= dict.fromkeys(other.served(self._host, self._held), key)
        return taken

    def _candidate(self, function: Function, selector: Selector, refusal: str, unused: bool) -> Candidate:
        entry, parent = self._entry, function.parent
        described = self._describe(function, unused)
        if refusal := refusal or self._guards.refusal(function):
            return Candidate(described, self._name, Device(""), None, refusal, idle=True)

        rdma = self._rdma.of(function) if selector.is_rdma else _NO_RDMA
        nodes, hardware, problem = self._files.of(function, rdma.files)
        if selector.need_vhost_net:
            nodes += self._vhost_net()
        if not function.driver and function.address not in self._held.attachments:
            problem = (
                f"{described} is bound to no driver: bind it to {' or '.join(selector.drivers) or 'one'}"
            )
        elif parent and parent.uplink.no_carrier:
            problem = problem or (
                f"the parent of {function.address}, {parent.uplink.name}, has no carrier: "
                "check the cable and the switch"
            )
        # InfiniBand needs no interface, and has none without its ib_ipoib module.
        bare = is_for_user_space(function.driver) or (
            rdma.names and not self._host.exists(f"{function.at}/net")
        )
        is_port = entry.moves or (function.is_network and not bare)
        numa = None if entry.exclude_topology else described.numa_node
        base = Device("", Grant(nodes), problem, numa, _attributes(function, rdma), hardware=hardware)
        # An accelerator's parent can have an entry of its own, for the pod that sets it up.
        unguarded = unused or not (function.is_network or described.interfaces)
        return Candidate(described, self._name, base, "" if is_port else None, idle=unguarded)

    def _describe(self, function: Function, unused: bool) -> PciFunction:
        host, parent, model = self._host, function.parent, function.model
        interfaces: tuple[Interface, ...] = ()
        if unused and parent:
            name = function.names[0]  # the kernel refuses to read the carrier of one that is down
            interfaces = (Interface(name, no_carrier=function.read(f"net/{name}/carrier") == "0"),)
        elif may_have_interface(function.driver) and function.names:
            interfaces = read_interfaces(host, function.address)
        described = PciFunction(
            function.address,
            int(model.vendor or "0", 16),
            int(model.device or "0", 16),
            int(model.class_code or "0", 16),
            function.driver,
            *function.place,
            interfaces,
            function.num_vfs,
            parent.address if parent else "",
            function.vf_number,
        )
        if function.address not in self._holders and function.address not in self._held.attachments:
            return described
        return as_before_the_move(host, described, self._held, not self._entry.moves)

    def _vhost_net(self) -> tuple[DeviceNode, ...]:
        if why := next(filter(None, map(self._host.device_problem, VHOST_NET)), ""):
            self._warnings[f"needVhostNet adds nothing, since {why}: load the vhost_net module"] = None
            return ()
        return tuple(map(DeviceNode, VHOST_NET))


def _attributes(function: Function, rdma: Found) -> dict[str, str | int | bool]:
    model = function.model
    known: dict[str, str | int | bool] = {
        "vendor": model.vendor,
        "device": model.device,
        "class": model.class_code,
    }
    if function.driver:
        known["driver"] = function.driver
    if rdma.names:
        known["rdmaDevice"] = ",".join(rdma.names)
    if is_for_user_space(function.driver) and function.iommu_group:
        known["iommuGroup"] = int(function.iommu_group)
    if parent := function.parent:
        known |= {"pfAddress": parent.address, "vfNumber": function.vf_number or 0}
        if parent.uplink.name:
            known["pfName"] = parent.uplink.name
        if parent.uplink.speed:
            known["linkSpeedMbps"] = parent.uplink.speed
    return known


def _summary(left_out: Sequence[Candidate]) -> Iterator[str]:
    """One line for each reason."""
    by_reason: dict[str, list[PciFunction]] = {}
    for each in left_out:
        by_reason.setdefault(each.refusal, []).append(each.function)
    for reason, (first, *more) in by_reason.items():
        if more:
            yield f"{first} and {len(more)} more are not offered: each {reason}"
        else:
            yield f"{first} is not offered: it {reason}"
