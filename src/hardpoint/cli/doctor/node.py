"""What is wrong on one node, from its report and its Node object. Nothing here does I/O."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from hardpoint.agent.report import File, Report, Served
from hardpoint.api.conditions import Kind
from hardpoint.api.declaration import Declaration
from hardpoint.api.model import Finding
from hardpoint.cli.cluster.objects import Object, amounts, condition, dig, is_ready, labels_of, sliced_devices
from hardpoint.cli.cluster.usage import Holder, Problem, Usage, on_node
from hardpoint.cli.doctor.findings import (
    AGENT_LOG,
    IN_AGENT,
    NODE,
    READ_AGENT_LOG,
    failure,
    faults,
    lower_first,
    ok,
    warning,
)
from hardpoint.cli.doctor.runtime import check_access, check_cdi, kubelet_is_unreachable
from hardpoint.cli.doctor.seccomp import check_profile_directory
from hardpoint.controllers.node.facts import refused_keys
from hardpoint.core import cordons
from hardpoint.core.baselines import UNCONFIGURED
from hardpoint.core.names import abridged, short_id
from hardpoint.core.snapshot import Shortfall, WarningReason
from hardpoint.linux.quantity import format_binary

OBSERVING = warning("registration", "the agent only observes, and serves nothing", "Turn --observe off.")

_DEVICE_REMEDY = "Put that right on the node, where `dmesg` may say more. The agent notices by itself."
_PROBLEM_REMEDIES = {
    Kind.WITHHELD: "They come back as the pods that hold them end.",
    Kind.WITHDRAWN: "Nothing is broken. A pod that has one keeps it, and the ID goes once no pod has it.",
}
_REFUSAL_REMEDIES = {
    "labels": "Add its prefix to the chart's policy.labelPrefixes.",
    "annotations": "Add its prefix to the chart's policy.annotationPrefixes.",
    "capacity": "An agent may set only extended resources, such as example.com/NAME.",
}


def check_node(report: Report, node: Object | None, slices: list[Object] | None) -> Iterator[Finding]:
    """`node` and `slices` are None if the API server cannot be asked."""
    yield from _check_hardware(report)
    yield from _check_modes(report)
    yield from _check_state(report)
    yield from check_access(report)
    yield from check_cdi(report, node)
    yield from check_profile_directory(report)
    if node:
        yield from _check_node_object(report, node, slices)


def _check_hardware(report: Report) -> Iterator[Finding]:
    yield from report.findings
    yield from _explain_warnings(report)
    for usage in on_node(report).values():
        yield from _check_resource(usage, report)
    if not report.resources and not report.shortfalls and not faults(report.findings):
        yield ok("hardware", "none found, so the agent idles; `hardpoint scan` says what it looked for")


def _explain_warnings(report: Report) -> Iterator[Finding]:
    for reported in report.warnings:
        text = reported.message
        subject, _, cause = text.partition(": ")
        if any((cause or text) in fault.cause for fault in faults(report.findings)):
            continue  # A provider's own check has said it, with a better remedy.
        if reported.reason is WarningReason.CORDON:
            yield warning(subject, cause, _uncordon_remedy(_cordon_named_in(text)))
        elif reported.reason in (WarningReason.SCAN_FAILED, WarningReason.SCAN_NOT_PERMITTED):
            yield failure("scan", text, "Check that the host's /dev, /sys and /proc can be read.")
        elif reported.reason is WarningReason.FILES_NOT_WRITTEN:
            yield failure(subject, cause, "Let the agent write its --state-dir and its --cdi-dir.")
        elif reported.reason is WarningReason.NOT_SERVED:
            yield failure("config", text, "Change the config, and test it with `hardpoint check FILE`.")
        else:
            yield warning("scan", text, "Put that right on the node or in the config; no restart is needed.")


def _check_resource(usage: Usage, report: Report) -> Iterator[Finding]:
    name = usage.name
    problems = usage.problems
    shortfall = report.shortfalls.get(name)
    if shortfall and not _is_accounted_for(shortfall, usage, report):
        lost = [id for problem in problems if problem.condition is Kind.LOST for id in problem.devices]
        problems = [problem for problem in problems if problem.condition is not Kind.LOST]
        finding = explain_shortfall(name, shortfall)
        yield replace(finding, cause=finding.cause + _held_by(usage, lost))
    for problem in problems:
        cause, remedy = explain_problem(usage, problem)
        level = failure if problem.condition.is_fault else warning
        yield level(name, cause + _held_by(usage, problem.devices), remedy)
    for holder in usage.holders:
        if holder.stale:
            cause = f"{holder.name} is stale: {why_stale(usage, holder)}"
            yield failure(name, cause, stale_remedy(holder, report.resources.get(name)))
    if shortfall or problems:
        return
    if usage.total:
        left_out = f"; left out: {report.missing[name]}" if name in report.missing else ""
        yield ok(name, f"{usage.total} healthy{left_out}")
        return
    why = report.missing.get(name, "nothing was found")
    if not any(why in finding.cause for finding in report.findings):
        remedy = unmounted_remedy(why) or f"If this node should have some: {lower_first(_DEVICE_REMEDY)}"
        yield warning(name, f"no devices: {why}", remedy)


def _is_accounted_for(shortfall: Shortfall, usage: Usage, report: Report) -> bool:
    """By the devices' own problems, or by a provider's check, which has a better remedy."""
    is_checked = any(shortfall.why in fault.cause for fault in faults(report.findings))
    return shortfall.count <= usage.unhealthy or is_checked


def _held_by(usage: Usage, ids: list[str]) -> str:
    affected = set(ids)
    holders = {holder.name for holder in usage.holders if not affected.isdisjoint(holder.devices)}
    return f"; held by {abridged(sorted(holders))}" if holders else ""


def explain_problem(usage: Usage, problem: Problem) -> tuple[str, str]:
    """Gives the cause and the remedy."""
    cause = f"{len(problem.devices)} of {usage.total} {problem.condition.word}: {problem.reason}"
    names = usage.names(problem.devices)
    if names not in problem.reason:
        cause += f" ({names})"
    if problem.condition is Kind.CORDONED:
        return cause, _uncordon_remedy(f"{usage.name}/{short_id(problem.devices[0])}")
    return cause, _PROBLEM_REMEDIES.get(problem.condition, _DEVICE_REMEDY)


def _uncordon_remedy(device: str) -> str:
    return f"Run `hardpoint uncordon {NODE} {shlex.quote(device)}` when it is fit for use, or gone for good."


def _cordon_named_in(text: str) -> str:
    key = re.search(rf"{re.escape(cordons.PREFIX)}[-\w]+", text)
    return key[0] if key else "DEVICE"


def stale_remedy(holder: Holder, served: Served | None) -> str:
    remedy = f"Restart the container, or run `kubectl -n {holder.namespace} delete pod {holder.pod}`."
    if served and served.recovery != "none":
        return f"{remedy} If recovery does not do that soon, the pod's Events say why."
    return f"{remedy} `recovery: restart` in the config does that for you."


def explain_shortfall(name: str, shortfall: Shortfall) -> Finding:
    if shortfall.why == UNCONFIGURED:
        return failure(
            name, str(shortfall), f"Add an entry for {name} to the config, or correct its `expect`."
        )
    remedy = unmounted_remedy(shortfall.why) or _DEVICE_REMEDY
    if shortfall.expected:
        return failure(name, str(shortfall), f"{remedy} Or lower `expect` in the config.")
    return failure(
        name, str(shortfall), f"{remedy} If it is gone for good, run `hardpoint forget {NODE} {name}`."
    )


def why_stale(usage: Usage, holder: Holder) -> str:
    names = usage.names(holder.devices)
    return holder.stale if names in holder.stale else f"{holder.stale} ({names})"


def unmounted_remedy(why_missing: str) -> str:
    """The agent's pod sees only /dev, /sys and /proc of the host. For those, this is empty."""
    if not re.search(r"nothing matches /(?!(dev|sys|proc)/)", why_missing):
        return ""
    return "If the node has that path, the agent cannot see it: add it to the chart's agent.extraHostPaths."


