"""What is wrong on one node, from its report and its Node object. Pure."""

import os
import re
from collections.abc import Iterator, Mapping

from hardpoint.agent.report import File, Report
from hardpoint.api.conditions import Kind
from hardpoint.api.declaration import Declaration
from hardpoint.api.model import Finding
from hardpoint.controllers.node.facts import refused_keys
from hardpoint.doctor.findings import failure, ok, warning
from hardpoint.doctor.objects import Object, amounts, condition, dig, is_ready
from hardpoint.doctor.usage import Holder, Problem, Usage, on_node, sliced_devices
from hardpoint.inventory import cordons
from hardpoint.inventory.changes import abridged
from hardpoint.linux.quantity import format_binary

SELINUX_REMEDY = (
    "Run the agent as the SELinux type spc_t: set the chart's agent.seLinuxType. "
    "`ausearch -m avc -ts recent` on the node shows each denial."
)
DEVICE_REMEDY = "Put that right on the node, where `dmesg` may say more. The agent notices by itself."
STALE_REMEDY = (
    "Restart the container, or delete the pod. `recovery: restart` in the config does that for you."
)
AGENT_LOG = "Read the agent's log, which says why."
OBSERVING = warning("registration", "the agent only observes, and serves nothing", "Turn --observe off.")

_REFUSED = "Permission denied"
_ALLOWING = {
    "labels": "Add its prefix to the chart's policy.labelPrefixes.",
    "annotations": "Add its prefix to the chart's policy.annotationPrefixes.",
    "capacity": "An agent may set only extended resources, such as example.com/NAME.",
}
_UNCORDON = "Run `hardpoint uncordon NODE DEVICE` when it is fit for use, or gone for good."
_REMEDIES = {
    Kind.CORDONED: _UNCORDON,
    Kind.WITHHELD: "They come back as the pods that hold them end.",
    Kind.WITHDRAWN: "Nothing is broken. A pod that has one keeps it, and the ID goes once no pod has it.",
}


def check_node(report: Report, node: Object | None, slices: list[Object] | None) -> Iterator[Finding]:
    """`node` and `slices` are None if the API server cannot be asked."""
    yield from _hardware(report)
    yield from _modes(report)
    yield from _state(report)
    yield from check_access(report)
    yield from check_cdi(report, node)
    if node:
        yield from _node_object(report, node, slices)


def _hardware(report: Report) -> Iterator[Finding]:
    yield from report.findings
    for text in report.warnings:
        subject, _, cause = text.partition(": ")
        if any(each.level != "ok" and (cause or text) in each.cause for each in report.findings):
            continue
        if text.startswith(cordons.WARNING):
            yield warning(subject, cause, f"{_UNCORDON} DEVICE may be the annotation's name.")
        elif re.match(r"the \S+ scan ", text):
            yield failure("scan", text, "Check that the host's /dev, /sys and /proc can be read.")
        elif subject.endswith(" is not served"):
            yield failure("config", text, "Change the config, and test it with `hardpoint check FILE`.")
        else:
            yield warning("scan", text, "Put that right on the node or in the config; no restart is needed.")
    for name, usage in on_node(report).items():
        for problem in usage.problems:
            users = sorted({each.name for each in usage.holders if set(each.devices) & set(problem.devices)})
            cause, remedy = explain_problem(usage, problem)
            level = failure if problem.condition.is_fault else warning
            yield level(name, cause + (f"; held by {abridged(users)}" if users else ""), remedy)
        for holder in (each for each in usage.holders if each.stale):
            yield failure(name, f"{holder.name} is stale: {why_stale(usage, holder)}", STALE_REMEDY)
        if not usage.total:
            why = report.missing.get(name, "nothing was found")
            if not any(why in each.cause for each in report.findings):
                remedy = unmounted_remedy(why) or f"If this node should have some: {_lower(DEVICE_REMEDY)}"
                yield warning(name, f"no devices: {why}", remedy)
        elif not usage.problems:
            short = f"; left out: {report.missing[name]}" if name in report.missing else ""
            yield ok(name, f"{usage.total} healthy{short}")
    if not report.resources and all(each.level == "ok" for each in report.findings):
        yield ok("hardware", "none found, so the agent idles; `hardpoint scan` says what it looked for")


