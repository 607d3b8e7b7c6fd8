"""Lending a port harms neither the node nor the next holder. Needs root, but no cluster."""

import contextlib
import json
import socket
import subprocess
import sys

import pytest

from hardpoint.linux.host import Host, questions_of
from hardpoint.linux.interface_use import interfaces_in_use
from hardpoint.linux.polling import Recheck
from hardpoint.testing import AdmissionError
from hardpoint.testing.onload_host import PORTS
from tests import link_tools, multicast
from tests.cluster.ports_rig import FIRST, NIC, SECOND, SET_UP, describe, rigged
from tests.released.files import RELEASES, released
from tests.support import eventually

PLUGINS = ("--cni-bin-dir", "/usr/lib/cni")


@pytest.fixture
async def rig(host, kubelet, start_agent):
    async with rigged(host, kubelet, start_agent) as made:
        yield made


def shell(namespace, script):
    return subprocess.check_output([*namespace.prefix, "sh", "-ec", script], text=True).strip()


@contextlib.contextmanager
def connection(rig, server, source="", family=None):
    """From the node to the far end of the cable."""
    with rig.far.entered():
        listener = socket.socket(socket.AF_INET6)
    with rig.node.entered():
        client = socket.socket(family or (socket.AF_INET6 if ":" in server else socket.AF_INET))
        listener.bind(("", 0))
        listener.listen()
        client.bind((source, 0))
        client.settimeout(20)
        client.connect(socket.getaddrinfo(server, listener.getsockname()[1])[0][4])
    with listener, client:
        yield


@contextlib.contextmanager
def in_file(rig, path, text):
    rig.host.write(path, text)
    yield
    rig.host.remove(path)


@contextlib.contextmanager
def datagrams(rig, server, local_port=0):
    with rig.node.entered():
        client = socket.socket(type=socket.SOCK_DGRAM)
    with client:
        client.bind(("", local_port))
        client.connect((server, 514))
        yield


@contextlib.contextmanager
def udp_server(rig, address, port):
    with rig.node.entered():
        server = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)
    with server:
        server.bind((address, port))
        yield


@contextlib.contextmanager
def ptp_daemon(rig):
    with rig.node.entered():
        events = socket.socket(type=socket.SOCK_DGRAM)
    with events:
        events.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"ens1f0")
        events.bind(("", 319))
        yield


@contextlib.contextmanager
def next_hop_object(rig):
    """A routing daemon turns off the mode in which such a route also names its link."""
    shell(rig.node, "echo 0 >/proc/sys/net/ipv4/nexthop_compat_mode")
    rig.node.ip("nexthop add id 1 via 192.0.2.254 dev ens1f0", "nexthop add id 2 group 1")
    rig.node.ip("route add 172.27.0.0/16 nhid 2")
    yield
    rig.node.ip("nexthop delete id 1")


@contextlib.contextmanager
def between(namespace, making, removing):
    namespace.ip(making)
    yield
    namespace.ip(removing)


def tunnel(rig, ends):
    return between(rig.node, f"link add vx up type vxlan id 1 dstport 4789 {ends}", "link delete vx")


@contextlib.contextmanager
def tunnel_by_forwarding_entry(rig, remote):
    with tunnel(rig, ""):
        shell(rig.node, f"bridge fdb append 00:00:00:00:00:00 dev vx dst {remote}")
        yield


@contextlib.contextmanager
def ipsec(rig, selector, template):
    shell(rig.node, f"ip xfrm policy add {selector} dir out tmpl {template}")
    yield
    shell(rig.node, "ip xfrm policy flush")


@contextlib.contextmanager
def child_in_a_pod(rig, kind):
    """As a CNI plugin leaves it, beside the pod's veth link."""
    pod = rig.namespace()
    rig.node.ip(f"link add cni{pod.pid} type veth peer name eth0 netns {pod.pid}")
    rig.node.ip(f"link add net1 link ens1f0 netns {pod.pid} type {kind}")
    yield
    pod.ip("link delete net1")


