"""Hardware that a node has had, or is expected to have, is trouble for as long as it is missing."""

import asyncio
import json

import pytest

from hardpoint.testing import plug, simulate, unplug
from tests.fake_api import EVENTS, NODE, FakeApi
from tests.support import eventually, hardpoint, metric, reported

SERIAL, NITRO, ENCLAVE = "devic.es/serial", "aws.ec2.nitro/nitro_enclaves", "sgx.intel.com/enclave"
CONFIG = "devices: [serial, {name: never, path: /dev/never}]"


@pytest.fixture
def api(tmp_path):
    with FakeApi(tmp_path) as server:
        yield server


@pytest.fixture
def start(api, start_agent):
    async def started(config=CONFIG):
        agent = await start_agent(*api.flags, config=config)
        api.proxied[NODE] = agent.port
        await eventually(lambda: reported(agent.port, "unready") == [])
        return agent

    return started


async def stop_once_stored(agent, **counts):
    def stored():
        path = agent.state_dir / "baselines.json"
        records = json.loads(path.read_text())["records"] if path.exists() else {}
        return {name.partition("/")[2]: record["count"] for name, record in records.items()}

    await eventually(lambda: counts.items() <= stored().items())
    await agent.stop()


def missing(agent, resource=SERIAL):
    return metric(agent.port, "hardpoint_devices_missing", resource=resource)


async def through_the_api(api, agent, command, *words):
    access = "--kubeconfig", api.kubeconfig, "--agent-port", agent.port
    return await asyncio.to_thread(hardpoint, command, NODE, *words, *access)


def events(api, reason):
    return [event["message"] for event in api.objects(EVENTS).values() if event["reason"] == reason]


async def test_a_stick_that_a_restart_lost_is_trouble_everywhere_until_it_returns(
    host, kubelet, api, start, tmp_path
):
    async def here(*words):
        places = (
            "--host-root",
            host.root,
            "--config",
            tmp_path / "config.yaml",
            "--kubelet-root",
            kubelet.root,
        )
        places += "--plugin-directory", kubelet.plugin_directory, "--state-dir", agent.state_dir
        return await asyncio.to_thread(hardpoint, *words, *places)

    plug(host, "0403:6001", serial="A")
    agent = await start()
    assert (missing(agent), missing(agent, "devic.es/never")) == (0, None)
    await stop_once_stored(agent, serial=1)
    unplug(host, "1-1")

    agent = await start()
    words = "1 of the 1 that this node has had is missing: nothing matches /dev/ttyUSB*"
    assert (missing(agent), missing(agent, "devic.es/never")) == (1, None)
    await eventually(lambda: any(words in message for message in events(api, "HardwareMissing")))
    status, doctor = await asyncio.gather(here("status", "--trouble"), here("doctor"))
    assert words in status.stdout and "never" not in status.stdout
    assert doctor.returncode == 1 and f"failure  {SERIAL}: {words}" in doctor.stdout
    assert "\n1 failure," in doctor.stdout

    plug(host, "0403:6001", serial="A")
    await eventually(lambda: missing(agent) == 0 and events(api, "HardwareFound"))


async def test_it_outlasts_restarts_until_the_operator_forgets_it(host, api, start):
    for serial in "AB":
        plug(host, "0403:6001", serial=serial)
    agent = await start()
    await stop_once_stored(agent, serial=2)
    unplug(host, "1-2")
    await stop_once_stored(await start(), serial=2)
    agent = await start()
    assert missing(agent) == 1

    refused = await through_the_api(api, agent, "forget", "never")
    assert refused.returncode == 1 and f"only {SERIAL}" in refused.stderr
    assert (await through_the_api(api, agent, "forget", "serial")).returncode == 0
    assert missing(agent) == 0
    unplug(host, "1-1")
    await eventually(lambda: missing(agent) == 1)
    await stop_once_stored(agent, serial=1)


async def test_a_reboot_with_no_nitro_pool_and_no_sgx_files(host, start):
    simulate(host.root, "nitro", "sgx")
    await stop_once_stored(await start(), enclave=110)
    host.write("/sys/module/nitro_enclaves/parameters/ne_cpus", "")
    for name in ("sgx_enclave", "sgx_provision"):
        host.remove(f"/dev/{name}")
    agent = await start()
    assert missing(agent, NITRO) > 0 and missing(agent, ENCLAVE) == 110
    shortfalls = reported(agent.port, "shortfalls")
    assert "pool" in shortfalls[NITRO]["why"]
    assert (shortfalls[NITRO]["reason"], shortfalls[ENCLAVE]["reason"]) == ("Unusable", "NotFound")
    assert NITRO in reported(agent.port, "diagnosed")


@pytest.mark.parametrize("slots", ["", "maxEnclaves: auto,"])
async def test_an_empty_nitro_pool_stays_missing_through_an_edit_and_a_smaller_pool(host, start, slots):
    pool = "/sys/module/nitro_enclaves/parameters/ne_cpus"
    simulate(host.root, "nitro")
    agent = await start(f"rescanInterval: 0.1\nnitro: {{{slots}}}")
    host.write(pool, "")
    await eventually(lambda: missing(agent, NITRO) == 4)
    await stop_once_stored(agent, nitro_enclaves=4)
    agent = await start(f"rescanInterval: 0.1\nnitro: {{{slots} owner: container}}")
    assert missing(agent, NITRO) == 4
    host.write(pool, "1")
    await eventually(lambda: missing(agent, NITRO) == 3)


async def test_what_is_done_on_purpose_is_no_trouble(host, api, start):
    for name in ("ttyUSB0", "ttyUSB1", "fuse", "kvm"):
        host.plug(f"/dev/{name}")
    agent = await start("devices: [serial, kvm, {preset: fuse, count: 9}]")
    assert (await through_the_api(api, agent, "cordon", "/dev/ttyUSB1")).returncode == 0
    host.remove("/dev/ttyUSB1")
    await stop_once_stored(agent, serial=1, fuse=9)
    agent = await start("devices: [serial, {preset: fuse, count: 2}]")
    assert reported(agent.port, "shortfalls") == {}


async def test_expect_needs_no_startup_taint(host, api, start):
    host.plug("/dev/ttyUSB0")
    agent = await start(f"{CONFIG}\nexpect: {SERIAL}=3,devic.es/typo,devic.es/given-up=0")
    assert (missing(agent), missing(agent, "devic.es/typo")) == (2, 1)
    assert set(reported(agent.port, "shortfalls")) == {SERIAL, "devic.es/typo"}
    assert "`expect`" in (await through_the_api(api, agent, "forget", SERIAL)).stderr
    for name in ("ttyUSB1", "ttyUSB2"):
        host.plug(f"/dev/{name}")
    await eventually(lambda: missing(agent) == 0)
