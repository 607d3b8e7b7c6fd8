"""Enclave pods under a real kubelet and containerd, which are slow in the guest: `make soak-cluster`.

An API server would be too slow there, so the pods are static and use the node's network.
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
from tests.enclave_pods import MISTAKES
from tests.kernel.nitro.conftest import RECIPE_CONFIG
from tests.kernel.nitro.machine import FOUR_CORES, enclave_pod
from tests.support import wait_for

IMAGE = "lab/enclave:1"
WAIT_SECONDS = 1200
KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "staticPodPath": "/run/manifests",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "runtimeRequestTimeout": "10m",
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "enableServer": False,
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
until ctr version >/dev/null 2>&1; do sleep 1; done
ctr -n k8s.io images import "$share/image.tar"
"$python" -m hardpoint agent --config "$share/config.yaml" --scan-timeout 120 >"$share/agent.log" 2>&1 &
kubelet --config "$share/kubelet.json" >"$share/kubelet.log" 2>&1 &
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


class StaticPods:
    def __init__(self, vm):
        self.vm = vm

    def create(self, pod):
        name = pod["metadata"]["name"]
        pod["spec"] |= {"hostNetwork": True, "restartPolicy": "Never", "terminationGracePeriodSeconds": 1}
        pod["spec"]["containers"][0] |= {"image": IMAGE, "imagePullPolicy": "Never"}
        manifest = self.vm.share / f"{name}.json"
        manifest.write_text(json.dumps(pod))
        self.vm.shell('cp "$1" /run/new.json; mv /run/new.json "/run/manifests/$2.json"', manifest, name)

    def delete(self, name):
        """Returns once the kubelet has removed its directory, and so counts its devices as free."""
        uid = self.vm.shell('ls -d /var/log/pods/default_"$1"-lab-vm_*', name).rpartition("_")[2]
        self.vm.shell('rm "/run/manifests/$1.json"', name)
        self.wait(lambda: self.vm.run("test", "-e", f"/var/lib/kubelet/pods/{uid}", check=False).returncode)

    def first_line(self, name):
        """Waits for its container to print one."""
        script = 'cat /var/log/pods/default_"$1"-lab-vm_*/app/0.log 2>/dev/null | head -1 | cut -d" " -f4-'
        return self.wait(lambda: self.vm.shell(script, name))

    def wait(self, condition):
        return wait_for(condition, WAIT_SECONDS, poll=3)


@pytest.fixture(scope="module")
def pods(vm):
    write_image(vm)
    (vm.share / "containerd.toml").write_text(CONTAINERD_CONFIG)
    (vm.share / "kubelet.json").write_text(json.dumps(KUBELET_CONFIG))
    (vm.share / "config.yaml").write_text(RECIPE_CONFIG)
    path = f"{directory_of('kubelet')}:{directory_of('containerd')}"
    vm.shell(START, vm.share, sys.executable, path, os.environ.get("LD_LIBRARY_PATH", ""), *FOUR_CORES)
    static_pods = StaticPods(vm)
    checkpoint = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
    try:
        for last_id in ("nitro_enclaves_3", "nitro_enclaves_cpus_7"):
            static_pods.wait(lambda id=last_id: vm.run("grep", id, checkpoint, check=False).stdout)
        yield static_pods
    finally:
        for name in ("agent", "containerd", "kubelet"):
            print((vm.share / f"{name}.log").read_text()[-3000:])


def test_the_runtimes_default_profile_blocks_vsock(pods):
    pod = enclave_pod("runtime-default")
    pod["spec"]["securityContext"]["seccompProfile"] = {"type": "RuntimeDefault"}
    pods.create(pod)
    assert pods.first_line("runtime-default") == "socket: errno 1"
    pods.delete("runtime-default")


@pytest.mark.parametrize("name", ["no-pages", "few-pages", "odd-cpus"])
def test_a_predicted_failure_happens(pods, name):
    # A real kubelet also limits the reservation of pages, so a pod with none fails before the driver.
    expected = "mmap: errno 12" if name == "no-pages" else MISTAKES[name].failure
    pods.create(enclave_pod(name, MISTAKES[name].limits))
    assert pods.first_line(name) == expected
    pods.delete(name)
