import asyncio
import json
import random
import re
import shutil
import signal

import pytest

from hardpoint._util.state import write_atomically
from hardpoint.config import Options
from hardpoint.kubelet.dra import leftovers
from hardpoint.testing import simulate
from tests.dra_kubelet import cdi_devices, claim, result, until_published
from tests.fake_api import CLAIMS
from tests.support import eventually, holders_state, metric
from tests.usb import plug_usb

NITRO = "aws.ec2.nitro/nitro_enclaves"
CPUS = "aws.ec2.nitro/nitro_enclaves_cpus"
STICK = "devic.es/stick"
STICKS = """
devices:
  - name: stick
    groups: [{usb: [{vendor: 0403, product: 6001, nodes: [{kind: tty, mountPath: /dev/stick}]}]}]
"""


def slot(number=0, **more):
    return result(NITRO, f"nitro_enclaves_{number}", **more)


def plug_stick(host, port, serial, tty):
    return plug_usb(host, f"1-{port}", "0403:6001", port, serial, [f"{tty}/tty/{tty}"])


async def stick(api, serial, among=1):
    devices = await until_published(api, among, STICK)
    return result(STICK, next(id for id, each in devices.items() if each["usbSerial"] == serial))


def sources(agent):
    """The host paths in all specs."""
    return [
        node["hostPath"]
        for edits in cdi_devices(agent.cdi_dir).values()
        for node in edits.get("deviceNodes", ())
    ]


async def test_each_request_gets_its_own_grant_and_a_repeat_gets_the_same(host, api, kubelet, start_driver):
    simulate(host.root, "nitro")
    agent = await start_driver(config="nitro: {advertiseCpus: true}")
    cpus = [result(CPUS, f"nitro_enclaves_cpus_{number}", "cpus/two") for number in (0, 1)]
    foreign = {"request": "gpu", "driver": "gpu.example.com", "pool": "p", "device": "d"}
    theirs = {"source": "FromClaim", "opaque": {"driver": "gpu.example.com", "parameters": {"a": 1}}}
    claim(api, "a", slot(shareID="s"), foreign, *cpus, config=[theirs])

    (outcome,) = await kubelet.prepare("a")
    names = [f"dra.hardpoint/claim=uid-a_{request}" for request in ("main", "cpus", "cpus")]
    assert [list(each.cdi_device_ids) for each in outcome.devices] == [[name] for name in names]
    assert [(each.request_names[0], each.share_id) for each in outcome.devices] == [
        ("main", "s"),
        ("cpus", ""),
        ("cpus", ""),
    ]
    assert cdi_devices(agent.cdi_dir)[names[1]] == {"env": ["NITRO_ENCLAVES_CPUS=2"]}
    assert sources_of(agent, names[0]) == ["/dev/nitro_enclaves"]
    assert await kubelet.prepare("a") == [outcome]
    assert metric(agent.port, "hardpoint_allocations_total", resource=NITRO) == 2

    assert await kubelet.unprepare("a") == [""]
    await eventually(lambda: not [*agent.cdi_dir.iterdir(), *holders_state(agent)])


def sources_of(agent, name):
    return [node["hostPath"] for node in cdi_devices(agent.cdi_dir)[name]["deviceNodes"]]


async def test_each_bad_claim_gets_its_own_error_and_the_good_one_is_prepared(
    host, api, kubelet, start_driver
):
    simulate(host.root, "nitro", "sgx")
    agent = await start_driver(config="sgx: {api: device-plugin}")
    opaque = {"source": "FromClass", "opaque": {"driver": "dra.hardpoint", "parameters": {"path": "/"}}}
    claim(api, "good", slot())
    claim(api, "replaced", slot(1), uid="other")
    claim(api, "opaque", slot(1), config=[opaque])
    claim(api, "elsewhere", slot(1, pool="other-node"))
    claim(api, "unknown", slot(1), slot(7))
    claim(api, "other-api", result("sgx.intel.com/enclave", "sgx-enclave-0"))
    claim(api, "malformed", {"request": 1})
    claim(api, "../up", slot(1))
    api.put(CLAIMS, {"metadata": {"name": "pending", "uid": "uid-pending"}})
    causes = {
        "absent": "does not exist",
        "replaced": "replaced",
        "pending": "not allocated",
        "opaque": "no opaque parameters; remove `config` from the DeviceClass",
        "elsewhere": "other-node",
        "unknown": "has no device nitro-enclaves-7",
        "other-api": "not served through DRA",
        "malformed": "cannot be read",
        "../up": "cannot be part of a CDI name",
    }
    good, *bad = await kubelet.prepare("good", *causes)
    assert (good.error, len(good.devices)) == ("", 1)
    for cause, outcome in zip(causes.values(), bad, strict=True):
        assert cause in outcome.error
        assert not outcome.devices
    assert not any(await kubelet.unprepare(*causes))
    assert list(cdi_devices(agent.cdi_dir)) == list(good.devices[0].cdi_device_ids)


