"""Ports move between real network namespaces, and nothing is lost. Needs root, but no cluster."""

import asyncio
import contextlib
import json
import random
import signal
import subprocess
import sys

import pytest

from hardpoint.testing import AdmissionError
from hardpoint.testing.onload_host import BRIDGE, show_interface
from tests.cluster.ports_rig import FIRST, NIC, SECOND, SET_UP, describe, rigged
from tests.released.files import released
from tests.support import HARDPOINT, clean_environment, eventually


@pytest.fixture
async def rig(host, kubelet, start_agent):
    async with rigged(host, kubelet, start_agent) as made:
        yield made


def is_ready(namespace, port=FIRST, address="192.0.2.1/24"):
    found = describe(namespace, port)
    return bool(found) and found["up"] and found["addresses"] == [address]


async def test_a_port_comes_back_as_it_was_however_its_pod_ends(rig):
    await rig.configure(
        *SET_UP,
        "link set ens1f0 txqueuelen 77 group 3 allmulticast on",
        "link property add dev ens1f0 altname enp59s0f0 altname eth0",
        "address add 10.4.0.1 peer 10.4.0.2 dev ens1f0 label ens1f0:p",
        "address add 10.5.0.1/24 dev ens1f0 valid_lft 3600 preferred_lft 3600 noprefixroute",
        "route add 10.6.0.0/24 dev ens1f0",
        "route add 10.3.0.0/16 via 10.6.0.1 proto static",
        "route add 10.8.0.0/16 via 10.77.0.1 dev ens1f0 onlink",
        "route add 10.2.0.0/16 via inet6 2001:db8:f::2",
        "route add 2001:db8:9::/48 via 2001:db8:f::2 src 2001:db8:f::1",
    )
    before = describe(rig.node, FIRST)
    await rig.start()
    for namespace_dies in (False, True):
        pod = rig.schedule("trader")
        pod.ip("link add eth0 type bridge")
        await rig.start_container()
        assert is_ready(pod) and describe(pod, FIRST)["name"] == "ens1f0"
        assert describe(rig.node, FIRST) is None
        pod.ip("link set ens1f0 down", "link set ens1f0 name fast0 mtu 1400 alias mine")
        pod.ip(
            "link set fast0 txqueuelen 5 group 9 broadcast 02:ff:ff:ff:ff:ff",
            "link set fast0 arp off promisc on allmulticast off multicast off",
            "link property del dev fast0 altname enp59s0f0",
            "link property add dev fast0 altname ens1f0 altname ens1f1 altname mine",
        )
        await rig.start_container()
        assert is_ready(pod) and describe(pod, FIRST)["name"] == "fast0"
        if namespace_dies:
            pod.close()
        rig.delete("trader")
        await rig.returned()
        assert describe(rig.node, FIRST) == before


async def test_ports_take_their_own_addresses_and_a_free_name(rig):
    await rig.configure("link set ens1f0 name eth0")
    await rig.start()
    grant = await rig.kubelet.allocate(NIC, [SECOND, FIRST])
    assert grant.env["NETDEVICE_SOLARFLARE_SMARTNIC"] == "sfc3b000,ens1f1"
    pod = rig.schedule("both", "192.0.2.1/24, 2001:db8:b::1/64", [SECOND, FIRST])
    pod.ip("link add eth0 type bridge", "link add ens1f1 type bridge")
    with pytest.raises(AdmissionError, match="cannot be named ens1f1: the pod has another interface"):
        await rig.start_container(SECOND, FIRST)
    assert describe(rig.node, FIRST) and describe(rig.node, SECOND)
    pod.ip("link delete ens1f1")
    await rig.start_container(SECOND, FIRST)
    assert is_ready(pod) and is_ready(pod, SECOND, "2001:db8:b::1/64")
    assert [describe(pod, port)["name"] for port in (FIRST, SECOND)] == ["sfc3b000", "ens1f1"]
    assert {link["ifname"] for link in pod.ip("link show type bridge")} == {"eth0"}

    # They come back under each other's names.
    await rig.agent.stop()
    pod.ip("link delete eth0", f"link set ens1f1 netns {rig.node.pid} name eth0")
    pod.ip(f"link set sfc3b000 netns {rig.node.pid} name ens1f1")
    await rig.settled()
    rig.delete("both")
    await rig.start()
    await rig.returned()
    assert [describe(rig.node, port)["name"] for port in (FIRST, SECOND)] == ["eth0", "ens1f1"]


