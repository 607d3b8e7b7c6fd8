"""What the agent's parts share, and one look at the node for the commands that print and exit."""

import asyncio
import errno
import logging
import os

from hardpoint._util.aio import Latest
from hardpoint._util.errors import ConfigError
from hardpoint._util.state import StateError
from hardpoint._util.watching import Watcher
from hardpoint.agent.page_access import PageAccess
from hardpoint.config import Config, Options
from hardpoint.controllers.missing import BaselineStore
from hardpoint.controllers.node.connection import Connection
from hardpoint.controllers.stored import StoredState
from hardpoint.core.allocations import CONFIRM_SECONDS, Phase
from hardpoint.core.events import AddressesFound, BaselinesRestored, NriChanged
from hardpoint.core.snapshot import Snapshot
from hardpoint.kubelet.deviceplugin.directory import PluginDirectory
from hardpoint.kubelet.dra.store import ClaimStore
from hardpoint.linux.addresses import addresses_in_environment
from hardpoint.linux.host import boot_id
from hardpoint.loop import CoreLoop
from hardpoint.ports.attach import records as attachments
from hardpoint.sources.all import Sources

log = logging.getLogger(__name__)

_FIRST_ANSWER_SECONDS = 1


class Context:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.watcher = Watcher()
        self.core = CoreLoop(options)
        self.sources = Sources(options, self.watcher, self.core)
        self.stored = StoredState(options.state_dir, boot_id())
        self.baselines = BaselineStore(options.state_dir)
        self.claims = ClaimStore(options)
        self.directory = PluginDirectory(options.plugin_directory, options.kubelet_root)
        self.connection = Connection()
        self.page_access = PageAccess()
        self.unready: dict[str, str] = {}  # what /readyz waits for, and why
        self.recovery_obstacle = Latest("")  # the privileges that the agent lacks for it

    async def start(self, config: Config) -> None:
        """Holders and cordons come before the first scan: what they have must not be offered for a moment."""
        self._restore()
        self.protect(addresses_in_environment())
        if not (self.options.observe or os.path.exists(self.options.nri_socket)):
            self.core.send(NriChanged(os.strerror(errno.ENOENT)))
        await self.sources.read_holders(_FIRST_ANSWER_SECONDS)
        self.sources.scans.configure(config.providers)

    def protect(self, addresses: list[str]) -> None:
        """Tell the scans of IP addresses that the node must keep or reach."""
        if not set(addresses).issubset(self.core.state.lifelines):
            self.core.send(AddressesFound(addresses))

    def _restore(self) -> None:
        claims = None
        try:
            claims = self.claims.peek()
        except StateError as error:
            log.warning("prepared claims are not known: %s", error)
        self.core.send(self.stored.load(claims.records if claims else {}))
        try:
            self.core.send(BaselinesRestored(self.baselines.load()))
        except StateError as error:
            log.warning("what this node has had is not remembered: %s", error)
        if claims:
            self.core.send(claims)
        try:
            self.core.send(attachments.as_event(attachments.state_file(self.options).read()))
        except StateError as error:
            log.warning("%s", error)


def check_host_root(options: Options) -> None:
    if not os.path.isdir(options.host_root):
        raise ConfigError(
            f"--host-root {options.host_root} is not a directory; `hardpoint simulate` makes one"
        )


async def look(config: Config) -> Snapshot:
    """The snapshot as the agent would have it, with holders if the kubelet answers."""
    check_host_root(config.options)
    context = Context(config.options)
    await context.start(config)
    snapshot = await context.core.until_ready()
    if any(allocation.phase is Phase.UNLISTED for allocation in snapshot.allocations):
        await asyncio.sleep(CONFIRM_SECONDS)  # An absence counts only once it has lasted.
    if snapshot.held.known:  # Only now can DRA devices be told by their names, and holders be bound.
        await context.sources.read_holders()
    return context.core.snapshot.value


def look_now(config: Config) -> Snapshot:
    return asyncio.run(look(config))
