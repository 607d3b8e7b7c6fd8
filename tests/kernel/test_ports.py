"""Ports of real drivers go into network namespaces and come back, while udev looks on."""

import compileall
import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests import link_tools
from tests.support import REPO

PF, PORT, VF, SPARE = "enp1s0", "enp129s0", "enp1s0v0", "enp2s0"
ADDRESSES = {PF: "0000:01:00.0", PORT: "0000:81:00.0", VF: "0000:01:10.0"}
PCI = "/sys/bus/pci/devices"
LINK_TOOLS = f"{sys.executable} -IS {link_tools.__file__}"
FAR_ADDRESS = "192.0.2.126"
IPAM = {"type": "host-local", "subnet": "192.0.2.0/25", "dataDir": "/run/leases"}

# All that the kernel shows of the link $1, but for its default qdiscs. The first line is JSON.
DUMP = """udevadm settle; ip -details -json address show dev $1
    ip -4 -oneline route show dev $1 table all; ip token get dev $1 2>&1 || true
    ip neighbour show dev $1 nud permanent; ip neighbour show proxy dev $1
    tc qdisc show dev $1 | grep -v ' 0: ' || true; tc class show dev $1 | grep -v '^class mq' || true
    tc filter show dev $1; tc filter show dev $1 ingress
    for group in -k -g -c -l -a -x -n --show-priv-flags --show-eee --show-fec; do
        ethtool $group $1 2>&1 || true
    done
    for flow in udp4 udp6; do ethtool -n $1 rx-flow-hash $flow 2>&1 || true; done
    ethtool $1 | grep -vE 'Speed:|Duplex:|Link detected:|MDI-X:'
    cd /proc/sys/net; grep -rs . ipv4/conf/$1 ipv4/neigh/$1 ipv6/conf/$1 ipv6/neigh/$1 || true"""
SET_UP = f"""ip token set ::7 dev $1; {LINK_TOOLS} $1 limits
    cd /proc/sys/net; echo 0 >ipv6/conf/$1/accept_ra; echo 2001:db8::5 >ipv6/conf/$1/stable_secret
    echo 9 >ipv6/conf/$1/hop_limit; echo 7 >ipv6/neigh/$1/mcast_solicit; echo 77 >ipv4/neigh/$1/gc_stale_time
    echo 2 >ipv4/conf/$1/rp_filter; echo 2 >ipv4/conf/$1/force_igmp_version
    ip link set $1 mtu 9000 alias feed txqueuelen 77 group 3 allmulticast on addrgenmode none up
    ip link property add dev $1 altname feed0; ethtool -G $1 rx 512; ethtool -L $1 combined 4
    ip address add 203.0.113.1/24 dev $1; ip route add 10.9.0.0/16 via 203.0.113.2
    ip neighbour add 203.0.113.9 lladdr 02:00:00:00:00:09 dev $1; ip neighbour add proxy 203.0.113.8 dev $1
    tc qdisc add dev $1 root handle 1: htb default 20
    tc class add dev $1 parent 1: classid 1:1 htb rate 900mbit quantum 9000
    tc class add dev $1 parent 1:1 classid 1:20 htb rate 100mbit ceil 900mbit quantum 9000
    tc qdisc add dev $1 parent 1:20 handle 20: fq_codel limit 999
    tc filter add dev $1 parent 1: protocol ip pref 5 u32 match ip dport 319 0xffff flowid 1:20
    tc qdisc add dev $1 clsact
    tc filter add dev $1 ingress protocol ip pref 7 flower ip_proto udp dst_port 9 action drop"""
