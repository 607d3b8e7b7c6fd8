"""Doctor starts from what the operator sees, gives one finding for one cause, and uses real names."""

import asyncio
import json

import pytest
import yaml

from hardpoint.agent.report import Replicas, Report, Served
from hardpoint.api.conditions import Kind
from hardpoint.api.model import Finding
from hardpoint.cli.cluster.fleet import read_fleet
from hardpoint.cli.cluster.reports import fetch_reports
from hardpoint.cli.cluster.usage import in_cluster
from hardpoint.cli.doctor.findings import across_nodes
from hardpoint.cli.doctor.overview import check_fleet_node
from hardpoint.cli.doctor.policy import check_policy
from hardpoint.cli.doctor.runtime import check_cdi
from hardpoint.cli.doctor.workloads import check_controllers, check_workloads
from hardpoint.cli.status.gathering import narrow, status_of_fleet
from hardpoint.core.allocations import Holder
from hardpoint.core.snapshot import Fault, NodeWarning, Shortfall, ShortfallReason, WarningReason
from hardpoint.testing.usb_host import plug
from tests.doctor.cluster import LABELS, ON_THE_HOST, Cluster
from tests.doctor.test_from_a_laptop import FUSE, fuse
from tests.fake_api import NODE, NODES, FakeApi
from tests.support import hardpoint

TENANT = ["/api/v1/pods", "/api/v1/nodes"]


@pytest.fixture
def cluster():
    return Cluster()


def fleet_of(cluster):
    fleet = asyncio.run(read_fleet(cluster, cluster.kinds))
    asyncio.run(fetch_reports(cluster, fleet, fleet.nodes))
    return fleet


def node_faults(cluster):
    fleet = fleet_of(cluster)
    usage = in_cluster(fleet)
    findings = across_nodes({node: check_fleet_node(node, fleet, usage[node]) for node in fleet.nodes}, fleet)
    return [finding for finding in findings if finding.level != "ok"]


def event(reason, time="2030-01-01T00:00:05Z", **subject):
    metadata = {"namespace": "default"}
    about = {"namespace": "default", **subject}
    return {
        "metadata": metadata,
        "reason": reason,
        "message": "why",
        "lastTimestamp": time,
        "involvedObject": about,
    }


def own(pod, deployment, template_hash):
    name = f"{deployment}-{template_hash}"
    owner = {"kind": "ReplicaSet", "name": name, "uid": name, "controller": True}
    pod["metadata"] |= {"labels": {"pod-template-hash": template_hash}, "ownerReferences": [owner]}
    return pod


def test_a_tenant_is_told_of_a_lost_device_and_is_never_told_ok(cluster):
    cluster.node("a", {FUSE: 1}, report=fuse())
    container = {"name": "app", "state": {"running": {"startedAt": "2030-01-01T00:00:00Z"}}}
    cluster.pod("p", {FUSE: 1}, "a")["status"]["containerStatuses"] = [container]
    cluster.forbidden = TENANT
    assert (cluster.explain(level="ok"), cluster.explain()) == ("", "")
    assert "whether its devices work is not checked" in cluster.explain(level="warning")

    cluster.objects["events"] = [event("DeviceLost")]
    assert "DeviceLost at 2030-01-01T00:00:05Z: why" in cluster.explain()
    container["state"]["running"]["startedAt"] = "2030-01-01T00:00:09Z"
    assert cluster.explain() == ""
    container["allocatedResourcesStatus"] = [{"name": FUSE, "resources": [{"health": "Unhealthy"}]}]
    assert "the kubelet calls a device of container app unhealthy" in cluster.explain()


@pytest.mark.parametrize("forbidden", [[], TENANT])
@pytest.mark.parametrize(
    ("holder", "stalled"), [(("z", "1"), True), (("z", "2"), False), (("y", "1"), False)]
)
def test_a_rolling_update_that_waits_for_its_own_old_pod(cluster, forbidden, holder, stalled):
    cluster.node("a", {FUSE: 1}, report=fuse())
    own(cluster.pod("old", {FUSE: 1}, "a"), *holder)
    unschedulable = {"type": "PodScheduled", "message": f"1 Insufficient {FUSE}"}
    own(cluster.pod("p", {FUSE: 1}), "z", "2")["status"]["conditions"] = [unschedulable]
    cluster.forbidden = forbidden
    (finding,) = cluster.explain().splitlines()
    assert ("Recreate: `kubectl -n default patch deployment z" in finding) == stalled


