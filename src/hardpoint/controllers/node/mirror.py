"""The agent's copy of its own Node, and the one way to write to it."""

import asyncio
import logging

from hardpoint._util.aio import Latest, RateLimiter
from hardpoint._util.logs import ErrorLog
from hardpoint.clients.kube import JSON_PATCH, Client, Object, url

log = logging.getLogger(__name__)

_WRITE_BURST = 30
_SECONDS_PER_WRITE = 2
_WATCH_LAG_SECONDS = 2


class NodeMirror:
    def __init__(self, client: Client, name: str) -> None:
        self.latest: Latest[Object | None] = Latest(None)
        # Every write takes a turn from this, which bounds flapping hardware and a fight with another program.
        self.write_limit = RateLimiter(_WRITE_BURST, _SECONDS_PER_WRITE)
        self._client = client
        self._name = name
        self._path = url("/api/v1/nodes/{}", name)
        self._last_written: Object | None = None

    async def watch(self) -> None:
        watch_errors = ErrorLog(log, f"watching Node {self._name}")
        absence = ErrorLog(log, f"Node {self._name}")
        selector = f"metadata.name={self._name}"
        async for nodes in self._client.mirror("/api/v1/nodes", watch_errors, fieldSelector=selector):
            self.latest.set(nodes.get(self._name))
            if self._name in nodes:
                absence.clear()
            else:
                absence.report("does not exist; check --node-name")

    async def current(self) -> Object | None:
        """The Node, no older than the agent's last write to it."""
        written = self._last_written
        if written is None:
            return self.latest.value
        try:
            async with asyncio.timeout(_WATCH_LAG_SECONDS):
                await self.latest.until(lambda node: node is None or _version(node) >= _version(written))
        except TimeoutError:
            # A watch that has hung never brings the write.
            self.latest.set(await self.fetch())
        if self._last_written is written:
            self._last_written = None
        return self.latest.value

    async def fetch(self) -> Object | None:
        """The Node as it is stored now, whatever the watch has brought."""
        return await self._client.find(self._path)

    async def patch_status(self, merge_patch: Object) -> Object:
        self._last_written = await self._client.patch(f"{self._path}/status", merge_patch)
        return self._last_written

    async def patch_spec(self, json_patch: list[Object]) -> None:
        self._last_written = await self._client.patch(self._path, json_patch, JSON_PATCH)


def _version(node: Object) -> tuple[int, str]:
    """Resource versions are decimal numbers of any length, which this puts in order."""
    version = node["metadata"]["resourceVersion"]
    return len(version), version
