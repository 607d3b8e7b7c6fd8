"""Prepared claims on disk: a record for each, then its CDI spec. Every method blocks.

The record is written first and removed last, so a kill at any point leaves no spec without one.
A request with an attached device is in the spec only while a sandbox has that device. Until then the runtime
cannot resolve its CDI name, and starts no container that has it.
"""

import contextlib
import fcntl
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hardpoint._util.errors import HardpointError
from hardpoint._util.state import StateError
from hardpoint.api.model import DRA_DRIVER, Grant, Sandbox, merge, short_hash
from hardpoint.clients.cdi import read_spec, remove_spec, write_spec
from hardpoint.clients.cdi_edits import container_edits, moves, renumbered
from hardpoint.config import Options
from hardpoint.inventory.exclusivity import has_one_holder
from hardpoint.inventory.handover import guard
from hardpoint.inventory.names import name_of
from hardpoint.inventory.table import Delivery, DeviceKey
from hardpoint.kubelet.dra.catalog import Catalog
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.kubelet.dra.records import Claimed, ClaimError, ClaimRecord, claims_file
from hardpoint.linux.host import Host

SPEC_PREFIX = f"{DRA_DRIVER}-claim-"
_KIND = f"{DRA_DRIVER}/claim"
_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9]{0,126}[A-Za-z0-9])?")  # safe in a file name and in CDI


