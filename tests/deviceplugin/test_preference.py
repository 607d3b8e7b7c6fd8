from hardpoint import Device, DeviceNode, Grant, Hardware
from hardpoint.kubelet.deviceplugin.preference import prefer
from tests.support import offer_of


def replicas(target=""):
    ids = [f"{unit}{copy}" for unit in "abc" for copy in range(3)]
    return {id: Device(id, Grant((DeviceNode(f"/dev/{id[0]}", target),))) for id in ids}


def test_one_container_gets_different_hardware():
    assert prefer(offer_of(replicas()), list(replicas()), ["b2"], 4) == ["b2", "a0", "c0", "a1"]


def test_the_least_used_hardware_goes_first():
    assert prefer(offer_of(replicas()), ["a2", "b1", "b2", "c2", "unknown"], [], 1) == ["b1"]


def test_hardware_that_would_collide_in_the_container_is_avoided():
    assert prefer(offer_of(replicas("/dev/fixed")), list(replicas()), [], 2) == ["a0", "a1"]


def functions(*places):
    """Each place is a NUMA node and an IOMMU group."""
    return {
        str(id): Device(
            str(id),
            numa_node=node,
            exclusive=True,
            hardware=(Hardware("pci", str(id)), Hardware("file", group)),
        )
        for id, (node, group) in enumerate(places)
    }


def test_functions_keep_to_one_numa_node():
    devices = functions((0, "a"), (1, "b"), (0, "c"), (1, "d"), (1, "e"))
    assert prefer(offer_of(devices), list(devices), [], 2) == ["0", "2"]
    assert prefer(offer_of(devices), list(devices), [], 3) == ["1", "3", "4"]
    assert prefer(offer_of(devices), list(devices), ["3"], 2) == ["3", "1"]
    assert prefer(offer_of(devices), list(devices), [], 4) == ["1", "3", "4", "0"]
    assert prefer(offer_of(devices | {"unlisted": Device("unlisted")}), list(devices), [], 2) == ["0", "2"]


def test_functions_waste_as_little_of_an_iommu_group_as_they_can():
    devices = functions((0, "a"), (0, "a"), (0, "b"))
    assert prefer(offer_of(devices), list(devices), [], 1) == ["2"]
    assert prefer(offer_of(devices), list(devices), [], 2) == ["0", "1"]
