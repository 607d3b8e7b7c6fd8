"""Connects to the API server, if there is one. Devices are served without it."""

import asyncio
import contextlib
import logging
import os
import socket
from typing import TYPE_CHECKING

from hardpoint._util.aio import Backoff, in_daemon_thread
from hardpoint._util.errors import ConfigError
from hardpoint._util.logs import ErrorLog
from hardpoint.agent.context import Context
from hardpoint.api.model import NodeFacts
from hardpoint.config import Options
from hardpoint.inventory import Inventory
from hardpoint.linux.addresses import ip_addresses

if TYPE_CHECKING:
    from hardpoint.clients.kube import Client

log = logging.getLogger(__name__)

_TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount/token"
_HEAD_START_SECONDS = 0.2


def why_no_api_server(options: Options) -> str:
    if not (options.kubeconfig or ("KUBERNETES_SERVICE_HOST" in os.environ and os.path.exists(_TOKEN))):
        return "there is no service account and no --kubeconfig"
    return "" if options.node_name else "neither NODE_NAME nor --node-name is set"


async def use_api_server(context: Context) -> None:
    options, inventory, connection = context.options, context.inventory, context.connection
    if why := why_no_api_server(options):
        await inventory.snapshot.until(lambda snapshot: snapshot.node != NodeFacts() or options.startup_taint)
        log.warning("the Node's capacity, labels, annotations and taint are left alone: %s", why)
        return
    # Loading the client takes a while, and the kubelet should hear of devices first.
    await inventory.until_ready()
    await asyncio.sleep(_HEAD_START_SECONDS)
    async with await _connect(options.kubeconfig) as client, asyncio.TaskGroup() as tasks:
        from hardpoint.controllers.node.cordons import follow_cordons
        from hardpoint.controllers.node.events import raise_events
        from hardpoint.controllers.node.reconciler import NodeReconciler
        from hardpoint.controllers.node.recorder import Recorder

        reconciler = NodeReconciler(client, options, inventory, connection.sliced)
        tasks.create_task(reconciler.run())
        tasks.create_task(follow_cordons(client, options.node_name, reconciler.node, inventory))
        tasks.create_task(raise_events(Recorder(client, options.node_name), inventory))
        tasks.create_task(_protect_api_server(inventory, client.host))
        connection.client.set(client)
        async for node in reconciler.node.values():
            connection.node_uid.set(reconciler.uid)
            addresses = (node or {}).get("status", {}).get("addresses") or ()
            inventory.protect(ip_addresses(each.get("address", "") for each in addresses))


async def _protect_api_server(inventory: Inventory, host_name: str) -> None:
    with contextlib.suppress(OSError, UnicodeError):
        found = await in_daemon_thread(lambda: socket.getaddrinfo(host_name, None))
        inventory.protect(ip_addresses(str(entry[4][0]) for entry in found))


async def _connect(kubeconfig: str) -> "Client":
    def connect() -> "Client":
        from hardpoint.clients.kube import Client

        return Client.connect(kubeconfig)

    error_log, backoff = ErrorLog(log, "connecting to the API server"), Backoff(1, 60)
    while True:
        try:
            return await in_daemon_thread(connect)
        except ConfigError as error:
            error_log.report(error)
        await asyncio.sleep(backoff.next())
