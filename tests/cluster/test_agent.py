"""Real pods get their devices from a real kubelet. The device nodes are stand-ins, such as /dev/zero."""

import pytest

from hardpoint.testing import SimulatedHost
from tests.cluster.lab import pod
from tests.usb import plug_usb

pytestmark = pytest.mark.shared_cluster

NITRO = "aws.ec2.nitro/nitro_enclaves"
ENCLAVE = "sgx.intel.com/enclave"
MINORS = {"nitro_enclaves": 5, "sgx_enclave": 5, "sgx_provision": 5, "widget0": 8, "widget1": 9}
CONFIG = """
sgx: {legacyPaths: true}
devices:
  - {name: widget, groups: [{count: 2, paths: [{path: "/dev/widget*", mountPath: /dev/widgets/}]}]}
  - {name: notes, groups: [{paths: [{path: /run/notes, type: Mount, readOnly: true, mountPath: /notes}]}]}
"""


def plug(lab, name, minor=5):
    lab.run("mknod", f"/dev/{name}", "c", 1, minor)


def special_files(lab, name):
    listing = lab.shell(name, "find /dev -type c").split()
    return {path for path in listing if any(word in path for word in ("nitro", "sgx", "widget", "USB"))}


@pytest.fixture(scope="module")
def node(lab):
    for name, minor in MINORS.items():
        plug(lab, name, minor)
    lab.run("sh", "-c", "mkdir /run/notes && echo hello >/run/notes/file")
    (lab.directory / "config.yaml").write_text(CONFIG)


@pytest.fixture
def agent(lab, node):
    def start():
        started = lab.start_agent("--config", lab.directory / "config.yaml")
        lab.wait(lambda: lab.http_get("/readyz") == "ok\n")
        lab.wait_allocatable(NITRO, 4)
        return started

    yield start
    lab.delete_pods()
    for process in lab.processes:
        process.stop()


def test_the_agent_is_not_ready_while_the_kubelet_hangs(lab, agent):
    agent()
    kubelet = (lab.state / "kubelet.pid").read_text().strip()
    lab.run("kill", "-STOP", kubelet)
    try:
        lab.wait(lambda: "does not answer" in lab.http_get("/readyz"))
    finally:
        lab.run("kill", "-CONT", kubelet)
    lab.wait(lambda: lab.http_get("/readyz") == "ok\n")


@pytest.mark.core
def test_the_node_runs_the_versions_that_the_docs_name(lab, request):
    info = lab.node()["status"]["nodeInfo"]
    kubelet, runtime = {
        "": ("v1.34.", "containerd://1.7."),
        "containerd-2": ("v1.34.", "containerd://2."),
        "kubernetes-1.31": ("v1.31.", "containerd://1.7."),
    }[request.node.callspec.params["lab"]]
    assert info["kubeletVersion"].startswith(kubelet) and info["containerRuntimeVersion"].startswith(runtime)


@pytest.mark.core
def test_pods_read_their_devices_and_see_no_others(lab, agent):
    agent()
    lab.run_pods(
        pod("nitro", {NITRO: 2}),
        pod("sgx", {ENCLAVE: 1}),
        pod("widgets", {"devic.es/widget": 2, "devic.es/notes": 1}),
        pod("plain"),
    )
    expected = {
        "nitro": {"/dev/nitro_enclaves"},
        "sgx": {"/dev/sgx_enclave", "/dev/sgx/enclave"},
        "widgets": {"/dev/widgets/widget0", "/dev/widgets/widget1"},  # spread over both
        "plain": set(),
    }
    for name, paths in expected.items():
        assert special_files(lab, name) == paths
        for path in paths:
            assert lab.shell(name, f"head -c 4 {path} | wc -c") == "4"
    assert lab.shell("widgets", "cat /notes/file; touch /notes/new || echo refused") == "hello\nrefused"
    held = 'hardpoint_device_held{api="device-plugin",container="app",device="sgx-enclave-0"'
    lab.wait(lambda: held in lab.http_get("/metrics"))


