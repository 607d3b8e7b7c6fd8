"""The chart's Nitro warnings, and CIDs, on the real API server and kubelet."""

import json

import pytest

from tests.cluster import charts
from tests.cluster.lab import IMAGE, pod

pytestmark = pytest.mark.shared_cluster

SLOT, CPUS = "aws.ec2.nitro/nitro_enclaves", "aws.ec2.nitro/nitro_enclaves_cpus"
PAGES = {"hugepages-2Mi": "128Mi", "memory": "64Mi"}
NO_PAGES, NO_SLOT, ODD = "but no huge pages", "but no slot", "an odd number"


def warnings(lab, *objects):
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    done = lab.kubectl("apply", "--dry-run=server", "-f", "-", stdin=listed)
    return [line for line in done.stderr.splitlines() if "hardpoint-nitro" in line]


@pytest.fixture(scope="module")
def policy(lab):
    objects = [each for name, each in charts.render().items() if name.endswith("/hardpoint-nitro")]
    lab.apply(*objects)
    lab.wait(lambda: warnings(lab, pod("p", {SLOT: 1})))
    yield lab
    lab.kubectl("delete", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))


@pytest.mark.parametrize(
    ("limits", "spec", "expected"),
    [
        ({}, {}, []),
        ({SLOT: 1, CPUS: 2, **PAGES}, {}, []),
        ({SLOT: "0", CPUS: 0}, {}, []),
        ({SLOT: 1}, {}, [NO_PAGES]),
        ({SLOT: 1, **PAGES, "hugepages-2Mi": "0Mi"}, {}, [NO_PAGES]),
        ({SLOT: 1}, {"resources": {"limits": PAGES}}, []),
        ({CPUS: 2}, {}, [NO_SLOT]),
        ({CPUS: "3000m"}, {}, [NO_SLOT, ODD]),
        ({SLOT: 1, CPUS: 1, **PAGES}, {"nodeSelector": {"kubernetes.io/arch": "arm64"}}, []),
        (
            {},
            {"initContainers": [{"name": "i", "image": IMAGE, "resources": {"limits": {SLOT: 1}}}]},
            [NO_PAGES],
        ),
    ],
)
def test_kubectl_warns_of_a_pod_that_cannot_work_and_admits_it(policy, limits, spec, expected):
    found = warnings(policy, pod("p", limits, **spec))
    assert len(found) == len(expected) and all(map(str.__contains__, found, expected)), found


def test_the_recipes_pod_draws_no_warning(policy):
    assert warnings(policy, *charts.example("nitro/hello.yaml")) == []


def test_a_claim_may_bring_the_slot_and_is_warned_of_an_odd_count(policy):
    def made(kind, name, device_class="nitro-enclaves-cpus", **amount):
        request = {"name": name, "exactly": {"deviceClassName": f"{device_class}.dra.hardpoint", **amount}}
        spec = {"devices": {"requests": [request]}}
        body = {"spec": spec if kind == "ResourceClaim" else {"spec": spec}}
        return {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, **body}

    mixed = pod("p", {CPUS: 2}, resourceClaims=[{"name": "slot", "resourceClaimName": "slot"}])
    mixed["spec"]["containers"][0]["resources"]["claims"] = [{"name": "slot"}]
    found = warnings(
        policy,
        mixed,
        *charts.example("dra/nitro.yaml"),
        made("ResourceClaim", "slot", "nitro-enclaves"),
        made("ResourceClaim", "all", allocationMode="All"),
        made("ResourceClaim", "one"),
        made("ResourceClaimTemplate", "two", count=2),
        made("ResourceClaimTemplate", "three", count=3),
    )
    assert len(found) == 2, found
    assert f"request one asks for {ODD}" in found[0] and f"request three asks for {ODD}" in found[1]


def test_every_controllers_template_is_covered(policy):
    def made(api, kind):
        spec = pod("", {SLOT: 1}, restartPolicy="Never" if "Job" in kind else "Always")["spec"]
        spec["containers"][0]["name"] = kind.lower()  # kubectl prints a repeated warning once
        labels = {"app": "p"}
        inner = {"template": {"metadata": {"labels": labels}, "spec": spec}}
        if api == "apps/v1":
            inner["selector"] = {"matchLabels": labels}
        if kind == "CronJob":
            inner = {"schedule": "@daily", "jobTemplate": {"spec": inner}}
        body = inner if kind == "PodTemplate" else {"spec": inner}
        return {"apiVersion": api, "kind": kind, "metadata": {"name": "p"}, **body}

    kinds = {
        "v1": ["PodTemplate", "ReplicationController"],
        "apps/v1": ["Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"],
        "batch/v1": ["Job", "CronJob"],
    }
    objects = [made(api, kind) for api in kinds for kind in kinds[api]]
    for each, line in zip(objects, warnings(policy, *objects), strict=True):
        assert f"container {each['kind'].lower()} has an enclave slot {NO_PAGES}" in line
    status = policy.wait(lambda: policy.get("validatingadmissionpolicy", "hardpoint-nitro").get("status"))
    assert not status.get("typeChecking")


def test_pods_on_one_node_get_cids_of_their_own(lab):
    host, config = lab.directory / "host", lab.directory / "config.yaml"
    lab.hardpoint("simulate", host, "nitro")
    lab.run("mknod", "/dev/nitro_enclaves", "c", "1", "5")
    config.write_text("nitro: {maxEnclaves: 2}")
    lab.start_agent("--host-root", host, "--config", config)
    lab.wait_allocatable(SLOT, 2)
    lab.run_pods(pod("a", {SLOT: 1}), pod("b", {SLOT: 1}))
    assert {lab.shell(name, "echo $NITRO_ENCLAVES_CID") for name in "ab"} == {"1000", "1001"}


def test_only_pools_that_ask_reserve_and_only_their_init_container_can_write_to_sys():
    values = """
        agent: {nitroReserve: {cpus: 2, memory: 4Gi}}
        pools:
          big: {nodeSelector: {a: big}, nitroReserve: {cpus: "8", pageSize: 2Mi}}
          plain: {nodeSelector: {a: plain}, nitroReserve: {cpus: 0}}
          watching: {nodeSelector: {a: watching}, observe: true}
    """
    specs = {
        name.removeprefix("DaemonSet/hardpoint-agent"): each["spec"]["template"]["spec"]
        for name, each in charts.render(values).items()
        if each["kind"] == "DaemonSet"
    }
    assert {
        name: [it["args"][2:-2] for it in each.get("initContainers", ())] for name, each in specs.items()
    } == {
        "": [["--cpus=2", "--memory=4Gi"]],
        "-big": [["--cpus=8", "--memory=4Gi", "--page-size=2Mi"]],
        "-plain": [],
        "-watching": [],
    }
    assert [name for name, each in specs.items() if "writable-sys" in str(each)] == ["-big", ""]
    assert "writable-sys" not in str(specs[""]["containers"])
    assert "needs both" in charts.template("agent: {nitroReserve: {cpus: 2}}").stderr
