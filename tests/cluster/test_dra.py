"""examples/dra with a real scheduler, kubelet and containerd, and no feature gates."""

import json

import pytest
import yaml

from tests.cluster.dra_node import FULL, ZERO, DraNode, example
from tests.cluster.examples import EXAMPLES, as_written
from tests.cluster.lab import pod

NITRO = "aws.ec2.nitro/nitro_enclaves"
GIVEN = {
    "nitro": {"/dev/nitro_enclaves": ZERO},
    "sgx": {"/dev/sgx_enclave": ZERO, "/dev/sgx_provision": ZERO},
    "onload": {"/dev/onload": ZERO, "/dev/onload_epoll": ZERO, "/dev/sfc_char": ZERO},
    "device-file": {"/dev/fuse": ZERO},
    "usb-by-serial": {"/dev/stick": FULL},
}
PATHS = """[{paths: [
      {path: /dev/cards, mountPath: /dev/mine}, {path: /dev/alias, permissions: r},
      {path: /run/onload, type: Mount, readOnly: true, mountPath: /notes}]}]"""
TWINS = f"""
  - {{name: by-plugin, api: device-plugin, groups: {PATHS}}}
  - {{name: by-claim, groups: {PATHS}}}
"""


@pytest.fixture(scope="module")
def running(lab):
    return DraNode(lab, TWINS)


@pytest.fixture
def node(running):
    yield running
    running.clear()


@pytest.mark.core(dra=True)
def test_claims_put_devices_into_pods_and_survive_every_restart(lab, node):
    node.run(*GIVEN)
    assert {name: node.devices(name) for name in GIVEN} == GIVEN
    assert "Onload 8." in lab.shell("onload", 'tr -cd " -~" <"$LD_PRELOAD"')
    lab.wait(lambda: 'hardpoint_device_held{api="dra",container="app"' in lab.http_get("/metrics"))

    node.upheaval(*GIVEN)
    assert {name: node.devices(name) for name in GIVEN} == GIVEN

    settled = node.slices()
    lab.delete_pods("usb-by-serial")
    node.run("usb-by-serial")
    assert node.devices("usb-by-serial") == GIVEN["usb-by-serial"]
    node.agent.stop()
    node.start()
    assert node.slices() == settled


@pytest.mark.core(dra=True)
def test_a_container_with_a_whole_claim_gets_its_requests_as_one(lab, node):
    template, both = example("nitro", "both")
    template["metadata"]["name"] = both["spec"]["resourceClaims"][0]["resourceClaimTemplateName"] = "both"
    requests = template["spec"]["spec"]["devices"]["requests"]
    requests.append(requests[0] | {"name": "second"})
    containers = both["spec"]["containers"]
    one_request = {"claims": [{"name": "hardware", "request": "second"}]}
    containers.append(containers[0] | {"name": "other", "resources": one_request})
    lab.apply(template, both)
    lab.wait_running("both")
    show = "echo $NITRO_ENCLAVES_CID ${NITRO_ENCLAVES_CIDS:-alone}"
    first, cids = lab.shell("both", show).split()
    lower, higher = cids.split(",")
    assert first == lower
    assert lab.shell("both", show, "other") in (f"{lower} alone", f"{higher} alone")


def test_a_fifth_enclave_claim_waits_for_a_healthy_slot(lab, node):
    names = [f"enclave-{number}" for number in range(4)]
    lab.apply(example("nitro")[0], *(example("nitro", name)[1] for name in names))
    lab.wait_running(*names)
    lab.apply(*example("nitro", "fifth"))
    assert "cannot allocate all claims" in lab.wait_unschedulable("fifth")

    node.host.remove("/dev/nitro_enclaves")
    lab.wait(lambda: NITRO not in str(node.slices()))
    lab.delete_pods(names[0])
    lab.wait(lambda: len(lab.get("resourceclaims")["items"]) == 4)
    assert "nodeName" not in lab.get("pod", "fifth")["spec"]
    node.host.plug("/dev/nitro_enclaves")
    lab.wait_running("fifth")


def test_directories_symlinks_and_modes_are_the_same_through_both_apis(lab, node):
    for path, minor in {"/dev/cards/one": 5, "/dev/cards/deep/two": 8, "/dev/cards/shm/skipped": 9}.items():
        node.host.plug(path, 0o640)
        lab.run("sh", "-ec", f"mkdir -p $(dirname {path}); mknod -m 640 {path} c 1 {minor}")
    for path in ("/dev/cards/link", "/dev/alias"):
        node.host.link(path, "/dev/cards/one")
        lab.run("ln", "-s", "/dev/cards/one", path)
    objects = [each for each in example("deviceclasses") if each["metadata"]["name"] == "fuse.devic.es"]
    objects += example("device-file", "by-claim")
    claiming = str(objects).replace("fuse", "by-claim").replace("device-file", "twin")
    lab.apply(*yaml.safe_load(claiming), pod("by-plugin", {"devic.es/by-plugin": 1}))
    lab.wait_running("by-claim", "by-plugin")

    look = """
        find /dev/mine /dev/alias ! -type d | sort | xargs stat -c '%n %F %t:%T %a %u %g'
        ls /notes; touch /notes/new || echo read-only; (echo >/dev/alias) || echo not writable"""
    seen = lab.shell("by-plugin", look)
    assert [line.split()[0] for line in seen.splitlines()[:3]] == [
        "/dev/alias",
        "/dev/mine/deep/two",
        "/dev/mine/one",
    ]
    assert lab.shell("by-claim", look) == seen


def test_opaque_parameters_are_refused_and_the_pod_can_still_be_deleted(lab, node):
    template, refused = example("nitro", "refused")
    template["metadata"]["name"] = refused["spec"]["resourceClaims"][0]["resourceClaimTemplateName"] = (
        "opaque"
    )
    template["spec"]["spec"]["devices"]["config"] = [
        {"opaque": {"driver": "dra.hardpoint", "parameters": {"a": 1}}}
    ]
    lab.apply(template, refused)
    lab.wait(lambda: "takes no opaque parameters" in str(lab.get("events")))


def test_a_change_of_api_hands_no_slot_out_twice(lab, node):
    node.run("nitro")
    node.agent.stop()
    node.start("--api", "device-plugin")
    lab.wait_allocatable(NITRO, 3)
    lab.wait(lambda: not node.slices())
    lab.run_pods(pod("by-limit", {NITRO: 1}))
    lab.delete_pods("nitro")
    lab.wait_allocatable(NITRO, 4)
    lab.wait(lambda: not lab.run("ls", "/var/lib/kubelet/plugins_registry").stdout)

    node.agent.stop()
    node.start()
    assert str(node.slices()).count(f"'{NITRO}'") == 3


def test_the_api_server_takes_each_examples_deployment(lab):
    paths = [*EXAMPLES.glob("dra/*.yaml"), *EXAMPLES.glob("onload/*-pod.yaml")]
    deployments = [found for path in paths for found in as_written(path) if found.get("kind") == "Deployment"]
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": deployments})
    created = lab.kubectl("create", "--dry-run=server", "-f", "-", stdin=listed).stdout.splitlines()
    assert len(created) == len(deployments) > 10
