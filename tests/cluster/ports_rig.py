"""The real agent and the real kernel in private network namespaces, with an embedded kubelet and runtime."""

import contextlib
import http.client
import json
import subprocess
import sys
from pathlib import Path

from hardpoint.clients.proto.deviceplugin_pb2 import PreStartContainerRequest
from hardpoint.testing import simulate
from hardpoint.testing.onload_host import BRIDGE, PORTS
from tests.cluster import standin_ports
from tests.cluster.standin_ports import FAR_NAMESPACE, Namespace, Visited
from tests.container_runtime import FakeRuntime
from tests.support import eventually

NIC = "solarflare/smartNIC"
FIRST, SECOND = PORTS

# Everything that a return must put back.
SET_UP = (
    "link set ens1f0 mtu 9000 alias feed up",
    "address add 203.0.113.1/24 brd + dev ens1f0",
    "address add 2001:db8:f::1/64 dev ens1f0 nodad",
    "route add 10.9.0.0/16 via 203.0.113.2 table 700 metric 5 mtu 1400 src 203.0.113.1",
)


def describe(namespace, port):
    """The port's settings in that namespace; None if it is not there."""
    link = next(
        (each for each in namespace.ip("address show") if each.get("address") == PORTS[port][1]), None
    )
    if link is None:
        return None
    routes = namespace.ip("route show table all")
    return {
        "name": link["ifname"],
        "mtu": link["mtu"],
        "alias": link.get("ifalias"),
        "up": "UP" in link["flags"],
        "altnames": sorted(link.get("altnames", ())),
        "settings": [link["txqlen"], link["group"], link["broadcast"]],
        "flags": {"NOARP", "PROMISC", "ALLMULTI", "MULTICAST"}.intersection(link["flags"]),
        "addresses": sorted(
            f"{each['local']}/{each['prefixlen']}" for each in link["addr_info"] if each["scope"] != "link"
        ),
        "extras": [
            [each.get(key) for key in ("broadcast", "label", "address", "dynamic", "noprefixroute", "metric")]
            for each in link["addr_info"]
            if each["family"] == "inet"
        ],
        "routes": [
            each | {"flags": [flag for flag in each["flags"] if flag != "linkdown"]}
            for each in routes
            if each.get("dev") == link["ifname"] and each.get("protocol") != "kernel"
        ],
    }


class Rig:
    def __init__(self, host, kubelet, start_agent, stack):
        self.host, self.kubelet = host, kubelet
        self._start_agent, self._stack = start_agent, stack
        self.node = self.namespace()
        self.runtime = FakeRuntime(kubelet.root / "cri.sock")
        self.fuse = kubelet.root / "fuse"
        self.state_file = kubelet.root / "hardpoint/attachments.json"

    def namespace(self):
        return self._stack.enter_context(contextlib.closing(Namespace()))

    async def start(self, settings="", allocatable=2, flags=(), mode="exclusive", beside="", **how):
        await self.kubelet.until(lambda: not self.kubelet.allocatable(NIC))
        command = [*self.node.prefix, sys.executable, Path(__file__).with_name("dying_agent.py"), self.fuse]
        self.agent = await self._start_agent(
            "--rescan-interval",
            "1",
            *flags,
            config=f"onload: {{mode: {mode}, {settings}}}\n{beside}",
            command=command,
            **how,
        )
        await self.kubelet.until_allocatable(NIC, allocatable)

    async def configure(self, *commands):
        self.node.ip(*commands)
        await self.settled()

    async def settled(self):
        """The simulated sysfs follows the kernel a moment later."""

        def shown(port):
            return [each.name for each in self.host.path(f"{BRIDGE}/{port}/net").iterdir()]

        def actual(port):
            return [link["name"]] if (link := describe(self.node, port)) else []

        await eventually(lambda: all(shown(port) == actual(port) for port in PORTS))

    def schedule(self, pod, address="192.0.2.1/24", ports=(FIRST,)):
        """A pod that has its ports allocated and a sandbox, and no container yet. Gives its namespace."""
        namespace = self.namespace()
        self.runtime.run(pod, namespace.path, {"sfc-nic-ip": address})
        self.kubelet.pods[pod] = {NIC: list(ports)}
        return namespace

    async def start_container(self, *ports, resource=NIC):
        await self.kubelet._call(
            resource, "PreStartContainer", PreStartContainerRequest(devices_ids=ports or [FIRST])
        )

    def delete(self, pod):
        """Its namespace stays until the test closes it."""
        self.runtime.remove(pod)
        self.kubelet.delete(pod)

    def problem(self, port=FIRST):
        """As the agent reports it. To the kubelet, a held port is healthy while another is free."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.agent.port)) as agent:
            with self.node.entered():
                agent.request("GET", "/report")
            resources = json.load(agent.getresponse())["resources"].values()
        return next(each["problem"] for it in resources for each in it["replicas"] if port in each["ids"])

    def records(self):
        with contextlib.suppress(FileNotFoundError):
            return json.loads(self.state_file.read_text())["records"]
        return {}

    async def returned(self):
        await eventually(lambda: not self.records())
        await self.settled()


@contextlib.asynccontextmanager
async def rigged(host, kubelet, start_agent):
    simulate(host.root, "onload")
    with contextlib.ExitStack() as stack:
        made = Rig(host, kubelet, start_agent, stack)
        command = [*made.node.prefix, sys.executable, standin_ports.__file__, host.root]
        ports = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(ports.kill)
        assert ports.stdout.readline() == b"ready\n"
        made.far = Visited(host.path(FAR_NAMESPACE).read_text().strip())
        stack.callback((await made.runtime.listener.bind()).close)
        yield made
