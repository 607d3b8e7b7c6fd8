"""Why no node offers the resource that a pod names. Nothing here does I/O."""

from collections.abc import Iterator

from hardpoint.api.model import Finding
from hardpoint.cli.cluster.fleet import Fleet
from hardpoint.cli.cluster.objects import dig, is_extended, is_huge_pages
from hardpoint.cli.cluster.usage import ClusterUsage, offered
from hardpoint.cli.doctor.agent import agent_faults
from hardpoint.cli.doctor.agent_pods import check_agent_pods, check_installed
from hardpoint.cli.doctor.findings import NODE, READ_AGENT_LOG, across_nodes, closest, failure, faults
from hardpoint.cli.doctor.node import explain_shortfall, unmounted_remedy
from hardpoint.cli.doctor.node_object import huge_page_sources, uncounted_pages_remedy
from hardpoint.config import Options
from hardpoint.core.names import abridged
from hardpoint.linux.quantity import format_binary

_RECREATE = "in the manifest, and create the pod again"


def explain_absence(name: str, fleet: Fleet, usage: ClusterUsage) -> Iterator[Finding]:
    if is_huge_pages(name):
        yield _explain_no_pages(name, fleet, usage)
        return
    wrong_name = misnamed(name, fleet, usage)
    declared = fleet.declared.get(name)
    if wrong_name:
        yield wrong_name
    elif declared and declared.setting and name not in _configured(fleet):
        remedy = f"Set {declared.setting} in the config, or remove it from the pod's limits."
        yield failure(name, "no node offers it: it is off by default", remedy)
    else:
        yield from _explain_unserved(name, fleet)


def _configured(fleet: Fleet) -> set[str]:
    """The resources that some agent serves or looks for."""
    return {
        name
        for report in fleet.reports.values()
        for name in (*report.resources, *report.missing, *report.shortfalls)
    }


def misnamed(name: str, fleet: Fleet, usage: ClusterUsage) -> Finding | None:
    """Says what the pod's author meant, if `name` is a mistake for another resource."""
    known = _configured(fleet) | fleet.declared.keys() | set(filter(is_extended, offered(usage)))
    if name in known or not is_extended(name):
        return None
    for resource in fleet.declared.values():
        if name in resource.old_names:
            unit = " in bytes, as in 10Mi," if resource.memory_of else ""
            cause = "no node offers it: that is another vendor's plugin's name"
            return failure(name, cause, f"Ask for {resource.name}{unit} {_RECREATE}.")
    near = _nearest_spelling(name, known)
    if not near:
        return _explain_wrong_domain(name, known, fleet, usage)
    if any(name in (dig(node, "status", "capacity") or {}) for node in fleet.nodes.values()):
        return None  # A plugin has served that very name.
    cause = f"no node offers it: it looks like a misspelling of {near}"
    return failure(name, cause, f"Write {near} {_RECREATE}.")


def _nearest_spelling(name: str, known: set[str]) -> str:
    """A long shared domain would make any two names look alike, so the halves are compared apart."""
    domain, _, short_name = name.partition("/")
    candidates = {}
    for other in sorted(known):
        other_domain, _, other_short_name = other.partition("/")
        if domain == other_domain or closest(domain, [other_domain]):
            candidates[other_short_name] = other
    return candidates.get(short_name) or candidates.get(closest(short_name, candidates, 0.65), "")


def _explain_wrong_domain(name: str, known: set[str], fleet: Fleet, usage: ClusterUsage) -> Finding | None:
    domain, _, short_name = name.partition("/")
    namesakes = sorted(other for other in known if other.partition("/")[2] == short_name)
    for other in namesakes:
        is_ours = other in _configured(fleet) or other.startswith(f"{Options().domain}/")
        if is_ours and other not in fleet.declared:
            cause = f"no node offers it: the domain is wrong, and the name in use is {other}"
            alternative = f"To keep the manifests, set `domain: {domain}` in the config instead."
            return failure(name, cause, f"Write {other} {_RECREATE}. {alternative}")
    for other in namesakes:
        if other in fleet.declared and other in offered(usage):
            return failure(
                name, f"no node offers it: the name in use is {other}", f"Write {other} {_RECREATE}."
            )
    return None


def _explain_unserved(name: str, fleet: Fleet) -> Iterator[Finding]:
    """The name may be right, so the fault is on the nodes."""
    by_node = {node: _why_node_lacks(name, node, fleet) for node in fleet.nodes}
    remedy = "Add a node that has it, or put right what is found on the nodes."
    if name not in fleet.declared and not any(by_node.values()):
        remedy = (
            "Check the name in `hardpoint status`. A device file needs a `devices` entry in the config, "
            "and a new entry takes about a minute to reach the agents."
        )
    yield from check_installed(fleet)
    yield failure(name, "no node offers it", remedy)
    yield from across_nodes(by_node, fleet)


def _why_node_lacks(name: str, node: str, fleet: Fleet) -> list[Finding]:
    report = fleet.reports.get(node)
    if report is None:
        return list(check_agent_pods(fleet, node))
    if name in report.shortfalls:
        return [explain_shortfall(name, report.shortfalls[name])]
    if name in report.capacity or (name in report.resources and report.resources[name].replicas):
        cause = "the agent finds it, but the Node does not show it"
        return agent_faults(report) or [failure(name, cause, READ_AGENT_LOG)]
    declared = fleet.declared.get(name)
    hardware = declared.memory_of if declared and declared.memory_of else name
    why = report.missing.get(hardware)
    if why:
        remedy = f"If it has that hardware, `hardpoint doctor --node {NODE}` checks the driver."
        return [failure(name, why, unmounted_remedy(why) or remedy)]
    sections = {key.lower() for key, section in fleet.declarations.items() if declared in section.resources}
    return [fault for fault in faults(report.findings) if fault.subject.lower() in sections]


def _explain_no_pages(name: str, fleet: Fleet, usage: ClusterUsage) -> Finding:
    sizes = set(filter(is_huge_pages, offered(usage)))
    for node, report in sorted(fleet.reports.items()):
        for served in report.resources.values():
            sizes.update(served.needs)
            reserved = served.needs.get(name)
            if reserved:
                cause = f"on {node}: the kernel has {format_binary(reserved)}, but the Node's capacity is 0"
                return failure(name, cause, uncounted_pages_remedy(report))
    if sizes:
        cause = f"no node has huge pages of that size; they have {abridged(sorted(sizes))}"
        return failure(name, cause, f"Ask for {' or '.join(sorted(sizes))} {_RECREATE}.")
    remedy = f"Reserve some{huge_page_sources(fleet.declarations)}; restart the kubelet."
    return failure(name, "no node has huge pages", remedy)
