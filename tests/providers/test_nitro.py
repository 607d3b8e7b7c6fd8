import re
import shutil

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from hardpoint import DeviceNode, Grant, Held, Host
from hardpoint.cli.compat.programs import NITRO
from hardpoint.linux.cpulist import format_cpu_list, parse_cpu_list
from hardpoint.providers.nitro import CPUS, DEVICE, POOL, SLOTS
from hardpoint.testing import simulate
from tests.support import REPO, eventually, hardpoint, http_get, load, scan

CIDS_OF_TWO = {"NITRO_ENCLAVES_CID": "1000", "NITRO_ENCLAVES_CIDS": "1000,1001"}
AUTO = "nitro: {maxEnclaves: auto}"
WITH_CPUS = "nitro: {advertiseCpus: true}"


@pytest.fixture(autouse=True)
def hardware(host):
    """Most instances have two CPUs to a core, so the pool has two cores."""
    simulate(host.root, "nitro").write("/sys/devices/system/cpu/cpu0/topology/thread_siblings_list", "0,4")


def test_four_slots_share_the_file_and_a_container_gets_it_once(host):
    (slots,) = scan(host, "nitro: {maxEnclaves: 4}", "nitro").resources
    assert slots.name == SLOTS
    assert [device.id for device in slots.devices] == [f"nitro_enclaves_{n}" for n in range(4)]
    assert slots.grant(slots.devices[:2]) == Grant((DeviceNode(DEVICE, permissions="rw"),), env=CIDS_OF_TWO)


@pytest.mark.parametrize(
    ("pool", "count"), [("1,3", 2), ("2,3,6-9\n", 6), ("3,1,3", 2), ("2-15:2/4", 8), ("", 0), ("x", 0)]
)
def test_cpus_are_counted_from_the_pool(host, pool, count):
    host.write(POOL, pool)
    found = scan(host, WITH_CPUS, "nitro")
    slots, cpus = found.resources
    assert [device.id for device in cpus.devices] == [f"nitro_enclaves_cpus_{n}" for n in range(count)]
    assert bool(found.warnings) == (CPUS in found.missing) == bool(slots.unusable) == (count == 0)
    assert all(device.healthy for device in slots.devices)


def test_cpus_grant_only_their_count(host):
    cpus = scan(host, WITH_CPUS, "nitro").resources[1]
    assert cpus.grant(cpus.devices[:2]) == Grant(env={"NITRO_ENCLAVES_CPUS": "2"})


def test_a_directory_is_no_device(host):
    host.remove(DEVICE)
    host.directory(DEVICE)
    found = scan(host, key="nitro")
    assert not found.resources
    assert "directory" in found.missing[SLOTS]


@pytest.mark.parametrize(
    ("text", "slots"),
    [("2", 2), ("", None), ("0", None), ("-1", None), ("5", None), ("two", None), (" 2", None)],
)
def test_max_enclaves_variable(text, slots):
    config = load(environ={"MAX_ENCLAVES_PER_NODE": text})
    assert config.providers["nitro"].max_enclaves == slots
    assert bool(config.warnings) == (text not in ("", "2"))


@pytest.mark.parametrize(
    ("text", "on"), [("t", True), ("True", True), ("1", True), ("F", False), ("yes", False)]
)
def test_cpu_advertisement_variable(text, on):
    assert load(environ={"ENCLAVE_CPU_ADVERTISEMENT": text}).providers["nitro"].advertise_cpus is on


@settings(derandomize=True, deadline=None)
@given(st.text("0123456789,-:/ \nN²", max_size=30))
def test_any_cpu_list_parses_or_raises_value_error(text):
    try:
        cpus = parse_cpu_list(text)
    except ValueError:
        return
    assert parse_cpu_list(",".join(map(str, cpus))) == cpus


@given(st.frozensets(st.integers(0, 20)))
@settings(derandomize=True, deadline=None)
def test_a_cpu_list_reads_back(cpus):
    assert parse_cpu_list(format_cpu_list(cpus)) == cpus


@pytest.mark.parametrize(
    ("pool", "held", "offered"),
    [
        ("1,5", [], [0]),
        ("1-3,5-7", [], [0, 1, 2]),
        ("2-15", [], [0, 1, 2, 3]),
        ("", [], []),
        ("1,5", [3], [3]),
        ("1,2,5,6", [3], [0, 3]),
        ("", [1, 2], [1, 2]),
    ],
)
def test_auto_offers_a_slot_for_each_core_and_keeps_the_held(host, pool, held, offered):
    host.write(POOL, pool)
    holds = Held(frozenset((SLOTS, f"nitro_enclaves_{n}") for n in held), known=True)
    found = scan(host, AUTO, "nitro", held=holds)
    assert [device.id for device in found.resources[0].devices] == [f"nitro_enclaves_{n}" for n in offered]
    assert (SLOTS in found.missing) == (not pool)


