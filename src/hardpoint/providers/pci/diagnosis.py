"""What doctor says of an entry."""

from collections.abc import Iterator, Sequence

from hardpoint.api.model import Finding
from hardpoint.linux.host import Host
from hardpoint.linux.in_use import InUse
from hardpoint.linux.pci import DEVICES, Model, PciFunction, is_vfio, may_have_interface, pci_functions
from hardpoint.providers.pci.files import GROUPS, IOMMU_REMEDY, is_unprotected, others_in_group
from hardpoint.providers.pci.settings import Settings
from hardpoint.providers.selectors import Matcher

_KEYS_UNKNOWN_UNTIL_MADE = ("pciAddresses", "drivers", "acpiIndexes", "isRdma")
_KEYS_THAT_NAME_A_CARD = ("vendors", "devices", "pfNames", "rootDevices")
# A key weighs more, the more it says of what a function is.
_WEIGHTS = {"drivers": 0, "isRdma": 0, "linkTypes": 0, "deviceType": 1, "vendors": 3}
_USUAL_WEIGHT = 2

Advice = tuple[str, str]  # A cause and its remedy.


def findings(entry: Settings, host: Host) -> Iterator[Finding]:
    present = pci_functions(host)
    addresses = entry.addresses_among(present)
    chosen = [function for function in present if function.address in addresses]
    for cause, remedy in (
        *_unmatched(entry.matchers(), present, chosen),
        *_iommu_off(entry, host, chosen),
        *_shared_groups(host, chosen),
        *_without_files(host, chosen),
        *_unmoved(entry, chosen),
    ):
        yield Finding("warning", entry.resource, cause, remedy)


def why_none_is_chosen(matchers: Sequence[Matcher], present: Sequence[PciFunction]) -> str:
    nearest = _why_nothing_matches(matchers[0], present)
    cards = [str(card) for card in present if _missing_vfs(card, matchers)]
    return f"there is no virtual function on {', '.join(cards)}; {nearest}" if cards else nearest


def _unmatched(
    matchers: Sequence[Matcher], present: Sequence[PciFunction], chosen: Sequence[PciFunction]
) -> Iterator[Advice]:
    """Selectors that match nothing, and cards whose virtual functions a selector waits for."""
    waiting = []
    for number, matcher in enumerate(matchers):
        has_match = any(matcher.matches(function) for function in present)
        if not has_match:
            cause = f"selectors[{number}] matches nothing: {_why_nothing_matches(matcher, present)}"
            yield cause, "Compare it with `lspci -Dnnk` on the node."
        # A selector that names no card, and has found functions, asks nothing of the other cards.
        names_a_card = any(condition.key in _KEYS_THAT_NAME_A_CARD for condition in matcher.conditions)
        if names_a_card or not has_match:
            waiting.append(matcher)
    for card in present:
        most = _missing_vfs(card, waiting)
        if most and card not in chosen:
            remedy = f"Write a number up to {most} to {DEVICES}/{card.address}/sriov_numvfs, at each boot."
            yield f"{card} has no virtual functions yet", remedy


def _why_nothing_matches(matcher: Matcher, present: Sequence[PciFunction]) -> str:
    """The nearest function fails the fewest keys, and of those the lightest."""
    if not present:
        return "the node shows no PCI function"

    def distance(function: PciFunction) -> tuple[int, list[int], bool]:
        weights = sorted(_WEIGHTS.get(failure.key, _USUAL_WEIGHT) for failure in matcher.failures(function))
        return len(weights), weights, function.parent is None

    nearest = min(present, key=distance)
    keys = [f"{failure.key} (it has {failure.describe(nearest)})" for failure in matcher.failures(nearest)]
    return f"the nearest function, {nearest}, is ruled out by {' and '.join(keys)}"


def _missing_vfs(card: PciFunction, matchers: Sequence[Matcher]) -> int:
    """How many virtual functions a card could have, if it has none and a selector would choose them."""
    if card.parent or card.num_vfs:
        return 0
    most = card.host.read_int(f"{card.directory}/sriov_totalvfs") or 0
    if not most:
        return 0
    model = Model(card.vendor, int(card.read("sriov_vf_device") or "0", 16), card.class_code)
    unmade = [
        PciFunction(card.host, f"{card.directory}/unmade", model, card, number) for number in range(most)
    ]
    for matcher in matchers:
        if matcher.selector.pci_addresses:
            continue
        if any(matcher.matches(function, _KEYS_UNKNOWN_UNTIL_MADE) for function in unmade):
            return most
    return 0


def _iommu_off(entry: Settings, host: Host, chosen: Sequence[PciFunction]) -> Iterator[Advice]:
    if not all(is_unprotected(host, group) for group in host.listdir(GROUPS)):
        return
    remedy = f"{IOMMU_REMEDY[0].upper()}{IOMMU_REMEDY[1:]}."
    drivers = [driver for selector in entry.selectors for driver in selector.drivers]
    drivers += [function.driver for function in chosen]
    if any(is_vfio(function.driver) and function.iommu_group for function in chosen):
        yield "the IOMMU is off, so a pod with one of these functions can reach all the node's memory", remedy
    elif any(is_vfio(driver) for driver in drivers):
        yield "the IOMMU is off, and vfio-pci needs it", remedy
    elif any(function.parent for function in chosen):
        yield "the IOMMU is off, so nothing confines virtual functions", remedy


def _shared_groups(host: Host, chosen: Sequence[PciFunction]) -> Iterator[Advice]:
    bound_to_vfio = {path.rpartition("/")[2] for path in host.glob("/sys/bus/pci/drivers/*vfio?pci/*:*")}
    by_group = {function.iommu_group: function for function in chosen if is_vfio(function.driver)}
    for group, function in by_group.items():
        others = ", ".join(address for address in others_in_group(function) if address in bound_to_vfio)
        if others:
            cause = f"{function.address} shares IOMMU group {group} with {others}: one pod gets all"
            yield cause, "Ask for them in one container, or use a slot that has ACS."


def _without_files(host: Host, chosen: Sequence[PciFunction]) -> Iterator[Advice]:
    in_use = InUse(host)
    examples: dict[str, PciFunction] = {}
    for function in chosen:
        if not may_have_interface(function.driver) or function.is_network or function.num_vfs:
            continue
        if not (function.interface_names or function.rdma.names or in_use.behind_function(function)):
            examples.setdefault(function.driver, function)
    for driver, function in examples.items():
        cause = f"{function.address} is bound to {driver}, so a pod gets its address and no device file"
        yield cause, "Bind it to vfio-pci, or offer its files under `devices`."


def _unmoved(entry: Settings, chosen: Sequence[PciFunction]) -> Iterator[Advice]:
    has_interfaces = any(function.is_network and function.interface_names for function in chosen)
    if has_interfaces and entry.api == "dra" and not entry.gives_links and not entry.shares_rdma:
        cause = "through DRA, nothing moves these functions' interfaces into a pod"
        yield cause, "Set mode: exclusive, or api: device-plugin for Multus."
