"""Clusters of several nodes, and roles that see only part of them, which the one-node cluster cannot show."""

import asyncio
import re

import pytest
from msgspec.structs import replace

from hardpoint.agent.host_settings import Containerd
from hardpoint.agent.report import File, Kubelet, Replicas, Report, Served
from hardpoint.api.conditions import Kind
from hardpoint.cli.cluster.fleet import read_fleet
from hardpoint.cli.cluster.objects import fits_affinity, requested
from hardpoint.cli.cluster.reports import fetch_reports
from hardpoint.cli.cluster.usage import in_cluster
from hardpoint.cli.doctor.node import unmounted_remedy
from hardpoint.cli.doctor.overview import check_fleet_node
from hardpoint.core.allocations import Holder
from tests.doctor.cluster import LABELS, ON_THE_HOST, Cluster
from tests.fake_api import NODE, NODES, FakeApi
from tests.support import hardpoint, scan

FUSE, NITRO = "devic.es/fuse", "aws.ec2.nitro/nitro_enclaves"


@pytest.fixture
def cluster():
    return Cluster()


def fuse(mode=0o666, gid=0, **more):
    served = Served(replicas=[Replicas(["f0"], files={"/dev/fuse": "mrw"})])
    return Report({FUSE: served}, {"/dev/fuse": File(mode, 0, gid)}, holds_known=True, **more)


def test_each_node_that_the_pod_is_meant_for_has_its_own_reason(cluster):
    pool = {"pool": "a"}
    cluster.node("full", {FUSE: 1}, labels=pool, report=fuse())
    sick = Report({FUSE: Served(replicas=[Replicas(["f0"], "lost: unplugged")])})
    cluster.node("sick", {FUSE: 1}, {FUSE: 0}, labels=pool, report=sick)
    cluster.node("elsewhere", {FUSE: 1})
    cluster.pod("holder", {FUSE: 1}, "full")
    cluster.pod("p", {FUSE: 1}, nodeSelector=pool)
    full, unhealthy = cluster.explain().splitlines()
    assert "on full:" in full and "held by default/holder" in full
    assert "on sick: 1 of 1 unhealthy: lost: unplugged" in unhealthy


def test_two_resources_that_no_one_node_has(cluster):
    cluster.node("a", {FUSE: 1})
    cluster.node("b", {"devic.es/kvm": 1})
    cluster.pod("p", {FUSE: 1, "devic.es/kvm": 1})
    assert "devic.es/kvm: on a: the node has none" in cluster.explain()
    assert f"{FUSE}: on b: the node has none" in cluster.explain()


@pytest.mark.parametrize(
    ("resource", "words"),
    [("solarflare/smartNIC", "Set onload.mode: exclusive"), ("devic.es/tty", "agent.extraHostPaths")],
)
def test_a_setting_that_is_missing_is_named(cluster, resource, words):
    cluster.node("a", {FUSE: 1}, report=fuse(missing={"devic.es/tty": "nothing matches /run/udev/data"}))
    cluster.pod("p", {resource: 1})
    assert words in cluster.explain()


@pytest.mark.parametrize(("path", "is_advised"), [("/run/udev/data", True), ("/dev/absent", False)])
def test_a_real_scan_of_a_path_outside_the_agents_mounts_gets_its_remedy(host, path, is_advised):
    (why,) = scan(host, f"devices: [{{name: thing, path: {path}}}]").missing.values()
    assert bool(unmounted_remedy(why)) == is_advised


def test_a_crashing_agents_last_words_are_quoted(cluster):
    cluster.node("a", report=fuse())
    last = {"terminated": {"message": "starting\nhardpoint: bad config\n"}}
    cluster.objects["pods"][0]["status"] = {"phase": "Running", "containerStatuses": [{"lastState": last}]}
    cluster.forbidden = ("proxy",)
    cluster.pod("p", {FUSE: 1})
    assert "it last said: hardpoint: bad config" in cluster.explain()


@pytest.mark.parametrize(
    ("key", "spec", "words"),
    [("sfc_nic_ip", {}, "gives the port no address"), ("sfc-nic-ip", {"hostNetwork": True}, "is ignored")],
)
def test_an_address_that_is_not_set(cluster, key, spec, words):
    cluster.node("a", {"solarflare/smartNIC": 1})
    cluster.pod("p", {"solarflare/smartNIC": 1}, "a", **spec)["metadata"]["annotations"] = {
        key: "192.0.2.1/24"
    }
    assert words in cluster.explain(level="warning")


