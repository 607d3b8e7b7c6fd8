"""What stands between the agent and its pods: the kubelet's root, SELinux and the container runtime."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from hardpoint.linux.host import Host

# A distribution's own file comes first: a Docker package may have left the standard one behind.
_CONTAINERD_CONFIGS = (
    "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    "/var/lib/rancher/rke2/agent/etc/containerd/config.toml",
    "/etc/k0s/containerd.toml",
    "/var/snap/microk8s/current/args/containerd.toml",
    "/etc/containerd/config.toml",
)
_POD_VOLUME = re.compile(r"^(?:\S+ ){4}(\S+)/pods/[0-9a-f-]{32,36}/volumes/kubernetes\.io~", re.MULTILINE)


class Containerd(Struct, frozen=True, rename="camel"):
    """`config` is the file's path, or empty if none can be read. `cdi` is None if it is not set."""

    config: str = ""
    cdi: bool | None = None
    cdi_dirs: tuple[str, ...] = ()
    device_ownership: bool = False


def kubelet_root_in_use(host: Host) -> str:
    """Every distribution's kubelet mounts its pods' tokens under its root. This is empty if none is seen."""
    roots: Counter[str] = Counter(_POD_VOLUME.findall(_read(host, "/proc/1/mountinfo")))
    if not roots:
        return ""
    commonest, _ = roots.most_common(1)[0]
    return commonest.replace("\\040", " ")


def selinux_type(host: Host) -> str:
    """The SELinux type that confines this process, or empty if none does."""
    context = _read(host, "/proc/self/attr/current").strip("\0").split(":")
    # A confined process is often refused the `enforce` file too, so only a plain 0 acquits SELinux.
    if len(context) < 3 or _read(host, "/sys/fs/selinux/enforce") == "0":
        return ""
    process_type = context[2]
    if process_type.startswith("unconfined") or process_type == "spc_t":
        return ""
    return process_type


def containerd(host: Host) -> Containerd:
    path = next((path for path in _CONTAINERD_CONFIGS if _read(host, path)), "")
    if not path:
        return Containerd()
    try:
        settings = _plugin_settings(host, path)
        return Containerd(
            config=path,
            cdi=settings["enable_cdi"] is True if "enable_cdi" in settings else None,
            cdi_dirs=tuple(map(str, settings.get("cdi_spec_dirs", ()))),
            device_ownership=settings.get("device_ownership_from_security_context") is True,
        )
    except (OSError, ValueError, TypeError, AttributeError, RecursionError):
        # containerd would not start with this file, so it is not the one in use.
        return Containerd()


def _plugin_settings(host: Host, path: str) -> dict[str, Any]:
    """The settings under `plugins` in this file, and in those that it imports, which override it."""
    import tomllib

    main = tomllib.loads(_read(host, path))
    settings = dict(_leaves(main.get("plugins", {})))
    for pattern in main.get("imports", []):
        for imported_path in host.glob(os.path.join(os.path.dirname(path), pattern)):
            imported = tomllib.loads(_read(host, imported_path))
            settings.update(_leaves(imported.get("plugins", {})))
    return settings


def _leaves(table: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The keys have stayed the same while each version of the format renamed the tables around them."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value)
        else:
            yield key, value


def _read(host: Host, path: str) -> str:
    try:
        return host.read(path) or ""
    except OSError:
        return ""
