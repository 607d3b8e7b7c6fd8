"""The two moments at which the kubelet asks about a container's devices: its admission, and each start."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence

from hardpoint._util.errors import HardpointError
from hardpoint.api.model import Grant
from hardpoint.clients import cdi_names
from hardpoint.clients.grpc import RpcError
from hardpoint.clients.proto import deviceplugin_pb2 as wire
from hardpoint.config import Options
from hardpoint.controllers.stored import StateKeeper
from hardpoint.core.allocations import Allocation
from hardpoint.core.events import GivenAgain, KubeletConnected, StartAllowed
from hardpoint.core.grants import ContainerRequest, active_allocations, grant_to_container, start_obstacle
from hardpoint.core.snapshot import Offer
from hardpoint.kubelet.deviceplugin.preference import prefer
from hardpoint.kubelet.grant_files import cdi_use, names_files
from hardpoint.kubelet.writer import GrantWriter
from hardpoint.linux.containers import runs_cri_o
from hardpoint.linux.host import uptime
from hardpoint.loop import CoreLoop
from hardpoint.sources.all import Sources
from hardpoint.sources.kubelet import checkpoint_version, kubelet_identity

# Runs before each start of a container that holds `attached` devices. Raises HardpointError to stop it.
Attach = Callable[[str, Sequence[str]], Awaitable[None]]  # resource and IDs

# This is enough for a container that exits at SIGTERM. The kubelet admits no other pod meanwhile.
_VACATE_SECONDS = 3
_CHECK_SECONDS = 10  # The kubelet waits 30 s for PreStartContainer.


def response_for(allocation: Allocation, grant: Grant, links: str) -> wire.ContainerAllocateResponse:
    """`allocation` is any of those that the grant has made."""
    response = wire.ContainerAllocateResponse(envs=dict(grant.env))
    for node in grant.nodes:
        use = cdi_use(allocation, node, links)
        if use is not cdi_names.Use.ALONE:
            response.devices.add(
                container_path=node.target, host_path=node.host_path, permissions=node.permissions
            )
        if use is not None:
            name = cdi_names.device_name(use, allocation.resource, node.host_path, node.target)
            response.cdi_devices.add(name=f"{cdi_names.KIND}={name}")
    for mount in grant.mounts:
        response.mounts.add(container_path=mount.target, host_path=mount.host_path, read_only=mount.read_only)
    for filesystem in grant.filesystems:
        response.cdi_devices.add(name=filesystem.cdi_name)
    return response


@functools.lru_cache(maxsize=1)
def _needs_cdi(host_root: str, kubelet: str) -> bool:
    """CRI-O skips a link that leads nowhere, and refuses any for a privileged container, but not so CDI.

    A kubelet starts only after its runtime, so this is looked up once for each.
    """
    return runs_cri_o(host_root)


class Admissions:
    def __init__(
        self,
        options: Options,
        core: CoreLoop,
        sources: Sources,
        writer: GrantWriter,
        keeper: StateKeeper,
        attach: Attach,
    ) -> None:
        self._options = options
        self._core = core
        self._sources = sources
        self._writer = writer
        self._keeper = keeper
        self._attach = attach

    def kubelet_connected(self) -> None:
        """Call this before a stream's first list, by which a kubelet that is starting admits its pods."""
        kubelet = kubelet_identity(self._options)
        if kubelet != self._core.state.kubelet:
            self._core.send(KubeletConnected(kubelet))

    def preferred(self, offer: Offer, choice: wire.ContainerPreferredAllocationRequest) -> list[str]:
        """The kubelet admits one container at a time, so a grant of a moment ago is likely this one's."""
        state, now = self._core.state, uptime()
        beside = {
            piece
            for allocation in state.holding
            if now < allocation.admitting_until and allocation.resource != offer.resource.name
            for piece in allocation.hardware
        }
        required, size = choice.must_include_deviceIDs, choice.allocation_size
        return prefer(offer, choice.available_deviceIDs, required, size, beside, state.attachments)

    async def allocate(self, resource: str, ids: Sequence[str]) -> wire.ContainerAllocateResponse:
        """Raises HardpointError."""
        core = self._core
        if any(allocation.holders for allocation in self._allocations(resource, ids)):
            core.send(GivenAgain(resource, ids))
        offer = core.snapshot.value.offers.get(resource)
        needs_links = bool(offer and offer.has_files_that_move)
        by_cdi = needs_links and _needs_cdi(self._options.host_root, core.state.kubelet)

        def grant() -> wire.ContainerAllocateResponse:
            request = ContainerRequest(resource, ids, checkpoint_version(self._options), by_cdi)
            granted, given = grant_to_container(core.state, core.snapshot.value, request, uptime())
            core.send(granted)
            if not granted.allocations:
                return wire.ContainerAllocateResponse()
            return response_for(granted.allocations[0], given, core.state.links)

        return await core.once_vacated(grant, _VACATE_SECONDS)

    async def before_start(self, resource: str, ids: Sequence[str]) -> None:
        """Returns once the container would get its own hardware. Raises HardpointError if it would not."""
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                await self._check_hardware(resource, ids)
        except TimeoutError:
            raise HardpointError("its hardware cannot be checked: a read of the host hangs") from None
        except OSError as error:
            raise HardpointError(f"its hardware cannot be checked: {error}") from error
        offer = self._core.snapshot.value.offers.get(resource)
        if offer and offer.resource.attached:
            await self._attach(resource, ids)

    async def _check_hardware(self, resource: str, ids: Sequence[str]) -> None:
        allocations = active_allocations(self._core.state, resource, ids)
        if len(allocations) < len(ids) or any(allocation.provisional for allocation in allocations):
            with contextlib.suppress(RpcError):  # The checkpoint says whose they are.
                await self._sources.kubelet.refresh()
        moving = [
            allocation for allocation in self._allocations(resource, ids) if allocation.has_files_that_move
        ]
        await self._sources.files.refresh(moving)
        obstacle = start_obstacle(self._core.state, resource, ids)
        if obstacle:
            raise HardpointError(obstacle)
        self._core.send(StartAllowed(resource, ids))
        if any(map(names_files, self._allocations(resource, ids))):
            await self._writer.write_resource(resource)
        if moving:
            # The keeper reports a failure, and devices are served without the file.
            with contextlib.suppress(HardpointError):
                await self._keeper.save()

    def _allocations(self, resource: str, ids: Sequence[str]) -> list[Allocation]:
        known = self._core.state.allocations
        return [held for id in ids for held in known.get((resource, id), ()) if held.api == "device-plugin"]
