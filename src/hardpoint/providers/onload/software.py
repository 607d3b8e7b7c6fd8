"""Whether Onload works on the node, from files alone."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator, Sequence

from msgspec import Struct

from hardpoint.linux.host import Host

MODULE = "/sys/module/onload"
REQUIRED_DEVICES = ("onload", "onload_epoll", "sfc_char")
LOCK = "onload"  # the installer holds <state dir>/onload.lock

_OPTIONAL_DEVICES = ("onload_cplane", "sfc_affinity")
_BANNER = re.compile(rb"Onload ([^\n\0]{1,120})\nCopyright [^\n\0]*\nBuilt: [^\n\0]* \((?:release|debug)\)\n")
_SERVER_COMM = "onload_cp_server"[:15]
_PLUGIN_COMM = "onload-device-plugin"[:15]
_RELOAD = "run `onload_tool reload`"

# The library is megabytes long, and is looked at in every scan.
_last_banner: dict[tuple[int, ...], str | None] = {}
# A node has thousands of processes, so the one that was the server last time is tried first.
_last_server = ""


class Software(Struct, frozen=True):
    problem: str  # empty when Onload is healthy
    version: str  # the module's
    libraries: str  # the directory that holds libonload.so
    device_files: tuple[str, ...]
    warnings: tuple[str, ...] = ()


def system_libraries(host: Host) -> list[str]:
    return ["/usr/lib64", *host.glob("/usr/lib/*-linux-gnu")]


def is_file(host: Host, path: str) -> bool:
    status = host.stat(path)
    return status is not None and stat.S_ISREG(status.st_mode)


def examine(host: Host, directories: Sequence[str], expected: str | None = None) -> Software:
    """The library that counts is the first one in `directories`."""
    optional = [name for name in _OPTIONAL_DEVICES if host.is_device(f"/dev/{name}")]
    files = tuple(f"/dev/{name}" for name in (*REQUIRED_DEVICES, *optional))
    directory = next((place for place in directories if host.exists(f"{place}/libonload.so")), "")
    library = f"{directory}/libonload.so"
    built = _library_version(host, library) if directory else None
    loaded = (host.read_bytes(f"{MODULE}/version") or b"").decode(errors="replace").removesuffix("\n")
    version = loaded.strip()

    def problems() -> Iterator[str]:
        if work := host.maintenance(LOCK):
            yield f"Onload is under maintenance: {work}"
        if not version:
            remedy = _RELOAD if directory else "install Onload"
            yield f"the onload module is not loaded: {remedy}"
        if not directory:
            yield f"libonload.so is in none of {', '.join(directories)}: install Onload's libraries"
        if built is None:
            yield f"{library} holds no Onload version: install Onload's libraries again"
        elif built.strip() != version:
            yield (
                f"{library} is version {built.strip()} and the onload module is {version}, so the module "
                f"refuses it: install matching versions, then {_RELOAD}"
            )
        if expected and expected != version:
            yield f"Onload is version {version}, not {expected}: install that one, or change onload.version"
        yield from _device_problems(host)
        yield from _control_plane_problems(host, version)

    host.exists("/dev/onload")  # sysfs sends no events, but this file comes and goes with the module
    warnings = []
    if built is not None and built != loaded and built.strip() == version:
        warnings.append(
            f"Onload: {library} is {built!r} and the module {loaded!r}; it may refuse the library"
        )
    return Software(next(problems(), ""), version, directory, files, tuple(warnings))


def _library_version(host: Host, path: str) -> str | None:
    global _last_banner
    status = host.stat(path)
    if status is None or not stat.S_ISREG(status.st_mode):
        return None
    identity = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
    if version := _last_banner.get(identity):
        return version
    banner = _BANNER.search(host.read_bytes(path) or b"")
    version = banner[1].decode(errors="replace") if banner else None
    _last_banner = {identity: version}
    return version


def _device_problems(host: Host) -> Iterator[str]:
    characters = (host.read("/proc/devices") or "").partition("Block devices:")[0]
    majors = {name: int(major) for major, name in re.findall(r"^ *([0-9]+) (\S+)$", characters, re.MULTILINE)}
    for name in REQUIRED_DEVICES:
        path = f"/dev/{name}"
        problem = host.device_problem(path)
        status = host.stat(path)
        major = os.major(status.st_rdev) if status else 0
        if name not in majors:
            yield f"/proc/devices lists no {name} driver: {_RELOAD}"
        elif problem:
            yield problem if host.exists(path) else f"{problem}: {_RELOAD}"
        elif major not in (0, majors[name]):
            yield f"{path} has major {major}, and its driver now has {majors[name]}: remove it, {_RELOAD}"


def server_command(host: Host) -> str:
    """What the module runs to start a control plane for a network namespace."""
    return host.read(f"{MODULE}/parameters/cplane_server_path") or ""


def amds_plugin_runs(host: Host) -> bool:
    return bool(_process_named(host, _PLUGIN_COMM))


def _process_named(host: Host, name: str, likely: str = "") -> str:
    """Its PID; empty if there is none."""
    if likely and _name_of_process(host, likely) == name:
        return likely
    pids = filter(str.isdigit, host.listdir("/proc"))
    return next((pid for pid in pids if _name_of_process(host, pid) == name), "")


def _name_of_process(host: Host, pid: str) -> str | None:
    with contextlib.suppress(PermissionError):  # /proc may be mounted with hidepid.
        return host.read(f"/proc/{pid}/comm")
    return None


def _control_plane_problems(host: Host, version: str) -> Iterator[str]:
    dated = re.match(r"20[0-9]{4}\b", version)
    if (dated and dated[0] < "201710") or re.match(r"[1-5]\.", version):
        return  # the control plane was in the kernel then
    server = server_command(host)
    status = host.stat(server) if server.startswith("/") else None
    if host.read(f"{MODULE}/parameters/cplane_spawn_server") != "Y":
        why = "the module's cplane_spawn_server is off: start onload_cp_server"
    elif not (status and stat.S_ISREG(status.st_mode) and status.st_mode & 0o111):
        why = (
            f"the module cannot start {server or 'one'}: install onload_cp_server there, or start AMD's "
            "onload-worker container"
        )
    else:
        return
    if not _server_runs(host):
        yield f"no control plane runs, and {why}"


def _server_runs(host: Host) -> bool:
    """cp_server_pids has only the reader's PID namespace, but the node's /proc has every process."""
    global _last_server
    if re.search(r"[1-9]", host.read("/proc/driver/onload/cp_server_pids") or ""):
        return True
    _last_server = _process_named(host, _SERVER_COMM, _last_server)
    return bool(_last_server)
