"""Pods' running containers, from /proc. Anyone may read these files, so it needs no privilege.

Each function raises OSError if it cannot tell, since "not running" frees a pod's hardware.
"""

import errno
import os
import re
from collections import defaultdict
from typing import NamedTuple

# The kubelet mounts a termination log into each container, from a directory with the pod's UID and its name.
_TERMINATION_LOG = re.compile(r"^\S+ \S+ \S+ \S*/pods/([^/ ]+)/containers/([^/ ]+)/", re.MULTILINE)
_MOUNT_POINT = re.compile(r"^(?:\S+ ){4}(\S+)", re.MULTILINE)
_CONTAINER_ID = re.compile("[0-9a-f]{64}")
# The process has ended or is a zombie, or a security module hides it for good.
_NO_SUCH_PROCESS = (errno.ENOENT, errno.ESRCH, errno.EINVAL, errno.ENODEV, errno.EACCES, errno.EPERM)
_START_TIME_FIELD = 19  # counted from the one after the command's name


class Process(NamedTuple):
    started: float  # in seconds after boot
    pid: str


class Container(NamedTuple):
    process: Process  # its first
    mount_points: tuple[str, ...]


def running_containers(host_root: str) -> dict[tuple[str, str], Container] | None:
    """By pod UID and container name. None if this /proc is not a node's."""
    by_cgroup = defaultdict(list)
    for pid in _pids(host_root):
        cgroup = _read(host_root, pid, "cgroup")
        if _CONTAINER_ID.search(cgroup):
            by_cgroup[cgroup].append(pid)
    containers: dict[tuple[str, str], Container] = {}
    for pids in by_cgroup.values():
        processes = sorted(filter(None, (_process(host_root, pid) for pid in pids)))
        mount_tables = (_read(host_root, process.pid, "mountinfo") for process in processes)
        mount_table = next(filter(None, mount_tables), "")
        log = _TERMINATION_LOG.search(mount_table)
        if log:
            key = log[1], log[2]
            container = Container(processes[0], tuple(_MOUNT_POINT.findall(mount_table)))
            containers[key] = min(container, containers.get(key, container))
    is_a_containers_own = any(container.process.pid == "1" for container in containers.values())
    return None if is_a_containers_own or not by_cgroup else containers


def is_running(host_root: str, process: Process) -> bool:
    return _process(host_root, process.pid) == process


def runs_cri_o(host_root: str) -> bool:
    return any(_read(host_root, pid, "comm") == "crio\n" for pid in _pids(host_root))


def _pids(host_root: str) -> list[str]:
    try:
        return [name for name in os.listdir(os.path.join(host_root, "proc")) if name.isdigit()]
    except FileNotFoundError:
        return []


def _process(host_root: str, pid: str) -> Process | None:
    fields = _read(host_root, pid, "stat").rpartition(")")[2].split()
    if len(fields) <= _START_TIME_FIELD:
        return None
    return Process(int(fields[_START_TIME_FIELD]) / os.sysconf("SC_CLK_TCK"), pid)


def _read(host_root: str, pid: str, name: str) -> str:
    try:
        with open(os.path.join(host_root, "proc", pid, name), errors="replace") as file:
            return file.read()
    except OSError as error:
        if error.errno in _NO_SUCH_PROCESS:
            return ""
        raise
