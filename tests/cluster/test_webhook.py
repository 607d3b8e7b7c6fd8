"""SGX pods from manifest to running container. Only the hardware is simulated."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hardpoint.linux.quantity import MAX_INT64, format_binary, parse_quantity
from tests.cluster import charts
from tests.cluster.examples import as_written, with_pods
from tests.cluster.lab import IMAGE, NODE, pod
from tests.cluster.webhooks import ALIAS, CONFIGURATION, Replicas
from tests.webhook.pods import EMPTY_DIR, ENCLAVE, EPC, HOST_PATH, PROVIDER, seeded

EPC_BYTES = 98566144
PORT = 9443


def dry_run(lab, *objects):
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    return lab.kubectl("create", "--dry-run=server", "-o", "json", "-f", "-", stdin=listed, check=False)


def start_webhook(replicas):
    replicas.start(PORT)
    replicas.lab.wait(lambda: ENCLAVE in dry_run(replicas.lab, pod("dry", {EPC: "1"})).stdout)


@pytest.fixture(scope="module")
def webhook(lab):
    replicas = Replicas(lab)
    start_webhook(replicas)
    return replicas


def epc_on_node(lab, field):
    return parse_quantity(lab.node()["status"][field].get(EPC))


@pytest.fixture(scope="module")
def agent(lab):
    host = lab.directory / "host"
    lab.hardpoint("simulate", host, "sgx")
    for name in ("enclave", "provision"):
        lab.run("mknod", "-m", "660", f"/dev/sgx_{name}", "c", "1", "5")
    config = lab.directory / "config.yaml"
    config.write_text("sgx: {owner: container}")
    process = lab.start_agent("--host-root", host, "--config", config)
    lab.wait_allocatable(ENCLAVE, 110)
    lab.wait(lambda: epc_on_node(lab, "allocatable") == EPC_BYTES)
    return process


@pytest.fixture
def node(lab, webhook, agent):
    yield lab
    lab.kubectl("delete", "daemonset,deployment", "--all", "--cascade=foreground")
    lab.delete_pods()


def workloads(name):
    """With the lab's image, and containers that stay."""
    objects = as_written(f"sgx/{name}.yaml")
    for workload in objects:
        spec = workload["spec"]["template"]["spec"]
        spec["terminationGracePeriodSeconds"] = 1
        for container in spec["containers"] + spec.get("initContainers", []):
            container.update(image=IMAGE, command=["sleep", "3600"])
    return objects


def example(name):
    return with_pods(workloads(name))


def seen(lab, name, container="app"):
    """The SGX devices in a container, and whether it is told to use aesmd."""
    script = "for f in /dev/sgx*; do [ -c $f ] && echo ${f#/dev/sgx_}; done; echo ${SGX_AESM_ADDR:+aesmd}"
    return lab.shell(name, script, container).split()


def added_volumes(lab, name):
    return [each for each in lab.get("pod", name)["spec"]["volumes"] if "projected" not in each]


def test_a_pod_that_asks_only_for_epc_gets_the_enclave_device(node):
    node.run_pods(*example("enclave"), *example("in-process-quotes"), pod("plain"))
    assert seen(node, "sgx-enclave") == ["enclave"]
    assert seen(node, "sgx-in-process-quotes") == ["enclave", "provision"]
    assert seen(node, "plain") == []
    assert added_volumes(node, "sgx-enclave") == added_volumes(node, "sgx-in-process-quotes") == []
    assert node.get("pod", "sgx-enclave")["metadata"]["annotations"][EPC] == "10Mi"


def test_clients_share_the_hosts_directory_with_the_aesmd_daemon_set(node):
    node.apply(*example("aesmd-daemonset"))
    aesmd = node.wait(lambda: node.get("pods", "-l", "app=aesmd")["items"])[0]["metadata"]["name"]
    node.wait_running(aesmd, "sgx-aesmd-client")
    assert seen(node, aesmd, "aesmd") == ["enclave", "provision", "aesmd"]
    assert seen(node, "sgx-aesmd-client") == ["enclave", "aesmd"]
    assert added_volumes(node, aesmd) == added_volumes(node, "sgx-aesmd-client") == [HOST_PATH]
    node.shell(aesmd, "touch /var/run/aesmd/of-the-node", "aesmd")
    assert node.shell("sgx-aesmd-client", "ls /var/run/aesmd") == "of-the-node"


