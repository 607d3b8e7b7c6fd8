"""A container reaches only its own hardware, with default settings and a real kubelet and containerd."""

import pytest

from tests.cluster.sticks import TTY, Sticks, asking, path, usb

both_apis = pytest.mark.parametrize("api", ["device-plugin", "dra"])

POLITE = "trap exit TERM; sleep 100000 & wait"
FIRST, SECOND = (188, 0), (188, 1)  # the numbers of ttyUSB0 and ttyUSB1
ENTRIES = {"printer": path("/dev/ttyUSB0"), "zigbee": usb("0002", nodes=TTY)}


@pytest.fixture(scope="module")
def _sticks(lab):
    return Sticks(lab)


@pytest.fixture
def sticks(_sticks):
    yield _sticks
    _sticks.clear()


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
        assert "DeviceMismatch" in event_reasons(lab, name)
    assert [sticks.numbers(name) for name in ENTRIES] == [{SECOND}, {FIRST}]
    assert lab.shell("printer", "stat -c %T /dev/ttyUSB0") == "1"
    lab.wait(lambda: lab.metric("hardpoint_held_device_fault") is None)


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
