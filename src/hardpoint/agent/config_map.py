"""Follows the ConfigMap that the config file is mounted from.

The kubelet updates a volume only about once a minute, and a watch brings each version at once and whole. The
file has the last word if it changes to something that the watch never brought, as when the watch is refused.
"""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from hardpoint._util.logs import ErrorLog

if TYPE_CHECKING:
    from hardpoint.clients.kube import Client

log = logging.getLogger(__name__)


class ConfigMapVersions:
    def __init__(self, name: str, key: str, on_change: Callable[[], object]) -> None:
        self._name = name
        self._key = key
        self._on_change = on_change
        self._in_file: bytes | str | None = None
        self._ahead: list[bytes] = []  # These are newer than the file, and the newest is last.

    async def watch(self, client: "Client") -> None:
        from hardpoint.clients.kube import url

        path = url("/api/v1/namespaces/{}/configmaps", client.namespace)
        error_log = ErrorLog(log, f"watching ConfigMap {self._name}, so edits wait for the kubelet")
        async for found in client.mirror(path, error_log, fieldSelector=f"metadata.name={self._name}"):
            data = found.get(self._name, {}).get("data") or {}
            if self._key in data:
                self.add(data[self._key].encode())

    def newest(self, in_file: bytes | str) -> bytes | str:
        """`in_file` is the file's present content, or why that cannot be read."""
        if isinstance(in_file, bytes) and in_file in self._ahead:
            del self._ahead[: self._ahead.index(in_file) + 1]
        elif self._in_file not in (None, in_file):
            self._ahead.clear()
        self._in_file = in_file
        return self._ahead[-1] if self._ahead else in_file

    def add(self, content: bytes) -> None:
        if self._ahead[-1:] != [content]:
            self._ahead.append(content)
            self._on_change()
