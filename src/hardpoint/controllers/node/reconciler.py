"""Keeps the providers' facts on the Node, and takes the startup taint off. It writes only what differs."""

import logging
import time
from collections.abc import Collection
from http import HTTPStatus

from hardpoint._util.aio import Backoff, Latest, reconcile
from hardpoint._util.logs import ErrorLog
from hardpoint.clients.kube import ApiError, Object
from hardpoint.config import Options
from hardpoint.controllers.node.facts import Key, Plan, changed_keys, plan, taint_removal, why_taint_stays
from hardpoint.controllers.node.mirror import NodeMirror
from hardpoint.core.snapshot import Snapshot

log = logging.getLogger(__name__)

# Admission webhooks and policies answer with these.
_REFUSALS = (400, 403, 422)


class NodeReconciler:
    def __init__(
        self, mirror: NodeMirror, options: Options, snapshot: Latest[Snapshot], sliced: Latest[bool]
    ) -> None:
        self._mirror = mirror
        self._options = options
        self._snapshot = snapshot
        self._sliced = sliced
        # The keys that this process has published are remembered for one Node, not for its namesake.
        self._owned: frozenset[Key] = frozenset()
        self._owned_on_uid = ""
        self._foreign: frozenset[Key] = frozenset()
        self._refused: set[Key] = set()
        self._refusal_log = ErrorLog(log, "publishing")
        self._refusal_backoff = Backoff(2, 300)
        self._retry_refused_at = 0.0
        self._why_taint_stays: list[str] = []

    async def run(self) -> None:
        await reconcile(
            "updating the Node", self._sync, on=[self._mirror.latest, self._snapshot, self._sliced]
        )

    async def _sync(self) -> float | None:
        node = await self._mirror.current()
        if node is None:
            return None
        try:
            await self._publish(node)
            await self._remove_taint(node)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise
            # There is a newer Node, which a watch that has hung would never bring.
            self._mirror.latest.set(await self._mirror.fetch())
            return 0
        if self._refused:
            return max(self._retry_refused_at - time.monotonic(), 1)
        return None

    async def _publish(self, node: Object) -> None:
        planned = self._plan(node)
        for kind, name in sorted(planned.foreign - self._foreign):
            log.info("%s in the Node's %s was set by another program, and is left to it", name, kind)
        self._foreign = planned.foreign

        pending = changed_keys(planned.patch)
        self._refused.intersection_update(pending)
        if not self._refused:
            self._refusal_log.clear()
            self._refusal_backoff.reset()
        elif time.monotonic() >= self._retry_refused_at:
            await self._publish_singly(node, pending)
            return

        try:
            await self._write(node, self._plan(node, self._refused))
        except ApiError as error:
            if error.status not in _REFUSALS:
                raise
            await self._publish_singly(node, pending)

    async def _publish_singly(self, node: Object, pending: list[Key]) -> None:
        """An admission policy refuses a whole patch for one key, and need not say which."""
        self._retry_refused_at = time.monotonic() + self._refusal_backoff.next()
        refusals = []
        for key in pending:
            only_this_key = self._plan(node, refused=self._refused - {key}, later=set(pending) - {key})
            try:
                node = await self._write(node, only_this_key)
            except ApiError as error:
                if error.status not in _REFUSALS:
                    raise
                self._refused.add(key)
                kind, name = key
                refusals.append(f"{name} in the Node's {kind} is left as it is: {error}")
            else:
                self._refused.discard(key)
        try:
            await self._write(node, self._plan(node, self._refused))
        except ApiError:
            # A write with none of those keys fails too, so they are not to blame.
            self._refused.clear()
            raise
        for refusal in refusals:
            self._refusal_log.report(refusal)

    def _plan(self, node: Object, refused: Collection[Key] = (), later: Collection[Key] = ()) -> Plan:
        snapshot = self._snapshot.value
        is_same_node = node["metadata"]["uid"] == self._owned_on_uid
        return plan(
            node,
            snapshot.node,
            withdraw=snapshot.complete,
            remembered=self._owned if is_same_node else frozenset(),
            serving=snapshot.served_by("device-plugin").keys(),
            refused=refused,
            later=later,
        )

    async def _write(self, node: Object, planned: Plan) -> Object:
        """Gives the Node as it is afterwards."""
        if planned.patch:
            await self._mirror.write_limit.wait()
            node = await self._mirror.patch_status(planned.patch)
            if changed_keys(planned.patch):
                names = ", ".join(name for _, name in sorted(planned.owned))
                log.info("updated the Node: %s", names or "withdrew all")
        self._owned = planned.owned
        self._owned_on_uid = node["metadata"]["uid"]
        return node

    async def _remove_taint(self, node: Object) -> None:
        key = self._options.startup_taint
        patch = taint_removal(node, key) if key else []
        if not patch:
            return
        reasons = why_taint_stays(node, self._snapshot.value, self._options.expected, self._sliced.value)
        if reasons and reasons != self._why_taint_stays:
            log.info("keeping the taint %s: %s", key, "; ".join(reasons))
        self._why_taint_stays = reasons
        if not reasons:
            await self._mirror.write_limit.wait()
            await self._mirror.patch_spec(patch)
            log.info("removed the taint %s", key)