class Store:
    def __init__(self, options: Options, paths: DraPaths) -> None:
        self._file = claims_file(paths)
        self._lock = paths.lock
        self._cdi = Path(options.cdi_dir)
        self._host_root = options.host_root
        self.records: dict[str, ClaimRecord] = {}  # as of the last call
        self.loaded = False
        self.unrecorded: set[str] = set()  # UIDs of claims whose records were lost

    def load(self) -> None:
        self.records, self.loaded = self._file.read(), True

    def prepare(
        self, uid: str, record: ClaimRecord, catalog: Catalog, deliveries: Mapping[str, Delivery]
    ) -> dict[str, str]:
        """Gives the CDI name of each request that has something to be given. Raises HardpointError."""
        for name in (uid, *(each.request for each in record.devices)):
            if not _NAME.fullmatch(name):
                raise ClaimError(f"{name!r} cannot be part of a CDI name")
        host, grants = Host(self._host_root), catalog.grants(record.devices)
        record = replace(record, moves=any(moves(grant, host) for grant in grants.values()))
        with self._locked():
            self._check_exclusive(uid, record, catalog)
            self.unrecorded.discard(uid)
            if self.records.get(uid) != record:
                self._file.put(uid, record)
                self.records = self.records | {uid: record}
            written = self._write(uid, _guarded(uid, record, grants, deliveries), host, bool(record.attached))
            requests = [*written, *(each.request for each in record.attached)]
            return {request: f"{_KIND}={uid}_{request}" for request in requests}

    def note(self, uid: str, record: ClaimRecord) -> None:
        """Store a refused claim's record, unless it has one. Raises StateError."""
        with self._locked():
            if _NAME.fullmatch(uid) and uid not in self.records and uid not in self.unrecorded:
                self._file.put(uid, record)
                self.records = self.records | {uid: record}

    def restore(self, uid: str, record: ClaimRecord) -> None:
        """Put back a lost record, unless its claim has been unprepared since. Raises StateError."""
        with self._locked():
            if uid in self.unrecorded:
                self._file.put(uid, record)
                self.records = self.records | {uid: record}
                self.unrecorded.remove(uid)

    def set_pods(self, uid: str, pods: Mapping[str, str]) -> None:
        """Raises StateError."""
        with self._locked():
            if (record := self.records.get(uid)) and pods:
                self._file.update({uid: (record := replace(record, pods=dict(pods)))})
                self.records = self.records | {uid: record}

    def unprepare(self, uid: str) -> bool:
        """Whether the claim was prepared. Raises StateError."""
        with self._locked():
            if _NAME.fullmatch(uid):
                remove_spec(self._spec(uid))
            self.unrecorded.discard(uid)
            if uid not in self.records:
                return False
            self._file.remove(uid)
            self.records = {each: record for each, record in self.records.items() if each != uid}
            return True

    def refresh(
        self,
        catalog: Catalog,
        host: Host,
        undisturbed: Collection[DeviceKey],
        deliveries: Mapping[str, Delivery],
    ) -> list[str]:
        """Make every spec true, as a restarted container gets no new prepare. Gives what went wrong."""
        problems = []
        with self._locked():
            for uid, record in self.records.items():
                absent = [each for each in record.devices if not catalog.present(each)]
                # A spec must not go on saying that a sandbox has a device.
                stays = absent and all(_sandbox(uid, each, deliveries) for each in record.attached)
                if stays and record.moves and all((e.resource, e.id) in undisturbed for e in absent):
                    continue  # as after a rename: the spec is still true, and no scan could make it again
                lost = {each.request for each in absent}
                try:
                    if stays and not record.moves:
                        self._renumber(uid, host)
                    else:  # containers of the other requests can still restart
                        whole = (each for each in record.devices if each.request not in lost)
                        grants = _guarded(uid, record, catalog.grants(whole), deliveries)
                        self._write(uid, grants, host, keep=bool(lost or record.attached))
                except Exception as error:  # also a provider's `environment`, which must not stop the rest
                    problems.append(
                        f"{record}: {error if isinstance(error, HardpointError) else repr(error)}"
                    )
        return problems

    def _check_exclusive(self, uid: str, record: ClaimRecord, catalog: Catalog) -> None:
        """A force-deleted pod frees its claim while its containers may still run."""
        exclusive = {key for key in record.held if has_one_holder(catalog.devices[key])}
        for other_uid, other in self.records.items():
            if other_uid != uid and (taken := exclusive & other.held):
                resource, id = min(taken)
                name = name_of(catalog.devices[resource, id])
                raise ClaimError(f"device {name} of {resource} is still prepared for the claim {other}")

    def _write(self, uid: str, grants: Mapping[str, Grant], host: Host, keep: bool = False) -> list[str]:
        edits: dict[str, dict[str, Any]] = {
            request: each for request, grant in grants.items() if (each := container_edits(grant, host))
        }
        if edits:
            write_spec(self._spec(uid), _KIND, {f"{uid}_{request}": each for request, each in edits.items()})
        elif keep:  # a spec shows that its claim is prepared, should the record be lost
            write_spec(self._spec(uid), _KIND, {short_hash(uid): {"env": ["UNUSED=1"]}})
        else:  # CDI has no empty device
            remove_spec(self._spec(uid))
        return list(edits)

    def _renumber(self, uid: str, host: Host) -> None:
        """For a spec whose paths stay right, though no scan lists its devices."""
        if edits := read_spec(self._spec(uid)):
            write_spec(self._spec(uid), _KIND, {name: renumbered(each, host) for name, each in edits.items()})

    def _spec(self, uid: str) -> Path:
        return self._cdi / f"{SPEC_PREFIX}{uid}.json"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """During an upgrade one agent may prepare a claim and another unprepare it."""
        try:
            self._lock.parent.mkdir(parents=True, exist_ok=True)
            with self._lock.open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                before = self.records
                self.load()
                # A spec is never left without its record, unless the file was damaged or deleted.
                specs = {
                    each.stem.removeprefix(SPEC_PREFIX) for each in self._cdi.glob(f"{SPEC_PREFIX}*.json")
                }
                if remembered := {uid: before[uid] for uid in specs - self.records.keys() if uid in before}:
                    self._file.update(remembered)
                    self.records = self.records | remembered
                self.unrecorded = specs - self.records.keys()
                yield
        except OSError as error:
            raise StateError(f"cannot write {error.filename or self._cdi}: {error.strerror}") from error


def _sandbox(uid: str, device: Claimed, deliveries: Mapping[str, Delivery]) -> Sandbox | None:
    delivery = deliveries.get(device.id)
    return delivery.sandbox if delivery and delivery.claim == uid else None


def _guarded(
    uid: str, record: ClaimRecord, grants: Mapping[str, Grant], deliveries: Mapping[str, Delivery]
) -> dict[str, Grant]:
    """Without the requests that wait for a device, and with each other one tied to its device's sandbox."""
    guarded = dict(grants)
    for each in record.attached:
        if each.request in guarded and (sandbox := _sandbox(uid, each, deliveries)):
            guarded[each.request] = merge([guarded[each.request], Grant(mounts=(guard(sandbox),))])
        else:
            guarded.pop(each.request, None)
    return guarded
