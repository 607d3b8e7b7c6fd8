"""What the core tells the rest of the agent: one frozen value, which is also what commands read.

An `Offer` is a resource with the status of each of its devices. A `Listing` is what the kubelet is told of a
resource, which differs where the scheduler's sums or a holder's survival need it to. Parts that have not
changed keep their identity from one snapshot to the next, so comparing two is cheap.
"""

from collections.abc import Mapping
from enum import StrEnum
from functools import cached_property
from typing import Literal

from msgspec import Struct

from hardpoint.api.conditions import HEALTHY, Condition, Kind
from hardpoint.api.identity import HardwareId
from hardpoint.api.model import EMPTY, Api, Device, Held, NodeFacts, Resource, dra_device_name
from hardpoint.api.provider import Provider
from hardpoint.core.allocations import Allocation, ContainerKey, DeviceKey, Holder
from hardpoint.core.claims import AttachOutcome, ClaimRecord
from hardpoint.core.cordons import CordonRecord
from hardpoint.core.names import Name, name_of, name_of_allocation


class DeviceStatus(Struct, frozen=True):
    condition: Condition = HEALTHY
    cordon: str = ""  # the operator's reason, if it is cordoned

    @property
    def shown(self) -> Condition:
        """A cordon hides any other condition, so that a repair raises no alarm."""
        if not self.cordon:
            return self.condition
        hidden = f" ({self.condition.message})" if self.condition.message else ""
        return Condition(Kind.CORDONED, "Cordoned", self.cordon + hidden)


_PLAIN = DeviceStatus()


class Offer(Struct, frozen=True, dict=True):
    """A resource as it is to be served: sorted by ID, and with the devices that have gone."""

    resource: Resource
    api: Api
    key: str  # the provider's, as in Config.providers
    provider: Provider
    statuses: Mapping[str, DeviceStatus] = EMPTY  # by ID, for all but the healthy and free of cordons

    @cached_property
    def devices(self) -> dict[str, Device]:
        return {device.id: device for device in self.resource.devices}

    @cached_property
    def by_hardware(self) -> dict[str, list[Device]]:
        """The devices that are present, under the name of each piece of their hardware."""
        index: dict[str, list[Device]] = {}
        for device in self.resource.devices:
            if self.present(device.id):
                for piece in device.hardware or ():
                    index.setdefault(str(piece), []).append(device)
        return index

    @cached_property
    def replicas(self) -> dict[tuple[str, ...], list[Device]]:
        """The devices by the host paths that they grant, in the order of those."""
        index: dict[tuple[str, ...], list[Device]] = {}
        for device in self.resource.devices:
            index.setdefault(device.grant.host_paths, []).append(device)
        return {paths: index[paths] for paths in sorted(index)}

    @cached_property
    def ids_in_slices(self) -> dict[str, str]:
        """By each device's name in a ResourceSlice."""
        return {dra_device_name(self.resource.name, id): id for id in self.devices}

    @cached_property
    def conditions(self) -> dict[str, Condition]:
        """By ID, for each device that no new pod may have."""
        return {id: status.shown for id, status in self.statuses.items()}

    @cached_property
    def cordoned(self) -> frozenset[str]:
        return frozenset(id for id, status in self.statuses.items() if status.cordon)

    @cached_property
    def has_files_that_move(self) -> bool:
        return any(map(moves, self.resource.devices))

    @cached_property
    def has_grant_files(self) -> bool:
        return any(map(self.needs_files, self.resource.devices))

    @property
    def container_owns(self) -> bool:
        return self.provider.device_owner == "container"

    @property
    def schedulable(self) -> list[Device]:
        return [device for device in self.resource.devices if device.id not in self.statuses]

    def needs_files(self, device: Device) -> bool:
        """Whether its grant on the device plugin API names a link or a CDI spec."""
        grant = device.grant
        return bool(grant.filesystems) or any(node.moves or self.container_owns for node in grant.nodes)

    def condition(self, id: str) -> Condition:
        return self.statuses.get(id, _PLAIN).shown

    def uncordoned(self, id: str) -> Condition:
        """Its condition if it had no cordon, which is what matters to its holder."""
        return self.statuses.get(id, _PLAIN).condition

    def present(self, id: str) -> bool:
        """Whether the last scan found it, so that its grant is true."""
        return id in self.devices and self.uncordoned(id).kind not in (Kind.LOST, Kind.WITHDRAWN)


def moves(device: Device) -> bool:
    """Whether one of its host paths could come to lead to other hardware."""
    is_on_hardware = any(file.hardware for file in device.files.values())
    return is_on_hardware or any(node.moves for node in device.grant.nodes)


class Listing(Struct, frozen=True):
    """What the kubelet is told of one resource on the device plugin API."""

    offer: Offer
    unhealthy: frozenset[str] = frozenset()
    pre_start: bool = False  # The agent must be asked before each start of a container.
    retained: bool = False  # The config no longer serves it this way, and it is listed for its holders alone.


class Fault(Struct, frozen=True, order=True):
    """What is wrong for one holder."""

    holder: Holder
    kind: Literal["lost", "unhealthy", "stale", "unattached"]
    message: str
    cordoned: bool = False  # The operator is at work on the device.
    hardware_failed: bool = False  # It is not the config, or the agent, that is to blame.

    @property
    def reason(self) -> str:
        return f"Device{self.kind.capitalize()}"


