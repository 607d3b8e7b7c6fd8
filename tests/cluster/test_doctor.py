"""doctor and status on a real cluster. Where a remedy can be carried out here, it is, and must work.

The agent is a process on the node. A host-network DaemonSet with the chart's labels stands where its
pod would, so the API server's proxy reaches it as it does in an install.
"""

import json

import pytest
import yaml

from hardpoint.testing import simulate
from tests.cluster.lab import IMAGE, NODE, NODE_IP, pod
from tests.cluster.webhooks import Replicas
from tests.doctor.cluster import LABELS, ON_THE_HOST
from tests.support import HARDPOINT

NITRO = "aws.ec2.nitro/nitro_enclaves"
EPC = "sgx.intel.com/epc"
WIDGET, GADGET = "devic.es/widget", "devic.es/gadget"
DRA = "resource.k8s.io/v1"
CONFIG = """
nitro: {maxEnclaves: 2}
devices:
  - {name: widget, groups: [{count: 3, paths: [{path: /dev/widget}]}]}
  - {name: gadget, api: dra, groups: [{paths: [{path: /dev/gadget}]}]}
"""


@pytest.fixture(scope="module")
def settings(lab):
    """The agent's, as the chart passes them."""
    host = simulate(lab.directory / "host", "nitro", "sgx")
    host.write("/config.yaml", CONFIG)
    for name in ("nitro_enclaves", "sgx_enclave", "sgx_provision", "widget", "gadget"):
        lab.run("mknod", "-m", "660", f"/dev/{name}", "c", 1, 5)
    lab.run("chgrp", "1002", "/dev/widget")
    for directory in ("/dev", "/proc"):
        host.directory(directory)
        lab.run("mount", "--bind", directory, host.path(directory))
    return {
        "HARDPOINT_HOST_ROOT": str(host.root),
        "HARDPOINT_CONFIG": str(host.path("/config.yaml")),
        "HARDPOINT_STATE_DIR": str(lab.directory / "hardpoint"),
        "NODE_NAME": NODE,
    }


@pytest.fixture(scope="module", autouse=True)
def agent(lab, settings):
    process = lab.start_agent("--listen", f"{NODE_IP}:8080", env=settings)
    container = {"name": "agent", "image": IMAGE, "ports": [{"name": "http", "containerPort": 8080}]}
    spec = {"hostNetwork": True, "terminationGracePeriodSeconds": 1, "containers": [container]}
    spec["volumes"] = ON_THE_HOST
    template = {"metadata": {"labels": LABELS}, "spec": spec}
    spec = {"selector": {"matchLabels": LABELS}, "template": template}
    metadata = {"name": "hardpoint-agent", "namespace": "kube-system", "labels": LABELS}
    lab.apply({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec})
    lab.kubectl("-n", "kube-system", "rollout", "status", "ds/hardpoint-agent", "--timeout=150s")
    lab.wait_allocatable(NITRO, 2)
    lab.wait_allocatable(WIDGET, 3)
    return process


@pytest.fixture(autouse=True)
def no_pods_left(lab):
    yield
    lab.delete_pods()


def laptop(lab, *args):
    """With $KUBECONFIG and no kubelet."""
    hide = 'mount -t tmpfs tmpfs /var/lib/kubelet && exec "$@"'
    done = lab.run("unshare", "--mount", "sh", "-c", hide, "-", *HARDPOINT, *args, check=False)
    print(f"$ hardpoint {' '.join(args)}\n{done.stdout}{done.stderr}")
    assert "Traceback" not in done.stderr
    return done


def failures(done):
    """Each as one line of text."""
    found = [each for each in json.loads(done.stdout)["findings"] if each["level"] == "failure"]
    assert done.returncode == bool(found)
    assert all(each["remedy"] for each in found)
    return [f"{each['subject']}: {each['cause']} -> {each['remedy']}" for each in found]


def explain(lab, name):
    return failures(laptop(lab, "doctor", "--pod", f"default/{name}", "-o", "json"))


def usage(done, resource):
    (node,) = json.loads(done.stdout)["nodes"]
    assert node["name"] == NODE
    return next(each for each in node["resources"] if each["name"] == resource)


def claimant(name, template="gadget"):
    claiming = pod(name, resourceClaims=[{"name": "device", "resourceClaimTemplateName": template}])
    claiming["spec"]["containers"][0]["resources"]["claims"] = [{"name": "device"}]
    return claiming


def claim_template(name, device_class):
    request = {"name": "one", "exactly": {"deviceClassName": device_class}}
    spec = {"spec": {"devices": {"requests": [request]}}}
    return {"apiVersion": DRA, "kind": "ResourceClaimTemplate", "metadata": {"name": name}, "spec": spec}


