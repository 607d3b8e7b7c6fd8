"""Exclusive and multus modes: each device is a whole port."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from hardpoint.api.model import Device, Held, Resource, Scan
from hardpoint.linux.guards import netns_problem
from hardpoint.linux.host import Host
from hardpoint.ports.network import Network
from hardpoint.ports.provider import Candidate, Variables, holders_of, offer
from hardpoint.providers.onload.ports import DRIVER, Port
from hardpoint.providers.onload.settings import Settings
from hardpoint.providers.selectors import Pattern

_NAMELESS = "has no interface on the node, so the config's interface names cannot place it"


def dedicated_ports(settings: Settings, host: Host, held: Held, ports: Sequence[Port], base: Device) -> Scan:
    """`base` has what every device of every mode has."""
    names = list(dict.fromkeys([*map(settings.resource_of, settings.pools), settings.resource]))
    if why := netns_problem(host, [port.address for port in ports]):
        return Scan(warnings=[f"Onload: no port is offered: {why}"], missing=dict.fromkeys(names, why))
    moved = settings.mode == "exclusive"
    devices, refused = offer(host, held, list(_in_pools(settings, held, ports, names, base)), moved)
    withdrawn = {
        each.function.address: f"{each.function} is not offered: it {each.refusal}" for each in refused
    }
    left_out: dict[str, list[str]] = {}
    for each in refused:
        left_out.setdefault(each.resource, []).append(withdrawn[each.function.address])

    def variables(name: str) -> Variables:
        return Variables(name, (settings.pool_named(name).network or Network()) if moved else None, DRIVER)

    resources = [
        Resource(name, devices.get(name, []), variables(name), settings.old_sockets, attached=moved)
        for name in names
        if name in devices or name in left_out
    ]
    missing = {name: "no port of this node belongs to it" for name in names if name not in devices}
    return Scan(
        resources,
        warnings=[f"Onload: {line}" for line in withdrawn.values()],
        missing=missing | {name: "; ".join(lines) for name, lines in left_out.items()},
        withdrawn=withdrawn,
    )


def _in_pools(
    settings: Settings, held: Held, ports: Sequence[Port], names: Sequence[str], base: Device
) -> Iterator[Candidate]:
    holders = holders_of(held)
    by_name = any(Pattern.parse(text).needs_interface for text in settings.selectors)
    for port in ports:
        name, refusal = settings.resource_for(port), ""
        if by_name and not port.name:
            holder = holders.get(port.address, "")
            name, refusal = (holder, "") if holder in names else (name, _NAMELESS)
        pool = {"pool": own.name} if (own := settings.pool_named(name)).ports else {}
        mac = {"mac": port.interface.mac} if port.interface.mac else {}
        added = replace(
            base, numa_node=port.function.numa_node, attributes={**base.attributes, **mac, **pool}
        )
        yield Candidate(port.function, name, added, DRIVER, refusal)
