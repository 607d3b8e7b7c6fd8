"""The five calls of the device plugin API, for one resource."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from grpclib.const import Status
from grpclib.exceptions import GRPCError

from hardpoint._util import metrics
from hardpoint._util.aio import Latest, Wakeup
from hardpoint._util.errors import HardpointError
from hardpoint.clients.grpc import Service
from hardpoint.clients.proto import deviceplugin_pb2 as wire
from hardpoint.controllers.node.connection import Told
from hardpoint.core.snapshot import Listing, Offer
from hardpoint.kubelet.deviceplugin.admission import Admissions

log = logging.getLogger(__name__)

DEVICE_PLUGIN = Service(wire.DESCRIPTOR, "DevicePlugin")
REGISTRATION = Service(wire.DESCRIPTOR, "Registration")


def list_message(listing: Listing) -> wire.ListAndWatchResponse:
    message = wire.ListAndWatchResponse()
    for device in listing.offer.resource.devices:
        entry = message.devices.add(
            ID=device.id, health="Unhealthy" if device.id in listing.unhealthy else "Healthy"
        )
        # An empty topology would mean "fits nowhere".
        if device.numa_node is not None and device.numa_node >= 0:
            entry.topology.nodes.add(ID=device.numa_node)
    return message


class DevicePluginServer:
    def __init__(
        self,
        listing: Latest[Listing],
        admissions: Admissions,
        before_list: Callable[[Listing], Awaitable[None]],
        told: Latest[Mapping[str, Told]],
    ) -> None:
        """`before_list` makes the files that must exist before the kubelet hears of a listing."""
        self.name = listing.value.offer.resource.name
        self.streams: Latest[tuple[object, ...]] = Latest(())  # one token for each that has sent its list
        self.routes = DEVICE_PLUGIN.routes(
            GetDevicePluginOptions=self._get_options,
            ListAndWatch=self._list_and_watch,
            GetPreferredAllocation=self._get_preferred,
            Allocate=self._allocate,
            PreStartContainer=self._pre_start,
        )
        self._listing = listing
        self._admissions = admissions
        self._before_list = before_list
        self._told = told
        self._pre_start_required = False
        self._options_sent = wire.DevicePluginOptions()
        self._epoch = Latest(0)
        self._muted = Latest(False)

    @property
    def offer(self) -> Offer:
        return self._listing.value.offer

    @property
    def options(self) -> wire.DevicePluginOptions:
        # A change of options takes a new registration, so a stick that comes and goes changes them only once.
        self._pre_start_required |= self._listing.value.pre_start
        return wire.DevicePluginOptions(
            pre_start_required=self._pre_start_required, get_preferred_allocation_available=True
        )

    def mute(self, muted: bool) -> None:
        """Keep streams open, but send no more lists."""
        self._muted.set(muted)

    async def end_streams(self) -> None:
        """Only a stream that returns tells the kubelet that the resource is withdrawn."""
        self._epoch.set(self._epoch.value + 1)
        ending = asyncio.ensure_future(self.streams.until(lambda streams: not streams))
        await asyncio.wait([ending], timeout=1)
        ending.cancel()

    async def _get_options(self, _: wire.Empty) -> wire.DevicePluginOptions:
        self._options_sent = self.options
        return self._options_sent

    async def _list_and_watch(self, _: wire.Empty) -> AsyncIterator[wire.ListAndWatchResponse]:
        epoch, token, wake = self._epoch.value, object(), Wakeup()
        kubelet_asks_before_starts = self._options_sent.pre_start_required
        sent = None
        self._admissions.kubelet_connected()
        try:
            with (
                self._listing.listening(wake.set),
                self._epoch.listening(wake.set),
                self._muted.listening(wake.set),
            ):
                while epoch == self._epoch.value:
                    listing = self._listing.value
                    # A device that needs PreStartContainer waits for the registration that asks for it.
                    is_too_early = sent is not None and listing.pre_start and not kubelet_asks_before_starts
                    message = None if self._muted.value or is_too_early else list_message(listing)
                    if message is not None and message != sent:
                        await self._before_list(listing)
                        if listing.unhealthy != self._listing.value.unhealthy:
                            continue  # That is so when its files could not be written.
                        if sent is None:
                            self.streams.set((*self.streams.value, token))
                        sent = message
                        yield message
                        self._note_sent(listing)
                    await wake.sleep()
        finally:
            self.streams.set(tuple(other for other in self.streams.value if other is not token))
            if not self.streams.value:
                self._told.set({name: told for name, told in self._told.value.items() if name != self.name})

    def _note_sent(self, listing: Listing) -> None:
        capacity = len(listing.offer.resource.devices)
        self._told.set({**self._told.value, self.name: Told(capacity, capacity - len(listing.unhealthy))})

    async def _get_preferred(
        self, request: wire.PreferredAllocationRequest
    ) -> wire.PreferredAllocationResponse:
        reply, offer = wire.PreferredAllocationResponse(), self.offer
        for choice in request.container_requests:
            try:
                ids = self._admissions.preferred(offer, choice)
            except Exception:  # It is only a hint, while an error would fail the pod.
                log.exception("%s: no preferred allocation", self.name)
                ids = []
            reply.container_responses.add(deviceIDs=ids)
        return reply

    async def _allocate(self, request: wire.AllocateRequest) -> wire.AllocateResponse:
        began, refused = time.perf_counter(), False
        containers = request.container_requests
        try:
            responses = [
                await self._admissions.allocate(self.name, list(one.devices_ids)) for one in containers
            ]
        except Exception as error:
            refused = True
            raise self._refusal("allocation", error) from error
        finally:
            metrics.count_allocation(self.name, time.perf_counter() - began, len(containers), refused)
        return wire.AllocateResponse(container_responses=responses)

    async def _pre_start(self, request: wire.PreStartContainerRequest) -> wire.PreStartContainerResponse:
        try:
            await self._admissions.before_start(self.name, list(dict.fromkeys(request.devices_ids)))
        except Exception as error:
            raise self._refusal("container start", error) from error
        return wire.PreStartContainerResponse()

    def _refusal(self, what: str, error: Exception) -> GRPCError:
        """The message reaches the pod's status or its Events."""
        expected = isinstance(error, HardpointError)
        cause = str(error) if expected else repr(error)
        log.warning("%s: %s refused: %s", self.name, what, cause, exc_info=not expected)
        return GRPCError(Status.FAILED_PRECONDITION if expected else Status.INTERNAL, f"{self.name}: {cause}")
