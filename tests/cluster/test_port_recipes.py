"""The manual's Onload recipes as they are written, through both APIs, with the chart and the built image."""

import sys

import pytest
import yaml

from hardpoint.testing import simulate
from tests import multicast
from tests.cluster import standin_ports
from tests.cluster.charts import Release
from tests.cluster.lab import IMAGE
from tests.cluster.test_manual import blocks

GATES = "DRAExtendedResource=true"
pytestmark = pytest.mark.parametrize("api", ["dra", "device-plugin"])

PROGRAMS = {
    "/bin/onload": 'exec "$@"',
    "/feed-handler": 'echo "$@"; ping -c 1 10.9.0.1; exec sleep 1d',
    "/listener": "ip -oneline -4 address show feed0; exec sleep 1d",
}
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
    return Release(lab, tmp_path_factory)


def run_recipe(lab, host, release, api, name):
    """Only the image differs, and the lab has no huge pages or CPUs to spare. Gives the pods' names."""
    documents = [yaml.safe_load(text) for text in blocks("onload.md", "yaml")]
    (place,) = (at for at, found in enumerate(documents) if found.get("metadata") == {"name": name})
    config, deployment = documents[place - 1 : place + 1]
    on_this_node = {"root": str(host.root), "cniBinDir": "/usr/lib/cni"}
    values = {"webhook": {"enabled": False}, "host": on_this_node, "dra": {"extendedResources": api == "dra"}}
    release.deploy(values | {"config": config | {"api": api}})

    spec = deployment["spec"]["template"]["spec"]
    (app,) = spec["containers"]
    app["resources"]["limits"] = {
        key: value for key, value in app["resources"]["limits"].items() if "/" in key
    }
    mounts = [{"name": "programs", "mountPath": path, "subPath": path[1:]} for path in PROGRAMS]
    app.update(image=IMAGE, volumeMounts=mounts)
    spec["volumes"] = [{"name": "programs", "hostPath": {"path": str(host.path("/programs"))}}]
    spec["terminationGracePeriodSeconds"] = 1
    lab.apply(deployment)
    return rolled_out(lab, name)


def rolled_out(lab, name):
    done = lab.kubectl("rollout", "status", f"deployment/{name}", "--timeout=150s", check=False)
    assert done.returncode == 0, lab.kubectl("get", "events").stdout
    return [pod["metadata"]["name"] for pod in lab.get("pods")["items"]]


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
    lab.kubectl("delete", "deployments,replicasets,pods", "--all")  # the lab collects no garbage
    lab.wait(lambda: not lab.run("find", "/var/lib/cni/networks/hardpoint", "-name", "192.*").stdout)
    lab.wait(lambda: not lab.run("find", "/var/lib/kubelet/plugins", "-name", "attachments.json").stdout)


def test_a_feed_handler(lab, host, release, api):
    run_recipe(lab, host, release, api, "feed-handler")
    lab.kubectl("rollout", "restart", "deployment/feed-handler")  # a rolling update would wait for ever
    (pod,) = rolled_out(lab, "feed-handler")
    lab.wait(lambda: "1 packets received" in lab.kubectl("logs", pod).stdout)
    assert lab.kubectl("logs", pod).stdout.startswith("--feed=feed0 --orders=orders0 ")
    assert each_pod_hears_a_group(lab, host) == 1
    assert "198.51.100.7/24" in release.in_agent("hardpoint", "status").stdout
    remove(lab)
    assert lab.run("cat", ACCEPT_RA).stdout == "0\n"


def test_three_pods_share_a_port(lab, host, release, api):
    pods = run_recipe(lab, host, release, api, "listener")
    first_words = [lab.wait(lambda pod=pod: lab.kubectl("logs", pod).stdout) for pod in pods]
    assert all("inet 192.0.2." in words for words in first_words), first_words
    assert lab.shell(pods[0], "cat /proc/sys/net/ipv4/igmp_max_memberships") == "200"
    assert "Onload" in lab.shell(pods[0], "cat $LD_PRELOAD")
    assert each_pod_hears_a_group(lab, host) == 3
    remove(lab)
