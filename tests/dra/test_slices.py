import asyncio
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from hardpoint.kubelet.dra.slices import plan
from hardpoint.testing import simulate
from tests.dra_kubelet import claim, published, result, until_published
from tests.fake_api import NODE, NODES, SLICES, WRITES, RefusedError
from tests.old_plugin import OldPlugin
from tests.support import eventually, http_get
from tests.usb import plug_usb

NITRO = "aws.ec2.nitro/nitro_enclaves"
WIDGETS = "devices: [{name: widget, groups: [{count: 100, paths: [{path: '/dev/widget*'}]}]}]"

ODD_PROVIDER = """
from hardpoint import *

class Odd(Provider, frozen=True):
    def scan(self, host, held):
        odd = {"no-dash": 1, "long": "x" * 65, "huge": 2**63, "fine": True, "pciAddress": "0000:3b:00.1"}
        return Scan([
            Resource("example.com/odd", [
                Device("0000:3B:00.1", attributes=odd, numa_node=1),
                Device("crowded", attributes={f"a{n}": n for n in range(31)}),
            ]),
            Resource("example.com/" + "n" * 60, [Device("long")]),
        ])

run(odd=Odd)
"""


async def until_ready(agent):
    await eventually(lambda: http_get(agent.port, "/readyz")[0] == 200)


async def test_slices_are_split_owned_and_left_alone_while_nothing_changes(host, api, start_driver):
    for number in range(3):
        host.plug(f"/dev/widget{number}")
    agent = await start_driver("--rescan-interval", "0.05", config=WIDGETS)
    await until_published(api, 300)
    await until_ready(agent)
    slices = api.objects(SLICES).values()
    assert [len(each["spec"]["devices"]) for each in slices] == [64, 64, 64, 64, 44]
    node_uid = api.objects(NODES)[NODE]["metadata"]["uid"]
    assert {each["metadata"]["ownerReferences"][0]["uid"] for each in slices} == {node_uid}

    await asyncio.sleep(0.5)  # several rescans
    assert await agent.stop() == 0
    await until_ready(await start_driver(config=WIDGETS))
    assert api.count(WRITES, "resourceslices") == 5


async def test_slices_come_back_when_deleted_and_follow_a_new_node(host, api, start_driver):
    simulate(host.root, "sgx")
    await start_driver()
    await until_published(api, 220)
    for _ in range(2):
        for name in api.objects(SLICES):
            api.delete(SLICES, name)
        await until_published(api, 220)
        api.expire()

    api.delete(NODES, NODE)
    api.put(NODES, {"metadata": {"name": NODE, "uid": "new"}, "spec": {}, "status": {}})
    await eventually(
        lambda: (
            {each["metadata"]["ownerReferences"][0]["uid"] for each in api.objects(SLICES).values()}
            == {"new"}
        )
    )


async def test_an_unhealthy_device_leaves_its_slice_and_shows_in_the_health_stream(
    host, api, kubelet, start_driver
):
    simulate(host.root, "nitro", "sgx")
    await start_driver()
    await until_published(api, 224)
    await kubelet.until_health(lambda reasons: len(reasons) == 224 and not any(reasons.values()))
    writes = api.count(WRITES, "resourceslices")

    host.remove("/dev/nitro_enclaves")
    await until_published(api, 0, NITRO)
    assert api.count(WRITES, "resourceslices") == writes + 1
    slot = result(NITRO, "nitro_enclaves_0")["device"]
    await kubelet.until_health(lambda reasons: "/dev/nitro_enclaves does not exist" in reasons[slot])
    host.plug("/dev/nitro_enclaves")
    await until_published(api, 4, NITRO)


async def test_attributes_of_usb_and_onload(host, api, start_driver):
    simulate(host.root, "onload")
    plug_usb(host, "1-1", "0403:6001", 5, "A1")
    await start_driver(config="devices: [{name: uart, groups: [{usb: [{vendor: 0403, product: 6001}]}]}]")
    ((id, attributes),) = (await until_published(api, 1, "devic.es/uart")).items()
    assert attributes == {
        "resource": "devic.es/uart",
        "id": id,
        "hostPath": "/dev/bus/usb/001/005",
        "usbVendor": "0403",
        "usbProduct": "6001",
        "usbSerial": "A1",
    }
    slot = published(api, "amd.com/onload")["sfc-0"]
    assert {"onloadVersion", "linkSpeedMbps", "resource.kubernetes.io/pcieRoot"} <= slot.keys()


