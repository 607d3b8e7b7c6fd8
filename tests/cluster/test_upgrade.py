"""An upgrade from the released agent, and a rollback to it, while pods hold a stick, a port and a claim."""

import json
import subprocess
import sys

import pytest

from hardpoint.testing import simulate
from tests.cluster import standin_ports
from tests.cluster.lab import IMAGE, NODE, pod
from tests.released.files import restore_attachments
from tests.support import REPO

RELEASE = "502aad4"
NIC, MODEM = "solarflare/smartNIC", "devic.es/modem"
CONFIG = """
onload: {mode: exclusive, pools: [{name: spare, ports: [ens1f1]}]}
devices:
  - {name: modem, usb: "0403:6001:A10KZP45", mountPath: /dev/modem}
  - name: stick
    api: dra
    groups:
      - usb:
          - {vendor: "0403", product: "6001", serial: A50285BI, nodes: [{kind: tty, mountPath: /dev/stick}]}
"""
SET_UP = """link set ens1f0 mtu 9000 alias feed up
address add 203.0.113.1/24 brd + dev ens1f0
address add 2001:db8:f::1/64 dev ens1f0 nodad
route add 10.9.0.0/16 via 203.0.113.2 table 700 metric 5 mtu 1400 src 203.0.113.1
route add 2001:db8:9::/48 via 2001:db8:f::2 metric 7
"""
UNTIL_TERM = "trap exit TERM; sleep 2147483647 & wait"
PING = "ping -c 1 -I 192.0.2.1 192.0.2.254"
HOLDERS = ("modem", "port", "claim")
DRA = "resource.k8s.io/v1"


@pytest.fixture(scope="module")
def sources(lab):
    """The PYTHONPATH of each agent. The release comes from this repository's history."""
    archive = subprocess.run(
        ["git", "-C", REPO, "archive", RELEASE, "src"], stdout=subprocess.PIPE, check=True
    )
    subprocess.run(["tar", "-x", "-C", lab.directory], input=archive.stdout, check=True)
    paths = {"released": str(lab.directory / "src"), "present": str(REPO / "src")}
    for path in paths.values():
        where = lab.run(
            sys.executable, "-c", "import hardpoint; print(hardpoint.__file__)", env={"PYTHONPATH": path}
        )
        assert where.stdout.startswith(path)
    return paths


@pytest.fixture(scope="module")
def host(lab):
    simulated = simulate(lab.directory / "host", "onload", "usb")
    simulated.write("/config.yaml", CONFIG)
    standin_ports.start(lab, simulated)
    lab.run("sh", "-ec", "for name in onload onload_epoll sfc_char ttyUSB0; do mknod /dev/$name c 1 5; done")
    lab.run("mknod", "/dev/ttyUSB1", "c", 1, 7)
    lab.run("ip", "-batch", "-", stdin=SET_UP)
    lab.apply({"apiVersion": DRA, "kind": "DeviceClass", "metadata": {"name": "any"}, "spec": {}})
    return simulated


@pytest.fixture
def start(lab, host, sources):
    started = []

    def start(which):
        flags = "--host-root", host.root, "--config", host.path("/config.yaml")
        started.append(lab.start_agent(*flags, env={"PYTHONPATH": sources[which]}))
        lab.wait(lambda: lab.http_get("/readyz") == "ok\n")
        lab.wait_allocatable(NIC, 1)
        return started[-1]

    yield start
    lab.delete_pods()
    lab.kubectl("delete", "resourceclaims", "--all")
    for agent in started:
        agent.stop()
        assert "Traceback" not in agent.log()


def records(state):
    """Of ports and claims."""
    return [*state.glob("*attachments.json*"), *state.glob("*claims.json*")]


def port_on_node(lab):
    """Everything that a return must put back; None while the port is away."""
    done = lab.run("ip", "-json", "address", "show", "dev", "ens1f0", check=False)
    for link in json.loads(done.stdout or "[]"):
        routes = lab.run("ip", "route", "show", "table", "all", "dev", "ens1f0", "proto", "boot").stdout
        addresses = {
            (each["local"], each["prefixlen"], each.get("broadcast"))
            for each in link["addr_info"]
            if each["scope"] == "global"
        }
        return link["mtu"], link.get("ifalias"), link["operstate"], addresses, sorted(routes.splitlines())
    return None


def port_pod(name):
    return pod(name, {NIC: 1}, f"{PING} || exit; {UNTIL_TERM}", {"sfc-nic-ip": "192.0.2.1/24"})


