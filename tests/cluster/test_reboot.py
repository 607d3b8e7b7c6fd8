"""What a reboot does to pods that hold devices. A late API server decides the systemd unit's race."""

import json
import sys

from tests.cluster.charts import render
from tests.cluster.lab import IMAGE, pod
from tests.cluster.sticks import TTY, Sticks, path, usb

GATES = "DRAExtendedResource=true"
# How doctor finds that out. Doctor itself needs agents in pods.
HAS_FEATURE = """
import asyncio
from hardpoint.cli.doctor.reboots import has_extended_resources
from hardpoint.clients.kube import Client
print(asyncio.run(has_extended_resources(Client.connect(None))))
"""


def outcomes(lab, restarts):
    """By pod: `runs` after that many restarts, or why it failed. None while one is undecided."""
    found = {}
    for each in lab.get("pods")["items"]:
        status = each["status"]
        runs = any(c["ready"] and c["restartCount"] == restarts for c in status.get("containerStatuses", ()))
        found[each["metadata"]["name"]] = status.get("reason") or (runs and "runs")
    return found if all(found.values()) else None


def test_a_plain_limit_survives_a_reboot_only_through_extended_resources(lab):
    """The agent comes after the kubelet, as one in a pod does. Both pods ask in their limits."""
    sticks = Sticks(lab, "extended")
    sticks.plug(0, "6001", "A", (60, 0))
    devices = [
        {"name": "stick", "usb": "0403:6001", "mountPath": "/dev/stick", "api": "dra"},
        {"name": "zero", "path": "/dev/zero"},
    ]
    sticks.config.write_text(json.dumps({"devices": devices}))
    chart = render({"config": {"devices": devices}, "dra": {"extendedResources": True}}).values()
    lab.apply(*(made for made in chart if made["kind"] == "DeviceClass" and "stick" in str(made)))
    sticks.start_agent()
    lab.run_pods(pod("dra", {"devic.es/stick": 1}), pod("plugin", {"devic.es/zero": 1}))
    uid = lab.get("pod", "dra")["metadata"]["uid"]
    assert lab.run(sys.executable, "-c", HAS_FEATURE).stdout == "True\n"

    sticks.agent.kill()
    lab.power("off")
    sticks.unplug(0)
    sticks.plug(1, "6001", "A", (60, 1))
    lab.power("on")
    lab.wait(lambda: lab.get("pod", "plugin")["status"]["phase"] == "Failed")
    sticks.start_agent()
    assert lab.wait(lambda: outcomes(lab, 1), 240) == {"dra": "runs", "plugin": "UnexpectedAdmissionError"}
    assert lab.get("pod", "dra")["metadata"]["uid"] == uid
    assert lab.shell("dra", "stat -c %T /dev/stick") == "1"
    sticks.clear()


def test_a_container_that_is_not_running_needs_the_agent_to_register_first(lab):
    sticks = Sticks(lab)
    sticks.plug(0, "6001", "A", (60, 0))
    entries = {"stick": usb("6001", nodes=TTY), "zero": path("/dev/zero")}
    sticks.configure("device-plugin", entries, owner="container")
    sticks.start_agent()
    zero = {"devic.es/zero": 1}
    init = {"name": "init", "image": IMAGE, "command": ["true"], "resources": {"limits": zero}}
    lab.run_pods(
        pod("plain", {"devic.es/stick": 1}, securityContext={"runAsUser": 1000}),
        pod("with-init", zero, initContainers=[init]),
    )

    sticks.agent.kill()
    lab.kubelet("restart")
    lab.wait(lambda: lab.get("pod", "with-init")["status"]["phase"] == "Failed")
    assert lab.wait(lambda: outcomes(lab, 0)) == {"plain": "runs", "with-init": "UnexpectedAdmissionError"}

    lab.power("off")
    sticks.unplug(0)
    sticks.plug(1, "6001", "A", (60, 1))
    api_server = (lab.state / "kube-apiserver.pid").read_text().strip()
    lab.run("kill", "-STOP", api_server)
    agent = lab.start_agent("--host-root", sticks.host.root, "--config", sticks.config)
    lab.wait(lambda: "waiting for the kubelet" in lab.http_get("/readyz"))
    lab.power("on")
    lab.wait(lambda: lab.http_get("/readyz") == "ok\n")
    lab.run("kill", "-CONT", api_server)
    assert lab.wait(lambda: outcomes(lab, 1))["plain"] == "runs"
    assert lab.shell("plain", "stat -c '%u %T' /dev/stick") == "1000 1"
    assert "Traceback" not in agent.log()