def explain_problem(usage: Usage, problem: Problem) -> tuple[str, str]:
    """The cause and the remedy."""
    cause = f"{len(problem.devices)} of {usage.total} {problem.condition.word}: {problem.reason}"
    if (names := usage.names(problem.devices)) not in problem.reason:
        cause += f" ({names})"
    return cause, _REMEDIES.get(problem.condition, DEVICE_REMEDY)


def why_stale(usage: Usage, holder: Holder) -> str:
    names = usage.names(holder.devices)
    return holder.stale if names in holder.stale else f"{holder.stale} ({names})"


def _state(report: Report) -> Iterator[Finding]:
    for path in report.damaged:
        remedy = "Check the node's disk, and that pods which hold ports or claims work. Then delete the file."
        yield warning("state", f"{path} is a damaged state file that was set aside", remedy)
    if report.resources and not report.holds_known:
        cause = "PodResources does not answer, so devices are withheld by the kubelet's checkpoint alone"
        remedy = (
            "Put the kubelet's root right. Until then, a device may stay withheld after its pod has ended."
        )
        yield warning("holders", cause, remedy)


def unmounted_remedy(why_missing: str) -> str:
    if re.search(r"nothing matches /(?!(dev|sys|proc)/)", why_missing):
        return (
            "If the node has that path, the agent cannot see it: add it to the chart's agent.extraHostPaths."
        )
    return ""


def _lower(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]


def _modes(report: Report) -> Iterator[Finding]:
    """Vendors restrict these files on purpose, so this is for information. CDI gives a pod its own copy."""
    by_access: dict[File, list[str]] = {}
    for served in report.resources.values():
        if served.api == "dra" or served.container_owns:
            continue
        for path in {path for each in served.replicas for path in each.files}:
            for name, file in report.modes(path).items():
                if file.mode & 0o006 != 0o006:
                    by_access.setdefault(file, []).append(name)
    for file, paths in by_access.items():
        cause = f"{abridged(sorted(set(paths)))}: {describe(file)}, which a non-root container may be refused"
        yield Finding("ok", "device modes", cause, mode_remedy(file))


def describe(file: File) -> str:
    return f"mode {file.mode:04o}, owner {file.uid}, group {file.gid}"


def mode_remedy(file: File) -> str:
    owner = "Set `owner: container` in the resource's section of the config, and create the pod again."
    if file.mode & 0o060 == 0o060:
        return f"{owner} Or add {file.gid} to the pod's securityContext.supplementalGroups."
    return f"{owner} Or give the file a group and mode 0660 with a udev rule, and the pod that group."


def check_access(report: Report) -> Iterator[Finding]:
    """Whether the kubelet's two sockets can be reached, and if not, whose fault that is."""
    kubelet = report.kubelet
    resources_socket = f"{kubelet.root.rstrip('/')}/pod-resources/kubelet.sock"
    errors = {kubelet.plugin_socket: kubelet.plugin_error, resources_socket: kubelet.root_error}
    refusals = [f"{path}: {_REFUSED}" for path, error in errors.items() if error == _REFUSED]
    refusals += [text for text in (*report.unready, *report.warnings) if _REFUSED in text]
    if refusals and report.uid:
        yield failure("access", f"{refusals[0]}, as user {report.uid}", "Run as root, or in the agent's pod.")
    elif refusals and report.selinux_type:
        cause = f"{refusals[0]}, though running as root: SELinux confines the agent as {report.selinux_type}"
        yield failure("SELinux", cause, SELINUX_REMEDY)
    elif refusals:
        remedy = "Root without capabilities must own the path: check its owner and mode, then AppArmor's log."
        yield failure("access", refusals[0], remedy)

    in_use = kubelet.root_in_use
    elsewhere = in_use and in_use != os.path.normpath(kubelet.root)
    if kubelet.root_error not in ("", _REFUSED) and (elsewhere or not kubelet.plugin_error):
        cause = f"nothing answers at {resources_socket} ({kubelet.root_error}), "
        cause += f"and the kubelet's root is {in_use}" if elsewhere else "though the kubelet is running"
        remedy = f"Set --kubelet-root (the chart's host.kubeletRoot) to {in_use or 'its --root-dir'}."
        if in_use and not elsewhere:
            remedy = f"Mount the host's {in_use}/pod-resources directory at the same path."
        yield failure("kubelet root", f"{cause}; holders are unknown, and DRA cannot register", remedy)
    if kubelet.plugin_error not in ("", _REFUSED):
        cause = f"nothing answers at {kubelet.plugin_socket} ({kubelet.plugin_error})"
        remedy = (
            "Set --plugin-directory (the chart's host.pluginDirectory) to where kubelet.sock is. "
            "That is /var/lib/kubelet/device-plugins, whatever the kubelet's root."
        )
        if kubelet.root_error:
            remedy = f"Start the kubelet. If it is running: {_lower(remedy)}"
        yield failure("kubelet", cause, remedy)
    if not any(errors.values()):
        yield ok("kubelet", f"answers in {os.path.dirname(kubelet.plugin_socket)} and under {kubelet.root}")


