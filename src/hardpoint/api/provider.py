"""The contract between hardpoint and a kind of hardware."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from hardpoint._util.shapes import IN_SECONDS
from hardpoint.api.declaration import Declaration, Pod
from hardpoint.api.model import Api, Attachment, Device, Finding, Held, NetworkData, Sandbox, Scan
from hardpoint.linux.host import Host


class Provider(Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    """Turns a host into data. Only `scan` is required.

    A subclass's annotated fields are its section of the config file, in camelCase. Check them in
    `__post_init__` and raise ValueError. An instance is immutable, and is replaced when its section changes.
    """

    declaration: ClassVar[Declaration | None] = None
    check_seconds: ClassVar[float] = 5  # between calls of `check_attachment`

    enabled: bool = True
    api: Api | None = None  # the agent fills in its default
    device_owner: Literal["host", "container"] = field(default="host", name="owner")
    device_recovery: Literal["none", "restart", "replace"] = field(default="none", name="recovery")
    device_replace_after: Annotated[int, Meta(ge=0, le=10**7), IN_SECONDS] = field(
        default=60, name="replaceAfter"
    )

    def scan(self, host: Host, held: Held) -> Scan:
        """Say what the host has now. Read through `host` only, and change nothing.

        Runs on its own thread, and may block. If it raises or passes its deadline, this provider's
        devices turn unhealthy. A device that is left out is kept listed as lost by the agent.
        """
        raise NotImplementedError(f"{type(self).__name__} has no scan method")

    def checks(self, host: Host) -> Iterable[Finding]:
        """Findings for `hardpoint doctor`, beyond the unhealthy devices and warnings that `scan` reports."""
        return ()

    def host_traits(self, host: Host) -> Mapping[str, int]:
        """What `check_pod` must know of this node, for `Pod.traits`. Start each key with the section."""
        return {}

    @classmethod
    def check_pod(cls, pod: Pod) -> Iterable[Finding]:
        """Mistakes in a pod, for `hardpoint doctor --pod`. Pure, and given pods of any hardware."""
        return ()

    def karpenter_note(self, resources: Collection[str]) -> str:
        """What to know before Karpenter launches nodes with these. It heads `scan -o karpenter`."""
        return ""

    def seccomp_profile(self, name: str) -> str:
        """The JSON of a profile that the declaration names. The agent keeps it where its resource is."""
        raise NotImplementedError(f"{type(self).__name__} has no seccomp_profile method")

    def dra_obstacle(self) -> str:
        """Why these settings work only on the device plugin API; empty if DRA works too."""
        return ""

    def host_network_obstacle(self) -> str:
        """Why a pod on the node's network, for which `attach` never runs, must not start; empty if it may."""
        return ""

    def check_parameters(self, devices: Sequence[Device]) -> None:
        """Raise ValueError to refuse a claim. Pure, and given its devices if any of them has `parameters`."""
        raise ValueError("this device takes none")

    def attach(
        self,
        host: Host,
        held: Held,
        devices: Sequence[Device],
        sandbox: Sandbox,
        annotations: Mapping[str, str],
        save: Callable[[Device, Any], None],
    ) -> Mapping[str, NetworkData] | None:
        """Put a pod's devices of `attached` resources into its sandbox. Their IDs must be unique on the node.

        Runs before every start of a container, so it must be idempotent; it may block. Call `save` before
        changing a device: the data is on disk when it returns, and comes back in `held.attachments`.
        Raise OSError or ValueError to stop the start: what is half done is then released.

        For a claim it runs once for each sandbox, and again when `check_attachment` finds a new problem.
        What it returns, by ID, goes into the claim's status.
        """
        raise NotImplementedError(f"{type(self).__name__} has no attach method")

    @classmethod
    def release(cls, host: Host, attachment: Attachment) -> None:
        """Undo `attach`, however far it got and whatever the config is by now. Raise OSError for a retry."""
        raise NotImplementedError(f"{cls.__name__} has no release method")

    @classmethod
    def release_after_reboot(cls, host: Host, attachment: Attachment) -> None:
        """In place of `release`: undo what outlives a reboot, as a lease does. Raise OSError for a retry."""

    @classmethod
    def check_attachment(cls, host: Host, attachment: Attachment) -> str:
        """Why a running pod no longer has its device, for `Attachment.problem`; empty if it has it.

        Runs every `check_seconds` once `attach` has returned. Change nothing. An exception is no answer.
        """
        return ""

    @classmethod
    def check_seconds_of(cls, attachment: Attachment) -> float:
        """For a provider whose devices do not all need a check as often."""
        return cls.check_seconds

    @classmethod
    def from_environment(cls, environ: Mapping[str, str], warnings: list[str]) -> Mapping[str, Any]:
        """Config keys that environment variables set. They beat the file."""
        return {}


def declarations(kinds: Mapping[str, Provider | type[Provider]]) -> dict[str, Declaration]:
    """The declarations of those that have one, by section."""
    return {section: kind.declaration for section, kind in kinds.items() if kind.declaration}