def claim_and_pod(name, **spec):
    request = {"name": "stick", "exactly": {"deviceClassName": "any"}}
    claim = {
        "apiVersion": DRA,
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": {"devices": {"requests": [request]}},
    }
    app = {
        "name": "app",
        "image": IMAGE,
        "command": ["sh", "-c", UNTIL_TERM],
        "resources": {"claims": [{"name": "stick"}]},
    }
    return claim, pod(
        name, containers=[app], resourceClaims=[{"name": "stick", "resourceClaimName": name}], **spec
    )


def containers(lab):
    statuses = [lab.get("pod", name)["status"]["containerStatuses"][0] for name in HOLDERS]
    return [(each["restartCount"], *each["state"], each["containerID"]) for each in statuses]


def assert_pods_have_their_hardware(lab):
    assert "1 packets received" in lab.shell("port", PING)
    assert lab.shell("claim", "head -c 1 /dev/stick | wc -c") == "1"
    assert lab.shell("modem", "head -c 1 /dev/modem >/dev/null && stat -c %t:%T /dev/modem") == "1:7"
    assert port_on_node(lab) is None


def specs(lab):
    return lab.run("find", "/var/run/cdi", "-name", "dra.*").stdout.split()


def published(lab):
    return [each["spec"]["devices"] for each in lab.get("resourceslices")["items"]]


def double_book(lab, name):
    """Allocates the held device to a second claim, as the scheduler does after a forced deletion."""
    claim, second = claim_and_pod(name, schedulingGates=[{"name": "example.com/wait"}])
    lab.apply(claim, second)
    user = {"resource": "pods", "name": name, "uid": lab.get("pod", name)["metadata"]["uid"]}
    status = {"allocation": lab.get("resourceclaim", "claim")["status"]["allocation"], "reservedFor": [user]}
    lab.kubectl(
        "patch",
        "resourceclaim",
        name,
        "--subresource=status",
        "--type=merge",
        "-p",
        json.dumps({"status": status}),
    )
    lab.kubectl("patch", "pod", name, "--type=merge", "-p", '{"spec": {"schedulingGates": null}}')
    lab.wait(lambda: lab.get("pod", name)["spec"].get("nodeName") == NODE)


@pytest.mark.parametrize(
    ("before", "after"), [("released", "present"), ("present", "released")], ids=["upgrade", "rollback"]
)
def test_pods_keep_their_stick_their_port_and_their_claim(lab, start, before, after):
    state = lab.directory / "hardpoint"
    as_set_up = port_on_node(lab)
    assert [len(each) for each in as_set_up[-2:]] == [2, 2]
    first = start(before)
    lab.apply(pod("modem", {MODEM: 1}, UNTIL_TERM), port_pod("port"), *claim_and_pod("claim"))
    lab.wait_running(*HOLDERS)
    assert_pods_have_their_hardware(lab)
    running, devices, (spec,) = containers(lab), published(lab), specs(lab)

    assert first.stop() == 0
    lab.wait_allocatable(NIC, 0)
    lab.run("rm", spec)  # so that only the stored claim can bring it back
    start(after)
    lab.wait(lambda: specs(lab) == [spec])
    assert (containers(lab), published(lab)) == (running, devices)
    assert_pods_have_their_hardware(lab)

    rival = f"claim-of-{after}"
    lab.apply(port_pod("second-port"), pod("second-modem", {MODEM: 1}))
    double_book(lab, rival)
    assert f"Insufficient {NIC}" in lab.wait_unschedulable("second-port")
    assert f"Insufficient {MODEM}" in lab.wait_unschedulable("second-modem")
    lab.wait(
        lambda: "default/claim" in lab.kubectl("events", "--for", f"pod/{rival}", "--types=Warning").stdout
    )
    assert (lab.get("pod", rival)["status"]["phase"], specs(lab)) == ("Pending", [spec])
    lab.delete_pods("second-port", "second-modem", rival)

    for name in HOLDERS:
        lab.shell(name, "kill 1", check=False)
    lab.wait(lambda: {each[:2] for each in containers(lab)} == {(1, "running")})
    assert_pods_have_their_hardware(lab)

    lab.delete_pods()
    lab.wait(lambda: port_on_node(lab) == as_set_up)
    lab.wait(lambda: not specs(lab) and not records(state))


def test_a_port_is_put_back_from_the_file_that_the_first_release_wrote(lab, start):
    """Its pod ended while no agent ran, so the kernel has handed the port back bare, under another name."""
    as_set_up = port_on_node(lab)
    bare = "link set ens1f0 down\naddress flush dev ens1f0\nlink set ens1f0 name dev7 mtu 1500 alias none"
    lab.run("ip", "-batch", "-", stdin=bare)
    restore_attachments(lab.directory / "hardpoint")
    start("present")
    lab.wait(lambda: port_on_node(lab) == as_set_up)
    lab.wait(lambda: not records(lab.directory / "hardpoint"))