async def test_a_port_is_withheld_while_something_of_the_node_goes_through_it(rig):
    await rig.configure(
        "link set ens1f0 up",
        "address add 192.0.2.1/24 dev ens1f0",
        "address add 2001:db8:a::1/64 dev ens1f0 nodad",
        "address add fe80::1/64 dev ens1f0 nodad",
        "address add 172.31.0.1/32 dev lo",
        "route add 10.9.0.0/16 via 192.0.2.254",
        "link set ens1f1 up",
        "route add 10.0.0.0/8 dev ens1f1",  # this covers 10.9.0.1, which is not reached that way
    )
    rig.far.ip("route add 172.31.0.1/32 via 192.0.2.1", "address add fe80::2/64 dev far0 nodad")
    await rig.start()

    def mount(rest):
        return in_file(rig, "/proc/1/mountinfo", f"40 1 0:50 / /data rw shared:1 - {rest}")

    foreign = "172.28.0.0/16 dev ens1f1 src 192.0.2.1"
    uses = [
        ("with 192.0.2.254", connection(rig, "192.0.2.254")),
        ("with 2001:db8:a::fe", connection(rig, "2001:db8:a::fe")),
        ("with fe80::2", connection(rig, "fe80::2%ens1f0")),
        ("with 192.0.2.254", connection(rig, "::ffff:192.0.2.254")),
        ("with 10.9.0.1", connection(rig, "10.9.0.1", source="172.31.0.1")),
        ("with 10.9.0.2", datagrams(rig, "10.9.0.2")),
        (
            "IPsec to 10.9.0.3",
            ipsec(rig, "dst 172.29.0.0/16", "src 192.0.2.1 dst 10.9.0.3 proto esp mode tunnel"),
        ),
        ("IPsec to 2001:db8:a::3", ipsec(rig, "dst 2001:db8:a::3", "proto esp mode transport")),
        ("route to 172.28.0.0/16", between(rig.node, f"route add {foreign}", f"route delete {foreign}")),
        ("macvlan link in another network namespace", child_in_a_pod(rig, "macvlan")),
        ("vxlan link in another network namespace", child_in_a_pod(rig, "vxlan id 2 dstport 1 dev ens1f0")),
        ("UDP server on port 514", udp_server(rig, "192.0.2.1", 514)),
        ("UDP server on port 162", udp_server(rig, "2001:db8:a::1", 162)),
        ("PTP messages", ptp_daemon(rig)),
        ("route to 172.27.0.0/16 with nhid", next_hop_object(rig)),
        ("tunnel vx", tunnel(rig, "local 2001:db8:a::1")),
        ("tunnel vx", tunnel(rig, "remote 10.9.0.1")),
        ("tunnel vx", tunnel_by_forwarding_entry(rig, "10.9.0.1")),
        ("nfs4 mount from 10.9.0.7", mount("nfs4 filer:/x rw,clientaddr=10.1.1.1,addr=10.9.0.7")),
        ("cifs mount from 2001:db8:a::7", mount("cifs //filer/x rw,addr=2001:0db8:000a:0:0:0:0:0007,soft")),
        ("ceph mount from 10.9.0.8", mount("ceph 172.30.0.1:6789,10.9.0.8:6789:/ rw,name=admin")),
        ("iSCSI disk", in_file(rig, "/sys/class/iscsi_connection/c1/persistent_address", "10.9.0.9")),
        ("NVMe disk", in_file(rig, "/sys/class/nvme/nvme1/address", "traddr=10.9.0.9,trsvcid=4420")),
    ]
    for why, use in uses:
        with use:
            rig.schedule("trader", "")
            with pytest.raises(AdmissionError, match=f"is not moved: it .*{why}"):
                await rig.start_container()
            rig.delete("trader")
            await rig.kubelet.until(lambda: not rig.kubelet.devices[NIC][FIRST])
            assert rig.kubelet.devices[NIC][SECOND]
        await rig.kubelet.until_allocatable(NIC, 2)
    pod = rig.schedule("trader", "")
    rig.node.ip("link add uplink up type veth peer name switch")
    # NetworkManager's DHCP client keeps such a socket, and that tunnel is bound to another link.
    with (
        datagrams(rig, "192.0.2.254", local_port=68),
        tunnel(rig, "remote 10.9.0.1 dev uplink"),
        udp_server(rig, "192.0.2.1", 123),  # A time server listens on every address,
        udp_server(rig, "0.0.0.0", 514),  # this one has chosen none,
        udp_server(rig, "192.0.2.1", 0),  # and this is a client's socket.
    ):
        await rig.start_container()
    assert describe(pod, FIRST)


