"""Making findings, and putting them in order."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from hardpoint.api.model import Finding
from hardpoint.cli.cluster.objects import Object, name_of, namespace_of
from hardpoint.inventory.changes import abridged

_ORDER = ("ok", "warning", "failure")  # The worst comes last, next to the prompt.

READ_AGENT_LOG = "Read the agent's log, which says why."


def ok(subject: str, cause: str) -> Finding:
    return Finding("ok", subject, cause)


def warning(subject: str, cause: str, remedy: str) -> Finding:
    return Finding("warning", subject, cause, remedy)


def failure(subject: str, cause: str, remedy: str) -> Finding:
    return Finding("failure", subject, cause, remedy)


def faults(findings: Iterable[Finding]) -> list[Finding]:
    """The warnings and failures among these."""
    return [finding for finding in findings if finding.level != "ok"]


def has_failure(findings: Iterable[Finding]) -> bool:
    return any(finding.level == "failure" for finding in findings)


def ordered(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(dict.fromkeys(findings), key=lambda finding: _ORDER.index(finding.level))


def across_nodes(by_node: Mapping[str, Iterable[Finding]]) -> list[Finding]:
    """One finding for all the nodes that have it."""
    nodes_with = defaultdict(list)
    for node, findings in sorted(by_node.items()):
        for finding in dict.fromkeys(findings):
            nodes_with[finding].append(node)
    return [
        replace(finding, cause=f"on {abridged(nodes)}: {finding.cause}")
        for finding, nodes in nodes_with.items()
    ]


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
