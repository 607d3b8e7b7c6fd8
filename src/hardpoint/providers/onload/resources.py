"""The resources of each mode: slots on the node's Onload, or pools of ports. `base` has what all share."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from hardpoint.api.model import Device, Grant, Held, Mount, Resource, Scan
from hardpoint.linux.host import Host
from hardpoint.linux.proc_net import netns_problem
from hardpoint.ports.names import Variables
from hardpoint.ports.network import CHILD_KINDS
from hardpoint.ports.offers import Candidate, bond_attributes, bond_warnings, holders_of, offer
from hardpoint.ports.parents import offer_children
from hardpoint.providers.onload.ports import DRIVER, Port
from hardpoint.providers.onload.settings import OnloadSettings
from hardpoint.providers.onload.software import Software, is_file
from hardpoint.providers.selectors import Pattern

_NAMELESS = "has no interface on the node, so the config's interface names cannot place it"


def slots(
    settings: OnloadSettings, host: Host, ports: Sequence[Port], software: Software, base: Device
) -> Resource:
    """Shared mode, in which no port is touched."""
    base = with_libraries(settings, host, software, base)
    working = [port for port in ports if not port.problem]
    problem = base.problem
    if settings.need_nic and not working:
        problem = problem or ports[0].problem
    attributes = {**base.attributes, **_in_common(working)}
    devices = [
        Device(f"sfc-{number}", base.grant, problem, attributes=attributes)
        for number in range(settings.max_pods)
    ]
    return Resource(settings.resource, devices, replaces=settings.old_sockets)


def with_libraries(settings: OnloadSettings, host: Host, software: Software, base: Device) -> Device:
    """For an image that has no Onload of its own."""
    libraries = _in_container(settings, settings.lib_mount_path)
    mounts = list(base.grant.mounts)
    for name in host.listdir(software.libraries) if software.libraries else ():
        path = f"{software.libraries}/{name}"
        if name.startswith(("libonload.so", "libonload_ext.so")) and is_file(host, path):
            mounts.append(Mount(path, posixpath.join(libraries, name)))
    env = dict(base.grant.env)
    if settings.set_preload:
        env["LD_PRELOAD"] = posixpath.join(libraries, "libonload.so")

    problem = base.problem
    if settings.mount_onload:
        scripts = [posixpath.join(settings.host_onload_path, "usr/bin/onload"), "/usr/bin/onload"]
        script = next((path for path in scripts if is_file(host, path)), None)
        if script:
            programs = _in_container(settings, settings.bin_mount_path)
            mounts.append(Mount(script, posixpath.join(programs, "onload")))
        else:
            problem = problem or f"there is no {' or '.join(scripts)}: install it, or turn mountOnload off"
    return replace(base, grant=Grant(base.grant.nodes, tuple(mounts), env), problem=problem)


def pooled_ports(
    settings: OnloadSettings, host: Host, held: Held, ports: Sequence[Port], software: Software, base: Device
) -> Scan:
    """Every other mode. A pool lends its ports whole, or gives each pod a child link."""
    names = settings.resources
    if problem := netns_problem(host, [port.address for port in ports]):
        return Scan(
            warnings=[f"Onload: no port is offered: {problem}"], missing=dict.fromkeys(names, problem)
        )
    moved = settings.attaches
    candidates = list(_candidates(settings, held, ports, base))
    shared = [name for name in names if settings.mode_of(name) in CHILD_KINDS]
    whole = [candidate for candidate in candidates if candidate.resource not in shared]
    devices, left_out = offer(host, held, whole, moved)
    for name in shared:
        parents = [
            candidate._replace(base=with_libraries(settings, host, software, candidate.base))
            for candidate in candidates
            if candidate.resource == name
        ]
        children = offer_children(
            host, held, parents, settings.mode_of(name), settings.count_of(name), "sfc-"
        )
        devices |= children.devices
        left_out += children.left_out

    withdrawn = {}
    reasons: dict[str, list[str]] = {}  # by resource
    for candidate in left_out:
        reason = f"{candidate.function} is not offered: it {candidate.refusal}"
        withdrawn[candidate.function.address] = reason
        reasons.setdefault(candidate.resource, []).append(reason)

    resources = []
    missing = {}
    for name in names:
        if name in devices or name in reasons:
            variables = Variables(name, settings.pool_named(name).network if moved else None, DRIVER)
            resources.append(Resource(name, devices.get(name, []), variables, settings.old_sockets, moved))
        if name in reasons:
            missing[name] = "; ".join(reasons[name])
        elif name not in devices:
            missing[name] = "no port of this node belongs to it"
    warnings = [f"Onload: {reason}" for reason in withdrawn.values()]
    warnings += [f"Onload: {warning}" for name in names for warning in bond_warnings(host, held, name)]
    return Scan(resources, warnings=warnings, missing=missing, withdrawn=withdrawn)


def _candidates(
    settings: OnloadSettings, held: Held, ports: Sequence[Port], base: Device
) -> Iterator[Candidate]:
    holders = holders_of(held)
    goes_by_name = any(Pattern.parse(text).needs_interface for text in settings.selectors)
    for port in ports:
        resource, refusal = settings.resource_for(port), ""
        if goes_by_name and not port.name:
            if holders.get(port.address) in settings.resources:
                resource = holders[port.address]
            else:
                refusal = _NAMELESS
        attributes = {
            **base.attributes,
            **bond_attributes(port.function, settings.pool_named(resource).network),
        }
        if port.interface.mac:
            attributes["mac"] = port.interface.mac
        if pool := settings.entry_for(resource):
            attributes["pool"] = pool.name
        device = replace(base, numa_node=port.function.numa_node, attributes=attributes)
        yield Candidate(port.function, resource, device, DRIVER, refusal)


def _in_container(settings: OnloadSettings, path: str) -> str:
    return posixpath.normpath("/" + f"{settings.base_mount_path}/{path}".lstrip("/"))


def _in_common(ports: Sequence[Port]) -> Mapping[str, str | int | bool]:
    """A slot is tied to no port, so it says only what holds for all of them."""
    if not ports:
        return {}
    facts = [set(port.attributes.items()) for port in ports]
    common = dict(sorted(set.intersection(*facts)))
    speeds = [port.interface.speed for port in ports if port.interface.speed]
    if speeds:
        common["linkSpeedMbps"] = min(speeds)
    # This is no topology of the device, which would turn away pods that AMD's plugin admits.
    numa_node = ports[0].function.numa_node
    if numa_node is not None and all(port.function.numa_node == numa_node for port in ports):
        common["numaNode"] = numa_node
    return common
