"""Real pods get Onload and its ports from a real kubelet and containerd. The ports are veth links."""

import json
import sys

import pytest
import yaml

from hardpoint.testing import simulate
from hardpoint.testing.onload_host import BRIDGE
from tests import multicast
from tests.cluster import standin_ports
from tests.cluster.examples import as_written, with_pods
from tests.cluster.lab import IMAGE, STUBBORN, pod
from tests.support import REPO

pytestmark = pytest.mark.shared_cluster

EXAMPLES = REPO / "examples/onload"
NIC, ORDERS, SHARED = "solarflare/smartNIC", "solarflare/orders", "amd.com/onload"
PORT = "0000:3b:00.0"
ADDRESS = {"sfc-nic-ip": "192.0.2.1/24"}
PING = "ping -c 1 -I 192.0.2.1 192.0.2.254"
AS_SET_UP = {"mtu": 9000, "up": True, "addresses": ["203.0.113.1"]}


def example(name):
    """Its objects, the last of which is a pod, with the lab's image."""
    objects = with_pods(as_written(f"onload/{name}-pod.yaml"))
    objects[-1]["spec"]["containers"][0]["image"] = IMAGE
    objects[-1]["spec"] |= {"terminationGracePeriodSeconds": 1, "restartPolicy": "Never"}
    return objects


def on_node(lab, name="ens1f0"):
    """The port's settings; None while the node has no such link."""
    done = lab.run("ip", "-json", "address", "show", "dev", name, check=False)
    for link in json.loads(done.stdout or "[]"):
        addresses = [each["local"] for each in link["addr_info"] if each["scope"] == "global"]
        return {"mtu": link["mtu"], "up": "UP" in link["flags"], "addresses": addresses}
    return None


def pings(lab, name, count=1):
    lab.wait(lambda: lab.kubectl("logs", name).stdout.count("1 packets received") == count)


def unhealthy_events(lab):
    events = lab.get("events", "--field-selector", "reason=DeviceUnhealthy")["items"]
    return {event["metadata"]["name"]: event.get("count") for event in events}


@pytest.fixture(scope="module")
def host(lab):
    simulated = simulate(lab.directory / "host", "onload")
    standin_ports.start(lab, simulated)
    for name in ("onload", "onload_epoll", "sfc_char"):
        lab.run("mknod", f"/dev/{name}", "c", 1, 5)
    lab.run("sh", "-c", "ip link set ens1f0 mtu 9000 up && ip address add 203.0.113.1/24 dev ens1f0")
    return simulated


@pytest.fixture
def agent(lab, host):
    started = []

    def start(mode="exclusive", config=None):
        config = config or EXAMPLES / f"{mode}-config.yaml"
        started.append(lab.start_agent("--host-root", host.root, "--config", config))
        lab.wait(lambda: lab.http_get("/readyz") == "ok\n")
        ready = {"exclusive": (NIC, 1), "pools": (ORDERS, 1), "multus": (NIC, 2), "shared": (SHARED, 100)}
        lab.wait_allocatable(*ready[mode])
        return started[-1]

    yield start
    lab.delete_pods()
    lab.wait(lambda: not (lab.directory / "hardpoint/attachments.json").exists())
    for process in started:
        process.stop()


@pytest.mark.core
def test_the_first_command_pings_and_the_port_outlasts_a_rename_a_restart_and_its_pod(lab, agent):
    agent()
    lab.run_pods(*example("exclusive"))
    pings(lab, "onload-exclusive")
    assert on_node(lab) is None
    given = lab.shell("onload-exclusive", "echo $PCIDEVICE_SOLARFLARE_SMARTNIC /dev/onload* /dev/sfc_*")
    assert given == f"{PORT} /dev/onload /dev/onload_epoll /dev/sfc_char"

    # The second pod waits for the same port. Its init container has it first.
    second = pod("second", {NIC: 1}, f"{PING} && until [ -e /stop ]; do sleep 0.2; done", ADDRESS)
    (app,) = second["spec"]["containers"]
    app["securityContext"] = {"capabilities": {"add": ["NET_ADMIN"]}}
    second["spec"]["initContainers"] = [app | {"name": "init", "command": PING.split()}]
    lab.apply(second)
    assert f"Insufficient {NIC}" in lab.wait_unschedulable("second")
    lab.delete_pods("onload-exclusive")
    lab.wait_running("second")
    pings(lab, "second")

    lab.shell("second", "ip link set ens1f0 down && ip link set ens1f0 name fast0 mtu 1400")
    lab.shell("second", "touch /stop", check=False)
    lab.wait(lambda: lab.get("pod", "second")["status"]["containerStatuses"][0]["restartCount"] == 1)
    lab.wait_running("second")
    pings(lab, "second")
    assert "192.0.2.1/24" in lab.shell("second", "ip address show fast0")
    lab.delete_pods("second")
    lab.wait(lambda: on_node(lab) == AS_SET_UP)


