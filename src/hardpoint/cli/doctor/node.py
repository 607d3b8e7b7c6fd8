"""What is wrong with one node's hardware and holders, from its report. Nothing here does I/O."""

import re
import shlex
from collections.abc import Iterator

from msgspec.structs import replace

from hardpoint.agent.report import SCAN_REMEDY, Report, Served
from hardpoint.api.conditions import Kind
from hardpoint.api.model import Finding
from hardpoint.cli.cluster.objects import Object
from hardpoint.cli.cluster.usage import Holder, Problem, Usage, on_node
from hardpoint.cli.doctor.findings import (
    NODE,
    delete_command,
    failure,
    faults,
    lower_first,
    ok,
    warning,
)
from hardpoint.cli.doctor.modes import note_restricted_files
from hardpoint.cli.doctor.node_object import check_node_object
from hardpoint.cli.doctor.runtime import check_access, check_cdi
from hardpoint.cli.doctor.seccomp import check_profile_directory
from hardpoint.core.names import abridged, short_id
from hardpoint.core.snapshot import NodeWarning, Shortfall, ShortfallReason, WarningReason

_DEVICE_REMEDY = "Put that right on the node, where `dmesg` may say more. The agent notices by itself."
_PROBLEM_REMEDIES = {
    Kind.WITHHELD: "They come back as the pods that hold them end.",
    Kind.WITHDRAWN: "Nothing is broken. A pod that has one keeps it, and the ID goes once no pod has it.",
}


def check_node(report: Report, node: Object | None, slices: list[Object] | None) -> Iterator[Finding]:
    """`node` and `slices` are None if the API server cannot be asked."""
    yield from _check_hardware(report)
    yield from note_restricted_files(report)
    yield from _check_state(report)
    yield from check_access(report)
    yield from check_cdi(report, node)
    yield from check_profile_directory(report)
    if node:
        yield from check_node_object(report, node, slices)


def _check_hardware(report: Report) -> Iterator[Finding]:
    yield from report.findings
    for reported in report.warnings:
        if not _repeats_a_check(reported, report):
            yield _explain_warning(reported)
    for usage in on_node(report).values():
        yield from _check_resource(usage, report)
    if not report.resources and not report.shortfalls and not faults(report.findings):
        yield ok("hardware", "none found, so the agent idles; `hardpoint scan` says what it looked for")


def _explain_warning(reported: NodeWarning) -> Finding:
    text = reported.message
    match reported.reason:
        case WarningReason.CORDON:
            return warning("cordon", text.removeprefix("cordon: "), _uncordon_remedy(reported.subject))
        case WarningReason.FILES_NOT_WRITTEN:
            cause = text.removeprefix(f"{reported.subject}: ")
            return failure(reported.subject, cause, "Let the agent write its --state-dir and its --cdi-dir.")
        case WarningReason.SCAN_FAILED | WarningReason.SCAN_NOT_PERMITTED:
            return failure("scan", text, SCAN_REMEDY)
        case WarningReason.NOT_SERVED:
            return failure("config", text, "Change the config, and test it with `hardpoint check FILE`.")
    return warning("scan", text, "Put that right on the node or in the config; no restart is needed.")


def _repeats_a_check(reported: NodeWarning, report: Report) -> bool:
    """A provider's scan and its checks give plain text, so only the words can show that they are the same."""
    if reported.reason is not WarningReason.PROVIDER:
        return False
    cause = reported.message.partition(": ")[2] or reported.message
    return any(cause in fault.cause for fault in faults(report.findings))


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
    if name not in report.diagnosed:
        why = report.missing.get(name, "nothing was found")
        remedy = unmounted_remedy(why) or f"If this node should have some: {lower_first(_DEVICE_REMEDY)}"
        yield warning(name, f"no devices: {why}", remedy)


def _is_accounted_for(shortfall: Shortfall, usage: Usage, report: Report) -> bool:
    """Whether the devices' own problems explain it, or a provider's check, which has a better remedy."""
    if shortfall.count <= usage.unhealthy:
        return True
    if shortfall.found or usage.name not in report.diagnosed:
        return False
    return shortfall.reason in (ShortfallReason.NOT_FOUND, ShortfallReason.UNUSABLE)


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


def stale_remedy(holder: Holder, served: Served | None) -> str:
    remedy = f"Restart the container, or run {delete_command(holder.namespace, holder.pod)}."
    if served and served.recovery != "none":
        return f"{remedy} If recovery does not do that soon, the pod's Events say why."
    return f"{remedy} `recovery: restart` in the config does that for you."


def explain_shortfall(name: str, shortfall: Shortfall) -> Finding:
    repair = unmounted_remedy(shortfall.why) or _DEVICE_REMEDY
    if shortfall.reason is ShortfallReason.UNCONFIGURED:
        remedy = f"Add an entry for {name} to the config, or correct its `expect`."
    elif shortfall.expected:
        remedy = f"{repair} Or lower `expect` in the config."
    else:
        remedy = f"{repair} If it is gone for good, run `hardpoint forget {NODE} {name}`."
    return failure(name, str(shortfall), remedy)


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
