"""What the real agent says and stores of held hardware. tests/model has the rule itself."""

import asyncio
import contextlib
import json
import signal
from pathlib import Path

import pytest

from hardpoint.clients.proto.deviceplugin_pb2 import PreStartContainerRequest
from hardpoint.testing import AdmissionError
from tests.container_processes import end_container, start_container
from tests.support import eventually, hardpoint, http_get, metric, reported, warns
from tests.usb import plug_usb

OLD, NEW = "devic.es/old", "devic.es/new"


def entry(name, *groups, more=""):
    return f"{{name: {name}, {more} groups: [{', '.join(groups)}]}}"


def config(*entries):
    return f"devices: [{', '.join(entries)}]"


DONGLE = "{usb: [{vendor: 0403, product: 6001}]}"
TTY = "{paths: [{path: /dev/ttyUSB*}]}"


@pytest.fixture
def command(host, kubelet, tmp_path):
    places = {"kubelet-root": "", "plugin-directory": "device-plugins", "state-dir": "hardpoint"}
    flags = [f"--{flag}={kubelet.root / path}" for flag, path in places.items()]
    flags += ["--host-root", host.root, "--config", tmp_path / "config.yaml"]
    return lambda *args: asyncio.to_thread(hardpoint, *args, *flags)


async def hold_and_rename(host, kubelet, start_agent, how=signal.SIGKILL):
    host.plug("/dev/ttyUSB0")
    agent = await start_agent(config=config(entry("old", TTY)))
    await kubelet.until_allocatable(OLD, 1)
    await kubelet.admit("holder", OLD)
    await agent.stop(how)
    agent = await start_agent(config=config(entry("new", TTY)))
    await kubelet.until(lambda: kubelet.devices.get(NEW))
    assert kubelet.allocatable(NEW) == 0
    return agent


async def test_a_withheld_device_names_its_holder_is_no_fault_and_is_free_when_that_ends(
    host, kubelet, start_agent, command
):
    agent = await hold_and_rename(host, kubelet, start_agent)
    counts = [metric(agent.port, "hardpoint_devices", health=each) for each in ("withheld", "unhealthy")]
    assert counts == [1, 0]
    with pytest.raises(AdmissionError, match=f"withheld: .* held by pod default/holder, as {OLD}"):
        await kubelet.allocate(NEW, list(kubelet.devices[NEW]))
    ((usage,),) = (
        each["resources"] for each in json.loads((await command("status", "-o", "json")).stdout)["nodes"]
    )
    assert (usage["free"], usage["unhealthy"], usage["problems"][0]["condition"]) == (0, 0, "withheld")
    doctor = await command("doctor")
    assert (doctor.returncode, "1 of 1 withheld" in doctor.stdout) == (0, True)

    kubelet.delete("holder")
    await kubelet.until_allocatable(NEW, 1)
    await agent.stop()
    assert not (agent.state_dir / "hardware.json").exists()


async def test_with_no_state_directory_the_kubelets_record_still_protects(host, kubelet, start_agent):
    """So it is too just after an upgrade from a release that stored no hardware."""
    (kubelet.root / "hardpoint").write_text("not a directory")
    await hold_and_rename(host, kubelet, start_agent)


async def test_with_no_pod_resources_socket_the_checkpoint_protects_and_doctor_says_so(
    host, kubelet, start_agent, command
):
    (kubelet.root / "pod-resources/kubelet.sock").unlink()
    await hold_and_rename(host, kubelet, start_agent, signal.SIGTERM)
    assert "by the kubelet's checkpoint alone" in (await command("doctor")).stdout


async def test_doctor_names_a_damaged_state_file(kubelet, start_agent, command):
    (kubelet.root / "hardpoint").mkdir()
    (kubelet.root / "hardpoint/claims.json").write_text('{"version": 1, "rec')
    agent = await start_agent(config="nitro: {}")
    (aside,) = await eventually(lambda: reported(agent.port, "damaged"))
    assert aside in (await command("doctor")).stdout