@pytest.mark.parametrize(
    ("pool", "held", "offered"),
    [
        ("1,5", [], [0]),
        ("2-15", [], [0, 1, 2, 3]),
        ("", [], [0, 1, 2, 3]),
        ("1,5", [3], [3]),
        ("1,5", [1, 2, 3], [1, 2, 3]),
    ],
)
def test_by_default_slots_follow_the_pool_and_are_four_without_one(host, pool, held, offered):
    host.write(POOL, pool)
    holds = Held(frozenset((SLOTS, f"nitro_enclaves_{n}") for n in held), known=True)
    found = scan(host, key="nitro", held=holds)
    assert [device.id for device in found.resources[0].devices] == [f"nitro_enclaves_{n}" for n in offered]
    assert (len(found.withdrawn), found.missing) == (4 - len(offered), {})


@pytest.mark.parametrize("kubelet_is_down", [False, True])
async def test_the_default_never_withdraws_a_slot_that_was_granted_as_one_of_four(
    host, kubelet, start_agent, kubelet_is_down
):
    host.write(POOL, "1,5")
    agent = await start_agent(config="nitro: {maxEnclaves: 4}")
    await kubelet.until_allocatable(SLOTS, 4)
    for pod in "abcd":
        await kubelet.admit(pod, SLOTS)
    for pod in "abc":
        kubelet.delete(pod)
    await agent.stop()
    await kubelet.until_allocatable(SLOTS, 0)

    shutil.rmtree(agent.state_dir)  # as when it replaces another plugin
    if kubelet_is_down:
        await kubelet.stop()
    agent = await start_agent()
    if kubelet_is_down:
        await eventually(lambda: http_get(agent.port, "/healthz")[0] == 200)
        await kubelet.start()
    await kubelet.until(lambda: kubelet.allocatable(SLOTS))
    assert kubelet.devices[SLOTS]["nitro_enclaves_3"]
    await kubelet.until_allocatable(SLOTS, 1)
    assert kubelet.devices[SLOTS]["nitro_enclaves_3"]


def test_a_slot_brings_vsock_where_the_host_has_it(host):
    host.plug("/dev/vsock")
    (slots,) = scan(host, key="nitro").resources
    assert slots.grant(slots.devices).host_paths == (DEVICE, "/dev/vsock")


def test_auto_counts_a_core_of_one_cpu(host):
    host.write("/sys/devices/system/cpu/cpu0/topology/thread_siblings_list", 0)
    host.write(POOL, "1-3")
    found = scan(host, key="nitro", environ={"MAX_ENCLAVES_PER_NODE": "auto"})
    assert len(found.resources[0].devices) == 3


@pytest.mark.parametrize(("text", "value"), [("Auto", "auto"), ("'2'", 2), ("3", 3)])
def test_max_enclaves_as_it_is_typed(text, value):
    assert load(f"nitro: {{maxEnclaves: {text}}}").providers["nitro"].max_enclaves == value


async def test_auto_follows_the_pool_and_no_holder_is_disturbed(host, kubelet, start_agent):
    agent = await start_agent("--rescan-interval", "0.2", config=AUTO)
    await kubelet.until_allocatable(SLOTS, 2)
    cids = [(await kubelet.admit(pod, SLOTS)).env for pod in "ab"]
    assert cids == [{"NITRO_ENCLAVES_CID": "1000"}, {"NITRO_ENCLAVES_CID": "1001"}]
    kubelet.delete("a")
    host.write(POOL, "1,5")
    await kubelet.until(
        lambda: kubelet.devices[SLOTS] == {"nitro_enclaves_0": False, "nitro_enclaves_1": True}
    )
    await agent.stop()
    await start_agent("--rescan-interval", "0.2", config=AUTO)
    await kubelet.until(lambda: kubelet.devices.get(SLOTS) == {"nitro_enclaves_1": True})
    assert (await kubelet.allocate(SLOTS, ["nitro_enclaves_1"])).env == cids[1]
    host.write(POOL, "1-3,5-7")
    await kubelet.until_allocatable(SLOTS, 3)


def test_compat_gives_awss_four_slots_and_exact_grant(host):
    host.plug("/dev/vsock")
    given = NITRO.read([], {})
    (slots,) = NITRO.prepare(given).load().providers["nitro"].scan(Host(host.root), Held()).resources
    assert slots.grant(slots.devices[:1]) == Grant.of(DEVICE)
    assert len(slots.devices) == 4


def test_the_overlay_says_what_karpenter_needs(host):
    def overlay(config):
        host.write("/config.yaml", config)
        flags = ("--host-root", host.root, "--config", host.path("/config.yaml"), "--kubelet-root", host.root)
        return hardpoint("scan", "-o", "karpenter", *flags).stdout

    host.plug("/dev/null")
    assert overlay(AUTO).startswith("# WARNING")
    configs = re.findall(r"(?s)# config.yaml\n.*?(?=```)", (REPO / "docs/enclaves.md").read_text())
    (documented,) = [config for config in configs if "nip-slots" in config]
    assert (text := overlay(documented)).startswith(
        "# Karpenter turns enclaves on only for pods that also ask"
    )
    assert yaml.safe_load(text)["spec"]["capacity"].keys() > {SLOTS, "eks.amazonaws.com/nip-slots"}
