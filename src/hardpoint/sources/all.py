"""The sources that every agent has, and that one look at a node needs too."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from hardpoint._util.watching import Watcher
from hardpoint.clients.grpc import RpcError
from hardpoint.clients.podresources import CALL_SECONDS
from hardpoint.config import Options
from hardpoint.loop import CoreLoop
from hardpoint.sources.containers import Containers
from hardpoint.sources.files import PromisedFiles
from hardpoint.sources.kubelet import KubeletSource
from hardpoint.sources.scans import Scans


class Sources:
    def __init__(self, options: Options, watcher: Watcher, core: CoreLoop) -> None:
        self._core = core
        self.scans = Scans(options, watcher, core)
        self.kubelet = KubeletSource(options, watcher, core)
        self.files = PromisedFiles(options, watcher, core)
        self.containers = Containers(options.host_root, core)

    @property
    def parts(self) -> dict[str, Callable[[], Awaitable[None]]]:
        """What must keep running, by name. The scans start when they are configured."""
        return {
            "tracking holders": self.kubelet.run,
            "following held files": self.files.run,
            "looking for running containers": self.containers.run,
        }

    async def read_holders(self, seconds: float = CALL_SECONDS) -> None:
        """Ask once about pods, their files and their containers. What cannot be read stays unknown."""
        with contextlib.suppress(RpcError):
            await self.kubelet.refresh(seconds)
        with contextlib.suppress(OSError, TimeoutError):
            async with asyncio.timeout(seconds):
                await self.files.refresh(self._core.snapshot.value.allocations)
                await self.containers.refresh()
