"""The agent starts from the state files of every release. tests/cluster/test_upgrade.py has real pods."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests import nri_runtime
from tests.cluster.standin_ports import hide_interface
from tests.container_runtime import FakeRuntime
from tests.dra_kubelet import DraKubelet, cdi_devices, claim, result
from tests.fake_api import NODE, NODES, FakeApi
from tests.released import stored
from tests.released.files import LATEST, RELEASES, released, restore, restore_attachments, without_additions
from tests.released.hardware import CONFIGS, full_host, scan, without_wording
from tests.support import REPO, eventually, metric

NITRO = "aws.ec2.nitro/nitro_enclaves"
BUSY_NODE = released("node.json", LATEST)


@pytest.fixture
async def kubelet(short_path):
    async with DraKubelet(short_path) as running:
        yield running
    assert not list(short_path.glob("hardpoint/*.damaged-*"))


@pytest.fixture
def state_dir(kubelet):
    return kubelet.root / "hardpoint"


@pytest.fixture
def api(tmp_path):
    with FakeApi(tmp_path) as running:
        yield running


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def claims_file(host, state_dir, release):
    full_host(host.root)
    return restore("claims.json", release, state_dir / "claims.json")


@pytest.fixture
async def driver(api, kubelet, claims_file, start_agent, release):
    """The API server has none of the claims, so the agent knows only what the file says."""
    agent = await start_agent(*api.flags, config=CONFIGS["dra"])
    await kubelet.register()
    await eventually(lambda: cdi_devices(agent.cdi_dir).keys() >= released("claims-cdi.json", release).keys())
    return agent


@pytest.fixture
def busy_host(host):
    """As it was when its state was recorded."""
    _, replug = stored.busy_host(host.root)
    replug()
    return host


async def test_held_hardware_is_withheld_under_new_names_until_its_pods_end(
    busy_host, kubelet, state_dir, start_agent
):
    """This kubelet's checkpoint has no paths, so only hardware.json says what the IDs stood for."""
    present = stored.inodes(busy_host)
    inodes = {inode: present[path] for path, inode in BUSY_NODE["inodes"].items() if path in present}
    restore("hardware.json", LATEST, state_dir / "hardware.json", inodes)
    kubelet.pods = dict(BUSY_NODE["pods"])
    await start_agent(config=re.sub(r"name: (\w+)", r"name: new-\1", stored.CONFIG))
    await kubelet.until(lambda: all(kubelet.devices.get(f"devic.es/new-{pod}") for pod in stored.HOLDERS))

    free = {"stick": 0, "modem": 0, "widget": 2, "dpdk": 1}
    assert {pod: kubelet.allocatable(f"devic.es/new-{pod}") for pod in stored.HOLDERS} == free
    kubelet.pods = {}
    for pod in stored.HOLDERS:
        await kubelet.until_allocatable(f"devic.es/new-{pod}", free[pod] + 1)


@pytest.mark.parametrize("source", ["cordons.json", "the Node"])
async def test_cordons_stay_in_force(busy_host, kubelet, api, state_dir, start_agent, source):
    if source == "cordons.json":
        restore("cordons.json", LATEST, state_dir / "cordons.json")
        agent = await start_agent(config=stored.CONFIG)
    else:
        node = api.objects(NODES)[NODE]
        node["metadata"]["annotations"] = BUSY_NODE["annotations"]
        api.put(NODES, node)
        agent = await start_agent(*api.flags, config=stored.CONFIG)
    for resource, free in {"devic.es/zigbee": 1, "devic.es/widget": 2, "devic.es/dpdk": 1, NITRO: 0}.items():
        await kubelet.until_allocatable(resource, free)
    for record in released("cordons.json", LATEST)["records"].values():
        assert not any(kubelet.devices[resource].get(id) for resource, id in record["devices"])
    await eventually(
        lambda: metric(agent.port, "hardpoint_devices", resource="devic.es/zigbee", health="cordoned") == 2
    )


