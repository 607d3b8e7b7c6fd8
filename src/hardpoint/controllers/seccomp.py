"""Keeps the seccomp profiles that pods of this node's hardware name.

The kubelet reads a pod's `localhostProfile` under `seccomp` in its root. The agent writes only in the
directory `hardpoint` there, and only if that exists: the chart's volume makes it, or the operator does.
A profile stays when its hardware goes, since a pod that names it must still be able to restart.
"""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from hardpoint._util.aio import Latest, in_daemon_thread, reconcile
from hardpoint._util.state import write_atomically
from hardpoint.api.declaration import SECCOMP_DIRECTORY
from hardpoint.api.provider import Provider
from hardpoint.core.snapshot import Snapshot

_RECHECK_SECONDS = 30  # Within this time, a profile that was deleted or edited is put back.

log = logging.getLogger(__name__)


def profile_directory(kubelet_root: str) -> Path:
    return Path(kubelet_root, "seccomp", SECCOMP_DIRECTORY)


async def keep_profiles(snapshot: Latest[Snapshot], kubelet_root: str) -> None:
    directory = profile_directory(kubelet_root)
    wanted: Latest[dict[str, Provider]] = Latest({})

    def follow() -> None:
        wanted.set(dict(_profiles_in(snapshot.value)))

    async def write() -> float | None:
        if not wanted.value:
            return None
        await in_daemon_thread(lambda: _write_profiles(directory, wanted.value))
        return _RECHECK_SECONDS

    follow()
    with snapshot.listening(follow):
        await reconcile("keeping seccomp profiles", write, on=[wanted])


def _profiles_in(snapshot: Snapshot) -> Iterator[tuple[str, Provider]]:
    """Each offered resource's profile, with the provider that has its text."""
    for name, offer in snapshot.offers.items():
        declaration = offer.provider.declaration
        for resource in declaration.resources if declaration else ():
            if resource.name == name and resource.seccomp_profile:
                yield resource.seccomp_profile, offer.provider


def _write_profiles(directory: Path, providers_by_file: dict[str, Provider]) -> None:
    if not directory.is_dir():
        return
    for name, provider in providers_by_file.items():
        path, content = directory / name, provider.seccomp_profile(name).encode()
        with contextlib.suppress(FileNotFoundError):
            if path.read_bytes() == content:
                continue
        write_atomically(path, content)
        log.info("wrote the seccomp profile %s", path)
