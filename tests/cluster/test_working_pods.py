"""Cordons, edits and kubelet restarts end no working pod, and fail few new ones."""

import json

import pytest

from hardpoint.testing import simulate
from tests.cluster.lab import NODE, STUBBORN, pod
from tests.cluster.sticks import TTY, path, usb

STICK = "devic.es/stick"
POLITE = "trap exit TERM; sleep 100000 & wait"
ZERO = (1, 5)


@pytest.fixture
def sticks(lab, sticks):
    sticks.plug(0, "0001", "A", ZERO)
    yield sticks
    lab.kubectl("delete", "deployments,replicasets,poddisruptionbudgets", "--all")
    cordons = [key for key in lab.node()["metadata"]["annotations"] if key.startswith("cordon.hardpoint/")]
    for key in cordons:
        lab.kubectl("annotate", "node", NODE, f"{key}-")


def start_agent(sticks, entries, **settings):
    sticks.configure("device-plugin", entries, **settings)
    # The API server's proxy, which `cordon` uses, cannot reach loopback.
    sticks.start_agent("--listen", ":8080")


def cordon(lab, device):
    lab.hardpoint("cordon", NODE, device, "--kubeconfig", lab.kubeconfig, "--agent-port", 8080)


def deployment(name, resource, replicas=1, command=POLITE, **spec):
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": pod(name, {resource: 1}, command, **spec)["spec"]}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template},
    }


def pods(lab, state, app=None):
    """The names of the pods that are Running, Failed, Unschedulable or Terminating."""
    selector = ["-l", f"app={app}"] if app else []
    listed = lab.get("pods", *selector)["items"]
    return sorted(item["metadata"]["name"] for item in listed if state_of(item) == state)


def state_of(item):
    if "deletionTimestamp" in item["metadata"]:
        return "Terminating"
    if any(condition.get("reason") == "Unschedulable" for condition in item["status"].get("conditions", ())):
        return "Unschedulable"
    return item["status"]["phase"]


def container(lab, name):
    """Its ID and its number of restarts, or None while it is not running."""
    status = lab.get("pod", name)["status"]
    assert status["phase"] == "Running", status.get("message")
    (app,) = status["containerStatuses"]
    if "running" not in app["state"]:
        return None
    return app["containerID"], app["restartCount"]


def run_a_holder_that_has_restarted(lab):
    """A starting kubelet may take the ended container for the pod's, and then checks the device's health."""
    lab.run_pods(pod("holder", {STICK: 1}, POLITE))
    first = container(lab, "holder")
    lab.shell("holder", "kill 1", check=False)
    lab.wait(lambda: container(lab, "holder") not in (None, first))
    return container(lab, "holder")


def restart_the_kubelet(lab):
    """Which container it finds first is a matter of chance, so it is restarted several times."""
    for number in range(3):
        lab.kubelet("restart")
        # It admits the pods that it had before any new one.
        lab.run_pods(pod(f"after-restart-{number}", command=POLITE))


def test_a_cordoned_sticks_holder_outlasts_a_kubelet_restart(lab, sticks):
    start_agent(sticks, {"stick": usb("0001", nodes=TTY)})
    before = run_a_holder_that_has_restarted(lab)
    cordon(lab, "/dev/ttyUSB0")
    restart_the_kubelet(lab)
    assert container(lab, "holder") == before

    lab.delete_pods("holder")
    lab.wait_allocatable(STICK, 0)
    lab.apply(pod("next", {STICK: 1}))
    assert f"Insufficient {STICK}" in lab.wait_unschedulable("next")


def test_a_holder_whose_entry_was_renamed_outlasts_a_kubelet_restart(lab, sticks):
    start_agent(sticks, {"stick": usb("0001", nodes=TTY)})
    before = run_a_holder_that_has_restarted(lab)
    sticks.configure("device-plugin", {"renamed": usb("0001", nodes=TTY)})
    lab.wait(lambda: lab.metric("hardpoint_devices", resource="devic.es/renamed", health="withheld") == 1)
    restart_the_kubelet(lab)
    assert container(lab, "holder") == before

    lab.apply(pod("next", {"devic.es/renamed": 1}))
    lab.wait_unschedulable("next")
    lab.delete_pods("holder")
    lab.wait_running("next")
    lab.wait_allocatable(STICK, 0)


@pytest.mark.parametrize("replicas", [1, 2])
def test_no_pod_fails_when_a_cordoned_sticks_holder_is_deleted(lab, sticks, replicas):
    if replicas == 2:
        sticks.plug(1, "0001", "B", (1, 7))
    start_agent(sticks, {"stick": usb("0001", nodes=TTY)})
    lab.apply(deployment("app", STICK, replicas))
    lab.wait(lambda: len(pods(lab, "Running")) == replicas)
    (holder,) = (name for name in pods(lab, "Running") if lab.shell(name, "stat -c %T /dev/stick") == "5")

    cordon(lab, "/dev/ttyUSB0")
    lab.delete_pods(holder)
    lab.wait_allocatable(STICK, replicas - 1)
    lab.wait(lambda: pods(lab, "Unschedulable"))

    sticks.plug(2, "0001", "C", (1, 8))
    lab.wait(lambda: len(pods(lab, "Running")) == replicas)
    assert pods(lab, "Failed") == []


