"""The `network` key, and what a container is told of its ports."""

import msgspec
import pytest

from hardpoint._util.errors import ConfigError
from hardpoint.kubelet.deviceplugin.preference import prefer
from hardpoint.ports.network import Network, PortConfig, PortNetwork, Route, resolve
from hardpoint.testing import simulate
from hardpoint.testing.onload_host import BRIDGE, PORTS, plug_port, show_interface
from hardpoint.testing.pci_host import show_interface_at
from tests.support import load, offer_of, scan

FIRST, SECOND = PORTS


def network(text):
    return load(f"onload: {{mode: exclusive, network: {text}}}").providers["onload"].network


def test_a_plugin_gets_its_keys_and_types_as_written():
    found = network(
        "{MTU: '9000', ipam: {type: x, dataDir: /a, fast: True, n: 5, s: '5', id: 007, r: [{m: 1}]}}"
    )
    assert found.mtu == 9000
    assert msgspec.json.encode(found.ipam) == (
        b'{"type":"x","dataDir":"/a","fast":true,"n":5,"s":"5","id":"007","r":[{"m":1}]}'
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{route: []}", "did you mean routes"),
        ("{addresses: [192.0.2.1/24]}", "addresses: unknown key"),
        ("{vlan: 4095}", "vlan: '4095' will not do"),
        ("{mtu: 9k}", "mtu: '9k' will not do"),
        ("{name: a/b}", "name: 'a/b' will not do"),
        ("{name: eth0}", "taken in every pod"),
        ("{name: marketdatafeed, vlan: 100}", "too long for the VLAN's link"),
        ("{routes: [{dst: 10.9.0.1/16}]}", r"routes\[0\].dst: '10.9.0.1/16' is not a network"),
        ("{routes: [{dst: 10.9.0.0/16, gw: 'fd00::1'}]}", "give an IPv4 router"),
        ("{routes: [{dst: 10.9.0.0/16, gw: 10.0.0.1/24}]}", "gw: '10.0.0.1/24' is not an address"),
        ("{ipam: host-local}", "ipam: expected 'key: value' lines"),
        ("{ipam: {type: ../../bin/sh}}", "a plugin's file name"),
        ("{ipam: {type: whereabouts}}", "another pod would get a live address"),
        ("{sysctls: {kernel.panic: 1}}", "'kernel.panic' is not a network sysctl"),
        ("{sysctls: {net.ipv4/../../kernel.panic: 1}}", "is not a network sysctl"),
        ('{sysctls: {net.core.somaxconn: "1\\n2"}}', "must be one line"),
        ("{ethtool: {rings: {rx: -1}}}", "rx: '-1' will not do"),
        ("{ethtool: {features: {'g*': true}}}", "is not a feature"),
        pytest.param("{routes: [%s]}" % ("{dst: 10.0.0.0/8}," * 65), "limit of 64", id="many"),
    ],
)
def test_a_bad_network_is_explained(text, message):
    with pytest.raises(ConfigError, match=message):
        network(text)


def test_tuning_is_read_as_users_type_it():
    found = network(
        "{sysctls: {net.ipv4.conf.IFNAME.arp_ignore: 2, net.ipv4.tcp_rmem: 1 2 3},"
        " ethtool: {coalesce: {rx-usecs: '0'}, features: {gro: off, lro: 'True'}}}"
    )
    assert {key: str(value) for key, value in found.sysctls.items()} == {
        "net.ipv4.conf.IFNAME.arp_ignore": "2",
        "net.ipv4.tcp_rmem": "1 2 3",
    }
    assert (found.ethtool.coalesce.rx_usecs, found.ethtool.features) == (0, {"gro": False, "lro": True})


def test_only_ports_that_hardpoint_moves_have_a_network():
    with pytest.raises(ConfigError, match="set mode to exclusive"):
        load("onload: {mode: multus, pools: [{name: a, ports: [a], network: {keep: true}}]}")


def test_later_keys_win_and_addresses_take_the_place_of_ipam():
    pool = Network(keep=True, mtu=9000, ipam={"type": "x"}, routes=(Route("239.0.0.0/8"),))
    assert resolve(pool, [PortConfig(name="a")]).ipam == pool.ipam
    configs = PortConfig(name="a", keep=False), PortConfig(name="b", addresses=("FD00::A/64",), routes=())
    assert resolve(pool, configs) == PortNetwork(name="b", mtu=9000, addresses=("fd00::a/64",))


