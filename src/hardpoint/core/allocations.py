"""One device in the hands of one pod or claim, from its grant to its release.

An allocation has the hardware and the paths that it was promised, and a phase. Sources report facts, and
`TRANSITIONS` says where each fact leads. A phase with no row for a fact stays as it is. An allocation keeps
its hardware from other pods in every phase but the last, since the kubelet forgets a force-deleted pod that
runs on.
"""

from collections.abc import Iterator, Mapping
from enum import Enum, StrEnum, auto
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from hardpoint.api.identity import DeviceFile, Hardware, function_of
from hardpoint.api.model import EMPTY, Api, Grant
from hardpoint.core.promises import Promise

DeviceKey = tuple[str, str]  # resource and ID
PodName = tuple[str, str]  # namespace and name
ContainerKey = tuple[str, str]  # the pod's UID and the container's name

# The kubelet's list lags behind an allocation, and may be short just after its start.
CONFIRM_SECONDS = 1
# The longest that the kubelet is taken to need for one container's Allocate calls.
ADMISSION_SECONDS = 5
# The longest that a runtime is taken to need from reading a container's files to starting its process.
START_SECONDS = 3


class Phase(StrEnum):
    GRANTED = "granted"  # The agent has answered, and nothing says yet which pod that was for.
    RUNNING = "running"
    UNLISTED = "unlisted"  # The kubelet has just stopped listing it.
    TERMINATING = "terminating"  # The kubelet has let go of it, and its containers may still run.
    DETACHING = "detaching"  # Its containers have stopped, and the device may still be in the sandbox.
    RELEASED = "released"


class Fact(Enum):
    LISTED = auto()  # The kubelet, or a claim's record, has it.
    ABSENT = auto()
    STILL_ABSENT = auto()  # It is absent from a list that was asked for CONFIRM_SECONDS into its phase.
    GIVEN_AGAIN = auto()  # The kubelet has picked one of its pod's devices for another container.
    REFUSED = auto()  # Its claim could not be prepared.
    UNPREPARED = auto()  # Once a minute the kubelet also does this for force-deleted pods that run on.
    CONTAINERS_STOPPED = auto()
    DETACHED = auto()


TRANSITIONS: Mapping[tuple[Phase, Fact], Phase] = {
    (Phase.GRANTED, Fact.LISTED): Phase.RUNNING,
    (Phase.GRANTED, Fact.STILL_ABSENT): Phase.TERMINATING,
    (Phase.GRANTED, Fact.GIVEN_AGAIN): Phase.TERMINATING,
    (Phase.GRANTED, Fact.REFUSED): Phase.RELEASED,
    (Phase.RUNNING, Fact.ABSENT): Phase.UNLISTED,
    (Phase.RUNNING, Fact.STILL_ABSENT): Phase.UNLISTED,
    (Phase.RUNNING, Fact.GIVEN_AGAIN): Phase.TERMINATING,
    (Phase.RUNNING, Fact.UNPREPARED): Phase.TERMINATING,
    (Phase.UNLISTED, Fact.LISTED): Phase.RUNNING,
    (Phase.UNLISTED, Fact.STILL_ABSENT): Phase.TERMINATING,
    (Phase.UNLISTED, Fact.GIVEN_AGAIN): Phase.TERMINATING,
    (Phase.UNLISTED, Fact.UNPREPARED): Phase.TERMINATING,
    (Phase.TERMINATING, Fact.LISTED): Phase.RUNNING,
    (Phase.TERMINATING, Fact.CONTAINERS_STOPPED): Phase.DETACHING,
    (Phase.DETACHING, Fact.LISTED): Phase.RUNNING,
    (Phase.DETACHING, Fact.DETACHED): Phase.RELEASED,
}


class Holder(Struct, frozen=True, order=True):
    """Who has a device, as far as is known. `pod` and `container` are set once the kubelet lists them."""

    resource: str
    id: str
    api: Api
    namespace: str = ""
    pod: str = ""
    container: str = ""
    claim: str = ""
    pod_uid: str = ""

    @property
    def device(self) -> DeviceKey:
        return self.resource, self.id

    def __str__(self) -> str:
        if self.pod:
            return f"pod {self.namespace}/{self.pod}"
        if self.claim:
            return f"claim {self.namespace}/{self.claim}"
        return f"the pod with UID {self.pod_uid}"