def test_few_pods_fail_when_two_deployments_ask_for_two_names_of_one_stick(lab, sticks):
    start_agent(sticks, {"stick": usb("0001", nodes=TTY), "tty": path("/dev/ttyUSB0")})
    lab.wait_allocatable(STICK, 1)
    lab.wait_allocatable("devic.es/tty", 1)
    lab.apply(deployment("by-usb", STICK), deployment("by-path", "devic.es/tty"))
    (winner,) = lab.wait(lambda: pods(lab, "Running"))

    def the_other_waits():
        """If both were admitted in the same moment, it is the container's start that waits."""
        return pods(lab, "Unschedulable") or "its hardware is held by" in lab.kubectl("events").stdout

    lab.wait(the_other_waits)
    assert pods(lab, "Running") == [winner]
    first, second = ("by-usb", "by-path") if winner.startswith("by-usb") else ("by-path", "by-usb")
    failed = set(pods(lab, "Failed"))
    lab.kubectl("delete", "deployment", first)
    lab.wait(lambda: pods(lab, "Running", second))
    assert len(failed.union(pods(lab, "Failed"))) <= 3


def test_few_pods_fail_when_a_terminating_holder_is_force_deleted(lab, sticks):
    start_agent(sticks, {"stick": usb("0001", nodes=TTY)})
    lab.apply(deployment("app", STICK, **STUBBORN))
    (holder,) = lab.wait(lambda: pods(lab, "Running"))
    process = lab.force_delete(holder)
    lab.wait_allocatable(STICK, 0)
    lab.wait(lambda: pods(lab, "Unschedulable"))
    assert pods(lab, "Running") == []

    lab.run("touch", f"{process}/root/stop")
    (successor,) = lab.wait(lambda: pods(lab, "Running"))
    failed = pods(lab, "Failed")
    lab.kubectl("delete", "deployment", "app")
    # A container that ended before the kubelet had heard of the deletion would be started again.
    lab.shell(successor, "until [ -e /terminated ]; do sleep 0.2; done; touch /stop", check=False)
    assert len(failed) <= 3


@pytest.fixture
def onload_host(lab):
    """The agent scans a simulated host, and the runtime finds real files at the same paths."""
    host = simulate(lab.directory / "onload-host", "onload")
    host.plug("/dev/widget")
    for name in ("onload", "onload_epoll", "sfc_char", "widget"):
        lab.run("mknod", f"/dev/{name}", "c", *ZERO)
    lab.run("cp", "-a", host.path("/opt/onload"), "/run/onload")
    host.link("/run/onload", "/opt/onload")
    yield host
    lab.kubectl("delete", "deployments,replicasets", "--all")
    lab.delete_pods()
    lab.processes[-1].stop()


def test_a_slip_in_the_config_replaces_no_pod(lab, onload_host):
    def configure(profile):
        replacing = {"recovery": "replace", "replaceAfter": 1}
        onload = {"profile": profile, "hostOnloadPath": "/run/onload", **replacing}
        widget = {"name": "widget", "path": "/dev/widget", **replacing}
        onload_host.write("/config.yaml", json.dumps({"onload": onload, "devices": [widget]}))

    configure("latency")
    lab.start_agent("--host-root", onload_host.root, "--config", onload_host.path("/config.yaml"))
    lab.apply(deployment("trader", "amd.com/onload"), deployment("control", "devic.es/widget"))
    (trader,) = lab.wait(lambda: pods(lab, "Running", "trader"))
    (control,) = lab.wait(lambda: pods(lab, "Running", "control"))
    before = container(lab, trader)

    configure("latncy")
    lab.wait(lambda: "latncy" in lab.http_get("/report"))
    # This pod really loses its device, and later. Once it has gone, recovery has passed the other one over.
    onload_host.remove("/dev/widget")
    lab.wait(lambda: control not in lab.kubectl("get", "pods", "-o", "name").stdout)
    assert pods(lab, "Running") == [trader]
    assert container(lab, trader) == before


def refused_evictions(lab):
    exposition = lab.kubectl("get", "--raw", "/metrics").stdout
    lines = [line for line in exposition.splitlines() if line.startswith("apiserver_request_total{")]
    return [line for line in lines if 'subresource="eviction"' in line and 'code="429"' in line]


def test_replace_waits_for_a_disruption_budget(lab, sticks):
    start_agent(sticks, {"stick": usb("0001", nodes=TTY)}, recovery="replace", replaceAfter=1)
    budget = {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": {"name": "app"},
        "spec": {"minAvailable": 1, "selector": {"matchLabels": {"app": "app"}}},
    }
    lab.apply(deployment("app", STICK), budget)
    (holder,) = lab.wait(lambda: pods(lab, "Running"))
    lab.wait(lambda: lab.get("poddisruptionbudget", "app")["status"]["currentHealthy"] == 1)

    sticks.unplug(0)
    lab.wait(lambda: refused_evictions(lab) or pods(lab, "Running") != [holder])
    assert pods(lab, "Running") == [holder]

    lab.kubectl("delete", "poddisruptionbudget", "app")
    lab.wait(lambda: holder not in pods(lab, "Running"))
