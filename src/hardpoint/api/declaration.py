"""What a provider says of itself, whatever the host and the config. For doctor, cleanup and the chart."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec import Struct

# The agent keeps providers' seccomp profiles in this directory of the kubelet's `seccomp` directory.
SECCOMP_DIRECTORY = "hardpoint"
# In `Pod.traits`, this is 1 for a kubelet that gives RuntimeDefault to containers that name no profile.
SECCOMP_DEFAULT_TRAIT = "kubelet.seccompDefault"


class ResourceName(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """A name that pods can ask for."""

    name: str
    old_names: tuple[str, ...] = ()  # what other plugins call it
    setting: str = ""  # the config that turns it on, if it is off by default
    # Its DeviceClasses, each with a CEL condition that narrows it, or "". Plain limits map to the first.
    classes: dict[str, str] = {}
    memory_of: str = ""  # for a figure in NodeFacts.capacity: the resource whose memory it counts, in bytes
    pages_from: str = ""  # what reserves the huge pages that its pods need
    seccomp_profile: str = ""  # the file name of the profile that its pods need in place of RuntimeDefault


class Declaration(Struct, frozen=True, omit_defaults=True):
    resources: tuple[ResourceName, ...] = ()
    # Files and directories in the state directory, each with the command that makes it.
    leftovers: dict[str, str] = {}
    # Domains that no other program uses, where the config may name more resources.
    domains: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if any("/" in name or not name.strip(".") for name in self.leftovers):
            raise ValueError("a leftover is one name in the state directory, not a path")
        if any("/" in resource.seccomp_profile for resource in self.resources):
            raise ValueError("a seccomp profile is one name in the agent's directory of them, not a path")


class Pod(Struct, frozen=True):
    """What `Provider.check_pod` is given."""

    manifest: Mapping[str, Any]  # as the API server has it
    annotations: Mapping[str, str]
    limits: Mapping[str, Mapping[str, int]]  # by container: its extended resources and huge pages
    nodes: Sequence[Collection[str]]  # the resources of its node or, until it has one, of each node
    traits: Mapping[str, Mapping[str, int]] = {}  # `host_traits`, by each node that it has or could have
    # By container that has DRA claims: how many of each resource they bring, or None if that is uncertain.
    claimed: Mapping[str, Mapping[str, int] | None] = {}