async def test_a_force_deleted_pod_that_stops_soon_only_delays_the_next(host, kubelet, start_agent):
    host.plug("/dev/ttyUSB0")
    agent = await start_agent(config=config(entry("old", TTY)))
    await kubelet.until_allocatable(OLD, 1)
    await kubelet.admit("x", OLD)
    start_container(host, "x")
    await eventually(lambda: metric(agent.port, "hardpoint_device_held", pod="x"))
    ids = kubelet.pods.pop("x")[OLD]
    allocating = asyncio.create_task(kubelet.allocate(OLD, ids))
    await kubelet.until_allocatable(OLD, 0)
    end_container(host, "x")
    assert (await allocating).host_paths == ("/dev/ttyUSB0",)


async def test_a_force_deleted_pod_keeps_its_stick_while_proc_cannot_be_read(host, kubelet, start_agent):
    host.plug("/dev/ttyUSB0")
    agent = await start_agent(config=config(entry("old", TTY)))
    await kubelet.until_allocatable(OLD, 1)
    await kubelet.admit("x", OLD)
    start_container(host, "x")
    await eventually(lambda: metric(agent.port, "hardpoint_device_held", pod="x"))
    host.directory("/proc/7/cgroup")  # Each read of it fails.
    ids = kubelet.pods.pop("x")[OLD]
    with pytest.raises(AdmissionError, match="has not stopped"):
        await kubelet.allocate(OLD, ids)

    end_container(host, "x")
    host.remove("/proc/7")
    await eventually(lambda: not (agent.state_dir / "hardware.json").exists())
    await kubelet.until_allocatable(OLD, 1)
    await kubelet.admit("y", OLD)


@pytest.mark.parametrize(("more", "left"), [("", 1), ("exclusive: true,", 0)])
async def test_two_entries_share_a_file_unless_one_is_exclusive(host, kubelet, start_agent, more, left):
    host.plug("/dev/kvm")
    kvm = "{paths: [{path: /dev/kvm}]}"
    agent = await start_agent(config=config(entry("old", kvm, more=more), entry("new", kvm)))
    await kubelet.until(lambda: kubelet.allocatable(OLD) and kubelet.allocatable(NEW))
    await eventually(lambda: warns(agent.port, "offer the same hardware (/dev/kvm)"))
    await kubelet.admit("holder", OLD)
    with contextlib.nullcontext() if left else pytest.raises(AdmissionError, match=r"withheld|Insufficient"):
        await kubelet.admit("second", NEW)
    await kubelet.until_allocatable(NEW, left)


@pytest.fixture
async def two_names(host, kubelet, start_agent):
    plug_usb(host, "1-1", "0403:6001", 2, "A", ["ttyUSB0/tty/ttyUSB0"])
    await start_agent(config=config(entry("old", TTY), entry("new", DONGLE)))
    await kubelet.until(lambda: kubelet.allocatable(OLD) and kubelet.allocatable(NEW))


@pytest.mark.parametrize("pause", [0, 1.5])
async def test_one_container_may_ask_for_its_stick_under_two_names(kubelet, two_names, pause):
    grants = await kubelet.admit_limits("both", {OLD: 1, NEW: 1}, pause)
    files = [str(Path(path).readlink()) for grant in grants.values() for path in grant.host_paths]
    assert files == ["/dev/ttyUSB0", "/dev/bus/usb/001/002"]


async def test_of_two_pods_admitted_at_once_for_one_stick_the_second_waits_to_start(kubelet, two_names):
    await kubelet._allocate_container("first", {OLD: 1}, 0)
    with pytest.raises(AdmissionError, match=f"held by pod default/first, as {OLD}"):
        await kubelet.admit("second", NEW)
    await start(kubelet, "first", OLD)
    kubelet.delete("first")

    async def second_starts():
        with contextlib.suppress(AdmissionError):
            return await start(kubelet, "second", NEW)

    await eventually(second_starts)


async def start(kubelet, pod, resource):
    request = PreStartContainerRequest(devices_ids=kubelet.pods[pod][resource])
    await kubelet._call(resource, "PreStartContainer", request)
    return True


