"""What providers say about a host. Plain frozen data."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from hardpoint._util.errors import HardpointError
from hardpoint.api.identity import DeviceFile
from hardpoint.api.identity import Hardware as Hardware

Api = Literal["device-plugin", "dra"]

DRA_DRIVER = "dra.hardpoint"
NO_ACCESS = "m"  # These permissions add nothing, since every container may mknod already.
EMPTY: Mapping[Any, Any] = MappingProxyType({})

_DOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_NAME = re.compile(r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", re.ASCII)


class GrantConflictError(HardpointError):
    """Two host paths would land on one path in a container."""


class DeviceNode(Struct, frozen=True):
    """A device file, or a directory of them, for a container."""

    host_path: str
    container_path: str = ""  # empty: the host path
    permissions: str = "rw"
    # A replug may give this file another host path. Restarted containers then follow it.
    moves: bool = False
    # If another file has its container path, it takes this text and the first free number from 1.
    series: str = ""

    @property
    def target(self) -> str:
        return self.container_path or self.host_path


class Mount(Struct, frozen=True):
    """A bind mount for a container."""

    host_path: str
    container_path: str = ""  # empty: the host path
    read_only: bool = True

    @property
    def target(self) -> str:
        return self.container_path or self.host_path


class Filesystem(Struct, frozen=True):
    """A kernel filesystem mounted afresh in a container. Only CDI can express it, hence the name."""

    cdi_name: str  # vendor.example/class=name
    type: str
    container_path: str
    options: tuple[str, ...] = ()
    source: str = ""  # the host's directory, for a bind mount that must be inside another of these


class Grant(Struct, frozen=True):
    """What a container is given."""

    nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    env: Mapping[str, str] = EMPTY
    filesystems: tuple[Filesystem, ...] = ()

    @classmethod
    def of(cls, *paths: str) -> "Grant":
        """These device files, read-write, at their host paths."""
        return cls(tuple(DeviceNode(path) for path in paths))

    @property
    def host_paths(self) -> tuple[str, ...]:
        paths = [node.host_path for node in self.nodes] + [mount.host_path for mount in self.mounts]
        return tuple(dict.fromkeys(paths))


def merge(grants: Iterable[Grant]) -> Grant:
    """One grant for one container: a repeated path gets the access of all, and real collisions raise."""
    sources: dict[str, str] = {}
    nodes: dict[str, DeviceNode] = {}
    mounts: dict[str, Mount] = {}
    env: dict[str, str] = {}
    filesystems: dict[Filesystem, None] = {}
    for grant in _numbered(grants):
        items: tuple[DeviceNode | Mount, ...] = (*grant.nodes, *grant.mounts)
        for item in items:
            if (first := sources.setdefault(item.target, item.host_path)) != item.host_path:
                raise GrantConflictError(
                    f"{first} and {item.host_path} would both be {item.target} in one container"
                )
        for node in grant.nodes:
            if (other := nodes.setdefault(node.target, node)) != node:
                union = "".join(sorted({*node.permissions, *other.permissions}))
                nodes[node.target] = replace(other, permissions=union, moves=node.moves or other.moves)
        for mount in grant.mounts:
            if mounts.setdefault(mount.target, mount).read_only:
                mounts[mount.target] = mount
        env.update(grant.env)
        filesystems.update(dict.fromkeys(grant.filesystems))
    return Grant(tuple(nodes.values()), tuple(mounts.values()), env, tuple(filesystems))


def _numbered(grants: Iterable[Grant]) -> Iterator[Grant]:
    """So that one container can have two cameras, each of which would be its /dev/video0."""
    sources: dict[str, str] = {}

    def placed(node: DeviceNode) -> DeviceNode:
        others = (f"{node.series}{number}" for number in itertools.count(1))
        for path in itertools.chain([node.target], others) if node.series else ():
            if sources.setdefault(path, node.host_path) == node.host_path:
                return replace(node, container_path=path)
        return node

    return (replace(grant, nodes=tuple(map(placed, grant.nodes))) for grant in grants)


class Device(Struct, frozen=True):
    """One unit that a pod can ask for. To share hardware, list it several times under different IDs."""

    id: str  # at most 63 characters, from facts that survive a reboot
    grant: Grant = Grant()
    problem: str = ""  # why it is unhealthy; empty when it is healthy
    numa_node: int | None = None
    attributes: Mapping[str, str | int | bool] = EMPTY  # for DRA selectors
    capacities: Mapping[str, int] = EMPTY  # DRA only: amounts that several claims consume
    exclusive: bool = False  # real hardware of its own, not a slot on something shared
    hardware: tuple[Hardware, ...] | None = None  # None: the agent works it out from the grant
    # Set by the agent, on a claim's device of an `attached` resource: the opaque parameters that apply to it,
    # as JSON data. The class's come first.
    parameters: tuple[Any, ...] = ()
    # Set by the agent: the file that each host path of the grant leads to.
    files: Mapping[str, DeviceFile] = EMPTY
    class_parameters: int = 0  # So many of `parameters` are the class's, which no tenant can write.

    @property
    def healthy(self) -> bool:
        return not self.problem


class Resource(Struct, frozen=True):
    """Interchangeable devices under the name that pods ask for."""

    name: str
    devices: Sequence[Device]
    # Variables that depend on all the devices of one container. Pure, and the same function in every scan.
    environment: Callable[[Sequence[Device]], Mapping[str, str]] | None = None
    # Socket names (globs) of other plugins for this resource. While one answers, the resource is left to it.
    replaces: tuple[str, ...] = ()
    # The provider's `attach` must run before each container that holds one of these devices starts.
    attached: bool = False
    # For the startup taint and autoscaler templates: the node's other resources that its pods also ask for,
    needs: Mapping[str, int] = EMPTY
    # and why a pod could not use it yet, though its devices are healthy.
    unusable: str = ""
    # Its IDs are PCI addresses, and Multus gets a device information file for each.
    for_multus: bool = False

    def grant(self, devices: Sequence[Device]) -> Grant:
        """What one container, or one DRA request, gets for these devices."""
        ordered = sorted(devices, key=lambda device: natural_order(device.id))
        shared = [Grant(env=self.environment(ordered))] if self.environment else []
        return merge([device.grant for device in ordered] + shared)


class NodeFacts(Struct, frozen=True):
    """What belongs on the Node object."""

    capacity: Mapping[str, int] = EMPTY
    labels: Mapping[str, str] = EMPTY
    annotations: Mapping[str, str] = EMPTY


class Scan(Struct, frozen=True):
    """One look at the host. Hardware that is absent has no resource."""

    resources: Sequence[Resource] = ()
    node: NodeFacts = NodeFacts()
    warnings: Sequence[str] = ()  # something that an operator should put right
    # By resource name: why it is absent or short of devices. Also the reason given for a lost device.
    missing: Mapping[str, str] = EMPTY
    # By device ID: why one that is there is left out on purpose, and so is not lost.
    withdrawn: Mapping[str, str] = EMPTY
    # By device ID: what to say of it, should it have been listed before and so be lost.
    lost: Mapping[str, str] = EMPTY


class Sandbox(Struct, frozen=True, rename="camel"):
    """A pod's network namespace, as the container runtime describes it. Also stored, in an Attachment."""

    id: str
    namespace: str
    pod: str
    uid: str
    netns: str  # a path to open
    netns_inode: int  # tells this namespace from a later one at the same path

    def __str__(self) -> str:
        return f"{self.namespace}/{self.pod}"