async def test_ptp_needs_no_address(rig):
    await rig.configure("link set ens1f0 down", "address flush dev ens1f0")
    rig.host.write("/steady/address", PORTS[FIRST][1])
    with ptp_daemon(rig), rig.node.entered():
        assert "PTP" in interfaces_in_use(Host(rig.host.root), {"ens1f0": "/steady"}, [])["ens1f0"]


async def test_the_timer_finds_the_uses_that_the_kernel_does_not_announce(rig):
    await rig.configure("link set ens1f0 up", "address add 192.0.2.1/24 dev ens1f0")
    rig.host.write("/steady/address", PORTS[FIRST][1])  # The stand-in rewrites its sysfs at any moment.
    ports = {"ens1f0": "/steady"}
    uses = [
        connection(rig, "192.0.2.254"),
        udp_server(rig, "192.0.2.1", 514),
        ipsec(rig, "dst 192.0.2.3", "proto esp mode transport"),
        in_file(rig, "/sys/class/iscsi_connection/c1/persistent_address", "192.0.2.9"),
        child_in_a_pod(rig, "macvlan"),
    ]
    for use in uses:
        with rig.node.entered():
            seen = Host(rig.host.root)
            assert not interfaces_in_use(seen, ports, []) and questions_of(seen).are_repeatable
            recheck = Recheck(seen)
            assert not recheck.finds_change()
        with use, rig.node.entered():
            assert recheck.finds_change()


async def test_routes_in_the_kernels_name_and_deprecated_addresses_come_back(rig):
    def shown():
        routes = [route | {"flags": []} for route in rig.node.ip("route show dev ens1f0")]
        addresses = rig.node.ip("address show ens1f0")[0]["addr_info"]
        return routes, [found.get("deprecated") for found in addresses if found["family"] == "inet"]

    await rig.configure(
        "link set ens1f0 up",
        "address add 203.0.113.1/24 dev ens1f0 noprefixroute",  # as NetworkManager does
        "route add 203.0.113.0/24 dev ens1f0 proto kernel scope link src 203.0.113.1 metric 100",
        "route add 10.9.0.0/16 via 203.0.113.2 metric 100",
        "address add 198.18.0.1/24 dev ens1f0 preferred_lft 0",
        "route change 198.18.0.0/24 dev ens1f0 proto kernel scope link src 198.18.0.1 initcwnd 40",
    )
    before = shown()
    await rig.start()
    rig.schedule("trader")
    await rig.start_container()
    rig.delete("trader")
    await rig.returned()
    assert shown() == before


async def test_local_routes_realms_and_expiry_come_back(rig):
    def shown():
        routes = describe(rig.node, FIRST)["routes"]
        return [route | {"expires": 0 < route.get("expires", 0) <= 3600} for route in routes]

    await rig.configure(
        *SET_UP,
        "route add 10.8.0.0/16 via 203.0.113.2 realms 3/5",
        "route add local 198.18.0.0/24 dev ens1f0",
        "route add local 2001:db8:e::/64 dev ens1f0",
        "route add 2001:db8:d::/64 via 2001:db8:f::2 expires 3600",
    )
    before = shown()
    assert len(before) == 5 and any(route["expires"] for route in before)
    await rig.start("network: {keep: true}")
    pod = rig.schedule("trader", "")
    await rig.start_container()
    assert not any("expires" in route or "type" in route for route in describe(pod, FIRST)["routes"])
    rig.delete("trader")
    await rig.returned()
    assert shown() == before


