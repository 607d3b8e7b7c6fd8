"""The manual's recipes for ports as written, through both APIs, with the chart and the built image."""

import sys
from pathlib import Path

import pytest
import yaml

from hardpoint.testing import pci_host, simulate
from tests import multicast
from tests.cluster import standin_ports
from tests.cluster.charts import Release
from tests.cluster.lab import IMAGE, pod
from tests.cluster.sticks import Sticks
from tests.cluster.test_manual import blocks

GATES = "DRAExtendedResource=true"
pytestmark = pytest.mark.parametrize("api", ["dra", "device-plugin"])

PROGRAMS = {
    "/bin/onload": 'exec "$@"',
    "/feed-handler": 'echo "$@"; ping -c 1 10.9.0.1; exec sleep 1d',
    "/listener": "ip -oneline -4 address show feed0; exec sleep 1d",
    "/bin/dpdk-testpmd": 'echo "$@"; exec sleep 1d',
}
GPU = "0000:af:00.0"
QEMU_USER = 107  # KubeVirt's
STATE = "/var/lib/kubelet/plugins/hardpoint"
ACCEPT_RA = "/proc/sys/net/ipv6/conf/ens1f0/accept_ra"


@pytest.fixture(scope="module")
def host(lab):
    simulated = simulate(lab.directory / "host", "onload")
    lab.run("sh", "-ec", "for name in onload onload_epoll sfc_char; do mknod /dev/$name c 1 5; done")
    lab.run("mount", "--bind", simulated.path("/opt"), "/opt")
    standin_ports.start(lab, simulated)
    lab.run("sh", "-ec", f"echo 0 >{ACCEPT_RA}; ip link set ens1f0 up")
    for path, script in PROGRAMS.items():
        simulated.write(f"/programs{path}", f"#!/bin/sh\n{script}", 0o755)
    return simulated