def test_wrong_names_a_missing_label_and_a_reason_that_is_not_the_device(lab):
    label = "aws-nitro-enclaves-k8s-dp"
    lab.apply(
        pod("typo", {"aws.ec2.nitro/nitro-enclave": 1}),
        pod("old", {"squat.ai/widget": 1}),
        pod("picky", {WIDGET: 1}, nodeSelector={label: "enabled"}),
        pod("greedy", {WIDGET: 1, "cpu": 999}),
        pod("pinned", {"devic.es/wigdet": 1}, nodeName=NODE),
    )
    assert [f"misspelling of {NITRO}" in each for each in explain(lab, "typo")] == [True]
    (old,) = explain(lab, "old")
    assert f"Write {WIDGET}" in old and "`domain: squat.ai`" in old
    lab.wait_unschedulable("greedy")
    (greedy,) = explain(lab, "greedy")
    assert "not the reason" in greedy and "Insufficient cpu" in greedy

    (picky,) = explain(lab, "picky")
    lab.run(*picky.split("`")[1].split())
    lab.wait_running("picky", "pinned")
    assert explain(lab, "picky") == []
    assert lab.shell("pinned", "ls /dev/widget", check=False) == ""
    assert [f"misspelling of {WIDGET}" in each for each in explain(lab, "pinned")] == [True]


def test_held_slots_and_huge_pages(lab, settings):
    lab.run_pods(pod("signer", {NITRO: 1}), pod("vault", {NITRO: 1}))
    lab.apply(pod("third", {NITRO: 1}), pod("paged", {NITRO: 1, "hugepages-1Gi": "2Gi", "cpu": "10m"}))
    lab.wait_unschedulable("third")
    held, pages = explain(lab, "third")
    assert "all 2 are held by default/signer, default/vault" in held
    assert "no huge pages" in pages and "hugepages-1Gi" in pages
    (uncounted,) = explain(lab, "paged")
    assert "the kernel has 4Gi, but the Node's capacity is 0" in uncounted and "restart" in uncounted

    here = usage(lab.hardpoint("status", "-o", "json", env=settings), NITRO)
    assert (here["total"], here["free"], here["held"], here["unhealthy"]) == (2, 0, 2, 0)
    assert [each["pod"] for each in here["holders"]] == ["signer", "vault"]
    assert sorted(each["devices"] for each in here["holders"]) == [["nitro_enclaves_0"], ["nitro_enclaves_1"]]
    lab.wait(lambda: usage(laptop(lab, "status", "-o", "json"), NITRO) == here)
    assert "default/signer" in laptop(lab, "status").stdout
    assert "Pending: default/paged, default/third" in laptop(lab, "doctor").stdout
    laptop(lab, "doctor", "--pod", "third")
    lab.delete_pods("vault")
    lab.wait_running("third")


def test_a_non_root_user_against_the_mode_and_then_a_lost_device(lab):
    read = "head -c 4 /dev/widget | wc -c"
    user = {"runAsUser": 1000, "runAsGroup": 1000}
    lab.run_pods(
        pod("outsider", {WIDGET: 1}, securityContext=user),
        pod("member", {WIDGET: 1}, securityContext=user | {"supplementalGroups": [1002]}),
    )
    assert (lab.shell("outsider", read), lab.shell("member", read)) == ("0", "4")
    (refused,) = explain(lab, "outsider")
    assert "user 1000" in refused and "mode 0660" in refused and "add 1002" in refused
    assert explain(lab, "member") == []

    lab.run("mv", "/dev/widget", "/dev/unplugged")
    lab.wait_allocatable(WIDGET, 0)
    lab.apply(pod("late", {WIDGET: 1}))
    (lost,) = lab.wait(lambda: explain(lab, "member"))
    assert "unhealthy: lost: nothing matches /dev/widget" in lost
    assert ["3 of 3 unhealthy" in each for each in explain(lab, "late")] == [True]
    assert usage(laptop(lab, "status", "-o", "json"), WIDGET)["unhealthy"] == 3
    lab.run("mv", "/dev/unplugged", "/dev/widget")
    lab.wait_running("late")
    lab.wait(lambda: "DeviceLost" in lab.kubectl("describe", "pod", "member").stdout, 30)


