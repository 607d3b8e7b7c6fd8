"""The kubectl plugin against a real API server with many Nodes. One real agent answers for all of them."""

import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks.cluster import Api, running_lab
from benchmarks.measuring import print_table, rounded
from hardpoint.agent.page_access import KEY_ANNOTATION
from hardpoint.testing import simulate
from tests.cluster.lab import NODE, NODE_IP, pod
from tests.doctor.cluster import LABELS, ON_THE_HOST
from tests.support import HARDPOINT

PODS_PER_NODE = 10  # an agent, two that hold a device, and the rest
RESOURCES = {"aws.ec2.nitro/nitro_enclaves": "4", "devic.es/fuse": "10"}
COMMANDS = (
    ("status", "--cluster"),
    ("doctor", "--cluster"),
    ("suggest", "--cluster", "--node", NODE),
    ("cordon", NODE, "/dev/fuse"),
    ("uncordon", NODE, "/dev/fuse"),
)
_PODS = "/api/v1/namespaces/default/pods"
_WRITERS = 4
_ROUNDS = 3
# This prints a command's seconds, its seconds of CPU and its peak in MiB.
_TIMED = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - began, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
"""


def _agent_pod(name, node):
    made = pod(name, nodeName=node, hostNetwork=True, volumes=ON_THE_HOST)
    made["metadata"]["labels"] = LABELS
    return made


def _add_nodes(api, numbers, key):
    ready = [{"type": "Ready", "status": "True"}]
    for node in (f"node-{number}" for number in numbers):
        status = {"capacity": RESOURCES, "allocatable": RESOURCES, "conditions": ready}
        metadata = {"name": node, "annotations": {KEY_ANNOTATION: key}}
        api.send("POST", "/api/v1/nodes", {"metadata": metadata, "status": status})
        api.send("POST", _PODS, _agent_pod(f"{node}-0", node))
        for number in range(1, PODS_PER_NODE):
            limits = {"devic.es/fuse": 1} if number <= 2 else {}
            api.send("POST", _PODS, pod(f"{node}-{number}", limits, nodeName=node))
        status = {"phase": "Running", "podIP": NODE_IP, "conditions": ready}
        api.send("PATCH", f"{_PODS}/{node}-0/status", {"status": status})


def _time(lab, command):
    done = lab.run(sys.executable, "-c", _TIMED, *HARDPOINT, *command, timeout=900)
    assert not done.stderr, done.stderr
    return [float(figure) for figure in done.stdout.split()]


def _measure(lab):
    """Each command's name and its medians. The commands take turns, so that each cordon is lifted."""
    rounds = [[_time(lab, command) for command in COMMANDS] for _ in range(_ROUNDS)]
    for (name, *_), *samples in zip(COMMANDS, *rounds, strict=True):
        yield f"`{name}`", *(rounded(statistics.median(figures)) for figures in zip(*samples, strict=True))


def run(sizes):
    with running_lab() as lab:
        host = simulate(lab.directory / "host", "nitro")
        host.plug("/dev/fuse")
        config = lab.directory / "config.yaml"
        config.write_text("devices: [{name: fuse, path: /dev/fuse, count: 10}]")
        pid = lab.start_agent("--host-root", host.root, "--config", config, "--listen", ":8080").pid
        lab.wait_allocatable("devic.es/fuse", 10)
        lab.run_pods(_agent_pod("agent", NODE))
        key = lab.wait(lambda: lab.node()["metadata"]["annotations"].get(KEY_ANNOTATION))
        # These would evict the pods of silent Nodes.
        for name in ("kube-controller-manager", "kube-scheduler"):
            lab.run("kill", (lab.state / f"{name}.pid").read_text().strip())
        rows = []
        present = 0
        for size in sizes:
            with ThreadPoolExecutor(_WRITERS) as writers:
                shares = [range(present + first, size, _WRITERS) for first in range(_WRITERS)]
                list(writers.map(_add_nodes, [Api(lab, pid) for _ in shares], shares, [key] * _WRITERS))
            present = size
            rows += [[f"{size:,}", *figures] for figures in _measure(lab)]
    print_table(["Nodes", "Command", "Time (s)", "Its CPU time (s)", "Peak (MiB)"], rows)
