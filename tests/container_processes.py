"""A pod's processes in a simulated host's /proc, as a real node has them. Its UID is uid-<name>."""

import os
import shutil
import time
import zlib


def _pids(pod):
    first = 1000 + 2 * (zlib.crc32(pod.encode()) % 10**6)
    return first, first + 1


def start_container(host, pod, running=True, started=None, mount_points=()):
    """Its sandbox's pause process and, if it is `running`, the container `app`. It starts now by default."""
    started = time.clock_gettime(time.CLOCK_BOOTTIME) if started is None else started
    ticks = int(started * os.sysconf("SC_CLK_TCK"))
    log = f"/var/lib/kubelet/pods/uid-{pod}/containers/app/5f1c2a9e /dev/termination-log"
    of_app = [log, *(f"/uevent {mount_point}" for mount_point in mount_points)]
    for pid, mounts in zip(_pids(pod), [["/ /"], of_app][: 1 + running], strict=False):
        table = "\n".join(f"50 40 8:1 {mount} rw - ext4 /dev/sda1 rw" for mount in mounts)
        host.write(f"/proc/{pid}/stat", f"{pid} (a b) S {'0 ' * 18}{ticks} 0")
        host.write(f"/proc/{pid}/mountinfo", table)
        host.write(f"/proc/{pid}/cgroup", f"0::/kubepods/besteffort/poduid-{pod}/{pid:064x}")


def end_container(host, pod):
    for pid in _pids(pod):
        shutil.rmtree(host.path(f"/proc/{pid}"), ignore_errors=True)
