"""Ordinary events give a held stick to no second pod, with a real scheduler, kubelet and containerd."""

import pytest

from tests.cluster.cordons import take_sticks_out_of_service
from tests.cluster.lab import STUBBORN
from tests.cluster.sticks import TTY, asking, path, usb

both_apis = pytest.mark.parametrize("api", ["device-plugin", "dra"])


def devices(lab, entry, health):
    return lab.metric("hardpoint_devices", resource=f"devic.es/{entry}", health=health)


def test_a_cordon_without_device_taints(lab, sticks):
    take_sticks_out_of_service(lab, sticks, taints=False)


@both_apis
def test_plugs_and_edits_give_out_only_what_is_free(lab, sticks, api):
    for minor, product in enumerate(["0001", "0002", "0003", "0004", "0005"]):
        sticks.plug(minor, product, "A")
    entries = {
        "twins": usb("0001", nodes=TTY),
        "dongles": usb("0002"),
        "old-name": path("/dev/ttyUSB2"),
        "respelt": path("/dev/ttyUSB3"),
        "by-path": path("/dev/ttyUSB4"),
        "by-usb": usb("0005", nodes=TTY),
    }
    sticks.configure(api, entries)
    sticks.start_agent()
    holders = [name for name in entries if name != "by-usb"]
    lab.run_pods(*(asking(api, name, name) for name in holders))
    assert any(
        "offer the same hardware (/dev/ttyUSB4)" in each["message"] for each in lab.report()["warnings"]
    )

    sticks.plug(5, "0001", "A")
    sticks.plug(6, "0002", "B")
    entries |= {"new-name": entries.pop("old-name"), "respelt": path("/dev/serial/by-id/0004-*")}
    sticks.configure(api, entries)
    waiting = ["new-name", "respelt", "by-usb"]
    lab.wait(lambda: all(devices(lab, name, "withheld") == 1 for name in waiting))
    sticks.agent.kill()
    sticks.start_agent()

    lab.run_pods(asking(api, "twins-2", "twins"), asking(api, "dongles-2", "dongles"))
    given = [sticks.numbers(name) for name in [*holders, "twins-2", "dongles-2"]]
    assert [len(each) for each in given] == [1] * 7 and len(set().union(*given)) == 7
    lab.apply(*(asking(api, f"{name}-3", name) for name in ["twins", "dongles", *waiting]))
    for name in ["twins", "dongles", *waiting]:
        lab.wait_unschedulable(f"{name}-3")
    assert "held by pod default/old-name" in lab.http_get("/report")
    assert not lab.get("events", "--field-selector", "reason=DeviceUnhealthy")["items"]

    lab.delete_pods("old-name", "respelt", "by-path")
    lab.wait_running(*(f"{name}-3" for name in waiting))
    assert [sticks.numbers(f"{name}-3") for name in waiting] == given[2:5]


def test_a_held_stick_that_is_lost_blocks_no_free_one(lab, sticks):
    sticks.plug(0, "0001", "A")
    sticks.configure("device-plugin", {"stick": usb("0001", nodes=TTY)})
    sticks.start_agent()
    lab.run_pods(asking("device-plugin", "holder", "stick"))
    sticks.unplug(0)
    lab.wait_allocatable("devic.es/stick", 0)
    sticks.plug(1, "0001", "B")
    lab.run_pods(asking("device-plugin", "second", "stick"))
    assert sticks.numbers("second") == {(188, 1)}


@both_apis
def test_a_force_deleted_pod_keeps_its_stick_until_it_stops(lab, sticks, api):
    """With DRA, also though the records of claims were lost."""
    sticks.plug(0, "0001", "A")
    sticks.configure(api, {"stick": path("/dev/ttyUSB0")})
    sticks.start_agent()
    lab.run_pods(asking(api, "x", "stick", **STUBBORN))
    if api == "dra":
        claims = lab.directory / "hardpoint/claims.json"
        sticks.agent.kill()
        claims.write_text(claims.read_text()[:40])
        sticks.start_agent()
        lab.wait(claims.exists)
        assert len(lab.report()["damaged"]) == 1

    process = lab.force_delete("x")
    lab.apply(asking(api, "x", "stick"))
    if api == "dra":
        lab.wait(lambda: "is still prepared for the claim" in lab.kubectl("describe", "pod", "x").stdout)
        lab.delete_pods("x")  # the kubelet would wait a minute and more before it tried again
    else:  # refused by the agent or, if that has told the kubelet in time, by the scheduler
        lab.wait(lambda: devices(lab, "stick", "withheld") == 1)
        lab.wait(lambda: "reason" in str(lab.get("pod", "x")["status"]))
        lab.wait_allocatable("devic.es/stick", 0)
        assert lab.get("pod", "x")["status"]["phase"] != "Running"
        lab.delete_pods("x")
        lab.apply(asking(api, "x", "stick"))
        lab.wait_unschedulable("x")

    lab.run("touch", f"{process}/root/stop")
    if api == "dra":
        lab.wait(lambda: not claims.exists())
        lab.apply(asking(api, "x", "stick"))
    lab.wait_running("x")
    assert sticks.numbers("x") == {(188, 0)}