class WrongHardware(Struct, frozen=True, order=True):
    """A running container with a device file that has come to lead to hardware that it was not given."""

    device: DeviceKey
    api: Api
    container: ContainerKey
    path: str  # in the container
    started_between: tuple[float, float]  # A container that started at another time has another file.

    def covers(self, started: float) -> bool:
        return self.started_between[0] <= started < self.started_between[1]


class WarningReason(StrEnum):
    PROVIDER = "Provider"
    SCAN_FAILED = "ScanFailed"
    SCAN_NOT_PERMITTED = "ScanNotPermitted"
    NOT_SERVED = "NotServed"
    SHARED_HARDWARE = "SharedHardware"
    CORDON = "Cordon"
    FILES_NOT_WRITTEN = "FilesNotWritten"


class NodeWarning(Struct, frozen=True):
    """Something that an operator should put right. Code compares the reason, and never the message."""

    reason: WarningReason
    message: str
    subject: str = ""  # The annotation of a cordon, or the resource whose files are not written.

    def __str__(self) -> str:
        return self.message


class Baseline(Struct, frozen=True, omit_defaults=True):
    """How many devices of one resource this node has had. It is stored."""

    provider: str  # as in Config.providers
    settings: str  # a digest of that provider's
    count: int
    excused: tuple[str, ...] = ()  # These IDs are out of service, and to lose them lowers the count no more.


class ShortfallReason(StrEnum):
    NOT_FOUND = "NotFound"
    FAULTY = "Faulty"  # The devices are listed, and their conditions say what is wrong.
    UNUSABLE = "Unusable"  # Its provider says that no pod could use the resource.
    SCAN_FAILED = "ScanFailed"
    UNCONFIGURED = "Unconfigured"  # `expect` names a resource that nothing in the config serves.


class Shortfall(Struct, frozen=True):
    """A resource that has fewer devices than it had, or than `expect` asks for."""

    found: int
    wanted: int
    reason: ShortfallReason
    why: str  # This is for people. Code compares the reason.
    expected: bool = False

    @property
    def count(self) -> int:
        return self.wanted - self.found

    def __str__(self) -> str:
        if self.expected:
            return f"{self.found} of the {self.wanted} expected are healthy: {self.why}"
        verb = "is" if self.count == 1 else "are"
        return f"{self.count} of the {self.wanted} that this node has had {verb} missing: {self.why}"


class Snapshot(Struct, frozen=True, dict=True):
    offers: Mapping[str, Offer] = EMPTY  # by resource name
    node: NodeFacts = NodeFacts()
    warnings: tuple[NodeWarning, ...] = ()
    missing: Mapping[str, str] = EMPTY
    ready: bool = False  # Every provider has answered, failed or run out of time.
    complete: bool = False  # Every provider has answered at least once, so what is absent here is absent.
    failed: frozenset[str] = frozenset()  # the providers whose last scan raised or hangs
    listings: Mapping[str, Listing] = EMPTY  # by resource name
    baselines: Mapping[str, Baseline] = EMPTY  # likewise
    shortfalls: Mapping[str, Shortfall] = EMPTY  # likewise

    allocations: tuple[Allocation, ...] = ()
    held: Held = Held()  # Scans are given this, with `hardware` filled in.
    faults: frozenset[Fault] = frozenset()
    wrong_hardware: frozenset[WrongHardware] = frozenset()
    claims: Mapping[str, ClaimRecord] | None = None  # by UID; None until they have been read
    outcomes: Mapping[str, AttachOutcome] = EMPTY  # by device ID
    cordons: Mapping[str, CordonRecord] = EMPTY  # by annotation

    @cached_property
    def holders(self) -> tuple[Holder, ...]:
        holding = (allocation for allocation in self.allocations if not allocation.admin)
        return tuple(dict.fromkeys(holder for allocation in holding for holder in allocation.holders))

    @property
    def cordoned_hardware(self) -> frozenset[HardwareId]:
        return frozenset(hardware for record in self.cordons.values() for hardware in record.cordon.hardware)

    def served_by(self, api: Api) -> dict[str, Offer]:
        return {name: offer for name, offer in self.offers.items() if offer.api == api}

    def device_in_slices(self, name: str) -> DeviceKey | None:
        """The device with this name in a ResourceSlice. Its resource may have changed its API since."""
        for resource, offer in self.offers.items():
            if name in offer.ids_in_slices:
                return resource, offer.ids_in_slices[name]
        return next((held.device for held in self.allocations if dra_device_name(*held.device) == name), None)

    def name_of(self, resource: str, id: str) -> Name:
        """A held ID stands for what its pod was given, wherever that is now."""
        offer = self.offers.get(resource)
        device = offer.devices.get(id) if offer else None
        if offer and device and offer.present(id):
            return name_of(device)
        for allocation in self.allocations:
            is_known = allocation.has_files_that_move or not (device and device.hardware)
            if allocation.device == (resource, id) and is_known:
                return name_of_allocation(allocation)
        return name_of(device or Device(id))