async def test_an_exclusive_device_waits_for_the_unprepare_but_not_for_an_admin(
    host, api, kubelet, start_driver
):
    plug_stick(host, 1, "A", "ttyUSB0")
    await start_driver(config=STICKS)
    device = await stick(api, "A")
    for name in ("first", "second"):
        claim(api, name, device)
    claim(api, "admin", device | {"adminAccess": True})
    assert not (await kubelet.prepare("first"))[0].error
    second = asyncio.create_task(kubelet.prepare("second"))
    assert not (await kubelet.prepare("admin"))[0].error
    assert not second.done()
    await kubelet.unprepare("first")
    assert not (await second)[0].error


async def test_a_deleted_claim_that_is_never_unprepared_is_forgotten_unless_a_pod_has_it(
    host, api, kubelet, start_driver
):
    simulate(host.root, "nitro")
    kubelet.claimed["running"] = [slot(2)["device"]]
    agent = await start_driver("--rescan-interval", "0.05")
    for number, name in enumerate(("kept", "orphan", "running")):
        claim(api, name, slot(number))
    await kubelet.prepare("kept", "orphan", "running")
    for name in ("running", "orphan"):
        api.delete(CLAIMS, name)
    options = Options(state_dir=str(agent.state_dir))
    await eventually(lambda: "default/orphan" not in leftovers.prepared_claims(options))
    assert leftovers.prepared_claims(options) == ["default/kept", "default/running"]


async def test_specs_come_back_with_no_call_and_claims_end_with_no_api_server(
    host, api, kubelet, start_driver
):
    simulate(host.root, "nitro")
    agent = await start_driver()
    claim(api, "a", slot())
    claim(api, "new", slot(1))
    outcome = await kubelet.prepare("a")
    before = cdi_devices(agent.cdi_dir)
    next(agent.cdi_dir.iterdir()).unlink()
    await eventually(lambda: cdi_devices(agent.cdi_dir) == before)

    await agent.stop(signal.SIGKILL)
    shutil.rmtree(agent.cdi_dir)
    api.stop()
    await start_driver()
    await eventually(lambda: cdi_devices(agent.cdi_dir) == before)
    assert len(kubelet.registration_sockets()) == 1
    assert await kubelet.prepare("a") == outcome
    assert "does not answer" in (await kubelet.prepare("new"))[0].error
    for _ in range(2):
        assert await kubelet.unprepare("a", "new", "never-seen") == ["", "", ""]
    await eventually(lambda: not [*agent.cdi_dir.iterdir(), *holders_state(agent)])


async def test_a_spec_follows_its_hardware_and_never_names_another(host, api, kubelet, start_driver):
    unplug = [plug_stick(host, 1, "A", "ttyUSB0"), plug_stick(host, 2, "B", "ttyUSB1")]
    agent = await start_driver(config=STICKS)
    claim(api, "a", await stick(api, "A", among=2))
    outcome = await kubelet.prepare("a")
    assert sources(agent) == ["/dev/ttyUSB0"]

    await agent.stop()
    for each in unplug:
        each()
    plug_stick(host, 2, "B", "ttyUSB0")
    await start_driver(config=STICKS)
    await eventually(lambda: not sources(agent))
    assert "lost" in (await kubelet.prepare("a"))[0].error

    unplug_a = plug_stick(host, 1, "A", "ttyUSB1")
    await eventually(lambda: sources(agent) == ["/dev/ttyUSB1"])
    assert await kubelet.prepare("a") == outcome
    unplug_a()
    await eventually(lambda: not sources(agent))
    assert "lost" in (await kubelet.prepare("a"))[0].error


async def test_an_unplugged_device_takes_only_its_own_request_out_of_the_spec(
    host, api, kubelet, start_driver
):
    simulate(host.root, "nitro")
    unplug = plug_stick(host, 1, "A", "ttyUSB0")
    agent = await start_driver(config=STICKS)
    claim(api, "a", await stick(api, "A"), slot(request="slot"))
    await kubelet.prepare("a")
    assert set(sources(agent)) == {"/dev/ttyUSB0", "/dev/nitro_enclaves"}
    unplug()
    await eventually(lambda: sources(agent) == ["/dev/nitro_enclaves"])


async def test_a_spec_that_is_edited_is_put_back_with_no_timer(host, api, kubelet, start_driver):
    simulate(host.root, "nitro")
    agent = await start_driver("--rescan-interval", "3600")
    claim(api, "a", slot())
    await kubelet.prepare("a")
    (spec,) = agent.cdi_dir.glob("*.json")
    content = spec.read_text()
    for _ in range(2):
        spec.write_text("{}")
        await eventually(lambda: spec.read_text() == content)


