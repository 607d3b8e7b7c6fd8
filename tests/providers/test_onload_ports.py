"""Which whole ports are offered. Moving them needs root: see tests/cluster/test_port_moves.py."""

import ipaddress
import os

import pytest

from hardpoint import Attachment, Held, Host, Sandbox
from hardpoint.ports.requests import pod_addresses
from hardpoint.testing import simulate
from hardpoint.testing.onload_host import BRIDGE, PORTS, hide_interface, plug_port, show_interface
from tests.support import load, scan

NIC, FEED = "solarflare/smartNIC", "solarflare/feed"
FIRST, SECOND = PORTS
BY_NAME = "pools: [{name: feed, ports: [ens1f0]}]"
SANDBOX = Sandbox("id", "default", "trader", "uid", "/var/run/netns/x", 1)


@pytest.fixture
def node(host):
    return simulate(host.root, "onload")


def look(node, settings="", held=None, mode="exclusive"):
    return scan(node, f"onload: {{mode: {mode}, {settings}}}", "onload", held=held)


def offered(*args, **how):
    """Each device's problem, by resource and ID."""
    return {each.name: {one.id: one.problem for one in each.devices} for each in look(*args, **how).resources}


def moved(resource=NIC, problem=""):
    saved = {"name": "ens1f0", "mac": PORTS[FIRST][1], "speed": 25000}
    attachment = Attachment(resource, FIRST, SANDBOX, saved, problem)
    return Held(frozenset({(resource, FIRST)}), attachments={FIRST: attachment})


def add_virtual_functions(node, count):
    addresses = [f"0000:3b:01.{number}" for number in range(count)]
    for number, address in enumerate(addresses):
        plug_port(node, address, "0x1b03")
        show_interface(node, address, f"ens1f0v{number}", f"02:00:00:00:00:0{number}")
        node.link(f"{BRIDGE}/{address}/physfn", f"{BRIDGE}/{FIRST}")
        node.link(f"{BRIDGE}/{FIRST}/virtfn{number}", f"{BRIDGE}/{address}")
    return addresses


@pytest.mark.parametrize("mode", ["exclusive", "multus"])
def test_each_port_is_a_device_and_the_container_is_told_which(node, mode):
    node.write(f"{BRIDGE}/{SECOND}/numa_node", -1)
    (resource,) = look(node, mode=mode).resources
    assert (resource.name, resource.attached) == (NIC, mode == "exclusive")
    assert [(each.id, each.numa_node) for each in resource.devices] == [(FIRST, 0), (SECOND, None)]
    grant = resource.grant(resource.devices[::-1])
    assert grant.host_paths == ("/dev/onload", "/dev/onload_epoll", "/dev/sfc_char")
    names = {"NETDEVICE_SOLARFLARE_SMARTNIC": "ens1f0,ens1f1"} if mode == "exclusive" else {}
    assert grant.env == {"PCIDEVICE_SOLARFLARE_SMARTNIC": f"{FIRST},{SECOND}", **names}
    assert look(node, mode=mode) == look(node, mode=mode)  # or every scan would count as a change


NET = f"{BRIDGE}/{FIRST}/net/ens1f0"
GUARDS = [
    (
        "a default route",
        lambda node: node.write("/proc/1/net/route", "ens1f0\t00000000\t1 3 0 0 0 00000000 0 0 0"),
    ),
    ("a default route", lambda node: node.write("/proc/1/net/ipv6_route", "0 00 0 00 0 0 0 0 3 ens1f0")),
    ("a member of ens1f1", lambda node: node.link(f"{NET}/master", "/sys/class/net/ens1f1")),
    ("the parent of vlan5", lambda node: node.link(f"{NET}/upper_vlan5", "/sys/class/net/vlan5")),
    ("virtual functions", lambda node: node.link(f"{BRIDGE}/{FIRST}/virtfn0", f"{BRIDGE}/0000:3b:01.0")),
]


