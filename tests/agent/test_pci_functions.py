"""The agent's life with PCI functions."""

import json
import os

import pytest

from hardpoint.testing import AdmissionError, pci_host, simulate
from tests.support import eventually, reported

VF = [f"0000:18:01.{number}" for number in range(6)]
FAST, DPDK, OTHER = "devic.es/fast", "devic.es/dpdk", "devic.es/other"
INFO = "/var/run/k8s.cni.cncf.io/devinfo/dp"


def problem(agent, resource, id):
    replicas = (reported(agent.port, "resources") or {}).get(resource, {}).get("replicas", ())
    return "".join(each["problem"] for each in replicas if id in each["ids"])


async def test_functions_come_go_and_change_their_drivers(host, kubelet, start_agent):
    simulate(host.root, "pci")
    config = """pci:
    - {name: fast, selectors: [{drivers: [iavf, mlx5_core], devices: [1889, 101e]}]}
    - {name: dpdk, selectors: [{drivers: [vfio-pci]}]}"""
    agent = await start_agent("--rescan-interval", "0.3", config=config)
    await kubelet.until_allocatable(FAST, 6)
    await kubelet.until_allocatable(DPDK, 2)
    written = json.loads(host.path(f"{INFO}/devic.es-fast-{VF[0]}-device.json").read_text())
    assert written == {"type": "pci", "version": "1.1.0", "pci": {"pci-address": VF[0]}}

    await kubelet.admit("pair", FAST, 2)
    await kubelet.admit("one", FAST)
    assert kubelet.pods == {"pair": {FAST: ["0000:d8:01.0", "0000:d8:01.1"]}, "one": {FAST: [VF[0]]}}

    pci_host.rebind(host, VF[0], "vfio-pci")
    await eventually(lambda: "is bound to vfio-pci: bind it to iavf" in problem(agent, FAST, VF[0]))
    await eventually(lambda: "still holds" in problem(agent, DPDK, VF[0]))
    kubelet.delete("one")
    await kubelet.until_allocatable(DPDK, 3)
    pci_host.make_vfs(host, pci_host.SPARE, ["vfio-pci"] * 2)
    await kubelet.until_allocatable(DPDK, 5)

    held = (await kubelet.admit("dpdk", DPDK)).env["PCIDEVICE_DEVIC_ES_DPDK"]
    for card in (pci_host.INTEL, pci_host.SPARE):
        pci_host.remove_vfs(host, card)
    gone = (
        f"lost: {held} is no longer found; nothing matches: there is no virtual function on {pci_host.INTEL}"
    )
    await eventually(lambda: gone in problem(agent, DPDK, held))
    pci_host.make_vfs(host, pci_host.INTEL, ["vfio-pci"] * 6)
    await kubelet.until_allocatable(DPDK, 6)


async def test_functions_of_one_iommu_group_never_go_to_different_pods(host, kubelet, start_agent):
    ids = [f"0000:5e:00.{number}" for number in range(4)]
    for id, group in zip(ids, (7, 7, 7, 8), strict=True):
        pci_host.plug_function(host, id, "8086:1572", "vfio-pci", group=group)
    config = f"""pci:
    - {{name: other, selectors: [{{pciAddresses: ["{ids[2]}"]}}]}}
    - {{name: dpdk, selectors: [{{pciAddresses: {[*ids[:2], ids[3]]}}}]}}"""
    agent = await start_agent("--rescan-interval", "0.3", config=config)
    await kubelet.until_allocatable(DPDK, 3)
    await kubelet.until_allocatable(OTHER, 1)

    await kubelet.admit("alone", DPDK)
    await kubelet.admit("first", DPDK)
    assert [kubelet.pods[pod][DPDK] for pod in ("alone", "first")] == [[ids[3]], [ids[0]]]
    for resource, id in ((DPDK, ids[1]), (OTHER, ids[2])):  # at once, as a kubelet with an older list would
        with pytest.raises(AdmissionError, match="withheld"):
            await kubelet.allocate(resource, [id])
    await kubelet.until(lambda: not (kubelet.devices[DPDK][ids[1]] or kubelet.allocatable(OTHER)))

    kubelet.delete("first")
    await kubelet.until_allocatable(DPDK, 3)
    grant = await kubelet.admit("both", DPDK, 2)
    assert [each.container_path for each in grant.nodes] == ["/dev/vfio/7", "/dev/vfio/vfio"]

    await eventually(lambda: len(reported(agent.port, "holds")) == 3)
    kubelet.delete("both")  # and its successor comes before the agent has heard of that
    await kubelet.admit("successor", DPDK, 2)

    await agent.stop()
    await kubelet.until(lambda: not kubelet.allocatable(DPDK))
    agent = await start_agent(config=config)
    await kubelet.until_allocatable(DPDK, 3)
    await eventually(lambda: "successor" in str(reported(agent.port, "holds")))
    kubelet.delete("successor")  # but the two halves of its group do not go to two pods
    await kubelet.admit("half", DPDK)
    with pytest.raises(AdmissionError, match="withheld"):
        await kubelet.allocate(DPDK, [ids[1]])


