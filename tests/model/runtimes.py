"""What containerd and CRI-O make of a container's devices."""

import os
import posixpath
from typing import NamedTuple

from tests.dra_kubelet import cdi_devices


class StartError(Exception):
    pass


class Files(NamedTuple):
    """Of a container that has started."""

    by_path: dict  # the numbers of each device file
    allowed: set  # the numbers that its cgroup lets it open
    mount_points: list


def device_files(runtime, host, cdi_dir, devices, cdi_names, privileged):
    """`devices` are the DeviceSpecs of its grants. Raises StartError."""
    files = Files({}, set(), [])
    for device in devices:
        numbers = _RESOLVERS[runtime](host, device, privileged)
        if numbers and device.container_path not in files.by_path:  # The kubelet drops a repeated path.
            files.by_path[device.container_path] = numbers
            if privileged or "r" in device.permissions:
                files.allowed.add(numbers)
    specs = cdi_devices(cdi_dir) if cdi_names else {}
    for name in cdi_names:
        if name not in specs:
            raise StartError(f"unresolvable CDI device {name}")
        for mount in specs[name].get("mounts", ()):
            if not host.exists(mount["hostPath"]):
                raise StartError(f"cannot mount {mount['hostPath']}")
            files.mount_points.append(mount["containerPath"])
        for node in specs[name].get("deviceNodes", ()):
            numbers = (node["major"], node["minor"]) if "major" in node else _numbers(host, node["hostPath"])
            if numbers is None:
                raise StartError(f"no such file: {node['hostPath']}")
            files.by_path[node["path"]] = numbers
            if privileged or "r" in node["permissions"]:
                files.allowed.add(numbers)
    return files


def _numbers(host, path):
    status = host.stat(path)
    return status and (os.major(status.st_rdev), os.minor(status.st_rdev))


def _on_host(path):
    """The agent's links are outside the simulated root, and their targets inside it."""
    return os.readlink(path) if "/state/links/" in path and os.path.islink(path) else path


def _by_containerd(host, device, _):
    numbers = _numbers(host, _on_host(device.host_path))
    if numbers is None:
        raise StartError(f"no such file: {device.host_path}")
    return numbers


def _by_cri_o(host, device, privileged):
    """As specAddContainerConfigDevices, in its internal/factory/container/device_linux.go. It skips None."""
    if privileged and device.container_path != device.host_path and host.exists(device.container_path):
        raise StartError(f"{device.container_path} already exists on the host")
    # Its SecureJoin takes a step that is missing for a directory, which a later ".." leaves again.
    path = _on_host(device.host_path)
    return _numbers(host, path) or _numbers(host, posixpath.normpath(path))


_RESOLVERS = {"containerd": _by_containerd, "cri-o": _by_cri_o}