@pytest.mark.parametrize("reason", ["Unschedulable", "SchedulerError"])
def test_a_pod_that_the_scheduler_has_not_placed_is_listed(cluster, reason):
    cluster.node("a", {FUSE: 1})
    cluster.pod("p", {FUSE: 1})["status"]["conditions"] = [{"type": "PodScheduled", "reason": reason}]
    (finding,) = asyncio.run(check_workloads(cluster, fleet_of(cluster), ""))
    assert finding.cause.endswith("Pending: default/p")


@pytest.mark.parametrize(("api", "earlier"), [("dra", "device-plugin"), ("device-plugin", "dra")])
def test_holders_through_the_other_api_count_as_held(cluster, api, earlier):
    holder = Holder(FUSE, "f0", earlier, "default", "old", "app", claim="c" if earlier == "dra" else "")
    served = Served(api, [Replicas(["f0"], "held through the other API", kind=Kind.WITHHELD)])
    cluster.node("a", report=Report({FUSE: served}, holds=[holder], holds_known=True))
    usage = in_cluster(fleet_of(cluster))["a"][FUSE]
    assert (usage.free, usage.held, len(usage.holders)) == (0, 1, 1)


def test_refused_and_waiting_pods_and_controllers_that_cannot_create_them(cluster):
    refused = {"phase": "Failed", "reason": "UnexpectedAdmissionError"}
    cluster.node("a", {FUSE: 1})
    cluster.pod("bare", {FUSE: 1}, "a")["status"] = refused
    cluster.pod("plain", {"cpu": 1}, "a")["status"] = {"phase": "Failed", "reason": "OutOfcpu"}
    own(cluster.pod("old", {FUSE: 1}, "a"), "z", "1")["status"] = refused
    own(cluster.pod("new", {FUSE: 1}, "a"), "z", "1")
    waiting = {"state": {"waiting": {"reason": "PreStartHookError"}}}
    cluster.pod("stuck", {FUSE: 1}, "a")["status"] = {"phase": "Pending", "containerStatuses": [waiting]}
    cluster.objects |= {"events": [], "replicasets": []}
    for name, limits, replicas in (("short", {FUSE: 1}, 0), ("mended", {FUSE: 1}, 1), ("other", {}, 0)):
        template = {"spec": {"containers": [{"resources": {"limits": limits}}]}}
        spec = {"replicas": 1, "template": template}
        controller = {"metadata": {"name": name}, "spec": spec, "status": {"replicas": replicas}}
        cluster.objects["replicasets"].append(controller)
        cluster.objects["events"].append(event("FailedCreate", kind="ReplicaSet", name=name))

    findings = asyncio.run(check_workloads(cluster, fleet_of(cluster), ""))
    assert [(finding.level, finding.subject, finding.cause.rpartition(": ")[2]) for finding in findings] == [
        ("warning", "pods", "default/stuck"),
        ("failure", "pods", "default/bare"),
        ("warning", "pods", "default/old"),
        ("failure", "ReplicaSet default/short", "why"),
    ]
    assert asyncio.run(check_workloads(cluster, fleet_of(cluster), "other")) == []

    # A Deployment answers for its own ReplicaSets, and not for those whose names start alike.
    assert asyncio.run(check_controllers(cluster, "default", "sho")) == []
    cluster.objects["replicasets"][0]["metadata"]["ownerReferences"] = [{"name": "sho", "controller": True}]
    assert asyncio.run(check_controllers(cluster, "default", "sho")) == findings[-1:]

    cluster.forbidden = ["/apis/apps/v1/namespaces/default/replicasets/short"]
    (gap,) = asyncio.run(check_controllers(cluster, "default", "sho"))
    assert (gap.level, gap.subject) == ("warning", "access")


def test_a_misspelt_expectation_is_not_blamed_on_the_hardware(cluster):
    shortfalls = {"devic.es/zigbe": Shortfall(0, 1, ShortfallReason.UNCONFIGURED, "why", expected=True)}
    cluster.node("a", report=Report(shortfalls=shortfalls))
    (finding,) = node_faults(cluster)
    assert finding.remedy == "Add an entry for devic.es/zigbe to the config, or correct its `expect`."


def test_an_agent_that_is_down_is_one_cause(cluster):
    resources = [FUSE, "devic.es/kvm", "devic.es/tun"]
    cluster.node("a", dict.fromkeys(resources, 1), dict.fromkeys(resources, 0), report=Report())
    cluster.objects["pods"][0]["status"] = {"phase": "Pending"}
    cluster.pod("p", {FUSE: 1})
    (finding,) = node_faults(cluster)
    assert (finding.level, finding.subject) == ("failure", "agent")
    assert cluster.explain().startswith("agent: on a:") and len(cluster.explain().splitlines()) == 1
    assert status_of_fleet(fleet_of(cluster)).warnings == [f"agent: {finding.cause}"]