# All that a pod with every capability can change. $2 is a name that the node has.
MAUL = rf"""ip link set $1 down; ip link set $1 name fast0; ip link property del dev fast0 altname feed0
    ip link property add dev fast0 altname $2 altname mine altname "$(printf 'a\377')"
    ip link set fast0 address 02:00:00:00:00:01 mtu 1200 alias "$(printf '\377')" txqueuelen 5 group 9
    ip link set fast0 arp off promisc on allmulticast off mode dormant gso_max_size 4096 gro_max_size 4096
    ethtool -K fast0 gro off tso off; ethtool -G fast0 rx 128; ethtool -C fast0 rx-usecs 50
    ethtool -L fast0 combined 2; ethtool -X fast0 weight 1 0; ethtool -N fast0 rx-flow-hash udp4 sdfn
    ethtool -A fast0 autoneg off rx off; ethtool -s fast0 wol p msglvl 1; ethtool -s fast0 $3
    ethtool --set-priv-flags fast0 legacy-rx on; {LINK_TOOLS} fast0 xdp tcx stamp
    tc qdisc add dev fast0 root netem loss 100%; echo 1 >/proc/sys/net/ipv4/conf/fast0/proxy_arp
    ip address add 192.0.2.1/24 dev fast0; ip link set fast0 up"""


class Ports:
    def __init__(self, vm):
        self.vm = vm

    def call(self, *words):
        """Gives the `result` or the `error`, and what was `logged`."""
        script = 'cd /run/ports; echo "$@" >calls; timeout 120 cat replies'
        return json.loads(self.vm.shell(script, *words))

    def result(self, *words):
        reply = self.call(*words)
        assert "error" not in reply, reply
        return reply["result"]

    def attach(self, name):
        self.vm.shell("[ -e /run/netns/pod ] || ip netns add pod")
        reply = self.call("attach", ADDRESSES[name], name, "pod")
        assert "error" not in reply, reply

    def check(self, name):
        return self.call("check", ADDRESSES[name])["result"]

    def release(self, name):
        """Gives what was logged."""
        reply = self.call("release", ADDRESSES[name])
        assert "error" not in reply, reply
        return reply["logged"]

    def end_pod(self, name):
        """The kernel hands the port back, and udev has its say."""
        script = 'ip netns delete pod; until [ "$(ls "$1")" ]; do sleep 0.1; done; udevadm settle'
        self.vm.shell(script, f"{PCI}/{ADDRESSES[name]}/net")

    def describe(self, name):
        script = DUMP if name == VF else f"{DUMP}; {LINK_TOOLS} $1 show"  # igbvf has no timestamps
        first, *rest = self.vm.shell(script, name).replace("linkdown ", "").splitlines()
        (link,) = json.loads(first)
        link["flags"] = set(link["flags"]) - {"NO-CARRIER", "LOWER_UP"}
        link["altnames"] = set(link.get("altnames", ()))
        link["addr_info"] = [each for each in link["addr_info"] if each["scope"] != "link"]
        passing = ("ifindex", "operstate", "qdisc")
        rest = [re.sub(r"(refcnt|direct_packets_stat) \d+", "", line) for line in rest]
        return {key: value for key, value in link.items() if key not in passing} | {"rest": rest}


@pytest.fixture(scope="module")
def ports(vm):
    compileall.compile_dir(REPO / "src", quiet=1)
    vm.shell(
        """mkdir /run/ports; mkfifo /run/ports/calls /run/ports/replies
        LD_LIBRARY_PATH=$3 "$1" -P "$2" /run/ports >/run/ports/log 2>&1 &""",
        *(sys.executable, Path(__file__).with_name("ports_guest.py"), os.environ.get("LD_LIBRARY_PATH", "")),
    )
    yield Ports(vm)
    vm.shell(
        """timeout 5 sh -c 'echo >/run/ports/calls'; rm -r /run/ports; ip -all netns delete
        echo 0 >/sys/bus/pci/devices/$1/sriov_numvfs
        cd /sys/bus/pci/drivers/igb; for card; do echo $card >unbind; echo $card >bind; done
        udevadm settle""",
        *(ADDRESSES[PF], ADDRESSES[PORT]),
    )


