"""Mistakes in a pod's containers that leave them without a working device. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import convert
from msgspec.structs import asdict

from hardpoint.agent.report import File, Report, Served
from hardpoint.api.declaration import Pod
from hardpoint.api.model import Finding
from hardpoint.api.provider import Provider
from hardpoint.cli.cluster.objects import (
    Object,
    annotations_of,
    container_statuses,
    containers,
    dig,
    limits,
    name_of,
    namespace_of,
)
from hardpoint.cli.cluster.usage import ClusterUsage
from hardpoint.cli.doctor.claims import Claims
from hardpoint.cli.doctor.findings import failure, warning
from hardpoint.cli.doctor.node import describe_mode, mode_remedy
from hardpoint.core.names import abridged

_OLDER_THAN_OWNER = "Create the pod again: it got its device before `owner: container` was set."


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


class _User(NamedTuple):
    uid: int | None  # This is None if the user is only known not to be root.
    groups: set[int]

    def __str__(self) -> str:
        return "a non-root user" if self.uid is None else f"user {self.uid}"

    def may_open(self, file: File, permissions: str) -> bool:
        if self.uid == file.uid:
            allowed = file.mode >> 6
        elif file.gid in self.groups:
            allowed = file.mode >> 3
        else:
            allowed = file.mode
        needed = (0o4 if "r" in permissions else 0) | (0o2 if "w" in permissions else 0)
        return allowed & needed == needed


def check_modes(pod: Object, report: Report) -> Iterator[Finding]:
    """A device plugin's file keeps the host's owner and mode inside the container, unless `owner` is set."""
    if report.containerd.device_ownership:
        return
    for container in containers(pod):
        user = _user_of(pod, container)
        if user.uid == 0:
            continue
        for path, (permissions, served) in _host_owned_paths(pod, container, report).items():
            files = report.modes(path)
            closed = defaultdict(list)
            for name, file in files.items():
                if not user.may_open(file, permissions):
                    closed[file].append(name)
            # Of a directory it may need only a part, as with /dev/dri's render nodes.
            all_closed = sum(map(len, closed.values())) == len(files)
            level = failure if all_closed else warning
            for file, names in closed.items():
                cause = f"runs as {user}, which may not open {abridged(names)} ({describe_mode(file)})"
                if not report.containerd.config:
                    cause += " unless the runtime gives device files to the pod's user"
                remedy = _OLDER_THAN_OWNER if served.container_owns else mode_remedy(file)
                yield level(f"container {container['name']}", cause, remedy)


def _user_of(pod: Object, container: Object) -> _User:
    for status in container_statuses(pod):
        reported = dig(status, "user", "linux")  # Newer runtimes report this, with the image's USER.
        if reported and status["name"] == container["name"]:
            return _User(reported["uid"], {reported["gid"], *(reported.get("supplementalGroups") or ())})
    context = (pod["spec"].get("securityContext") or {}) | (container.get("securityContext") or {})
    groups = {context.get("runAsGroup", 0), *(context.get("supplementalGroups") or ())}
    if "fsGroup" in context:
        groups.add(context["fsGroup"])
    default_uid = None if context.get("runAsNonRoot") else 0
    return _User(context.get("runAsUser", default_uid), groups)


def _host_owned_paths(pod: Object, container: Object, report: Report) -> dict[str, tuple[str, Served]]:
    """Gives, by host path, the permissions granted and the resource."""
    who = namespace_of(pod), name_of(pod), container["name"]
    holds = [hold for hold in report.holds if (hold.namespace, hold.pod, hold.container) == who]
    paths: dict[str, tuple[str, Served]] = {}
    for name in limits(container):
        served = report.resources.get(name)
        if served is None or served.api != "device-plugin":
            continue
        held = {hold.id for hold in holds if hold.resource == name}
        owner_has_changed = not held.isdisjoint(served.other_owner)
        if served.container_owns != owner_has_changed:
            continue  # The container owns its files, by the setting that it was admitted with.
        for replicas in served.replicas:
            if not held or held.intersection(replicas.ids):
                paths |= {path: (permissions, served) for path, permissions in replicas.files.items()}
    return paths
