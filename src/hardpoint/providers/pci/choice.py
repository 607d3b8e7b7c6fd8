"""Which functions an entry's selectors choose."""

from hardpoint.api.model import Held
from hardpoint.linux.host import Host
from hardpoint.linux.pci import (
    PciFunction,
    functions_with_interfaces,
    pci_function,
    pci_functions,
    virtual_functions,
)
from hardpoint.ports.offers import holders_of
from hardpoint.providers.pci.settings import Settings
from hardpoint.providers.selectors import Selector

# The node cannot see what these keys ask for while a pod has the function's interface.
_KEYS_HIDDEN_BY_A_POD = ("linkTypes", "isRdma")


class Choice:
    """For one scan."""

    def __init__(self, entry: Settings, host: Host, held: Held) -> None:
        self.matchers = entry.matchers()
        # By address: why a function that only its driver rules out is not chosen.
        self.lost: dict[str, str] = {}
        self._entry = entry
        self._host = host
        self._holders = holders_of(held)

    def functions(self) -> dict[PciFunction, Selector]:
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
        if self._holders.get(function.address) == self._entry.resource:
            ignored = _KEYS_HIDDEN_BY_A_POD if function.driver else (*_KEYS_HIDDEN_BY_A_POD, "drivers")
        for matcher in self.matchers:
            obstacle = matcher.obstacle(function, ignored)
            if obstacle is None:
                return matcher.selector
            if obstacle == "drivers":
                self.lost[function.address] = (
                    f"{function.address} is bound to {function.driver or 'no driver'}: "
                    f"bind it to {' or '.join(matcher.selector.drivers)}"
                )
        return None
