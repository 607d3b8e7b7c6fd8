"""A port's network in its pod, with real traffic and real IPAM plugins. Needs root, but no cluster."""

import asyncio
import itertools
import json
import signal
import socket
import subprocess
import sys

import pytest

from hardpoint.testing import AdmissionError
from hardpoint.testing.onload_host import PORTS
from tests import multicast
from tests.cluster.ports_rig import FIRST, NIC, SECOND, SET_UP, describe, rigged
from tests.cluster.standin_ports import FAR_HOST
from tests.support import eventually

PLUGINS = ("--cni-bin-dir", "/usr/lib/cni")
ROUTES = "routes: [{dst: 239.0.0.0/8}, {dst: 10.9.0.0/16, gw: 192.0.2.126}]"


@pytest.fixture
async def rig(host, kubelet, start_agent):
    async with rigged(host, kubelet, start_agent) as made:
        yield made


class Leases:
    """The real host-local, behind a script that notes each call and how many leases it changed."""

    def __init__(self, directory):
        self.flags = ("--cni-bin-dir", directory)
        self.ipam = f"ipam: {{type: noted, subnet: 192.0.2.0/25, dataDir: {directory}}}"
        self._directory, self._calls = directory, directory / "calls"
        (directory / "noted").write_text(f"""#!/bin/sh
            count() {{ find {directory} -name '192.*' | wc -l; }}
            before=$(count); /usr/lib/cni/host-local; status=$?
            echo $CNI_COMMAND $(($(count) - before)) >>{self._calls}; exit $status""")
        (directory / "noted").chmod(0o755)

    def held(self):
        return sorted(f"{each.name}/25" for each in self._directory.glob("*/192.*"))

    def calls(self):
        """Since the last time."""
        self._calls.touch()
        lines = self._calls.read_text().splitlines()
        self._calls.unlink()
        return lines


@pytest.fixture
def leases(tmp_path):
    (directory := tmp_path / "cni").mkdir()
    return Leases(directory)


