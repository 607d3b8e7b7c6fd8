"""One snapshot's devices, by the two names that claims know them by."""

from collections.abc import Iterable, Mapping
from functools import cached_property

from msgspec.structs import replace

from hardpoint.api.conditions import Condition, Kind
from hardpoint.api.model import Device, Grant, dra_device_name, merge
from hardpoint.clients.cdi_edits import owned
from hardpoint.inventory import Offer
from hardpoint.inventory.names import name_of
from hardpoint.kubelet.dra.records import Claimed, ClaimError


class Catalog:
    """Has both APIs' devices, since a claim outlives a change of `api`."""

    def __init__(self, offers: Mapping[str, Offer]) -> None:
        self.offers = offers

    @cached_property
    def devices(self) -> dict[tuple[str, str], Device]:
        return {
            (name, device.id): device
            for name, offer in self.offers.items()
            for device in offer.resource.devices
        }

    @cached_property
    def names(self) -> dict[str, tuple[str, str]]:
        return {dra_device_name(*key): key for key in self.devices}

    @cached_property
    def attached(self) -> set[str]:
        return {name for name, offer in self.offers.items() if offer.resource.attached}

    def condition(self, key: tuple[str, str]) -> Condition:
        if key not in self.devices:
            return Condition(Kind.LOST, "NotFound", "it is no longer found")
        return self.offers[key[0]].condition(key[1])

    def problem(self, key: tuple[str, str]) -> str:
        """Why a claim that has this device could not use it."""
        condition = self.offers[key[0]].uncordoned(key[1]) if key in self.devices else self.condition(key)
        return "" if condition.kind is Kind.WITHHELD else condition.message

    def present(self, claimed: Claimed) -> bool:
        return claimed.resource in self.offers and self.offers[claimed.resource].present(claimed.id)

    def configured(self, claimed: Claimed) -> Device:
        return replace(self.devices[claimed.resource, claimed.id], parameters=claimed.parameters)

    def check_parameters(self, devices: Iterable[Claimed]) -> None:
        """Ask each provider about its devices of one claim. Raises ClaimError."""
        by_provider: dict[str, list[Claimed]] = {}
        for each in devices:
            if each.attached and self.present(each):
                by_provider.setdefault(self.offers[each.resource].key, []).append(each)
        for group in by_provider.values():
            try:
                if any(each.parameters for each in group):
                    self.offers[group[0].resource].provider.check_parameters([*map(self.configured, group)])
            except ValueError as error:
                raise ClaimError(f"the opaque parameters for {group[0].resource}: {error}") from error

    def grants(self, devices: Iterable[Claimed]) -> dict[str, Grant]:
        """By request. Raises HardpointError."""
        requests: dict[str, dict[str, list[Device]]] = {}
        for each in devices:
            if not self.present(each):
                name = name_of(self.devices.get((each.resource, each.id)) or Device(each.id))
                raise ClaimError(f"device {name} of {each.resource} is no longer found")
            chosen = requests.setdefault(each.request, {}).setdefault(each.resource, [])
            chosen.append(self.configured(each))
        return {
            request: merge(_grant(self.offers[name], chosen) for name, chosen in resources.items())
            for request, resources in requests.items()
        }


def _grant(offer: Offer, devices: list[Device]) -> Grant:
    grant = offer.resource.grant(devices)
    return owned(grant) if offer.container_owns else grant
