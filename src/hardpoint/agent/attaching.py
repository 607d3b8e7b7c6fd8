"""Starts the machinery for `attached` resources, on nodes that need it."""

import asyncio
import errno
import functools
import logging
import os
from collections.abc import Collection
from typing import TYPE_CHECKING

from hardpoint._util.aio import Wakeup
from hardpoint._util.state import StateError
from hardpoint.agent.context import Context
from hardpoint.inventory.handover import needs_nri
from hardpoint.ports.attach.records import Kinds, state_file
from hardpoint.ports.attach.reporting import report

if TYPE_CHECKING:
    from hardpoint.ports.attach.executor import Executor

log = logging.getLogger(__name__)


def restore(context: Context) -> None:
    """Report what is attached to the inventory, before its first scan."""
    if not (context.options.observe or os.path.exists(context.options.nri_socket)):
        context.inventory.handover.nri_error.set(os.strerror(errno.ENOENT))
    try:
        report(context.inventory, state_file(context.options).read())
    except StateError as error:
        log.warning("%s", error)


class Attaching:
    def __init__(self, context: Context, kinds: Kinds) -> None:
        self._context = context
        self._kinds = kinds

    @functools.cached_property
    def _executor(self) -> "Executor":
        from hardpoint.ports.attach.executor import Executor

        return Executor(self._context.options, self._context.inventory, self._kinds)

    async def pre_start(self, resource: str, ids: Collection[str]) -> None:
        await self._executor.pre_start(resource, ids)

    async def run(self) -> None:
        inventory = self._context.inventory
        await inventory.until_ready()
        if not os.path.exists(state_file(self._context.options).path):
            await inventory.snapshot.until(
                lambda snapshot: any(offer.resource.attached for offer in snapshot.offers.values())
            )
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._executor.run())
            tasks.create_task(self._follow_sandboxes())

    async def _follow_sandboxes(self) -> None:
        """Also for claims that have outlived a change of API."""
        snapshot, handover, wake = (
            self._context.inventory.snapshot,
            self._context.inventory.handover,
            Wakeup(),
        )
        with snapshot.listening(wake.set), handover.orders.listening(wake.set):
            while not (handover.orders.value or any(map(needs_nri, snapshot.value.offers.values()))):
                await wake.sleep()
        from hardpoint.ports.attach.sandboxes import Sandboxes

        await Sandboxes(self._context.options.nri_socket, handover, self._executor).run()
