"""`hardpoint doctor` with no pod named: every check of this node, or of the whole cluster."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from hardpoint._util.errors import HardpointError
from hardpoint.api.model import Finding
from hardpoint.cli.cluster.fleet import Fleet
from hardpoint.cli.cluster.objects import Object, annotations_of, is_ready
from hardpoint.cli.cluster.queries import our_slices
from hardpoint.cli.cluster.usage import Usage, in_cluster, offered
from hardpoint.cli.doctor import agent_pods, local
from hardpoint.cli.doctor.agent import check_agent, check_config
from hardpoint.cli.doctor.findings import (
    access_gaps,
    across_nodes,
    failure,
    failures,
    ok,
    warning,
    with_names,
)
from hardpoint.cli.doctor.node import check_node
from hardpoint.cli.doctor.node_object import explain_unready_node, not_allocatable
from hardpoint.cli.doctor.policy import check_policy
from hardpoint.cli.doctor.reboots import check_reboots
from hardpoint.cli.doctor.workloads import check_workloads
from hardpoint.cli.scope import Scope, report_here
from hardpoint.clients.credentials import NoClusterError
from hardpoint.clients.kube import ApiError, url
from hardpoint.core import cordons
from hardpoint.core.names import abridged
from hardpoint.webhook.diagnosis import check_webhook, needs_webhook


async def check_everything(scope: Scope, listen: str) -> list[Finding]:
    """`listen` is the address of this node's agent, if it is known."""
    remedy = "Correct the config, and test it with `hardpoint check FILE`."
    findings = [warning("config", text, remedy) for text in scope.config.warnings]
    if not scope.on_node:
        return findings + await _check_cluster(scope)
    if listen:
        try:
            agent_report = await local.ask_agent(listen)
        except HardpointError as error:
            findings.append(warning("agent", str(error), "Start the agent, or correct --listen."))
        else:
            if agent_report.cleanup:
                return [agent_pods.cleanup_warning(agent_report.cleanup)]
            findings += check_config(agent_report)
    findings += await _check_this_node(scope)
    return [with_names(finding, scope.node_name) for finding in findings]


async def _check_this_node(scope: Scope) -> list[Finding]:
    report = await report_here(scope.config)
    findings = await local.check_registration(report, scope.options)
    report = replace(report, unready=[finding.cause for finding in failures(findings)])
    findings += local.check_audit_log(report, scope.options.host_root)
    node = slices = None
    try:
        async with scope.connect() as client:
            node = await client.get(url("/api/v1/nodes/{}", scope.node_name))
            slices = await our_slices(client, scope.node_name)
            if needs_webhook(report.capacity):
                findings.append(await check_webhook(client, client.namespace))
    except NoClusterError:
        remedy = "Pass --kubeconfig FILE, or run this in the agent's pod."
        findings.append(warning("Node", "not checked, nor is the webhook: there is no kubeconfig", remedy))
    except ApiError as error:
        findings.append(_explain_unread_node(error, name_was_given=bool(scope.options.node_name)))
    return [*check_node(report, node, slices), *findings]


def _explain_unread_node(error: ApiError, name_was_given: bool) -> Finding:
    not_found = error.status == 404
    level = warning if not_found and not name_was_given else failure
    remedy = "Check --node-name." if not_found else "Check the credentials and the network."
    return level("Node", f"cannot be read: {error}", f"{remedy} Device plugins work without it.")


async def _check_cluster(scope: Scope) -> list[Finding]:
    async with scope.connect() as client:
        fleet = await scope.read_fleet(client)
        usage = in_cluster(fleet)
        findings = list(agent_pods.check_installed(fleet))
        by_node = {node: check_fleet_node(node, fleet, usage[node]) for node in fleet.nodes}
        findings += across_nodes(by_node, fleet)
        if needs_webhook(offered(usage)):
            findings.append(await check_webhook(client, client.namespace))
        findings += await check_policy(client, fleet)
        findings += await check_reboots(client, fleet, usage)
        findings += await check_workloads(client, fleet, scope.namespace)
    return findings + access_gaps(fleet.gaps)


def check_fleet_node(node: str, fleet: Fleet, resources: Mapping[str, Usage]) -> Iterator[Finding]:
    report = fleet.reports.get(node)
    if report is None and fleet.agents_on(node) and not is_ready(fleet.nodes[node]):
        yield explain_unready_node(fleet.nodes[node])  # All else follows from that.
        return
    agent_findings = list(agent_pods.check_agent_pods(fleet, node))
    yield from agent_findings
    if agent_pods.runs_cleanup(fleet, node):
        return
    if report is None:
        if not failures(agent_findings):  # While the agent is down, nothing is allocatable.
            yield from _check_without_report(fleet.nodes[node], resources)
        return
    slices = None if fleet.slices is None else fleet.slices_by_node[node]
    yield from check_node(report, fleet.nodes[node], slices)
    yield from check_agent(report)


def _check_without_report(node: Object, resources: Mapping[str, Usage]) -> Iterator[Finding]:
    cordoned = cordons.parse(annotations_of(node)).cordons.values()
    for name, usage in resources.items():
        if usage.api == "node" or not usage.total:
            continue
        if not usage.unhealthy:
            yield ok(name, f"{usage.total} allocatable")
        elif cordoned:
            names = abridged([f"{cordon.device} ({cordon.message})" for cordon in cordoned])
            cause = (
                f"{usage.unhealthy} of {usage.total} are not allocatable, and the node has cordons: {names}"
            )
            yield warning(name, cause, not_allocatable(usage).remedy)
        else:
            yield not_allocatable(usage)
