"""One release's life, in order: the built image under the chart's own permissions, on simulated hardware."""

import json

import pytest
import yaml

from hardpoint.testing import simulate
from tests.cluster import standin_ports
from tests.cluster.charts import CHART, NAMESPACE, Release, example, render
from tests.cluster.lab import NODE, pod
from tests.support import REPO

NITRO, EPC, NIC = "aws.ec2.nitro/nitro_enclaves", "sgx.intel.com/epc", "solarflare/smartNIC"
DEVICES = [
    "nitro_enclaves",
    "sgx_enclave",
    "sgx_provision",
    "onload",
    "onload_epoll",
    "sfc_char",
    "widget",
    "fuse",
]
WIDGET = {"name": "widget", "groups": [{"count": 2, "paths": [{"path": "/dev/widget"}]}]}
FUSE = {"name": "fuse", "api": "dra", "groups": [{"paths": [{"path": "/dev/fuse"}]}]}
SEES = {
    "nitro": "/dev/nitro_enclaves",
    "sgx-enclave": "/dev/sgx_enclave",
    "onload-shared": "/dev/onload",
    "widget": "/dev/widget",
    "device-file": "/dev/fuse",
}


@pytest.fixture(scope="module")
def host(lab):
    """The agent reads the simulated tree. The runtime needs the same devices and libraries on the node."""
    simulated = simulate(lab.directory / "host", "nitro", "sgx", "onload")
    for name in ("widget", "fuse"):
        simulated.plug(f"/dev/{name}")
    lab.run("sh", "-c", "".join(f"mknod /dev/{name} c 1 5;" for name in DEVICES))
    lab.run("mount", "--bind", simulated.path("/opt"), "/opt")
    standin_ports.start(lab, simulated)
    lab.run("sh", "-c", "ip link set ens1f0 up && ip link set ens1f1 up")
    lab.run("mkdir", "/run/cdi")  # shared by all drivers, so cleanup leaves it
    return simulated


@pytest.fixture(scope="module")
def release(lab, host, tmp_path_factory):
    installed = Release(lab, tmp_path_factory.getbasetemp())
    installed.before = installed.traces()
    installed.deploy({"host": {"root": str(host.root)}, "config": {"devices": [WIDGET, FUSE]}})
    return installed


def running(lab):
    """What would change if a pod were disturbed."""
    statuses = {name: lab.get("pod", name)["status"]["containerStatuses"][0] for name in SEES}
    return {name: (each["containerID"], each["state"]) for name, each in statuses.items()}


def with_enclaves(release, count):
    return release.values | {"config": release.values["config"] | {"nitro": {"maxEnclaves": count}}}


def links(lab):
    return {
        link["ifname"]
        for link in json.loads(lab.run("ip", "-json", "link").stdout)
        if link["ifname"].startswith("ens")
    }


def test_a_pod_of_each_kind_gets_its_device(lab, release):
    lab.apply(
        pod("nitro", {NITRO: 1}),
        pod("widget", {"devic.es/widget": 1}),
        pod("sgx-enclave", {"sgx.intel.com/epc": "10Mi"}),
        *example("onload/shared-pod.yaml"),
        *example("dra/device-file.yaml"),
    )
    lab.wait_running(*SEES)
    for name, device in SEES.items():
        assert lab.shell(name, f"ls {' '.join(SEES.values())}", check=False) == device
    assert "Onload" in lab.shell("onload-shared", "cat $LD_PRELOAD")
    assert lab.node()["metadata"]["labels"]["sgx.intel.com/capable"] == "true"


def test_the_agent_puts_back_the_seccomp_profile_that_enclave_pods_name(lab, release):
    path = "/var/lib/kubelet/seccomp/hardpoint/nitro-enclaves.json"
    profile = lab.run("cat", path).stdout
    lab.run("rm", path)
    lab.wait(lambda: lab.run("cat", path, check=False).stdout == profile)


def test_doctor_and_status_work_in_the_agents_pod_and_from_a_laptop(lab, release):
    (node,) = json.loads(release.in_agent("hardpoint", "status", "-o", "json").stdout)["nodes"]
    assert {holder["pod"] for each in node["resources"] for holder in each["holders"]} == SEES.keys()
    for done, sound in [
        (release.in_agent("hardpoint", "doctor", "-o", "json", check=False), {"registration"}),
        (lab.hardpoint("doctor", "--cluster", "-o", "json", check=False), {"webhook", "kubelet"}),
    ]:
        findings = json.loads(done.stdout)["findings"]
        assert sound <= {each["subject"] for each in findings if each["level"] == "ok"}
        # The simulated huge pages are not in the real Node's capacity.
        assert [
            each for each in findings if each["level"] == "failure" and each["subject"] != "hugepages-1Gi"
        ] == []


