"""Stores the baselines, and takes the operator's word that missing hardware is gone for good."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from hardpoint._util.aio import Backoff, in_daemon_thread, reconcile
from hardpoint._util.state import StateFile
from hardpoint.core.events import Forgotten
from hardpoint.core.snapshot import Baseline
from hardpoint.loop import CoreLoop

if TYPE_CHECKING:
    from hardpoint.controllers.node.mirror import NodeMirror

BASELINES = "baselines.json"
FORGET = "hardpoint/forget"  # This annotation of the Node names a resource. The agent removes it.


class BaselineStore:
    """No container's start waits for this file, so it is apart from the holders' state."""

    def __init__(self, state_dir: str) -> None:
        self._file = StateFile(Path(state_dir, BASELINES), Baseline, version=1)  # by resource
        self._saved: Mapping[str, Baseline] = {}

    def load(self) -> Mapping[str, Baseline]:
        """Raises StateError."""
        self._saved = self._file.read()
        return self._saved

    async def keep(self, core: CoreLoop) -> None:
        await core.until_ready()
        baselines = core.select(lambda snapshot: snapshot.baselines)

        async def save() -> None:
            wanted = baselines.value
            if wanted != self._saved:
                await in_daemon_thread(lambda: self._file.update({**dict.fromkeys(self._saved), **wanted}))
                self._saved = wanted

        await reconcile("storing what the node has had", save, on=[baselines], backoff=Backoff(1, 3600))


async def follow_forgetting(mirror: "NodeMirror", core: CoreLoop) -> None:
    async def forget() -> None:
        node = await mirror.current()
        annotations = (node["metadata"].get("annotations") or {}) if node else {}
        resource = annotations.get(FORGET, "").strip()
        if node is None or resource not in core.snapshot.value.baselines:
            return  # It may be meant for another of the node's agents.
        # The annotation goes first, so that it can never hide a later loss.
        version = node["metadata"]["resourceVersion"]
        await mirror.write_limit.wait()
        await mirror.patch_status({"metadata": {"resourceVersion": version, "annotations": {FORGET: None}}})
        core.send(Forgotten(resource))

    await reconcile("forgetting missing hardware", forget, on=[mirror.latest])