def test_claims(lab, settings):
    selector = (
        f'device.driver == "dra.hardpoint" && device.attributes["dra.hardpoint"].resource == "{GADGET}"'
    )
    spec = {"selectors": [{"cel": {"expression": selector}}]}
    lab.apply(
        {"apiVersion": DRA, "kind": "DeviceClass", "metadata": {"name": "gadget.devic.es"}, "spec": spec},
        claim_template("gadget", "gadget.devic.es"),
        claim_template("typo", "gadgets.devic.es"),
    )
    first = claimant("first")
    first["spec"]["securityContext"] = {"runAsUser": 1000, "runAsGroup": 1000}
    lab.run_pods(first)
    lab.apply(
        claimant("second"), claimant("typo", "typo"), claimant("bare", "none"), pod("limit", {GADGET: 1})
    )
    assert lab.shell("first", "head -c 4 /dev/gadget | wc -c") == "4"  # CDI gives the file to the pod's user
    assert explain(lab, "first") == []
    assert ["held by default/first" in each for each in explain(lab, "second")] == [True]
    assert ["Write gadget.devic.es" in each for each in explain(lab, "typo")] == [True]
    assert ["no ResourceClaimTemplate none" in each for each in explain(lab, "bare")] == [True]
    assert ["served through DRA" in each for each in explain(lab, "limit")] == [True]

    views = lab.hardpoint("status", "-o", "json", env=settings), laptop(lab, "status", "-o", "json")
    here, afar = (usage(each, GADGET) for each in views)
    for view in (here, afar):
        assert (view["api"], view["free"], view["held"]) == ("dra", 0, 1)
        assert [(each["pod"], each["claim"][:12]) for each in view["holders"]] == [("first", "first-device")]
    assert here["holders"][0]["devices"] == afar["holders"][0]["devices"]
    metrics = f"http://{NODE_IP}:8080/metrics"
    lab.wait(lambda: 'api="dra",container="app"' in lab.run("busybox", "wget", "-qO-", metrics).stdout)


def test_on_the_node_with_a_role_that_cannot_read_pods_and_with_a_wrong_root(lab, settings):
    lab.kubectl("create", "serviceaccount", "agent")
    lab.kubectl("create", "clusterrole", "agent", "--verb=get,list", "--resource=nodes,resourceslices")
    lab.kubectl(
        "create", "clusterrolebinding", "agent", "--clusterrole=agent", "--serviceaccount=default:agent"
    )
    config = yaml.safe_load(lab.kubeconfig.read_text())
    config["users"][0]["user"]["token"] = lab.kubectl("create", "token", "agent").stdout.strip()
    (lab.directory / "agent-kubeconfig").write_text(json.dumps(config))
    lab.run_pods(pod("holder", {WIDGET: 1}))

    def doctor(*args):
        env = settings | {"HARDPOINT_KUBECONFIG": str(lab.directory / "agent-kubeconfig")}
        done = lab.hardpoint("doctor", "-o", "json", *args, env=env, check=False)
        print(done.stdout, done.stderr)
        return done

    whole = doctor()
    assert [each.partition(":")[0] for each in failures(whole)] == ["hugepages-1Gi"]  # they are simulated
    assert f"the agent serves {NITRO}, {GADGET}, {WIDGET}" in whole.stdout
    one = doctor("--pod", "default/holder")
    assert failures(one) == [] and "container app holds" in one.stdout and "cannot read pods" in one.stdout
    wrong = failures(doctor("--kubelet-root", "/var/lib/k0s/kubelet"))[0]
    assert wrong.startswith("kubelet root") and "the kubelet's root is /var/lib/kubelet" in wrong


def test_sgx_without_the_webhook_while_it_is_down_and_with_it(lab):
    lab.run_pods(pod("early", {EPC: "1Mi"}))
    assert lab.shell("early", "ls /dev/sgx_enclave", check=False) == ""
    done = laptop(lab, "doctor", "--pod", "early")
    assert done.returncode == 1 and "admitted without the webhook" in done.stdout
    assert "webhook: not installed" in done.stdout

    replicas = Replicas(lab)
    template = pod("job", {EPC: "1Mi"}, restartPolicy="Never")
    lab.apply(
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": "job"},
            "spec": {"template": {"spec": template["spec"]}},
        }
    )
    _, refused, down = lab.wait(lambda: len(found := explain(lab, "job")) > 1 and found)
    assert "could not create a pod" in refused and "SGX pods are refused" in down
    lab.kubectl("delete", "job", "job")

    replicas.start(9443)
    lab.wait(lambda: len(explain(lab, "early")) == 1)
    lab.delete_pods("early")
    lab.run_pods(pod("early", {EPC: "1Mi"}))
    assert explain(lab, "early") == []
    assert [each["metadata"]["name"] for each in lab.get("pods")["items"]] == ["early"]  # no probe is left


def test_a_stopped_agent(lab, agent):
    agent.stop()
    lab.wait_allocatable(WIDGET, 0)
    lab.apply(pod("waiting", {WIDGET: 1}))
    assert ["the agent is down" in each for each in explain(lab, "waiting")] == [True]
    status = laptop(lab, "status", "-o", "json")
    assert usage(status, WIDGET)["unhealthy"] == 3 and json.loads(status.stdout)["warnings"]


def test_an_agent_that_cannot_start_under_a_wrong_kubelet_root(lab):
    volume = {"name": "holders", "hostPath": {"path": "/run/wrong/pod-resources", "type": "Directory"}}
    container = {"name": "agent", "volumeMounts": [{"name": "holders", "mountPath": "/holders"}]}
    spec = {"volumes": [volume], "containers": [container]}
    patch = json.dumps({"spec": {"template": {"spec": spec}}})
    lab.kubectl("-n", "kube-system", "patch", "ds/hardpoint-agent", "-p", patch)
    lab.wait(lambda: "/run/wrong is not the root" in laptop(lab, "doctor").stdout)