def test_a_large_fleet_gives_a_short_answer(cluster):
    for number in range(300):
        cluster.node(f"n{number:03}", {FUSE: 1})
        cluster.pod(f"holder-{number}", {FUSE: 1}, f"n{number:03}")
    cluster.pod("p", {FUSE: 1})
    assert len(cluster.explain().splitlines()) == 8
    assert "292 more" in cluster.explain(level="warning")


@pytest.mark.parametrize(
    ("key", "words"),
    [("dedicated", "Add a toleration"), ("node.kubernetes.io/unschedulable", "kubectl uncordon a")],
)
def test_taints(cluster, key, words):
    cluster.node("a", {FUSE: 1}, taints=[{"key": key, "effect": "NoSchedule"}])
    cluster.pod("p", {FUSE: 1})
    cluster.pod("tolerant", {FUSE: 1}, tolerations=[{"key": key, "operator": "Exists"}])
    assert words in cluster.explain()
    assert "not the reason" in cluster.explain("tolerant")


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"devic.es/FUSE": 1}, f"Write {FUSE}"),
        ({"devices.es/fuse": 1}, f"Write {FUSE}"),
        ({"sgx.intel.com/ecp": 1}, "Write sgx.intel.com/epc"),
        ({"squat.ai/fuse": 1}, "`domain: squat.ai`"),
        ({"devic.es/enclave": 1}, "`devices` entry"),
        ({"devic.es/zigbee": 1}, "`devices` entry"),
        ({"kubernetes.azure.com/sgx_epc_mem_in_MiB": 10}, "Ask for sgx.intel.com/epc in bytes"),
        ({f"{NITRO}_cpus": 2}, "nitro.advertiseCpus: true"),
        ({f"{NITRO}_cpus": 2}, "CPUs but no slot"),
        ({FUSE: 2}, "has only 1"),
        ({FUSE: 1, "hugepages-1Gi": "1Gi"}, "Ask for hugepages-2Mi"),
        ({"cpu": 1}, "asks for no device"),
    ],
)
def test_mistakes_in_the_limits(cluster, limits, words):
    cluster.node("a", {FUSE: 1, "hugepages-2Mi": "512Mi", "hugepages-1Gi": "0"}, report=fuse())
    cluster.pod("p", limits)
    assert words in cluster.explain()


def test_a_right_name_that_no_node_offers_is_traced_to_each_node(cluster):
    spec = {
        "nodeSelector": {"aws-nitro-enclaves-k8s-dp": "enabled"},
        "volumes": ON_THE_HOST,
        "containers": [],
    }
    template = {"metadata": {"labels": LABELS}, "spec": spec}
    metadata = {"namespace": "hardpoint", "name": "hardpoint-agent", "labels": LABELS}
    cluster.objects["daemonsets"] = [{"metadata": metadata, "spec": {"template": template}}]
    refused = Kubelet("/plugins/kubelet.sock", "Permission denied", "/root", "Permission denied")
    served = {NITRO: Served(replicas=[Replicas(["0"])])}
    cluster.node("confined", report=Report(served, kubelet=refused, selinux_type="container_t"))
    cluster.node("plain", report=Report(missing={NITRO: "/dev/nitro_enclaves does not exist"}))
    cluster.node("starved", report=Report())
    cluster.objects["pods"][-1]["status"] = {
        "phase": "Pending",
        "containerStatuses": [{"lastState": {"terminated": {"reason": "OOMKilled"}}}],
    }
    cluster.node("unlabelled")
    cluster.pod("p", {NITRO: 1})
    found = cluster.explain()
    assert "SELinux: on confined:" in found and "on plain: /dev/nitro_enclaves does not exist" in found
    assert "Raise its memory limit" in found
    assert "node unlabelled aws-nitro-enclaves-k8s-dp=enabled" in cluster.explain(level="warning")


USER = {"runAsUser": 1000, "runAsGroup": 1000}


