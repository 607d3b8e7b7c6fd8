"""One node as `doctor` and `status` see it: made on the spot, or fetched from its agent's /report.

The two ends may be different releases, so every field but a name has a default.
"""

import contextlib
import os
import stat
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from hardpoint._util.logs import printable
from hardpoint._util.state import set_aside
from hardpoint.agent import host_settings
from hardpoint.api.conditions import Kind
from hardpoint.api.declaration import Declaration
from hardpoint.api.model import Api, Finding
from hardpoint.api.provider import Provider, declarations
from hardpoint.clients.podresources import socket_path
from hardpoint.config import Options
from hardpoint.controllers import seccomp
from hardpoint.core.allocations import Holder
from hardpoint.core.names import name_of
from hardpoint.core.snapshot import Fault, NodeWarning, Offer, Shortfall, Snapshot
from hardpoint.kubelet.deviceplugin.directory import PluginDirectory, connect_error
from hardpoint.linux.devfs import device_files
from hardpoint.linux.host import Host

SCAN_REMEDY = "Check that the host's /dev, /sys and /proc can be read."

_FRESH_SECONDS = 1
_BUSY_SECONDS = 5


class _Fields(Struct, frozen=True, rename="camel"):
    pass


class File(_Fields, frozen=True):
    mode: int
    uid: int
    gid: int


class Replicas(_Fields, frozen=True):
    """Devices that differ only in their IDs."""

    ids: list[str] = []
    problem: str = ""
    files: dict[str, str] = {}  # the permissions granted, by host path
    kind: Kind = Kind.UNHEALTHY  # of the problem, if there is one
    name: str = ""  # for people


class Served(_Fields, frozen=True):
    api: Api = "device-plugin"
    replicas: list[Replicas] = []
    needs: dict[str, int] = {}
    unusable: str = ""
    cdi: bool = False  # its pods get it, or own it, only if the runtime reads CDI specs
    shared: bool = False  # several claims may hold one device
    container_owns: bool = False  # `owner: container`
    other_owner: list[str] = []  # IDs that were granted while `owner` had the other value
    for_multus: bool = False  # Multus may look its devices up, through the device plugin API
    recovery: str = "none"
    left_to: str = ""  # the socket of a replaced plugin that serves it

    @property
    def healthy(self) -> set[str]:
        return {id for replicas in self.replicas if not replicas.problem for id in replicas.ids}

    @property
    def problems(self) -> dict[tuple[Kind, str], list[str]]:
        """The IDs of all but the healthy, by kind and message."""
        grouped: dict[tuple[Kind, str], list[str]] = defaultdict(list)
        for replicas in self.replicas:
            if replicas.problem:
                grouped[replicas.kind, replicas.problem] += replicas.ids
        return dict(grouped)


class Kubelet(_Fields, frozen=True):
    plugin_socket: str = ""
    plugin_error: str = ""
    root: str = ""
    root_error: str = ""  # from the PodResources socket, which follows the root
    root_in_use: str = ""


class Report(_Fields, frozen=True):
    resources: dict[str, Served] = {}
    files: dict[str, File] = {}
    directories: dict[str, list[str]] = {}  # the device files in each one that is granted
    holds: list[Holder] = []
    unlisted: dict[str, str] = {}  # by RESOURCE/ID: the names of held devices that `resources` lacks
    addresses: dict[str, list[str]] = {}  # by device ID: those that a port has in its pod
    holds_known: bool = False
    stale: list[Fault] = []
    recovery_obstacle: str = ""
    capacity: dict[str, int] = {}
    labels: dict[str, str] = {}
    missing: dict[str, str] = {}
    shortfalls: dict[str, Shortfall] = {}
    warnings: list[NodeWarning] = []
    findings: list[Finding] = []  # the providers' own
    diagnosed: list[str] = []  # the resources of each provider that has a failure among those
    traits: dict[str, int] = {}  # for their checks of a pod
    unready: list[str] = []
    config_refusal: str = ""  # why the agent runs on an earlier config than its file has
    pending: list[str] = []  # the changed settings that wait for a restart
    observing: bool = False
    cleanup: str = ""  # how far it is, if it runs in the agent's place
    startup_taint: str = ""
    expected: dict[str, int] = {}
    cdi_dir: str = ""
    missing_seccomp_dir: str = ""  # where it would keep its hardware's profiles
    kubelet: Kubelet = Kubelet()
    containerd: host_settings.Containerd = host_settings.Containerd()
    selinux_type: str = ""
    uid: int = 0
    damaged: list[str] = []  # state files that were set aside
    declarations: dict[str, Declaration] = {}  # by section, for a doctor that lacks a provider's package

    def modes(self, path: str) -> dict[str, File]:
        """The mode and the owner of each device file that a grant of this path gives."""
        return {file: self.files[file] for file in self.directories.get(path, [path]) if file in self.files}


