"""The kubelet's record of device plugin allocations: the only place that has their pods' UIDs."""

import contextlib
from pathlib import Path

import msgspec
from google.protobuf.message import DecodeError

from hardpoint.clients.proto.deviceplugin_pb2 import ContainerAllocateResponse

CHECKPOINT = "kubelet_internal_checkpoint"


class PodDevicesEntry(msgspec.Struct, frozen=True, rename="pascal"):
    pod_uid: str = msgspec.field(name="PodUID")
    container_name: str
    resource_name: str
    device_ids: dict[str, list[str]] = msgspec.field(name="DeviceIDs")  # by NUMA node
    alloc_resp: bytes | None = None  # a ContainerAllocateResponse

    @property
    def ids(self) -> list[str]:
        return [id for ids in self.device_ids.values() for id in ids]

    @property
    def response(self) -> ContainerAllocateResponse:
        """Empty if it cannot be read."""
        with contextlib.suppress(DecodeError):
            return ContainerAllocateResponse.FromString(self.alloc_resp or b"")
        return ContainerAllocateResponse()


class _Data(msgspec.Struct, rename="pascal"):
    pod_device_entries: list[PodDevicesEntry] | None = None


class _Checkpoint(msgspec.Struct, rename="pascal"):
    data: _Data


def read_checkpoint(plugin_directory: str) -> list[PodDevicesEntry] | None:
    """Blocks. None if it cannot be read. A pod that has ended stays in it until the kubelet next writes."""
    try:
        content = Path(plugin_directory, CHECKPOINT).read_bytes()
        return msgspec.json.decode(content, type=_Checkpoint).data.pod_device_entries or []
    except (OSError, ValueError, msgspec.DecodeError):
        return None
