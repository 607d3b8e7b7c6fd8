"""Disks and cameras under `devices`: the node keeps its own, and each of the others has one holder."""

import pytest

from hardpoint import Held, Host
from hardpoint.testing import AdmissionError, plug, simulate
from tests.disks import mount, plug_disk
from tests.support import eventually, http_get, load, reported


@pytest.fixture(autouse=True)
def disks(host):
    for name in ("sda", "sdb", "sdc"):
        plug_disk(host, name)
    mount(host, "8:1")


def scan(host, keys):
    provider = load(f"devices: [{{name: disk, {keys}}}]").providers["devices/devic.es/disk"]
    return provider.scan(Host(host.root), Held(known=True))


def paths(result):
    return [path for device in result.resources[0].devices for path in device.grant.host_paths]


def test_a_glob_gives_each_free_disk_once(host):
    result = scan(host, "path: /dev/sd*")
    assert paths(result) == ["/dev/sdb", "/dev/sdc"] and len(result.withdrawn) == 3
    (warning,) = result.warnings
    assert (
        "/dev/sda is not offered: it leads to sda1, which is mounted" in warning and "allowInUse" in warning
    )


def test_an_entry_can_ask_for_the_nodes_disk(host):
    assert "which is mounted" in scan(host, "path: /dev/sda2").missing["devic.es/disk"]
    assert paths(scan(host, "path: /dev/sda2, allowInUse: true")) == ["/dev/sda2"]


def test_partitions_of_one_disk_are_one_device_unless_a_count_shares_them(host):
    result = scan(host, "path: '/dev/sdb[12]'")
    assert paths(result) == ["/dev/sdb1"] and "are of one disk" in result.warnings[0]
    assert set(paths(scan(host, "path: '/dev/sdb[12]', count: 2"))) == {"/dev/sdb1", "/dev/sdb2"}


def test_kubevirt_is_told_the_numbers_of_bus_nodes(host):
    simulate(host.root, "usb")
    (resource,) = scan(host, "usb: '0403:6001', kind: bus").resources
    numbers = [path.split("/")[-2:] for path in resource.grant(resource.devices).host_paths]
    expected = ",".join(f"{int(bus)}:{int(device)}" for bus, device in numbers)
    assert resource.grant(resource.devices).env == {"USB_RESOURCE_DEVIC_ES_DISK": expected}
    (resource,) = scan(host, "usb: '0403:6001'").resources
    assert resource.grant(resource.devices).env == {}


@pytest.mark.parametrize(
    ("first", "second", "holders"),
    [
        ("path: /dev/sdb", "path: /dev/disk/by-id/ata-second", 1),
        ("path: /dev/sdb", "path: /dev/sdb1", 1),
        ("path: /dev/sdb1", "path: /dev/sdb2", 1),
        ("path: /dev/sg1", "path: /dev/sdb2", 1),
        ("path: /dev/sdb1, count: 2", "path: /dev/sdb", 1),
        ("path: /dev/sdb1, count: 2", "path: /dev/sdb, count: 2", 2),
        ("path: /dev/sdb1", "path: /dev/sdc1", 2),
        ("preset: video", "path: /dev/video0", 1),
        ("preset: video, count: 2", "path: /dev/video0, count: 2", 2),
    ],
)
async def test_holders_under_two_names(host, kubelet, start_agent, first, second, holders):
    host.link("/dev/disk/by-id/ata-second", "/dev/sdb")
    plug(host, "046d:0825", kinds=["video"])
    await start_agent(config=f"devices: [{{name: first, {first}}}, {{name: second, {second}}}]")
    await kubelet.until(lambda: len(kubelet.devices) == 2 and all(kubelet.devices.values()))
    await kubelet.admit("one", "devic.es/first")
    if holders == 2:
        await kubelet.admit("two", "devic.es/second")
        assert len(kubelet.pods) == 2
        return
    await kubelet.until_allocatable("devic.es/second", 0)
    kubelet.delete("one")
    await kubelet.until(lambda: any(kubelet.devices["devic.es/second"].values()))


async def test_a_disk_that_its_holder_mounts_is_no_fault(host, kubelet, start_agent):
    resource = "devic.es/disk"
    agent = await start_agent("--rescan-interval", "0.1", config="devices: [{name: disk, path: /dev/sdb}]")
    await kubelet.until_allocatable(resource, 1)
    await kubelet.admit("database", resource)
    host.directory("/sys/fs/ext4/sdb1")
    await eventually(lambda: "which is mounted" in str(reported(agent.port, "resources")))
    assert "hardpoint_held_device_fault{" not in http_get(agent.port, "/metrics")[1]

    kubelet.delete("database")
    await kubelet.until_allocatable(resource, 0)
    with pytest.raises(AdmissionError):
        await kubelet.admit("next", resource)
    host.remove("/sys/fs/ext4/sdb1")
    await kubelet.until_allocatable(resource, 1)
