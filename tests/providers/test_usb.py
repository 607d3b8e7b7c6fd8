"""USB devices by port, as bus nodes, through a change of firmware, and several to a container."""

import pytest

from hardpoint.linux.usb import usb_devices
from hardpoint.testing import plug, simulate, unplug
from tests.agent.test_owner import replayed
from tests.dra_kubelet import cdi_devices
from tests.support import eventually, hardpoint, scan
from tests.usb import plug_usb

SDR, CAMERA, CORAL, CORAL_READY = "0bda:2838", "046d:0825", "1a6e:089a", "18d1:9302"


def found(host, keys):
    return scan(host, f"devices: [{{name: thing, {keys}}}]")


def devices(host, keys):
    return found(host, keys).resources[0].devices


def test_a_port_picks_one_of_two_twins_and_names_whatever_stick_is_there(host):
    for port in ("1-1", "1-1.2"):
        plug(host, SDR, port=port, serial="1")
    keys = f"usb: '{SDR}', port: 1-1.2"
    (before,) = devices(host, keys)
    assert [(node.host_path, node.target) for node in before.grant.nodes] == [("/dev/ttyUSB1",) * 2]
    unplug(host, "1-1.2")
    assert found(host, keys).missing == {"devic.es/thing": f"no USB device {SDR} at port 1-1.2"}
    plug(host, SDR, port="1-1.2", serial="2")
    assert [each.id for each in devices(host, keys)] == [before.id]


def test_a_port_narrows_a_match_with_no_nodes(host):
    for _ in range(2):
        plug(host, SDR)
    (device,) = devices(host, "groups: [{usb: [{vendor: 0bda, product: 2838, port: 1-2}]}]")
    assert device.grant.host_paths == ("/dev/bus/usb/001/003",)


@pytest.mark.parametrize(
    ("before", "after", "keys"),
    [
        (CORAL, CORAL_READY, f"usb: '{CORAL}', kind: bus"),
        (CORAL, CORAL_READY, f"usb: '{CORAL_READY}', kind: bus"),
        (CORAL, CORAL_READY, f"usb: ['{CORAL}', '{CORAL_READY}'], kind: bus"),
        ("03e7:2485", "03e7:f63b", "usb: ['03e7:2485', '03e7:f63b'], kind: bus"),
    ],
)
def test_a_device_that_loads_firmware_stays_one_device(host, before, after, keys):
    port = plug(host, before, kinds=())
    plug(host, before, kinds=())
    ids = {each.attributes["usbPort"]: each.id for each in devices(host, keys)}
    unplug(host, port)
    plug(host, after, port=port, serial="NOW-IT-HAS-ONE", kinds=())
    result = found(host, keys)
    assert {each.attributes["usbPort"]: each.id for each in result.resources[0].devices} == ids
    assert (len(result.resources[0].devices), result.missing) == (2, {})


def test_a_match_with_no_nodes_takes_only_the_ids_that_it_names(host):
    plug(host, CORAL_READY, kinds=())
    assert devices(host, "groups: [{usb: [{vendor: 1a6e, product: 089a}]}]") == []


async def test_each_dongle_goes_to_its_own_pod_and_a_restart_finds_its_new_number(host, kubelet, start_agent):
    for _ in range(2):
        plug(host, SDR, serial="00000001")
    agent = await start_agent(
        config=f"devices: [{{name: sdr, usb: '{SDR}', kind: bus}}, {{name: tty, usb: '{SDR}', port: 1-1}}]"
    )
    await kubelet.until_allocatable("devic.es/sdr", 2)
    await kubelet.until_allocatable("devic.es/tty", 1)
    given = {(await kubelet.admit(pod, "devic.es/sdr")).nodes[0].target: pod for pod in "ab"}
    assert given.keys() == {"/dev/bus/usb/001/002", "/dev/bus/usb/001/003"}
    await kubelet.until_allocatable("devic.es/tty", 0)

    unplug(host, "1-1")
    plug(host, SDR, port="1-1", serial="00000001")
    new = "/dev/bus/usb/001/004"
    await eventually(lambda: replayed(kubelet, agent, given["/dev/bus/usb/001/002"]) == [new])
    nodes = [node for each in cdi_devices(agent.cdi_dir).values() for node in each["deviceNodes"]]
    assert all(node["path"] == node["hostPath"] for node in nodes)