def survey(
    options: Options,
    snapshot: Snapshot,
    providers: Mapping[str, Provider],
    unready: list[str],
    config_refusal: str = "",
) -> Report:
    """This reads the host, and so may block."""
    host = Host(options.host_root, options.state_dir)
    directory = PluginDirectory(options.plugin_directory, options.kubelet_root)
    directory.look()
    offers = snapshot.offers
    resources = {name: _served(snapshot, offer, directory) for name, offer in sorted(offers.items())}
    paths = {path for served in resources.values() for replicas in served.replicas for path in replicas.files}
    directories = dict(_directories(host, paths))
    ours = resources.keys() | snapshot.missing.keys()
    holds = sorted(holder for holder in snapshot.holders if holder.resource in ours)
    unlisted = [
        hold for hold in holds if hold.resource not in offers or hold.id not in offers[hold.resource].devices
    ]
    findings, diagnosed = _checks(providers, snapshot, host)
    return Report(
        resources=resources,
        files=dict(_files(host, paths.union(*directories.values()))),
        directories=directories,
        holds=holds,
        unlisted={"/".join(hold.device): str(snapshot.name_of(*hold.device)) for hold in unlisted},
        stale=sorted(fault for fault in snapshot.faults if fault.kind == "stale"),
        addresses=_addresses(snapshot),
        holds_known=snapshot.held.known,
        capacity=dict(snapshot.node.capacity),
        labels=dict(snapshot.node.labels),
        missing=dict(snapshot.missing),
        shortfalls=dict(snapshot.shortfalls),
        warnings=list(snapshot.warnings),
        findings=findings,
        diagnosed=diagnosed,
        traits=_traits(providers, snapshot, host),
        unready=unready,
        config_refusal=config_refusal,
        observing=options.observe,
        startup_taint=options.startup_taint,
        expected=options.expected,
        cdi_dir=options.cdi_dir,
        missing_seccomp_dir=seccomp.missing_directory(snapshot, options.kubelet_root),
        kubelet=_kubelet(directory, options.kubelet_root, host),
        containerd=host_settings.containerd(host),
        selinux_type=host_settings.selinux_type(host),
        uid=os.geteuid(),
        damaged=list(map(str, set_aside(Path(options.state_dir)))),
        declarations=declarations(providers),
    )


