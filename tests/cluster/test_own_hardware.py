"""A container reaches only its own hardware, with default settings and a real kubelet and containerd."""

import pytest

from tests import disks
from tests.cluster.sticks import TTY, asking, path, usb

both_apis = pytest.mark.parametrize("api", ["device-plugin", "dra"])

POLITE = "trap exit TERM; sleep 100000 & wait"
FIRST, SECOND = (188, 0), (188, 1)  # the numbers of ttyUSB0 and ttyUSB1
ENTRIES = {"printer": path("/dev/ttyUSB0"), "zigbee": usb("0002", nodes=TTY)}


def status(lab, name):
    return lab.get("pod", name)["status"]["containerStatuses"][0]


def wait_restarted(lab, name):
    def has_restarted():
        container = status(lab, name)
        return container["restartCount"] > 0 and "running" in container["state"]

    lab.wait(has_restarted, 180)


def wait_refused(lab, name):
    """Until the kubelet has tried to start its container again, and could not."""
    lab.wait(lambda: status(lab, name)["state"].get("waiting", {}).get("reason", "").endswith("Error"))


def event_reasons(lab, name):
    uid = lab.get("pod", name)["metadata"]["uid"]
    events = lab.get("events", "--field-selector", f"involvedObject.uid={uid}")["items"]
    return {event["reason"] for event in events}


def hold_printer_and_zigbee(lab, sticks, api):
    sticks.plug(0, "0001", "P")
    sticks.plug(1, "0002", "Z")
    sticks.configure(api, ENTRIES)
    sticks.start_agent()
    lab.run_pods(*(asking(api, name, name, command=POLITE) for name in ENTRIES))
    assert [sticks.numbers(name) for name in ENTRIES] == [{FIRST}, {SECOND}]


def reset_hub(sticks, printer=("0001", "P"), zigbee=("0002", "Z")):
    """Each stick stays in its port, and comes back under the other's name."""
    sticks.unplug(0)
    sticks.unplug(1)
    sticks.plug(0, *zigbee, port="1-2")
    sticks.plug(1, *printer, port="1-1")


@both_apis
def test_a_hub_reset_stops_both_containers_and_each_restarts_with_its_own_stick(lab, sticks, api):
    hold_printer_and_zigbee(lab, sticks, api)
    reset_hub(sticks)
    for name in ENTRIES:
        wait_restarted(lab, name)
        lab.wait(lambda name=name: "DeviceMismatch" in event_reasons(lab, name))
    assert [sticks.numbers(name) for name in ENTRIES] == [{SECOND}, {FIRST}]
    assert lab.shell("printer", "stat -c %T /dev/ttyUSB0") == "1"
    lab.wait(lambda: lab.metric("hardpoint_held_device_fault") is None)


@both_apis
def test_a_hub_reset_stops_an_init_container_and_spares_a_container_with_no_stick(lab, sticks, api):
    sticks.plug(0, "0001", "P")
    sticks.plug(1, "0002", "Z")
    sticks.configure(api, ENTRIES)
    sticks.start_agent()
    flasher = asking(api, "flasher", "printer", command=POLITE)
    (app,) = flasher["spec"]["containers"]
    idle = app | {"resources": {}}
    sidecar = idle | {"name": "sidecar", "restartPolicy": "Always"}
    flasher["spec"] |= {"initContainers": [sidecar, app], "containers": [idle | {"name": "later"}]}
    lab.apply(flasher)

    def restarts_of_running():
        statuses = lab.get("pod", "flasher")["status"].get("initContainerStatuses", ())
        return [status["restartCount"] for status in statuses if "running" in status["state"]]

    lab.wait(lambda: restarts_of_running() == [0, 0])
    reset_hub(sticks)
    lab.wait(lambda: restarts_of_running() == [0, 1])
    assert sticks.numbers("flasher") == {SECOND}
    lab.wait(lambda: "DeviceMismatch" in event_reasons(lab, "flasher"))


@both_apis
def test_after_a_hub_reset_with_no_agent_the_containers_wait_for_their_own(lab, sticks, api):
    hold_printer_and_zigbee(lab, sticks, api)
    sticks.agent.kill()
    reset_hub(sticks)
    for name in ENTRIES:
        lab.shell(name, "kill 1", check=False)
    for name in ENTRIES:
        wait_refused(lab, name)

    sticks.start_agent()
    for name in ENTRIES:
        wait_restarted(lab, name)
    assert [sticks.numbers(name) for name in ENTRIES] == [{SECOND}, {FIRST}]


@both_apis
def test_a_holder_keeps_the_twin_in_its_port(lab, sticks, api):
    twin = ("0001", "0001")
    sticks.plug(0, *twin)
    sticks.configure(api, {"twins": usb("0001", nodes=TTY)})
    sticks.start_agent()
    lab.run_pods(asking(api, "holder", "twins", command=POLITE))
    sticks.plug(1, *twin)
    lab.wait(lambda: lab.metric("hardpoint_devices", resource="devic.es/twins", health="healthy") == 2)

    reset_hub(sticks, twin, twin)
    wait_restarted(lab, "holder")
    assert sticks.numbers("holder") == {SECOND}
    lab.run_pods(asking(api, "second", "twins"))
    assert sticks.numbers("second") == {FIRST}