@pytest.mark.parametrize(
    ("report", "context", "words"),
    [
        (fuse(0o660, 7), {}, ""),
        (fuse(0o666), USER, ""),
        (fuse(0o660, 7), USER, "add 7"),
        (fuse(0o664, 7), USER, "add 7"),
        (fuse(0o660, 7), {"runAsNonRoot": True}, "a non-root user"),
        (fuse(0o660, 7), USER | {"fsGroup": 7}, ""),
        (fuse(0o660, 0), {"runAsUser": 1000}, ""),  # its group is then 0
        (fuse(0o600), USER, "udev rule"),
        (fuse(0o660, 7), USER, "Set `owner: container`"),
        (fuse(0o600, containerd=Containerd("/config.toml", device_ownership=True)), USER, ""),
    ],
)
def test_users_against_modes(cluster, report, context, words):
    cluster.node("a", {FUSE: 1}, report=report)
    cluster.pod("p", {FUSE: 1}, "a", securityContext=context)
    found = cluster.explain()
    assert words in found if words else found == ""


@pytest.mark.parametrize(
    ("owns", "other_owner", "words"),
    [(True, [], ""), (True, ["f0"], "Create the pod again"), (False, ["f0"], "")],
)
def test_a_pod_has_the_owner_that_it_was_admitted_with(cluster, owns, other_owner, words):
    report = fuse(0o660, 7, holds=[Holder(FUSE, "f0", "device-plugin", "default", "p", "app")])
    report.resources[FUSE] = replace(report.resources[FUSE], container_owns=owns, other_owner=other_owner)
    cluster.node("a", {FUSE: 1}, report=report)
    cluster.pod("p", {FUSE: 1}, "a", securityContext=USER)
    found = cluster.explain()
    assert words in found if words else found == ""


@pytest.mark.parametrize(
    ("groups", "level", "named"),
    [([], "failure", {44, 106}), ([44], "warning", {106}), ([44, 106], "ok", set())],
)
def test_the_files_in_a_directory_have_modes_too(cluster, groups, level, named):
    files = {"/dev/dri/card0": File(0o660, 0, 44), "/dev/dri/renderD128": File(0o660, 0, 106)}
    served = Served(replicas=[Replicas(["f0"], files={"/dev/dri": "mrw"})])
    cluster.node("a", {FUSE: 1}, report=Report({FUSE: served}, files, {"/dev/dri": list(files)}))
    cluster.pod("p", {FUSE: 1}, "a", securityContext=USER | {"supplementalGroups": groups})
    assert set(map(int, re.findall(r"add (\d+) to", cluster.explain(level=level)))) == named
    assert bool(cluster.explain()) == (level == "failure")


@pytest.mark.parametrize(("forbidden", "words"), [((), "devices are held"), (["proxy"], "not done yet")])
def test_cleanup_is_one_warning(cluster, forbidden, words):
    cluster.node("a", {FUSE: 1}, {FUSE: 0}, report=Report(cleanup="devices are held"))
    (pod,) = cluster.objects["pods"]
    pod["spec"]["containers"][0]["args"] = ["cleanup", "--stay"]
    pod["status"] = {"phase": "Running", "containerStatuses": [{"state": {"running": {"startedAt": "now"}}}]}
    cluster.forbidden = forbidden
    fleet = asyncio.run(read_fleet(cluster, {}))
    asyncio.run(fetch_reports(cluster, fleet, ["a"]))
    (finding,) = check_fleet_node("a", fleet, in_cluster(fleet)["a"])
    assert (finding.level, finding.subject, words in finding.cause) == ("warning", "cleanup", True)


def test_a_pending_pod_is_not_blamed_for_modes_on_nodes_that_it_avoids(cluster):
    cluster.node("a", {FUSE: 1}, report=fuse(0o666), labels={"pool": "a"})
    cluster.node("b", {FUSE: 1}, report=fuse(0o600))
    cluster.pod("p", {FUSE: 1}, securityContext=USER, nodeSelector={"pool": "a"})
    assert "may not open" not in cluster.explain()


def test_the_kubelets_own_refusals_are_passed_on(cluster):
    cluster.node("a", {FUSE: 1}, report=fuse())
    cluster.pod("p", {FUSE: 1}, "a")["status"] = {
        "phase": "Failed",
        "reason": "UnexpectedAdmissionError",
        "message": "no healthy devices present",
    }
    assert "no healthy devices present -> That is final" in cluster.explain()
    waiting = {"reason": "PreStartHookError", "message": "sfc-nic-ip is not an address"}
    statuses = [{"name": "app", "state": {"waiting": waiting}}]
    cluster.pod("q", {FUSE: 1}, "a")["status"] = {"phase": "Pending", "containerStatuses": statuses}
    assert "sfc-nic-ip is not an address" in cluster.explain("q")


