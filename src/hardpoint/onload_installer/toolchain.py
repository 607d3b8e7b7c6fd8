"""What building Onload needs of the node, and the command that installs what is missing."""

import re
import shlex
from typing import NamedTuple

from hardpoint._util.errors import HardpointError
from hardpoint.onload_installer.machine import Machine

# Each program with its package. The vendor also lists g++ and libmnl, for tests that onload_build leaves out.
_PROGRAMS = {"gcc": "gcc", "make": "make", "perl": "perl", "gawk": "gawk", "which": "which", "depmod": "kmod"}


class _Need(NamedTuple):
    name: str
    dnf: str  # its package
    apt: str


def check_toolchain(machine: Machine) -> None:
    missing = [*_missing_programs(machine), *_missing_headers(machine)]
    if not missing:
        return
    commands = []
    for manager in _package_managers(machine):
        packages = [getattr(need, manager) for need in missing]
        commands.append(shlex.join([manager, "install", "-y", *packages]))
    names = ", ".join(need.name for need in missing)
    raise HardpointError(f"building Onload needs {names}; on the node, run: {' or '.join(commands)}")


def _missing_programs(machine: Machine) -> list[_Need]:
    return [
        _Need(program, package, "debianutils" if program == "which" else package)
        for program, package in _PROGRAMS.items()
        if not machine.program(program)
    ]


def _missing_headers(machine: Machine) -> list[_Need]:
    kernel = machine.kernel
    by_file = {
        "/usr/include/stdio.h": _Need("the C library's headers", "glibc-devel", "libc6-dev"),
        "/usr/include/sys/capability.h": _Need("libcap's headers", "libcap-devel", "libcap-dev"),
        f"/lib/modules/{kernel}/build/Makefile": _Need(
            f"the headers of kernel {kernel}", f"kernel-devel-{kernel}", f"linux-headers-{kernel}"
        ),
    }
    return [need for path, need in by_file.items() if not machine.host.exists(path)]


def _package_managers(machine: Machine) -> list[str]:
    """Both, for a distribution that is not known."""
    release = machine.host.read("/etc/os-release") or ""
    family = " ".join(re.findall(r"^ID(?:_LIKE)?=(.*)", release, re.MULTILINE))
    if re.search("debian|ubuntu", family):
        return ["apt"]
    if re.search("rhel|fedora|centos", family):
        return ["dnf"]
    return ["dnf", "apt"]
