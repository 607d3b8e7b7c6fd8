"""Files that must outlive the process: versioned, written atomically, never mistaken for empty."""

import contextlib
import fcntl
import logging
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from hardpoint._util.errors import HardpointError

log = logging.getLogger(__name__)
T = TypeVar("T")

_DAMAGE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_ENCODER = msgspec.json.Encoder(enc_hook=dict)  # A record may have a read-only mapping.


class StateError(HardpointError):
    """State could not be read or written, so whatever depends on it must not go ahead."""


def write_atomically(path: Path, content: bytes) -> None:
    """A reader, or a start after a power cut, finds the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _locked(path.parent) as directory:
        _replace(path, content, directory)


def _partial(path: Path) -> Path:
    # The suffix keeps container runtimes from reading half a CDI spec.
    return path.with_name(f".{path.name}.partial")


def _replace(path: Path, content: bytes, directory: int) -> None:
    partial = _partial(path)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
    os.fsync(directory)


@contextlib.contextmanager
def _locked(directory: Path) -> Iterator[int]:
    """One writer at a time, since two agents overlap during an upgrade."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


def set_aside(directory: Path) -> list[Path]:
    """The damaged files that have been found there."""
    return sorted(directory.glob("*.damaged-*"))


class _Stored(msgspec.Struct):
    version: int
    records: msgspec.Raw = msgspec.Raw(b"null")


class StateFile(Generic[T]):
    """Records by key, as `{"version": N, "records": {...}}`. Every method blocks."""

    def __init__(self, path: Path, record_type: type[T], version: int) -> None:
        self.path = path
        self._version = version
        self._decoder = msgspec.json.Decoder(dict[str, record_type])  # type: ignore[valid-type]

    def read(self) -> dict[str, T]:
        """A damaged file is set aside and reported. One from a newer release is left alone, and raises."""
        try:
            return self._load()
        except _DAMAGE:
            pass
        # It is read again under the lock, since another agent may have replaced it meanwhile.
        try:
            with _locked(self.path.parent):
                return self._load_or_set_aside()
        except OSError as error:
            raise StateError(f"{self.path} is damaged and cannot be set aside: {error.strerror}") from error

    def _load_or_set_aside(self) -> dict[str, T]:
        try:
            return self._load()
        except _DAMAGE as error:
            aside = self.path.rename(f"{self.path}.damaged-{time.time_ns()}")
            log.error("%s is damaged (%s): set aside as %s", self.path, error, aside.name)
            return {}

    def _load(self) -> dict[str, T]:
        try:
            stored = msgspec.json.decode(self.path.read_bytes(), type=_Stored)
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise StateError(f"cannot read {self.path}: {error.strerror}") from error
        if stored.version > self._version:
            raise StateError(
                f"{self.path} has format version {stored.version}, and this release reads up to "
                f"{self._version}: run the release that wrote it"
            )
        return self._decoder.decode(stored.records)

    def put(self, key: str, record: T) -> None:
        with self._editing() as records:
            records[key] = record

    def update(self, wanted: Mapping[str, T | None]) -> None:
        """None removes a record. Writes nothing if the file is right."""
        stored = self.read()
        if any(stored.get(key) != record for key, record in wanted.items()):
            with self._editing() as records:
                for key, record in wanted.items():
                    if record is None:
                        records.pop(key, None)
                    else:
                        records[key] = record

    def remove(self, key: str) -> None:
        self.update({key: None})

    @contextlib.contextmanager
    def _editing(self) -> Iterator[dict[str, T]]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with _locked(self.path.parent) as directory:
                records = self._load_or_set_aside()
                yield records
                if records:
                    content = _ENCODER.encode({"version": self._version, "records": records})
                    _replace(self.path, content, directory)
                else:
                    # Removing the last record needs no space, so it works on a full disk.
                    _partial(self.path).unlink(missing_ok=True)
                    self.path.unlink(missing_ok=True)
        except OSError as error:
            raise StateError(f"cannot write {self.path}: {error.strerror}") from error
