"""Creates Kubernetes Events."""

import logging
import time

from hardpoint._util.aio import RateLimiter
from hardpoint._util.logs import ErrorLog
from hardpoint.clients.kube import ApiError, Client, Object, url
from hardpoint.core.allocations import Holder

log = logging.getLogger(__name__)

BURST = 20
SECONDS_PER_EVENT = 60
# This is more than a node has pods.
_MAX_SUBJECTS = 1024
_MAX_MESSAGE_LENGTH = 1024


class Recorder:
    """Each method gives whether the Event was stored."""

    def __init__(self, client: Client, node_name: str) -> None:
        self._client = client
        self._node_name = node_name
        self._error_log = ErrorLog(log, "raising Events")
        # Each subject has its own limit, so that a flapping device cannot use up what another pod needs.
        self._limiters: dict[tuple[str, ...], RateLimiter] = {}

    async def on_node(self, level: str, reason: str, message: str) -> bool:
        # `kubectl describe node` looks for the Node's name in place of its UID.
        node = {"kind": "Node", "name": self._node_name, "uid": self._node_name}
        return await self._raise(node, level, reason, message)

    async def on_pod(self, holder: Holder, level: str, reason: str, message: str) -> bool:
        pod = {"kind": "Pod", "namespace": holder.namespace, "name": holder.pod, "uid": holder.pod_uid}
        return await self._raise(pod, level, reason, message)

    async def _raise(self, subject: Object, level: str, reason: str, message: str) -> bool:
        if not self._limiter(subject).take():
            return False
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        event = {
            "metadata": {"generateName": "hardpoint-"},
            "involvedObject": {"apiVersion": "v1", **subject},
            "type": level,
            "reason": reason,
            "message": message[:_MAX_MESSAGE_LENGTH],
            "source": {"component": "hardpoint", "host": self._node_name},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        namespace = subject.get("namespace", "default")
        try:
            await self._client.create(url("/api/v1/namespaces/{}/events", namespace), event)
        except ApiError as error:
            self._error_log.report(error)
            return False
        self._error_log.clear()
        return True

    def _limiter(self, subject: Object) -> RateLimiter:
        """The limiters are kept in the order of their last use, and the longest unused is dropped first."""
        key = tuple(subject.values())
        limiter = self._limiters.pop(key, None) or RateLimiter(BURST, SECONDS_PER_EVENT)
        self._limiters[key] = limiter
        if len(self._limiters) > _MAX_SUBJECTS:
            longest_unused = next(iter(self._limiters))
            del self._limiters[longest_unused]
        return limiter
