"""Registration, upgrades, and changing from one API to the other."""

import shutil
import sys

from hardpoint.testing import simulate
from tests.dra_kubelet import cdi_devices, claim, result, until_published
from tests.fake_api import NODE, NODES, SLICES
from tests.support import eventually, holders_state, http_get

NITRO = "aws.ec2.nitro/nitro_enclaves"
HARDWARE = {"hardware.json", ".hardware.json.partial"}  # the snapshot keeps these, a moment behind
SLOT = result(NITRO, "nitro_enclaves_0")


async def until_readyz(agent, text):
    await eventually(lambda: text in http_get(agent.port, "/readyz")[1])


async def test_ready_only_once_the_kubelet_accepts_the_driver(host, api, kubelet, start_agent):
    simulate(host.root, "nitro")
    agent = await start_agent(*api.flags, config="nitro: {api: dra}")
    await until_readyz(
        agent, f"waiting for the kubelet to find the socket in {kubelet.root}/plugins_registry"
    )
    await kubelet.register(error="no such version")
    await eventually(lambda: not kubelet.registration_sockets())
    assert http_get(agent.port, "/readyz")[0] == 503
    assert "no such version" in agent.log()  # /readyz names it only until the next try
    await kubelet.register()
    await until_readyz(agent, "ok\n")

    shutil.rmtree(kubelet.root / "plugins", ignore_errors=True)  # The agent may refill it at once.
    await until_readyz(agent, "waiting for the kubelet")
    await kubelet.register()
    assert await kubelet.unprepare("any") == [""]
    assert await agent.stop() == 0
    assert not [*kubelet.root.glob("plugins*/**/*.sock"), *kubelet.registrations]
    assert api.objects(SLICES)


async def test_without_an_api_server_the_agent_says_why_it_is_not_ready(host, start_agent):
    simulate(host.root, "nitro")
    await until_readyz(await start_agent("--api", "dra"), "no --kubeconfig")


async def test_a_root_too_long_for_sockets_is_refused_at_the_start(kubelet, start_agent):
    agent = await start_agent("--api", "dra", "--kubelet-root", kubelet.root / ("x" * 70))
    await eventually(lambda: agent.process.poll() == 2)
    assert "too long for the DRA sockets" in agent.log()


async def test_one_agent_prepares_and_its_successor_unprepares(host, api, kubelet, start_driver):
    simulate(host.root, "nitro")
    old = await start_driver()
    old_endpoint = kubelet.endpoint
    await start_driver()
    new_endpoint, kubelet.endpoint = kubelet.endpoint, old_endpoint
    claim(api, "a", SLOT)
    assert not (await kubelet.prepare("a"))[0].error
    await old.stop()
    kubelet.endpoint = new_endpoint
    assert await kubelet.unprepare("a") == [""]
    assert {path.name for path in [*old.cdi_dir.iterdir(), *holders_state(old)]} <= HARDWARE
    assert len(kubelet.registration_sockets()) == 1


async def test_dra_never_offers_what_a_pod_holds_through_the_device_plugin_api(
    host, api, kubelet, start_driver
):
    simulate(host.root, "nitro")
    kubelet.pods["old"] = {NITRO: ["nitro_enclaves_0"]}
    ever = set()
    api.admit = lambda _, item: ever.update(each["name"] for each in item.get("spec", {}).get("devices", ()))
    await start_driver()
    await until_published(api, 3)
    assert SLOT["device"] not in ever
    claim(api, "stale", SLOT)
    assert "held through the device-plugin API" in (await kubelet.prepare("stale"))[0].error
    kubelet.delete("old")
    await until_published(api, 4)


async def test_after_a_switch_back_the_driver_stays_for_its_claims_only(host, api, kubelet, start_driver):
    simulate(host.root, "nitro")
    agent = await start_driver()
    await until_published(api, 4)
    claim(api, "a", SLOT)
    claim(api, "late", result(NITRO, "nitro_enclaves_1"))
    outcome = await kubelet.prepare("a")
    await agent.stop()
    shutil.rmtree(agent.cdi_dir)

    agent = await start_driver(default="device-plugin")
    await kubelet.until(lambda: NITRO in kubelet.devices)
    assert [id for id, healthy in kubelet.devices[NITRO].items() if not healthy] == ["nitro_enclaves_0"]
    await eventually(lambda: not api.objects(SLICES) and cdi_devices(agent.cdi_dir))
    assert await kubelet.prepare("a") == outcome
    assert "not served through DRA" in (await kubelet.prepare("late"))[0].error
    await kubelet.until_health(lambda reasons: reasons == {SLOT["device"]: ""})

    assert await kubelet.unprepare("a") == [""]
    await kubelet.until_allocatable(NITRO, 4)
    assert await kubelet.unprepare("late") == [""]
    await eventually(lambda: not kubelet.registration_sockets())
    await until_readyz(agent, "ok\n")


async def test_the_driver_stays_for_a_refused_claim_whose_pod_could_not_end_otherwise(
    host, api, kubelet, start_driver
):
    simulate(host.root, "nitro")
    agent = await start_driver()
    claim(api, "refused", SLOT, config=[{"opaque": {"driver": "dra.hardpoint"}}])
    assert (await kubelet.prepare("refused"))[0].error
    await agent.stop()

    agent = await start_driver(default="device-plugin")
    await kubelet.until_allocatable(NITRO, 4)
    api.stop()
    assert "cannot read it" in (await kubelet.prepare("refused"))[0].error
    assert await kubelet.unprepare("refused") == [""]
    await eventually(lambda: not kubelet.registration_sockets())
    assert not holders_state(agent)


async def test_slices_go_at_a_switch_back_with_no_claims(host, api, kubelet, start_driver, start_agent):
    simulate(host.root, "nitro")
    agent = await start_driver()
    await until_published(api, 4)
    await agent.stop()
    await until_readyz(await start_agent(*api.flags), "ok\n")
    await eventually(lambda: not api.objects(SLICES))
    assert not kubelet.registration_sockets()


async def test_a_node_without_dra_loads_none_of_it(host, api, kubelet, start_agent):
    simulate(host.root, "sgx")
    agent = await start_agent(
        *api.flags, command=[sys.executable, "-X", "importtime", "-m", "hardpoint", "agent"]
    )
    await eventually(lambda: api.objects(NODES)[NODE]["status"].get("capacity"))
    assert "hardpoint.kubelet.dra.driver" not in agent.log()
    assert not api.count(containing="resource.k8s.io")
    assert not list(kubelet.root.glob("plugins*"))


async def test_onload_ports_stay_on_the_device_plugin_api(host, api, start_agent):
    agent = await start_agent(config="onload: {mode: multus, api: dra}")
    await eventually(lambda: agent.process.poll() == 2)
    agent = await start_agent("--api", "dra", config="onload: {mode: multus}")
    await until_readyz(agent, "ok\n")
    assert agent.log().count("onload stays on the device plugin API") == 1
