"""`status` and `doctor` against a real API server with many Nodes. One real agent answers for all of them."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.cluster import Api, running_lab
from benchmarks.measuring import print_table, rounded
from hardpoint.agent.page_access import KEY_ANNOTATION
from hardpoint.cli.cluster.agents import AGENTS
from hardpoint.testing import simulate
from tests.cluster.lab import NODE_IP, pod
from tests.doctor.cluster import ON_THE_HOST
from tests.support import HARDPOINT

PODS_PER_NODE = 10  # an agent, two that hold a device, and the rest
RESOURCES = {"aws.ec2.nitro/nitro_enclaves": "4", "devic.es/fuse": "10"}
_PODS = "/api/v1/namespaces/default/pods"
_WRITERS = 4
_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
)


def _add_nodes(api, numbers, key):
    ready = [{"type": "Ready", "status": "True"}]
    for node in (f"node-{number}" for number in numbers):
        status = {"capacity": RESOURCES, "allocatable": RESOURCES, "conditions": ready}
        metadata = {"name": node, "annotations": {KEY_ANNOTATION: key}}
        api.send("POST", "/api/v1/nodes", {"metadata": metadata, "status": status})
        for number in range(PODS_PER_NODE):
            made = pod(f"{node}-{number}", {"devic.es/fuse": 1} if number in (1, 2) else {}, nodeName=node)
            if number == 0:
                made["metadata"]["labels"] = dict(each.split("=") for each in AGENTS.split(","))
                made["spec"]["volumes"] = ON_THE_HOST
            api.send("POST", _PODS, made)
        status = {"phase": "Running", "podIP": NODE_IP, "conditions": ready}
        api.send("PATCH", f"{_PODS}/{node}-0/status", {"status": status})


def _measure(lab, command):
    began = time.perf_counter()
    done = lab.run(sys.executable, "-c", _PEAK, *HARDPOINT, command, "--cluster", timeout=900)
    assert not done.stderr, done.stderr
    return rounded(time.perf_counter() - began), rounded(float(done.stdout))


def run(sizes):
    with running_lab() as lab:
        host = simulate(lab.directory / "host", "nitro")
        host.plug("/dev/fuse")
        (config := lab.directory / "config.yaml").write_text(
            "devices: [{name: fuse, path: /dev/fuse, count: 10}]"
        )
        pid = lab.start_agent("--host-root", host.root, "--config", config, "--listen", ":8080").pid
        lab.wait_allocatable("devic.es/fuse", 10)
        key = lab.wait(lambda: lab.node()["metadata"]["annotations"].get(KEY_ANNOTATION))
        for name in (
            "kube-controller-manager",
            "kube-scheduler",
        ):  # or they would evict the pods of silent Nodes
            lab.run("kill", (lab.state / f"{name}.pid").read_text().strip())
        rows, present = [], 0
        for size in sizes:
            with ThreadPoolExecutor(_WRITERS) as writers:
                shares = [range(present + first, size, _WRITERS) for first in range(_WRITERS)]
                list(writers.map(_add_nodes, [Api(lab, pid) for _ in shares], shares, [key] * _WRITERS))
            present = size
            figures = *_measure(lab, "status"), *_measure(lab, "doctor")
            rows.append([f"{size:,}", f"{size * PODS_PER_NODE:,}", *figures])
    print_table(["Nodes", "Pods", "`status` (s)", "Peak (MiB)", "`doctor` (s)", "Peak (MiB)"], rows)
