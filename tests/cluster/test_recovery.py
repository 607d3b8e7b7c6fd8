"""Real pods whose sticks are replugged or lost, with a real kubelet and containerd."""

import json

import pytest

from tests.cluster.charts import Release
from tests.cluster.lab import pod
from tests.cluster.sticks import TTY, asking, path, usb

APIS = ("device-plugin", "dra")
GATES = "ResourceHealthStatus=true"
ZERO, FULL, RANDOM, URANDOM = (1, 5), (1, 7), (1, 8), (1, 9)  # can be read, and told apart
POLITE = "trap exit TERM; sleep 100000 & wait"


def statuses(lab, name):
    return {each["name"]: each for each in lab.get("pod", name)["status"]["containerStatuses"]}


def restarts(lab, name):
    """By container; None for one that is not running."""
    return {
        key: each["restartCount"] if "running" in each["state"] else None
        for key, each in statuses(lab, name).items()
    }


def reads(lab, name, file="/dev/stick"):
    numbers = lab.shell(name, f"head -c 1 {file} >/dev/null && stat -c %t:%T {file}")
    return tuple(map(int, numbers.split(":")))


def replica_set(name, template):
    labels = {"app": name}
    spec = {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": template["spec"]},
    }
    return {"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": name}, "spec": spec}


def replicas(lab, name):
    return [each["metadata"]["name"] for each in lab.get("pods", "-l", f"app={name}")["items"]]


def described(lab, name):
    return lab.kubectl("describe", "pod", name).stdout


def here(lab, sticks, *args):
    flags = (
        "--host-root",
        sticks.host.root,
        "--config",
        sticks.config,
        "--state-dir",
        lab.directory / "hardpoint",
    )
    return lab.hardpoint(*args, *flags, check=False)


@pytest.mark.parametrize("api", APIS)
def test_a_stale_container_is_reported_until_it_restarts_with_the_new_numbers(lab, sticks, api):
    sticks.plug(0, "0001", "A", ZERO)
    sticks.configure(api, {"stick": path("/dev/ttyUSB0")})
    sticks.start_agent()
    names = ["first"]
    if api == "dra":  # the kubelet does not prepare a claim again for a second pod
        names.append("second")
        template = lab.get("resourceclaimtemplate", "stick")
        claim = {"kind": "ResourceClaim", "metadata": {"name": "it"}, "spec": template["spec"]["spec"]}
        lab.apply(template | claim)
    for name in names:
        made = asking(api, name, "stick", command=POLITE)
        if api == "dra":
            made["spec"]["resourceClaims"] = [{"name": "it", "resourceClaimName": "it"}]
        lab.run_pods(made)

    def health():
        (status,) = statuses(lab, "first")["app"].get("allocatedResourcesStatus") or [{"resources": [{}]}]
        return status["resources"][0].get("health")

    sticks.unplug(0)
    lab.wait(lambda: "DeviceLost" in described(lab, "first") and health() == "Unhealthy")
    sticks.plug(0, "0001", "A", FULL)
    lab.wait(lambda: all("DeviceStale" in described(lab, name) for name in names))
    assert lab.metric("hardpoint_held_device_fault", pod="first", fault="stale") == 1
    doctor = here(lab, sticks, "doctor", "--pod", "default/first")
    assert (doctor.returncode, "is stale" in doctor.stdout) == (1, True)
    (node,) = json.loads(here(lab, sticks, "status", "-o", "json").stdout)["nodes"]
    assert all(holder["stale"] for each in node["resources"] for holder in each["holders"])
    assert restarts(lab, "first") == {"app": 0}

    for name in names:
        lab.shell(name, "kill 1", check=False)
    lab.wait(lambda: all(restarts(lab, name) == {"app": 1} for name in names))
    assert reads(lab, "first", "/dev/ttyUSB0") == FULL
    lab.wait(lambda: lab.metric("hardpoint_held_device_fault") is None and health() == "Healthy")


@pytest.mark.core(dra=True)
@pytest.mark.parametrize("api", APIS)
def test_recovery_restarts_only_the_stale_container_and_replaces_only_a_controllers_pod(lab, sticks, api):
    for minor, numbers in enumerate([ZERO, RANDOM]):
        sticks.plug(minor, f"000{minor}", "A", numbers)
    entries = {"mended": usb("0000", nodes=TTY), "bare": usb("0001", nodes=TTY)}
    sticks.configure(api, entries, recovery="replace", replaceAfter=8)
    sticks.start_agent()
    template = asking(api, "", "mended", command=POLITE, terminationGracePeriodSeconds=30)
    template["spec"]["containers"].append(
        template["spec"]["containers"][0] | {"name": "other", "resources": {}}
    )
    lab.apply(replica_set("mended", template))
    lab.run_pods(asking(api, "bare", "bare", command=POLITE, restartPolicy="Never"))

    (name,) = lab.wait(lambda: replicas(lab, "mended"))
    lab.wait_running(name)
    for minor, numbers in enumerate([FULL, URANDOM]):
        sticks.unplug(minor)
        sticks.plug(minor + 2, f"000{minor}", "A", numbers)
    lab.wait(lambda: restarts(lab, name) == {"app": 1, "other": 0})
    assert reads(lab, name) == FULL
    lab.wait(lambda: "DeviceRecovering" in described(lab, name))
    lab.wait(lambda: "its restartPolicy is Never" in described(lab, "bare"))

    sticks.unplug(2)
    sticks.unplug(3)
    lab.wait(lambda: name not in replicas(lab, "mended"))
    lab.wait(lambda: "no controller would create it again" in described(lab, "bare"))
    assert restarts(lab, "bare") == {"app": 0}
    sticks.plug(4, "0000", "B", ZERO)
    (successor,) = lab.wait(lambda: replicas(lab, "mended"))
    lab.wait_running(successor)
    assert reads(lab, successor) == ZERO
    lab.kubectl("delete", "replicaset", "mended", "--cascade=foreground")


def test_the_charts_agent_recovers_and_may_delete_only_its_nodes_controlled_pods(lab, tmp_path_factory):
    def replug(minor):
        lab.run("sh", "-ec", f"rm -f /dev/widget; mknod /dev/widget c 1 {minor}")

    def deploy(recovery):
        entry = {"name": "widget", "recovery": recovery, "groups": [path("/dev/widget")]}
        release.deploy({"webhook": {"enabled": False}, "config": {"devices": [entry]}})

    def stale():
        return release.metric("hardpoint_held_device_fault", fault="stale")

    replug(5)
    release = Release(lab, tmp_path_factory.getbasetemp())
    deploy("none")
    lab.apply(replica_set("here", pod("", {"devic.es/widget": 1}, POLITE)))
    (name,) = lab.wait(lambda: replicas(lab, "here"))
    lab.wait_running(name)
    replug(5)
    lab.wait(stale)
    lab.shell(name, "kill 1", check=False)
    lab.wait(lambda: not stale() and restarts(lab, name) == {"app": 1})  # with no right to read pods
    assert "Forbidden" in release.as_agent("get", "pod", name).stderr

    deploy("replace")
    replug(7)
    lab.wait(lambda: restarts(lab, name) == {"app": 2})
    assert reads(lab, name, "/dev/widget") == FULL
