"""The records of prepared claims, on disk. Every method blocks, and raises StateError.

A record is written before its claim's CDI spec and removed after it, so a kill at any point leaves no spec
without one. A spec that has none all the same shows that the file of records was damaged or deleted.
"""

import contextlib
import fcntl
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from hardpoint._util.state import StateError, StateFile
from hardpoint.config import Options
from hardpoint.core.claims import ClaimRecord
from hardpoint.core.events import ClaimsRead
from hardpoint.kubelet import cdi
from hardpoint.kubelet.dra.paths import DraPaths

_SAFE_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9]{0,126}[A-Za-z0-9])?")


def is_safe_name(name: str) -> bool:
    """Whether it can be part of a file's name and of a CDI name."""
    return bool(_SAFE_NAME.fullmatch(name))


def claims_file(paths: DraPaths) -> StateFile[ClaimRecord]:
    """Records by claim UID."""
    return StateFile(paths.claims, ClaimRecord, version=1)


class ClaimStore:
    def __init__(self, options: Options) -> None:
        paths = DraPaths(options)
        self.contents: ClaimsRead | None = None  # as of the last call
        self._file = claims_file(paths)
        self._lock_file = paths.lock
        self._thread_lock = threading.Lock()
        self._cdi_dir = options.cdi_dir

    @property
    def path(self) -> Path:
        return self._file.path

    def peek(self) -> ClaimsRead:
        """Takes no lock, and so leaves no file behind."""
        records = self._file.read()
        self.contents = ClaimsRead(records, frozenset(self._with_specs() - records.keys()))
        return self.contents

    def reload(self) -> None:
        with self.locked():
            pass

    def put(self, uid: str, record: ClaimRecord) -> None:
        self._change(uid, lambda _: record)

    def note_refusal(self, uid: str, record: ClaimRecord) -> None:
        """Store a refused claim's record, unless it has one or has lost one."""
        if is_safe_name(uid):
            self._change(uid, lambda stored: stored or (None if self._is_unrecorded(uid) else record))

    def restore(self, uid: str, record: ClaimRecord) -> None:
        """Put back a lost record, unless its claim has been unprepared since."""
        self._change(uid, lambda stored: record if self._is_unrecorded(uid) else stored)

    def set_pods(self, uid: str, pods: Mapping[str, str]) -> None:
        self._change(uid, lambda stored: replace(stored, pods=dict(pods)) if stored and pods else stored)

    def remove(self, uid: str) -> bool:
        """With its spec. Gives whether the claim was prepared."""
        with self.locked() as records:
            if is_safe_name(uid):
                cdi.remove_spec(cdi.claim_spec(self._cdi_dir, uid))
            self._file.remove(uid)
            self.peek()
            return uid in records

    @contextlib.contextmanager
    def locked(self) -> Iterator[Mapping[str, ClaimRecord]]:
        """Gives the records. During an upgrade one agent may prepare a claim and another unprepare it."""
        try:
            self._lock_file.parent.mkdir(parents=True, exist_ok=True)
            with self._thread_lock, self._lock_file.open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield self._read_and_mend().records
        except OSError as error:
            raise StateError(f"cannot write {error.filename or self._cdi_dir}: {error.strerror}") from error

    def _read_and_mend(self) -> ClaimsRead:
        """Records that were lost while this agent ran are put back from its memory."""
        before = self.contents.records if self.contents else {}
        contents = self.peek()
        remembered = {uid: before[uid] for uid in contents.unrecorded if uid in before}
        if not remembered:
            return contents
        self._file.update(remembered)
        return self.peek()

    def _change(self, uid: str, changed: Callable[[ClaimRecord | None], ClaimRecord | None]) -> None:
        with self.locked() as records:
            record = changed(records.get(uid))
            if record != records.get(uid):
                self._file.update({uid: record})
                self.peek()

    def _is_unrecorded(self, uid: str) -> bool:
        return self.contents is not None and uid in self.contents.unrecorded

    def _with_specs(self) -> set[str]:
        specs = Path(self._cdi_dir).glob(f"{cdi.CLAIM_SPEC_PREFIX}*.json")
        return {spec.stem.removeprefix(cdi.CLAIM_SPEC_PREFIX) for spec in specs}
