"""Whether a container's user may open its device files. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from hardpoint.agent.report import File, Report, Served
from hardpoint.api.model import Finding
from hardpoint.cli.cluster.objects import (
    Object,
    container_statuses,
    containers,
    dig,
    limits,
    name_of,
    namespace_of,
)
from hardpoint.cli.doctor.findings import failure, warning
from hardpoint.core.names import abridged

_OLDER_THAN_OWNER = "Create the pod again: it got its device before `owner: container` was set."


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


def note_restricted_files(report: Report) -> Iterator[Finding]:
    """Vendors restrict these files on purpose, so this is only for information."""
    restricted: dict[File, set[str]] = defaultdict(set)
    for served in report.resources.values():
        if served.api == "dra" or served.container_owns:
            continue  # CDI gives the pod its own copy of each file.
        granted = {path for replicas in served.replicas for path in replicas.files}
        for path in granted:
            for name, file in report.modes(path).items():
                if file.mode & 0o006 != 0o006:
                    restricted[file].add(name)
    for file, paths in restricted.items():
        cause = (
            f"{abridged(sorted(paths))}: {_describe_mode(file)}, which a non-root container may be refused"
        )
        yield Finding("ok", "device modes", cause, _mode_remedy(file))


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
                cause = f"runs as {user}, which may not open {abridged(names)} ({_describe_mode(file)})"
                if not report.containerd.config:
                    cause += " unless the runtime gives device files to the pod's user"
                remedy = _OLDER_THAN_OWNER if served.container_owns else _mode_remedy(file)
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


def _describe_mode(file: File) -> str:
    return f"mode {file.mode:04o}, owner {file.uid}, group {file.gid}"


def _mode_remedy(file: File) -> str:
    owner = "Set `owner: container` in the resource's section of the config, and create the pod again."
    if file.mode & 0o060 == 0o060:
        return f"{owner} Or add {file.gid} to the pod's securityContext.supplementalGroups."
    return f"{owner} Or give the file a group and mode 0660 with a udev rule, and the pod that group."
