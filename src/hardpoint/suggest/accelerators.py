"""Accelerators, which have no preset because each vendor's driver names its own files."""

import posixpath
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from hardpoint.api.model import Hardware
from hardpoint.linux.host import Host
from hardpoint.linux.sysfs import device_path, link_target


class Accelerator(NamedTuple):
    name: str
    pattern: str
    title: str
    driver: str = ""  # This is the PCI driver, if sysfs does not show its files below their function.
    second_file: str = ""  # Its name is the first one's with this suffix.

    def keys(self, path: str) -> dict[str, Any]:
        if not self.second_file:
            return {"path": path}
        return {"groups": [{"paths": [{"path": path}, {"path": path + self.second_file, "optional": True}]}]}


KNOWN = (
    Accelerator("npu", "/dev/accel/accel[0-9]*", "an NPU or another compute accelerator"),
    Accelerator("coral", "/dev/apex_[0-9]*", "a Coral Edge TPU"),
    Accelerator("hailo", "/dev/hailo[0-9]*", "a Hailo accelerator", "hailo"),
    Accelerator("hailo", "/dev/h1x-[0-9]*", "a Hailo-10 accelerator"),  # The driver's 5.3 has this name.
    Accelerator("memryx", "/dev/memx[0-9]", "a MemryX accelerator", "memx_pcie_ai_chip", "_feature"),
    Accelerator("neuron", "/dev/neuron[0-9]*", "an AWS Inferentia or Trainium chip", "neuron-driver"),
    Accelerator("tenstorrent", "/dev/tenstorrent/[0-9]*", "a Tenstorrent card"),
    Accelerator("fpga", "/dev/dfl-port.[0-9]*", "an FPGA's port"),
    Accelerator("rknpu", "/dev/rknpu", "a Rockchip NPU"),
    Accelerator("rkmpp", "/dev/mpp_service", "a Rockchip video codec"),
    Accelerator("mali", "/dev/mali[0-9]*", "a Mali GPU"),
    Accelerator("vivante", "/dev/galcore", "a Vivante GPU or NPU"),
)
ROCM = "/dev/kfd"

_PCI = "/sys/bus/pci/devices"
_ACCELERATOR_CLASSES = ("0x12", "0x0b40")  # These are processing accelerators and co-processors.
_CORAL_VENDOR = "0x1ac1"


def amd_render_nodes(host: Host) -> list[str]:
    """ROCm needs one of these beside /dev/kfd."""
    nodes = host.glob("/dev/dri/renderD*")
    return [
        node
        for node in nodes
        if _driver(host, f"/sys/class/drm/{posixpath.basename(node)}/device") == "amdgpu"
    ]


def unknown(
    host: Host, known_files: list[str], known_drivers: Collection[str], served: Collection[str]
) -> Iterator[str]:
    """Says which accelerators are neither known nor among the `served` hardware, and what can serve them."""
    if host.glob("/dev/nvidia[0-9]*"):
        yield "an NVIDIA GPU needs its driver's libraries too, which NVIDIA's own device plugin provides"
    homes = [device_path(host, file) for file in known_files]
    for function in host.glob(f"{_PCI}/*"):
        address = posixpath.basename(function)
        is_accelerator = (host.read(f"{function}/class") or "").startswith(_ACCELERATOR_CLASSES)
        if not is_accelerator and host.read(f"{function}/vendor") != _CORAL_VENDOR:
            continue
        if str(Hardware("pci", address)) in served or any(f"/{address}/" in home for home in homes):
            continue
        driver = _driver(host, function)
        if driver and driver in known_drivers:
            continue
        if driver:
            advice = "name its file in `path`, or give it a `pci` entry"
            yield f"PCI function {address} is an accelerator with the driver {driver}; {advice}"
        else:
            yield f"PCI function {address} is an accelerator with no driver; load one, and ask again"


def _driver(host: Host, device: str) -> str:
    return link_target(host, f"{device}/driver")
