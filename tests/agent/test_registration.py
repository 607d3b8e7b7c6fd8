"""The real agent against the embedded kubelet: starts, restarts and other plugins."""

import asyncio
import os
import signal
import socket

import pytest

from hardpoint.testing import simulate
from tests.old_plugin import OldPlugin
from tests.support import eventually, http_get, metric, reported, wait_for

NITRO = "aws.ec2.nitro/nitro_enclaves"
SLOTS = [f"nitro_enclaves_{number}" for number in range(4)]


@pytest.fixture(autouse=True)
def hardware(host):
    simulate(host.root, "nitro")


def sockets(kubelet):
    return sorted(kubelet.plugin_directory.glob("hardpoint-*"))


async def registered_again(kubelet, action):
    before = len(kubelet.registrations)
    await action()
    await kubelet.until(lambda: len(kubelet.registrations) > before and kubelet.allocatable(NITRO) == 4)


async def test_it_may_start_before_the_kubelet_and_its_directory(kubelet, start_agent):
    await kubelet.stop()
    kubelet.plugin_directory.rmdir()
    agent = await start_agent()
    await eventually(lambda: f"{kubelet.plugin_directory}/kubelet.sock" in http_get(agent.port, "/readyz")[1])
    assert [http_get(agent.port, path)[0] for path in ("/readyz", "/healthz", "/health", "/")] == [
        503,
        200,
        200,
        404,
    ]
    await kubelet.start()
    await kubelet.until_allocatable(NITRO, 4)
    await eventually(lambda: http_get(agent.port, "/readyz")[0] == 200)


async def test_it_is_not_ready_while_the_kubelet_hangs(kubelet, start_agent):
    agent = await start_agent()
    await kubelet.until_allocatable(NITRO, 4)
    await eventually(lambda: http_get(agent.port, "/readyz")[0] == 200)
    # This wait blocks the event loop, and with it the embedded kubelet.
    wait_for(lambda: "does not answer" in http_get(agent.port, "/readyz")[1], poll=0.5)
    assert [http_get(agent.port, path)[0] for path in ("/readyz", "/healthz")] == [503, 200]
    await eventually(lambda: http_get(agent.port, "/readyz")[0] == 200)
    assert kubelet.registrations == [NITRO]


async def test_systemd_hears_that_it_is_ready_while_no_kubelet_runs(kubelet, start_agent):
    await kubelet.stop()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(path := str(kubelet.root / "notify"))
        systemd.settimeout(30)
        agent = await start_agent(env={"NOTIFY_SOCKET": path})
        assert await asyncio.to_thread(systemd.recv, 64) == b"READY=1"
    assert "first scan" not in http_get(agent.port, "/readyz")[1]


async def test_restarts_at_any_moment_leak_nothing(kubelet, start_agent):
    agent = await start_agent()
    await kubelet.until_allocatable(NITRO, 4)

    def descriptors():
        return len(os.listdir(f"/proc/{agent.process.pid}/fd"))

    async def restart_twice(gap):
        await kubelet.restart()
        await asyncio.sleep(gap)  # lands the second one before, in or after Register
        await kubelet.restart()

    before = descriptors()
    for step in range(20):
        await registered_again(kubelet, lambda gap=step / 2000: restart_twice(gap))
        assert list(kubelet.devices[NITRO]) == SLOTS
    await eventually(lambda: descriptors() <= before + 2)
    # The kubelet may be gone again before the agent hears its answer, so the two counts differ.
    await eventually(lambda: http_get(agent.port, "/readyz")[0] == 200)
    counted = metric(agent.port, "hardpoint_registrations_total", resource=NITRO)
    assert 0 < counted <= len(kubelet.registrations)


async def test_a_deleted_socket_is_bound_again(kubelet, start_agent):
    await start_agent()
    await kubelet.until_allocatable(NITRO, 4)
    await registered_again(kubelet, lambda: asyncio.to_thread(sockets(kubelet)[0].unlink))
    assert len(sockets(kubelet)) == 1


