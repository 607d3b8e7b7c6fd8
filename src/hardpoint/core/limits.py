"""What the kubelet can be told. A resource that breaks one of its limits is refused alone."""

from collections.abc import Sequence

from hardpoint.api.model import Device, Resource, check_resource_name

MAX_DEVICES = 100_000
MAX_LIST_BYTES = 4 * 2**20  # The kubelet drops a stream that sends more.
_MAX_DEVICE_BYTES = 100


def list_bytes(devices: Sequence[Device]) -> int:
    """The size of a ListAndWatch message with every device unhealthy."""
    return sum(map(_device_bytes, devices))


def _device_bytes(device: Device) -> int:
    size = 4 + len(device.id.encode()) + 2 + len("Unhealthy")
    node = device.numa_node
    if node is None:
        return size
    return size + 4 + (node > 0) + (node.bit_length() + 6) // 7


def too_long(devices: Sequence[Device]) -> bool:
    if len(devices) > MAX_DEVICES:
        return True
    return len(devices) * _MAX_DEVICE_BYTES > MAX_LIST_BYTES and list_bytes(devices) > MAX_LIST_BYTES


def refusal(resource: Resource) -> str:
    """Why the kubelet could not be given this resource; empty if it can."""
    try:
        check_resource_name(resource.name)
    except ValueError as error:
        return str(error)
    if too_long(resource.devices):
        return f"its list passes the kubelet's limit of 4 MiB, or {MAX_DEVICES:,} devices: lower the count"
    seen = set()
    for device in resource.devices:
        if not (0 < len(device.id) <= 63 and device.id.isascii()):
            return f"the device ID {device.id!r} is not 1 to 63 ASCII characters"
        if device.id in seen:
            return f"the device ID {device.id!r} is used twice"
        if (device.numa_node or 0) >= 2**63:
            return f"the NUMA node of {device.id!r} is not a possible one"
        for path in device.grant.host_paths:
            if not path.startswith("/"):
                return f"the host path {path!r} of {device.id!r} is not absolute"
        seen.add(device.id)
    return ""