@both_apis
def test_a_container_restarts_as_it_was_promised_after_edits_and_a_replug(lab, sticks, api):
    sticks.plug(0, "0001", "A")
    sticks.plug(1, "0002", "B")
    sticks.configure(api, {"moved": usb("0001", nodes=TTY), "renamed": usb("0002", nodes=TTY)})
    sticks.start_agent()
    holders = ["moved", "renamed"]
    lab.run_pods(*(asking(api, name, name, command=POLITE) for name in holders))

    elsewhere = [{"kind": "tty", "mountPath": "/dev/elsewhere"}]
    sticks.configure(api, {"moved": usb("0001", nodes=elsewhere), "new-name": usb("0002", nodes=TTY)})
    lab.wait(lambda: lab.metric("hardpoint_devices", resource="devic.es/new-name", health="withheld") == 1)
    sticks.unplug(0)
    sticks.unplug(1)
    sticks.plug(2, "0001", "A")
    sticks.plug(3, "0002", "B")
    lab.wait(lambda: all("DeviceStale" in event_reasons(lab, name) for name in holders))
    assert [status(lab, name)["restartCount"] for name in holders] == [0, 0]

    for name in holders:
        lab.shell(name, "kill 1", check=False)
    for name in holders:
        wait_restarted(lab, name)
    assert [lab.shell(name, "stat -c %T /dev/stick") for name in holders] == ["2", "3"]


@both_apis
def test_a_file_that_never_moves_needs_no_agent_and_a_directory_may_lose_a_file(lab, sticks, api):
    files = "mkdir -p /dev/input; cd /dev/input; rm -f event*; mknod event0 c 13 64; mknod event1 c 13 65"
    lab.run("sh", "-ec", files)
    entries = {"zero": path("/dev/zero"), "input": path("/dev/input"), "stick": usb("0001", nodes=TTY)}
    sticks.configure(api, entries, recovery="restart")
    sticks.start_agent()
    lab.run_pods(*(asking(api, name, name, command=POLITE) for name in ("zero", "input")))

    lab.run("rm", "/dev/input/event1")
    sticks.plug(0, "0001", "A")  # Once the agent offers this, it has seen what came before.
    lab.run_pods(asking(api, "later", "stick"))
    assert (status(lab, "input")["restartCount"], lab.metric("hardpoint_held_device_fault")) == (0, None)

    sticks.agent.kill()
    lab.shell("zero", "kill 1", check=False)
    wait_restarted(lab, "zero")
    sticks.start_agent()


@pytest.fixture(scope="module")
def disks_and_a_camera(lab, _sticks):
    """The node has mounted sda1. sysfs is simulated, and the files are on the node."""
    for name in ("sda", "sdb"):
        disks.plug_disk(_sticks.host, name, partitions=1, under="/sys/devices/platform/scsi")
    _sticks.host.directory("/sys/fs/ext4/sda1")
    lab.run("mkdir", "-p", "/dev/disk/by-id")
    for name, minor in {"sda": 0, "sda1": 1, "sdb": 16, "sdb1": 17}.items():
        lab.run("mknod", f"/dev/{name}", "b", 8, minor)
    lab.run("ln", "-s", "../../sdb", "/dev/disk/by-id/free")
    lab.run("mknod", "/dev/video0", "c", 81, 0)
    lab.run("ln", "-s", "video0", "/dev/camera")


@both_apis
@pytest.mark.usefixtures("disks_and_a_camera")
def test_a_disk_or_a_camera_has_one_holder_and_the_nodes_own_disk_has_none(lab, sticks, api):
    first_names = {"disk": path("/dev/sd*"), "video": path("/dev/video0")}
    second_names = {"by-id": path("/dev/disk/by-id/free"), "camera": path("/dev/camera")}
    sticks.configure(api, first_names | second_names)
    sticks.start_agent()
    lab.run_pods(*(asking(api, name, name) for name in first_names))
    assert lab.shell("disk", "echo /dev/sd*") == "/dev/sdb"

    for name in second_names:
        withheld = {"resource": f"devic.es/{name}", "health": "withheld"}
        lab.wait(lambda withheld=withheld: lab.metric("hardpoint_devices", **withheld) == 1)
        lab.wait(lambda name=name: not is_offered(lab, api, name))
    waiting = {"second-disk": "disk", "by-id": "by-id", "camera": "camera"}
    lab.apply(*(asking(api, name, entry) for name, entry in waiting.items()))
    for name in waiting:
        lab.wait_unschedulable(name)


def is_offered(lab, api, entry):
    resource = f"devic.es/{entry}"
    if api == "dra":
        return f'"{resource}"' in lab.kubectl("get", "resourceslices", "-o", "json").stdout
    return lab.node()["status"]["allocatable"].get(resource, "0") != "0"