def test_a_fifth_enclave_pod_waits_for_a_slot(lab, agent):
    agent()
    lab.run_pods(*(pod(f"enclave-{number}", {NITRO: 1}) for number in range(4)))
    lab.apply(pod("fifth", {NITRO: 1}))
    assert f"Insufficient {NITRO}" in lab.wait_unschedulable("fifth")
    lab.delete_pods("enclave-0")
    lab.wait_running("fifth")


def test_a_removed_device_lowers_allocatable_raises_events_and_recovers(lab, agent):
    agent()
    lab.run_pods(pod("holder", {NITRO: 1}))
    lab.run("rm", "/dev/nitro_enclaves")
    lab.wait_allocatable(NITRO, 0)
    assert lab.node()["status"]["capacity"][NITRO] == "4"

    def events():
        return {(each["involvedObject"]["name"], each["reason"]) for each in lab.get("events")["items"]}

    lab.wait(lambda: {("lab", "DeviceUnhealthy"), ("holder", "DeviceLost")} <= events())
    assert "DeviceLost" in lab.kubectl("describe", "pod", "holder").stdout
    plug(lab, "nitro_enclaves")
    lab.wait_allocatable(NITRO, 4)
    lab.wait(lambda: ("lab", "DeviceHealthy") in events())
    lab.run_pods(pod("later", {NITRO: 1}))


@pytest.mark.core
def test_old_pods_run_on_and_new_ones_start_after_a_kubelet_restart_and_an_agent_kill(lab, agent):
    first = agent()
    lab.run_pods(pod("old", {NITRO: 2}))
    lab.kubelet("restart")
    lab.wait(lambda: (lab.metric("hardpoint_registrations_total", resource=NITRO) or 0) >= 2)
    lab.run_pods(pod("after-restart", {NITRO: 1}))

    first.kill()
    lab.wait_allocatable(NITRO, 0)
    agent()
    lab.run_pods(pod("after-kill", {NITRO: 1}))
    lab.apply(pod("too-many", {NITRO: 1}))
    assert f"Insufficient {NITRO}" in lab.wait_unschedulable("too-many")
    (status,) = lab.get("pod", "old")["status"]["containerStatuses"]
    assert (status["restartCount"], list(status["state"])) == (0, ["running"])
    assert lab.shell("old", "head -c 4 /dev/nitro_enclaves | wc -c") == "4"


def test_a_restarted_container_gets_its_replugged_stick(lab, tmp_path):
    host = SimulatedHost(tmp_path / "host")
    usb = "{usb: [{vendor: 0403, product: 6001, nodes: [{kind: tty, mountPath: /dev/zigbee}]}]}"
    host.write("/c.yaml", f"devices: [{{name: stick, groups: [{usb}]}}]")
    unplug = plug_usb(host, "1-1", "0403:6001", 5, "A1", ["ttyUSB0/tty/ttyUSB0"])
    plug(lab, "ttyUSB0")
    lab.start_agent("--host-root", host.root, "--config", host.path("/c.yaml"))
    lab.run_pods(pod("stick", {"devic.es/stick": 1}, "until [ -e /stop ]; do sleep 0.2; done"))
    assert lab.shell("stick", "stat -c %t:%T /dev/zigbee") == "1:5"

    unplug()
    lab.run("rm", "/dev/ttyUSB0")
    lab.wait_allocatable("devic.es/stick", 0)
    plug(lab, "ttyUSB1", minor=7)
    plug_usb(host, "1-2", "0403:6001", 6, "A1", ["ttyUSB1/tty/ttyUSB1"])
    lab.wait_allocatable("devic.es/stick", 1)
    lab.shell("stick", "touch /stop", check=False)
    lab.wait(lambda: lab.shell("stick", "stat -c %t:%T /dev/zigbee", check=False) == "1:7")