async def test_a_directory_is_shared_with_entries_for_its_files_and_held_through_a_rename(
    host, kubelet, start_agent
):
    plug_usb(host, "1-1", "0403:6001", 2)
    whole, dongle = "{paths: [{path: /dev/bus/usb}]}", entry("dongle", DONGLE)
    agent = await start_agent(config=config(entry("old", whole), dongle))
    await kubelet.until(lambda: kubelet.allocatable(OLD) and kubelet.allocatable("devic.es/dongle"))
    await kubelet.admit("a", "devic.es/dongle")
    await kubelet.admit("b", OLD)
    await eventually(lambda: metric(agent.port, "hardpoint_device_held", pod="b"))
    await agent.stop()
    agent = await start_agent(config=config(entry("new", whole), dongle))
    await eventually(lambda: metric(agent.port, "hardpoint_devices", resource=NEW, health="withheld"))


@pytest.mark.parametrize("edit", [("/dev/stick", "/dev/elsewhere"), ("old", "new")])
async def test_a_holders_link_outlasts_an_edit_and_never_leads_to_another_stick(
    host, kubelet, start_agent, edit
):
    unplug = plug_usb(host, "1-1", "0403:6001", 2, "A", ["ttyUSB0/tty/ttyUSB0"])
    text = config(entry("old", DONGLE.replace("6001", "6001, nodes: [{kind: tty, mountPath: /dev/stick}]")))
    agent = await start_agent(config=text)
    await kubelet.until_allocatable(OLD, 1)
    (link,) = map(Path, (await kubelet.admit("holder", OLD)).host_paths)
    await eventually(lambda: metric(agent.port, "hardpoint_device_held", pod="holder"))
    await agent.stop()
    agent = await start_agent(config=text.replace(*edit))
    await eventually(lambda: http_get(agent.port, "/readyz")[0] == 200)
    assert link.readlink() == Path("/dev/ttyUSB0")
    unplug()
    plug_usb(host, "1-2", "dead:beef", 3, "B", ["ttyUSB0/tty/ttyUSB0"])
    await eventually(lambda: not link.is_symlink())


async def test_a_file_that_several_groups_name_stays_shared_through_a_rename(host, kubelet, start_agent):
    groups = [f"{{paths: [{{path: /dev/vfio/{n}}}, {{path: /dev/vfio/vfio}}]}}" for n in (1, 2, 3)]
    for name in (1, 2, 3, "vfio"):
        host.plug(f"/dev/vfio/{name}")
    agent = await start_agent(config=config(entry("old", *groups, more="exclusive: true,")))
    await kubelet.until_allocatable(OLD, 3)
    first, second = [await kubelet.admit(pod, OLD) for pod in "ab"]
    await agent.stop()
    await start_agent(config=config(entry("new", *groups, more="exclusive: true,")))
    await kubelet.until_allocatable(NEW, 1)
    third = await kubelet.admit("c", NEW)
    assert len({*first.host_paths, *second.host_paths, *third.host_paths}) == 4


async def test_a_new_file_is_offered_once_it_has_its_mode(host, kubelet, start_agent):
    await start_agent(config=config(entry("old", TTY)))
    await kubelet.until_allocatable(OLD, 0)
    host.write("/run/udev/queue", "")
    host.plug("/dev/ttyUSB0", 0o600)
    with pytest.raises(TimeoutError):
        await kubelet.until(lambda: kubelet.allocatable(OLD), timeout=1.5)
    host.path("/dev/ttyUSB0").chmod(0o660)
    await kubelet.until_allocatable(OLD, 1)


async def test_a_new_match_that_shifts_the_pairs_is_no_fault_of_the_holder(host, kubelet, start_agent):
    def count(health):
        return metric(agent.port, "hardpoint_devices", health=health)

    for name in ("a1", "b1"):
        host.plug(f"/dev/{name}")
    agent = await start_agent(config=config(entry("old", "{paths: [{path: /dev/a*}, {path: /dev/b*}]}")))
    await kubelet.until_allocatable(OLD, 1)
    await kubelet.admit("holder", OLD)
    await eventually(lambda: metric(agent.port, "hardpoint_device_held", pod="holder"))
    host.plug("/dev/a0")
    await eventually(lambda: (count("withdrawn"), count("withheld"), count("unhealthy")) == (1, 1, 0))
    assert metric(agent.port, "hardpoint_held_device_fault") is None
    host.remove("/dev/a1")
    await eventually(lambda: metric(agent.port, "hardpoint_held_device_fault", fault="lost"))