def answered(asker, answerer, address):
    """A datagram goes to `address` and back."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with answerer.entered():
        server = socket.socket(family, socket.SOCK_DGRAM)
    with asker.entered():
        client = socket.socket(family, socket.SOCK_DGRAM)
    with server, client:
        server.settimeout(20)
        client.settimeout(20)
        server.bind((address, 0))
        client.sendto(b"?", server.getsockname())
        server.sendto(b"!", server.recvfrom(1)[1])
        return client.recv(1) == b"!"


def way(namespace, words):
    (route,) = namespace.ip(f"route get {words}")
    return route["dev"], route.get("gateway")


def neighbour(namespace, address):
    return next((each.get("lladdr") for each in namespace.ip(f"neighbour show {address}")), None)


def with_own_network(pod):
    pod.ip(
        "link add eth0 up type veth peer name cni0", "link set cni0 up", "address add 10.244.0.5/24 dev eth0"
    )
    pod.ip("route add default via 10.244.0.1")
    subprocess.run([*pod.prefix, "sh", "-c", "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter"], check=True)
    return pod


async def test_a_port_has_its_whole_network_and_leaves_nothing_behind(rig):
    await rig.configure(*SET_UP, "route add 10.7.0.0/16 via 203.0.113.2")
    before = describe(rig.node, FIRST)
    static = """{type: static, routes: [{dst: 0.0.0.0/0}, {dst: "2001:db8:9::/48"}], addresses: [
        {address: 192.0.2.7/24, gateway: 192.0.2.254},
        {address: "2001:db8:a::7/64", gateway: "2001:db8:a::fe"}]}"""
    routes = '[{dst: 10.9.0.0/24, gw: 192.0.2.254}, {dst: 239.0.0.0/8}, {dst: "ff05::/16"}]'
    settings = f"network: {{keep: true, name: feed0, mtu: 1400, ipam: {static}, routes: {routes}}}"
    await rig.start(settings, flags=PLUGINS)
    assert (await rig.kubelet.allocate(NIC, [FIRST])).env["NETDEVICE_SOLARFLARE_SMARTNIC"] == "feed0"
    pod = with_own_network(rig.schedule("trader", ""))
    rules = pod.ip("rule show")
    await rig.start_container()

    found = describe(pod, FIRST)
    assert (found["name"], found["mtu"]) == ("feed0", 1400)
    assert found["addresses"] == ["192.0.2.7/24", "2001:db8:a::7/64", "2001:db8:f::1/64", "203.0.113.1/24"]
    assert way(pod, "10.200.0.1") == ("eth0", "10.244.0.1")
    assert way(pod, "10.200.0.1 from 192.0.2.7") == ("feed0", "192.0.2.254")
    assert way(pod, "10.7.0.1") == ("feed0", "203.0.113.2")
    rig.far.ip("address add 2001:db8:9::1/128 dev lo")
    assert answered(pod, rig.far, FAR_HOST) and answered(pod, rig.far, "2001:db8:9::1")
    # The feed comes from an address that the pod would reach through eth0.
    rig.far.ip("address add 172.16.0.1/32 dev far0", "address delete 192.0.2.254/24 dev far0")
    for group, source in (("239.1.2.3", "172.16.0.1"), ("ff05::123", "2001:db8:a::fe")):
        command = [sys.executable, multicast.__file__, pod.path, rig.far.path, "far0", group, "100"]
        assert subprocess.check_output(command, text=True) == f"100 bytes from {source}\n"

    pod.ip("link set feed0 down mtu 1300")
    await rig.start_container()  # it restarts
    assert describe(pod, FIRST) == found
    rig.delete("trader")
    await rig.returned()
    assert describe(rig.node, FIRST) == before and pod.ip("rule show") == rules


async def test_on_one_subnet_each_port_answers_for_itself_and_no_address_is_given_twice(rig, leases):
    rig.far.ip("link add switch up type bridge", "address flush dev far0", "address flush dev far1")
    # A bridge that loses its last carrier forgets its neighbours.
    rig.far.ip("link add lit up master switch type veth peer name lamp", "link set lamp up")
    rig.far.ip("link set far0 master switch", "link set far1 master switch")
    rig.far.ip("address add 192.0.2.126/25 dev switch", "address add 2001:db8:a::fe/64 dev switch nodad")
    await rig.configure("link add mgmt up type bridge", "address add 192.0.2.100/32 dev mgmt")
    await rig.start(f"network: {{{leases.ipam}}}, claimsMaySet: [addresses]", flags=leases.flags)
    pod = with_own_network(rig.schedule("both", "", [FIRST, SECOND]))
    await rig.start_container(FIRST, SECOND)
    await rig.start_container(FIRST, SECOND)
    for port, (name, mac) in PORTS.items():
        address = describe(pod, port)["addresses"][0].removesuffix("/25")
        assert answered(rig.far, pod, address) and neighbour(rig.far, address) == mac
        assert way(pod, f"192.0.2.126 from {address}") == (name, None)
    rig.delete("both")
    await rig.returned()
    assert leases.calls() == ["ADD 1", "ADD 1", "DEL -1", "DEL -1"]

    rig.schedule("greedy", "192.0.2.100/25")
    with pytest.raises(AdmissionError, match=r"cannot have 192\.0\.2\.100: the node's interface mgmt has it"):
        await rig.start_container()
    rig.delete("greedy")

    for address in ("192.0.2.9/25", "2001:db8:a::9/64"):
        ip = address.partition("/")[0]
        pods = {port: rig.schedule(f"on-{port[-1]}", address, [port]) for port in PORTS}
        results = await asyncio.gather(*map(rig.start_container, PORTS), return_exceptions=True)
        winner, loser = (SECOND, FIRST) if results[0] else (FIRST, SECOND)
        assert f"cannot have {ip}: port {winner} of pod default/on-{winner[-1]} has it" in str(results)
        assert describe(rig.node, loser) and answered(rig.far, pods[winner], ip)

        # The far end asks nothing, so only an announcement can tell it of the replacement.
        rig.far.ip(f"neighbour replace {ip} dev switch lladdr {PORTS[winner][1]} nud stale")
        rig.delete(f"on-{winner[-1]}")
        await eventually(lambda winner=winner: winner not in rig.records())
        await rig.start_container(loser)
        await eventually(lambda ip=ip, loser=loser: neighbour(rig.far, ip) == PORTS[loser][1])
        rig.delete(f"on-{loser[-1]}")
        await rig.returned()
    assert leases.calls() == []


async def test_a_step_that_fails_names_itself_and_costs_neither_the_port_nor_a_lease(rig, leases, tmp_path):
    await rig.configure(*SET_UP)
    before = describe(rig.node, FIRST)
    await rig.start(flags=leases.flags)
    astray = "routes: [{dst: 10.9.0.0/16, gw: 10.1.1.1}]"
    failures = {
        f"network: {{{leases.ipam}, {astray}}}": "cannot add the route to 10.9.0.0/16 through 10.1.1.1",
        "network: {ipam: {type: noted}}": "cannot take a lease through the IPAM plugin noted: .*no IP ranges",
        "network: {ipam: {type: absent}}": "absent is not installed; install it, or set --cni-bin-dir",
        "network: {sysctls: {net.core.nothing: 1}}": "cannot set net.core.nothing: No such file",
        "network: {ethtool: {rings: {rx: 64}}}": "cannot set ethtool.rings of ens1f0 to rx: 64",
        "network: {ethtool: {features: {sg: off, lro: on}}}": "the driver of ens1f0 will not turn lro on",
        "network: {name: cni0}": "cannot be named cni0: the pod has another interface of that name",
        "addressAnnotation: false": "sfc-nic-ip sets addresses: solarflare/smartNIC lets no pod choose",
        f"network: {{{leases.ipam}}}": "sfc-nic-ip sets addresses: .* to claimsMaySet",
    }
    for number, (settings, message) in enumerate(failures.items()):
        config = f"onload: {{mode: exclusive, {settings}}}\ndevices: [{{name: n{number}, groups: [%s]}}]"
        (tmp_path / "new.yaml").write_text(config % "{paths: [{path: /dev/onload}]}")
        (tmp_path / "new.yaml").rename(tmp_path / "config.yaml")
        await rig.kubelet.until_allocatable(f"devic.es/n{number}", 1)
        await rig.kubelet.until_allocatable(NIC, 2)
        with_own_network(rig.schedule("trader", "" if "sfc-nic-ip" not in message else "192.0.2.1/24"))
        with pytest.raises(AdmissionError, match=message):
            await rig.start_container()
        assert describe(rig.node, FIRST) == before and not rig.records() and not leases.held()
        rig.delete("trader")
        await rig.settled()


async def test_a_held_port_is_unhealthy_without_a_carrier_unless_its_pod_set_it_down(rig):
    await rig.start()
    pod = rig.schedule("trader", "192.0.2.1/24,", [FIRST, SECOND])
    await rig.start_container(FIRST, SECOND)
    pod.ip("link set ens1f0 down")
    rig.far.ip("link set far1 down")
    await eventually(lambda: "has no carrier in pod default/trader" in rig.problem(SECOND))
    assert not rig.problem(FIRST)
    pod.ip("link set ens1f0 up")
    rig.far.ip("link set far1 up")
    await eventually(lambda: not rig.problem(SECOND))

    # Down and up between two looks, as a link that then trains.
    pod.ip("link set ens1f0 down", "link set ens1f0 mode dormant", "link set ens1f0 up")
    rig.far.ip("link set far1 down")
    await eventually(lambda: rig.problem(SECOND))
    assert not rig.problem(FIRST)


async def test_a_lease_is_released_once_through_kills_and_a_reboot(rig, leases, request):
    await rig.configure(*SET_UP)
    before, soak = describe(rig.node, FIRST), request.config.getoption("--soak")

    async def start():
        await rig.start(f"network: {{mtu: 1400, {leases.ipam}, {ROUTES}}}", flags=leases.flags)

    async def killed():
        await eventually(lambda: rig.agent.process.poll() == -signal.SIGKILL)
        await rig.settled()

    async def check(step):
        await rig.returned()
        calls = leases.calls()
        assert not leases.held() and calls.count("ADD 1") == calls.count("DEL -1"), (step, calls)
        assert describe(rig.node, FIRST) == before, step

    await start()
    for pod_survives in (True, False):
        for step in itertools.count(1) if soak else ["take"]:
            rig.fuse.write_text(str(step))
            pod = rig.schedule("trader", "")
            with pytest.raises(AdmissionError):
                await rig.start_container()
            await killed()
            last = rig.records()[FIRST]["complete"]
            if pod_survives:
                await start()
                await eventually(lambda: rig.records()[FIRST]["complete"])
                assert describe(pod, FIRST)["addresses"] == leases.held() and len(leases.held()) == 1
                assert way(pod, FAR_HOST) == ("ens1f0", "192.0.2.126")
                rig.delete("trader")
            else:
                rig.delete("trader")
                await start()
            await check(step)
            if last:
                break

    for step in itertools.count(1) if soak else ["release"]:
        rig.schedule("trader", "")
        await rig.start_container()
        rig.fuse.write_text(str(step))
        rig.delete("trader")
        await killed()
        last = not rig.records()
        await start()
        await check(step)
        if last:
            break

    pod = rig.schedule("trader", "")
    await rig.start_container()
    await rig.agent.stop(signal.SIGKILL)
    stored = json.loads(rig.state_file.read_text())
    stored["records"][FIRST]["bootId"] = "an earlier one"
    rig.state_file.write_text(json.dumps(stored))
    rig.delete("trader")
    pod.ip(f"link set ens1f0 netns {rig.node.pid}")
    await rig.configure("link set ens1f0 mtu 2000")  # the node's own configuration, which stands
    await start()
    await rig.returned()
    assert leases.calls() == ["ADD 1", "DEL -1"] and describe(rig.node, FIRST)["mtu"] == 2000


async def test_rarer_routes_go_along_and_come_back(rig):
    await rig.configure(
        *SET_UP,
        "link set ens1f1 up",
        "address add 172.20.0.1/24 dev ens1f1",
        "route add 10.22.0.0/16 via 203.0.113.2 src 172.20.0.1",
        "address add 203.0.114.1/24 dev ens1f0 metric 77",
        "route add multicast 239.0.0.0/8 dev ens1f0",
        "route add 10.8.0.0/16 tos 0x10 via 203.0.113.2",
        "route add 2001:db8:e::/64 via 2001:db8:f::2 pref high",
    )
    before = describe(rig.node, FIRST)
    await rig.start("network: {keep: true}", allocatable=1)  # A route needs the other port's address.
    pod = rig.schedule("trader", "")
    await rig.start_container()
    assert {"239.0.0.0/8", "10.22.0.0/16"} <= {each["dst"] for each in describe(pod, FIRST)["routes"]}
    rig.delete("trader")
    await rig.returned()
    assert describe(rig.node, FIRST) == before


async def test_a_pod_is_tuned_and_the_node_is_not(rig):
    def shown(namespace, *paths):
        files = [f"/proc/sys/net/{path}" for path in paths]
        return subprocess.check_output([*namespace.prefix, "cat", *files], text=True).split()

    def joins(namespace, groups):
        with namespace.entered(), socket.socket(type=socket.SOCK_DGRAM) as ear:
            for number in range(groups):
                request = socket.inet_aton(f"239.1.0.{number}") + socket.inet_aton("192.0.2.1")
                ear.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)

    sysctls = "net.ipv4.igmp_max_memberships: 200, net.ipv4.conf.IFNAME.arp_ignore: 2"
    await rig.start(f"network: {{name: a.b, sysctls: {{{sysctls}}}}}")
    pod = rig.schedule("trader")
    await rig.start_container()
    joins(pod, 100)
    assert shown(pod, "ipv4/conf/a.b/arp_ignore") == ["2"]
    rig.delete("trader")
    await rig.returned()
    assert shown(rig.node, "ipv4/igmp_max_memberships", "ipv4/conf/ens1f0/arp_ignore") == ["20", "0"]