@pytest.mark.parametrize("mode", ["exclusive", "multus"])
@pytest.mark.parametrize(("reason", "arrange"), GUARDS)
def test_a_port_that_the_node_uses_is_not_offered(node, mode, reason, arrange):
    arrange(node)
    assert offered(node, mode=mode) == {NIC: {SECOND: ""}}
    (warning,) = look(node, mode=mode).warnings
    assert FIRST in warning and reason in warning
    assert not look(node, "exclude: [ens1f0]", mode=mode).warnings


def test_a_pod_with_its_own_procfs_and_network_offers_no_port(node):
    node.write("/proc/self/net/dev", "Inter-|\n face |\n    lo: 0\n  eth0: 0")
    node.link("/proc/1/net/dev", "/proc/self/net/dev")
    assert offered(node) == {} and "hostNetwork" in look(node).missing[NIC]
    node.write("/proc/self/net/dev", "    lo: 0\nens1f0: 0\nens1f1: 0")
    assert len(offered(node)[NIC]) == 2


@pytest.mark.parametrize(
    "settings",
    ["exclude: ['3B:00.0']", "exclude: ['ens*0']", "match: 'ens1f1 .*SFC9250'", f"exclude: ['{FIRST}']"],
)
def test_ports_can_be_left_out(node, settings):
    assert offered(node, settings) == {NIC: {SECOND: ""}}


def test_the_replaced_plugins_pattern_and_socket_are_honoured(node):
    (resource,) = look(node, r"match: '(?m)[\r\n]+^.*SFC[6-9].*$', socketName: sfc").resources
    assert (len(resource.devices), resource.replaces) == (2, ("sfc-[0-9]*.sock",))


def test_a_name_that_fits_no_port_gets_a_warning(node):
    assert look(node, "exclude: [ens1fO]").warnings == [
        "Onload: ens1fO in the config names no port of this node"
    ]


def test_pools_take_ports_by_address_name_or_virtual_function(node):
    functions = add_virtual_functions(node, 4)
    pools = f"""pools: [
        {{name: feed, ports: ['ens1f0#0,1']}},
        {{name: a.example/b, ports: ['{FIRST}#3', ens1f1]}},
        {{name: late, ports: [ens1f1]}}]"""
    assert {name: list(ids) for name, ids in offered(node, pools).items()} == {
        FEED: functions[:2],
        "a.example/b": [SECOND, functions[3]],
        NIC: [functions[2]],
    }
    assert offered(node, "exclude: ['ens1f0#*']") == {NIC: {SECOND: ""}}


def test_a_port_in_a_pod_stays_healthy_in_its_pool_and_under_its_own_name(node):
    before = look(node, BY_NAME).resources
    hide_interface(node, FIRST, "ens1f0")
    assert look(node, BY_NAME, moved(FEED)).resources == before
    show_interface(node, FIRST, "dev7", PORTS[FIRST][1], up=False)  # back, but not yet restored
    assert look(node, BY_NAME, moved(FEED)).resources == before


def test_a_port_that_is_back_under_another_name_is_no_sign_of_a_wrong_namespace(node):
    node.write("/proc/self/net/dev", "    lo: 0\n  dev7: 0")
    node.link("/proc/1/net/dev", "/proc/self/net/dev")
    hide_interface(node, FIRST, "ens1f0")
    hide_interface(node, SECOND, "ens1f1")
    show_interface(node, FIRST, "dev7", PORTS[FIRST][1], up=False)
    assert offered(node, held=moved())[NIC][FIRST] == ""


@pytest.mark.parametrize("mode", ["shared", "multus"])
def test_a_port_left_in_a_pod_by_a_change_of_mode_is_warned_of(node, mode):
    hide_interface(node, FIRST, "ens1f0")
    assert f"{FIRST} was moved into pod" in " ".join(look(node, held=moved(), mode=mode).warnings)


def test_a_port_that_nobody_accounts_for_is_unhealthy(node):
    hide_interface(node, FIRST, "ens1f0")
    assert "has no interface" in offered(node)[NIC][FIRST]
    assert "has no interface" in offered(node, mode="multus")[NIC][FIRST]
    assert offered(node, held=moved(problem="stuck"))[NIC][FIRST] == "stuck"
    node.remove(f"{BRIDGE}/{FIRST}/driver")
    assert "no driver" in offered(node, held=moved())[NIC][FIRST]