@pytest.mark.parametrize("native", [True, False])
def test_an_aesmd_sidecar_shares_a_private_directory(node, native):
    [manifest], name = example("aesmd-sidecar"), "sgx-aesmd-sidecar"
    if not native:
        [aesmd] = manifest["spec"].pop("initContainers")
        manifest["spec"]["containers"].append({**aesmd, "restartPolicy": None})
    node.run_pods(manifest)
    assert seen(node, name, "aesmd") == ["enclave", "provision", "aesmd"]
    assert seen(node, name) == ["enclave", "aesmd"]
    assert added_volumes(node, name) == [EMPTY_DIR]
    node.shell(name, "touch /var/run/aesmd/of-the-pod", "aesmd")
    assert node.shell(name, "ls /var/run/aesmd") == "of-the-pod"
    assert node.get("pod", name)["metadata"]["annotations"][EPC] == "11Mi"


def test_the_recipes_open_their_devices_in_a_restricted_namespace(node):
    def pod_names():
        pods = node.get("pods")["items"]
        return {pod["metadata"]["labels"]["app"]: pod["metadata"]["name"] for pod in pods}

    with node.restricted():
        node.apply(*workloads("enclave"), *workloads("in-process-quotes"), *workloads("aesmd-sidecar"))
        node.wait(lambda: len(pod_names()) == 3)
        [_, client] = example("aesmd-daemonset")
        assert "restricted volume types" in dry_run(node, client).stderr
    opens = "for file in /dev/sgx_*; do : <>$file; done && id -u"
    names = pod_names()
    node.wait_running(*names.values())
    for name in names.values():
        assert node.shell(name, opens) == "1000"
    assert node.shell(names["sgx-aesmd-sidecar"], opens, "aesmd") == "1000"


def test_a_quota_on_the_enclave_device_holds_for_a_pod_that_asks_for_no_epc(node):
    node.kubectl("create", "quota", "no-sgx", f"--hard=requests.{EPC}=0,requests.{ENCLAVE}=0")
    try:
        node.wait(lambda: node.get("quota", "no-sgx")["status"].get("used"))
        refused = dry_run(node, pod("free-rider", {EPC: "0"}))
        assert f"exceeded quota: no-sgx, requested: requests.{ENCLAVE}=1" in refused.stderr
    finally:
        node.kubectl("delete", "quota", "no-sgx")


def test_a_pod_waits_until_enough_epc_is_left(node):
    node.run_pods(pod("first", {EPC: "90Mi"}))
    node.apply(pod("second", {EPC: "5Mi"}))
    assert f"Insufficient {EPC}" in node.wait_unschedulable("second")
    assert node.get("pod", "second")["status"]["phase"] == "Pending"
    node.delete_pods("first")
    node.wait_running("second")


def test_a_pod_for_azures_plugin_runs_unchanged_and_its_epc_is_counted_once(node):
    chart = charts.render({"webhook": {"epcAliases": [ALIAS]}})
    assert f"--epc-alias={ALIAS}" in str(chart["Deployment/hardpoint-webhook"])
    conditions = chart["MutatingWebhookConfiguration/hardpoint"]["webhooks"][0]["matchConditions"]
    patch = [{"op": "replace", "path": "/webhooks/0/matchConditions", "value": conditions}]
    node.kubectl("patch", CONFIGURATION, "--type=json", "-p", json.dumps(patch))
    node.wait(lambda: ENCLAVE in dry_run(node, pod("dry", {ALIAS: 1})).stdout)
    node.run_pods(*example("azure"))
    assert seen(node, "sgx-azure") == ["enclave"]
    asked = {EPC: "10Mi", ENCLAVE: "1"}
    assert node.get("pod", "sgx-azure")["spec"]["containers"][0]["resources"] == {
        "limits": asked,
        "requests": asked,
    }


