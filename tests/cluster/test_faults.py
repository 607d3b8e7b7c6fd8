"""Faults that need root or the real kubelet. The rest are in tests/soak; `--soak` runs the long form."""

import os
import re
import signal
import subprocess
import time

import pytest

from hardpoint.testing import simulate
from tests.cluster import standin_ports
from tests.cluster.dra_node import example
from tests.cluster.lab import NODE, pod
from tests.soak.conftest import soak, widgets  # noqa: F401
from tests.soak.support import COUNTING_AGENT, WIDGET, WIDGETS, Usage
from tests.support import HARDPOINT, eventually, wait_for

# ruff: noqa: F811 (the imported fixtures)

NIC = "solarflare/smartNIC"
STATE = "/run/state"  # a tmpfs in the node's own mount namespace
CONFIG = f"{WIDGETS}\nnitro: {{api: dra}}\nonload: {{mode: exclusive}}"


@pytest.fixture(scope="module")
def hardware(lab):
    """The agent scans a simulated host, and the runtime finds real nodes at the same paths."""
    host = simulate(lab.directory / "host", "nitro", "sgx", "onload")
    host.write("/config.yaml", CONFIG)
    standin_ports.start(lab, host)
    for name in ("widget0", "widget1"):
        host.plug(f"/dev/{name}")
    names = "nitro_enclaves onload onload_epoll sfc_char"
    lab.run("sh", "-ec", f"for name in {names}; do mknod /dev/$name c 1 5; done")
    lab.run("sh", "-ec", "mknod /dev/widget0 c 1 8; mknod /dev/widget1 c 1 9")
    lab.run("sh", "-ec", f"mkdir {STATE}; mount -t tmpfs -o size=64k tmpfs {STATE}")
    lab.apply(*example("deviceclasses"))
    return host


@pytest.fixture
def start(lab, hardware):
    agents = []

    def ready_agent(port=8080):
        flags = [
            "--host-root",
            hardware.root,
            "--config",
            hardware.path("/config.yaml"),
            "--state-dir",
            STATE,
        ]
        access = ["--kubeconfig", lab.kubeconfig, "--node-name", NODE, "--listen", f"127.0.0.1:{port}"]
        agents.append(lab.start(*COUNTING_AGENT, *flags, *access))
        lab.wait(lambda: lab.http_get("/readyz", port) == "ok\n")
        lab.wait_allocatable(WIDGET, 2)
        return agents[-1]

    yield ready_agent
    lab.delete_pods()
    for agent in agents:
        agent.stop()
        assert "Traceback" not in agent.log()


def widget_of(lab, name):
    return lab.shell(name, "ls /dev/widget*")


def check_the_kubelet_listens(lab, hardware):
    """The Node's figure may be an old one, so make it move."""
    hardware.plug("/dev/widget2")
    lab.wait_allocatable(WIDGET, 3)
    hardware.remove("/dev/widget2")
    lab.wait_allocatable(WIDGET, 2)


def check_the_other_widget_is_free(lab):
    lab.run_pods(pod("second", {WIDGET: 1}))
    assert {widget_of(lab, "holder"), widget_of(lab, "second")} == {"/dev/widget0", "/dev/widget1"}
    assert lab.get("pod", "holder")["status"]["containerStatuses"][0]["restartCount"] == 0
    lab.delete_pods("second")


@pytest.mark.timeout(3600)
def test_kubelet_restarts_leak_nothing(soak, lab, hardware, start):
    agent = start()
    lab.run_pods(pod("holder", {WIDGET: 1}))

    def registrations():
        return lab.metric("hardpoint_registrations_total", resource=WIDGET) or 0

    def counts():
        return re.findall(r"^counted (\d+) tasks", agent.log(), re.MULTILINE)

    def restart():
        earlier = registrations()
        lab.kubelet("restart")
        wait_for(lambda: registrations() > earlier, timeout=120, poll=0.1)
        listening = (lab.state / "root/var/lib/kubelet/device-plugins/kubelet.sock").stat().st_mtime
        soak.slowest = max(soak.slowest or 0, time.time() - listening)
        check_the_kubelet_listens(lab, hardware)
        lab.wait(lambda: lab.http_get("/readyz") == "ok\n" and lab.get("resourceslices")["items"])

    def tasks():
        earlier = len(counts())
        os.kill(agent.pid, signal.SIGUSR1)
        return int(lab.wait(lambda: counts()[earlier:])[0])

    restart()
    tasks_before, before = tasks(), Usage.of(agent.pid)
    for _ in range(soak.pick(1, 20)):
        restart()
    lab.wait(lambda: tasks() <= tasks_before + 2 and Usage.of(agent.pid).is_flat_since(before))
    soak.figures = [f"{before}, {tasks_before} tasks; then {Usage.of(agent.pid)}, {tasks()}"]
    check_the_other_widget_is_free(lab)


