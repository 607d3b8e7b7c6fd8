"""Keeps the config in force on disk for as long as a pod holds a device.

A running agent refuses a bad file and carries on. With this copy, so does one that restarts. Otherwise a slip
would keep holders' containers from restarting, and the next kubelet would fail their pods.
"""

from pathlib import Path

from msgspec.structs import replace

from hardpoint._util.aio import Backoff, Latest, in_daemon_thread, reconcile
from hardpoint._util.errors import HardpointError
from hardpoint._util.state import StateFile
from hardpoint.config import Source
from hardpoint.loop import CoreLoop

LAST_CONFIG = "last-config.json"


def _state_file(state_dir: str) -> StateFile[bytes]:
    """Its records are the files' contents, by path."""
    return StateFile(Path(state_dir, LAST_CONFIG), bytes, version=1)


def find_last_config(source: Source) -> bytes | None:
    """The file cannot be trusted to name the state directory, so only flags and the environment do."""
    try:
        state_dir = replace(source, path=None).load().options.state_dir
        return _state_file(state_dir).read().get(source.path or "")
    except HardpointError:
        return None


async def keep_last_config(core: CoreLoop, state_dir: str, path: str, in_force: Latest[bytes]) -> None:
    await core.until_ready()
    has_holders = core.select(lambda snapshot: any(allocation.ours for allocation in snapshot.allocations))

    async def save() -> None:
        content = in_force.value if has_holders.value else None
        await in_daemon_thread(lambda: _state_file(state_dir).update({path: content}))

    await reconcile("storing the config in force", save, on=[has_holders, in_force], backoff=Backoff(1, 3600))
