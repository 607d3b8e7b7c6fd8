"""Enclaves under a real kubelet and containerd, which are slow in the guest: `make soak-cluster`.

An API server would be too slow there, so the pods are static and use the node's network. With no scheduler,
the kubelet refuses a pod that would have waited.
"""

import hashlib
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.cluster.lab import SCRIPT as LAB_CLUSTER
from tests.enclave_pods import CPUS, MISTAKES, NO_CPUS, RECIPE_LIMITS, SLOT
from tests.kernel.nitro.conftest import RECIPE_CONFIG
from tests.kernel.nitro.machine import FOUR_CORES, enclave_pod
from tests.support import wait_for

IMAGE = "lab/enclave:1"
WAIT_SECONDS = 1200
CHECKPOINT = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
PODS_URL = "http://127.0.0.1:10255/pods"
KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "staticPodPath": "/run/manifests",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "runtimeRequestTimeout": "10m",
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "enableServer": False,
    "address": "127.0.0.1",
    "readOnlyPort": 10255,
    "cgroupDriver": "cgroupfs",
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "1Mi"},
    "resolvConf": "",
}
CONTAINERD_CONFIG = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
enable_cdi = true
disable_apparmor = true
"""
START = """
share=$1 python=$2
export PATH=$3:$PATH LD_LIBRARY_PATH=$4
shift 4
mount --make-rshared /
for own in /var/lib/kubelet /var/lib/containerd /var/log; do mkdir -p $own; mount -t tmpfs tmpfs $own; done
mkdir -p /run/manifests /var/lib/kubelet/seccomp/hardpoint /var/lib/kubelet/device-plugins
"$python" -m hardpoint nitro reserve "$@"
containerd --config "$share/containerd.toml" >"$share/containerd.log" 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do sleep 1; done
ctr --connect-timeout 10m -n k8s.io images import "$share/image.tar"
kubelet --config "$share/kubelet.json" --housekeeping-interval 5m >"$share/kubelet.log" 2>&1 &
"""
START_AGENT = """
share=$1 python=$2
export LD_LIBRARY_PATH=$3
"$python" -m hardpoint agent --config "$share/config.yaml" --scan-timeout 120 >>"$share/agent.log" 2>&1 &
echo $!
"""


def write_image(vm):
    """An archive in Docker's form. Its own command is that of a pod's sandbox."""
    layer = vm.share / "layer.tar"
    with tarfile.open(layer, "w") as archive:
        archive.add(vm.image, ".")
    digest = hashlib.sha256(layer.read_bytes()).hexdigest()
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sh", "-c", "sleep 2147483647"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    (vm.share / "image.json").write_text(json.dumps(config))
    manifest = [{"Config": "image.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    (vm.share / "manifest.json").write_text(json.dumps(manifest))
    with tarfile.open(vm.share / "image.tar", "w") as archive:
        for name in ("manifest.json", "image.json", "layer.tar"):
            archive.add(vm.share / name, name)


def directory_of(program):
    found = subprocess.run([LAB_CLUSTER, "which", program], capture_output=True, text=True, check=True)
    return str(Path(found.stdout.strip()).parent)


def wait(condition):
    return wait_for(condition, WAIT_SECONDS, poll=5)


class KubeletNode:
    def __init__(self, vm):
        self.vm = vm
        self._libraries = os.environ.get("LD_LIBRARY_PATH", "")
        self._agent_pid = None

    def up(self):
        vm = self.vm
        write_image(vm)
        (vm.share / "containerd.toml").write_text(CONTAINERD_CONFIG)
        (vm.share / "kubelet.json").write_text(json.dumps(KUBELET_CONFIG))
        (vm.share / "config.yaml").write_text(RECIPE_CONFIG)
        path = f"{directory_of('kubelet')}:{directory_of('containerd')}"
        vm.shell(START, vm.share, sys.executable, path, self._libraries, *FOUR_CORES)
        self._agent_pid = vm.shell(START_AGENT, vm.share, sys.executable, self._libraries)
        wait(lambda: self._registered() == {SLOT: 4, CPUS: 8})

    def kill_agent(self):
        self.vm.shell('kill -KILL "$1"', self._agent_pid)

    def create(self, pod):
        name = pod["metadata"]["name"]
        pod["spec"] |= {"hostNetwork": True, "restartPolicy": "Never", "terminationGracePeriodSeconds": 1}
        pod["spec"]["containers"][0] |= {"image": IMAGE, "imagePullPolicy": "Never"}
        manifest = self.vm.share / f"{name}.json"
        manifest.write_text(json.dumps(pod))
        self.vm.shell('cp "$1" /run/new.json; mv /run/new.json "/run/manifests/$2.json"', manifest, name)

    def delete(self, *names):
        """Returns once the kubelet has removed their directories, and so counts their devices as free."""
        pods = self.pods()
        directories = [f"/var/lib/kubelet/pods/{pods[name]['metadata']['uid']}" for name in names]
        self.vm.run("rm", *(f"/run/manifests/{name}.json" for name in names))
        wait(lambda: not self.vm.run("ls", "-d", *directories, check=False).stdout)

    def pods(self):
        """By name, each with its status."""
        listing = json.loads(self.vm.run("busybox", "wget", "-qO-", PODS_URL).stdout)
        return {pod["metadata"]["name"].removesuffix("-lab-vm"): pod for pod in listing["items"] or ()}

    def status(self, name):
        return self.pods().get(name, {}).get("status", {})

    def outcome(self, name):
        """The first line that its container prints, or the kubelet's reason for refusing the pod."""
        script = 'read -r _ _ _ line <"$(echo /var/log/pods/default_"$1"-lab-vm_*/app/0.log)"; echo "$line"'

        def first_line():
            return self.vm.run("sh", "-c", script, "sh", name, check=False).stdout.strip()

        return wait(lambda: first_line() or self.status(name).get("message"))

    def exit_status(self, name):
        """Waits for its container to end."""
        wait(lambda: self.status(name)["phase"] in ("Succeeded", "Failed"))
        return self.status(name)["containerStatuses"][0]["state"]["terminated"]["exitCode"]

    def _registered(self):
        """How many devices of each resource the kubelet has."""
        text = self.vm.run("cat", CHECKPOINT, check=False).stdout
        devices = json.loads(text)["Data"]["RegisteredDevices"] if text else {}
        return {resource: len(ids or ()) for resource, ids in devices.items()}