def test_in_multus_mode_the_kubelet_says_where_an_absent_port_belongs(node):
    hide_interface(node, FIRST, "ens1f0")
    assert offered(node, held=Held(), mode="multus")[NIC][FIRST] == ""
    assert offered(node, BY_NAME, Held(), mode="multus") == {NIC: {SECOND: ""}}
    held = Held(frozenset({(FEED, FIRST)}), known=True)
    assert offered(node, BY_NAME, held, mode="multus") == {FEED: {FIRST: ""}, NIC: {SECOND: ""}}


def test_a_held_port_is_not_offered_again_under_a_new_pool(node):
    hide_interface(node, FIRST, "ens1f0")
    assert f"still holds {FIRST} (ens1f0) as {NIC}" in offered(node, BY_NAME, moved())[FEED][FIRST]


def test_each_interface_of_a_function_is_guarded_by_itself(node):
    show_interface(node, FIRST, "uplink", "00:0f:53:00:00:12")
    node.write("/proc/1/net/route", "uplink\t00000000\t1 3 0 0 0 00000000 0 0 0")
    assert offered(node) == {NIC: {FIRST: "", SECOND: ""}}
    assert look(node, "exclude: [uplink]") == look(node)
    hide_interface(node, FIRST, "ens1f0")
    assert offered(node, held=moved()) == {NIC: {FIRST: "", SECOND: ""}}
    assert offered(node) == {NIC: {SECOND: ""}}

    class OneAway(Host):  # sysfs counts the hidden directory too
        def stat(self, path):
            status = super().stat(path)
            return os.stat_result((*status[:3], 4, *status[4:])) if path.endswith(f"{FIRST}/net") else status

    multus = load("onload: {mode: multus, exclude: [uplink]}").providers["onload"]
    (resource,) = multus.scan(OneAway(node.root), Held(frozenset({(NIC, FIRST)}), known=True)).resources
    assert {each.id: each.problem for each in resource.devices} == {FIRST: "", SECOND: ""}


def test_addresses_go_to_ports_in_order():
    expected = [ipaddress.ip_interface("10.0.0.1/24"), None, ipaddress.ip_interface("fd00::a/64")]
    assert pod_addresses({"sfc-nic-ip": " 10.0.0.1/24,,\n FD00::A/64\r\n"}, ["a"] * 3) == expected
    assert pod_addresses({}, ["a", "b"]) == [None, None]


def test_addresses_go_to_ports_by_pool():
    text = "Orders = 10.0.0.3/24, solarflare/feed=10.0.0.1/24,feed=10.0.0.2/24,"
    given = pod_addresses({"sfc-nic-ip": text}, ["feed", "smartNIC", "example.com/orders", "feed"])
    assert list(map(str, given)) == ["10.0.0.1/24", "None", "10.0.0.3/24", "10.0.0.2/24"]


@pytest.mark.parametrize(
    ("text", "ports", "message"),
    [
        ("orders=10.0.0.1/24", 1, "names no pool of the pod's ports, which are in feed"),
        ("feed=10.0.0.1/24,10.0.0.2/24", 2, "write POOL=ADDRESS for every item"),
        ("feed=10.0.0.1/24,feed=10.0.0.2/24", 2, "one more than the pod has"),
        ("10.0.0.1", 1, "with a prefix length"),
        ("10.0.0.1/33", 1, "with a prefix length"),
        ("010.0.0.1/24", 1, "with a prefix length"),
        ("fe80::1%eth0/64", 1, "with a prefix length"),
        ("10.0.0.1/24; reboot", 1, "with a prefix length"),
        ("224.0.0.1/4", 1, "multicast"),
        ("10.0.0.1/24", 2, "it has 1, and the pod has 2"),
        ("10.0.0.1/24,10.0.0.2/24", 1, "it has 2, and the pod has 1"),
        ("10.0.0.1/24,10.0.0.1/16", 2, "two ports one address"),
        pytest.param("," * 5000, 1, "longer than", id="long"),
    ],
)
def test_a_bad_annotation_is_explained(text, ports, message):
    with pytest.raises(ValueError, match=message):
        pod_addresses({"sfc-nic-ip": text}, ["feed", "orders"][:ports])
