"""Sums a pod up for the providers, and asks each what is wrong with it. Nothing here does I/O."""

from collections.abc import Iterator, Mapping

from msgspec import convert
from msgspec.structs import asdict

from hardpoint.agent.report import Report
from hardpoint.api.declaration import Pod
from hardpoint.api.model import Finding
from hardpoint.api.provider import Provider
from hardpoint.cli.cluster.objects import (
    Object,
    annotations_of,
    containers,
    dig,
    limits,
)
from hardpoint.cli.cluster.usage import ClusterUsage
from hardpoint.cli.doctor.claims import Claims
from hardpoint.cli.doctor.findings import warning


def summarise_for_providers(
    pod: Object, claims: Claims, reports: Mapping[str, Report], usage: ClusterUsage
) -> Pod:
    """`reports` and `usage` are of the pod's node or, if it has none, of every node."""
    resources_by_node = {node: set(resources) for node, resources in usage.items()}
    for node, report in reports.items():
        for name, served in report.resources.items():
            resources_by_node.setdefault(node, set()).update([name], served.needs)
    claimed = {}
    for container in containers(pod):
        uses = dig(container, "resources", "claims")
        if uses:
            claimed[container["name"]] = claims.brought(uses)
    return Pod(
        manifest=pod,
        annotations=annotations_of(pod),
        limits={container["name"]: limits(container) for container in containers(pod)},
        nodes=list(resources_by_node.values()),
        traits={node: report.traits for node, report in reports.items()},
        claimed=claimed,
    )


def ask_providers(pod: Pod, kinds: Mapping[str, type[Provider]]) -> Iterator[Finding]:
    for section, kind in kinds.items():
        try:
            for finding in kind.check_pod(pod):
                yield convert(asdict(finding), Finding)  # A struct checks its fields only when converted.
        except Exception as error:
            yield warning(section, f"its checks of the pod failed: {error!r}", "Tell the provider's author.")