def test_a_port_is_as_it_left_whatever_the_pod_and_udev_did(vm, ports):
    vm.shell(SET_UP, PORT)
    before = ports.describe(PORT)
    assert {f"token ::7 dev {PORT}", "IPv4 limits 8192 8192"} <= set(before["rest"])
    for pod_ends_first, modes in ((False, "advertise 0x8"), (True, "speed 100 duplex full autoneg off")):
        ports.attach(PORT)
        vm.run("ip", "netns", "exec", "pod", "sh", "-ec", MAUL, "sh", PORT, PF, modes)
        assert "is no longer in pod" not in ports.check(PORT)
        if pod_ends_first:
            ports.end_pod(PORT)
            assert f"altname {PORT}" in vm.shell("ip -oneline link show fast0 | tr -d '\\377'")
        assert ports.release(PORT) == []
        after = ports.describe(PORT)
        assert set(after["rest"]) ^ set(before["rest"]) == set()
        assert after == before


def test_a_port_under_a_network_disk_stays_and_the_disk_goes_on_working(vm, ports):
    vm.shell(
        """modprobe nbd; ip netns add far; ip link set $2 netns far up; ip link set $1 up
        ip -n far address add 198.18.0.2/24 dev $2; ip address add 198.18.0.1/24 dev $1
        until busybox ping -c 1 -W 1 198.18.0.2; do :; done
        "$3" -IS "$4" /run/netns/far 198.18.0.2 >/dev/null 2>&1 & echo $! >/run/ports/disk
        until [ -e /sys/block/nbd0/pid ]; do kill -0 $!; sleep 0.2; done
        [ -e /run/netns/pod ] || ip netns add pod""",
        *(PF, SPARE, sys.executable, Path(__file__).with_name("network_disk.py")),
    )
    try:
        refusal = ports.call("attach", ADDRESSES[PF], PF, "pod")["error"]
        assert "is not moved: it carries a connection of the node with 198.18.0.2" in refusal
        vm.shell("dd if=/dev/zero of=/dev/nbd0 bs=4096 count=1 oflag=direct")
    finally:
        script = "kill -9 $(cat /run/ports/disk); while [ -e /sys/block/nbd0/pid ]; do sleep 0.2; done"
        vm.shell(script + "; ip -n far link set $1 netns 1; ip netns delete far", SPARE)
    ports.attach(PF)  # an address alone is no use
    assert ports.release(PF) == []
    vm.shell("ip address flush dev $1", PF)


def test_a_port_under_wireguard_stays(vm, ports):
    """As wg-quick does, a rule sends into the tunnel all that does not have its mark."""
    vm.shell(
        """ip link set $1 up; ip address add 198.18.0.1/24 dev $1; ip link add wg0 up type wireguard
        ip route add default dev wg0 table 51; ip rule add not fwmark 51 table 51
        [ -e /run/netns/pod ] || ip netns add pod""",
        PF,
    )
    try:
        ports.result("add_wireguard_peer", "wg0", "198.18.0.2", 51)
        refusal = ports.call("attach", ADDRESSES[PF], PF, "pod")["error"]
        assert "is not moved: it carries the node's tunnel wg0" in refusal
    finally:
        vm.shell("ip rule delete table 51; ip link delete wg0; ip address flush dev $1", PF)


def test_the_uplink_on_the_same_function_is_not_touched_while_the_port_is_away(vm, ports):
    """No emulated card has two interfaces to a function, so sysfs is made to list another card's there."""
    before, net = ports.describe(PORT), f"{PCI}/{ADDRESSES[PORT]}/net"
    vm.shell("ip link set $1 up; ip route add default dev $1", PF)
    uplink = ports.describe(PF)
    ports.attach(PORT)
    assert vm.shell('ls "$1"; stat -c %h "$1"', net) == "3"  # hidden, and still counted
    vm.shell(
        """ip netns exec pod sleep 600 >/dev/null 2>&1 & echo $! >/run/ports/holder
        until [ "$(ip netns pids pod)" ]; do sleep 0.1; done; ip netns delete pod
        mkdir -p /run/ports/both/net; ln -s "$(realpath /sys/class/net/$2)" /run/ports/both/net/
        mount --bind /run/ports/both/net "$1" """,
        *(net, PF),
    )
    try:
        ports.call("as_released", ADDRESSES[PORT])  # and a new record would see the mount as a rebind
        assert "it is not on the node" in ports.call("release", ADDRESSES[PORT])["error"]
        assert ports.describe(PF) == uplink
    finally:
        script = 'umount "$1"; kill $(cat /run/ports/holder); until [ "$(ls "$1")" ]; do sleep 0.1; done'
        vm.shell(script + "; ip route delete default", net)
    assert ports.release(PORT) == []
    assert ports.describe(PORT) == before