class Reporter:
    """The HTTP server's threads call this. However often it is asked, it surveys once a second at most."""

    def __init__(self, make: Callable[[], Struct]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._body, self._stale_at = b"", 0.0

    def __call__(self) -> tuple[int, bytes]:
        """Gives the status and the body."""
        if not self._lock.acquire(timeout=_BUSY_SECONDS):
            return 503, b"a read of the host hangs\n"
        try:
            if time.monotonic() >= self._stale_at:
                self._body = msgspec.json.encode(self._make())
                self._stale_at = time.monotonic() + _FRESH_SECONDS
            return 200, self._body
        finally:
            self._lock.release()


def _kubelet(directory: PluginDirectory, root: str, host: Host) -> Kubelet:
    root_error = connect_error(socket_path(root))
    return Kubelet(
        plugin_socket=directory.kubelet_socket,
        plugin_error=connect_error(directory.kubelet_socket),
        root=root,
        root_error=root_error,
        root_in_use=host_settings.kubelet_root_in_use(host) if root_error else "",
    )


def _served(snapshot: Snapshot, offer: Offer, directory: PluginDirectory) -> Served:
    resource = offer.resource
    has_filesystems = any(device.grant.filesystems for device in resource.devices)
    holders = (held for held in snapshot.allocations if held.resource == resource.name and held.is_active)
    return Served(
        api=offer.api,
        replicas=_replicas(snapshot, offer),
        needs=dict(resource.needs),
        unusable=resource.unusable,
        cdi=offer.api == "dra" or offer.container_owns or has_filesystems,
        shared=any(device.capacities for device in resource.devices),
        container_owns=offer.container_owns,
        other_owner=[allocation.id for allocation in holders if allocation.owned != offer.container_owns],
        for_multus=resource.for_multus,
        recovery=offer.provider.device_recovery,
        left_to=directory.replaced_plugin(resource) or "",
    )


def _replicas(snapshot: Snapshot, offer: Offer) -> list[Replicas]:
    grouped = defaultdict(list)
    for device in offer.resource.devices:
        key = offer.resource.name, device.id
        name = snapshot.name_of(*key) if key in snapshot.held else name_of(device)
        grouped[offer.condition(device.id), device.grant.nodes, str(name)].append(device.id)
    replicas = []
    for (condition, nodes, known_as), ids in grouped.items():
        files = {node.host_path: node.permissions for node in nodes}
        replicas.append(Replicas(ids, condition.message, files, condition.kind, known_as))
    return replicas


def _addresses(snapshot: Snapshot) -> dict[str, list[str]]:
    if not snapshot.held.attachments:
        return {}
    from hardpoint.ports import record

    found = {}
    for id, attachment in snapshot.held.attachments.items():
        with contextlib.suppress(msgspec.ValidationError):  # It is no port.
            found[id] = list(record.load(attachment.saved).in_pod)
    return found


def _directories(host: Host, paths: set[str]) -> Iterator[tuple[str, list[str]]]:
    for path in sorted(paths):
        with contextlib.suppress(OSError):
            status = host.stat(path)
            if status and stat.S_ISDIR(status.st_mode):
                yield path, [file for file, _ in device_files(host, path) if file == printable(file)]


def _files(host: Host, paths: set[str]) -> Iterator[tuple[str, File]]:
    for path in sorted(paths):
        try:
            status = host.stat(path)
        except OSError:
            continue  # The scan meets the same error, and reports it.
        if status and not stat.S_ISDIR(status.st_mode):
            yield path, File(stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid)


def _traits(providers: Mapping[str, Provider], snapshot: Snapshot, host: Host) -> dict[str, int]:
    traits: dict[str, int] = {}
    for key in providers.keys() - snapshot.failed:
        with contextlib.suppress(Exception):  # A trait that is absent counts as unknown.
            traits |= msgspec.convert(providers[key].host_traits(host), dict[str, int])
    return traits


def _checks(
    providers: Mapping[str, Provider], snapshot: Snapshot, host: Host
) -> tuple[list[Finding], list[str]]:
    """Gives the providers' findings, and the resources of those providers that have found a failure."""
    findings = []
    diagnosed: set[str] = set()
    for key, provider in providers.items():
        if key in snapshot.failed:
            continue  # Its checks would fail or hang as its scan did.
        try:
            for unchecked in provider.checks(host):  # A struct checks its fields only when it is converted.
                finding = msgspec.convert(msgspec.structs.asdict(unchecked), Finding)
                findings.append(finding)
                if finding.level == "failure":
                    diagnosed.update(_resources_of(key, provider, snapshot))
        except Exception as error:
            cause = f"the {key} checks failed: {type(error).__name__}: {error}"
            findings.append(Finding("failure", key, cause, SCAN_REMEDY))
    return findings, sorted(diagnosed)


def _resources_of(key: str, provider: Provider, snapshot: Snapshot) -> set[str]:
    """Those that it declares, and those that it has had on this node."""
    declared = provider.declaration.resources if provider.declaration else ()
    had = {name for name, baseline in snapshot.baselines.items() if baseline.provider == key}
    return had | {resource.name for resource in declared}
