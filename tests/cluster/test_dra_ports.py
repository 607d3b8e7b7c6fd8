"""Whole ports through DRA, with the real kubelet and containerd's NRI. The ports are veth links."""

import json
import sys
from pathlib import Path

import pytest

from hardpoint.testing import simulate
from tests.cluster import standin_ports
from tests.cluster.examples import as_written, with_pods
from tests.cluster.lab import IMAGE, NODE, pod
from tests.support import REPO

pytestmark = pytest.mark.core(dra=True)

EXAMPLES = REPO / "examples/onload"
FEED, OTHER = "feed.solarflare", "onload-port.dra.hardpoint"
# Each start leaves a line on the node, so one without the port cannot be missed.
PROBE = "(ping -c 1 -W 3 10.9.0.1 >/dev/null && echo reached || echo missed) >>/starts/$HOSTNAME; sleep 1d"
ROUTED = {"addresses": ["192.0.2.8/24"], "routes": [{"dst": "10.9.0.0/16", "gw": "192.0.2.254"}]}


def example(name):
    return with_pods(as_written(f"onload/dra-{name}.yaml"))


def config(**keys):
    parameters = {"apiVersion": "dra.hardpoint/v1", "kind": "PortConfig", **keys}
    return [{"opaque": {"driver": "dra.hardpoint", "parameters": parameters}}]


def claim(name, device_class, /, **keys):
    devices = {"requests": [{"name": "port", "exactly": {"deviceClassName": device_class}}]}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": {"devices": devices | {"config": config(**keys)}},
    }


class Node:
    def __init__(self, lab):
        self.lab, self.fuse = lab, lab.directory / "fuse"
        self.host = simulate(lab.directory / "host", "onload")
        standin_ports.start(lab, self.host)
        lab.run("sh", "-ec", "for name in onload onload_epoll sfc_char; do mknod /dev/$name c 1 5; done")
        lab.run("ip", "link", "set", "ens1f0", "up")  # a port that is down has no speed
        classes = example("classes")
        classes[0]["spec"]["config"] = config(name="class0", mtu=1400)
        lab.apply(*classes)
        self.start()

    def start(self):
        lab = self.lab
        self.agent = lab.start(
            *(sys.executable, Path(__file__).with_name("dying_agent.py"), self.fuse),
            *("--kubeconfig", lab.kubeconfig, "--node-name", NODE, "--listen", "127.0.0.1:8080"),
            *("--state-dir", lab.directory / "hardpoint", "--host-root", self.host.root),
            *("--config", EXAMPLES / "dra-config.yaml"),
        )
        lab.wait(lambda: lab.http_get("/readyz") == "ok\n")

    def pod(self, name, *claims, **spec):
        made = pod(name, command=PROBE, **spec)
        starts = {"path": str(self.lab.directory / "starts"), "type": "DirectoryOrCreate"}
        made["spec"]["volumes"] = [{"name": "starts", "hostPath": starts}]
        made["spec"]["resourceClaims"] = [{"name": each, "resourceClaimName": each} for each in claims]
        made["spec"]["containers"][0] |= {
            "resources": {"claims": [{"name": each} for each in claims]},
            "volumeMounts": [{"name": "starts", "mountPath": "/starts"}],
        }
        return made

    def cable(self, state):
        far = self.host.path(standin_ports.FAR_NAMESPACE).read_text().strip()
        self.lab.run("nsenter", f"--net={far}", "ip", "link", "set", "far0", state)

    def starts(self, name):
        path = self.lab.directory / "starts" / name
        return path.read_text().split() if path.exists() else []

    def until_event(self, name, *texts):
        """With any of these."""

        def told():
            events = str(self.lab.get("events", f"--field-selector=involvedObject.name={name}"))
            return any(text in events for text in texts)

        self.lab.wait(told)

    def records(self):
        path = self.lab.directory / "hardpoint/attachments.json"
        return json.loads(self.lab.run("cat", path, check=False).stdout or "{}").get("records", {})

    def until_returned(self):
        self.lab.wait(lambda: not self.records())
        links = json.loads(self.lab.run("ip", "-json", "link").stdout)
        assert {each["ifname"]: each["mtu"] for each in links}.items() >= {("ens1f0", 1500), ("ens1f1", 1500)}


@pytest.fixture(scope="module")
def node(lab):
    return Node(lab)