def test_wiped_capacity_comes_back(node):
    wipe = json.dumps({"status": {"capacity": {EPC: None}}})
    wiped = node.kubectl(
        "patch", "node", NODE, "--subresource=status", "--type=merge", "-p", wipe, "-o", "json"
    )
    assert EPC not in json.loads(wiped.stdout)["status"]["capacity"]
    node.wait(lambda: epc_on_node(node, "capacity") == EPC_BYTES)
    node.run_pods(pod("after", {EPC: EPC_BYTES}))


def test_with_the_webhook_down_only_sgx_pods_are_refused(node, webhook):
    webhook.kill_all()
    try:
        refused = node.apply(pod("sgx", {EPC: "1Mi"}), check=False)
        assert refused.returncode and "failed calling webhook" in refused.stderr
        node.run_pods(pod("plain", {"memory": "64Mi"}))
    finally:
        start_webhook(webhook)
    node.run_pods(pod("sgx", {EPC: "1Mi"}))
    assert seen(node, "sgx") == ["enclave"]


def test_kubectl_shows_denials_and_warnings(lab, webhook):
    denied = dry_run(lab, pod("half", {EPC: "0.1Gi"}))
    assert 'denied the request: container "app": resource quantity isn\'t of integral type' in denied.stderr
    warned = dry_run(lab, pod("typo", {EPC: "1Mi"}, annotations={PROVIDER: "aesm"}))
    assert (warned.returncode, f'Warning: {PROVIDER} is "aesm"' in warned.stderr) == (0, True)


def canonical_forms(lab, texts):
    """What the API server makes of each, or None if it refuses one. Unlike a limit, a size is not rounded."""
    volumes = [{"name": f"v{n}", "emptyDir": {"sizeLimit": text}} for n, text in enumerate(texts)]
    done = dry_run(lab, pod("dry", volumes=volumes))
    if done.returncode:
        assert "quantit" in done.stderr
        return None
    return [
        each["emptyDir"]["sizeLimit"] for each in json.loads(done.stdout)["spec"]["volumes"][: len(texts)]
    ]


def drawn(strategy):
    """Seeded examples in one list, so that they cost one request."""
    examples = []
    seeded(given(strategy)(lambda example: examples.append(example)))()
    return examples


def test_quantities_have_the_value_that_the_api_server_reads(lab):
    grammar = (
        r"\+?([0-9]{1,12}|[0-9]{1,6}\.[0-9]{0,12}|\.[0-9]{1,4})([KMGTPE]i|[numkMGTPE]|[eE][-+]?1?[0-9])?"
    )
    texts = [
        *drawn(st.from_regex(grammar, fullmatch=True)),
        "9Ei",
        "0.1n",
        "1e-400",
        " 1k ",
        "Mi",
        ".",
        "+",
        1.5,
    ]
    # Kubernetes has no suffix above E, and misprints what would need one.
    texts = [text for text in texts if parse_quantity(text) < 10**21]
    for text, canonical in zip(texts, canonical_forms(lab, texts), strict=True):
        assert parse_quantity(text) == parse_quantity(canonical), text


@pytest.mark.parametrize(
    "text", ["", "1K", "1ki", "1MB", "1KiB", "1 Mi", "1e", "1e1.5", "1e3Ki", "0x10", "1_000"]
)
def test_what_the_api_server_refuses_is_no_quantity(lab, text):
    assert canonical_forms(lab, [text]) is None
    with pytest.raises(ValueError, match="not a quantity"):
        parse_quantity(text)


def test_the_binary_form_is_the_api_servers(lab):
    shifted = st.builds(lambda number, bits: number << bits, st.integers(1, 5000), st.integers(0, 50))
    numbers = [1000, 1023, 1024, *drawn(shifted | st.integers(1, MAX_INT64))]
    # The API server stores the text and reads it again, which turns 2000 into 2k.
    numbers = [number for number in numbers if number <= 1000 or number % 1000 or not number % 1024]
    # Ten decimals spell any number of bytes in Ki, and the API server answers in the suffix's family.
    texts = [f"{number // 1024}.{number % 1024 * 5**10:010}Ki" for number in numbers]
    assert canonical_forms(lab, texts) == [format_binary(number) for number in numbers]