@pytest.fixture
def far(vm, ports):
    """The e1000e card is the far end of both igb cards' cables."""
    vm.shell(
        """modprobe bonding max_bonds=0; CNI_COMMAND=VERSION /usr/lib/cni/host-local
        for name in far one two; do ip netns add $name; done
        ip link set $1 netns far up; ip -n far address add $2/25 dev $1
        ip link set $3 down; ip link set $4 down""",
        *(SPARE, FAR_ADDRESS, PF, PORT),
    )
    yield
    for card in ("igb0", "igb1"):
        vm.monitor("set_link", card, "on")
    script = """ip link delete uplink || true; ip -n far link set $1 netns 1
        for name in far one two; do kill $(ip netns pids $name) || true; ip netns delete $name; done"""
    vm.shell(script, SPARE)


def entry(**settings):
    return json.dumps({"name": "a/b", "selectors": [{"drivers": ["igb"]}], **settings}, separators=",:")


def reaches(vm, pod, address):
    vm.shell('timeout 100 sh -c "until ip netns exec $1 busybox ping -c 1 -W 3 $2; do :; done"', pod, address)


def test_ipvlan_children_of_a_bond_that_is_the_uplink(vm, ports, far):
    vm.shell(
        """ip link add uplink type bond mode active-backup miimon 100
        for card; do ip link set $card master uplink; done
        ip link set uplink up; ip route add default dev uplink""",
        *(PF, PORT),
    )
    shared = entry(mode="ipvlan", count=2, network={"name": "feed0", "ipam": IPAM})
    vm.wait(lambda: ports.result("scan", shared) == [{"uplink-0": "", "uplink-1": ""}, []])
    for pod, child in (("one", "uplink-0"), ("two", "uplink-1")):
        assert ports.result("lend", shared, pod, child)["NETDEVICE_A_B"] == "feed0"
        reaches(vm, pod, FAR_ADDRESS)
    assert "ipvlan  mode l2" in vm.shell("ip -n one -details link show feed0")
    reaches(vm, "one", vm.shell("ip -n two -4 -brief address show feed0").split()[-1].partition("/")[0])

    for card in ("igb0", "igb1"):
        vm.monitor("set_link", card, "off")
    vm.wait(lambda: "no member of uplink has a carrier" in ports.result("scan", shared)[0]["uplink-0"])
    for child in ("uplink-0", "uplink-1"):
        ports.result("release", child)
    assert vm.shell("find /run/leases -name '192.*'; ip -n one link show type ipvlan") == ""


def test_a_macvlan_child_carries_a_vlan(vm, ports, far):
    vm.shell(
        """ip link set $1 up; ip -n far address flush dev $2
        ip -n far link add link $2 name far.7 up type vlan id 7; ip -n far address add $3/25 dev far.7""",
        *(PF, SPARE, FAR_ADDRESS),
    )
    tagged, child = entry(mode="macvlan", count=1, network={"vlan": 7, "ipam": IPAM}), f"{ADDRESSES[PF]}-0"
    assert ports.result("lend", tagged, "one", child)["NETDEVICE_A_B"] == f"{PF}.7"
    reaches(vm, "one", FAR_ADDRESS)
    ports.result("release", child)
    assert vm.shell("ip -n far link delete far.7; ip -n one -oneline link | wc -l") == "1"


