"""All that the agent knows of its node, as one frozen value.

Only `apply.apply` makes a new state. Whatever can be worked out from it is left to `derive`.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from hardpoint.api.model import EMPTY, Attachment
from hardpoint.core.allocations import Allocation, Allocations, ContainerKey, DeviceKey, Phase, PodName
from hardpoint.core.baselines import Expectations
from hardpoint.core.catalog import Catalog
from hardpoint.core.claims import AttachOutcome, ClaimRecord
from hardpoint.core.cordons import Cordons
from hardpoint.core.events import ContainersRead
from hardpoint.core.links import witness_name
from hardpoint.core.promises import Promise
from hardpoint.core.snapshot import Baseline


class State(Struct, frozen=True, dict=True):
    links: str = ""  # the directory of the agent's symlinks
    nri_socket: str = ""

    catalog: Catalog = Catalog()
    cordons: Cordons = Cordons()
    baselines: Mapping[str, Baseline] = EMPTY  # by resource
    expectations: Expectations = Expectations()
    allocations: Allocations = EMPTY  # A device has several while an earlier holder is still stopping.

    spare_ids: Mapping[DeviceKey, str] = EMPTY  # as in `spare_ids`
    kubelet: str = ""  # the one that runs now, as in KubeletAsked
    kubelet_seen_at: float = -math.inf
    holders_known: bool = False  # It is false while the kubelet cannot be asked: there may be more.
    pods_first_seen: Mapping[PodName, float] = EMPTY
    # These are still in the kubelet's checkpoint, each with its pod's UID, and have been released.
    ended: frozenset[tuple[DeviceKey, str]] = frozenset()
    containers: ContainersRead = ContainersRead(-math.inf, None)

    claims: Mapping[str, ClaimRecord] | None = None
    claims_changed_at: float = -math.inf
    attachments: Mapping[str, Attachment] = EMPTY
    outcomes: Mapping[str, AttachOutcome] = EMPTY

    lifelines: tuple[str, ...] = ()
    nri_error: str = ""
    unwritten: Mapping[str, str] = EMPTY  # as in FilesWritten

    @cached_property
    def all_allocations(self) -> tuple[Allocation, ...]:
        return tuple(allocation for group in self.allocations.values() for allocation in group)

    @cached_property
    def holding(self) -> tuple[Allocation, ...]:
        """Those that keep something from others, which a claim with admin access does not."""
        return tuple(allocation for allocation in self.all_allocations if not allocation.admin)

    @cached_property
    def held(self) -> frozenset[DeviceKey]:
        return frozenset(allocation.device for allocation in self.holding)

    def held_promises(self) -> Iterator[Promise]:
        for allocation in self.holding:
            yield from allocation.promises

    def with_allocations(self, allocations: Iterable[Allocation]) -> "State":
        """These take the place of all that it has. Those that are released are dropped."""
        by_device: dict[DeviceKey, tuple[Allocation, ...]] = {}
        released: set[tuple[DeviceKey, str]] = set()
        for allocation in allocations:
            if allocation.phase is Phase.RELEASED:
                released.update((allocation.device, uid) for uid in allocation.pod_uids)
            else:
                by_device[allocation.device] = (*by_device.get(allocation.device, ()), allocation)
        if by_device == self.allocations and not released:
            return self
        return replace(self, allocations=by_device, ended=self.ended | released)

    def is_running(self, allocation: Allocation) -> bool | None:
        """Whether its pod has a running container; None until that has been read since its phase began."""
        if not allocation.pod_uids:
            return False
        if self.containers.asked_at < allocation.since:
            return None
        return any(uid in allocation.pod_uids for uid, _ in self.containers.started or ())

    def containers_with_witness(self, allocation: Allocation) -> set[ContainerKey]:
        """Those whose mounts show an earlier file of its claim.

        The kubelet's list would not do, since it has no init container and no force-deleted pod.
        """
        if not allocation.claim_uid:
            return set()
        earlier = (old.file for promise in allocation.promises for old in promise.earlier)
        wanted = {witness_name(allocation.claim_uid, file) for file in earlier}
        return {container for container, names in self.containers.witnesses.items() if names & wanted}

    def is_attached(self, allocation: Allocation) -> bool:
        """Whether its device is in its pod's sandbox, or has yet to come back from there."""
        attachment = self.attachments.get(allocation.id)
        if attachment is None or attachment.resource != allocation.resource:
            return False
        if attachment.claim:
            return attachment.claim == allocation.claim_uid
        return attachment.sandbox.uid in allocation.pod_uids
