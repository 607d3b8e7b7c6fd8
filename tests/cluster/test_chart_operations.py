"""The chart with tenants and a pipeline: rendered for one namespace, and moved to another by kustomize."""

import json

import pytest
import yaml

from hardpoint.testing import simulate
from tests.cluster.charts import NAMESPACE, Release, template
from tests.cluster.image import NAME
from tests.cluster.lab import NODE, pod
from tests.doctor.cluster import ON_THE_HOST
from tests.support import REPO

WIDGET, GADGET = "devic.es/widget", "devic.es/gadget"
DEVICES = [
    {"name": "widget", "path": "/dev/widget", "recovery": "replace", "replaceAfter": 3600},
    {"name": "gadget", "path": "/dev/gadget", "api": "dra"},
    {"name": "spare", "path": "/dev/spare"},
]


@pytest.fixture(scope="module")
def host(lab):
    simulated = simulate(lab.directory / "host")
    for name in ("widget", "gadget", "spare"):
        simulated.plug(f"/dev/{name}")
        lab.run("mknod", f"/dev/{name}", "c", 1, 5)
    return simulated


@pytest.fixture(scope="module")
def release(lab, host, tmp_path_factory):
    """The runtime's socket is not where the values say, and the agent starts all the same."""
    values = {
        "host": {"root": str(host.root), "criSocket": "/run/absent/cri.sock"},
        "config": {"devices": DEVICES},
    }
    overlay = lab.directory / "overlay"
    overlay.mkdir()
    (overlay / "chart.yaml").write_text(template(values, "-n", "elsewhere").stdout)
    (overlay / "kustomization.yaml").write_text(f"{{namespace: {NAMESPACE}, resources: [chart.yaml]}}")
    installed = Release(lab, tmp_path_factory.getbasetemp())
    for namespace in (NAMESPACE, "home"):
        lab.kubectl("create", "namespace", namespace)
    lab.kubectl("apply", "--server-side", "-k", overlay)
    installed.wait()
    lab.wait_allocatable(WIDGET, 1)
    return installed


def as_user(lab, user, *words):
    config = yaml.safe_load(lab.kubeconfig.read_text())
    for entry in config["users"]:
        entry["user"]["as"] = user
    (lab.directory / user).write_text(json.dumps(config))
    context = "--kubeconfig", lab.directory / user, "--context", config["current-context"]
    return lab.hardpoint(*words, *context, check=False)


def deployment(name, limits):
    spec = pod(name, limits)["spec"]
    pods = {"metadata": {"labels": {"app": name}}, "spec": spec}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, "namespace": "home"},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": pods},
    }


@pytest.fixture(scope="module")
def holder(lab, release):
    """A Deployment's pod in the namespace `home`."""
    lab.apply(deployment("app", {WIDGET: 1}))
    lab.kubectl("-n", "home", "rollout", "status", "deployment/app", "--timeout=150s")
    return lab.get("-n", "home", "pods")["items"][0]["metadata"]["name"]


def test_a_pod_gets_probes_and_metrics_and_no_other_page(lab, release):
    lab.run_pods(pod("stranger"))
    agent = release.agent()

    def status(path, key=""):
        address = f"http://{agent['status']['podIP']}:8080{path}"
        return lab.shell(
            "stranger",
            f"wget -S -O /dev/null --header 'Hardpoint-Keys: {key}' {address} 2>&1 | grep -m1 HTTP/",
        ).split()[1]

    key = lab.wait(lambda: lab.node()["metadata"]["annotations"].get("hardpoint/page-key"))
    assert [status(path) for path in ("/healthz", "/readyz", "/metrics")] == ["200"] * 3
    assert [status(path) for path in ("/report", "/config", "/devices", "/suggestions")] == ["403"] * 4
    assert (status("/report", agent["metadata"]["uid"]), status("/report", key)) == ("403", "200")


def test_the_roles_look_and_cordon(lab, release, holder):
    lab.kubectl("create", "clusterrolebinding", "viewer", "--clusterrole=hardpoint-view", "--user=viewer")
    lab.kubectl("create", "clusterrolebinding", "fixer", "--clusterrole=hardpoint-cordon", "--user=fixer")
    shown = as_user(lab, "viewer", "status")
    assert (f"home/{holder} (app)" in shown.stdout, "/dev/widget" in shown.stdout, shown.stderr) == (
        True,
        True,
        "",
    )
    findings = json.loads(as_user(lab, "viewer", "doctor", "-o", "json").stdout)["findings"]
    levels = {finding["subject"]: finding["level"] for finding in findings}
    assert (levels["policy"], levels["recovery"], "access" in levels) == ("ok", "warning", False), findings
    assert as_user(lab, "viewer", "suggest", "--node", NODE).returncode == 0
    assert "cannot patch" in as_user(lab, "viewer", "cordon", NODE, "/dev/gadget").stderr

    def schedulable():
        slices = lab.get("resourceslices")["items"]
        return [
            device
            for item in slices
            for device in item["spec"].get("devices") or ()
            if "taints" not in device
        ]

    assert (as_user(lab, "fixer", "cordon", "--node", NODE, "/dev/gadget").stderr, schedulable()) == ("", [])
    assert (as_user(lab, "fixer", "uncordon", NODE, "/dev/gadget").stderr, len(schedulable())) == ("", 1)

    for command, allocatable in (("cordon", "0"), ("uncordon", "1")):
        assert as_user(lab, "fixer", command, NODE, "/dev/spare").stderr == ""
        assert lab.node()["status"]["allocatable"]["devic.es/spare"] == allocatable