async def test_a_spec_follows_a_retargeted_symlink(host, api, kubelet, start_driver):
    for name in ("ttyS0", "ttyS1"):
        host.plug(f"/dev/{name}")
    host.link("/dev/modem", "/dev/ttyS0")
    config = "devices: [{name: modem, groups: [{paths: [{path: /dev/modem}]}]}]"
    agent = await start_driver("--rescan-interval", "3600", config=config)
    claim(api, "a", result("devic.es/modem", *await until_published(api, 1)))
    await kubelet.prepare("a")
    host.link("/dev/next", "/dev/ttyS1")
    host.path("/dev/next").replace(host.path("/dev/modem"))
    await eventually(lambda: sources(agent) == ["/dev/ttyS1"])


async def test_a_cdi_directory_that_cannot_be_written_fails_the_claim(host, api, kubelet, start_driver):
    simulate(host.root, "nitro")
    agent = await start_driver()
    agent.cdi_dir.write_text("in the way")
    claim(api, "a", slot())
    assert f"cannot write {agent.cdi_dir}" in (await kubelet.prepare("a"))[0].error
    assert await kubelet.unprepare("a") == [""]
    agent.cdi_dir.unlink()
    assert not (await kubelet.prepare("a"))[0].error


async def test_damaged_state_is_set_aside_and_newer_state_is_left_alone(host, api, kubelet, start_driver):
    simulate(host.root, "nitro")
    agent = await start_driver()
    claim(api, "a", slot())
    await kubelet.prepare("a")
    state = agent.state_dir / "claims.json"
    assert json.loads(state.read_text())["version"] == 1

    # The agent may read the file at any moment, and would set aside one that is half written.
    newer = '{"version": 2}'
    write_atomically(state, newer.encode())
    assert "format version 2" in (await kubelet.prepare("a"))[0].error
    assert state.read_text() == newer
    write_atomically(state, b"{")
    assert await kubelet.unprepare("a") == [""]
    assert [each.read_text() for each in agent.state_dir.glob("claims.json.damaged-*")] == ["{"]
    assert not cdi_devices(agent.cdi_dir)


async def test_cleanup_finds_every_file(host, api, kubelet, start_driver):
    simulate(host.root, "nitro")
    agent = await start_driver()
    await until_published(api, 4)
    claim(api, "a", slot())
    await kubelet.prepare("a")
    await agent.stop(signal.SIGKILL)
    options = Options(
        kubelet_root=str(kubelet.root), state_dir=str(agent.state_dir), cdi_dir=str(agent.cdi_dir)
    )
    for path in leftovers.files(options):
        path.unlink()
    left = {path.name for path in kubelet.root.rglob("*") if not path.is_dir()}
    assert not {name for name in left if not re.match(r"kubelet|\.?(baselines|hardware)\.json", name)}


@pytest.mark.timeout(3600)
async def test_a_kill_at_any_point_loses_no_claim_and_leaks_none(host, api, kubelet, start_driver, request):
    simulate(host.root, "sgx")
    chance, names = random.Random(5), [f"c{number}" for number in range(8)]
    for number, name in enumerate(names):
        claim(api, name, result("sgx.intel.com/enclave", f"sgx-enclave-{number}"))
    promised = {}  # true from an answered prepare, false from an answered unprepare; absent during a call

    async def churn(name, chance):
        while agent.process.poll() is None:
            wanted = chance.random() < 0.5
            promised.pop(name, None)
            errors = (
                [each.error for each in await kubelet.prepare(name)]
                if wanted
                else await kubelet.unprepare(name)
            )
            assert errors == [""]
            promised[name] = wanted
            await asyncio.sleep(chance.uniform(0, 0.1))

    def with_specs():
        return {name.partition("=uid-")[2].removesuffix("_main") for name in cdi_devices(agent.cdi_dir)}

    agent = await start_driver()
    for _ in range(200 if request.config.getoption("--soak") else 4):
        await kubelet.prepare("absent")  # answered once the API server is in reach
        calls = [asyncio.create_task(churn(name, random.Random(chance.random()))) for name in names]
        await asyncio.sleep(chance.uniform(0.01, 0.3))
        await agent.stop(signal.SIGKILL)
        for end in await asyncio.gather(*calls, return_exceptions=True):
            assert not isinstance(end, AssertionError)  # a lost connection is expected
        options = Options(state_dir=str(agent.state_dir))
        recorded = {each.removeprefix("default/") for each in leftovers.prepared_claims(options)}
        assert with_specs() <= recorded
        for name, prepared in promised.items():
            assert (name in recorded, name in with_specs()) == (prepared, prepared)
        assert not list(agent.state_dir.glob("*damaged*"))
        agent = await start_driver()
        await eventually(lambda recorded=recorded: with_specs() == recorded)
    assert not any(await kubelet.unprepare("absent", *names))
    assert not list(agent.cdi_dir.glob("*"))
    assert not (agent.state_dir / "claims.json").exists()
