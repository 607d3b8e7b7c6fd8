"""The chart's Nitro warnings, CIDs and Pod Security, on the real API server, kubelet and containerd."""

import json
import operator
import socket
from collections import defaultdict

import pytest

from hardpoint.testing import simulate
from tests.cluster import charts
from tests.cluster.lab import IMAGE, pod
from tests.enclave_pods import CPUS, MISTAKES, NO_CPUS, RECIPE, SLOT, SOUND, recipe_pod

pytestmark = pytest.mark.shared_cluster

PAGES = {"hugepages-2Mi": "128Mi", "memory": "64Mi"}
NO_PAGES, NO_SLOT, ODD = "but no huge pages", "but no slot", "an odd number"
RUNTIME_DEFAULT = {"securityContext": {"seccompProfile": {"type": "RuntimeDefault"}}}
PROFILE_LINE = "set seccompProfile: {type: Localhost, localhostProfile: hardpoint/nitro-enclaves.json}"


def warnings(lab, *objects, policy="hardpoint-nitro"):
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    done = lab.kubectl("apply", "--dry-run=server", "-f", "-", stdin=listed)
    return [line for line in done.stderr.splitlines() if f"Policy '{policy}'" in line]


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
        ({SLOT: 1, **PAGES, "hugepages-2Mi": "62Mi"}, {}, ["an enclave needs 64Mi"]),
        ({SLOT: 1, **PAGES}, RUNTIME_DEFAULT, [PROFILE_LINE]),
        ({}, RUNTIME_DEFAULT, []),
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


@pytest.mark.parametrize(
    ("context", "is_warned"),
    [
        ({"seccompProfile": {"type": "RuntimeDefault"}}, True),
        ({"seccompProfile": {"type": "RuntimeDefault"}, "privileged": True}, False),
    ],
)
def test_a_containers_own_seccomp_profile_beats_its_pods(policy, context, is_warned):
    assert len(warnings(policy, recipe_pod("p", securityContext=context))) == is_warned


def test_kubectl_warns_of_each_mistake_that_fails_on_the_real_driver(lab):
    """tests/kernel/nitro runs the same pods."""
    rendered = charts.render("pools: {e: {nodeSelector: {a: b}, config: {nitro: {advertiseCpus: true}}}}")
    objects = [manifest for name, manifest in rendered.items() if name.endswith("/hardpoint-nitro")]
    lab.apply(*json.loads(json.dumps(objects).replace('"hardpoint-nitro"', '"with-cpus"')))
    try:
        lab.wait(lambda: warnings(lab, pod("p", {SLOT: 1}), policy="with-cpus"))
        for mistake in (*MISTAKES.values(), NO_CPUS):
            (warning,) = warnings(lab, recipe_pod("p", mistake.limits), policy="with-cpus")
            assert mistake.warning in warning
        assert warnings(lab, RECIPE, recipe_pod("p", SOUND), policy="with-cpus") == []
    finally:
        lab.kubectl("delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", "with-cpus")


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


@pytest.fixture(scope="module")
def node(lab):
    """A pool of two cores, and the agent that the recipe asks for. The lab has no huge pages."""
    host = simulate(lab.directory / "host", "nitro")
    host.write("/sys/module/nitro_enclaves/parameters/ne_cpus", "1,2")
    config = lab.directory / "config.yaml"
    config.write_text("nitro: {owner: container}")
    lab.run("mknod", "-m", "660", "/dev/nitro_enclaves", "c", "1", "5")
    lab.run("mkdir", "-p", "/var/lib/kubelet/seccomp/hardpoint")
    lab.start_agent("--host-root", host.root, "--config", config)
    lab.wait_allocatable(SLOT, 2)
    return lab


def test_pods_get_cids_of_their_own_and_wait_for_a_core(node):
    node.run_pods(pod("a", {SLOT: 1}), pod("b", {SLOT: 1}))
    assert {node.shell(name, "echo $NITRO_ENCLAVES_CID") for name in "ab"} == {"1000", "1001"}
    node.apply(pod("c", {SLOT: 1}))
    assert f"Insufficient {SLOT}" in node.wait_unschedulable("c")
    node.delete_pods("a")
    node.wait_running("c")
    node.delete_pods()