def test_a_remedy_names_the_node_the_agent_and_the_device(cluster):
    cordoned = Served(replicas=[Replicas(["f0"], "repair", kind=Kind.CORDONED)])
    for node in ("a", "b"):
        cluster.node(node, {FUSE: 1}, report=Report({FUSE: cordoned}, holds_known=True, unready=["slow"]))
    remedies = " ".join(finding.remedy for finding in node_faults(cluster))
    assert f"`hardpoint uncordon a {FUSE}/f0`" in remedies and "`kubectl -n default logs agent-a`" in remedies
    cluster.forbidden = ["proxy"]
    (finding,) = node_faults(cluster)
    assert finding.remedy == "Run `kubectl -n default exec agent-a -- hardpoint doctor`."


def test_an_init_container_that_passed_its_device_on_is_no_holder(cluster):
    holds = [Holder(FUSE, "f0", "device-plugin", "default", "p", "app")]
    cluster.node("a", {FUSE: 1}, report=fuse(holds=holds))
    cluster.pod("p", {FUSE: 1}, "a", initContainers=[{"name": "flash", "resources": {"limits": {FUSE: 1}}}])
    (holder,) = in_cluster(fleet_of(cluster))["a"][FUSE].holders
    assert (holder.container, holder.devices) == ("app", ["f0"])


@pytest.mark.parametrize(
    ("test", "actions", "level"),
    [
        ('matches("^system:serviceaccount:[^:]+:[^:]*hardpoint-agent")', ["Deny"], "ok"),
        ('startsWith("system:serviceaccount:moved:hardpoint-agent")', ["Deny"], "ok"),
        ('startsWith("system:serviceaccount:hardpoint:hardpoint-agent")', ["Deny"], "failure"),
        ('startsWith("system:serviceaccount:moved:hardpoint-agent")', ["Audit"], "failure"),
    ],
)
def test_a_policy_that_holds_no_agent(cluster, test, actions, level):
    name = "hardpoint-agent-nodes"
    spec = {"serviceAccountName": "hardpoint-agent", "containers": [], "volumes": ON_THE_HOST}
    template = {"metadata": {"labels": LABELS}, "spec": spec}
    metadata = {"namespace": "moved", "name": "hardpoint-agent", "labels": LABELS}
    conditions = [{"expression": f"request.userInfo.username.{test}"}]
    cluster.objects |= {
        "daemonsets": [{"metadata": metadata, "spec": {"template": template}}],
        "validatingadmissionpolicies": [
            {"metadata": {"name": name}, "spec": {"matchConditions": conditions}}
        ],
        "validatingadmissionpolicybindings": [{"spec": {"policyName": name, "validationActions": actions}}],
    }
    assert [finding.level for finding in asyncio.run(check_policy(cluster, fleet_of(cluster)))] == [level]


@pytest.mark.parametrize(
    ("version", "level"),
    [("1.30.14", "warning"), ("1.32.6-3.el9", "warning"), ("1.32.7", "ok"), ("1.34.0", "ok")],
)
def test_an_older_crio_keeps_the_hosts_owner(version, level):
    report = Report({FUSE: Served(replicas=[Replicas(["f0"])], cdi=True, container_owns=True)})
    node = {"status": {"nodeInfo": {"containerRuntimeVersion": f"cri-o://{version}"}}}
    assert [finding.level for finding in check_cdi(report, node)] == [level]


@pytest.mark.parametrize(("recovery", "advised"), [("none", True), ("restart", False)])
def test_recovery_is_advised_only_while_it_is_off(cluster, recovery, advised):
    holder = Holder(FUSE, "f0", "device-plugin", "default", "p", "app")
    served = Served(replicas=[Replicas(["f0"])], recovery=recovery)
    report = Report({FUSE: served}, holds=[holder], holds_known=True, stale=[Fault(holder, "stale", "dead")])
    cluster.node("a", {FUSE: 1}, report=report)
    cluster.pod("p", {FUSE: 1}, "a")
    (finding,) = node_faults(cluster)
    assert ["`recovery: restart`" in text for text in (finding.remedy, cluster.explain())] == [advised] * 2


