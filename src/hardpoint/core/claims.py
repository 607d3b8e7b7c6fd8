"""Prepared DRA claims.

A claim's record says which devices the scheduler chose for each of its requests. A device of an `attached`
resource is of no use until it is in the pod's sandbox, which is made after the claim is prepared. So each
such device also has an outcome, which says how far that has got.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from hardpoint.api.model import Device, Mount, NetworkData, Sandbox, short_hash
from hardpoint.core.links import OWN_MOUNTS

_GUARD = f"{OWN_MOUNTS}/sandbox-"


class Claimed(Struct, frozen=True, omit_defaults=True):
    """One device of one request. This is stored."""

    request: str
    resource: str
    id: str
    admin: bool = False  # Admin access holds nothing, and is held up by nothing.
    share: str = ""
    attached: bool = False  # Its request has no spec until it is in the pod's sandbox.
    parameters: tuple[Any, ...] = ()
    class_parameters: int = 0  # as in `Device`

    @property
    def device(self) -> tuple[str, str]:
        return self.resource, self.id

    def configured(self, device: Device) -> Device:
        return replace(device, parameters=self.parameters, class_parameters=self.class_parameters)


class ClaimRecord(Struct, frozen=True, omit_defaults=True):
    """This is stored."""

    namespace: str
    name: str
    devices: tuple[Claimed, ...]  # A claim that has only been refused has none.
    moves: bool = False  # Its spec names a file that a replug may give to other hardware.
    pods: dict[str, str] = {}  # the UIDs of the pods that it was reserved for, by name

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def held(self) -> set[tuple[str, str]]:
        return {claimed.device for claimed in self.devices if not claimed.admin}

    @property
    def attached(self) -> list[Claimed]:
        return [claimed for claimed in self.devices if claimed.attached]


class AttachOutcome(Struct, frozen=True):
    """Where a claim's attached device is: in a sandbox, or else in none, for the reason in `problem`."""

    claim_uid: str
    sandbox: Sandbox | None = None
    network: NetworkData | None = None
    problem: str = ""


def sandbox_guard(sandbox: Sandbox) -> Mount:
    """For a spec. Its source goes with the sandbox, so a spec that outlives that starts no container."""
    return Mount(sandbox.netns, _GUARD + short_hash(sandbox.id))


def is_guarded_for_another(sandbox_id: str, mounts: Sequence[str]) -> bool:
    """Whether a container with mounts at these paths has a spec that was written for another sandbox."""
    return any(path.startswith(_GUARD) and path != _GUARD + short_hash(sandbox_id) for path in mounts)
