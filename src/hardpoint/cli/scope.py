"""Whether `doctor`, `status` and `suggest` look at this machine or at a cluster, and how they read each."""

import asyncio
import gc
import os
import socket
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from hardpoint._util import logs
from hardpoint._util.aio import in_daemon_thread
from hardpoint._util.errors import ConfigError, HardpointError
from hardpoint.agent.context import look
from hardpoint.agent.report import Replicas, Report, Served, survey
from hardpoint.api.conditions import Kind
from hardpoint.cli import options
from hardpoint.cli.cluster.fleet import Fleet, Progress, no_progress, read_fleet
from hardpoint.cli.cluster.queries import NoSuchNodeError
from hardpoint.cli.cluster.reports import fetch_reports
from hardpoint.cli.own_agent import source_in_force
from hardpoint.clients.credentials import NoClusterError
from hardpoint.clients.kube import Client
from hardpoint.config import Config, Options
from hardpoint.core.names import unnamed

# A fleet's objects have no cycles. With the default of 700, collecting takes a quarter of the time.
_OBJECTS_PER_COLLECTION = 200_000


class Scope:
    def __init__(self, flags: Mapping[str, Any]) -> None:
        """`flags` are the values of `options.scope_flags`."""
        agent_flags = dict(flags)
        self._context = agent_flags.pop("context")
        wants_cluster = agent_flags.pop("cluster") or self._context
        self.nodes: list[str] = agent_flags.pop("nodes")
        self.all_namespaces: bool = agent_flags.pop("all_namespaces")
        self.source = source_in_force(agent_flags)
        self.config = self.source.load()
        self.options = self.config.options
        logs.configure("warning", self.options.log_format)
        self.agents_namespace = options.namespace()
        self.namespace = "" if self.all_namespaces else self.agents_namespace
        self.progress: Progress = no_progress
        self.node_name = self.options.node_name or socket.gethostname().lower()
        wants_other_nodes = any(node != self.node_name for node in self.nodes)
        self.on_node = not wants_cluster and not wants_other_nodes and _is_a_node(self.options)
        if not self.nodes and self.options.node_name:
            self.nodes = [self.options.node_name]

    def connect(self) -> Client:
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        try:
            return Client.connect(self.options.kubeconfig, self._context)
        except NoClusterError as error:
            if self.on_node:
                raise
            unseen = f"{self.options.plugin_directory} is absent, or needs root"
            raise ConfigError(f"{error}. Nor is this seen to be a node: {unseen}") from error

    async def read_fleet(self, client: Client) -> Fleet:
        """The nodes that were named, or all of them, with their agents' reports."""
        nodes = set(self.nodes)
        only_node = min(nodes) if len(nodes) == 1 else ""
        fleet = await read_fleet(client, self.config.kinds, only_node, self.agents_namespace, self.progress)
        if not fleet.nodes and fleet.gaps:
            raise HardpointError(f"{'; '.join(fleet.gaps)}: use a kubeconfig that can, or try `doctor --pod`")
        unknown = nodes - fleet.nodes.keys()
        if unknown:
            raise NoSuchNodeError(min(unknown))
        if nodes:
            fleet.nodes = {name: node for name, node in fleet.nodes.items() if name in nodes}
        await fetch_reports(client, fleet, fleet.nodes, self.progress)
        return fleet


def _is_a_node(settings: Options) -> bool:
    """To the kubectl plugin, a machine is no node unless the flags name its places."""
    defaults = Options()
    for place in ("host_root", "plugin_directory", "kubelet_root"):
        if getattr(settings, place) != getattr(defaults, place):
            return True
    # The plugin directory is the one path that every distribution keeps.
    return not options.is_kubectl_plugin() and os.path.isdir(settings.plugin_directory)


async def report_here(config: Config) -> Report:
    """What an agent with this config would report of this machine."""
    snapshot = await look(config)
    surveying = in_daemon_thread(lambda: survey(config.options, snapshot, config.providers, []))
    try:
        report = await asyncio.wait_for(surveying, 2 * config.options.scan_timeout)
    except TimeoutError:
        raise HardpointError("a read of the host hangs; see `dmesg`, or raise --scan-timeout") from None
    return _with_lost_devices(report)


def _with_lost_devices(report: Report) -> Report:
    """One look has no memory of a device that has gone, but its holder shows that it was there."""
    resources = dict(report.resources)
    for name, why in report.missing.items():
        holds = [hold for hold in report.holds if hold.resource == name]
        if not holds:
            continue
        served = resources.get(name, Served(holds[0].api))
        present = {id for replicas in served.replicas for id in replicas.ids}
        lost = []
        for id in sorted({hold.id for hold in holds} - present):
            known_as = report.unlisted.get(f"{name}/{id}", unnamed(id))
            lost.append(Replicas([id], f"lost: {why}", kind=Kind.LOST, name=known_as))
        if lost and not served.left_to:
            resources[name] = replace(served, replicas=[*served.replicas, *lost])
    return replace(report, resources=resources)
