"""Making findings, and putting them in order."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hardpoint.api.model import Finding
from hardpoint.cli.cluster.objects import Object, name_of, namespace_of
from hardpoint.core.names import abridged

if TYPE_CHECKING:
    from hardpoint.cli.cluster.fleet import Fleet

_ORDER = ("ok", "warning", "failure")  # The worst comes last, next to the prompt.

# A remedy has these until `with_names` replaces them, so that a fault of many nodes is still one finding.
NODE = "<node>"
IN_AGENT = "<in the agent's pod>"
AGENT_LOG = "<the agent's log>"

READ_AGENT_LOG = f"Read {AGENT_LOG}, which says why."


def ok(subject: str, cause: str) -> Finding:
    return Finding("ok", subject, cause)


def warning(subject: str, cause: str, remedy: str) -> Finding:
    return Finding("warning", subject, cause, remedy)


def failure(subject: str, cause: str, remedy: str) -> Finding:
    return Finding("failure", subject, cause, remedy)


def faults(findings: Iterable[Finding]) -> list[Finding]:
    """The warnings and failures among these."""
    return [finding for finding in findings if finding.level != "ok"]


def failures(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.level == "failure"]


def ordered(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(dict.fromkeys(findings), key=lambda finding: _ORDER.index(finding.level))


def with_names(finding: Finding, node: str, agent: Object | None = None) -> Finding:
    """Puts the names of a node and of its agent's pod in the remedy."""
    names = {NODE: node, IN_AGENT: "", AGENT_LOG: "the agent's log"}
    if agent:
        names[IN_AGENT] = f"kubectl -n {namespace_of(agent)} exec {name_of(agent)} -- "
        names[AGENT_LOG] = f"the agent's log ({logs_command(agent)})"
    remedy = finding.remedy
    for placeholder, name in names.items():
        remedy = remedy.replace(placeholder, name)
    return replace(finding, remedy=remedy)


def across_nodes(by_node: Mapping[str, Iterable[Finding]], fleet: "Fleet | None" = None) -> list[Finding]:
    """One finding for all the nodes that have it. Its remedy is written for the first of them."""
    nodes_with = defaultdict(list)
    for node, findings in sorted(by_node.items()):
        for finding in dict.fromkeys(findings):
            nodes_with[finding].append(node)
    merged = []
    for finding, nodes in nodes_with.items():
        agents = fleet.agents_on(nodes[0]) if fleet else []
        named = with_names(finding, nodes[0], agents[0].pod if agents else None)
        merged.append(replace(named, cause=f"on {abridged(nodes)}: {finding.cause}"))
    return merged


def access_gaps(gaps: list[str]) -> list[Finding]:
    if not gaps:
        return []
    cause = f"some checks are left out: {'; '.join(dict.fromkeys(gaps))}"
    return [warning("access", cause, "Run it with a role that can read these in every namespace.")]


def closest(name: str, names: Iterable[str], cutoff: float = 0.8) -> str:
    """What `name` may be a misspelling of, or an empty string if nothing is near."""
    by_lower_case = {other.lower(): other for other in sorted(names) if other != name}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, 1, cutoff)
    return by_lower_case[matches[0]] if matches else ""


def lower_first(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]


def describe_command(pod: Object) -> str:
    return f"`kubectl -n {namespace_of(pod)} describe pod {name_of(pod)}`"


def logs_command(pod: Object) -> str:
    return f"`kubectl -n {namespace_of(pod)} logs {name_of(pod)}`"


def delete_command(namespace: str, pod: str) -> str:
    return f"`kubectl -n {namespace} delete pod {pod}`"
