"""The real agent, while a stand-in API server fails. Devices must follow the host throughout."""

import asyncio
import contextlib
import time

import pytest

from hardpoint.testing import simulate
from tests.dra_kubelet import DraKubelet, published
from tests.fake_api import NODE, NODES, SLICES, WRITES, FakeApi
from tests.soak.support import WIDGETS
from tests.support import eventually, http_get

EPC = "sgx.intel.com/epc"
CONFIG = f"{WIDGETS}\nnitro: {{api: dra}}"
RETRIES_SECONDS = 150  # the agent's pause between two tries grows to a minute


class Api(FakeApi):
    silent = False  # watches stay open and say nothing, as behind a load balancer that dropped them

    def _events(self, collection, query):
        return (event for event in super()._events(collection, query) if not self.silent)


@pytest.fixture
async def kubelet(short_path):
    async with DraKubelet(short_path) as running:
        yield running


@pytest.fixture
def api(tmp_path):
    with Api(tmp_path) as running:
        yield running


class Hardware:
    """SGX, which shows on the Node, and Nitro, which shows in slices."""

    def __init__(self, host, api):
        self._host, self._api, self._present = simulate(host.root, "nitro", "sgx"), api, True

    def toggle(self):
        self._present = not self._present
        for path in ("/dev/sgx_enclave", "/dev/nitro_enclaves"):
            (self._host.plug if self._present else self._host.remove)(path)

    def is_on_the_node(self):
        capacity = self._api.objects(NODES)[NODE]["status"].get("capacity", {})
        return capacity.get(EPC) == ("98566144" if self._present else None)

    def is_published(self):
        uid = self._api.objects(NODES)[NODE]["metadata"]["uid"]
        owners = {
            each["metadata"]["ownerReferences"][0]["uid"] for each in self._api.objects(SLICES).values()
        }
        return (
            self.is_on_the_node() and len(published(self._api) or ()) == 4 * self._present and owners <= {uid}
        )


@contextlib.contextmanager
def down(api):
    api.stop()
    yield
    api.start()


@contextlib.contextmanager
def slow(api):
    api.delay = 2
    yield
    api.delay = 0


def answering(status):
    @contextlib.contextmanager
    def fault(api):
        api.failure = status
        api.expire()  # the watches have to be opened again too
        yield
        api.failure = None

    return fault


@contextlib.contextmanager
def compacted(api):
    api.expire()
    yield
    api.expire()


@contextlib.contextmanager
def node_recreated(api):
    api.delete(NODES, NODE)
    yield
    api.put(NODES, {"metadata": {"name": NODE}, "spec": {}, "status": {}})


FAULTS = {
    "down": down,
    "slow": slow,
    "429": answering(429),
    "500": answering(500),
    "410": compacted,
    "recreated": node_recreated,
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
async def test_devices_are_served_meanwhile_and_all_is_true_afterwards(
    soak, host, kubelet, api, start_agent, widgets, fault
):
    hardware = Hardware(host, api)
    agent = await start_agent(*api.flags, config=CONFIG)
    await kubelet.register()
    await eventually(hardware.is_published)
    slowest = 0
    for _ in range(soak.pick(1, 3)):
        with fault(api):
            for _ in range(soak.pick(3, 21)):
                hardware.toggle()
                widgets.toggle(soak.random.randrange(8))
                await soak.calm(widgets.are_advertised)
                await widgets.change_holders()
                await asyncio.sleep(soak.random.uniform(0, 0.1))
            assert http_get(agent.port, "/healthz")[0] == 200
        ended = time.monotonic()
        await eventually(hardware.is_published, RETRIES_SECONDS)
        slowest = max(slowest, time.monotonic() - ended)
    await eventually(lambda: http_get(agent.port, "/readyz")[0] == 200, RETRIES_SECONDS)
    soak.figures = [f"Node and slices true after {slowest:.1f} s", f"{api.count()} requests"]


async def test_an_api_server_that_is_down_at_the_start_holds_nothing_up(
    host, kubelet, api, start_agent, widgets
):
    hardware = Hardware(host, api)
    with down(api):
        agent = await start_agent(*api.flags, config=WIDGETS)
        await eventually(lambda: widgets.are_advertised() and "does not answer" in agent.log())
        await eventually(lambda: http_get(agent.port, "/readyz")[0] == 200)
    await eventually(hardware.is_on_the_node, RETRIES_SECONDS)


async def test_retry_after_is_obeyed_whatever_the_hardware_does(soak, host, api, start_agent, widgets):
    hardware = Hardware(host, api)
    await start_agent(*api.flags, config=WIDGETS)
    await eventually(lambda: hardware.is_on_the_node() and api.count("WATCH"))
    api.failure, api.retry_after, before = 429, 300, api.count(WRITES, "nodes")
    hardware.toggle()
    await eventually(lambda: api.count(WRITES, "nodes") > before)
    for _ in range(soak.pick(20, 200)):
        hardware.toggle()
        widgets.toggle(0)
        await soak.calm(widgets.are_advertised)
    # The facts and the counts each have one write refused.
    assert api.count(WRITES, "nodes") <= before + 2


async def test_the_node_follows_the_hardware_while_its_watch_hangs(host, api, start_agent):
    hardware, api.silent = Hardware(host, api), True
    await start_agent(*api.flags)
    await eventually(hardware.is_on_the_node)
    api.put(NODES, api.objects(NODES)[NODE] | {"spec": {"unschedulable": True}})  # unseen, so a conflict
    hardware.toggle()
    await eventually(hardware.is_on_the_node)
    assert api.objects(NODES)[NODE]["spec"] == {"unschedulable": True}
