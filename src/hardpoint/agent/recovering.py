"""Starts recovery, on nodes whose config asks for it."""

import asyncio
import logging
from typing import TYPE_CHECKING

from hardpoint._util.aio import Backoff, Wakeup
from hardpoint.agent.api_server import why_no_api_server
from hardpoint.agent.context import Context

if TYPE_CHECKING:
    from hardpoint.clients.kube import Client

log = logging.getLogger(__name__)


async def run(context: Context) -> None:
    await context.inventory.snapshot.until(
        lambda s: any(o.provider.device_recovery != "none" for o in s.offers.values())
    )
    if why := why_no_api_server(context.options):
        _report(context, f"it reads pods from the API server, but {why}")
        return
    async with asyncio.TaskGroup() as tasks:
        running = None
        async for client in context.connection.client.values():  # a new one, if that part starts again
            if running:
                running.cancel()
            running = tasks.create_task(_recover(context, client)) if client else None


async def _recover(context: Context, client: "Client") -> None:
    from hardpoint.clients.cri import ContainerRuntime
    from hardpoint.controllers.recovery.executor import Executor
    from hardpoint.controllers.recovery.privileges import missing_privileges

    inventory, runtime = context.inventory, ContainerRuntime(context.options.cri_socket)
    checked, wake, backoff = set[str](), Wakeup(), Backoff(5, 300)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(Executor(inventory, client, runtime, context.options.node_name).run())
        with inventory.snapshot.listening(wake.set):
            while True:
                offers = inventory.snapshot.value.offers.values()
                wanted = {str(each.provider.device_recovery) for each in offers} - {"none"}
                if wanted != checked or context.recovery_obstacle.value:
                    checked = wanted
                    _report(
                        context,
                        await missing_privileges(client, runtime, "replace" in wanted) if wanted else "",
                    )
                await wake.sleep(backoff.next() if context.recovery_obstacle.value else None)


def _report(context: Context, obstacle: str) -> None:
    if obstacle and obstacle != context.recovery_obstacle.value:
        log.warning("recovery may only be able to report: %s", obstacle)
    context.recovery_obstacle.set(obstacle)
