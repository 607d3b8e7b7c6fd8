"""Whether the Node object agrees with what its agent reports. Nothing here does I/O."""

import re
from collections.abc import Iterator, Mapping

from hardpoint.agent.report import Report
from hardpoint.api.declaration import Declaration
from hardpoint.api.model import Finding
from hardpoint.cli.cluster.objects import Object, amounts, condition, dig, is_ready, labels_of, sliced_devices
from hardpoint.cli.cluster.usage import Usage
from hardpoint.cli.doctor.findings import (
    AGENT_LOG,
    IN_AGENT,
    NODE,
    READ_AGENT_LOG,
    failure,
    lower_first,
    ok,
    warning,
)
from hardpoint.controllers.node.facts import refused_keys
from hardpoint.linux.quantity import format_binary

_REFUSAL_REMEDIES = {
    "labels": "Add its prefix to the chart's policy.labelPrefixes.",
    "annotations": "Add its prefix to the chart's policy.annotationPrefixes.",
    "capacity": "An agent may set only extended resources, such as example.com/NAME.",
}


def check_node_object(report: Report, node: Object, slices: list[Object] | None) -> list[Finding]:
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
