"""Creates Kubernetes Events."""

import logging
import time

from hardpoint._util.aio import RateLimiter
from hardpoint._util.logs import ErrorLog
from hardpoint.clients.kube import ApiError, Client, Object, url
from hardpoint.inventory import Assignment

log = logging.getLogger(__name__)

BURST, SECONDS_PER_EVENT = 20, 60
_MAX_SUBJECTS = 1024  # more than a node has pods


class Recorder:
    """Each method gives whether the Event was stored."""

    def __init__(self, client: Client, node_name: str) -> None:
        self._client = client
        self._node_name = node_name
        self._error_log = ErrorLog(log, "raising Events")
        # One for each subject, so that a flapping device cannot use up what another pod needs.
        self._limiters: dict[tuple[str, ...], RateLimiter] = {}

    async def on_node(self, level: str, reason: str, message: str) -> bool:
        # `kubectl describe node` looks for the Node's name in place of its UID.
        node = {"kind": "Node", "name": self._node_name, "uid": self._node_name}
        return await self._raise(node, level, reason, message)

    async def on_pod(self, holder: Assignment, level: str, reason: str, message: str) -> bool:
        pod = {"kind": "Pod", "namespace": holder.namespace, "name": holder.pod, "uid": holder.pod_uid}
        return await self._raise(pod, level, reason, message)

    async def _raise(self, subject: Object, level: str, reason: str, message: str) -> bool:
        key = tuple(subject.values())
        limiter = self._limiters[key] = self._limiters.pop(key, RateLimiter(BURST, SECONDS_PER_EVENT))
        if len(self._limiters) > _MAX_SUBJECTS:
            del self._limiters[next(iter(self._limiters))]
        if not limiter.take():
            return False
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        event = {
            "metadata": {"generateName": "hardpoint-"},
            "involvedObject": {"apiVersion": "v1", **subject},
            "type": level,
            "reason": reason,
            "message": message[:1024],
            "source": {"component": "hardpoint", "host": self._node_name},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._client.create(
                url("/api/v1/namespaces/{}/events", subject.get("namespace", "default")), event
            )
        except ApiError as error:
            self._error_log.report(error)
            return False
        self._error_log.clear()
        return True
