"""Installs and removes Onload with the vendor's own scripts. All that can be checked or built comes first."""

import contextlib
import logging
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from hardpoint._util.errors import HardpointError
from hardpoint.clients.podresources import socket_path
from hardpoint.onload_installer.archive import Tarball, unpack, version_in
from hardpoint.onload_installer.guards import await_withdrawal, check_idle
from hardpoint.onload_installer.machine import Machine, on_stop
from hardpoint.onload_installer.toolchain import check_toolchain
from hardpoint.providers.onload.software import MODULE, Software, examine, system_libraries

__all__ = ["Machine", "Tarball", "install", "uninstall"]

log = logging.getLogger(__name__)

SETTLE_SECONDS = 10  # for udev to make the device files, and the control plane to start
_MANIFEST = "/usr/libexec/onload/uninstall_manifest"
_UNTOUCHED = "The node's Onload is as it was"


def install(machine: Machine, tarball: Tarball, kubelet_root: str, dry_run: bool) -> str:
    """Gives the result, as a sentence. Raises HardpointError."""
    done = _nothing_to_do(machine, version_in(os.path.basename(tarball.shown)))
    if done:
        return done
    check_toolchain(machine)
    with _session(machine):
        with _leaving(_UNTOUCHED):
            tarball.fetch(machine.build_dir / "tarball")
            top = unpack(machine.build_dir / "tarball", machine.build_dir / "source")
            version = version_in(top.name)
            done = _nothing_to_do(machine, version)
            if done:
                return done
            removal = _removal(machine)
            _check_modules(machine, removal)
            _check_idle(machine, kubelet_root)
            if dry_run:
                steps = ["onload_build", *removal, "onload_install --nobuild", "onload_tool reload"]
                return f"Would install Onload {version} by running: {', '.join(steps)}"
            machine.run(top / "scripts/onload_build")
        with _withdrawn(machine, kubelet_root, f"hardpoint is installing version {version}"):
            _remove(machine, removal)
            return _put_in(machine, top)


def uninstall(machine: Machine, kubelet_root: str, dry_run: bool) -> str:
    """Gives the result, as a sentence. Raises HardpointError."""
    if not _removal(machine):
        return "Onload is not installed: nothing to do"
    with _session(machine):
        with _leaving(_UNTOUCHED):
            removal = _removal(machine)
            _check_idle(machine, kubelet_root)
        if dry_run:
            return f"Would remove Onload by running: {', '.join(removal)}"
        with _withdrawn(machine, kubelet_root, "hardpoint is removing it"):
            _remove(machine, removal)
    return "Removed Onload. To use the ports with the kernel's own driver, run: modprobe sfc"


def _software(machine: Machine) -> Software:
    host = machine.host
    return examine(host, system_libraries(host))


def _nothing_to_do(machine: Machine, version: str | None) -> str:
    software = _software(machine)
    # From 9.0 on, the build profile follows the version.
    if software.problem or software.version.split()[0] != version:
        return ""
    return f"Onload {software.version} is installed and healthy: nothing to do"


def _removal(machine: Machine) -> list[str]:
    """The commands that take the present Onload away."""
    loaded = machine.host.exists(MODULE)
    script = machine.program("onload_uninstall")
    if not (loaded or script):
        return []
    can_unload = not loaded or machine.program("onload_tool")
    if not (script and can_unload and machine.host.exists(_MANIFEST)):
        raise HardpointError(
            f"this Onload lacks {_MANIFEST} or its tools, so it came from a package or AMD's operator: "
            "remove it the same way, and unload its modules"
        )
    return ["onload_tool unload", "onload_uninstall"] if loaded else ["onload_uninstall"]


def _check_modules(machine: Machine, removal: list[str]) -> None:
    """onload_install refuses these, and by then the old Onload would be gone."""
    host = machine.host
    removed = (host.read(_MANIFEST) or "").splitlines() if removal else []
    for name in ("sfc.ko", "onload.ko"):
        path = f"/lib/modules/{machine.kernel}/extra/{name}"
        if host.exists(path) and path not in removed:
            raise HardpointError(
                f"onload_install will not replace {path}, which onload_uninstall does not remove: "
                "remove the package that it came from, or the file"
            )


def _check_idle(machine: Machine, kubelet_root: str) -> None:
    if not os.path.exists(socket_path(kubelet_root)):
        log.warning("%s does not exist, so no kubelet is asked about pods", socket_path(kubelet_root))
    check_idle(machine.host, kubelet_root)


def _remove(machine: Machine, commands: list[str]) -> None:
    with _leaving("Onload may be partly unloaded or removed: mend the cause and run this again"):
        for name, *arguments in map(str.split, commands):
            machine.run(machine.program(name), *arguments)


def _put_in(machine: Machine, top: Path) -> str:
    with _leaving("The node has no working Onload, and maybe no sfc driver: install a release that works"):
        machine.run(
            top / "scripts/onload_install", "--nobuild", success_text="onload_install: Install complete"
        )
        tool = machine.program("onload_tool")
        if not tool:
            raise HardpointError("onload_install installed no onload_tool")
    with _leaving("Onload is installed, but does not work: see `dmesg`, and the kernels that it supports"):
        machine.run(tool, "reload")
        return f"Installed Onload {_await_health(machine).version}"


def _await_health(machine: Machine) -> Software:
    deadline = time.monotonic() + SETTLE_SECONDS
    while True:
        software = _software(machine)
        if not software.problem:
            return software
        if time.monotonic() > deadline:
            raise HardpointError(software.problem)
        time.sleep(0.2)


@contextlib.contextmanager
def _session(machine: Machine) -> Iterator[None]:
    if not os.access(machine.root, os.W_OK):
        raise HardpointError(f"cannot write to {machine.root}: run this as root, on a writable system")
    with _leaving(""), on_stop(finish=False), machine.alone():
        # A run that was killed has left its build behind.
        shutil.rmtree(machine.build_dir, ignore_errors=True)
        machine.build_dir.mkdir(mode=0o700)
        try:
            yield
        finally:
            shutil.rmtree(machine.build_dir, ignore_errors=True)


@contextlib.contextmanager
def _withdrawn(machine: Machine, kubelet_root: str, reason: str) -> Iterator[None]:
    log.info("marking Onload unhealthy")
    with machine.maintenance(reason):
        with _leaving(_UNTOUCHED):
            await_withdrawal(machine.host, kubelet_root)
            check_idle(machine.host, kubelet_root)  # a pod may have come during the build
        with on_stop(finish=True):
            yield


@contextlib.contextmanager
def _leaving(state: str) -> Iterator[None]:
    """Adds to an error the state that it leaves the node in."""
    try:
        yield
    except (HardpointError, OSError) as error:
        raise HardpointError(f"{error}. {state}" if state else str(error)) from error