def test_the_policies_hold_in_the_new_namespace(lab, release, holder):
    def evict(namespace, name, label="hardpoint/eviction", **options):
        metadata = {"namespace": namespace, "name": name, "labels": {label: "recovery"}}
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, "deleteOptions": options}
        path = f"/api/v1/namespaces/{namespace}/pods/{name}/eviction?dryRun=All"
        return release.as_agent("create", "--raw", path, "-f", "-", stdin=json.dumps(body)).stderr

    lab.apply(pod("bare"), pod("far", nodeSelector={"far": "away"}))
    lab.wait_running("bare")
    assert evict("home", holder) == ""
    assert "grace period" in evict("home", holder, gracePeriodSeconds=0)
    assert "that a controller replaces" in evict("default", "bare")
    assert "must label" in evict("default", "far", label="other")
    assert "cannot delete" in release.as_agent("delete", "pod", "bare", "--dry-run=server").stderr
    assert "only pods of the node" in evict("default", "far")
    forged = {"apiVersion": "v1", "kind": "Event", "metadata": {"name": "a"}, "involvedObject": {"name": "a"}}
    refusal = release.as_agent("create", "--dry-run=server", "-f", "-", stdin=json.dumps(forged)).stderr
    assert "only as hardpoint on its own node" in refusal


def test_a_tenant_learns_of_a_stalled_update_and_a_lost_device(lab, host, holder):
    def doctor(target):
        return as_user(lab, "tenant", "doctor", "-n", "home", "--pod", target)

    lab.kubectl("-n", "home", "create", "rolebinding", "tenant", "--clusterrole=edit", "--user=tenant")
    done = doctor(f"pod/{holder}")
    assert (done.returncode, "\nok " in f"\n{done.stdout}") == (0, False), done
    host.remove("/dev/widget")
    lab.wait(lambda: "DeviceLost" in doctor(holder).stdout)
    assert doctor(holder).returncode == 1
    host.plug("/dev/widget")
    lab.wait_allocatable(WIDGET, 1)

    lab.kubectl("-n", "home", "rollout", "restart", "deployment/app")
    said = lab.wait(lambda: "Recreate" in (text := doctor("deploy/app").stdout) and text)
    assert "Recreate" in as_user(lab, "viewer", "doctor", "-A", "--pod", "deploy/app").stdout
    lab.run("sh", "-c", said.split("Recreate: `")[1].partition("`")[0])
    lab.kubectl("-n", "home", "rollout", "status", "deployment/app", "--timeout=150s")


def test_the_quota_recipe_denies_all_hardware_that_a_quota_does_not_name(lab, release):
    def refusal(item):
        return lab.kubectl(
            "-n", "team", "create", "--dry-run=server", "-f", "-", stdin=json.dumps(item), check=False
        ).stderr

    def claim(request):
        head = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "c"}}
        return head | {"spec": {"devices": {"requests": [{"name": "r", **request}]}}}

    gadget = {"deviceClassName": "gadget.devic.es"}
    by_claim, by_limit = claim({"exactly": gadget}), pod("p", {WIDGET: 1})
    either = claim({"firstAvailable": [{"name": "a", **gadget}, {"name": "b", "deviceClassName": "other"}]})
    in_init = pod("p", initContainers=[pod("p", {GADGET: 1})["spec"]["containers"][0] | {"name": "init"}])
    lab.kubectl("create", "namespace", "team")
    lab.kubectl("apply", "-f", REPO / "examples/tenants/quota-policy.yaml")
    lab.wait(lambda: f"no quota for requests.{WIDGET}" in refusal(by_limit))
    assert "no quota for gadget.devic.es" in refusal(by_claim) and refusal(pod("p")) == ""

    lab.apply(deployment("refused", {WIDGET: 1}))
    lab.wait(lambda: "ReplicaSet home/refused-" in as_user(lab, "viewer", "doctor").stdout)

    hard = f"--hard=requests.{WIDGET}=1,gadget.devic.es.deviceclass.resource.k8s.io/devices=1"
    lab.kubectl("-n", "team", "create", "quota", "hardware", hard)
    lab.kubectl("label", "namespace", "team", "hardpoint/quota=true")
    lab.wait(lambda: (refusal(by_limit), refusal(by_claim)) == ("", ""))
    assert "exceeded quota" in refusal(pod("p", {WIDGET: 2}))
    assert "exceeded quota" in refusal(claim({"exactly": gadget | {"count": 2}}))
    assert "no quota for other" in refusal(either) and f"no quota for requests.{GADGET}" in refusal(in_init)


def test_an_agent_with_no_api_access_is_still_asked_from_a_laptop(lab, release):
    device = json.dumps({"name": "zero", "groups": [{"paths": [{"path": "/dev/zero"}]}]})
    args = ["compat", "generic", "--device", device, "--plugin-directory", "/tmp"]
    replaced = pod("replaced", automountServiceAccountToken=False, securityContext={"runAsUser": 0})
    replaced["spec"]["containers"][0] |= {"image": NAME, "args": args}
    replaced["spec"]["volumes"] = ON_THE_HOST
    lab.run_pods(replaced)
    lab.wait(lambda: "/dev/zero" in as_user(lab, "viewer", "status").stdout)


def test_the_only_node_can_be_drained(lab, release):
    lab.kubectl("drain", NODE, "--ignore-daemonsets", "--force", "--timeout=120s")
    assert [item for item in release.pods("webhook") if item["spec"].get("nodeName")] == []
