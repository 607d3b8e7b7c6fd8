"""The two vantage points, the node and the cluster, and what each command does from them."""

import os
import socket
from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import replace

from hardpoint._util.errors import ConfigError, HardpointError
from hardpoint.agent.report import Report
from hardpoint.api.model import DRA_DRIVER, Finding
from hardpoint.clients.credentials import NoClusterError
from hardpoint.clients.kube import ApiError, Client, url
from hardpoint.config import Config, Options
from hardpoint.doctor import agents, local, suggesting
from hardpoint.doctor.findings import across_nodes, failure, ok, warning
from hardpoint.doctor.fleet import DRA, Fleet, Progress, fetch_reports, listed, read_fleet, unshown
from hardpoint.doctor.names import Usages, offered
from hardpoint.doctor.node import check_access, check_agent, check_config, check_node, not_allocatable
from hardpoint.doctor.objects import condition, full_name, requested
from hardpoint.doctor.pod import explain_from_node, explain_pod, gaps
from hardpoint.doctor.usage import Usage, in_cluster, on_node
from hardpoint.inventory import cordons
from hardpoint.inventory.changes import abridged
from hardpoint.suggest import Suggestions
from hardpoint.webhook.diagnosis import TRIGGER, check_webhook


class NodeStatus(Struct):
    name: str
    resources: list[Usage]


class Status(Struct):
    nodes: list[NodeStatus]
    warnings: list[str]


class Examiner:
    def __init__(
        self, config: Config, cluster: bool, context: str | None, namespace: str = "", remote: bool = False
    ) -> None:
        """With `remote`, a machine is no node unless the flags name its places."""
        self._config, self._context, self._namespace = config, context, namespace
        self.progress: Progress = unshown
        options = self._options = config.options
        # The plugin directory is the one path that every distribution keeps.
        places = ("host_root", "plugin_directory", "kubelet_root")
        placed = any(getattr(options, each) != getattr(Options(), each) for each in places)
        self.on_node = not (cluster or context) and (
            placed or (not remote and os.path.isdir(options.plugin_directory))
        )
        self._node_name = options.node_name or socket.gethostname().lower()

    def _connect(self) -> Client:
        try:
            return Client.connect(self._options.kubeconfig, self._context)
        except NoClusterError as error:
            if self.on_node:
                raise
            unseen = f"{self._options.plugin_directory} is absent, or needs root"
            raise ConfigError(f"{error}. Nor is this seen to be a node: {unseen}") from error

    async def status(self, nodes: Collection[str] = ()) -> Status:
        """Of these nodes, or of all that can be seen from here."""
        if self.on_node and set(nodes) <= {self._node_name}:
            report = await local.report_here(self._config)
            faults = [f"{each.cause}. {each.remedy}" for each in check_access(report) if each.level != "ok"]
            unknown = [] if report.holds_known else faults or ["the kubelet does not say who holds devices"]
            # The counts are of this command's own scan, so say where the kubelet has others.
            checked = await local.check_registration(report, self._options)
            differences = [
                f"{each.subject}: {each.cause}. {each.remedy}" for each in checked if each.level != "ok"
            ]
            return Status(
                [NodeStatus(self._node_name, list(on_node(report).values()))],
                unknown + differences + _of_cordons(report),
            )
        async with self._connect() as client:
            fleet = await self._read_fleet(client, nodes)
        found = [
            NodeStatus(node, [each for name, each in usage.items() if _is_ours(name, each, fleet, node)])
            for node, usage in in_cluster(fleet).items()
        ]
        silent = {node: [warning("", why, "")] for node, why in fleet.silent.items()}
        warnings = fleet.gaps + [f"no IDs or reasons {each.cause}" for each in across_nodes(silent)]
        warnings += (
            f"{node}: {text}" for node, each in sorted(fleet.reports.items()) for text in _of_cordons(each)
        )
        return Status(found, warnings)

    async def _read_fleet(self, client: Client, nodes: Collection[str] = ()) -> Fleet:
        only = (min(nodes) if len(nodes) == 1 else "") if nodes else self._options.node_name
        fleet = await read_fleet(client, self._config.kinds, only, self._namespace, self.progress)
        if not fleet.nodes and fleet.gaps:
            raise HardpointError(f"{'; '.join(fleet.gaps)}: use a kubeconfig that can, or try `doctor --pod`")
        if unknown := set(nodes) - fleet.nodes.keys():
            raise HardpointError(f"there is no Node {min(unknown)}; see `kubectl get nodes`")
        fleet.nodes = {name: each for name, each in fleet.nodes.items() if not nodes or name in nodes}
        await fetch_reports(client, fleet, fleet.nodes, self.progress)
        return fleet

    async def suggestions(self) -> Suggestions:
        if self.on_node:
            return await suggesting.here(self._config)
        async with self._connect() as client:
            return await suggesting.of_node(client, self._options.node_name, self._namespace)

    async def doctor(self, listen: str = "") -> list[Finding]:
        """`listen` is the address of this node's agent, if it is known."""
        remedy = "Correct the config, and test it with `hardpoint check FILE`."
        findings = [warning("config", text, remedy) for text in self._config.warnings]
        if not self.on_node:
            return findings + await self._doctor_of_cluster()
        if listen:
            try:
                agent = await local.ask_agent(listen)
            except HardpointError as error:
                findings.append(warning("agent", str(error), "Start the agent, or correct --listen."))
            else:
                if agent.cleanup:
                    return [agents.cleaning(agent.cleanup)]
                findings += check_config(agent)
        return findings + await self._doctor_here()

    async def _doctor_here(self) -> list[Finding]:
        report = await local.report_here(self._config)
        findings = await local.check_registration(report, self._options)
        report = replace(report, unready=[each.cause for each in findings if each.level == "failure"])
        findings += local.check_audit_log(report, self._options.host_root)
        node = slices = None
        try:
            async with self._connect() as client:
                node = await client.get(url("/api/v1/nodes/{}", self._node_name))
                ours = f"spec.driver={DRA_DRIVER},spec.nodeName={self._node_name}"
                slices = await listed(client, f"{DRA}/resourceslices", [], fieldSelector=ours)
                if TRIGGER in report.capacity:
                    findings.append(await check_webhook(client, client.namespace))
        except NoClusterError:
            remedy = "Pass --kubeconfig FILE, or run this in the agent's pod."
            findings.append(
                warning("Node", "not checked, nor is the webhook: there is no kubeconfig", remedy)
            )
        except ApiError as error:
            level = warning if error.status == 404 and not self._options.node_name else failure
            remedy = "Check --node-name." if error.status == 404 else "Check the credentials and the network."
            findings.append(
                level("Node", f"cannot be read: {error}", f"{remedy} Device plugins work without it.")
            )
        return [*check_node(report, node, slices), *findings]

    async def _doctor_of_cluster(self) -> list[Finding]:
        async with self._connect() as client:
            fleet = await self._read_fleet(client)
            usage = in_cluster(fleet)
            webhook = [await check_webhook(client, client.namespace)] if TRIGGER in offered(usage) else []
        by_node = {node: _of_node(node, fleet, usage) for node in fleet.nodes}
        return [
            *agents.check_installed(fleet),
            *across_nodes(by_node),
            *webhook,
            *_pending(fleet, self._namespace),
            *gaps(fleet),
        ]

    async def doctor_of_pod(self, namespace: str | None, name: str) -> list[Finding]:
        namespace = namespace or self._namespace
        try:
            async with self._connect() as client:
                namespace = namespace or client.namespace
                here = {self._node_name: lambda: local.report_here(self._config)} if self.on_node else {}
                return await explain_pod(client, self._config.kinds, namespace, name, here, self.progress)
        except (ApiError, NoClusterError) as error:
            if not self.on_node:
                raise
            why = "this role cannot read pods" if getattr(error, "status", 0) == 403 else str(error)
            return explain_from_node(await local.report_here(self._config), namespace or "default", name, why)


