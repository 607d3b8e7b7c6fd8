"""Solarflare and AMD network cards with Onload: shared among pods, or a whole port to a pod."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from hardpoint.api.declaration import Pod
from hardpoint.api.model import (
    Device,
    DeviceNode,
    Finding,
    Grant,
    Held,
    Mount,
    NetworkData,
    NodeFacts,
    Sandbox,
    Scan,
)
from hardpoint.linux.host import Host
from hardpoint.ports.network import CHILD_KINDS
from hardpoint.ports.offers import as_before_the_move, is_held, left_behind
from hardpoint.providers.onload.declaration import DECLARATION, mistakes
from hardpoint.providers.onload.ports import Port, driver_warning, find_ports
from hardpoint.providers.onload.profile import ProfileError, load_profile
from hardpoint.providers.onload.resources import pooled_ports, slots
from hardpoint.providers.onload.settings import OnloadSettings
from hardpoint.providers.onload.software import (
    MODULE,
    Software,
    amds_plugin_runs,
    examine,
    server_command,
    system_libraries,
)
from hardpoint.providers.selectors import Pattern

_PROFILES = "/usr/libexec/onload/profiles"
_SHRUB = "/run/onload"  # the sockets of the controllers of shared receive queues


class Onload(OnloadSettings, frozen=True):
    declaration = DECLARATION

    def scan(self, host: Host, held: Held) -> Scan:
        present = find_ports(host)
        named = self._as_named(host, held, present)
        if named:
            host.watch_links()
        ports = self._chosen(named, held)
        if not ports and (self.need_nic or self.mode != "shared"):
            why = "exclude and match leave no port" if named else "there is no Solarflare or AMD network card"
            host.exists("/dev/sfc_char")  # sysfs sends no events, so wait for the driver's file
            return Scan(missing={self.resource: why})

        software = self.software(host)
        base = self._base_device(host, software)
        if self.mode == "shared":
            scan = Scan([slots(self, host, ports, software, base)])
        else:
            scan = pooled_ports(self, host, held, ports, software, base)

        warnings = []
        if software.version:
            warnings += [driver_warning(host, port) for port in ports if port.address not in held.attachments]
        if not self.attaches:
            lent = [port.address for port in present if port.address in held.attachments]
            warnings += [left_behind(held.attachments[address]) for address in lent]
        warnings += self._idle_selectors(named, present)
        return replace(
            scan,
            node=NodeFacts(annotations={self.annotation_key: "" if software.problem else software.version}),
            warnings=[*scan.warnings, *software.warnings, *(f"Onload: {text}" for text in warnings if text)],
        )

    def served(self, host: Host, held: Held) -> Collection[str]:
        if self.mode == "shared":
            return ()
        named = self._as_named(host, held, find_ports(host))
        return {port.address for port in self._chosen(named, held)}

    def software(self, host: Host) -> Software:
        amds = f"{self.host_onload_path.rstrip('/')}/usr/lib64"
        system = system_libraries(host)
        gives_libraries = self.mode == "shared" or self.mode in CHILD_KINDS
        return examine(host, [amds, *system] if gives_libraries else [*system, amds], self.version)

    def attach(
        self,
        host: Host,
        held: Held,
        devices: Sequence[Device],
        sandbox: Sandbox,
        annotations: Mapping[str, str],
        save: Callable[[Device, Any], None],
    ) -> Mapping[str, NetworkData]:
        new = {device.id for device in devices} - held.attachments.keys()
        for port in find_ports(host):  # the config may have changed since the pod was given them
            if port.address in new and port.name and not self.wants(port):
                raise ValueError(f"{port} is not moved: exclude or match leaves it out")
        return super().attach(host, held, devices, sandbox, annotations, save)

    def dra_obstacle(self) -> str:
        if self.mode == "multus":
            return "Multus finds a port through the device plugin API"
        return ""

    @classmethod
    def check_pod(cls, pod: Pod) -> Iterator[Finding]:
        return mistakes(pod)

    def checks(self, host: Host) -> Iterator[Finding]:
        ports = find_ports(host)
        if not ports:
            if self.need_nic and host.exists(MODULE):
                cause = "the onload module is loaded, but there is no Solarflare or AMD network card"
                yield Finding("warning", "Onload", cause, "To use it over AF_XDP, set onload.needNic: false.")
            return
        software = self.software(host)
        if not software.problem:
            yield Finding(
                "ok", "Onload", f"the module and {software.libraries} are version {software.version}"
            )
        if server_command(host).endswith("/crictl"):
            yield Finding("ok", "Onload", "AMD's onload-worker container supplies the control plane")
            if amds_plugin_runs(host):
                cause = "AMD's plugin pod holds the control plane, "
                cause += f"and empties {self.host_onload_path} as it stops"
                remedy = "Do not take that pod off this node. Run `hardpoint compat onload` in it instead."
                yield Finding("warning", "Onload", cause, remedy)
        if self.mode == "shared":  # there, one good port hides the faults of the others
            for port in _by_interface(ports):
                if self.wants(port) and port.problem:
                    cause, _, remedy = port.problem.partition(": ")
                    yield Finding("warning", "Onload", cause, f"{remedy[:1].upper()}{remedy[1:]}.")

    def _as_named(self, host: Host, held: Held, ports: Sequence[Port]) -> list[Port]:
        """With the interfaces that the config knows them by."""
        if self.mode == "shared":
            return _by_interface(ports)
        multus = self.mode == "multus"
        return [Port(as_before_the_move(host, port.function, held, multus), port.model) for port in ports]

    def _chosen(self, ports: Sequence[Port], held: Held) -> list[Port]:
        return [port for port in ports if self.wants(port) or (not port.name and is_held(port.address, held))]

    def _idle_selectors(self, named: Sequence[Port], present: Sequence[Port]) -> Iterator[str]:
        if not all(port.name for port in named):  # a selector may mean the one whose name is unknown
            return
        for text in self.selectors:
            # A function's second interface is never offered, but it is no mistake to exclude it.
            ports = [*named, *_by_interface(present)] if text in self.exclude else named
            if not any(port.matches(Pattern.parse(text)) for port in ports):
                yield f"{text} in the config names no port of this node"

    def _base_device(self, host: Host, software: Software) -> Device:
        problem = software.problem
        variables = {}
        if self.profile:
            directories = [self.host_onload_path.rstrip("/") + _PROFILES, _PROFILES]
            try:
                variables = load_profile(host, self.profile, directories)
            except ProfileError as error:
                problem = problem or str(error)
        nodes = tuple(DeviceNode(path, permissions="mrw") for path in software.device_files)
        mounts: tuple[Mount, ...] = ()
        if self.shared_queues or variables.get("EF_SHRUB_CONTROLLER", "-1") not in ("-1", ""):
            # The module starts a controller on the node when a program first asks, so bind the directory.
            mounts = (Mount(_SHRUB),)
            if self.api == "dra" and not host.exists(_SHRUB):  # for a device plugin, the runtime makes it
                problem = problem or (
                    f"shared receive queues need {_SHRUB}: make that directory at each boot, "
                    "which the chart does given onload.sharedQueues: true"
                )
        attributes = {"onloadVersion": software.version[:64]} if software.version else {}
        return Device("", Grant(nodes, mounts, variables), problem, attributes=attributes)


def _by_interface(ports: Sequence[Port]) -> list[Port]:
    return [single for port in ports for single in port.by_interface()]