def test_the_example_has_its_network_before_any_container(lab, node):
    template, app = example("pod")
    app["spec"]["containers"][0]["image"] = IMAGE
    app["spec"] |= {"terminationGracePeriodSeconds": 1, "restartPolicy": "Never"}
    lab.apply(template, app)
    lab.wait(lambda: "1 packets received" in lab.kubectl("logs", "onload-dra", check=False).stdout)
    seen = lab.shell(
        "onload-dra", "echo $NETDEVICE_SOLARFLARE_FEED /dev/onload*; cat /sys/class/net/feed0/mtu"
    )
    assert seen == "feed0 /dev/onload /dev/onload_epoll\n1400"  # the claim's name, and the class's MTU

    (published,) = lab.get("resourceslices")["items"]
    feed = next(each for each in published["spec"]["devices"] if "pool" in each["attributes"])
    attributes = {name: next(iter(value.values())) for name, value in feed["attributes"].items()}
    assert attributes.keys() >= {"linkSpeedMbps", "numaNode", "resource.kubernetes.io/pcieRoot"}
    assert [attributes[name] for name in ("pciAddress", "interface", "pool")] == [
        "0000:3b:00.0",
        "ens1f0",
        "feed",
    ]
    expected = {"interfaceName": "feed0", "hardwareAddress": attributes["mac"], "ips": ["192.0.2.7/24"]}

    def network_data():
        return [
            each.get("networkData")
            for each in lab.get("resourceclaims")["items"][0]["status"].get("devices", ())
        ]

    lab.wait(lambda: expected in network_data())
    lab.delete_pods()
    node.until_returned()


def test_refusals_reach_the_pod_after_containerd_has_restarted(lab, node):
    lab.restart_containerd()
    lab.apply(
        *(claim("bad", OTHER, mtu=7), node.pod("bad", "bad")),
        *(claim("on-host", FEED), node.pod("on-host", "on-host", hostNetwork=True)),
    )
    node.until_event("bad", "`$.mtu`")
    lab.delete_pods("bad")  # the next claim needs its port
    lab.apply(claim("greedy", OTHER, keep=True), node.pod("greedy", "greedy"))
    node.until_event("greedy", "add keep to claimsMaySet")
    node.until_event("on-host", "remove hostNetwork")  # only NRI can say this there
    lab.delete_pods()
    assert node.starts(NODE) == node.starts("bad") == []


def test_the_successor_of_a_force_deleted_pod_needs_no_second_prepare(lab, node):
    """After a refusal, the kubelet would wait a minute or more."""
    lab.apply(claim("old", FEED, **ROUTED), node.pod("old", "old"))
    lab.wait(lambda: node.starts("old"))
    lab.apply(claim("new", FEED, **ROUTED), node.pod("new", "new"))
    lab.kubectl("delete", "pod", "old", "--force", "--grace-period=0")
    lab.wait(lambda: node.starts("new") == ["reached"])
    assert "FailedPrepare" not in lab.kubectl("events", "--for", "pod/new").stdout
    lab.delete_pods()
    node.until_returned()


def test_no_container_starts_without_its_ports(lab, node):
    """The agent dies during the call. It dies again after it, and so before that of the next sandbox."""
    node.fuse.write_text("4")  # two claims' records, a port's, and the first change to a link
    lab.apply(
        claim("feed", FEED, **ROUTED), claim("orders", OTHER, name="orders0"), node.pod("a", "feed", "orders")
    )
    node.until_event("a", "unresolvable CDI devices")
    assert not node.agent.running
    assert {each["complete"] for each in node.records().values()} == {False}
    node.start()
    lab.wait(lambda: node.starts("a"))
    lab.shell("a", "ip link show orders0")

    node.agent.kill()
    lab.shell("a", "ping -c 1 10.9.0.1")
    (sandbox,) = {each["attachment"]["sandbox"]["id"] for each in node.records().values()}
    lab.run("ctr", "-n", "k8s.io", "task", "kill", "-s", "KILL", sandbox)
    node.until_event("a", "/run/hardpoint/sandbox-")
    node.start()

    # A second pod with the same claim gets no prepare of its own.
    lab.wait(lambda: len(node.starts("a")) == 2)
    lab.apply(node.pod("b", "feed"))
    # Its sandbox is refused if the agent has heard of the pod by then, and otherwise its container.
    node.until_event("b", "is still in pod default/a", "is in another pod")

    # A pulled cable undoes nothing that the pod has set up.
    netns = node.records()["0000:3b:00.0"]["attachment"]["sandbox"]["netns"]
    lab.run("nsenter", f"--net={netns}", "ip", "link", "set", "class0", "mtu", 1300)
    node.cable("down")
    lab.wait(lambda: "has no carrier in pod" in str(lab.report()))
    lab.wait(lambda: lab.run("sh", "-c", "grep -q class0 /var/run/cdi/*", check=False).returncode == 0)
    assert lab.shell("a", "cat /sys/class/net/class0/mtu") == "1300"
    node.cable("up")

    lab.delete_pods("a")  # after a forced deletion, the kubelet may unprepare the claim that b still has
    lab.wait(lambda: node.starts("b"))
    assert (node.starts("a"), node.starts("b")) == (["reached"] * 2, ["reached"])
    lab.delete_pods()
    node.until_returned()
    assert not any("Traceback" in each.log() for each in lab.processes)