async def test_what_the_api_server_would_refuse_is_left_out_and_reported(host, api, start_driver):
    home = "/sys/devices/pci0000:3a/0000:3a:00.0/0000:3b:00.1"
    host.directory(home)
    host.link("/sys/bus/pci/devices/0000:3b:00.1", home)
    agent = await start_driver(command=[sys.executable, "-c", ODD_PROVIDER])
    assert (await until_published(api, 1))["0000:3B:00.1"] == {
        "resource": "example.com/odd",
        "id": "0000:3B:00.1",
        "fine": True,
        "numaNode": 1,
        "resource.kubernetes.io/numaNode": 1,
        "resource.kubernetes.io/pciBusID": "0000:3b:00.1",
        "pciAddress": "0000:3b:00.1",
        "resource.kubernetes.io/pcieRoot": "pci0000:3a",
    }
    for offender in (
        "no-dash",
        "attribute long",
        "attribute huge",
        "over 32",
        "shorten",
    ):
        assert offender in agent.log()


async def test_a_slice_whose_last_device_has_gone_fills_again(host, api, start_driver):
    def as_go_writes_it(collection, item):
        if collection == SLICES:
            item["spec"]["devices"] = item["spec"]["devices"] or None

    api.admit = as_go_writes_it
    simulate(host.root, "nitro")
    await start_driver()
    await until_published(api, 4)
    host.remove("/dev/nitro_enclaves")
    await until_published(api, 0)
    host.plug("/dev/nitro_enclaves")
    await until_published(api, 4)


async def test_epc_capacity_with_its_gate_off_is_warned_of_and_not_fought_over(host, api, start_driver):
    def drop_gated_field(collection, item):
        for device in item["spec"].get("devices", ()):
            device.pop("allowMultipleAllocations", None)

    api.admit = drop_gated_field
    simulate(host.root, "sgx")
    agent = await start_driver(config="sgx: {epcCapacity: true}")
    await until_ready(agent)
    *_, stored = api.objects(SLICES).values()  # in a slice of its own
    assert [device["capacity"] for device in stored["spec"]["devices"]] == [{"epc": {"value": "94Mi"}}]
    await asyncio.sleep(0.5)  # the watch brings the stored slice back
    assert agent.log().count("DRAConsumableCapacity") == 1
    assert api.count(WRITES, "resourceslices") == 3
    assert "sgx.intel.com/epc" not in api.objects(NODES)[NODE]["status"].get("capacity", {})


async def test_a_refusal_makes_the_agent_unready_until_it_passes(host, api, start_driver):
    def refuse(collection, item):
        raise RefusedError(403, "denied by policy")

    api.admit = refuse
    simulate(host.root, "nitro")
    agent = await start_driver()
    await eventually(lambda: "denied by policy" in http_get(agent.port, "/readyz")[1])
    api.admit = lambda *_: None
    await until_ready(agent)
    assert len(published(api)) == 4


async def test_a_resource_that_a_replaced_plugin_serves_is_not_offered(host, api, kubelet, start_driver):
    simulate(host.root, "nitro", "sgx")
    claim(api, "early", result(NITRO, "nitro_enclaves_0"))
    async with OldPlugin(kubelet.plugin_directory, "nitro_enclaves.sock", NITRO, ["nitro_enclaves_0"]):
        await start_driver()
        await until_published(api, 220)
        assert "not served through DRA" in (await kubelet.prepare("early"))[0].error
    await until_published(api, 4, NITRO)


async def test_the_startup_taint_waits_for_slices_and_the_kubelet(host, api, kubelet, start_agent):
    api.put(NODES, {"metadata": {"name": NODE}, "spec": {"taints": [{"key": "wait"}]}, "status": {}})
    simulate(host.root, "sgx")
    await start_agent(*api.flags, "--api=dra", "--startup-taint=wait", "--expect=sgx.intel.com/enclave")
    await until_published(api, 220)
    assert api.objects(NODES)[NODE]["spec"]["taints"]
    await kubelet.register()
    await eventually(lambda: not api.objects(NODES)[NODE]["spec"]["taints"])


POOLS = st.lists(st.lists(st.integers(0, 3), max_size=2), max_size=4)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.tuples(POOLS, st.integers(0, 8)), min_size=1, max_size=5))
def test_a_complete_pool_is_never_a_mixture_however_the_writes_are_cut_short(rounds):
    existing, meant = {}, []
    for pages, limit in [*rounds, (rounds[-1][0], 99)]:
        meant.append(pages)
        writes, surplus = plan(existing, pages, "node", "uid")
        for step in [*writes, *surplus][:limit]:
            if isinstance(step, str):
                del existing[step]
            else:
                existing[step["metadata"]["name"]] = step
            specs = [existing[name]["spec"] for name in sorted(existing)]
            newest = [
                each
                for each in specs
                if each["pool"]["generation"] == max(s["pool"]["generation"] for s in specs)
            ]
            if newest and all(each["pool"]["resourceSliceCount"] == len(newest) for each in newest):
                assert [each["devices"] for each in newest] in meant
    assert [existing[name]["spec"]["devices"] for name in sorted(existing)] == pages
    assert plan(existing, pages, "node", "uid") == ([], [])
