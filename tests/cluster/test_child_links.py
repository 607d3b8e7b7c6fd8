"""One port, many pods, on real macvlan links. Needs root, but no cluster."""

import itertools
import signal

import pytest

from hardpoint.testing import AdmissionError
from tests.cluster.ports_rig import FIRST, NIC, describe, rigged
from tests.cluster.test_port_network import Leases, answered
from tests.support import eventually

ONE, TWO = f"sfc-{FIRST}-0", f"sfc-{FIRST}-1"


@pytest.fixture
async def rig(host, kubelet, start_agent):
    async with rigged(host, kubelet, start_agent) as made:
        # The port is the node's uplink, which could never be lent whole.
        await made.configure("link set ens1f0 up", "route add default dev ens1f0")
        yield made


@pytest.fixture
def leases(tmp_path):
    (directory := tmp_path / "cni").mkdir()
    return Leases(directory)


async def start(rig, leases):
    settings = f"count: 2, exclude: [ens1f1], network: {{name: feed0, mtu: 1400, {leases.ipam}}}"
    await rig.start(settings, mode="macvlan", flags=leases.flags)


def children(pod):
    return [link for link in pod.ip("address show type macvlan") if link]


def address_of(pod):
    (link,) = children(pod)
    (address,) = (entry["local"] for entry in link["addr_info"] if entry["family"] == "inet")
    return address


async def test_pods_share_a_port_that_stays_on_the_node(rig, leases):
    rig.far.ip("address add 192.0.2.126/25 dev far0")
    before = describe(rig.node, FIRST)
    await start(rig, leases)
    env = (await rig.kubelet.allocate(NIC, [ONE])).env
    assert (env["NETDEVICE_SOLARFLARE_SMARTNIC"], env["PCIDEVICE_SOLARFLARE_SMARTNIC"]) == ("feed0", FIRST)
    assert env["LD_PRELOAD"].endswith("/libonload.so")
    first, second = rig.schedule("first", "", [ONE]), rig.schedule("second", "", [TWO])
    await rig.start_container(ONE)
    await rig.start_container(TWO)
    assert [(link["ifname"], link["mtu"]) for link in children(first)] == [("feed0", 1400)]
    assert answered(rig.far, first, address_of(first)) and answered(first, second, address_of(second))

    first.ip("link set feed0 down", "link set feed0 name mine")
    await rig.start_container(ONE)  # it restarts
    assert [link["ifname"] for link in children(first)] == ["mine"]
    address = address_of(first)
    first.ip("link delete mine")
    await eventually(lambda: "is no longer in pod default/first" in rig.problem(ONE))
    await rig.start_container(ONE)
    assert address_of(first) == address

    rig.far.ip("link set far0 down")
    await eventually(lambda: "has no carrier" in rig.problem(TWO))
    rig.far.ip("link set far0 up")
    await eventually(lambda: not rig.problem(TWO))

    second.close()
    for name in ("first", "second"):
        rig.delete(name)
    await rig.returned()
    assert not children(first) and not leases.held() and describe(rig.node, FIRST) == before


async def test_the_variable_names_each_of_two_children_of_one_port(rig):
    await rig.start("count: 2, exclude: [ens1f1]", mode="macvlan")
    env = (await rig.kubelet.allocate(NIC, [TWO, ONE])).env
    pod = rig.schedule("both", "", [TWO, ONE])
    await rig.start_container(TWO, ONE)
    assert env["NETDEVICE_SOLARFLARE_SMARTNIC"].split(",") == [link["ifname"] for link in children(pod)]


async def test_a_port_with_children_is_not_lent_whole_nor_the_reverse(rig, leases):
    rig.node.ip("route delete default")
    await start(rig, leases)
    rig.schedule("child", "", [ONE])
    await rig.start_container(ONE)
    await rig.agent.stop()
    await rig.start("exclude: [ens1f1]", allocatable=0)
    await eventually(lambda: rig.kubelet.devices.get(NIC, {}).get(FIRST) is False)
    whole = rig.schedule("whole")  # as if the kubelet had admitted it all the same
    with pytest.raises(AdmissionError, match="pod default/child has a macvlan link on it"):
        await rig.start_container()
    rig.delete("child")
    await eventually(lambda: ONE not in rig.records())
    await rig.start_container()
    assert describe(whole, FIRST)

    await rig.agent.stop()
    await rig.start("count: 2, exclude: [ens1f1]", mode="macvlan", allocatable=0)
    await eventually(lambda: rig.kubelet.devices.get(NIC, {}).get(ONE) is False)
    rig.delete("whole")
    await rig.kubelet.until_allocatable(NIC, 2)


async def test_a_kill_after_any_step_leaves_no_link_and_no_lease(rig, leases, request):
    await start(rig, leases)
    # The record, the link, its MTU, its state, the lease, and so on.
    for step in itertools.count(1) if request.config.getoption("--soak") else (1, 2, 5):
        rig.fuse.write_text(str(step))
        pod = rig.schedule("trader", "", [ONE])
        with pytest.raises(AdmissionError):
            await rig.start_container(ONE)
        await eventually(lambda: rig.agent.process.poll() == -signal.SIGKILL)
        last = rig.records()[ONE]["complete"]
        await start(rig, leases)
        await eventually(lambda: rig.records()[ONE]["complete"])
        assert [f"{address_of(pod)}/25"] == leases.held()
        rig.delete("trader")
        await rig.returned()
        assert not children(pod) and not leases.held(), step
        if last:
            break
