"""A directory that stands in for a node's root."""

import contextlib
import os
import shutil
import stat
from pathlib import Path


class SimulatedHost:
    """Paths are absolute, as the node would see them."""

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.root.mkdir(parents=True, exist_ok=True)

    def path(self, path: str) -> Path:
        return self.root / path.lstrip("/")

    def write(self, path: str, content: str | int | bytes, mode: int = 0o644) -> None:
        """Text and numbers get a newline, as in sysfs. Bytes are written as they are."""
        file = self._fresh(path)
        file.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())
        file.chmod(mode)

    def directory(self, path: str) -> None:
        self.path(path).mkdir(parents=True, exist_ok=True)

    def link(self, path: str, target: str) -> None:
        """A relative symlink, as sysfs has, to the absolute `target`. It ends in the target's name."""
        directory, name = os.path.split(target)
        self._fresh(path).symlink_to(Path(os.path.relpath(directory or ".", os.path.dirname(path)), name))

    def plug(self, path: str, mode: int = 0o660) -> None:
        """A device file. It is a FIFO, since a character device would need root."""
        file = self._fresh(path)
        os.mkfifo(file)
        file.chmod(mode)

    def remove(self, path: str) -> None:
        file = self.path(path)
        if file.is_dir() and not file.is_symlink():
            shutil.rmtree(file)
        else:
            self._unlink(file)

    def _fresh(self, path: str) -> Path:
        file = self.path(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            self._unlink(file)
        return file

    def _unlink(self, file: Path) -> None:
        """The kernel's /dev never uses an inode number again. A disk does at once, unless a link keeps it."""
        status = file.lstat()
        if stat.S_ISFIFO(status.st_mode):
            self.directory("/.unplugged")
            self.path(f"/.unplugged/{status.st_ino}").hardlink_to(file)
        file.unlink()