@pytest.fixture(scope="module")
def _kubelet_node(vm):
    node = KubeletNode(vm)
    try:
        node.up()
        yield node
    finally:
        for log in sorted(vm.share.glob("*.log")):
            print(log.name, log.read_text(errors="replace")[-6000:], sep="\n")


@pytest.fixture
def node(_kubelet_node):
    """It has no pods."""
    node = _kubelet_node
    yield node
    pods = node.pods()
    print({name: pod["status"] for name, pod in pods.items()})
    node.delete(*pods)
    assert node.vm.slots() == []


def cid_in(outcome):
    assert outcome.startswith("running with CID "), outcome
    return int(outcome.split()[3])


def test_four_restricted_pods_have_enclaves_and_a_fifth_needs_one_to_go(vm, node):
    node.create(enclave_pod("recipe", RECIPE_LIMITS))
    for name in "abc":
        node.create(enclave_pod(name))
    cids = {name: cid_in(node.outcome(name)) for name in ("recipe", *"abc")}
    slots = {slot["cid"]: slot for slot in vm.slots()}
    assert sorted(cids.values()) == sorted(slots) == [1000, 1001, 1002, 1003]
    assert sorted(slot["cpus"] for slot in slots.values()) == [[2, 3], [4, 5], [6, 7], [8, 9]]
    assert slots[cids["recipe"]]["memory"] == 2**30

    node.create(enclave_pod("fifth", NO_CPUS.limits))
    assert f"devices unavailable for {SLOT}." in node.outcome("fifth")

    node.delete("a")
    node.create(enclave_pod("successor"))
    assert cid_in(node.outcome("successor")) == cids["a"]
    assert vm.slots()[-1]["cpus"] == slots[cids["a"]]["cpus"]


def test_each_predicted_failure_happens(node):
    failures = {name: mistake.failure for name, mistake in MISTAKES.items()}
    # A real kubelet also limits the reservation of pages, so a pod with none fails before the driver.
    failures["no-pages"] = "mmap: errno 12"
    for name, failure in failures.items():
        node.create(enclave_pod(name, MISTAKES[name].limits))
        assert node.outcome(name) == failure
        assert node.exit_status(name) == 1


def test_the_runtimes_default_profile_blocks_vsock(node):
    pod = enclave_pod("runtime-default")
    pod["spec"]["securityContext"]["seccompProfile"] = {"type": "RuntimeDefault"}
    node.create(pod)
    assert node.outcome("runtime-default") == "socket: errno 1"


def test_enclaves_outlive_the_agent_and_a_crash_fails_only_its_own_pod(vm, node):
    """It comes last, since it leaves no agent."""
    for name in ("crashing", "surviving"):
        node.create(enclave_pod(name))
        cid_in(node.outcome(name))
    crashing, surviving = vm.slots()
    node.kill_agent()
    assert vm.slots() == [crashing, surviving]

    vm.crash_oldest_enclave()
    assert node.exit_status("crashing") == 1
    assert vm.slots() == [surviving]
    wait(lambda: node.status("surviving")["phase"] == "Running")