def as_released(rig):
    """Cuts the record down to the fields that 0.1.0 wrote."""
    stored = json.loads(rig.state_file.read_text())
    attachment = stored["records"][FIRST]["attachment"]
    known = released("attachments.json")["records"][FIRST]["attachment"]["saved"]
    attachment["saved"] = {key: attachment["saved"][key] for key in known}
    rig.state_file.write_text(json.dumps(stored))


@pytest.mark.parametrize("by_the_release", [False, True])
async def test_the_other_interface_of_a_function_is_never_taken_for_the_port(rig, by_the_release):
    await rig.configure(*SET_UP, "link add uplink address 00:0f:53:00:00:12 up type bridge")
    before, uplink = describe(rig.node, FIRST), rig.node.ip("link show uplink")
    await rig.start()
    pod = rig.schedule("trader")
    await rig.start_container()
    await rig.settled()
    if by_the_release:
        as_released(rig)
    # It is not even in use, and the record does not know of it.
    show_interface(rig.host, FIRST, "uplink", "00:0f:53:00:00:12", uplink[0]["ifindex"])

    # As in a namespace that has lost its name, and that the kernel has not yet taken apart.
    limbo = rig.namespace()
    pod.ip(f"link set ens1f0 netns {limbo.pid}")
    await eventually(lambda: "is no longer in pod" in rig.problem())
    with pytest.raises(AdmissionError, match="ens1f0 is neither in the pod nor on the node"):
        await rig.start_container()
    rig.delete("trader")
    lists = rig.runtime.lists
    await eventually(lambda: rig.runtime.lists > lists + 4)
    assert FIRST in rig.records() and rig.node.ip("link show uplink")[0]["address"] == uplink[0]["address"]

    limbo.ip(f"link set ens1f0 netns {rig.node.pid} name zz0")
    await rig.returned()
    assert describe(rig.node, FIRST) == before
    assert "UP" in rig.node.ip("link show uplink")[0]["flags"]
    await rig.kubelet.until_allocatable(NIC, 2)


async def test_a_taken_name_costs_no_other_setting(rig):
    await rig.configure(*SET_UP, "link property add dev ens1f0 altname lost altname kept")
    before = describe(rig.node, FIRST)
    await rig.start()
    pod = rig.schedule("trader")
    await rig.start_container()
    pod.ip("link set ens1f0 mtu 1400")
    rig.node.ip("link add ens1f0 type bridge", "link add lost type bridge")
    rig.delete("trader")
    expected = before | {"altnames": ["kept"]}
    routes = [each | {"dev": "sfc3b000"} for each in before["routes"]]
    await eventually(lambda: describe(rig.node, FIRST) == expected | {"name": "sfc3b000", "routes": routes})
    assert FIRST in rig.records()
    rig.node.ip("link delete ens1f0")
    await rig.returned()
    assert describe(rig.node, FIRST) == expected
    assert "cannot add the altname lost" in rig.agent.log()


async def test_a_port_that_the_node_has_put_to_use_since_or_that_is_gone_is_left_alone(rig):
    await rig.start()
    pod = rig.schedule("both", ",", [FIRST, SECOND])
    await rig.start_container(FIRST, SECOND)
    await rig.agent.stop()
    pod.ip(f"link set ens1f0 netns {rig.node.pid} name wan", f"link set ens1f1 netns {rig.namespace().pid}")
    rig.host.remove(f"{BRIDGE}/{SECOND}/driver")
    await rig.configure("link set wan mtu 1400 up", "route add default dev wan")
    before = describe(rig.node, FIRST)
    rig.delete("both")
    await rig.start(allocatable=0)
    await rig.returned()
    assert describe(rig.node, FIRST) == before