def test_the_feed_handler_reaches_a_far_host_and_receives_its_feed(lab, host, agent):
    config = yaml.safe_load((EXAMPLES / "feed-handler-config.yaml").read_text())
    feed, orders = (pool["network"] for pool in config["onload"]["pools"])
    feed["ipam"]["dataDir"] = str(leases := lab.directory / "leases")
    host.write("/config.yaml", json.dumps(config | {"cniBinDir": "/usr/lib/cni"}))
    clock = f"{BRIDGE}/{PORT}/ptp"
    host.directory(f"{clock}/ptp3")
    host.plug("/dev/ptp3")
    lab.run("mknod", "/dev/ptp3", "c", 1, 5)
    agent("pools", host.path("/config.yaml"))

    (manifest,) = example("feed-handler")
    (app,) = manifest["spec"]["containers"]
    limits = {name: 1 for name in app["resources"]["limits"] if "/" in name}  # the lab has no huge pages
    first = f"ping -c 1 {standin_ports.FAR_HOST}; sleep 1000"
    lab.run_pods(pod("feed", limits, first, manifest["metadata"]["annotations"]))
    pings(lab, "feed")
    shown = "echo $NETDEVICE_SOLARFLARE_FEED $NETDEVICE_SOLARFLARE_ORDERS $PTPDEVICE_SOLARFLARE_FEED"
    shown += "; head -c 1 $PTPDEVICE_SOLARFLARE_FEED | wc -c; cat /sys/class/net/feed0/mtu"
    assert lab.shell("feed", shown) == "feed0 orders0 /dev/ptp3\n1\n9000"
    assert " dev eth0" in lab.shell("feed", "ip route get 203.0.113.9")
    assert f"via {orders['routes'][0]['gw']} dev orders0" in lab.shell("feed", "ip route get 10.9.0.1")

    (inside,) = lab.run("sh", "-c", "ls /run/netns/cni-*").stdout.split()
    far = host.path(standin_ports.FAR_NAMESPACE).read_text().strip()
    heard = lab.run(sys.executable, multicast.__file__, inside, far, "far0", "239.1.2.3", 1000).stdout
    assert heard == "1000 bytes from 192.0.2.254\n"
    assert len(list(leases.glob("*/192.*"))) == 1
    lab.delete_pods("feed")
    lab.wait(lambda: on_node(lab) == AS_SET_UP and not list(leases.glob("*/192.*")))
    host.remove(clock)


def test_a_force_deleted_pods_successor_gets_the_port_in_its_own_sandbox(lab, agent):
    agent()
    lab.run_pods(pod("x", {NIC: 1}, annotations={"sfc-nic-ip": "192.0.2.9/24"}, **STUBBORN))
    process = lab.force_delete("x")
    lab.apply(pod("x", {NIC: 1}, f"{PING}; sleep 1000", ADDRESS))
    lab.wait(lambda: "which has not stopped" in lab.kubectl("describe", "pod", "x").stdout)
    assert "192.0.2.9/24" in lab.run("nsenter", f"--net={process}/ns/net", "ip", "address").stdout
    lab.run("touch", f"{process}/root/stop")
    lab.wait_running("x")
    pings(lab, "x")


def test_ports_stay_advertised_over_a_kill_and_return_from_a_pod_deleted_meanwhile(lab, agent):
    first = agent()
    lab.run_pods(*example("pools"))
    pings(lab, "onload-pools", 2)
    events = unhealthy_events(lab)
    first.kill()
    lab.wait_allocatable(NIC, 0)
    second = agent()
    lab.wait_allocatable(ORDERS, 1)
    assert "1 packets received" in lab.shell("onload-pools", PING)
    assert unhealthy_events(lab) == events

    second.stop()
    assert on_node(lab) is None
    lab.delete_pods()
    lab.wait(lambda: on_node(lab, "dev7") == {"mtu": 1500, "up": False, "addresses": []})
    agent()
    lab.wait(lambda: on_node(lab) == AS_SET_UP and on_node(lab, "ens1f1"))


def test_nothing_moves_for_a_host_network_pod_or_a_bad_address(lab, agent):
    agent()
    lab.apply(pod("typo", {ORDERS: 1}, annotations={"sfc-nic-ip": "192.0.2.1; reboot"}))
    lab.run_pods(pod("on-host", {NIC: 1}, annotations=ADDRESS, hostNetwork=True))
    assert "203.0.113.1/24" in lab.shell("on-host", "ip address show ens1f0")
    complaint = "'192.0.2.1; reboot' in the annotation sfc-nic-ip is not an address"
    lab.wait(lambda: complaint in lab.kubectl("events", "--for", "pod/typo").stdout)
    assert on_node(lab) == AS_SET_UP and on_node(lab, "ens1f1")
    assert not (lab.directory / "hardpoint/attachments.json").exists()