def check_cdi(report: Report, node: Object | None) -> Iterator[Finding]:
    needing = [name for name, served in report.resources.items() if served.cdi and served.replicas]
    if not needing:
        return
    runtime = dig(node, "status", "nodeInfo", "containerRuntimeVersion") or "the container runtime"
    found = re.match(r"([\w-]+)://v?(\d+)\.(\d+)", runtime)
    kind, version = (found[1], (int(found[2]), int(found[3]))) if found else ("", (0, 0))
    settings, effect = report.containerd, _without_cdi(report, needing)
    enable = f"Set enable_cdi = true in the CRI section of {settings.config or 'its config'}, and restart it."
    directories = {each.rstrip("/").removeprefix("/var") for each in settings.cdi_dirs}
    if kind == "cri-o":
        yield ok("CDI", f"{runtime} reads CDI specs")
    elif kind == "containerd" and version < (1, 7):
        yield failure("CDI", f"{runtime} has no CDI, so {effect}", "Upgrade to containerd 2.")
    elif settings.cdi is False or (settings.config and not settings.cdi and version == (1, 7)):
        yield failure("CDI", f"containerd has CDI off, so {effect}", enable)
    elif directories and report.cdi_dir.rstrip("/").removeprefix("/var") not in directories:
        cause = f"containerd reads CDI specs from {', '.join(settings.cdi_dirs)}, not {report.cdi_dir}"
        yield failure("CDI", cause, "Set --cdi-dir (the chart's host.cdiDir) to one of those.")
    elif settings.cdi or (kind == "containerd" and version >= (2, 0)):
        yield ok("CDI", f"{runtime} reads CDI specs")
    else:
        cause = f"cannot see whether {runtime} has CDI on; if not, {effect}"
        yield warning("CDI", cause, f"containerd 1.7 has it off by default. {enable}")


def _without_cdi(report: Report, needing: list[str]) -> str:
    served = report.resources
    owned = [name for name in needing if served[name].container_owns and served[name].api != "dra"]
    effects = [f"`owner: container` does nothing for {abridged(owned)}"] if owned else []
    if absent := [name for name in needing if name not in owned]:
        effects.insert(0, f"containers start without {abridged(absent)}")
    return ", and ".join(effects)


def _node_object(report: Report, node: Object, slices: list[Object] | None) -> Iterator[Finding]:
    faults = [*_node_state(report, node), *check_needs(report, node)]
    if not report.observing:
        faults += _published(report, node, slices)
    yield from faults or [ok("Node", "agrees with the hardware")]


def _node_state(report: Report, node: Object) -> Iterator[Finding]:
    if not is_ready(node):
        cause = f"not ready: {condition(node, 'Ready').get('message', 'the kubelet has not reported')}"
        yield failure("Node", cause, "Check the kubelet and the container runtime on the node.")
    if any(taint["key"] == report.startup_taint for taint in dig(node, "spec", "taints") or ()):
        cause = f"the startup taint {report.startup_taint} still waits for {', '.join(report.expected)}"
        yield failure("Node", cause, "Put right the other findings, or correct --expect. " + AGENT_LOG)
    version = re.match(r"v1\.34\.[01]\b", dig(node, "status", "nodeInfo", "kubeletVersion") or "")
    if version and any(served.api == "dra" for served in report.resources.values()):
        cause = f"kubelet {version[0]} hangs once its connection to a DRA driver has been idle for 30 minutes"
        yield warning("Node", cause, "Upgrade to 1.34.2 or later.")