@pytest.mark.parametrize(
    ("keys", "paths"),
    [
        ("", "video0 video1 video2 video3"),
        ("mountPath: /dev/", "video0 video1 video2 video3"),
        ("mountPath: /dev/cam, owner: container", "cam cam.1 cam.2 cam.3"),
    ],
)
async def test_one_container_holds_two_cameras(host, kubelet, start_agent, keys, paths):
    for _ in range(2):
        plug(host, CAMERA, kinds=["video", "video"])
    agent = await start_agent(config=f"devices: [{{name: cam, usb: '{CAMERA}', kind: video, {keys}}}]")
    await kubelet.until_allocatable("devic.es/cam", 2)
    in_advance = cdi_devices(agent.cdi_dir).keys()
    nodes = (await kubelet.admit("recorder", "devic.es/cam", 2)).nodes
    assert [node.target for node in nodes] == [f"/dev/{name}" for name in paths.split()]
    numbers = "".join(str(agent.state_dir.joinpath(node.host_path).readlink())[-1] for node in nodes)
    assert numbers in ("0123", "2301")
    assert len(replayed(kubelet, agent, "recorder")) == (4 if "owner" in keys else 0)
    assert cdi_devices(agent.cdi_dir).keys() == in_advance


def test_two_copies_of_one_camera_are_given_once(host):
    for _ in range(2):
        plug(host, CAMERA, kinds=["video"])
    (resource,) = found(host, f"usb: '{CAMERA}', kind: video, mountPath: /dev/cam, count: 2").resources
    assert [node.target for node in resource.grant(resource.devices).nodes] == ["/dev/cam", "/dev/cam.1"]


def test_the_helpers_go_on_from_what_simulate_wrote(tmp_path):
    assert hardpoint("simulate", tmp_path, "usb").returncode == 0
    host = simulate(tmp_path, "usb")
    unplug(host, "1-1")
    assert plug(host, "10C4:EA60", kinds=["tty", "hidraw", "input"]) == "1-1"
    for kind, path in {
        "tty": "ttyUSB0",
        "hidraw": "hidraw0",
        "input": "input/event0",
        "bus": "bus/usb/001/004",
    }.items():
        assert devices(host, f"usb: '10c4:ea60', kind: {kind}")[0].grant.host_paths == (f"/dev/{path}",)
    for port in ("1-1", "1-2"):
        unplug(host, port)
    assert not [each for top in ("/dev", "/sys") for each in host.path(top).rglob("*") if not each.is_dir()]


@pytest.mark.parametrize(
    "call",
    [
        lambda host: plug(host, "zigbee"),
        lambda host: plug(host, SDR, port="1-1"),
        lambda host: plug(host, SDR, port="../x"),
        lambda host: plug(host, SDR, kinds="tty"),
        lambda host: unplug(host, "1-2"),
    ],
)
def test_the_helpers_refuse_what_no_kernel_would_show(host, call):
    plug(host, SDR)
    with pytest.raises(ValueError):
        call(host)


def test_a_stick_that_is_pulled_during_a_scan_is_no_new_device(host, monkeypatch):
    pull = plug_usb(host, "1-1", "0403:6001", 5, "A1", ["ttyUSB0/tty/ttyUSB0"])

    def listed_and_pulled(looked_at):
        listed = usb_devices(looked_at)
        pull()
        return listed

    monkeypatch.setattr("hardpoint.providers.files.usb.usb_devices", listed_and_pulled)
    assert not devices(host, 'usb: "0403:6001"')
