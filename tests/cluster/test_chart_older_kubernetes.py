"""The chart on the release before DRA, from a first look at a cluster to its uninstall.

The agent reads the lab's own /dev, /sys and /proc here, as it would on a real node.
"""

import pytest

from tests.cluster.charts import Release
from tests.cluster.lab import NODE, pod

KUBERNETES = "1.33.4"
NITRO = "aws.ec2.nitro/nitro_enclaves"
STARTING, OTHER = "example.com/starting", "example.com/other"


@pytest.fixture(scope="module")
def release(lab, tmp_path_factory):
    return Release(lab, tmp_path_factory.getbasetemp())


def taints(lab):
    return {taint["key"] for taint in lab.node()["spec"].get("taints", [])}


def test_an_observer_reports_and_leaves_no_trace(lab, release):
    lab.run("mknod", "/dev/nitro_enclaves", "c", 1, 5)
    before = release.traces()
    release.deploy({"agent": {"observe": True}})
    lab.wait(lambda: release.metric("hardpoint_observed_differences", resource=NITRO) == 4)
    assert release.metric("hardpoint_devices", resource=NITRO, health="healthy") == 4
    assert release.traces() == before
    lab.run("rm", "/dev/nitro_enclaves")


def test_with_no_values_a_node_without_hardware_idles_ready(lab, release):
    release.deploy({})
    assert release.agent()["status"]["containerStatuses"][0]["restartCount"] == 0
    assert not [name for name in lab.node()["status"]["capacity"] if "/" in name]
    assert "WARNING" not in release.log().upper()


def test_a_new_node_loses_its_startup_taint_only_once_its_devices_appear(lab, release):
    lab.kubectl("taint", "node", NODE, f"{STARTING}=:NoSchedule", f"{OTHER}=:PreferNoSchedule")
    startup = {"key": STARTING, "expect": ["sgx.intel.com/enclave=110", "sgx.intel.com/epc=64Mi"]}
    release.deploy(
        {"config": {"sgx": {"epcBytes": 2**26}}, "agent": {"tolerations": [], "startupTaint": startup}}
    )
    lab.wait(lambda: STARTING in release.log())  # it has weighed the taint
    lab.apply(pod("sgx", {"sgx.intel.com/epc": "1Mi"}))
    assert "taint" in lab.wait_unschedulable("sgx")
    for name in ("enclave", "provision"):
        lab.run("mknod", f"/dev/sgx_{name}", "c", 1, 5)
    lab.wait_running("sgx")
    assert taints(lab) == {OTHER}
    assert lab.shell("sgx", "ls /dev/sgx*") == "/dev/sgx_enclave"


def test_the_agent_may_touch_no_other_taint(lab, release):
    for change in (["taint", "node", NODE, f"{OTHER}-"], ["taint", "node", NODE, f"{STARTING}=:NoSchedule"]):
        assert "may remove its startup taint, and change no other" in release.as_agent(*change).stderr
    assert "may change only a Node's labels" in release.as_agent("cordon", NODE).stderr


def test_uninstall_leaves_no_object(lab, release):
    release.helm("uninstall", "hardpoint")
    lab.wait(lambda: not release.leftover_objects())