@pytest.mark.timeout(3600)
def test_either_of_two_overlapping_agents_may_leave(soak, lab, hardware, start):
    agents = [start()]
    lab.run_pods(pod("holder", {WIDGET: 1}))
    rounds = [(0, signal.SIGTERM), (1, signal.SIGKILL), (0, signal.SIGKILL), (1, signal.SIGTERM)]
    for port, (leaver, how) in enumerate(soak.pick(rounds[:2], rounds * 2), 8081):
        agents.append(start(port))
        agents.pop(leaver).stop(how)
        check_the_kubelet_listens(lab, hardware)
    check_the_other_widget_is_free(lab)
    lab.apply(*example("nitro"))
    lab.wait_running("nitro")


@pytest.mark.parametrize(
    ("spoil", "mend", "cause"),
    [
        (f"! cat /dev/zero >{STATE}/filler", f"rm {STATE}/filler", "No space left on device"),
        (f"mount -o remount,ro {STATE}", f"mount -o remount,rw {STATE}", "Read-only file system"),
    ],
    ids=["full", "read-only"],
)
def test_what_cannot_be_recorded_waits_and_a_port_returns_all_the_same(
    lab, hardware, start, spoil, mend, cause
):
    def port_is_on_the_node():
        return lab.run("ip", "link", "show", "ens1f0", check=False).returncode == 0

    def told():
        events = lab.get("events")["items"]
        return {each["involvedObject"]["name"] for each in events if cause in each.get("message", "")}

    def mend_it():
        lab.run("sh", "-c", mend)
        # Any change makes the kubelet try again now, rather than in over a minute.
        lab.kubectl("annotate", "pods", "--all", "--overwrite", f"mended={time.time()}", check=False)

    lab.run("sh", "-c", spoil)
    agent = start()
    lab.apply(
        pod("port", {NIC: 2}, annotations={"sfc-nic-ip": "192.0.2.1/24, 198.51.100.1/24"}), *example("nitro")
    )
    lab.run_pods(pod("holder", {WIDGET: 1}))
    lab.wait(lambda: told() >= {"port", "nitro"})
    assert port_is_on_the_node()
    assert not lab.run("find", "/var/run/cdi", "-name", "dra.*", check=False).stdout

    mend_it()
    lab.wait_running("port", "nitro")
    assert not port_is_on_the_node()

    lab.run("sh", "-c", spoil)
    lab.kubectl("delete", "pod", "port", "nitro", "--wait=false")
    lab.wait(port_is_on_the_node)
    assert agent.running
    mend_it()
    lab.delete_pods()
    lab.wait(
        lambda: (
            set(lab.run("ls", "-A", STATE).stdout.split())
            <= {"baselines.json", "hardware.json", "last-config.json"}
        )
    )
    lab.wait_allocatable(NIC, 2)


def test_a_recreated_node_gets_its_devices_and_slices_back(lab, hardware, start):
    def owners():
        return {each["metadata"]["ownerReferences"][0]["uid"] for each in lab.get("resourceslices")["items"]}

    start()
    lab.kubectl("delete", "node", NODE)
    lab.wait(lambda: not owners())
    lab.kubelet("restart")
    lab.wait(lambda: lab.kubectl("get", "node", NODE, check=False).returncode == 0)
    lab.wait(lambda: owners() == {lab.node()["metadata"]["uid"]})
    lab.wait_allocatable("sgx.intel.com/epc", 98566144)
    lab.apply(pod("holder", {WIDGET: 1}), *example("nitro"))
    lab.wait_running("holder", "nitro")


def has_inotify_watches(pid):
    return subprocess.run(["grep", "-rqs", "^inotify wd:", f"/proc/{pid}/fdinfo"]).returncode == 0


@pytest.mark.parametrize("limit", ["watches", "instances"])
async def test_with_no_inotify_left_it_polls_until_there_is(soak, kubelet, start_agent, widgets, limit):
    setting = f"/proc/sys/user/max_inotify_{limit}"  # each user namespace has its own
    alone = ["unshare", "--user", "--map-root-user", "sh", "-ec", f'echo 0 >{setting}; exec "$@"', "sh"]
    agent = await start_agent(
        "--rescan-interval", "3600", config=WIDGETS, command=[*alone, *HARDPOINT, "agent"]
    )
    await kubelet.until_allocatable(WIDGET, 4)
    for step in range(soak.pick(2, 30)):
        widgets.toggle(soak.random.randrange(1, 8))
        if step % 2:
            await kubelet.restart()
            widgets.note_new_kubelet()
        await soak.calm(widgets.are_advertised)
        await widgets.change_holders()
    assert agent.log().count(f"fs.inotify.max_user_{limit}") == 1

    inside = ["nsenter", "--user", "--target", str(agent.process.pid)]
    subprocess.run([*inside, "sh", "-c", f"echo 1000 >{setting}"], check=True)
    await eventually(lambda: has_inotify_watches(agent.process.pid))
    widgets.toggle(0)
    await soak.calm(widgets.are_advertised)