def _check_state(report: Report) -> Iterator[Finding]:
    for path in report.damaged:
        remedy = "Check the node's disk, and that pods which hold ports or claims work. Then delete the file."
        yield warning("state", f"{path} is a damaged state file that was set aside", remedy)
    if report.resources and not report.holds_known:
        cause = "PodResources does not answer, so devices are withheld by the kubelet's checkpoint alone"
        remedy = (
            "Put the kubelet's root right. Until then, a device may stay withheld after its pod has ended."
        )
        yield warning("holders", cause, remedy)


def _check_modes(report: Report) -> Iterator[Finding]:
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
        cause = f"{abridged(sorted(paths))}: {describe_mode(file)}, which a non-root container may be refused"
        yield Finding("ok", "device modes", cause, mode_remedy(file))


def describe_mode(file: File) -> str:
    return f"mode {file.mode:04o}, owner {file.uid}, group {file.gid}"


def mode_remedy(file: File) -> str:
    owner = "Set `owner: container` in the resource's section of the config, and create the pod again."
    if file.mode & 0o060 == 0o060:
        return f"{owner} Or add {file.gid} to the pod's securityContext.supplementalGroups."
    return f"{owner} Or give the file a group and mode 0660 with a udev rule, and the pod that group."


def _check_node_object(report: Report, node: Object, slices: list[Object] | None) -> list[Finding]:
    found = [*_check_node_state(report, node), *check_huge_pages(report, node)]
    if not report.observing:
        found += _check_advertised(report, node, slices)
        found += _check_node_facts(report, node)
    if found or report.shortfalls:
        return found
    return [ok("Node", "agrees with the hardware")]