def test_a_port_in_a_pod_is_listed_as_it_was_on_the_node(host, release):
    full_host(host.root)
    hide_interface(host, "0000:3b:00.0", "ens1f0")
    promised = without_wording(released("scan-exclusive.json", LATEST))
    assert without_additions(without_wording(scan(host, "exclusive")), promised) != promised
    restore_attachments(host.path("/state"), release)
    assert without_additions(without_wording(scan(host, "exclusive")), promised) == promised


async def test_the_provider_gets_the_whole_attachment_once_its_pod_is_gone(
    host, kubelet, state_dir, start_agent, release
):
    attachment = restore_attachments(state_dir, release)
    await start_agent(command=[sys.executable, Path(__file__).with_name("witness.py")])
    await kubelet.until_allocatable("solarflare/smartNIC", 1)
    assert not host.path("/released.json").exists()

    runtime = FakeRuntime(kubelet.root / "cri.sock")
    await runtime.listener.bind()
    try:
        await eventually(lambda: not list(state_dir.glob("attachments.json*")))
    finally:
        runtime.listener.close()
    assert without_additions(json.loads(host.path("/released.json").read_text()), attachment) == attachment


async def test_an_attached_claim_keeps_its_device_and_parameters(
    api, kubelet, state_dir, start_agent, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    badge = tmp_path / "a"
    badge.write_text("Dr badge")
    for name in ("claims.json", "attachments.json"):
        restore(f"badge-{name}", LATEST, state_dir / name)
    runtime, nri = FakeRuntime(kubelet.root / "cri.sock"), nri_runtime.FakeNri(kubelet.root / "nri.sock")
    await runtime.listener.bind()
    await nri.start()
    try:
        command = sys.executable, REPO / "tests/attach/badges.py"
        await start_agent(*api.flags, config="{api: dra, badges: {directory: .}}", command=command)
        await kubelet.register()
        await eventually(nri.connected.is_set)
        await eventually(lambda: not badge.exists())  # the runtime no longer has the recorded sandbox
        assert await nri.event(nri_runtime.RUN, nri_runtime.pod("next", "badge", "/proc/self/ns/ipc")) == ""
        assert badge.read_text() == "Dr badge"
    finally:
        nri.stop()
        runtime.listener.close()


async def test_claims_get_their_specs_back_and_follow_their_stick(host, driver, release):
    promised = released("claims-cdi.json", release)
    assert without_additions(cdi_devices(driver.cdi_dir), promised) == promised
    host.remove("/dev/ttyUSB0")
    host.remove("/sys/bus/usb/devices/1-1")
    await eventually(lambda: not any("uid-stick" in name for name in cdi_devices(driver.cdi_dir)))


async def test_a_claimed_stick_is_not_given_twice(api, kubelet, driver, release):
    (stick,) = released("claims.json", release)["records"]["uid-stick"]["devices"]
    claim(api, "rival", result(stick["resource"], stick["id"]))
    assert "default/stick" in (await kubelet.prepare("rival"))[0].error
    assert await kubelet.unprepare("stick") == [""]
    assert not (await kubelet.prepare("rival"))[0].error


async def test_claimed_slots_are_kept_from_the_other_api_unless_by_admin_access(
    api, kubelet, claims_file, start_agent
):
    await start_agent(*api.flags, config=CONFIGS["device-plugin"])
    await kubelet.until_allocatable(NITRO, 3)
    assert not kubelet.devices[NITRO].get("nitro_enclaves_0")


async def test_each_rewrite_keeps_the_other_claims_whole_for_a_rollback(
    kubelet, claims_file, driver, release
):
    promised = released("claims.json", release)
    for name in ("refused", "admin", "stick"):
        assert await kubelet.unprepare(name) == [""]
        del promised["records"][f"uid-{name}"]
        rewritten = json.loads(claims_file.read_text())
        assert without_additions(rewritten, promised) == promised
        assert rewritten["records"].keys() == promised["records"].keys()
    assert await kubelet.unprepare("enclave") == [""]
    assert (list(claims_file.parent.glob("claims.json*")), cdi_devices(driver.cdi_dir)) == ([], {})
