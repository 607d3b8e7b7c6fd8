"""Everything that the core can be told.

Each event is a fact that a source has established. One that took time to establish says when the asking
began, so that it cannot undo something newer.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from hardpoint.api.model import EMPTY, Attachment, DeviceNode, Scan
from hardpoint.api.provider import Provider
from hardpoint.core.allocations import Allocation, ContainerKey, Holder, PodName
from hardpoint.core.claims import AttachOutcome, ClaimRecord
from hardpoint.core.cordons import CordonRecord, Located
from hardpoint.core.following import FileReading
from hardpoint.core.snapshot import Baseline, NodeWarning


class Event(Struct, frozen=True):
    pass


class DeadlinePassed(Event, frozen=True):
    pass


class Restored(Event, frozen=True):
    """What an earlier agent stored."""

    allocations: Sequence[Allocation]
    cordons: Mapping[str, CordonRecord]


class BaselinesRestored(Event, frozen=True):
    baselines: Mapping[str, Baseline]


class Forgotten(Event, frozen=True):
    """The operator says that what is missing of this resource is gone for good."""

    resource: str


class Configured(Event, frozen=True):
    providers: Mapping[str, Provider]


class Scanned(Event, frozen=True):
    key: str
    provider: Provider
    scan: Scan
    cordoned: Located = EMPTY


class ScanFailed(Event, frozen=True):
    key: str
    provider: Provider
    failure: NodeWarning


class CordonsRead(Event, frozen=True):
    annotations: Mapping[str, str]  # all of the Node's


class AddressesFound(Event, frozen=True):
    """IP addresses that the node must keep or reach."""

    addresses: Sequence[str]


class RecordedGrant(Struct, frozen=True):
    """An entry of the kubelet's checkpoint: what one container got of one resource."""

    pod_uid: str
    container: str
    resource: str
    ids: tuple[str, ...]
    nodes: tuple[DeviceNode, ...] = ()
    link_targets: Mapping[str, str] = EMPTY  # for each of the agent's links in it; empty if that has gone
    witnessed: frozenset[str] = frozenset()  # Nothing has been replugged since these links were written.
    owned: bool = False  # These two are as in Allocation.
    by_cdi: bool = False


class Checkpoint(Struct, frozen=True):
    """A pod that has ended stays in it until the kubelet next writes it."""

    version: str
    grants: Sequence[RecordedGrant]


class ClaimInUse(Struct, frozen=True):
    """A device of a claim, as the kubelet lists it for one container."""

    namespace: str
    pod: str
    container: str
    claim: str
    device_name: str  # as in a slice


class PodList(Struct, frozen=True):
    """An answer from PodResources. It has no UIDs, and no ordinary init containers."""

    pods: frozenset[PodName]
    devices: Sequence[Holder] = ()  # of every device plugin, and for each pod in the order of its containers
    claims: Sequence[ClaimInUse] = ()
    # It has a pod from the API server. A kubelet that has started lists only static pods until then.
    synced: bool = True


class KubeletAsked(Event, frozen=True):
    """What could be learnt from the kubelet. Either part is None if it could not be had."""

    asked_at: float
    kubelet: str  # This changes when the kubelet restarts.
    listed: PodList | None
    checkpoint: Checkpoint | None


class KubeletConnected(Event, frozen=True):
    """It has asked for a resource's devices, and is about to be told."""

    kubelet: str


class GivenAgain(Event, frozen=True):
    """The kubelet has picked these IDs for a container, so it has let go of their last holders."""

    resource: str
    ids: Sequence[str]


class Granted(Event, frozen=True):
    allocations: Sequence[Allocation]


class StartAllowed(Event, frozen=True):
    """The container with these IDs is starting, so its admission is over."""

    resource: str
    ids: Sequence[str]


class PrepareEnded(Event, frozen=True):
    """The claim has its record by now, or its grant has come to nothing."""

    claim_uid: str


class ClaimsRead(Event, frozen=True):
    records: Mapping[str, ClaimRecord]  # by UID
    unrecorded: frozenset[str] = frozenset()  # These claims are prepared, and their records were lost.


class AttachmentsRead(Event, frozen=True):
    attachments: Mapping[str, Attachment]  # by device ID
    outcomes: Mapping[str, AttachOutcome] = EMPTY  # likewise


class FilesRead(Event, frozen=True):
    asked_at: float
    reading: FileReading


class ContainersRead(Event, frozen=True):
    asked_at: float
    # When each running container started. It is None if the agent's /proc is not the node's.
    started: Mapping[ContainerKey, float] | None
    witnesses: Mapping[ContainerKey, frozenset[str]] = EMPTY  # the names of those that each has mounted


class FilesWritten(Event, frozen=True):
    failures: Mapping[str, str]  # by resource: why its links or CDI specs could not be written


class NriChanged(Event, frozen=True):
    error: str  # empty while it answers