async def test_a_container_gets_the_audio_of_its_own_card(host, kubelet, start_agent):
    for bus, model, group in ((0x5E, "1eb8", 7), (0x5F, "2204", 8)):
        pci_host.plug_function(host, f"0000:{bus:x}:00.0", f"10de:{model}", "vfio-pci", "030200", group=group)
        pci_host.plug_function(host, f"0000:{bus:x}:00.1", "10de:10f8", "vfio-pci", "040300", group=group)
    config = """pci:
    - {name: old, selectors: [{devices: [1eb8]}]}
    - {name: new, selectors: [{devices: ["2204"]}]}
    - {name: audio, selectors: [{devices: [10f8]}]}"""
    await start_agent(config=config)
    for name, count in (("old", 1), ("new", 1), ("audio", 2)):
        await kubelet.until_allocatable(f"devic.es/{name}", count)
    for pod, card, audio in (("first", "new", "0000:5f:00.1"), ("second", "old", "0000:5e:00.1")):
        await kubelet.admit_limits(pod, {f"devic.es/{card}": 1, "devic.es/audio": 1}, pause=0.3)
        assert kubelet.pods[pod]["devic.es/audio"] == [audio]


async def test_a_function_that_has_lost_vfio_is_unhealthy_until_it_is_back(host, kubelet, start_agent):
    simulate(host.root, "pci")
    config = "pci: [{name: dpdk, selectors: [{pfNames: ['ens2f0#4']}]}]"
    agent = await start_agent("--rescan-interval", "0.1", config=config)
    await kubelet.until_allocatable(DPDK, 1)
    pci_host.rebind(host, VF[4], "")
    await eventually(lambda: "bound to no driver" in problem(agent, DPDK, VF[4]))
    pci_host.rebind(host, VF[4], "iavf")
    pci_host.add_interface(host, VF[4], "ens2f0v4")
    await eventually(lambda: "(ens2f0v4) is bound to iavf now" in problem(agent, DPDK, VF[4]))
    pci_host.rebind(host, VF[4], "vfio-pci")
    await kubelet.until_allocatable(DPDK, 1)


def leads_to(host, node):
    """The host's file that a container would get for a node of its grant."""
    return os.readlink(node.host_path).rpartition("/..")[2] if os.path.islink(node.host_path) else None


async def test_a_path_keeps_its_meaning_when_one_of_a_functions_files_goes(host, kubelet, start_agent):
    simulate(host.root, "pci")
    config = "pci: [{name: fast, selectors: [{isRdma: true, pfNames: ['ens3f0#0']}]}]"
    await start_agent("--rescan-interval", "0.1", config=config)
    await kubelet.until_allocatable(FAST, 1)
    grant = await kubelet.admit("verbs", FAST)
    links = {node.target: node for node in grant.nodes if node.host_path != node.target}
    assert len(links) == 3 and all(leads_to(host, node) == path for path, node in links.items())

    host.remove("/dev/infiniband/uverbs1")
    host.remove(f"{pci_host.home(host, '0000:d8:01.0')}/infiniband_verbs/uverbs1")
    await eventually(lambda: leads_to(host, links["/dev/infiniband/uverbs1"]) != "/dev/infiniband/uverbs1")
    assert all(leads_to(host, node) in (path, None) for path, node in links.items())


async def test_a_held_group_follows_its_number(host, kubelet, start_agent, tmp_path):
    simulate(host.root, "pci")
    config = "pci: [{name: dpdk, selectors: [{pfNames: ['ens2f0#4']}]}]"
    specs = tmp_path / "specs"
    await start_agent("--rescan-interval", "0.1", "--cdi-dir", specs, config=config)
    await kubelet.until_allocatable(DPDK, 1)
    grant = await kubelet.admit("dpdk", DPDK)
    assert grant.nodes[0].target == "/dev/vfio/10"

    def added_by_cdi():
        devices = [
            device for spec in specs.glob("*.json") for device in json.loads(spec.read_text())["devices"]
        ]
        return {
            node["path"] for device in devices for node in device["containerEdits"].get("deviceNodes", ())
        }

    home = pci_host.home(host, VF[4])
    host.remove("/dev/vfio/10")
    host.remove("/sys/kernel/iommu_groups/10")
    host.link(f"/sys/kernel/iommu_groups/40/devices/{VF[4]}", home)
    host.link(f"{home}/iommu_group", "/sys/kernel/iommu_groups/40")
    host.plug("/dev/vfio/40")
    await eventually(lambda: added_by_cdi() == {"/dev/vfio/40"})