def test_missing_hardware_from_a_laptop(cluster):
    shortfall = Shortfall(0, 1, ShortfallReason.NOT_FOUND, "nothing matches /dev/fuse")
    report = Report(shortfalls={FUSE: shortfall}, holds_known=True)
    cluster.node("a", {FUSE: 0}, report=report)
    cluster.pod("p", {FUSE: 1})
    (finding,) = node_faults(cluster)
    assert (finding.level, finding.remedy.endswith(f"`hardpoint forget a {FUSE}`.")) == ("failure", True)
    assert finding.cause in cluster.explain()
    (node,) = narrow(status_of_fleet(fleet_of(cluster)), [], "", trouble=True).nodes
    assert [f"on a: {usage.missing}" for usage in node.resources] == [finding.cause]


@pytest.mark.parametrize(
    ("level", "found", "failing"),
    [("failure", 0, ["check"]), ("failure", 1, ["check", FUSE]), ("warning", 0, [FUSE])],
)
def test_only_a_failed_check_stands_in_for_hardware_that_is_all_missing(cluster, level, found, failing):
    report = Report(
        shortfalls={FUSE: Shortfall(found, 2, ShortfallReason.NOT_FOUND, "it is away")},
        findings=[Finding(level, "check", "the driver is old, and it is away", "Mend it.")],
        diagnosed=[FUSE] if level == "failure" else [],
    )
    cluster.node("a", report=report)
    assert [finding.subject for finding in node_faults(cluster) if finding.level == "failure"] == failing


def test_the_remedy_for_a_cordon_names_its_annotation(cluster):
    stray = NodeWarning(WarningReason.CORDON, "cordon: it is not valid", "cordon.hardpoint/by.hand")
    cluster.node("a", report=Report(warnings=[stray]))
    (finding,) = node_faults(cluster)
    assert (finding.subject, finding.cause) == ("cordon", "on a: it is not valid")
    assert f"`hardpoint uncordon a {stray.subject}`" in finding.remedy


def test_kubectls_ways_to_say_things(tmp_path):
    def run(*words):
        return hardpoint(*words, "--context", "fake", env={"KUBECONFIG": str(api.kubeconfig)})

    def subjects(*words):
        return [
            finding["subject"]
            for finding in yaml.safe_load(run("doctor", *words, "-o", "yaml").stdout)["findings"]
        ]

    with FakeApi(tmp_path) as api:
        api.put(NODES, {"metadata": {"name": "other"}, "spec": {}, "status": {"capacity": {FUSE: "1"}}})
        spec = {"containers": [{"name": "app"}]}
        for namespace in ("home", "job"):
            pod = {
                "metadata": {"namespace": namespace, "name": f"{namespace}-1", "labels": {"a": "b"}},
                "spec": spec,
            }
            api.put(f"/api/v1/namespaces/{namespace}/pods", pod)
            api.put("/api/v1/pods", pod)
        metadata = {"namespace": "home", "name": "z"}
        deployment = {"metadata": metadata, "spec": {"selector": {"matchLabels": {"a": "b"}}}}
        api.put("/apis/apps/v1/namespaces/home/deployments", deployment)

        assert subjects("--pod", "deploy/z", "-n", "home") == ["Deployment home/z", "pod home/home-1"]
        assert subjects("--pod", "pod/home-1", "-A") == ["pod home/home-1"]
        assert subjects("--pod", "job/job-1") == ["pod job/job-1"]
        shown = yaml.safe_load(run("status", "--node", f"node/{NODE}", "-o", "yaml").stdout)
        assert [node["name"] for node in shown["nodes"]] == [NODE]
        assert "there is no Node absent" in run("cordon", "--node", "absent", "/dev/fuse").stderr


@pytest.mark.parametrize(("output", "parse"), [("json", json.loads), ("yaml", yaml.safe_load)])
def test_a_devices_strings_cannot_act_on_a_terminal(host, tmp_path, output, parse):
    serial = "a\x9b2J\u202e\x7f\U0001f600"
    plug(host, "0403:6001", serial=serial)
    (tmp_path / "config.yaml").write_text("devices: [{name: stick, usb: '0403:6001'}]")
    printed = hardpoint(
        "scan", "--host-root", host.root, "--config", tmp_path / "config.yaml", "-o", output
    ).stdout
    assert printed.isascii() and printed.replace("\n", "").isprintable()
    assert parse(printed)["resources"][0]["devices"][0]["attributes"]["usbSerial"] == serial


def test_a_bundle_overwrites_nothing(host, tmp_path):
    (tmp_path / "notes").write_text("mine")
    done = hardpoint("doctor", "--host-root", host.root, "--bundle", tmp_path / "notes")
    assert (done.returncode, "exists" in done.stderr, (tmp_path / "notes").read_text()) == (2, True, "mine")
