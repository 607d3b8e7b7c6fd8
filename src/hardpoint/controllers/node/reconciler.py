"""Keeps this Node true: watches it, and writes only when it differs."""

import asyncio
import logging
import time
from collections.abc import Collection

from hardpoint._util.aio import Backoff, Latest, RateLimiter, Wakeup
from hardpoint._util.logs import ErrorLog
from hardpoint.clients.kube import JSON_PATCH, ApiError, Client, Object, url
from hardpoint.config import Options
from hardpoint.controllers.node import taint
from hardpoint.controllers.node.facts import Key, Plan, changed_keys, plan
from hardpoint.inventory import Inventory

log = logging.getLogger(__name__)

_BURST, _SECONDS_PER_WRITE = 30, 2  # bounds a fight with a program that keeps undoing our keys
_WATCH_LAG_SECONDS = 2
_REFUSALS = (400, 403, 422)  # what admission webhooks and policies answer


class NodeReconciler:
    def __init__(self, client: Client, options: Options, inventory: Inventory, sliced: Latest[bool]) -> None:
        self.node: Latest[Object | None] = Latest(None)
        self._client = client
        self._options = options
        self._inventory = inventory
        self._sliced = sliced
        self._path = url("/api/v1/nodes/{}", options.node_name)
        self._owned: tuple[str, frozenset[Key]] = ("", frozenset())  # with the Node's UID
        self._foreign: frozenset[Key] = frozenset()
        self._refused: set[Key] = set()
        self._refusals = ErrorLog(log, "publishing")
        self._retries, self._retry_at = Backoff(2, 300), 0.0
        self._waiting_for: list[str] = []
        self._writes = RateLimiter(_BURST, _SECONDS_PER_WRITE)
        self._outdated: Object | None = None

    @property
    def uid(self) -> str:
        return self.node.value["metadata"]["uid"] if self.node.value else ""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch())
            tasks.create_task(self._reconcile())

    async def _watch(self) -> None:
        name = self._options.node_name
        error_log, absent = ErrorLog(log, f"watching Node {name}"), ErrorLog(log, f"Node {name}")
        async for nodes in self._client.mirror(
            "/api/v1/nodes", error_log, fieldSelector=f"metadata.name={name}"
        ):
            self.node.set(nodes.get(name))
            if name in nodes:
                absent.clear()
            else:
                absent.report("does not exist; check --node-name")

    async def _reconcile(self) -> None:
        error_log, backoff, wake = ErrorLog(log, "updating the Node"), Backoff(0.5, 60), Wakeup()
        snapshots = self._inventory.snapshot
        with self.node.listening(wake.set), snapshots.listening(wake.set), self._sliced.listening(wake.set):
            while True:
                try:
                    await self._catch_up()
                    if node := self.node.value:
                        await self._publish(node)
                        await self._untaint(node)
                        backoff.reset()
                        error_log.clear()
                except ApiError as error:
                    if error.status == 409:
                        self._outdated = node
                        await wake.sleep(backoff.next())
                    else:
                        error_log.report(error)
                        await asyncio.sleep(error.retry_after + backoff.next())
                    continue
                await wake.sleep(max(self._retry_at - time.monotonic(), 1) if self._refused else None)

    async def _catch_up(self) -> None:
        """After a write or a conflict there is a newer Node, which a watch that has hung never brings."""
        if self._outdated:
            try:
                async with asyncio.timeout(_WATCH_LAG_SECONDS):
                    await self.node.until(lambda node: node != self._outdated)
            except TimeoutError:
                self.node.set(await self._client.find(self._path))
            self._outdated = None

    async def _publish(self, node: Object) -> None:
        planned = self._plan(node)
        for kind, name in sorted(planned.foreign - self._foreign):
            log.info("%s in the Node's %s was set by another program, and is left to it", name, kind)
        self._foreign = planned.foreign
        pending = changed_keys(planned.patch)
        self._refused.intersection_update(pending)
        if not self._refused:
            self._refusals.clear()
            self._retries.reset()
        elif time.monotonic() >= self._retry_at:
            return await self._publish_singly(node, pending)
        try:
            await self._write(node, self._plan(node, self._refused))
        except ApiError as error:
            if error.status not in _REFUSALS:
                raise
            await self._publish_singly(node, pending)

    async def _publish_singly(self, node: Object, pending: list[Key]) -> None:
        """An admission policy refuses a whole patch for one key, and need not say which."""
        self._retry_at = time.monotonic() + self._retries.next()
        refusals = []
        for key in pending:
            try:
                node = await self._write(node, self._plan(node, self._refused - {key}, {*pending} - {key}))
                self._refused.discard(key)
            except ApiError as error:
                if error.status not in _REFUSALS:
                    raise
                self._refused.add(key)
                refusals.append(f"{key[1]} in the Node's {key[0]} is left as it is: {error}")
        try:
            await self._write(node, self._plan(node, self._refused))
        except ApiError:
            self._refused.clear()  # a write with none of them fails too, so they are not to blame
            raise
        for each in refusals:
            self._refusals.report(each)

    def _plan(self, node: Object, refused: Collection[Key] = (), later: Collection[Key] = ()) -> Plan:
        snapshot = self._inventory.snapshot.value
        remembered = self._owned[1] if self._owned[0] == node["metadata"]["uid"] else frozenset()
        serving = {name for name, offer in snapshot.offers.items() if offer.api == "device-plugin"}
        return plan(node, snapshot.node, snapshot.complete, remembered, serving, refused, later)

    async def _write(self, node: Object, planned: Plan) -> Object:
        """Gives the Node as it is then."""
        if planned.patch:
            await self._writes.wait()
            self._outdated, node = node, await self._client.patch(f"{self._path}/status", planned.patch)
            if changed_keys(planned.patch):
                names = ", ".join(name for _, name in sorted(planned.owned))
                log.info("updated the Node: %s", names or "withdrew all")
        self._owned = node["metadata"]["uid"], planned.owned
        return node

    async def _untaint(self, node: Object) -> None:
        key = self._options.startup_taint
        if not (key and (patch := taint.removal(node, key))):
            return
        snapshot = self._inventory.snapshot.value
        short = taint.shortfalls(node, snapshot, self._options.expected, self._sliced.value)
        if short and short != self._waiting_for:
            log.info("keeping the taint %s: %s", key, "; ".join(short))
        self._waiting_for = short
        if not short:
            await self._writes.wait()
            await self._client.patch(self._path, patch, JSON_PATCH)
            self._outdated = node
            log.info("removed the taint %s", key)