def page_sources(declarations: Mapping[str, Declaration]) -> str:
    sources = [each.pages_from for one in declarations.values() for each in one.resources if each.pages_from]
    return f" ({'; '.join(sources)})" if sources else ""


def restart_kubelet(report: Report) -> str:
    return (
        "The kubelet counts huge pages only when it starts: restart it, "
        f"and order kubelet.service after the service that reserves them{page_sources(report.declarations)}."
    )


def check_needs(report: Report, node: Object) -> Iterator[Finding]:
    capacity = amounts(dig(node, "status", "capacity"))
    for served in report.resources.values():
        for name, reserved in served.needs.items():
            if (counted := capacity.get(name, 0)) != reserved:
                there, shown = format_binary(reserved), format_binary(counted)
                cause = f"the kernel has {there}, but the Node's capacity is {shown}"
                yield (warning if counted else failure)(name, cause, restart_kubelet(report))


def _published(report: Report, node: Object, slices: list[Object] | None) -> Iterator[Finding]:
    allocatable, sliced = amounts(dig(node, "status", "allocatable")), sliced_devices(slices or ())
    unlisted = [
        name
        for name, served in report.resources.items()
        if served.healthy
        and not (slices is None or name in sliced if served.api == "dra" else allocatable.get(name))
    ]
    if unlisted and not (report.unready or report.kubelet.plugin_error):  # else those are the cause
        cause = f"the scheduler sees none of {', '.join(unlisted)}, though there are healthy ones"
        yield failure(
            "Node", cause, f"If the agent has just started, wait 10 s. Otherwise {_lower(AGENT_LOG)}"
        )
    refused = refused_keys(node)
    for kind, name in sorted(refused):
        remedy = f"{_ALLOWING[kind]} The agent's log has the refusal, and it tries again within 5 minutes."
        cause = f"the API server refuses the agent's change to {name} in its {kind}"
        yield (failure if kind == "capacity" else warning)("Node", cause, remedy)
    remedy = "The agent needs NODE_NAME and the right to patch nodes/status; its log names a refusal."
    for name, number in report.capacity.items():
        if not allocatable.get(name) and ("capacity", name) not in refused:
            yield failure(name, f"the host has {format_binary(number)}, but the Node has none", remedy)
    labels = {*(node["metadata"].get("labels") or ()), *(name for kind, name in refused if kind == "labels")}
    if absent := [f"{key}={value}" for key, value in report.labels.items() if key not in labels]:
        yield warning("Node", f"lacks the labels {', '.join(absent)}", remedy)


def not_allocatable(usage: Usage) -> Finding:
    """All that the Node object alone can tell."""
    cause = f"{usage.unhealthy} of {usage.total} are not allocatable: unhealthy, or the agent is down"
    return failure(usage.name, cause, "Run `hardpoint doctor` on the node, or in its agent's pod.")


def check_config(report: Report) -> Iterator[Finding]:
    """What only a running agent knows of it."""
    if report.recovery_obstacle:
        remedy = (
            "Give the agent the runtime's socket and those rights, as the chart does for a pool that asks."
        )
        yield warning("recovery", f"may only be able to report: {report.recovery_obstacle}", remedy)
    if report.config_refusal:
        cause = f"the agent keeps an earlier config, which a restart would lose: {report.config_refusal}"
        yield failure(
            "config", cause, "Correct the config, and test it with `hardpoint check --strict FILE`."
        )


def check_agent(report: Report) -> Iterator[Finding]:
    """What a running agent says of its own config and registration."""
    yield from check_config(report)
    if report.observing:
        yield OBSERVING
    for name, served in report.resources.items():
        if served.left_to:
            yield yielded_to(name, served.left_to)
    if not (report.kubelet.plugin_error or report.kubelet.root_error):  # else those are the cause
        for reason in report.unready:
            yield failure("registration", f"the agent is not ready: {reason}", AGENT_LOG)


def yielded_to(resource: str, socket: str) -> Finding:
    remedy = "Remove that plugin from the node: hardpoint then takes over by itself."
    return warning(resource, f"left to the plugin at {socket}", remedy)
