"""Solarflare and AMD network cards with Onload: shared among pods, or a whole port to a pod."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import msgspec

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
from hardpoint.ports.network import PortConfig, resolve
from hardpoint.ports.provider import (
    Wanted,
    as_before_the_move,
    attach_ports,
    check_claim,
    is_held,
    left_behind,
    port_configs,
)
from hardpoint.providers.onload.addresses import ANNOTATION, pod_addresses
from hardpoint.providers.onload.declaration import DECLARATION, mistakes
from hardpoint.providers.onload.dedicated import dedicated_ports
from hardpoint.providers.onload.ports import DRIVER, Port, driver_warning, find_ports
from hardpoint.providers.onload.profile import ProfileError, load_profile
from hardpoint.providers.onload.settings import Settings
from hardpoint.providers.onload.shared import slots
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


class Onload(Settings, frozen=True):
    declaration = DECLARATION

    def scan(self, host: Host, held: Held) -> Scan:
        present = find_ports(host)
        found = self._as_named(host, held, present)
        if found:
            host.watch_links()
        ports = self._chosen(found, held)
        if not ports and (self.need_nic or self.mode != "shared"):
            why = "exclude and match leave no port" if found else "there is no Solarflare or AMD network card"
            host.exists("/dev/sfc_char")  # sysfs sends no events, so wait for the driver's file
            return Scan(missing={self.resource: why})

        software = self.software(host)
        base = self._base_device(host, software)
        if self.mode == "shared":
            scan = Scan([slots(self, host, ports, software, base)])
        else:
            scan = dedicated_ports(self, host, held, ports, base)
        warnings = [*scan.warnings, *software.warnings]
        if software.version:
            on_node = (port for port in ports if port.address not in held.attachments)
            warnings += [f"Onload: {why}" for port in on_node if (why := driver_warning(host, port))]
        if self.mode != "exclusive":
            warnings += [
                f"Onload: {left_behind(each)}"
                for port in present
                if (each := held.attachments.get(port.address))
            ]
        if all(port.name for port in found):
            named = [*found, *_interfaces(present)]
            warnings += [
                f"Onload: {text} in the config names no port of this node"
                for text in self.selectors
                if not any(
                    Pattern.parse(text).matches(port.function)
                    for port in (named if text in self.exclude else found)
                )
            ]
        annotations = {self.annotation_key: "" if software.problem else software.version}
        return msgspec.structs.replace(scan, node=NodeFacts(annotations=annotations), warnings=warnings)

    def served(self, host: Host, held: Held) -> Collection[str]:
        if self.mode == "shared":
            return ()
        return {port.address for port in self._chosen(self._as_named(host, held, find_ports(host)), held)}

    def _as_named(self, host: Host, held: Held, ports: Sequence[Port]) -> list[Port]:
        """With the interfaces that the config knows them by."""
        if self.mode == "shared":
            return _interfaces(ports)
        multus = self.mode == "multus"
        return [
            port._replace(function=as_before_the_move(host, port.function, held, multus)) for port in ports
        ]

    def _chosen(self, ports: Sequence[Port], held: Held) -> list[Port]:
        return [port for port in ports if self.wants(port) or (not port.name and is_held(port.address, held))]

    def software(self, host: Host) -> Software:
        amds, system = f"{self.host_onload_path.rstrip('/')}/usr/lib64", system_libraries(host)
        return examine(host, [amds, *system] if self.mode == "shared" else [*system, amds], self.version)

    def _base_device(self, host: Host, software: Software) -> Device:
        problem, variables = software.problem, {}
        if self.profile:
            try:
                variables = load_profile(
                    host, self.profile, [self.host_onload_path.rstrip("/") + _PROFILES, _PROFILES]
                )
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

    def check_parameters(self, devices: Sequence[Device]) -> None:
        check_claim([(device, self.network_of(device)) for device in devices])
        for device in devices:
            pool = self.pool_of(device)
            if not pool.address_annotation and any(
                each.addresses is not None for each in port_configs(device)
            ):
                raise ValueError(f"addresses: the pool {pool.name} lets no pod choose its own")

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
        pools = [self.pool_of(device) for device in devices]
        try:
            ips = pod_addresses(annotations, [pool.name for pool in pools])
            for device, pool, ip in zip(devices, pools, ips, strict=True):
                if ip and device.id in new and not pool.address_annotation:
                    raise ValueError(f"the annotation {ANNOTATION} is forbidden for the pool {pool.name}")
        except ValueError as error:  # the runtime keeps the annotations that the pod began with
            raise ValueError(f"{error}; correct it, and create the pod again") from error
        asked = [PortConfig(addresses=(str(ip),) if ip else None) for ip in ips]
        ports = [
            Wanted(device, DRIVER, resolve(self.network_of(device), [*port_configs(device), config]))
            for device, config in zip(devices, asked, strict=True)
        ]
        return attach_ports(host, held, ports, sandbox, save)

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
                yield Finding(
                    "warning",
                    "Onload",
                    "AMD's plugin pod holds the control plane, "
                    f"and empties {self.host_onload_path} as it stops",
                    "Do not take that pod off this node. Run `hardpoint compat onload` in it instead.",
                )
        if self.mode == "shared":  # where one good port hides the others' faults
            for port in filter(self.wants, _interfaces(ports)):
                if port.problem:
                    cause, _, remedy = port.problem.partition(": ")
                    yield Finding("warning", "Onload", cause, f"{remedy[:1].upper()}{remedy[1:]}.")


def _interfaces(ports: Sequence[Port]) -> list[Port]:
    return [each for port in ports for each in port.by_interface()]