def test_a_role_that_sees_one_namespace_gets_what_can_be_known(cluster):
    cluster.node("a", {FUSE: 1}, report=fuse())
    unschedulable = {"type": "PodScheduled", "message": f"1 Insufficient {FUSE}"}
    cluster.pod("p", {FUSE: 1})["status"]["conditions"] = [unschedulable]
    cluster.pod("typo", {"aws.ec2.nitro/nitro_enclave": 1})
    cluster.pod("running", {FUSE: 1}, "a")
    for cluster.forbidden in (["/api/v1/pods"], ["/api/v1/pods", "/api/v1/nodes"]):
        assert f"Insufficient {FUSE}" in cluster.explain() and "not the reason" not in cluster.explain()
        assert "cannot list pods" in cluster.explain(level="warning")
        assert f"Write {NITRO}" in cluster.explain("typo")
        assert cluster.explain("running") == ""
    cluster.forbidden = ["proxy"]
    assert "pods/proxy" in cluster.explain("running", "warning")


def test_a_pod_that_does_not_exist_gets_a_suggestion(cluster):
    cluster.pod("signer-7d9c8-x2x4q", {FUSE: 1})
    assert "Try --pod default/signer-7d9c8-x2x4q" in cluster.explain("signer")


def test_unknown_holders_are_never_shown_as_free(cluster):
    cluster.node("a", {FUSE: 2, "devic.es/old": 0})
    cluster.forbidden = ["/api/v1/pods"]
    (usage,) = in_cluster(asyncio.run(read_fleet(cluster, {})))["a"].values()
    assert (usage.name, usage.total, usage.free, usage.held) == (FUSE, 2, None, None)


def test_a_pod_keeps_its_device_when_the_resource_moves_to_dra(cluster):
    served = Served("dra", [Replicas(["f0"], "held through the device-plugin API", kind=Kind.WITHHELD)])
    holds = [Holder(FUSE, "f0", "device-plugin", "default", "p", "app")]
    cluster.node("a", {FUSE: 0}, report=Report({FUSE: served}, holds=holds, holds_known=True))
    cluster.pod("p", {FUSE: 1}, "a")
    cluster.pod("pinned", {FUSE: 1}, "a")
    assert cluster.explain() == "" and "container app holds f0" in cluster.explain(level="ok")
    assert "no claim was made" in cluster.explain("pinned")


def test_requests_are_counted_as_the_scheduler_does():
    def container(count, **more):
        return {"resources": {"limits": {FUSE: count}}, **more}

    init = [container(1, restartPolicy="Always"), container(8), container(2, restartPolicy="Always")]
    assert requested({"spec": {"initContainers": init, "containers": [container(4)]}}) == {FUSE: 9}
    assert requested({"spec": {"initContainers": init, "containers": [container(7)]}}) == {FUSE: 10}


@pytest.mark.parametrize(
    ("key", "operator", "values", "fits"),
    [
        ("size", "In", ["8"], True),
        ("size", "NotIn", ["8"], False),
        ("none", "NotIn", ["8"], True),
        ("size", "Exists", None, True),
        ("size", "DoesNotExist", None, False),
        ("size", "Gt", ["7"], True),
        ("size", "Lt", ["8"], False),
        ("none", "Gt", ["7"], False),
    ],
)
def test_node_affinity(key, operator, values, fits):
    terms = [{"matchExpressions": [{"key": key, "operator": operator, "values": values}]}]
    spec = {
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        }
    }
    assert fits_affinity(spec, {"metadata": {"name": "a", "labels": {"size": "8"}}}) == fits


def test_the_commands_with_only_a_kubeconfig(tmp_path):
    with FakeApi(tmp_path) as api:
        status = {"capacity": {FUSE: "3"}, "allocatable": {FUSE: "2"}}
        api.put(NODES, {"metadata": {"name": NODE}, "spec": {}, "status": status})
        env = {"KUBECONFIG": str(api.kubeconfig)}
        table = hardpoint("status", "--cluster", env=env).stdout
        assert table.splitlines()[1].split() == [NODE, FUSE, "device-plugin", "3", "2", "0", "1"]
        done = hardpoint("doctor", "--context", "fake", env=env)
        assert done.returncode == 1 and "1 of 3 are not allocatable" in done.stdout
        assert (
            "there is no Node other"
            in hardpoint("status", "--cluster", "--node-name", "other", env=env).stderr
        )
        api.failure = 401
        done = hardpoint("status", "--cluster", env=env)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "401" in done.stderr
    done = hardpoint("doctor", "--cluster")
    assert done.returncode == 2 and "pass --kubeconfig" in done.stderr