class Allocation(Struct, frozen=True, omit_defaults=True, dict=True):
    """This is stored."""

    resource: str
    id: str
    api: Api
    phase: Phase
    since: float = 0  # when it entered its phase
    granted_at: float = 0  # It is 0 if an earlier agent granted it.

    # Whose it is.
    holders: tuple[Holder, ...] = ()
    position: int = 0  # among its pod's devices, in the order of the containers
    other_containers: tuple[str, ...] = ()  # These have it too, though the kubelet does not list them.
    # The kubelet lists no pod for a device that only an init container has. It is one of these.
    possible_pods: tuple[PodName, ...] = ()
    claim_uid: str = ""
    request: str = ""
    admin: bool = False  # A claim with admin access holds nothing.

    # What it was promised.
    ours: bool = True  # It is false for what may be another plugin's device.
    bound: bool = True  # It is false while only paths are known, from the kubelet's record of the grant.
    grant: Grant = Grant()  # On the device plugin API the kubelet keeps all but the device files.
    # Its resource's variables for a container with the whole claim, if that has several requests of it.
    claim_env: Mapping[str, str] = EMPTY
    owned: bool = False  # It was granted under `owner: container`.
    by_cdi: bool = False  # Its grant has a CDI name in place of each link, and not only beside it.
    promises: tuple[Promise, ...] = ()
    hardware: tuple[Hardware, ...] = ()  # what it reaches apart from the promised files
    # Resource and hardware, where the config shared that with another resource at the time of the grant.
    beside: tuple[tuple[str, str], ...] = ()
    replaces: tuple[str, ...] = ()  # as in Resource, for when that has left the config
    changed_at: float = 0  # when one of its files last came or went
    worked_under: str = ""  # a digest of its provider's settings when the device was last healthy

    # How far the kubelet has got with it.
    checkpoint: str = ""  # That version of the checkpoint is from before the grant.
    admitting_until: float = 0  # Until then, its container may ask for the same hardware by another name.
    provisional: bool = False  # It may start only if what it clashed with proves to be its own pod's.
    kubelet: str = ""  # the last kubelet that has listed its pod. One that starts admits every pod again.
    admitted_at: float = 0  # That kubelet lists a pod a moment before it admits it.

    @property
    def device(self) -> DeviceKey:
        return self.resource, self.id

    @property
    def is_active(self) -> bool:
        """Whether the kubelet, or the scheduler, counts its ID as taken."""
        return self.phase in (Phase.GRANTED, Phase.RUNNING, Phase.UNLISTED)

    @property
    def pod_uids(self) -> set[str]:
        return {holder.pod_uid for holder in self.holders if holder.pod_uid}

    @property
    def containers(self) -> set[ContainerKey]:
        names = {(holder.pod_uid, holder.container) for holder in self.holders if holder.container}
        return names | {(uid, name) for uid in self.pod_uids for name in self.other_containers}

    @property
    def pod_names(self) -> set[PodName]:
        return {(holder.namespace, holder.pod) for holder in self.holders if holder.pod}

    @property
    def is_pci_function(self) -> bool:
        return bool(function_of(self.hardware))

    @property
    def missing_files(self) -> list[Promise]:
        return [promise for promise in self.promises if promise.away]

    @property
    def has_files_that_move(self) -> bool:
        return any(promise.moves for promise in self.promises)

    @property
    def has_earlier_files(self) -> bool:
        return any(promise.earlier for promise in self.promises)

    @property
    def files_settle_at(self) -> float:
        """Until then, a container that has an earlier file may have no process yet."""
        return self.changed_at + START_SECONDS

    @cached_property
    def present_hardware(self) -> tuple[Hardware, ...]:
        """What a container would reach if it started now."""
        pieces = [piece for piece in self.hardware if piece.kind != "usb"]
        for promise in self.promises:
            if promise.file:
                pieces += self.reached_through(promise, promise.file)
        return unique(pieces)

    @cached_property
    def reach(self) -> tuple[Hardware, ...]:
        """That, and the numbers that its running containers may still have."""
        earlier = [
            promise.as_piece(old.file)
            for promise in self.promises
            if promise.counts
            for old in promise.earlier
        ]
        return unique([*earlier, *self.present_hardware])

    def reached_through(self, promise: Promise, file: DeviceFile) -> Iterator[Hardware]:
        granted = next((piece for piece in self.hardware if piece.kind == "usb"), None)
        if file.plug and granted:  # It was granted the USB device or an interface, and not only a file.
            yield replace(granted, name=file.plug.name)
        if promise.counts:
            yield promise.as_piece(file)
            for piece in file.behind:
                is_shared_disk = piece.kind == "block" and promise.shareable and file.numbers.kind == "block"
                yield replace(piece, shareable=True) if is_shared_disk else piece

    def after(self, fact: Fact, now: float) -> "Allocation":
        phase = TRANSITIONS.get((self.phase, fact))
        if phase is None:
            return self
        # A look at the containers that was taken while it was unlisted still holds.
        keeps_time = self.phase is Phase.UNLISTED and phase is Phase.TERMINATING
        return replace(self, phase=phase, since=self.since if keeps_time else now)

    def after_absence(self, asked_at: float, now: float) -> "Allocation":
        """A list that was asked for at that time does not have it."""
        confirmed = asked_at >= self.since + CONFIRM_SECONDS
        return self.after(Fact.STILL_ABSENT if confirmed else Fact.ABSENT, now)

    def is_of_same_pod(self, other: "Allocation") -> bool:
        if self.pod_uids and other.pod_uids:
            return not self.pod_uids.isdisjoint(other.pod_uids)
        return other.is_active and not self.pod_names.isdisjoint(other.pod_names)

    def with_promises(self, promises: tuple[Promise, ...], now: float) -> "Allocation":
        if promises == self.promises:
            return self
        unchanged = len(promises) == len(self.promises) and all(map(_same_file, promises, self.promises))
        return replace(self, promises=promises, changed_at=self.changed_at if unchanged else now)


Allocations = Mapping[DeviceKey, tuple[Allocation, ...]]


def _same_file(first: Promise, second: Promise) -> bool:
    if first.file is None or second.file is None:
        return first.away == second.away
    return first.file.is_same_file(second.file)


def unique(hardware: list[Hardware]) -> tuple[Hardware, ...]:
    return tuple({str(piece): piece for piece in hardware}.values())