async def test_a_tenant_cannot_have_a_gateways_address(rig):
    await rig.configure("link set ens1f1 up", "route add 10.9.0.0/16 via 192.0.2.254 dev ens1f1 onlink")
    await rig.start()
    rig.schedule("trader", "192.0.2.254/24")
    with pytest.raises(AdmissionError, match="it is a gateway of the node"):
        await rig.start_container()


async def test_a_link_that_a_pod_built_on_its_port_goes_with_the_return(rig):
    await rig.start()
    pod = rig.schedule("first")
    await rig.start_container()
    pod.ip("link add spy link ens1f0 up type macvlan mode passthru")
    rig.delete("first")
    await rig.returned()
    assert "spy" not in shell(pod, "ip -brief link")


async def test_a_program_that_cannot_be_removed_keeps_the_port_from_the_next_pod(rig):
    await rig.configure(*SET_UP)
    before = describe(rig.node, FIRST)
    await rig.start()
    pod = rig.schedule("first")
    await rig.start_container()
    command = [*pod.prefix, sys.executable, link_tools.__file__, "ens1f0", "held-xdp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline()
            rig.delete("first")
            second = rig.schedule("second")
            with pytest.raises(AdmissionError, match="cannot remove generic XDP program"):
                await rig.start_container()
            assert not describe(rig.node, FIRST)["up"]
            await rig.configure("link set ens1f0 up", "route add default dev ens1f0")
            with pytest.raises(AdmissionError, match="may still have its pod's generic XDP program"):
                await rig.start_container()
            rig.node.ip("link set ens1f0 down")
        finally:
            holder.kill()
    await rig.start_container()
    assert "xdp" not in second.ip("link show ens1f0")[0]
    rig.delete("second")
    await rig.returned()
    assert describe(rig.node, FIRST) == before


async def test_a_link_stays_down_until_its_sysctls_are_back(rig):
    shell(rig.node, "echo 0 >/proc/sys/net/ipv6/conf/ens1f0/accept_ra; ip link set ens1f0 up")
    ordinary = rig.node.prefix
    read_only = 'mount --bind -o ro /proc/sys /proc/sys; exec "$@"'  # as in a container
    rig.node.prefix = [*ordinary, "unshare", "--mount", "sh", "-ec", read_only, "-"]
    await rig.start()
    rig.node.prefix = ordinary
    rig.schedule("first")
    await rig.start_container()
    rig.delete("first")
    rig.schedule("second")
    with pytest.raises(
        AdmissionError, match=r"cannot set net\.ipv6\.conf\.ens1f0\.accept_ra.*; mount the node"
    ):
        await rig.start_container()
    assert not describe(rig.node, FIRST)["up"]
    rig.delete("second")
    await rig.agent.stop()
    await rig.start()
    await rig.returned()
    assert describe(rig.node, FIRST)["up"]
    assert shell(rig.node, "cat /proc/sys/net/ipv6/conf/ens1f0/accept_ra") == "0"


async def test_a_feed_reaches_a_port_with_no_address_and_the_pods_own_filter_stays(rig):
    await rig.start("network: {name: feed0, routes: [{dst: 239.0.0.0/8}]}")
    pod = rig.schedule("trader", "")
    pod.ip("link add eth0 up type veth peer name cni0")
    shell(pod, "cd /proc/sys/net/ipv4/conf; echo 0 >eth0/rp_filter; echo 1 >all/rp_filter")
    await rig.start_container()
    command = [sys.executable, multicast.__file__, pod.path, rig.far.path, "far0", "239.1.2.3", "100"]
    assert subprocess.check_output(command, text=True) == "100 bytes from 192.0.2.254\n"
    assert shell(pod, "cd /proc/sys/net/ipv4/conf; cat eth0/rp_filter default/rp_filter") == "1\n1"


async def test_a_gateway_of_zeros_is_on_the_link(rig):
    address = "addresses: [{address: 192.0.2.7/24, gateway: 192.0.2.254}]"
    routes = "routes: [{dst: 10.8.0.0/16, gw: 0.0.0.0}, {dst: 10.9.0.0/16}]"
    await rig.start(f"network: {{ipam: {{type: static, {address}, {routes}}}}}", flags=PLUGINS)
    pod = rig.schedule("trader", "")
    await rig.start_container()
    gateways = {route["dst"]: route.get("gateway") for route in pod.ip("route show")}
    assert gateways == {"10.8.0.0/16": None, "10.9.0.0/16": "192.0.2.254", "192.0.2.0/24": None}


async def test_three_pods_in_turn_share_two_dhcp_leases(rig, short_path):
    leases, daemon = short_path / "leases", short_path / "dhcp.sock"
    server = ["dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping", "--quiet-dhcp"]
    server += ["--dhcp-range=192.0.2.10,192.0.2.11,1h", f"--dhcp-leasefile={leases}", "--interface=far0"]
    programs = (
        [*rig.far.prefix, *server],
        [*rig.node.prefix, "/usr/lib/cni/dhcp", "daemon", "-socketpath", daemon],
    )
    with contextlib.ExitStack() as stack:
        for command in programs:
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        await eventually(lambda: leases.exists() and daemon.exists())
        await rig.start(f"network: {{ipam: {{type: dhcp, daemonSocketPath: {daemon}}}}}", flags=PLUGINS)
        for name in ("first", "second", "third"):
            pod = rig.schedule(name, "")
            await rig.start_container()
            (address,) = describe(pod, FIRST)["addresses"]
            await eventually(lambda address=address: address.removesuffix("/24") in leases.read_text())
            if name == "third":  # as the runtime does. The daemon then keeps the namespace alive
                pod.close()
            rig.delete(name)
            await eventually(lambda: not leases.read_text())
            await rig.returned()


async def test_one_annotation_addresses_the_ports_of_onload_and_of_a_pci_entry(rig):
    entry = f"pci: [{{name: a.b/orders, selectors: [{{pciAddresses: ['{SECOND}']}}], mode: exclusive}}]"
    await rig.start("exclude: [ens1f1]", allocatable=1, beside=entry)
    await rig.kubelet.until_allocatable("a.b/orders", 1)
    for annotation in ("orders=198.51.100.7/24,smartNIC=192.0.2.7/24", "198.51.100.7/24,192.0.2.7/24"):
        pod = rig.schedule("trader", annotation)
        rig.kubelet.pods["trader"] = {"a.b/orders": [SECOND], NIC: [FIRST]}
        await rig.start_container()
        await rig.start_container(SECOND, resource="a.b/orders")
        assert describe(pod, FIRST)["addresses"] == ["192.0.2.7/24"]
        assert describe(pod, SECOND)["addresses"] == ["198.51.100.7/24"]
        rig.delete("trader")
        await rig.returned()


@pytest.mark.parametrize("release", RELEASES)
async def test_a_record_in_the_shape_of_each_release_returns_its_port(rig, release):
    await rig.configure(*SET_UP)
    before = describe(rig.node, FIRST)
    await rig.start()
    pod = rig.schedule("trader")
    await rig.start_container()
    pod.ip("link set ens1f0 down", "link set ens1f0 name fast0 mtu 1400")
    await rig.agent.stop()
    stored = json.loads(rig.state_file.read_text())
    attachment = stored["records"][FIRST]["attachment"]
    present = attachment["saved"] | {
        "ethtool": {"offloads": attachment["saved"]["driverSettings"]["offloads"]}
    }
    (old,) = released("attachments.json", release)["records"].values()
    attachment["saved"] = {key: present[key] for key in old["attachment"]["saved"]}
    rig.state_file.write_text(json.dumps(stored))
    rig.delete("trader")
    await rig.start()
    await rig.returned()
    assert describe(rig.node, FIRST) == before
