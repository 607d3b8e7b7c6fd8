"""The plugin under real kubectl, with two agents in `compat` mode, on an API server that has GKE's rule.

The agents are processes on the node. Host-network pods with their arguments stand where their pods would.
"""

import json
import sys
from pathlib import Path

import pytest

from tests.cluster.charts import CHART
from tests.cluster.lab import NODE, NODE_IP, pod
from tests.cluster.sticks import Sticks, path
from tests.doctor.cluster import ON_THE_HOST
from tests.support import HARDPOINT

ADMISSION = Path(__file__).with_name("limited-priorities.yaml")
NITRO, SERIAL = "aws.ec2.nitro/nitro_enclaves", "devic.es/serial"
STICK = "/dev/ttyUSB0, Sonoff Zigbee 3.0 at port 1-1"


@pytest.fixture(scope="module")
def sticks(lab):
    sticks = Sticks(lab)
    sticks.plug(0, "6001", "A")
    sticks.host.write("/sys/devices/pci0000:00/0000:00:14.0/usb1/1-1/product", "Sonoff Zigbee 3.0")
    lab.run("mknod", "/dev/nitro_enclaves", "c", 1, 5)
    device = json.dumps({"name": "serial", "groups": [path("/dev/ttyUSB*")]})
    for name, args in {
        "generic": ["--device", device, "--listen", f"{NODE_IP}:8081"],
        "nitro": [f"-listen={NODE_IP}:8082"],
    }.items():
        env = {"HARDPOINT_HOST_ROOT": str(sticks.host.root), "HARDPOINT_STATE_DIR": str(lab.directory / name)}
        env |= {"HARDPOINT_KUBECONFIG": str(lab.kubeconfig), "NODE_NAME": NODE}
        lab.start(*HARDPOINT, "compat", name, *args, env=env)
        stand_in = pod(name, command="sleep 3600", hostNetwork=True, volumes=ON_THE_HOST)
        stand_in["spec"]["containers"][0]["args"] = ["hardpoint", "compat", name, *args]
        lab.apply(stand_in)
    lab.kubectl("create", "namespace", "home")
    holder = pod("zigbee", {SERIAL: 1})
    holder["metadata"]["namespace"] = "home"
    lab.wait_allocatable(SERIAL, 1)
    lab.wait(lambda: lab.apply(holder, check=False).returncode == 0)  # once it has a service account
    lab.wait_running("generic", "nitro")
    lab.kubectl("-n", "home", "wait", "--for=condition=Ready", "--timeout=150s", "pod/zigbee")
    lab.wait_allocatable(NITRO, 4)
    return sticks


def kubectl(lab, *words, check=True):
    env = {"PATH": f"{Path(sys.executable).parent}:{lab.environment['PATH']}"}
    done = lab.kubectl(*words, env=env, check=check)
    print(f"$ kubectl {' '.join(words)}\n{done.stdout}{done.stderr}")
    assert "Traceback" not in done.stderr
    return done.stdout


def completed(lab, *words):
    """As each shell's script asks. On a busy machine, completion may give up on the cluster."""

    def ask():
        *candidates, directive = kubectl(lab, "__complete", "hardpoint", *words).splitlines()
        assert directive == ":4"  # and no file names
        return [candidate.partition("\t")[0] for candidate in candidates]

    return lab.wait(ask)


def test_status_and_doctor_see_both_agents(lab, sticks):
    rows = kubectl(lab, "hardpoint", "--context", "lab", "status").splitlines()
    assert [STICK in row for row in rows if "home/zigbee (app)" in row] == [True]
    assert any("/dev/nitro_enclaves" in row for row in rows)
    assert f"app holds {STICK} on lab" in kubectl(lab, "hardpoint", "-n", "home", "doctor", "--pod", "zigbee")


def test_completion(lab, sticks):
    assert completed(lab, "unc") == ["uncordon"]
    assert completed(lab, "status", "--context", "") == ["lab"]
    assert completed(lab, "status", "--resource", "ser") == ["serial"]
    assert completed(lab, "doctor", "-n", "home", "--pod", "") == ["zigbee"]
    assert completed(lab, "cordon", "") == [NODE]
    assert completed(lab, "cordon", NODE, "/dev/tty") == ["/dev/ttyUSB0"]


def test_a_cordon_and_then_a_lost_stick(lab, sticks):
    kubectl(lab, "hardpoint", "cordon", NODE, "/dev/nitro_enclaves", "--reason", "repair")
    assert completed(lab, "uncordon", NODE, "") == ["/dev/nitro_enclaves"]
    sticks.unplug(0)
    lab.wait(lambda: f"{SERIAL}: {STICK}, is gone" in lab.kubectl("get", "events", "-n", "home").stdout)
    lab.wait(lambda: f"1 device unhealthy ({STICK})" in lab.kubectl("get", "events").stdout)

    def states():
        shown = json.loads(kubectl(lab, "hardpoint", "status", "--node", NODE, "--trouble", "-o", "json"))
        assert shown["warnings"] == []
        devices = (device for each in shown["nodes"][0]["resources"] for device in each["devices"])
        return {each["name"]: each["condition"] for each in devices}

    lab.wait(lambda: states() == {"/dev/nitro_enclaves": "cordoned", STICK: "lost"})
    assert "uncordoned" in kubectl(lab, "hardpoint", "uncordon", NODE, "/dev/nitro_enclaves")


def test_the_chart_has_pods_under_gkes_rule_only_with_its_values(lab):
    def install(*flags):
        lab.run("helm", "upgrade", "-i", "hardpoint", CHART, "-n", "hardpoint", "--create-namespace", *flags)

    def classes():
        return {each["spec"]["priorityClassName"] for each in lab.get("pods", "-n", "hardpoint")["items"]}

    lab.delete_pods()
    absent = "--set", "image.pullPolicy=Never"  # admission is all that is tried here
    install(*absent)
    lab.wait(lambda: "Set the chart's priorityQuota" in kubectl(lab, "hardpoint", "doctor", check=False))
    assert classes() == set()
    install(*absent, "-f", CHART / "distributions" / "gke.yaml")
    lab.wait(lambda: classes() == {"system-node-critical", "system-cluster-critical"})