async def test_a_port_that_the_node_needs_is_withdrawn_and_never_moved(rig):
    await rig.configure(
        *SET_UP, "link add br0 up type bridge", "link set ens1f1 up", "address add 10.1.0.1/24 dev ens1f1"
    )
    await rig.start(env={"NODE_IP": "10.200.0.1", "KUBERNETES_SERVICE_HOST": "10.96.0.1"})
    both = "10.20.0.0/16 nexthop via 203.0.113.2 nexthop via 10.1.0.2"
    uses = {
        "carries a default route": "route {} default via 203.0.113.2 table 9",
        "a default route": "route {} default via 2001:db8:f::2 table 9",
        "has the node's address": "address {} 10.200.0.1/32 dev ens1f0",
        "the route to the API server": "route {} 10.96.0.0/12 via 203.0.113.2",
        "one path of the route to 10.20.0.0/16": "route {} " + both,
    }
    changes = {why: (command.format("add"), command.format("del")) for why, command in uses.items()}
    changes["with nhid"] = "nexthop add id 5 via 203.0.113.2 dev ens1f0", "nexthop del id 5"
    changes["a member of br0"] = "link set ens1f0 master br0", "link set ens1f0 nomaster"
    master = rig.host.path(f"{BRIDGE}/{FIRST}/net/ens1f0/master")
    for why, (begin, end) in changes.items():
        rig.node.ip(begin, *["route add 10.30.0.0/16 nhid 5"] * ("nexthop add" in begin))
        await eventually(lambda begin=begin: master.is_symlink() == ("master" in begin))
        before = describe(rig.node, FIRST)
        rig.schedule("trader")
        with pytest.raises(AdmissionError, match=f"is not moved: it .*{why}"):
            await rig.start_container()
        assert describe(rig.node, FIRST) == before and not rig.records()
        rig.delete("trader")
        await rig.kubelet.until(lambda: not rig.kubelet.devices[NIC][FIRST])
        rig.node.ip(end)
        await rig.kubelet.until_allocatable(NIC, 2)


async def test_the_container_waits_for_the_link_and_an_excluded_port_stays(rig):
    await rig.configure("link set ens1f0 mode dormant")  # like a link that is still training
    await rig.start("exclude: [mine]")
    pod = rig.schedule("trader")
    starting = asyncio.create_task(rig.start_container())
    await eventually(lambda: is_ready(pod) and pod.ip("link show ens1f0")[0]["operstate"] == "DORMANT")
    assert not rig.records()[FIRST]["complete"]
    pod.ip("link set ens1f0 state up")
    await starting
    assert rig.records()[FIRST]["complete"]

    rig.schedule("late", ports=[SECOND])
    await rig.configure("link set ens1f1 name mine")
    with pytest.raises(AdmissionError, match="exclude or match leaves it out"):
        await rig.start_container(SECOND)
    assert describe(rig.node, SECOND)


async def test_a_move_that_fails_half_way_is_undone(rig):
    await rig.configure(*SET_UP)
    before = describe(rig.node, FIRST)
    await rig.start()
    pod = rig.namespace()
    switch_off = "echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6"
    subprocess.run([*pod.prefix, "sh", "-c", switch_off], check=True)
    rig.runtime.run("trader", pod.path, {"sfc-nic-ip": "2001:db8:a::1/64"})
    rig.kubelet.pods["trader"] = {NIC: [FIRST]}
    with pytest.raises(AdmissionError, match="cannot add the address 2001:db8:a::1/64"):
        await rig.start_container()
    assert describe(rig.node, FIRST) == before and not rig.records()


async def test_cleanup_takes_a_port_from_a_running_pod(rig):
    await rig.configure(*SET_UP)
    before = describe(rig.node, FIRST)
    await rig.start()
    rig.schedule("trader")
    await rig.start_container()
    await rig.agent.stop()
    assert describe(rig.node, FIRST) is None
    script = (
        "import sys; from hardpoint.ports.attach import records; from hardpoint.config import Options;"
        "from hardpoint.providers import installed;"
        "options = Options(host_root=sys.argv[1], state_dir=sys.argv[2]);"
        "print([each.sandbox.pod for each in records.recorded(options)],"
        " records.release_all(options, lambda: installed([])))"
    )
    command = [*rig.node.prefix, sys.executable, "-c", script, rig.host.root, rig.state_file.parent]
    assert subprocess.check_output(command, text=True) == "['trader'] {}\n"
    assert describe(rig.node, FIRST) == before and not rig.state_file.exists()


