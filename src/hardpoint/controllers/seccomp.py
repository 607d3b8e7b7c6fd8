"""Keeps the seccomp profiles that pods of this node's hardware name.

The kubelet reads a pod's `localhostProfile` under `seccomp` in its root. The agent writes only in the
directory `hardpoint` there, and only if that exists: the chart's volume makes it, or the operator does.
A profile stays when its hardware goes, since a pod that names it must still be able to restart.
"""

import contextlib
import logging
import os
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


def missing_directory(snapshot: Snapshot, kubelet_root: str) -> str:
    """The directory, if this node's hardware has a profile and the agent has nowhere to keep it. Blocks."""
    directory = profile_directory(kubelet_root)
    return str(directory) if any(_profiles_in(snapshot)) and not os.path.isdir(directory) else ""


async def keep_profiles(snapshot: Latest[Snapshot], kubelet_root: str) -> None:
    directory = profile_directory(kubelet_root)
    wanted: Latest[dict[str, Provider]] = Latest({})
    had_directory = True

    def follow() -> None:
        wanted.set(dict(_profiles_in(snapshot.value)))

    async def write() -> float | None:
        nonlocal had_directory
        if not wanted.value:
            return None
        has_directory = await in_daemon_thread(lambda: _write_profiles(directory, wanted.value))
        if had_directory and not has_directory:
            names = ", ".join(f"{SECCOMP_DIRECTORY}/{name}" for name in wanted.value)
            log.warning("pods cannot use the seccomp profile %s until you make %s", names, directory)
        had_directory = has_directory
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


def _write_profiles(directory: Path, providers_by_file: dict[str, Provider]) -> bool:
    """Gives whether the directory exists."""
    if not directory.is_dir():
        return False
    for name, provider in providers_by_file.items():
        path, content = directory / name, provider.seccomp_profile(name).encode()
        with contextlib.suppress(FileNotFoundError):
            if path.read_bytes() == content:
                continue
        write_atomically(path, content)
        log.info("wrote the seccomp profile %s", path)
    return True