async def test_a_kubelet_that_is_slow_to_see_a_stream_end_still_gets_the_next_list(
    host, kubelet, start_agent, monkeypatch
):
    """Meanwhile it would refuse the same socket, and go on refusing it."""
    await start_agent()
    await kubelet.until_allocatable(NITRO, 4)
    disconnected, pending = kubelet._disconnected, []
    with monkeypatch.context() as patch:
        patch.setattr(kubelet, "_disconnected", lambda *connection: pending.append(connection))
        for stream in kubelet._streams:
            stream.cancel()
        await kubelet.until(lambda: len(kubelet.registrations) == 2)
    disconnected(*pending[0])
    await kubelet.until(lambda: len(kubelet.registrations) == 3 and kubelet.allocatable(NITRO) == 4)
    assert len(sockets(kubelet)) == 1
    host.remove("/dev/nitro_enclaves")
    await kubelet.until_allocatable(NITRO, 0)


async def test_sigterm_withdraws_the_devices_and_leaves_nothing(kubelet, start_agent):
    agent = await start_agent()
    await kubelet.until_allocatable(NITRO, 4)
    assert await agent.stop() == 0
    await kubelet.until_allocatable(NITRO, 0)
    assert sockets(kubelet) == []
    assert {path.name for path in agent.state_dir.glob("*")} <= {"baselines.json"}


async def test_a_killed_agents_socket_is_swept(kubelet, start_agent):
    agent = await start_agent()
    await kubelet.until_allocatable(NITRO, 4)
    await agent.stop(signal.SIGKILL)
    (dead,) = sockets(kubelet)
    await registered_again(kubelet, start_agent)
    assert not dead.exists()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("leaver", [0, 1])
async def test_either_of_two_overlapping_agents_may_leave(kubelet, start_agent, leaver, how):
    agents = [await start_agent()]
    await kubelet.until_allocatable(NITRO, 4)
    agents.append(await start_agent())
    await eventually(lambda: http_get(agents[1].port, "/readyz")[0] == 200)
    await registered_again(kubelet, lambda: agents[leaver].stop(how))
    await eventually(lambda: http_get(agents[1 - leaver].port, "/readyz")[0] == 200)
    assert (await kubelet.admit("pod", NITRO)).host_paths == ("/dev/nitro_enclaves",)


async def test_a_replaced_plugin_keeps_its_resource_until_it_stops(host, kubelet, start_agent):
    simulate(host.root, "sgx")
    async with OldPlugin(kubelet.plugin_directory, "nitro_enclaves.sock", NITRO, SLOTS[:2]) as old:
        agent = await start_agent()
        await kubelet.until_allocatable("sgx.intel.com/enclave", 110)
        await eventually(lambda: metric(agent.port, "hardpoint_yielded", resource=NITRO) == 1)
        await eventually(lambda: http_get(agent.port, "/readyz")[0] == 200)
        assert reported(agent.port, "resources")[NITRO]["leftTo"] == "nitro_enclaves.sock"

        await kubelet.restart()  # deletes its socket, which is not it stopping
        await kubelet.until_allocatable("sgx.intel.com/enclave", 110)
        await old.register()
        await kubelet.until_allocatable(NITRO, 2)
        assert kubelet.registrations.count(NITRO) == 2
    await kubelet.until_allocatable(NITRO, 4)


async def test_a_replaced_plugin_that_starts_later_is_not_cut_off(host, kubelet, start_agent):
    agent = await start_agent()
    await kubelet.until_allocatable(NITRO, 4)
    async with OldPlugin(kubelet.plugin_directory, "nitro_enclaves.sock", NITRO, SLOTS[:2]):
        await eventually(lambda: metric(agent.port, "hardpoint_yielded", resource=NITRO) == 1)
        host.remove("/dev/nitro_enclaves")
        await eventually(
            lambda: metric(agent.port, "hardpoint_devices", resource=NITRO, health="healthy") == 0
        )
        await kubelet.admit("pod", NITRO)
        assert kubelet.allocatable(NITRO) == 2
        host.plug("/dev/nitro_enclaves")
    await kubelet.until_allocatable(NITRO, 4)


async def test_observing_reports_differences_and_writes_nothing(kubelet, start_agent):
    async with OldPlugin(kubelet.plugin_directory, "nitro_enclaves.sock", NITRO, [*SLOTS[:3], "odd"]):
        await kubelet.until_allocatable(NITRO, 4)
        before = sorted(kubelet.root.rglob("*"))
        agent = await start_agent("--observe")
        await eventually(lambda: metric(agent.port, "hardpoint_observed_differences", resource=NITRO) == 2)
        # The log is this mode's report.
        await eventually(
            lambda: "only hardpoint has nitro_enclaves_3; only the kubelet has odd" in agent.log()
        )
        assert (kubelet.registrations, sorted(kubelet.root.rglob("*"))) == ([NITRO], before)