def test_the_running_agent_has_no_capability_and_cannot_write_to_the_host(release):
    status = dict(line.split(":\t") for line in release.in_agent("cat", "/proc/1/status").stdout.splitlines())
    assert (int(status["CapBnd"], 16), status["NoNewPrivs"], status["Seccomp"]) == (0, "1", "2")
    for path in ("/file", "/host/dev/file", "/host/usr/file"):
        assert "Read-only file system" in release.in_agent("touch", path, check=False).stderr
    for forbidden in ("pods", "secrets", "configmaps"):
        assert "Forbidden" in release.as_agent("get", forbidden, "-A").stderr


@pytest.fixture
def status_reader(lab):
    """kubectl reads what it patches, which the agent need not."""
    resources = "--resource=nodes/status,resourceclaims.resource.k8s.io/status"
    lab.kubectl("create", "clusterrole", "reader", "--verb=get", resources)
    account = f"--group=system:serviceaccounts:{NAMESPACE}"
    lab.kubectl("create", "clusterrolebinding", "reader", "--clusterrole=reader", account)
    yield
    lab.kubectl("delete", "clusterrole,clusterrolebinding", "reader")


def test_an_agents_token_changes_only_its_own_keys_on_its_own_node(lab, release, status_reader):
    def patch(node, change, **how):
        flags = ["--subresource=status", "--type=merge", "--dry-run=server", "-p", json.dumps(change)]
        return release.as_agent("patch", "node", node, *flags, **how).stderr

    lab.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}})
    own = {"metadata": {"labels": {"sgx.intel.com/new": "1"}}, "status": {"capacity": {EPC: "1"}}}
    try:
        assert "only the Node that it runs on" in patch("other", own)
    finally:
        lab.kubectl("delete", "node", "other")
    assert patch(NODE, own) == ""
    assert patch(NODE, {"status": {"capacity": {NITRO: "9"}, "allocatable": {NITRO: "8"}}}) == ""
    assert "only the Node that it runs on" in patch(NODE, own, bound=False)
    lab.hardpoint("cordon", NODE, "/dev/widget")
    (cordon,) = (key for key in lab.node()["metadata"]["annotations"] if key.startswith("cordon."))
    for change, message in [
        ({"metadata": {"labels": {"team": "a"}}}, "policy.labelPrefixes"),
        ({"metadata": {"labels": {"kubernetes.io/os": None}}}, "policy.labelPrefixes"),
        ({"metadata": {"annotations": {"note": "a"}}}, "policy.annotationPrefixes"),
        ({"metadata": {"annotations": {"cordon.hardpoint/new": "{}"}}}, "no cordon"),
        ({"metadata": {"annotations": {cordon: "{}"}}}, "no cordon"),
        ({"metadata": {"annotations": {cordon: None}}}, "no cordon"),
        ({"metadata": {"finalizers": ["example.com/keep"]}}, "only a Node's labels"),
        ({"status": {"conditions": []}}, "only a Node's labels"),
        ({"status": {"allocatable": {"cpu": "99"}}}, "only extended resources"),
    ]:
        assert message in patch(NODE, change)
    lab.hardpoint("uncordon", NODE, "/dev/widget")


def test_an_agents_token_writes_only_its_own_nodes_slices_and_events(release):
    def create(kind, version, **fields):
        whole = {"apiVersion": version, "kind": kind, "metadata": {"name": "trial"}, **fields}
        return release.as_agent("create", "--dry-run=server", "-f", "-", stdin=json.dumps(whole)).stderr

    def make_slice(node, driver):
        spec = {"driver": driver, "nodeName": node, "pool": {"name": node, "resourceSliceCount": 1}}
        return create("ResourceSlice", "resource.k8s.io/v1", spec=spec)

    def make_event(node):
        return create(
            "Event",
            "v1",
            involvedObject={"kind": "Node", "name": node},
            source={"component": "hardpoint", "host": node},
        )

    assert (make_slice(NODE, "dra.hardpoint"), make_event(NODE)) == ("", "")
    assert "only hardpoint's ResourceSlices" in make_slice("other", "dra.hardpoint")
    assert "only hardpoint's ResourceSlices" in make_slice(NODE, "gpu.example.com")
    assert "only as hardpoint on its own node" in make_event("other")


