"""Starts the DRA driver, on nodes that need it."""

import logging
import os
from typing import TYPE_CHECKING

from hardpoint._util.aio import Wakeup, in_daemon_thread
from hardpoint._util.state import StateError
from hardpoint.agent.api_server import why_no_api_server
from hardpoint.agent.context import Context
from hardpoint.api.model import DRA_DRIVER
from hardpoint.config import Config
from hardpoint.kubelet.dra.paths import DraPaths

if TYPE_CHECKING:
    from hardpoint.kubelet.dra.driver import Driver

log = logging.getLogger(__name__)

_SIBLING_SECONDS = 2


def check(config: Config) -> None:
    """Raise ConfigError if the sockets that this config needs cannot be made."""
    if any(provider.api == "dra" for provider in config.providers.values()):
        DraPaths(config.options).check_length()


def restore(context: Context) -> None:
    """Report prepared claims to the inventory, before its first scan."""
    paths = DraPaths(context.options)
    if os.path.exists(paths.claims):
        from hardpoint.kubelet.dra.records import claims_file, report

        try:
            report(context.inventory, claims_file(paths).read())
        except StateError as error:
            log.warning("prepared claims are not known: %s", error)


async def run(context: Context) -> None:
    paths = DraPaths(context.options)
    await _until_needed(context, paths)
    context.unready[DRA_DRIVER] = "starting"

    def load() -> "type[Driver]":
        from hardpoint.kubelet.dra.driver import Driver

        return Driver

    driver = await in_daemon_thread(load)  # takes long enough to hold up the other API's calls
    shared = context.options, context.inventory, context.directory, context.connection, context.unready
    await driver(*shared, paths, why_no_api_server(context.options)).run(context.watcher)


async def _until_needed(context: Context, paths: DraPaths) -> None:
    inventory, wake = context.inventory, Wakeup()
    with inventory.snapshot.listening(wake.set), inventory.assignments.listening(wake.set):
        while not inventory.snapshot.value.served_by("dra"):
            left_behind = any(map(os.path.exists, (paths.claims, paths.sliced))) or any(
                each.api == "dra" for each in inventory.assignments.value
            )
            # While another agent on this node serves DRA, the claims and slices are its own.
            if left_behind and not paths.served():
                return
            await wake.sleep(_SIBLING_SECONDS if left_behind else None)
