"""Whether a node's kubelet can be reached, and its container runtime reads CDI specs. There is no I/O."""

import os
import re
from collections.abc import Iterator

from hardpoint.agent.report import Kubelet, Report
from hardpoint.api.model import Finding
from hardpoint.cli.cluster.objects import Object, dig
from hardpoint.cli.doctor.findings import failure, lower_first, ok, warning
from hardpoint.core.names import abridged
from hardpoint.core.snapshot import WarningReason

SELINUX_REMEDY = (
    "Run the agent as the SELinux type spc_t: set the chart's agent.seLinuxType. "
    "`ausearch -m avc -ts recent` on the node shows each denial."
)
_REFUSED = "Permission denied"
# From these releases on, CRI-O gives a CDI device's file to the container's user.
_CRIO_OWNER_FIXES: dict[tuple[int, ...], tuple[int, ...]] = {
    (1, 31): (1, 31, 11),
    (1, 32): (1, 32, 7),
    (1, 33): (1, 33, 3),
}


def kubelet_is_unreachable(report: Report) -> bool:
    return bool(report.kubelet.plugin_error or report.kubelet.root_error)


def check_access(report: Report) -> Iterator[Finding]:
    """Whether the kubelet's two sockets can be reached, and if not, whose fault that is."""
    kubelet = report.kubelet
    yield from _check_permissions(report)
    if kubelet.root_error not in ("", _REFUSED):
        yield from _explain_root_error(kubelet)
    if kubelet.plugin_error not in ("", _REFUSED):
        yield _explain_plugin_error(kubelet)
    if not kubelet_is_unreachable(report):
        yield ok("kubelet", f"answers in {os.path.dirname(kubelet.plugin_socket)} and under {kubelet.root}")


def _resources_socket(kubelet: Kubelet) -> str:
    return f"{kubelet.root.rstrip('/')}/pod-resources/kubelet.sock"


def _check_permissions(report: Report) -> Iterator[Finding]:
    kubelet = report.kubelet
    errors = {kubelet.plugin_socket: kubelet.plugin_error, _resources_socket(kubelet): kubelet.root_error}
    refusals = [f"{path}: {_REFUSED}" for path, error in errors.items() if error == _REFUSED]
    refusals += [text for text in report.unready if _REFUSED in text]
    denied = (reported for reported in report.warnings if reported.reason is WarningReason.SCAN_NOT_PERMITTED)
    refusals += [reported.message for reported in denied]
    if not refusals:
        return
    if report.uid:
        yield failure("access", f"{refusals[0]}, as user {report.uid}", "Run as root, or in the agent's pod.")
    elif report.selinux_type:
        cause = f"{refusals[0]}, though running as root: SELinux confines the agent as {report.selinux_type}"
        yield failure("SELinux", cause, SELINUX_REMEDY)
    else:
        remedy = "Root without capabilities must own the path: check its owner and mode, then AppArmor's log."
        yield failure("access", refusals[0], remedy)


def _explain_root_error(kubelet: Kubelet) -> Iterator[Finding]:
    in_use = kubelet.root_in_use
    remedy = f"Set --kubelet-root (the chart's host.kubeletRoot) to {in_use or 'its --root-dir'}."
    if in_use and in_use != os.path.normpath(kubelet.root):
        detail = f"and the kubelet's root is {in_use}"
    elif kubelet.plugin_error:
        return  # Neither socket answers, so the kubelet is probably down.
    else:
        detail = "though the kubelet is running"
        if in_use:
            remedy = f"Mount the host's {in_use}/pod-resources directory at the same path."
    cause = f"nothing answers at {_resources_socket(kubelet)} ({kubelet.root_error}), {detail}"
    yield failure("kubelet root", f"{cause}; holders are unknown, and DRA cannot register", remedy)


def _explain_plugin_error(kubelet: Kubelet) -> Finding:
    remedy = (
        "Set --plugin-directory (the chart's host.pluginDirectory) to where kubelet.sock is. "
        "That is /var/lib/kubelet/device-plugins, whatever the kubelet's root."
    )
    if kubelet.root_error:
        remedy = f"Start the kubelet. If it is running: {lower_first(remedy)}"
    return failure("kubelet", f"nothing answers at {kubelet.plugin_socket} ({kubelet.plugin_error})", remedy)


def check_cdi(report: Report, node: Object | None) -> Iterator[Finding]:
    needing = [name for name, served in report.resources.items() if served.cdi and served.replicas]
    if not needing:
        return
    runtime = dig(node, "status", "nodeInfo", "containerRuntimeVersion") or "the container runtime"
    kind, version = _parse_runtime(runtime)
    settings = report.containerd
    effect = _effect_of_no_cdi(report, needing)
    enable = f"Set enable_cdi = true in the CRI section of {settings.config or 'its config'}, and restart it."
    off_by_default = bool(settings.config) and settings.cdi is None and version == (1, 7)
    directories = set(map(_canonical, settings.cdi_dirs))
    if kind == "cri-o":
        yield _check_crio(runtime, report)
    elif kind == "containerd" and version < (1, 7):
        yield failure("CDI", f"{runtime} has no CDI, so {effect}", "Upgrade to containerd 2.")
    elif settings.cdi is False or off_by_default:
        yield failure("CDI", f"containerd has CDI off, so {effect}", enable)
    elif directories and _canonical(report.cdi_dir) not in directories:
        cause = f"containerd reads CDI specs from {', '.join(settings.cdi_dirs)}, not {report.cdi_dir}"
        yield failure("CDI", cause, "Set --cdi-dir (the chart's host.cdiDir) to one of those.")
    elif settings.cdi or (kind == "containerd" and version >= (2, 0)):
        yield ok("CDI", f"{runtime} reads CDI specs")
    else:
        cause = f"cannot see whether {runtime} has CDI on; if not, {effect}"
        yield warning("CDI", cause, f"containerd 1.7 has it off by default. {enable}")


def _check_crio(runtime: str, report: Report) -> Finding:
    version = tuple(map(int, re.findall(r"\d+", runtime)[:3]))
    fixed_in = _CRIO_OWNER_FIXES.get(version[:2], min(_CRIO_OWNER_FIXES.values()))
    owned = [name for name, served in report.resources.items() if served.container_owns]
    if owned and version < fixed_in:
        cause = f"{runtime} keeps the host's owner, so `owner: container` does nothing for {abridged(owned)}"
        return warning("CDI", cause, f"Upgrade to CRI-O {'.'.join(map(str, fixed_in))} or later.")
    return ok("CDI", f"{runtime} reads CDI specs")


def _parse_runtime(runtime: str) -> tuple[str, tuple[int, int]]:
    """The name and the version in a string such as `containerd://1.7.2`."""
    found = re.match(r"([\w-]+)://v?(\d+)\.(\d+)", runtime)
    return (found[1], (int(found[2]), int(found[3]))) if found else ("", (0, 0))


def _canonical(directory: str) -> str:
    """/var/run is a link to /run."""
    return directory.rstrip("/").removeprefix("/var")


def _effect_of_no_cdi(report: Report, needing: list[str]) -> str:
    absent = []
    wrongly_owned = []
    for name in needing:
        served = report.resources[name]
        if served.container_owns and served.api != "dra":
            wrongly_owned.append(name)
        else:
            absent.append(name)
    effects = []
    if absent:
        effects.append(f"containers start without {abridged(absent)}")
    if wrongly_owned:
        effects.append(f"`owner: container` does nothing for {abridged(wrongly_owned)}")
    return ", and ".join(effects)