def test_a_config_change_is_applied_in_place(lab, release):
    first = release.agent()["metadata"]
    release.deploy(with_enclaves(release, 3))
    # Otherwise the kubelet takes a minute to update the volume.
    release.kubectl("annotate", "pod", first["name"], "example.com/sync=now")
    lab.wait_allocatable(NITRO, 3)
    assert release.agent()["metadata"]["uid"] == first["uid"]


def test_a_slip_in_the_config_map_is_refused_and_doctor_says_so(release):
    def write(text):
        release.kubectl(
            "patch", "configmap", "hardpoint-agent", "-p", json.dumps({"data": {"config.yaml": text}})
        )
        release.kubectl("annotate", "--overwrite", "pod", agent, f"example.com/sync={len(text)}")

    agent = release.agent()["metadata"]["name"]
    good = release.lab.get("-n", NAMESPACE, "configmap", "hardpoint-agent")["data"]["config.yaml"]
    write("{}")
    release.lab.wait(
        lambda: "holds no setting" in release.in_agent("hardpoint", "doctor", check=False).stdout
    )
    assert release.metric("hardpoint_devices", resource="devic.es/widget", health="healthy") == 2
    write(good)
    release.lab.wait(lambda: release.metric("hardpoint_config_valid") == 1)


def test_rolling_upgrades_and_a_rollback_disturb_no_running_pod(lab, release):
    def certificate():
        return lab.get("-n", NAMESPACE, "secret", "hardpoint-webhook-tls")["data"]

    before, original = (running(lab), certificate()), release.values
    agents = {release.agent()["metadata"]["uid"]}
    for count in (2, 4):
        release.deploy(with_enclaves(release, count) | {"agent": {"rollOnConfigChange": True}})
        lab.wait_allocatable(NITRO, count)
        agents.add(release.agent()["metadata"]["uid"])
    release.helm("rollback", "hardpoint", 2)
    release.values = original
    release.wait()
    lab.wait_allocatable(NITRO, 3)
    assert len(agents | {release.agent()["metadata"]["uid"]}) == 4
    assert (running(lab), certificate()) == before
    lab.run_pods(pod("later", {EPC: "1Mi"}))
    assert lab.shell("later", "ls /dev/sgx*") == "/dev/sgx_enclave"


def test_a_pool_with_ports_through_dra_writes_only_its_own_devices_status(lab, release, status_reader):
    lab.delete_pods("onload-shared", "later")
    config = yaml.safe_load((REPO / "examples/onload/dra-config.yaml").read_text())
    pool = {"nodeSelector": {"kubernetes.io/hostname": NODE}, "config": config}
    release.deploy(release.values | {"pools": {"trading": pool}})
    lab.apply(*example("onload/dra-pod.yaml"))
    lab.wait_running("onload-dra")
    assert "1 packets received" in lab.shell("onload-dra", "ping -c 1 10.9.0.1")
    name = lab.get("pod", "onload-dra")["status"]["resourceClaimStatuses"][0]["resourceClaimName"]
    lab.wait(lambda: "192.0.2.7/24" in str(lab.get("resourceclaim", name)["status"].get("devices")))

    def remove(claim, path, **how):
        change = json.dumps([{"op": "remove", "path": path}])
        flags = "--subresource=status", "--type=json", "--dry-run=server", "-p", change
        return release.as_agent("patch", "resourceclaim", claim, *flags, **how).stderr

    elsewhere = {"request": "a", "driver": "dra.hardpoint", "pool": "other", "device": "a"}
    request = {"name": "a", "exactly": {"deviceClassName": "feed.solarflare"}}
    head = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "other"}}
    lab.apply(head | {"spec": {"devices": {"requests": [request]}}})
    entry = {key: elsewhere[key] for key in ("driver", "pool", "device")}
    status = {"status": {"allocation": {"devices": {"results": [elsewhere]}}, "devices": [entry]}}
    lab.kubectl(
        "patch", "resourceclaim", "other", "--subresource=status", "--type=merge", "-p", json.dumps(status)
    )
    assert remove(name, "/status/devices/0") == ""
    assert "only status.devices" in remove(name, "/status/reservedFor")
    assert "on the node that it runs on" in remove("other", "/status/devices/0")
    lab.kubectl("delete", "resourceclaim", "other")
    lab.delete_pods("onload-dra")