def _check_node_state(report: Report, node: Object) -> Iterator[Finding]:
    if not is_ready(node):
        yield explain_unready_node(node)
    if any(taint["key"] == report.startup_taint for taint in dig(node, "spec", "taints") or ()):
        cause = f"the startup taint {report.startup_taint} still waits for {', '.join(report.expected)}"
        yield failure("Node", cause, f"Put right the other findings, or correct --expect. {READ_AGENT_LOG}")
    hanging = re.match(r"v1\.34\.[01]\b", dig(node, "status", "nodeInfo", "kubeletVersion") or "")
    if hanging and any(served.api == "dra" for served in report.resources.values()):
        cause = f"kubelet {hanging[0]} hangs once its connection to a DRA driver has been idle for 30 minutes"
        yield warning("Node", cause, "Upgrade to 1.34.2 or later.")


def explain_unready_node(node: Object) -> Finding:
    cause = f"not ready: {condition(node, 'Ready').get('message', 'the kubelet has not reported')}"
    return failure("Node", cause, f"Check the kubelet and the container runtime on {NODE}.")


def huge_page_sources(declarations: Mapping[str, Declaration]) -> str:
    """What reserves huge pages for each provider, in brackets that can end a sentence."""
    resources = (resource for declaration in declarations.values() for resource in declaration.resources)
    sources = [resource.pages_from for resource in resources if resource.pages_from]
    return f" ({'; '.join(sources)})" if sources else ""


def uncounted_pages_remedy(report: Report) -> str:
    sources = huge_page_sources(report.declarations)
    return (
        "The kubelet counts huge pages only when it starts: restart it, "
        f"and order kubelet.service after the service that reserves them{sources}."
    )


def check_huge_pages(report: Report, node: Object) -> Iterator[Finding]:
    capacity = amounts(dig(node, "status", "capacity"))
    for served in report.resources.values():
        for name, reserved in served.needs.items():
            counted = capacity.get(name, 0)
            if counted == reserved:
                continue
            cause = f"the kernel has {format_binary(reserved)}, but the Node's capacity is "
            level = warning if counted else failure
            yield level(name, cause + format_binary(counted), uncounted_pages_remedy(report))