def grants(host, settings=""):
    resources = scan(host, f"onload: {{mode: exclusive, {settings}}}", "onload").resources
    return {each.name: each.grant(each.devices) for each in resources}


def test_a_pools_network_takes_the_place_of_the_sections(host):
    pools = "pools: [{name: feed, ports: [ens1f0], network: {name: feed0}}, {name: b, ports: [ens1f1]}]"
    given = grants(simulate(host.root, "onload"), f"network: {{vlan: 7}}, {pools}")
    assert given["solarflare/feed"].env["NETDEVICE_SOLARFLARE_FEED"] == "feed0"
    assert given["solarflare/b"].env["NETDEVICE_SOLARFLARE_B"] == "ens1f1.7"


def test_a_port_has_its_own_clock_or_may_read_its_cards(host):
    def clocks():
        (grant,) = grants(host).values()
        nodes = {(node.target, node.permissions) for node in grant.nodes if "ptp" in node.target}
        return grant.env.get("PTPDEVICE_SOLARFLARE_SMARTNIC"), nodes

    simulate(host.root, "onload")
    assert clocks() == (None, set())
    host.directory(f"{BRIDGE}/{FIRST}/ptp/ptp4")
    host.plug("/dev/ptp4")
    assert clocks() == ("/dev/ptp4,/dev/ptp4", {("/dev/ptp4", "r")})
    host.directory(f"{BRIDGE}/{SECOND}/ptp/ptp2")
    host.plug("/dev/ptp2")
    assert clocks()[0] == "/dev/ptp4,/dev/ptp2"


def test_a_bond_is_named_once_and_is_given_ports_of_different_cards(host):
    simulate(host.root, "onload")
    plug_port(host, "0000:3c:00.0")
    show_interface(host, "0000:3c:00.0", "ens2f0", "00:0f:53:00:00:20")
    (ports,) = scan(host, "onload: {mode: exclusive, network: {name: feed0, bond: {}}}", "onload").resources
    devices = {device.id: device for device in ports.devices}
    assert prefer(offer_of(devices), list(devices), [], 2) == [FIRST, "0000:3c:00.0"]
    assert ports.grant(ports.devices).env["NETDEVICE_SOLARFLARE_SMARTNIC"] == "feed0"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("mode: macvlan, network: {keep: true}", "stay on the node"),
        ("mode: ipvlan, network: {vlan: 5}", "use macvlan"),
        ("mode: macvlan, network: {bond: {}}", "make the bond on the node"),
        ("mode: macvlan, network: {ethtool: {rings: {rx: 64}}}", "has only features"),
        ("mode: exclusive, network: {keep: true, bond: {}}", "remove keep or bond"),
        ("mode: exclusive, count: 4", "count: "),
    ],
)
@pytest.mark.parametrize("section", ["onload: {%s}", "pci: [{name: a, selectors: [{drivers: [sfc]}], %s}]"])
def test_what_a_mode_cannot_do_is_refused(section, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(section % settings)


def test_a_bonds_members_are_shared_as_the_bond_and_a_bridges_are_not(host):
    simulate(host.root, "onload")
    for address, master in ((FIRST, "bond0"), (SECOND, "br0")):
        show_interface_at(host, "/sys/devices/virtual", master, "02:00:00:00:00:01")
        host.link(f"{BRIDGE}/{address}/net/{PORTS[address][0]}/master", f"/sys/devices/virtual/net/{master}")
    host.directory("/sys/devices/virtual/net/bond0/bonding")
    found = scan(host, "onload: {mode: macvlan, pools: [{name: feed, ports: [bond0], count: 2}]}", "onload")
    feed, rest = found.resources
    assert [(device.id, device.problem) for device in feed.devices] == [
        ("sfc-bond0-0", ""),
        ("sfc-bond0-1", ""),
    ]
    assert feed.grant(feed.devices[:1]).env["NETDEVICE_SOLARFLARE_FEED"] == "bond0"
    assert not rest.devices and "belongs to br0" in found.withdrawn[SECOND]


def test_one_pool_is_shared_while_another_is_lent_whole(host):
    pools = "pools: [{name: feed, ports: [ens1f0], mode: macvlan}]"
    feed, rest = scan(
        simulate(host.root, "onload"), f"onload: {{mode: exclusive, {pools}}}", "onload"
    ).resources
    assert (len(feed.devices), [device.id for device in rest.devices]) == (110, [SECOND])
    assert "LD_PRELOAD" in feed.devices[0].grant.env and "LD_PRELOAD" not in rest.devices[0].grant.env