def _of_cordons(report: Report) -> list[str]:
    """Those that are in no row, since they are not valid or their hardware is away."""
    return [text for text in report.warnings if text.startswith(cordons.WARNING)]


def _is_ours(name: str, usage: Usage, fleet: Fleet, node: str) -> bool:
    """Without the agent's word, any extended resource may be a device file."""
    report = fleet.reports.get(node)
    if report is None or node in fleet.silent or usage.api == "dra":
        return "/" in name
    return name in fleet.declared or name in report.resources or name in report.capacity


def _of_node(node: str, fleet: Fleet, usage: Usages) -> Iterator[Finding]:
    yield from agents.check_pod_of(fleet, node)
    if agents.runs_cleanup(fleet, node):
        return
    if report := fleet.reports.get(node):
        slices = fleet.slices_by_node[node]
        unread = any("resourceslices" in gap for gap in fleet.gaps)
        yield from check_node(report, fleet.nodes[node], None if unread else slices)
        yield from check_agent(report)
        return
    cordoned = cordons.parse(fleet.nodes[node]["metadata"].get("annotations") or {}).cordons.values()
    for name, each in usage[node].items():
        if "/" in name and each.api != "node" and each.unhealthy and cordoned:
            names = abridged([f"{cordon.device} ({cordon.message})" for cordon in cordoned])
            cause = f"{each.unhealthy} of {each.total} are not allocatable, and the node has cordons: {names}"
            yield warning(name, cause, not_allocatable(each).remedy)
        elif "/" in name and each.api != "node" and each.unhealthy:
            yield not_allocatable(each)
        elif "/" in name and each.api != "node" and each.total:
            yield ok(name, f"{each.total} allocatable")


def _pending(fleet: Fleet, namespace: str) -> Iterator[Finding]:
    waiting = [
        full_name(pod)
        for pod in fleet.pods or ()
        if namespace in ("", pod["metadata"]["namespace"])
        and condition(pod, "PodScheduled").get("reason") == "Unschedulable"
        and (pod["spec"].get("resourceClaims") or any("/" in name for name in requested(pod)))
    ]
    if waiting:
        cause = f"asking for devices and Pending: {abridged(waiting)}"
        yield warning("pods", cause, f"Run `hardpoint doctor --pod {waiting[0]}`.")
