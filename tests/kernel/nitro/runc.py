"""Runs in the guest: a real container for a pod's manifest, with only what the agent granted.

This does the part of the kubelet and containerd that decides what a container can reach: its user,
capabilities, seccomp profile, device files, mounts and limits on huge pages.
"""

import contextlib
import json
import os
import stat
import subprocess
from pathlib import Path

from hardpoint.linux.quantity import parse_quantity

IMAGE = Path("/run/image")  # the root of every container
SECCOMP_PROFILES = Path("/var/lib/kubelet/seccomp")
_BUNDLES = Path("/run/bundles")
_PAGE_SIZES = {"hugepages-2Mi": "2MB", "hugepages-1Gi": "1GB"}
_KERNEL_MOUNTS = [
    {"destination": "/proc", "type": "proc", "source": "proc"},
    {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["mode=755"]},
    {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]},
]


def start(pod, plain_edits, cdi_edits, output):
    """Edits are in CDI's form. Only a file that comes through CDI is given to the container's user."""
    name, spec = pod["metadata"]["name"], pod["spec"]
    (container,) = spec["containers"]
    context = spec.get("securityContext", {}) | container.get("securityContext", {})
    user = {"uid": context.get("runAsUser", 0), "gid": context.get("runAsGroup", 0)}
    devices = [*_devices(plain_edits, {}), *_devices(cdi_edits, user)]
    all_edits = [*plain_edits, *cdi_edits]
    mounts = [_mount(mount) for edits in all_edits for mount in edits.get("mounts", ())]
    mounts.sort(key=lambda mount: mount["destination"].count("/"))
    config = {
        "ociVersion": "1.0.2",
        "root": {"path": str(IMAGE), "readonly": context.get("readOnlyRootFilesystem", False)},
        "process": {
            "args": container["command"],
            "cwd": "/",
            "env": ["PATH=/bin", *(variable for edits in all_edits for variable in edits.get("env", ()))],
            "user": user,
            "capabilities": {"bounding": []},
            "noNewPrivileges": not context.get("allowPrivilegeEscalation", True),
        },
        "mounts": [*_KERNEL_MOUNTS, *_volumes(spec, container), *mounts],
        "linux": {
            "namespaces": [{"type": kind} for kind in ("pid", "mount", "network", "ipc", "uts")],
            "cgroupsPath": f"/pods/{name}",
            # A file from CDI replaces a plain one at its path, and both keep their access.
            "devices": list({device["path"]: device for device in devices}.values()),
            "resources": _resources(container["resources"]["limits"], devices),
            "seccomp": _seccomp(context),
        },
    }
    bundle = _BUNDLES / name
    bundle.mkdir(parents=True, exist_ok=True)
    (bundle / "pid").unlink(missing_ok=True)
    (bundle / "config.json").write_text(json.dumps(config))
    command = ["runc", "run", "--bundle", bundle, "--pid-file", bundle / "pid", name]
    with open(output, "wb") as log:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def send_signal(name, number):
    with contextlib.suppress(ProcessLookupError):  # It may have ended, while runc has not yet.
        os.kill(int((_BUNDLES / name / "pid").read_text()), number)


def _devices(all_edits, owner):
    return [_device(node, owner) for edits in all_edits for node in edits.get("deviceNodes", ())]


def _device(node, owner):
    status = os.stat(node.get("hostPath") or node["path"])
    return {
        "path": node["path"],
        "type": "c",
        "major": os.major(status.st_rdev),
        "minor": os.minor(status.st_rdev),
        "fileMode": node.get("fileMode", stat.S_IMODE(status.st_mode)),
        "uid": node.get("uid", owner.get("uid") or status.st_uid),
        "gid": node.get("gid", owner.get("gid") or status.st_gid),
        "access": node["permissions"],
    }


def _mount(mount):
    source = {"source": mount["hostPath"], "type": mount.get("type", "bind"), "options": mount["options"]}
    return {"destination": mount["containerPath"], **source}


def _volumes(spec, container):
    volumes = {volume["name"]: volume for volume in spec.get("volumes", ())}
    for mount in container.get("volumeMounts", ()):
        host_path = volumes[mount["name"]].get("hostPath")
        if host_path:
            yield {"destination": mount["mountPath"], "source": host_path["path"], "options": ["rbind", "ro"]}
        else:
            yield {"destination": mount["mountPath"], "source": "tmpfs", "type": "tmpfs"}


def _resources(limits, devices):
    """As under a kubelet, a container may use no page of a size that it did not ask for."""
    pages = [
        {"pageSize": size, "limit": int(parse_quantity(limits.get(resource, "0")))}
        for resource, size in _PAGE_SIZES.items()
    ]
    allowed = [
        {"allow": True} | {key: device[key] for key in ("type", "major", "minor", "access")}
        for device in devices
    ]
    return {"hugepageLimits": pages, "devices": [{"allow": False, "access": "rwm"}, *allowed]}


def _seccomp(context):
    if "seccompProfile" not in context:
        return None
    return json.loads((SECCOMP_PROFILES / context["seccompProfile"]["localhostProfile"]).read_text())
