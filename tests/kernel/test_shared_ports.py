"""Child links, bonds and tuning, through the agent on real drivers. The e1000e card is the far end."""

import pytest

from tests.kernel.node import CONFIG

RESOURCE, FAR, FAR_ADDRESS = "example.com/link", "enp2s0", "192.0.2.126"
CARDS = {"enp1s0": "0000:01:00.0", "enp129s0": "0000:81:00.0"}
FIRST, SECOND = CARDS
IPAM = "ipam: {type: host-local, subnet: 192.0.2.0/26, dataDir: /run/leases}"


def entry(settings):
    return f"{CONFIG}\npci: [{{name: {RESOURCE}, selectors: [{{drivers: [igb]}}], {settings}}}]\n"


@pytest.fixture
def far(vm, node):
    vm.shell(
        """modprobe bonding max_bonds=0; modprobe ipvlan; CNI_COMMAND=VERSION /usr/lib/cni/host-local
        for name in far one two; do ip netns add $name; done
        ip link set $1 netns far up; ip -n far address add $2/25 dev $1""",
        *(FAR, FAR_ADDRESS),
    )
    yield
    node.delete(*node.pods)
    for card in ("igb0", "igb1"):
        vm.monitor("set_link", card, "on")
    returned(vm)
    node.configure(CONFIG)
    script = """ip -n far link set $1 netns 1; for name in far one two; do ip netns delete $name; done
        ip link delete uplink || true; ip link set $2 down; ip link set $3 down"""
    vm.shell(script, FAR, *CARDS)


def returned(vm):
    vm.wait(lambda: vm.run("test", "-e", "/var/lib/hardpoint/attachments.json", check=False).returncode)


def start(node, pod, count=1):
    node.run_sandbox(pod, f"/run/netns/{pod}")
    return node.admit(pod, RESOURCE, count)


def reaches(vm, pod, address):
    ping = ("ip", "netns", "exec", pod, "busybox", "ping", "-c", "1", "-W", "1", address)
    vm.wait(lambda: vm.run(*ping, check=False).returncode == 0, timeout=60)


def test_ipvlan_children_of_a_bond_that_is_the_uplink(vm, node, far):
    vm.shell(
        """ip link add uplink type bond mode active-backup miimon 100
        for card; do ip link set $card down; ip link set $card master uplink; done
        ip link set uplink up; ip route add default dev uplink""",
        *CARDS,
    )
    node.configure(entry(f"mode: ipvlan, count: 2, network: {{name: feed0, {IPAM}}}"))
    vm.wait(lambda: node.devices(RESOURCE) == {"uplink-0": True, "uplink-1": True})
    for pod in ("one", "two"):
        assert start(node, pod).env["NETDEVICE_EXAMPLE_COM_LINK"] == "feed0"
        reaches(vm, pod, FAR_ADDRESS)
    assert "ipvlan  mode l2" in vm.shell("ip -n one -details link show feed0")
    reaches(vm, "one", vm.shell("ip -n two -4 -brief address show feed0").split()[-1].partition("/")[0])

    for card in ("igb0", "igb1"):
        vm.monitor("set_link", card, "off")
    vm.wait(lambda: "no member of uplink has a carrier" in node.http_get("/report")[1])
    node.delete("one", "two")
    returned(vm)
    assert vm.shell("find /run/leases -name '192.*'; ip -n one link show type ipvlan") == ""


def test_a_tuned_bond_fails_over_and_loses_no_connection(vm, node, far):
    def settings():
        script = "for card; do cat /sys/class/net/$card/address; ethtool -g $card; ethtool -k $card; done"
        return vm.shell(script, *CARDS)

    def report():
        vm.shell("ip link set lo alias $$")  # this agent scans only at an event
        return node.http_get("/report")[1]

    before = settings()
    tuning = "ethtool: {rings: {rx: 1024}, coalesce: {rxUsecs: 0}, features: {gro: off, tso: off}}"
    node.configure(
        entry(f"mode: exclusive, network: {{name: pair0, mtu: 1400, bond: {{}}, {tuning}, {IPAM}}}")
    )
    vm.wait(lambda: node.devices(RESOURCE).keys() >= set(CARDS.values()))
    node.wait_allocatable(RESOURCE, 2)
    assert start(node, "one", 2).env["NETDEVICE_EXAMPLE_COM_LINK"] == "pair0"
    reaches(vm, "one", FAR_ADDRESS)
    script = (
        "cat /sys/class/net/pair0/mtu /sys/class/net/pair0/bonding/active_slave; ethtool -g $1; ethtool -k $1"
    )
    shown = vm.run("ip", "netns", "exec", "one", "sh", "-ec", script, "sh", SECOND).stdout
    mtu, active = shown.split()[:2]
    assert mtu == "1400" and "RX:\t\t1024" in shown and "generic-receive-offload: off" in shown
    assert len(vm.shell("find /run/leases -name '192.*'").split()) == 1

    vm.shell(
        """mkfifo /run/said; ip netns exec far busybox nc -l -p 7000 <>/run/said >/run/heard 2>&1 &
        until ip netns exec far ss -ltn | grep -q 7000; do sleep 0.1; done; mkfifo /run/say
        ip netns exec one busybox nc $1 7000 <>/run/say >/dev/null 2>&1 &
        echo before >/run/say; timeout 60 sh -c 'until grep -q before /run/heard; do sleep 0.1; done'""",
        FAR_ADDRESS,
    )
    cards = ["igb0", "igb1"] if active == FIRST else ["igb1", "igb0"]
    try:
        vm.monitor("set_link", cards[0], "off")
        vm.wait(lambda: "the bond in pod default/one goes on without it" in report())
        vm.shell(
            "echo after >/run/say; timeout 60 sh -c 'until grep -q after /run/heard; do sleep 0.1; done'"
        )
        assert "has no carrier in pod" not in report()
        vm.monitor("set_link", cards[1], "off")
        vm.wait(lambda: "has no carrier in pod default/one" in report())
    finally:
        vm.shell("kill $(ip netns pids one) $(ip netns pids far); rm /run/say /run/said /run/heard")

    node.delete("one")
    returned(vm)
    assert settings() == before and vm.shell("ip -n one -oneline link | wc -l") == "1"