@pytest.fixture(scope="module")
def release(lab, tmp_path_factory):
    return Release(lab, tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def vfio_host(lab):
    """It has one virtual function, a GPU and a dongle."""
    sticks = Sticks(lab, "vfio-host")
    sticks.plug(0, "0001", vendor="0529")
    pci_host.plug_card(sticks.host, pci_host.INTEL, "ens2f0")
    pci_host.make_vfs(sticks.host, pci_host.INTEL, ["vfio-pci"])
    pci_host.plug_function(sticks.host, GPU, "10de:1eb8", "vfio-pci", "030200")
    lab.run("sh", "-ec", "mkdir /dev/vfio; ip link add ens2f0 type veth peer name far2")
    for name, minor in (("vfio", 3), ("1", 7), ("2", 8)):
        lab.run("mknod", "-m", "666" if name == "vfio" else "600", f"/dev/vfio/{name}", "c", 1, minor)
    sticks.host.write("/standin/sitecustomize.py", Path(__file__).with_name("standin_parent.py").read_text())
    return sticks.host


def recipe(page, last_words, count=2):
    """So many documents of that page, up to the one that has those words."""
    texts = blocks(page, "yaml")
    (end,) = (number for number, text in enumerate(texts, 1) if last_words in text)
    return [yaml.safe_load(text) for text in texts[end - count : end]]


def deploy(release, host, api, config, **values):
    on_this_node = {"root": str(host.root), "cniBinDir": "/usr/lib/cni"}
    values |= {
        "webhook": {"enabled": False},
        "host": on_this_node,
        "dra": {"extendedResources": api == "dra"},
    }
    release.deploy(values | {"config": config | {"api": api}})


def run_recipe(lab, host, release, api, name):
    """Gives the pods' names."""
    config, deployment = recipe("onload.md", f"metadata: {{name: {name}}}")
    deploy(release, host, api, config)
    return run_deployment(lab, host, deployment)


def run_deployment(lab, host, deployment):
    """Only the image differs, and the lab has no huge pages or CPUs to spare. Gives the pods' names."""
    spec = deployment["spec"]["template"]["spec"]
    (app,) = spec["containers"]
    app["resources"]["limits"] = {
        key: value for key, value in app["resources"]["limits"].items() if "/" in key
    }
    mounts = [{"name": "programs", "mountPath": path, "subPath": path[1:]} for path in PROGRAMS]
    app.update(name="app", image=IMAGE, volumeMounts=mounts)
    spec["volumes"] = [{"name": "programs", "hostPath": {"path": str(host.path("/programs"))}}]
    spec["terminationGracePeriodSeconds"] = 1
    lab.apply(deployment)
    return rolled_out(lab, deployment["metadata"]["name"])


def rolled_out(lab, name):
    done = lab.kubectl("rollout", "status", f"deployment/{name}", "--timeout=150s", check=False)
    assert done.returncode == 0, lab.kubectl("get", "events").stdout
    # A pod that has been replaced may be listed for a moment longer.
    listed = [found["metadata"] for found in lab.get("pods", "-l", f"app={name}")["items"]]
    return [metadata["name"] for metadata in listed if "deletionTimestamp" not in metadata]


def each_pod_hears_a_group(lab, host):
    """Gives how many pods there are."""
    far = host.path(standin_ports.FAR_NAMESPACE).read_text().strip()
    candidates = lab.run("sh", "-c", "ls /run/netns/cni-*").stdout.split()
    has_link = ("ip", "link", "show", "feed0")
    pods = [path for path in candidates if lab.run("nsenter", f"--net={path}", *has_link, check=False).stdout]
    for number, inside in enumerate(pods, 1):
        heard = lab.run(sys.executable, multicast.__file__, inside, far, "far0", f"239.1.2.{number}", 1000)
        assert heard.stdout == "1000 bytes from 192.0.2.254\n"
    return len(pods)


def remove(lab):
    """A controller may replace what is deleted along with its owner, so the pods go first."""
    lab.kubectl("scale", "deployments", "--all", "--replicas=0")
    lab.wait(lambda: not lab.get("pods")["items"])
    lab.kubectl("delete", "deployments,replicasets", "--all")
    lab.wait(lambda: lab.run("ls", f"{STATE}/attachments.json", check=False).returncode)
    assert "192." not in lab.run("ls", "/var/lib/cni/networks/hardpoint", check=False).stdout


def test_a_feed_handler(lab, host, release, api):
    run_recipe(lab, host, release, api, "feed-handler")
    lab.kubectl("rollout", "restart", "deployment/feed-handler")  # a rolling update would wait for ever
    (name,) = rolled_out(lab, "feed-handler")
    lab.wait(lambda: "1 packets received" in lab.kubectl("logs", name).stdout)
    assert lab.kubectl("logs", name).stdout.startswith("--feed=feed0 --orders=orders0 ")
    assert each_pod_hears_a_group(lab, host) == 1
    assert "198.51.100.7/24" in release.in_agent("hardpoint", "status").stdout
    remove(lab)
    assert lab.run("cat", ACCEPT_RA).stdout == "0\n"


def test_three_pods_share_a_port(lab, host, release, api):
    pods = run_recipe(lab, host, release, api, "listener")
    first_words = [lab.wait(lambda name=name: lab.kubectl("logs", name).stdout) for name in pods]
    assert all("inet 192.0.2." in words for words in first_words), first_words
    assert lab.shell(pods[0], "cat /proc/sys/net/ipv4/igmp_max_memberships") == "200"
    assert "Onload" in lab.shell(pods[0], "cat $LD_PRELOAD")
    assert each_pod_hears_a_group(lab, host) == 3
    remove(lab)


def launcher(virtual_machine):
    """The pod that KubeVirt would make: it asks for each of the machine's devices by name."""
    devices = virtual_machine["spec"]["template"]["spec"]["domain"]["devices"]["hostDevices"]
    limits = {device["deviceName"]: 1 for device in devices}
    return pod("launcher", limits, securityContext={"runAsUser": QEMU_USER, "runAsGroup": QEMU_USER})


def test_a_dpdk_pod_and_a_virtual_machines_devices(lab, host, vfio_host, release, api):
    for_dpdk, deployment = recipe("ports.md", "metadata: {name: forwarder}")
    for_kubevirt, kubevirt, virtual_machine = recipe("ports.md", "deviceName:", 3)
    config = for_kubevirt | {"pci": for_dpdk["pci"] + for_kubevirt["pci"]}
    with_standin = {"extraHostPaths": ["/standin"], "env": {"PYTHONPATH": "/host/standin"}}
    deploy(release, vfio_host, api, config, agent=with_standin)

    lab.apply(launcher(virtual_machine))
    (forwarder,) = run_deployment(lab, host, deployment)
    arguments = lab.wait(lambda: lab.kubectl("logs", forwarder).stdout)
    assert arguments.startswith("--in-memory -a 0000:18:01.0 -- ")
    lab.shell(forwarder, ": <>/dev/vfio/vfio; : <>/dev/vfio/1")
    assert lab.run("cat", f"{STATE}/vf-0").stdout == "100"

    lab.wait_running("launcher")
    permitted = kubevirt["spec"]["configuration"]["permittedHostDevices"]
    for kind, prefix, wanted in (("pciHostDevices", "PCI", GPU), ("usb", "USB", "1:2")):
        (device,) = permitted[kind]
        variable = f"{prefix}_RESOURCE_{device['resourceName']}".upper().replace("/", "_").replace(".", "_")
        assert lab.shell("launcher", f"echo ${variable}") == wanted
    lab.shell("launcher", ": <>/dev/vfio/2; test -w /dev/bus/usb/001/002")
    lab.delete_pods("launcher")
    remove(lab)
    assert lab.run("cat", f"{STATE}/vf-0").stdout == "0"
