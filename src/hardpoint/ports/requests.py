"""What a DeviceClass, a claim or a pod's annotation asks for a port, on top of its pool's network.

The operator decides, in the config and in DeviceClasses. A tenant writes claims and annotations, and chooses
within that.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from hardpoint.api.model import DRA_DRIVER, Device
from hardpoint.ports.network import (
    CHILD_KIND,
    ClaimKey,
    IpInterface,
    Network,
    PortConfig,
    PortNetwork,
    check_for_child,
    parse_address,
    resolve,
)

ANNOTATION = "sfc-nic-ip"
MAX_LENGTH = 4096  # of the annotation

_STANDARD_MTU = 1500
_HEADING = {"apiVersion": f"{DRA_DRIVER}/v1", "kind": "PortConfig"}


class PortPool(NamedTuple):
    """What the operator has decided for the ports of one resource."""

    resource: str
    network: Network
    claims_may_set: tuple[ClaimKey, ...] | None = None  # None: whatever the operator has left open
    address_annotation: bool | None = None  # if this is given, it alone decides about `addresses`
    takes_vf: bool = False


def port_configs(device: Device) -> list[PortConfig]:
    """From its class and its claim. Raises ValueError, which names the key."""
    configs = []
    for parameters in device.parameters:
        keys = dict(parameters) if isinstance(parameters, Mapping) else {}
        for key, wanted in _HEADING.items():
            if keys.pop(key, None) != wanted:
                raise ValueError(f"{key}: write {wanted}")
        configs.append(msgspec.convert(keys, PortConfig, strict=False))
    return configs


def check_claim(ports: Sequence[tuple[Device, PortPool]]) -> None:
    """As `Provider.check_parameters`."""
    for device, pool in ports:
        if not pool.takes_vf and any(config.vf for config in port_configs(device)):
            raise ValueError(
                f"vf: is for a `pci` entry's whole functions, which {pool.resource} does not give"
            )
        for config in port_configs(device)[device.class_parameters :]:
            check_choice(device, pool, config)
        if CHILD_KIND in device.attributes:
            check_for_child(resolve(pool.network, port_configs(device)), str(device.attributes[CHILD_KIND]))
    _check_distinct(ports)


def check_choice(device: Device, pool: PortPool, config: PortConfig) -> None:
    """Raises ValueError if a tenant may not ask for this. The message has the key and the remedy."""
    decided = resolve(pool.network, port_configs(device)[: device.class_parameters])
    for key, value in config.given.items():
        changes_nothing = resolve(decided, [PortConfig(**{key: value})]) == decided
        refusal = "" if changes_nothing else _refusal(pool, decided, key, value)
        if refusal:
            raise ValueError(f"{key}: {refusal}")


def _refusal(pool: PortPool, decided: PortNetwork, key: str, value: Any) -> str:
    if key == "addresses" and pool.address_annotation is not None:
        forbidden = (
            f"{pool.resource} lets no pod choose its own; leave them out, or set addressAnnotation: true"
        )
        return "" if pool.address_annotation else forbidden
    remedy = f"leave it out, or have the operator add {key} to claimsMaySet"
    if pool.claims_may_set is not None:
        return "" if key in pool.claims_may_set else f"a pod may not set this for {pool.resource}; {remedy}"
    if key == "mtu":
        limit = decided.mtu or _STANDARD_MTU
        return "" if value <= limit else f"{pool.resource} allows up to {limit}; {remedy}"
    is_decided = {
        "name": decided.name,
        "addresses": decided.ipam or decided.addresses or decided.keep,
        "routes": decided.routes,
    }
    if key not in is_decided:
        return f"a pod may not set this for {pool.resource}; {remedy}"
    return f"the operator has decided this for {pool.resource}; {remedy}" if is_decided[key] else ""


def pod_addresses(annotations: Mapping[str, str], pools: Sequence[str]) -> list[IpInterface | None]:
    """`pools` has each port's resource. Gives each port an address, or None. Raises ValueError."""
    text = annotations.get(ANNOTATION, "").strip()
    if not text:
        return [None] * len(pools)
    if len(text) > MAX_LENGTH:
        raise ValueError(f"the annotation {ANNOTATION} is longer than {MAX_LENGTH} characters")
    items = [item.strip() for item in text.split(",")]
    if "=" in text:
        items = _by_pool(items, pools)
    addresses = [parse_address(item, _subject(item)) if item else None for item in items]
    if len(addresses) != len(pools):
        raise ValueError(
            f"the annotation {ANNOTATION} needs one comma-separated item for each port: "
            f"it has {len(addresses)}, and the pod has {len(pools)}"
        )
    given = [address.ip for address in addresses if address]
    if len(set(given)) < len(given):
        raise ValueError(f"the annotation {ANNOTATION} gives two ports one address")
    return addresses


def _check_distinct(ports: Sequence[tuple[Device, PortPool]]) -> None:
    owners: dict[tuple[str, str], str] = {}
    for device, pool in ports:
        configs = port_configs(device)
        network = resolve(pool.network, configs)
        own = [("addresses", address.partition("/")[0]) for address in network.addresses]
        if network.name and any(config.name for config in configs):
            own.append(("name", network.name))
        owner = pool.resource if network.bond else device.id  # the members of a bond share both
        for key, value in own:
            if owners.setdefault((key, value), owner) != owner:
                raise ValueError(
                    f"{key}: two ports would have {value}; ask for each port in a request of its own, "
                    "and name that in the config's `requests`"
                )


def _by_pool(items: Sequence[str], pools: Sequence[str]) -> list[str]:
    """In the order of the ports. A name only picks among the ports that the pod already has."""
    placed: dict[int, str] = {}
    for item in filter(None, items):
        name, equals, address = (part.strip() for part in item.partition("="))
        if not equals:
            raise ValueError(f"{_subject(item)} has no pool; write POOL=ADDRESS for every item, or for none")
        places = _places_of(name, pools)
        if not places:
            known = ", ".join(pools)
            raise ValueError(f"{_subject(item)} names no pool of the pod's ports, which are in {known}")
        free = [place for place in places if place not in placed]
        if not free:
            raise ValueError(f"{_subject(item)} is one more than the pod has ports of that pool")
        placed[free[0]] = address
    return [placed.get(place, "") for place in range(len(pools))]


def _places_of(name: str, pools: Sequence[str]) -> list[int]:
    exact = [place for place, pool in enumerate(pools) if name.lower() == pool.lower()]
    return exact or [place for place, pool in enumerate(pools) if _last_part(name) == _last_part(pool)]


def _last_part(name: str) -> str:
    return name.rpartition("/")[2].lower()


def _subject(item: str) -> str:
    return f"{item[:60]!r} in the annotation {ANNOTATION}"
