"""hardpoint beside generic-device-plugin as users run them: each in its pod, under a default kubelet."""

import json
import os
import random
import stat
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.cluster import marking, running_lab
from benchmarks.measuring import SETTLE_SECONDS, cpu_seconds, print_table, resident_mib, rounded
from hardpoint.testing import simulate
from tests.cluster.charts import Release
from tests.cluster.lab import pod
from tests.support import wait_for

OURS, THEIRS = "hardpoint", "Go plugin"
DOMAINS = {OURS: "devic.es", THEIRS: "squat.ai"}
_NODE_STATUS_SECONDS = 10  # the kubelet's period, which is twice the Go plugin's
# The scheduler holds a pod back for a second after it has failed to place it.
_BACKOFF_SECONDS = 1.5
_OFF = {"enabled": False}
# What else each node has, beside the device files: its simulated hardware, and its config.
_NODES = {
    "Nitro": (["nitro"], {}),
    "Onload": (["onload"], {}),
    "PCI functions": (["pci"], {"pci": [{"name": "vf", "selectors": [{"drivers": ["iavf"]}]}]}),
    "DRA": ([], {"devices": [{"name": "claimed", "path": "/dev/fuse", "api": "dra"}]}),
}


class Node(NamedTuple):
    lab: object
    release: Release
    dev: Path  # the node's /dev

    def pid_of(self, program):
        """The processes of every lab are in this machine's /proc, so the PID namespace tells them apart."""
        own = os.readlink(self.dev.parents[1] / "ns/pid")
        words = {OURS: b"/hardpoint\0agent", THEIRS: b"/peer\0"}[program]
        processes = (path for path in Path("/proc").glob("[0-9]*") if words in _command_line(path))
        (found,) = (path for path in processes if _is_below(path, own))
        return int(found.name)


def _command_line(process):
    try:
        return (process / "cmdline").read_bytes()
    except OSError:
        return b""


def _is_below(process, namespace):
    parent = (process / "stat").read_text().rpartition(")")[2].split()[1]
    return os.readlink(f"/proc/{parent}/ns/pid") == namespace


def _entries(program):
    paths = {"widget": f"/dev/{DOMAINS[program]}-widget*", "fuse": "/dev/fuse"}
    return [{"name": name, "groups": [{"paths": [{"path": path}]}]} for name, path in paths.items()]


def _deploy(release, config=None, wait=True, **values):
    config = config or {}
    devices = _entries(OURS) + config.get("devices", [])
    release.deploy({"webhook": _OFF, "config": config | {"devices": devices}, **values}, wait)


def _peer_pod(binary):
    """It has the mounts and the privilege of the plugin's own manifest, and no limit on its CPU."""
    mounts = {"/var/lib/kubelet/device-plugins": "/var/lib/kubelet/device-plugins", "/dev": "/dev"}
    mounts["/peer"] = binary
    made = pod(
        "peer", volumes=[{"name": f"v{n}", "hostPath": {"path": at}} for n, at in enumerate(mounts.values())]
    )
    entries = [word for entry in _entries(THEIRS) for word in ("--device", json.dumps(entry))]
    made["spec"]["containers"][0] |= {
        "command": ["/peer", "--domain", DOMAINS[THEIRS], *entries],
        "securityContext": {"privileged": True},
        "volumeMounts": [{"name": f"v{n}", "mountPath": at} for n, at in enumerate(mounts)],
    }
    return made


def _plug(node, program, name, pause):
    """Gives the seconds from the plug to the first instruction of a pod that waits for it."""
    lab, resource = node.lab, f"{DOMAINS[program]}/widget"
    marks, file = lab.directory / "marks", node.dev / f"{DOMAINS[program]}-widget0"
    marks.mkdir(exist_ok=True)
    lab.apply(marking(pod(name, {resource: 1}), marks))
    lab.wait_unschedulable(name)
    time.sleep(_BACKOFF_SECONDS + pause)
    began = time.time()
    os.mknod(file, stat.S_IFCHR | 0o644, os.makedev(1, 5))
    wait_for((marks / name).exists, 60, poll=0.1)
    seconds = (marks / name).stat().st_mtime - began
    lab.delete_pods(name)
    file.unlink()
    lab.wait_allocatable(resource, 0)
    return seconds


def _plugs(node, programs, rounds):
    """A program that polls is met at a random point of its cycle, and of the kubelet's."""
    chance, samples = random.Random(1), {program: [] for program in programs}
    for number in range(rounds):
        pause = (number + chance.random()) / rounds * _NODE_STATUS_SECONDS
        for place, program in enumerate(programs):
            samples[program].append(_plug(node, program, f"waiting-{number}-{place}", pause))
    yield "A plug, to a waiting pod running (s)", *map(statistics.median, samples.values())
    yield "The slowest of those (s)", *map(max, samples.values())


def _idle(node, programs, seconds):
    """Gives each program's share of a core, in percent."""
    time.sleep(SETTLE_SECONDS)
    before = {pid: cpu_seconds(pid) for pid in map(node.pid_of, programs)}
    time.sleep(seconds)
    return [(cpu_seconds(pid) - used) / seconds * 100 for pid, used in before.items()]


def _holder(program):
    return pod(f"holder-of-{DOMAINS[program]}", {f"{DOMAINS[program]}/fuse": 1})


def _upgrades(node, rounds):
    """Each gives the seconds from the start of Helm until the Node has the new entry's devices."""
    for count in range(1, rounds + 1):
        began = time.monotonic()
        _deploy(node.release, {"devices": [{"name": "new", "path": "/dev/null", "count": count}]}, wait=False)
        node.lab.wait_allocatable("devic.es/new", count)
        yield time.monotonic() - began


def _with_more_hardware(node, programs, seconds):
    for title, (hardware, config) in _NODES.items():
        host = simulate(node.lab.directory / title.replace(" ", "-"), *hardware)
        host.plug("/dev/fuse")
        for directory in ("/sys", "/proc", "/opt", "/sbin", "/usr"):
            host.directory(directory)
        node.lab.delete_pods(f"holder-of-{DOMAINS[OURS]}")  # The new host has another file under its name.
        _deploy(node.release, config, host={"root": str(host.root)})
        node.lab.run_pods(_holder(OURS))
        yield f"Idle CPU, with {title} too (% of a core)", *_idle(node, programs, seconds)


def _measure(node, programs, rounds, seconds):
    lab = node.lab
    for program in programs:
        lab.wait_allocatable(f"{DOMAINS[program]}/fuse", 1)
    yield from _plugs(node, programs, rounds)
    lab.run_pods(*map(_holder, programs))
    yield "Idle CPU, with a holder (% of a core)", *_idle(node, programs, seconds)
    yield "Resident memory (MiB)", *(resident_mib(node.pid_of(program)) for program in programs)
    yield (
        "A `helm upgrade` of the config, to the device served (s)",
        statistics.median(_upgrades(node, rounds)),
    )
    yield from _with_more_hardware(node, programs, seconds)


def run(peer, rounds, seconds):
    programs = [OURS, THEIRS] if peer else [OURS]
    with running_lab() as lab:
        dev = Path(f"/proc/{lab.start('sleep', 'infinity').pid}/root/dev")
        node = Node(lab, Release(lab, lab.directory), dev)
        lab.run("sh", "-c", "test -e /dev/fuse || mknod /dev/fuse c 1 5")
        _deploy(node.release)
        if peer:
            lab.run_pods(_peer_pod(peer))
        rows = [
            [title, *map(rounded, figures)] for title, *figures in _measure(node, programs, rounds, seconds)
        ]
    print_table(["On the real cluster", *programs], rows)
