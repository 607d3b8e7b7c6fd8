"""The five calls of the device plugin API, for one resource. All but PreStartContainer answer from memory."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence

from grpclib.const import Status
from grpclib.exceptions import GRPCError

from hardpoint._util import metrics
from hardpoint._util.aio import Latest, Wakeup
from hardpoint._util.errors import HardpointError
from hardpoint.api.model import Device
from hardpoint.clients.grpc import Service
from hardpoint.clients.proto import deviceplugin_pb2 as wire
from hardpoint.controllers.node.connection import Told
from hardpoint.inventory import Inventory, Offer
from hardpoint.kubelet.deviceplugin.links import Links
from hardpoint.kubelet.deviceplugin.preference import prefer
from hardpoint.kubelet.deviceplugin.specs import cdi_name

log = logging.getLogger(__name__)

DEVICE_PLUGIN = Service(wire.DESCRIPTOR, "DevicePlugin")
REGISTRATION = Service(wire.DESCRIPTOR, "Registration")

# Runs before each start of a container that holds `attached` devices. Raises HardpointError to stop it.
PreStart = Callable[[str, Sequence[str]], Awaitable[None]]  # resource and IDs


class DevicePluginServer:
    def __init__(
        self,
        offer: Offer,
        links: Links,
        pre_start: PreStart,
        inventory: Inventory,
        before_list: Callable[[Offer], Awaitable[None]],
        told: Latest[Mapping[str, Told]],
    ) -> None:
        self.name = offer.resource.name
        self.streams: Latest[tuple[object, ...]] = Latest(())  # one token for each that has sent its list
        self.routes = DEVICE_PLUGIN.routes(
            GetDevicePluginOptions=self._options,
            ListAndWatch=self._list_and_watch,
            GetPreferredAllocation=self._preferred,
            Allocate=self._allocate,
            PreStartContainer=self._pre_start,
        )
        self._links = links
        self._before_start = pre_start
        self._inventory = inventory
        self._before_list = before_list
        self._told = told
        self._listing: Latest[wire.ListAndWatchResponse | None] = Latest(None)
        self._epoch = Latest(0)
        self._muted = Latest(False)
        self.update(offer)

    @property
    def options(self) -> wire.DevicePluginOptions:
        return wire.DevicePluginOptions(
            pre_start_required=self.offer.resource.attached, get_preferred_allocation_available=True
        )

    def update(self, offer: Offer) -> None:
        self.offer = offer
        listing = wire.ListAndWatchResponse()
        for device in offer.resource.devices:
            health = (
                "Healthy" if device.id not in offer.conditions or device.id in offer.counted else "Unhealthy"
            )
            entry = listing.devices.add(ID=device.id, health=health)
            # An empty topology would mean "fits nowhere".
            if device.numa_node is not None and device.numa_node >= 0:
                entry.topology.nodes.add(ID=device.numa_node)
        self._listing.set(listing)

    def mute(self, muted: bool) -> None:
        """Keep streams open, but send no more lists."""
        self._muted.set(muted)

    async def end_streams(self) -> None:
        """Only a stream that returns tells the kubelet that the resource is withdrawn."""
        self._epoch.set(self._epoch.value + 1)
        ending = asyncio.ensure_future(self.streams.until(lambda streams: not streams))
        await asyncio.wait([ending], timeout=1)
        ending.cancel()

    async def _options(self, _: wire.Empty) -> wire.DevicePluginOptions:
        return self.options

    async def _list_and_watch(self, _: wire.Empty) -> AsyncIterator[wire.ListAndWatchResponse]:
        epoch, token, wake = self._epoch.value, object(), Wakeup()
        sent = None
        try:
            with (
                self._listing.listening(wake.set),
                self._epoch.listening(wake.set),
                self._muted.listening(wake.set),
            ):
                while epoch == self._epoch.value:
                    listing = self._listing.value
                    if listing is not None and listing != sent and not self._muted.value:
                        await self._before_list(self.offer)
                        if sent is None:
                            self.streams.set((*self.streams.value, token))
                        yield (sent := listing)
                        self._note_sent(listing)
                    await wake.sleep()
        finally:
            self.streams.set(tuple(each for each in self.streams.value if each is not token))
            if not self.streams.value:
                self._told.set({name: told for name, told in self._told.value.items() if name != self.name})

    def _note_sent(self, listing: wire.ListAndWatchResponse) -> None:
        healthy = sum(device.health == "Healthy" for device in listing.devices)
        self._told.set({**self._told.value, self.name: Told(len(listing.devices), healthy)})

    async def _preferred(self, request: wire.PreferredAllocationRequest) -> wire.PreferredAllocationResponse:
        reply = wire.PreferredAllocationResponse()
        for choice in request.container_requests:
            available = [id for id in choice.available_deviceIDs if not self.offer.refusal(id)]
            try:
                ids = prefer(
                    self.offer.devices,
                    available,
                    choice.must_include_deviceIDs,
                    choice.allocation_size,
                )
            except Exception:  # it is only a hint, while an error would fail the pod
                log.exception("%s: no preferred allocation", self.name)
                ids = []
            reply.container_responses.add(deviceIDs=ids)
        return reply

    async def _allocate(self, request: wire.AllocateRequest) -> wire.AllocateResponse:
        began, refused = time.perf_counter(), False
        try:
            for container in request.container_requests:
                await self._inventory.until_vacated(self.name, container.devices_ids)
            reply = wire.AllocateResponse(
                container_responses=[
                    self._grant(container.devices_ids) for container in request.container_requests
                ]
            )
        except Exception as error:
            refused = True
            raise self._refusal("allocation", error) from error
        finally:
            metrics.count_allocation(
                self.name, time.perf_counter() - began, len(request.container_requests), refused
            )
        return reply

    def _grant(self, ids: Iterable[str]) -> wire.ContainerAllocateResponse:
        devices = self._find(ids)
        for device in devices:  # the inventory checks the rest, and is never behind
            if (condition := self.offer.condition(device.id)).kind.is_fault:
                name = self._inventory.naming.of_device(self.name, device).place
                raise HardpointError(f"device {name} is {condition.kind.word}: {condition.message}")
        grant = self.offer.resource.grant(devices)
        self._inventory.grant(self.name, devices)
        links = {
            node.host_path: self._links.link(device, node)
            for device in devices
            for node in device.grant.nodes
            if node.moves
        }
        reply = wire.ContainerAllocateResponse(envs=dict(grant.env))
        for node in grant.nodes:
            source = links.get(node.host_path, node.host_path)
            reply.devices.add(container_path=node.target, host_path=source, permissions=node.permissions)
            if self.offer.container_owns:
                reply.cdi_devices.add(name=cdi_name(self.name, source, node.target))
        for mount in grant.mounts:
            reply.mounts.add(
                container_path=mount.target, host_path=mount.host_path, read_only=mount.read_only
            )
        for filesystem in grant.filesystems:
            reply.cdi_devices.add(name=filesystem.cdi_name)
        return reply

    async def _pre_start(self, request: wire.PreStartContainerRequest) -> wire.PreStartContainerResponse:
        if self.offer.resource.attached:
            try:
                await self._before_start(self.name, [each.id for each in self._find(request.devices_ids)])
            except Exception as error:
                raise self._refusal("container start", error) from error
        return wire.PreStartContainerResponse()

    def _find(self, ids: Iterable[str]) -> list[Device]:
        try:
            return [self.offer.devices[id] for id in dict.fromkeys(ids)]
        except KeyError as error:
            raise HardpointError(f"unknown device ID {error}") from None

    def _refusal(self, what: str, error: Exception) -> GRPCError:
        """The message reaches the pod's status or events."""
        expected = isinstance(error, HardpointError)
        cause = str(error) if expected else repr(error)
        log.warning("%s: %s refused: %s", self.name, what, cause, exc_info=not expected)
        return GRPCError(Status.FAILED_PRECONDITION if expected else Status.INTERNAL, f"{self.name}: {cause}")