async def test_outside_the_nodes_namespace_no_port_is_offered(rig):
    """The simulated host borrows the real procfs entries, as a pod without hostNetwork would see them."""
    (config := rig.kubelet.root / "c.yaml").write_text("onload: {mode: exclusive}")
    for name in ("self", "1"):
        rig.host.write(f"/proc/{name}/net/dev", "")
    script = (
        'cd "$3/proc"; mount --bind /proc/$1/net/dev 1/net/dev; mount --bind /proc/$2/net/dev self/net/dev'
    )
    flags = ["--host-root", rig.host.root, "--config", config, "--kubelet-root", rig.kubelet.root / "none"]
    flags += ["--state-dir", rig.state_file.parent]
    for ours, offered in ((rig.namespace(), False), (rig.node, True)):
        mounting = ["unshare", "--mount", "sh", "-ec", f'{script}; shift 3; exec "$@"', "-"]
        command = [*ours.prefix, *mounting, rig.node.pid, ours.pid, rig.host.root, *HARDPOINT, "scan", *flags]
        shown = subprocess.check_output(list(map(str, command)), env=clean_environment(), text=True)
        assert (FIRST in shown, "give it hostNetwork" in shown) == (offered, not offered)


async def killed(rig):
    await eventually(lambda: rig.agent.process.poll() == -signal.SIGKILL)


@pytest.mark.parametrize("pod_survives", [True, False])
async def test_a_kill_after_each_step_of_a_move_is_repaired(rig, pod_survives):
    await rig.configure(*SET_UP)
    before = describe(rig.node, FIRST)
    await rig.start()
    for step in range(1, 8):  # record, move, up, address, route, rule and record
        rig.fuse.write_text(str(step))
        pod = rig.schedule("trader")
        with pytest.raises(AdmissionError):
            await rig.start_container()
        await killed(rig)
        assert rig.records()[FIRST]["complete"] == (step == 7)
        await rig.settled()
        if pod_survives:
            await rig.start()
            await eventually(lambda: rig.records()[FIRST]["complete"])  # with no call from the kubelet
            assert is_ready(pod)
            rig.delete("trader")
        else:
            rig.delete("trader")
            await rig.start()
        await rig.returned()
        assert describe(rig.node, FIRST) == before, f"after step {step}"


async def test_a_kill_after_each_step_of_a_return_is_repaired(rig):
    await rig.configure(*SET_UP)
    before = describe(rig.node, FIRST)
    await rig.start()
    for step in range(1, 20):
        pod = rig.schedule("trader")
        await rig.start_container()
        pod.ip("link set ens1f0 down", "link set ens1f0 name fast0 mtu 1400")
        rig.fuse.write_text(str(step))
        rig.delete("trader")
        await killed(rig)
        last = not rig.records()
        await rig.start()
        await rig.returned()
        assert describe(rig.node, FIRST) == before, f"after step {step}"
        if last:
            break
    assert step == 9  # rule, move, down, MTU, up, two addresses, route and record


@pytest.mark.timeout(3600)
async def test_no_port_is_stranded_by_kills_at_random_moments(rig, request):
    chance = random.Random(4)
    await rig.configure(*SET_UP)
    before = {port: describe(rig.node, port) for port in (FIRST, SECOND)}
    addresses = {FIRST: "192.0.2.1/24", SECOND: "2001:db8:b::1/64"}

    async def start_container(ports):
        with contextlib.suppress(AdmissionError):
            await rig.start_container(*ports)
            return True

    async def kill_during(work):
        """After some step, or at a time of its own, whichever comes first."""
        rig.fuse.write_text(str(chance.randint(1, 12)))
        await asyncio.gather(work, asyncio.sleep(chance.expovariate(4)), return_exceptions=True)
        await rig.agent.stop(signal.SIGKILL)
        rig.fuse.unlink(missing_ok=True)

    await rig.start()
    for _ in range(60 if request.config.getoption("--soak") else 3):
        ports = chance.choice([[FIRST], [SECOND], [FIRST, SECOND]])
        pod = rig.schedule("trader", ",".join(map(addresses.get, ports)), ports)
        starting = asyncio.create_task(start_container(ports))
        await kill_during(asyncio.sleep(0))
        await starting
        if chance.random() < 0.7:
            await rig.start()
            await eventually(lambda ports=ports: start_container(ports))
            assert all(is_ready(pod, port, addresses[port]) for port in ports)
        if chance.random() < 0.5:
            pod.close()
        rig.delete("trader")
        await kill_during(asyncio.sleep(chance.random()))
        await rig.start()
        await rig.returned()
        pod.close()
        assert {port: describe(rig.node, port) for port in before} == before