def _check_advertised(report: Report, node: Object, slices: list[Object] | None) -> Iterator[Finding]:
    """Whether the scheduler sees each resource that has healthy devices."""
    if report.unready or report.kubelet.plugin_error:
        return  # Those are the cause, and have findings of their own.
    allocatable = amounts(dig(node, "status", "allocatable"))
    sliced = sliced_devices(slices or ())
    unseen = []
    for name, served in report.resources.items():
        in_a_slice = slices is None or name in sliced
        is_seen = in_a_slice if served.api == "dra" else allocatable.get(name)
        if served.healthy and not is_seen:
            unseen.append(name)
    if unseen:
        cause = f"the scheduler sees none of {', '.join(unseen)}, though there are healthy ones"
        remedy = f"If the agent has just started, wait 10 s. Otherwise {lower_first(READ_AGENT_LOG)}"
        yield failure("Node", cause, remedy)


def _check_node_facts(report: Report, node: Object) -> Iterator[Finding]:
    """Whether the Node has the capacity and the labels that the agent itself writes."""
    refused = refused_keys(node)
    for kind, name in sorted(refused):
        cause = f"the API server refuses the agent's change to {name} in its {kind}"
        retry = f"The refusal is in {AGENT_LOG}, and it tries again within 5 minutes."
        level = failure if kind == "capacity" else warning
        yield level("Node", cause, f"{_REFUSAL_REMEDIES[kind]} {retry}")
    remedy = "The agent needs NODE_NAME and the right to patch nodes/status; its log names a refusal."
    allocatable = amounts(dig(node, "status", "allocatable"))
    for name, number in report.capacity.items():
        if not allocatable.get(name) and ("capacity", name) not in refused:
            yield failure(name, f"the host has {format_binary(number)}, but the Node has none", remedy)
    absent = [
        f"{key}={value}"
        for key, value in report.labels.items()
        if key not in labels_of(node) and ("labels", key) not in refused
    ]
    if absent:
        yield warning("Node", f"lacks the labels {', '.join(absent)}", remedy)


def not_allocatable(usage: Usage) -> Finding:
    """All that the Node object alone can tell."""
    cause = f"{usage.unhealthy} of {usage.total} are not allocatable: unhealthy, or the agent is down"
    return failure(usage.name, cause, f"Run `{IN_AGENT}hardpoint doctor` on {NODE}.")


def check_config(report: Report) -> Iterator[Finding]:
    """What only a running agent knows of its config."""
    if report.recovery_obstacle:
        remedy = (
            "Give the agent what it lacks. With the chart, host.criSocket must be the runtime's socket, "
            "and runtimeSocket not false."
        )
        yield warning("recovery", f"may only be able to report: {report.recovery_obstacle}", remedy)
    if report.pending:
        cause = f"the agent has not applied a change of {abridged(report.pending)}, which needs a restart"
        remedy = "Restart it now, and change the pods' manifests to match. Or undo the change."
        yield failure("config", cause, remedy)
    if report.config_refusal:
        cause = f"the agent keeps an earlier config, which a restart would lose: {report.config_refusal}"
        remedy = "Correct the config, and test it with `hardpoint check --strict FILE`."
        yield failure("config", cause, remedy)


def check_agent(report: Report) -> Iterator[Finding]:
    """What a running agent says of its own config and registration."""
    yield from check_config(report)
    if report.observing:
        yield OBSERVING
    for name, served in report.resources.items():
        if served.left_to:
            yield left_to_plugin(name, served.left_to)
    if kubelet_is_unreachable(report):
        return  # That is why it is not ready, and has a finding of its own.
    for reason in report.unready:
        yield failure("registration", f"the agent is not ready: {reason}", READ_AGENT_LOG)


def agent_faults(report: Report) -> list[Finding]:
    """Whatever may keep a running agent from serving."""
    return faults([*check_access(report), *check_agent(report)])


def left_to_plugin(resource: str, socket: str) -> Finding:
    remedy = "Remove that plugin from the node: hardpoint then takes over by itself."
    return warning(resource, f"left to the plugin at {socket}", remedy)
