"""The agent keeps its Node true, against the real API server."""

import json
import os

import pytest

from tests.cluster.lab import NODE
from tests.support import HARDPOINT

EPC = "sgx.intel.com/epc"
LABEL = "sgx.intel.com/capable"
PUBLISHED = "hardpoint/published"


@pytest.fixture
def host_root(lab, tmp_path):
    lab.hardpoint("simulate", tmp_path / "host", "sgx")
    yield tmp_path / "host"
    for process in lab.processes:
        process.stop()
    patch_status(lab, {"metadata": {"labels": {LABEL: None}, "annotations": {PUBLISHED: None}}})
    patch_status(lab, {"status": {"capacity": {EPC: None}, "allocatable": {EPC: None}}})


def patch_status(lab, patch):
    lab.kubectl("patch", "node", NODE, "--subresource=status", "--type=merge", "-p", json.dumps(patch))


def facts(lab):
    node = lab.kubectl("get", "node", NODE, "-o", "json", check=False)
    node = json.loads(node.stdout or '{"metadata": {}, "status": {}}')
    return node["status"].get("capacity", {}).get(EPC), node["metadata"].get("labels", {}).get(LABEL)


def test_drift_is_repaired_with_one_write_each_and_facts_go_with_the_hardware(lab, host_root):
    agent = lab.start_agent("--host-root", host_root)
    lab.wait(lambda: facts(lab) == ("98566144", "true"))
    for drift in ({"status": {"capacity": {EPC: None}}}, {"metadata": {"labels": {LABEL: "false"}}}):
        patch_status(lab, drift)
        lab.wait(lambda: facts(lab) == ("98566144", "true"))
    lab.kubectl("label", "node", NODE, "unrelated=1")
    (host_root / "dev/sgx_enclave").unlink()
    lab.wait(lambda: facts(lab) == (None, None))
    metadata = lab.node()["metadata"]
    assert json.loads(metadata["annotations"].get(PUBLISHED, "{}")).keys() <= {"resources"}
    assert metadata["labels"]["unrelated"] == "1"
    lab.wait(lambda: "withdrew" in agent.log())
    assert agent.log().count("updated the Node") == 4


def test_another_programs_keys_are_left_alone_until_it_removes_them(lab, host_root):
    patch_status(lab, {"metadata": {"labels": {LABEL: "theirs"}}, "status": {"capacity": {EPC: "4096"}}})
    lab.start_agent("--host-root", host_root)
    lab.wait(lambda: PUBLISHED in lab.node()["metadata"]["annotations"])  # it wrote its other label
    assert facts(lab) == ("4096", "theirs")
    patch_status(lab, {"status": {"capacity": {EPC: None}}})
    lab.wait(lambda: facts(lab) == ("98566144", "theirs"))


def test_a_missing_permission_is_reported_once_and_a_rotated_token_is_picked_up(lab, host_root, tmp_path):
    for name in ("weak", "strong"):
        lab.kubectl("create", "serviceaccount", name)
    lab.kubectl(
        "create", "clusterrole", "nodes", "--verb=get,list,watch,patch", "--resource=nodes,nodes/status"
    )
    lab.kubectl(
        "create", "clusterrolebinding", "nodes", "--clusterrole=nodes", "--serviceaccount=default:strong"
    )
    account = "/var/run/secrets/kubernetes.io/serviceaccount"
    lab.run(
        "sh",
        "-c",
        f"mkdir -p {account}; cp {lab.state}/api.crt {account}/ca.crt; echo default >{account}/namespace",
    )
    lab.run("sh", "-c", f"kubectl create token weak >{account}/token")
    in_cluster = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "443"}
    flags = ["--host-root", host_root, "--node-name", NODE, "--listen", "", "--state-dir", tmp_path]
    agent = lab.start("env", "-u", "KUBECONFIG", *HARDPOINT, "agent", *flags, env=in_cluster)
    lab.wait(lambda: " 403" in agent.log())
    lab.wait_allocatable("sgx.intel.com/enclave", 110)
    assert (facts(lab), agent.log().count(" 403")) == ((None, None), 1)

    lab.run("sh", "-c", f"kubectl create token strong >{account}/new; mv {account}/new {account}/token")
    lab.kubectl("delete", "serviceaccount", "weak")  # the old token stops working, as when it expires
    lab.wait(lambda: facts(lab) == ("98566144", "true"))


def test_the_startup_taint_goes_only_once_the_devices_are_allocatable(lab, host_root):
    def taints():
        return {taint["key"] for taint in lab.node()["spec"].get("taints", [])}

    lab.kubectl("taint", "node", NODE, "example.com/starting=:NoSchedule", "example.com/other=:NoSchedule")
    flags = ["--startup-taint", "example.com/starting", "--expect", f"{EPC}=94Mi,devic.es/late=2"]
    (host_root / "c.yaml").write_text("devices: [{name: late, groups: [{paths: [{path: /dev/late*}]}]}]")
    os.mkfifo(host_root / "dev/late0")
    lab.start_agent("--host-root", host_root, "--config", host_root / "c.yaml", *flags)
    lab.wait_allocatable("devic.es/late", 1)
    lab.wait_allocatable(EPC, 98566144)
    assert taints() == {"example.com/starting", "example.com/other"}
    os.mkfifo(host_root / "dev/late1")
    lab.wait(lambda: taints() == {"example.com/other"})
    assert lab.node()["status"]["allocatable"]["devic.es/late"] == "2"


def test_a_recreated_node_gets_its_facts_back(lab, host_root):
    lab.start_agent("--host-root", host_root)
    lab.wait(lambda: facts(lab) == ("98566144", "true"))
    lab.kubelet("stop")
    lab.kubectl("delete", "node", NODE)
    lab.kubelet("start")
    lab.wait(lambda: facts(lab) == ("98566144", "true"))
    lab.wait_allocatable("sgx.intel.com/enclave", 110)


def test_a_new_count_is_on_the_node_before_the_kubelet_reports_it(lab, host_root):
    widget = "devic.es/widget"

    def writers_of_allocatable():
        entries = lab.get("node", NODE, "--show-managed-fields")["metadata"]["managedFields"]
        return [
            entry["manager"]
            for entry in entries
            if f"f:{widget}" in entry["fieldsV1"].get("f:status", {}).get("f:allocatable", {})
        ]

    (host_root / "c.yaml").write_text("devices: [{name: widget, groups: [{paths: [{path: /dev/widget*}]}]}]")
    os.mkfifo(host_root / "dev/widget0")
    agent = lab.start_agent("--host-root", host_root, "--config", host_root / "c.yaml")
    lab.wait_allocatable(widget, 1)
    writers = []
    for _ in range(2):
        os.mkfifo(host_root / "dev/widget1")
        lab.wait_allocatable(widget, 2)
        writers += writers_of_allocatable()
        os.unlink(host_root / "dev/widget1")
        lab.wait_allocatable(widget, 1)
        writers += writers_of_allocatable()
    # The kubelet reports every 10 s, so it may happen to come first once.
    assert writers.count("hardpoint") >= 3

    # It agrees with the counts: a report that it makes for another reason leaves them as they are.
    patch_status(lab, {"status": {"capacity": {"pods": "1"}}})
    lab.wait(lambda: lab.node()["status"]["capacity"]["pods"] != "1")
    status = lab.node()["status"]
    assert (status["capacity"][widget], status["allocatable"][widget]) == ("2", "1")
    assert writers_of_allocatable() == writers[-1:]

    agent.stop()
    lab.wait_allocatable(widget, 0)