def test_a_tuned_bond_fails_over_and_loses_no_connection(vm, ports, far):
    def settings():
        script = "for card; do cat /sys/class/net/$card/address; ethtool -g $card; ethtool -k $card; done"
        return vm.shell(script, PF, PORT)

    def say(word):
        vm.shell(
            'echo $1 >/run/say; timeout 100 sh -c "until grep -q $1 /run/heard; do sleep 0.2; done"', word
        )

    before = settings()
    tuning = {"rings": {"rx": 1024}, "channels": {"combined": 2}, "coalesce": {"rxUsecs": 20}}
    tuning["features"] = {"gro": False, "tso": False}
    network = {"name": "pair0", "mtu": 1400, "bond": {}, "ethtool": tuning, "ipam": IPAM}
    pair = entry(mode="exclusive", network=network)
    for _ in range(2):  # its container restarts
        assert ports.result("lend", pair, "one", ADDRESSES[PF], ADDRESSES[PORT])["NETDEVICE_A_B"] == "pair0"
    script = """cd /sys/class/net/pair0; cat mtu bonding/active_slave
        for group in -g -l -c -k; do ethtool $group $1; done"""
    mtu, active, *words = vm.run("ip", "netns", "exec", "one", "sh", "-ec", script, "sh", PORT).stdout.split()
    shown = ["RX: 1024", "Combined: 2", "rx-usecs: 20", "generic-receive-offload: off"]
    assert mtu == "1400" and [text for text in shown if text not in " ".join(words)] == []
    assert len(vm.shell("find /run/leases -name '192.*'").split()) == 1

    reaches(vm, "one", FAR_ADDRESS)
    vm.shell(
        """mkfifo /run/say /run/silence
        ip netns exec far busybox nc -l -p 7000 <>/run/silence >/run/heard 2>&1 &
        until ip netns exec far grep -q :1B58 /proc/net/tcp /proc/net/tcp6; do sleep 0.1; done
        ip netns exec one busybox nc $1 7000 <>/run/say >/dev/null 2>&1 &""",
        FAR_ADDRESS,
    )
    say("before")
    first, second = ("igb0", "igb1") if active == PF else ("igb1", "igb0")
    vm.monitor("set_link", first, "off")
    vm.wait(lambda: "the bond in pod default/one goes on without it" in str(ports.result("scan", pair)[1]))
    say("after")
    assert ports.check(PF) == ports.check(PORT) == ""
    vm.monitor("set_link", second, "off")
    vm.wait(lambda: all("has no carrier in pod" in ports.check(name) for name in (PF, PORT)))

    assert ports.release(PF) == ports.release(PORT) == []
    assert settings() == before
    assert vm.shell("find /run/leases -name '192.*'; ip -n one -oneline link | wc -l") == "1"


def test_a_virtual_function_that_is_unbound_while_held(vm, ports):
    vm.shell(
        """ip link set $1 up; echo 1 >/sys/class/net/$1/device/sriov_numvfs; udevadm settle
        ip link set $2 mtu 1400 alias orders up; ip address add 198.51.100.1/24 dev $2""",
        *(PF, VF),
    )
    before = ports.describe(VF)

    def rebind(mac):
        script = """cd /sys/bus/pci/drivers/igbvf
            echo $1 >unbind; ip link set $2 vf 0 mac $3; echo $1 >bind; udevadm settle"""
        vm.shell(script, ADDRESSES[VF], PF, mac)
        assert "is no longer in pod default/pod" in ports.check(VF)

    # This driver makes the pod's MAC the permanent one.
    ports.attach(VF)
    vm.shell("ip -n pod link set $1 down; ip -n pod link set $1 address 02:00:00:00:00:01 up", VF)
    ports.end_pod(VF)
    assert ports.release(VF) == []
    assert ports.describe(VF) | {"permaddr": ""} == before | {"permaddr": ""}

    ports.attach(VF)
    rebind("02:00:00:00:00:66")
    ports.attach(VF)  # its container restarts
    assert ports.check(VF) == ""
    rebind("02:00:00:00:00:77")
    (line,) = ports.release(VF)
    assert "02:00:00:00:00:77" in line
    assert ports.describe(VF) | {"permaddr": ""} == before | {"address": "02:00:00:00:00:77", "permaddr": ""}

    ports.attach(VF)
    vm.shell("echo 0 >/sys/class/net/$1/device/sriov_numvfs", PF)
    assert "is no longer in pod" in ports.check(VF)
    (line,) = ports.release(VF)
    assert "was unbound or removed" in line
