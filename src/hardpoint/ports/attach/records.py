"""What is attached, on disk. A record is written before its device changes, and removed once it is back."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from hardpoint._util.errors import HardpointError
from hardpoint._util.state import StateFile
from hardpoint.api.model import EMPTY, Attachment, NetworkData
from hardpoint.api.provider import Provider
from hardpoint.config.options import Options
from hardpoint.core.claims import AttachOutcome
from hardpoint.core.events import AttachmentsRead
from hardpoint.linux.host import Host, boot_id

FILE = "attachments.json"

Kinds = Callable[[], Mapping[str, type[Provider]]]  # by config section, also those that are not in use now


class AttachmentRecord(Struct, frozen=True, rename="camel"):
    provider: str  # its config section
    boot_id: str
    attachment: Attachment
    complete: bool = False  # `attach` has returned.
    network: NetworkData | UnsetType = UNSET  # what it returned, for a claim


def state_file(options: Options) -> StateFile[AttachmentRecord]:
    """By device ID."""
    return StateFile(Path(options.state_dir, FILE), AttachmentRecord, version=1)


def as_event(
    records: Mapping[str, AttachmentRecord],
    problems: Mapping[str, str] = EMPTY,
    in_doubt: Collection[str] = (),
    failures: Mapping[str, AttachOutcome] = EMPTY,
) -> AttachmentsRead:
    """Only the records of this boot count. `failures` are for claims' devices that could not be moved."""
    attachments, outcomes = {}, dict(failures)
    for id, record in records.items():
        if record.boot_id != boot_id():
            continue
        attachments[id] = replace(record.attachment, problem=problems.get(id, ""))
        claim = record.attachment.claim
        if claim and id in in_doubt:
            outcomes.setdefault(id, AttachOutcome(claim, problem=problems[id]))
        elif claim and record.complete:
            outcomes[id] = AttachOutcome(claim, record.attachment.sandbox, record.network or None)
    return AttachmentsRead(attachments, outcomes)


def release(options: Options, record: AttachmentRecord, kinds: Kinds) -> None:
    """Give the device back to the node, then forget it. Blocks, and raises HardpointError."""
    kind = kinds().get(record.provider)
    rebooted = record.boot_id != boot_id()
    if kind:
        # A reboot has undone every change to the device, and the node's own configuration has run since.
        undo = kind.release_after_reboot if rebooted else kind.release
        try:
            undo(Host(options.host_root), record.attachment)
        except Exception as error:  # A bug too must cost only this device.
            raise HardpointError(describe(error)) from error
    elif not rebooted:
        raise HardpointError(f"the provider {record.provider} is not installed")
    state_file(options).remove(record.attachment.id)


def check(options: Options, record: AttachmentRecord, kind: type[Provider]) -> str:
    """Why the pod no longer has the device; empty if it has. Blocks, and raises HardpointError."""
    try:
        return kind.check_attachment(Host(options.host_root), record.attachment)
    except Exception as error:
        raise HardpointError(f"cannot check {record.attachment.id}: {describe(error)}") from error


def describe(error: Exception) -> str:
    """Without "[Errno 2]", where the rest says it all."""
    return (isinstance(error, OSError) and not error.filename and error.strerror) or str(error)


def recorded(options: Options) -> list[Attachment]:
    """Raises StateError."""
    return [record.attachment for _, record in sorted(state_file(options).read().items())]


def release_all(options: Options, kinds: Kinds) -> dict[str, str]:
    """Also from running pods. Gives why each one that failed did, by ID. Call it off the event loop."""
    failures = {}
    for id, record in sorted(state_file(options).read().items()):
        try:
            release(options, record, kinds)
        except HardpointError as error:
            failures[id] = str(error)
    return failures
