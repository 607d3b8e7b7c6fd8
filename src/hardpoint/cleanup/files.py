"""The files that an agent makes, known by name or by signature. A directory may hold others' files too."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from hardpoint.clients.cdi import SIGNATURE
from hardpoint.config import Options
from hardpoint.inventory import memory
from hardpoint.kubelet.deviceplugin.directory import SOCKET_PREFIX, PluginDirectory
from hardpoint.kubelet.deviceplugin.links import LINKS
from hardpoint.kubelet.deviceplugin.specs import SPEC_PREFIX
from hardpoint.kubelet.dra import leftovers
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.ports.attach import records


def left_behind(options: Options, directory: PluginDirectory, declared: Iterable[str]) -> list[Path]:
    state = Path(options.state_dir)
    found = [Path(directory.path, name) for name in directory.named([f"{SOCKET_PREFIX}*.sock"])]
    found += leftovers.files(options)
    found += filter(_signed, Path(options.cdi_dir).glob("*.yaml"))
    found += Path(options.cdi_dir).glob(f"*{SPEC_PREFIX}*")
    found += state.glob(f"{LINKS}/*/*")
    for pattern in (
        f"{records.FILE}.damaged-*",
        f".{records.FILE}.partial",
        f"*{memory.FILE}*",
        f"*{memory.CORDONS}*",
    ):
        found += state.glob(pattern)
    return found + [state / name for name in declared if os.path.lexists(state / name)]


def own_directories(options: Options) -> list[Path]:
    """Each before the one that holds it."""
    state = Path(options.state_dir)
    return [*state.glob(f"{LINKS}/*"), state / LINKS, state, DraPaths(options).home]


def remove(path: Path, tree: bool) -> None:
    if tree and path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _signed(spec: Path) -> bool:
    try:
        with spec.open("rb") as file:
            return file.read(len(SIGNATURE)) == SIGNATURE
    except OSError:
        return False
