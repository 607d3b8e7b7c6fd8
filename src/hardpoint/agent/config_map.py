"""Follows the ConfigMap that the config file is mounted from.

The kubelet updates a volume only about once a minute, and a watch brings each version at once and whole.
"""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from hardpoint._util.logs import ErrorLog

if TYPE_CHECKING:
    from hardpoint.clients.kube import Client

log = logging.getLogger(__name__)

# Once the watch has failed for this long, the file is no older than the last version that it brought.
_VOLUME_LAG_SECONDS = 120


class ConfigMapWatch:
    def __init__(self, name: str, key: str, on_change: Callable[[], object]) -> None:
        self._name = name
        self._key = key
        self._on_change = on_change
        self._error_log = ErrorLog(log, f"watching ConfigMap {name}")
        self._content: bytes | str | None = None

    @property
    def content(self) -> bytes | str | None:
        """The newest version, or why there is none. None leaves it to the file."""
        return self._content if self._error_log.seconds_failing <= _VOLUME_LAG_SECONDS else None

    async def run(self, client: "Client") -> None:
        from hardpoint.clients.kube import url

        path = url("/api/v1/namespaces/{}/configmaps", client.namespace)
        only_ours = f"metadata.name={self._name}"
        absence = f"there is no ConfigMap {client.namespace}/{self._name} with the key {self._key}"
        try:
            async for found in client.mirror(path, self._error_log, fieldSelector=only_ours):
                data = found.get(self._name, {}).get("data") or {}
                self._content = data[self._key].encode() if self._key in data else absence
                self._on_change()
        finally:
            self._content = None
