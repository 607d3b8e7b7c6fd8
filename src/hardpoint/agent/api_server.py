"""Connects to the API server, if there is one. Devices are served without it."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from hardpoint._util.aio import Backoff, in_daemon_thread, reconcile
from hardpoint._util.errors import ConfigError
from hardpoint.agent.context import Context
from hardpoint.api.model import NodeFacts
from hardpoint.config import Options
from hardpoint.controllers.missing import follow_forgetting
from hardpoint.linux.addresses import ip_addresses

if TYPE_CHECKING:
    from hardpoint.clients.kube import Client, Object

log = logging.getLogger(__name__)

_TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
_HEAD_START_SECONDS = 0.2


def why_no_api_server(options: Options) -> str:
    has_service_account = "KUBERNETES_SERVICE_HOST" in os.environ and os.path.exists(_TOKEN)
    if not options.kubeconfig and not has_service_account:
        return "there is no service account and no --kubeconfig"
    if not options.node_name:
        return "neither NODE_NAME nor --node-name is set"
    return ""


async def use_api_server(context: Context) -> None:
    options = context.options
    core = context.core
    obstacle = why_no_api_server(options)
    if obstacle:
        await core.snapshot.until(lambda snapshot: snapshot.node != NodeFacts() or options.startup_taint)
        log.warning("the Node's capacity, labels, annotations and taint are left alone: %s", obstacle)
        return

    # Loading the client takes a while, and the kubelet should hear of devices first.
    await core.until_ready()
    await asyncio.sleep(_HEAD_START_SECONDS)

    async def connect_and_run() -> None:
        client = await in_daemon_thread(lambda: _connect(options.kubeconfig))
        async with client:
            await _run_controllers(context, client)

    await reconcile("connecting to the API server", connect_and_run, backoff=Backoff(1, 60))


async def protect_api_server(host_name: str, protect: Callable[[list[str]], None]) -> None:
    """Pass the API server's addresses to `protect`, so that the port that leads there stays on the node."""

    async def look_up() -> None:
        try:
            found = await in_daemon_thread(lambda: socket.getaddrinfo(host_name, None))
        except UnicodeError as error:
            raise ConfigError(f"it is not a host name: {error}") from error
        protect(ip_addresses(str(address[0]) for *_, address in found))

    await reconcile(f"looking up the API server {host_name}", look_up)


def _connect(kubeconfig: str) -> "Client":
    from hardpoint.clients.kube import Client

    return Client.connect(kubeconfig)


async def _run_controllers(context: Context, client: "Client") -> None:
    from hardpoint.controllers.node.cordons import follow_cordons
    from hardpoint.controllers.node.counts import CountPublisher
    from hardpoint.controllers.node.events import raise_events
    from hardpoint.controllers.node.mirror import NodeMirror
    from hardpoint.controllers.node.reconciler import NodeReconciler
    from hardpoint.controllers.node.recorder import Recorder

    options = context.options
    core = context.core
    connection = context.connection
    mirror = NodeMirror(client, options.node_name)
    counts = CountPublisher(mirror, connection.told, options.kubelet_root)
    try:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(mirror.watch())
            tasks.create_task(NodeReconciler(mirror, options, core.snapshot, connection.sliced).run())
            tasks.create_task(follow_cordons(mirror, core))
            tasks.create_task(follow_forgetting(mirror, core))
            tasks.create_task(counts.run())
            tasks.create_task(context.page_access.follow_node(mirror, options.listen))
            tasks.create_task(raise_events(Recorder(client, options.node_name), core.snapshot))
            tasks.create_task(protect_api_server(client.host, context.protect))
            connection.client.set(client)
            async for node in mirror.latest.values():
                connection.node_uid.set(node["metadata"]["uid"] if node else "")
                if node:
                    context.protect(_node_addresses(node))
    except asyncio.CancelledError:
        await counts.publish_stop()
        raise


def _node_addresses(node: "Object") -> list[str]:
    entries = node.get("status", {}).get("addresses") or ()
    return ip_addresses(entry.get("address", "") for entry in entries)