def test_a_node_in_an_exclusive_pool_gives_away_its_spare_port_and_never_its_uplink(lab, release):
    lab.run(
        "sh", "-c", "ip address add 198.51.100.1/24 dev ens1f1 && ip route add default via 198.51.100.254"
    )
    pool = {"nodeSelector": {"kubernetes.io/hostname": NODE}, "config": {"onload": {"mode": "exclusive"}}}
    release.deploy(release.values | {"pools": {"trading": pool}})
    assert release.agent()["metadata"]["labels"]["hardpoint/pool"] == "trading"
    lab.wait_allocatable(NIC, 1)
    assert lab.node()["status"]["capacity"][NIC] == "1"
    lab.run_pods(*example("onload/exclusive-pod.yaml"))
    assert "1 packets received" in lab.shell("onload-exclusive", "ping -c 1 -I ens1f0 192.0.2.254")
    assert links(lab) == {"ens1f1"}
    lab.delete_pods("onload-exclusive")
    lab.wait(lambda: links(lab) == {"ens1f0", "ens1f1"})


def test_a_label_that_the_policy_refuses_is_left_off_alone(lab, release, status_reader):
    def labels():
        return {key for key in lab.node()["metadata"]["labels"] if "sgx" in key}

    allowed, refused = "sgx.intel.com/capable", "intel.feature.node.kubernetes.io/sgx"
    values = release.values
    release.deploy(values | {"policy": {"labelPrefixes": [allowed]}})
    trial = "patch", "node", NODE, "--subresource=status", "--dry-run=server", "-p"
    change = json.dumps({"metadata": {"labels": {refused: "false"}}})
    lab.wait(lambda: "policy.labelPrefixes" in release.as_agent(*trial, change).stderr)
    lab.kubectl("label", "node", NODE, f"{allowed}-", f"{refused}-")
    lab.wait(lambda: f"{refused} in its labels" in lab.hardpoint("doctor", "--cluster", check=False).stdout)
    assert labels() == {allowed}
    release.deploy(values)
    lab.wait(lambda: labels() == {allowed, refused})


def test_the_installer_job_reaches_its_node(lab, release):
    release.deploy(
        release.values | {"onloadInstaller": {"node": NODE, "action": "uninstall", "dryRun": True}}
    )
    lab.wait(
        lambda: [
            each
            for each in release.pods("onload-installer")
            if each["status"]["phase"] in ("Succeeded", "Failed")
        ]
    )
    (job,) = release.pods("onload-installer")
    said = release.kubectl("logs", job["metadata"]["name"]).stdout
    assert job["status"]["phase"] == "Succeeded" and "not installed" in said


def test_cleanup_waits_while_devices_are_held(lab, release):
    lab.delete_pods("device-file", "sgx-enclave", "widget")
    lab.kubectl("annotate", "node", NODE, "cordon.hardpoint/left={}")
    release.deploy(release.values | {"agent": {"cleanup": True}, "onloadInstaller": {}}, wait=False)
    lab.wait(lambda: "devices are held by pod default/nitro" in release.describe())
    assert lab.node()["metadata"]["labels"]["sgx.intel.com/capable"] == "true"
    said = lab.hardpoint("doctor", "--cluster", check=False).stdout
    assert "runs in place of the agent" in said and "\n0 failures" in said
    lab.delete_pods()
    lab.wait(lambda: "sgx.intel.com/capable" not in lab.node()["metadata"]["labels"])
    lab.wait(lambda: "cordon.hardpoint/left" not in lab.node()["metadata"]["annotations"])


# These run while cleanup waits out the kubelet's five minutes.
@pytest.mark.parametrize("name", ["eks", "gke", "openshift", "talos", "k3s", "k0s", "microk8s"])
def test_the_api_server_accepts_each_distributions_values(lab, release, name):
    values = f"""
        pools: {{fx: {{nodeSelector: {{desk: fx}}, config: {{onload: {{mode: exclusive}}}}}}}}
        onloadInstaller: {{node: n1, source: "https://onload.example/onload.tgz", sha256: {"a" * 64}}}
    """
    objects = render(values, "-f", CHART / "distributions" / f"{name}.yaml")
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects.values())})
    done = lab.kubectl(
        "apply", "--server-side", "--force-conflicts", "--dry-run=server", "-f", "-", stdin=listed
    )
    assert (len(done.stdout.splitlines()), done.stderr) == (len(objects), "")


def test_the_webhook_meets_the_restricted_level_and_the_agent_needs_privileged(lab, release):
    label = "pod-security.kubernetes.io/enforce=restricted"
    warnings = lab.kubectl("label", "--dry-run=server", "namespace", NAMESPACE, label).stderr
    assert "hardpoint-agent" in warnings and "hardpoint-webhook" not in warnings


def test_after_cleanup_and_uninstall_all_is_as_it_was(lab, release):
    release.wait(480)
    release.helm("uninstall", "hardpoint")
    lab.wait(lambda: not release.leftover_objects())
    assert release.traces() == release.before