class Attachment(Struct, frozen=True, omit_defaults=True):
    """A device that `Provider.attach` has begun to put into a sandbox, and that is not released yet."""

    resource: str
    id: str
    sandbox: Sandbox
    saved: Any  # JSON data: what the provider needs to undo it
    problem: str = ""  # why its pod no longer has it, or why its release keeps failing
    claim: str = ""  # the UID of the ResourceClaim that it is for; empty on the device plugin API


class NetworkData(Struct, frozen=True, rename="camel"):
    """How an attached device shows in its pod, for its claim's status. Also stored."""

    interface_name: str = ""
    hardware_address: str = ""
    ips: tuple[str, ...] = ()  # each with its prefix length


class Held(Struct, frozen=True):
    """The devices that pods hold or that are recorded as attached: `(resource, id) in held`."""

    devices: frozenset[tuple[str, str]] = frozenset()
    known: bool = False  # false while the kubelet cannot be asked: there may be more
    attachments: Mapping[str, Attachment] = EMPTY  # by device ID
    # IP addresses that the node itself must keep or reach: its own and the API server's, as far as known.
    lifelines: tuple[str, ...] = ()
    # By resource and ID, in resources that have a holder or are of PCI functions: what each ID stood for
    # before this scan. For a held ID, that is what its pod was given, wherever it is now.
    hardware: Mapping[tuple[str, str], tuple[Hardware, ...]] = EMPTY
    # Only in `attach`: each of the pod's devices of `attached` resources, of any provider, with its resource.
    attaching: tuple[tuple[str, Device], ...] = ()

    def __contains__(self, device: tuple[str, str]) -> bool:
        return device in self.devices


class Finding(Struct, frozen=True):
    """One result of `hardpoint doctor`."""

    level: Literal["ok", "warning", "failure"]
    subject: str
    cause: str
    remedy: str = ""


def check_resource_name(name: str) -> None:
    """Raise ValueError for a name that the kubelet would refuse."""
    domain, _, rest = name.partition("/")
    if len(domain) > 244 or not _DOMAIN.fullmatch(domain):
        raise ValueError(
            f"{domain!r:.300} is not a domain: use up to 244 lower-case letters, digits, '-' and '.'"
        )
    if not _NAME.fullmatch(rest):
        raise ValueError(
            f"{name!r:.320} is not a resource name: after the domain and '/', use up to 63 letters, digits, "
            "'-', '_' and '.', with a letter or digit at both ends"
        )
    if "kubernetes.io/" in name or name.startswith("requests."):
        raise ValueError(f"{name!r} is reserved by Kubernetes: choose another domain")


def natural_order(device_id: str) -> tuple[int, str]:
    """Puts slot-9 before slot-10."""
    return len(device_id), device_id


def short_hash(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]


def dra_device_name(resource: str, device_id: str) -> str:
    """The device's name in a ResourceSlice: a DNS label, unique on the node, that never changes."""
    readable = re.sub(r"[^a-z0-9]+", "-", device_id.lower())[:40].strip("-") or "device"
    return f"{readable}-{short_hash(resource, device_id)}"