def test_the_port_with_the_nodes_address_is_withdrawn(lab, agent):
    agent()
    address = lab.node()["status"]["addresses"][0]["address"]
    lab.run("ip", "address", "add", f"{address}/32", "dev", "ens1f0")
    lab.wait_allocatable(NIC, 0)
    assert f"has the node's address, {address}" in lab.http_get("/report")
    lab.run("ip", "address", "delete", f"{address}/32", "dev", "ens1f0")
    lab.wait_allocatable(NIC, 1)


def test_the_host_device_plugin_takes_what_multus_mode_advertises(lab, host, agent):
    """This test plays Multus, which only passes the device's ID on to the plugin."""
    events = unhealthy_events(lab)
    first = agent("multus")
    definition, manifest = example("multus")
    manifest["metadata"]["annotations"] |= {"sfc-nic-ip": "10.0.0.1/8"}
    lab.run_pods(manifest)
    assert on_node(lab) == AS_SET_UP and on_node(lab, "ens1f1")
    address = lab.shell("onload-multus", "echo $PCIDEVICE_SOLARFLARE_SMARTNIC")
    assert address == PORT
    lab.wait(lambda: f'device="{PORT}"' in lab.http_get("/metrics"))
    (netns,) = lab.run("sh", "-c", "ls /run/netns/cni-*").stdout.split()

    def cni(command):
        config = json.loads(definition["spec"]["config"]) | {"deviceID": address, "pciBusID": address}
        variables = {"COMMAND": command, "CONTAINERID": "pod", "NETNS": netns, "IFNAME": "net1"}
        script = 'mount --bind "$0" /sys && exec /usr/lib/cni/host-device'
        lab.run(
            *("unshare", "--mount", "sh", "-c", script, host.path("/sys")),
            stdin=json.dumps(config),
            env={f"CNI_{name}": value for name, value in (variables | {"PATH": "/usr/lib/cni"}).items()},
        )

    cni("ADD")
    assert "1 packets received" in lab.shell("onload-multus", "ping -c 1 -I net1 192.0.2.254")
    assert on_node(lab) is None
    first.kill()
    lab.wait_allocatable(NIC, 0)
    agent("multus")
    lab.wait(lambda: f'device="{PORT}"' in lab.http_get("/metrics"))
    lab.wait_allocatable(NIC, 2)
    assert unhealthy_events(lab) == events
    cni("DEL")
    assert on_node(lab)


def test_shared_pods_see_the_devices_libraries_and_variables(lab, host, agent):
    # Grants name the node's own paths, so there /run/onload must hold what it does in the simulated host.
    lab.run("cp", "-a", host.path("/opt/onload"), "/run/onload")
    host.link("/run/onload", "/opt/onload")
    config = yaml.safe_load((EXAMPLES / "shared-config.yaml").read_text())
    config["onload"]["hostOnloadPath"] = "/run/onload"
    host.write("/config.yaml", json.dumps(config))
    agent("shared", host.path("/config.yaml"))

    own = pod("own", {SHARED: 2})
    own["spec"]["containers"][0]["env"] = [{"name": "EF_POLL_USEC", "value": "7"}]
    lab.run_pods(*example("shared"), own, pod("plain"))
    assert set(lab.kubectl("logs", "onload-shared").stdout.split()) == {
        "LD_PRELOAD=/opt/onload/usr/lib64/libonload.so",
        "EF_POLL_USEC=100000",
        "EF_TCP_FASTSTART_INIT=0",
        "EF_TCP_FASTSTART_IDLE=0",
    }
    for name in ("onload-shared", "own"):
        devices = "for name in onload onload_epoll sfc_char; do head -c 1 /dev/$name; done | wc -c"
        assert lab.shell(name, devices) == "3"
        assert (
            lab.shell(name, "grep -c 'Onload 8.1.2.26' $LD_PRELOAD; touch $LD_PRELOAD || echo no") == "1\nno"
        )
        assert lab.shell(name, "find /opt/onload/usr/lib64 -type f -name 'libonload*' | wc -l") == "4"
    assert lab.shell("own", "echo $EF_POLL_USEC") == "7"
    assert lab.shell("plain", "ls /dev/onload /opt/onload; echo $LD_PRELOAD") == ""
    assert on_node(lab) and on_node(lab, "ens1f1")

    def annotation():
        return lab.node()["metadata"]["annotations"].get("device.sfc.onload-version")

    assert annotation() == "8.1.2.26"
    host.remove("/dev/onload")
    lab.wait(lambda: annotation() == "")
    lab.wait_allocatable(SHARED, 0)
    host.plug("/dev/onload")
    lab.wait(lambda: annotation() == "8.1.2.26")