def test_a_restricted_namespace_admits_the_recipe(lab):
    with lab.restricted():
        try:
            assert "PodSecurity" not in lab.apply(RECIPE).stderr
            lab.wait(lambda: lab.get("pods", "-l", "app=hello-enclave")["items"])
            assert "violates PodSecurity" in lab.apply(pod("plain"), check=False).stderr
        finally:
            lab.kubectl("delete", "deployment", "hello-enclave", "--cascade=foreground")


def rules_in(lab, name):
    """The seccomp profile that containerd gave a pod's container: its default, and the rules of each call."""
    container = lab.get("pod", name)["status"]["containerStatuses"][0]["containerID"].partition("://")[2]
    spec = json.loads(lab.run("ctr", "-n", "k8s.io", "containers", "info", "--spec", container).stdout)
    rules = defaultdict(list)
    for rule in spec["linux"]["seccomp"]["syscalls"]:
        for call in rule.pop("names"):
            rules[call].append(rule)
    return spec["linux"]["seccomp"]["defaultAction"], rules


def allows_socket(rules, family):
    comparisons = {"NE": operator.ne, "EQ": operator.eq, "LT": operator.lt, "GT": operator.gt}
    conditions = [rule["args"][0] for rule in rules["socket"]]
    return any(comparisons[arg["op"].removeprefix("SCMP_CMP_")](family, arg["value"]) for arg in conditions)


@pytest.mark.core
def test_the_profile_allows_only_vsock_beyond_the_runtimes_default(node):
    ours, theirs = (
        recipe_pod(name, {SLOT: 1}, image=IMAGE, command=["sleep", "3600"]) for name in ("ours", "theirs")
    )
    theirs["spec"]["securityContext"] |= RUNTIME_DEFAULT["securityContext"]
    for manifest in (ours, theirs):
        manifest["spec"]["terminationGracePeriodSeconds"] = 1
    node.run_pods(ours, theirs)
    assert node.shell("ours", ": <>/dev/nitro_enclaves; touch /run/nitro_enclaves/socket && id -u") == "1000"

    (our_default, our_rules), (their_default, their_rules) = rules_in(node, "ours"), rules_in(node, "theirs")
    assert our_default == their_default
    differing = {call for call in our_rules if any(rule not in their_rules[call] for rule in our_rules[call])}
    assert differing == {"socket"}
    gained = [n for n in range(64) if allows_socket(our_rules, n) and not allows_socket(their_rules, n)]
    assert gained == [socket.AF_VSOCK]
    node.delete_pods()


def test_doctor_knows_a_kubelet_with_seccomp_default(node):
    def doctor():
        return node.hardpoint("doctor", "--pod", "default/bare", check=False).stdout

    config = node.state / "kubelet.yaml"
    original = config.read_text()
    node.run_pods(pod("bare", {SLOT: 1}))
    assert "seccomp" not in doctor()
    try:
        config.write_text(f"{original}seccompDefault: true\n")
        node.kubelet("restart")
        node.wait(lambda: "by the kubelet's seccompDefault on lab" in doctor())
    finally:
        config.write_text(original)
        node.kubelet("restart")
    node.delete_pods()


def test_an_agent_can_write_only_its_own_seccomp_profiles():
    def volumes(values):
        spec = charts.render(values)["DaemonSet/hardpoint-agent"]["spec"]["template"]["spec"]
        paths = [volume["hostPath"]["path"] for volume in spec["volumes"] if "hostPath" in volume]
        return [path for path in paths if "seccomp" in path]

    assert volumes("host: {kubeletRoot: /k}") == ["/k/seccomp/hardpoint"]
    assert volumes("config: {nitro: {enabled: false}}") == volumes("agent: {observe: true}") == []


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
