"""The agent writes a new count to the Node itself. The embedded kubelet writes none."""

import asyncio

import pytest

from hardpoint.testing import Kubelet
from tests.fake_api import NODE, NODES, WRITES, FakeApi
from tests.support import eventually

WIDGET, GADGET = "devic.es/widget", "devic.es/gadget"
CONFIG = """
devices:
  - {name: widget, groups: [{paths: [{path: /dev/widget*}]}]}
  - {name: gadget, groups: [{paths: [{path: /dev/gadget*}]}]}
"""


class LaggingKubelet(Kubelet):
    """For the resources in `stale`, it says what it had before the last list, or what another plugin has."""

    def __init__(self, root):
        super().__init__(root)
        self.stale = {}
        self.questions = 0

    async def _list_allocatable(self, request):
        self.questions += 1
        reply = await super()._list_allocatable(request)
        current = [entry for entry in reply.devices if entry.resource_name not in self.stale]
        answer = type(reply)(devices=current)
        for resource, ids in self.stale.items():
            answer.devices.add(resource_name=resource, device_ids=ids)
        return answer


@pytest.fixture
async def kubelet(short_path):
    async with LaggingKubelet(short_path) as running:
        yield running


@pytest.fixture
def api(tmp_path):
    with FakeApi(tmp_path) as running:
        yield running


@pytest.fixture
async def agent(host, api, start_agent):
    host.plug("/dev/widget0")
    host.plug("/dev/gadget0")
    started = await start_agent(*api.flags, config=CONFIG)
    await eventually(lambda: counts(api, WIDGET) == counts(api, GADGET) == ("1", "1"))
    await eventually(lambda: WIDGET in listing(api) and GADGET in listing(api))
    return started


def counts(api, resource):
    status = api.objects(NODES)[NODE]["status"]
    return status.get("capacity", {}).get(resource), status.get("allocatable", {}).get(resource)


def listing(api):
    return api.objects(NODES)[NODE]["metadata"].get("annotations", {}).get("hardpoint/published", "")


def report(api, resource, capacity, allocatable):
    """Write to the Node as the kubelet does."""
    node = api.objects(NODES)[NODE]
    node["status"]["capacity"][resource] = str(capacity)
    node["status"]["allocatable"][resource] = str(allocatable)
    api.put(NODES, node)


async def let_the_agent_act(host, api):
    """Once another resource's change is on the Node, the agent has looked at every count again."""
    number = int(counts(api, GADGET)[1])
    host.plug(f"/dev/gadget{number}")
    await eventually(lambda: counts(api, GADGET)[1] == str(number + 1))


async def test_each_change_takes_one_write_and_an_idle_agent_makes_none(host, api, agent):
    before = api.count(WRITES, "nodes")
    host.plug("/dev/widget1")
    await eventually(lambda: counts(api, WIDGET) == ("2", "2"))
    host.remove("/dev/widget0")
    await eventually(lambda: counts(api, WIDGET) == ("2", "1"))
    report(api, WIDGET, 2, 1)
    await let_the_agent_act(host, api)
    assert api.count(WRITES, "nodes") == before + 3


async def test_a_rise_waits_for_the_kubelet_and_a_fall_does_not(host, kubelet, api, agent):
    kubelet.stale = {resource: list(devices) for resource, devices in kubelet.devices.items()}
    asked = kubelet.questions
    host.plug("/dev/widget1")
    await eventually(lambda: kubelet.questions > asked + 2)
    host.remove("/dev/gadget0")
    await eventually(lambda: counts(api, GADGET) == ("1", "0"))
    assert counts(api, WIDGET) == ("1", "1")
    kubelet.stale = {}
    await eventually(lambda: counts(api, WIDGET) == ("2", "2"))


async def test_a_report_that_was_under_way_is_corrected_and_the_next_one_stands(host, api, agent):
    host.remove("/dev/widget0")
    await eventually(lambda: counts(api, WIDGET) == ("1", "0"))
    report(api, WIDGET, 1, 1)
    await eventually(lambda: counts(api, WIDGET) == ("1", "0"))
    report(api, WIDGET, 5, 5)
    await let_the_agent_act(host, api)
    assert counts(api, WIDGET) == ("5", "5")


async def test_other_writes_to_the_node_cause_no_conflict(host, api, agent):
    answer = api._answer

    def write_first(method, collection, *request):
        if method == "PATCH":
            api.put(NODES, api.objects(NODES)[NODE])
        return answer(method, collection, *request)

    api._answer = write_first
    before = api.count(WRITES, "nodes")
    host.remove("/dev/widget0")
    await eventually(lambda: counts(api, WIDGET) == ("1", "0"))
    assert api.count(WRITES, "nodes") == before + 1


async def test_a_restarted_kubelets_zero_is_lifted_once_it_has_the_list(kubelet, api, agent):
    for _ in range(3):
        await kubelet.stop()
        report(api, WIDGET, 0, 0)
        await kubelet.start()
        await eventually(lambda: counts(api, WIDGET) == ("1", "1"))


async def test_nothing_stays_allocatable_of_a_removed_entry_or_a_stopped_agent(api, agent, tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG.replace("name: widget", "name: renamed"))
    await eventually(lambda: counts(api, WIDGET)[1] == "0")
    await eventually(lambda: counts(api, "devic.es/renamed") == ("1", "1"))
    await agent.stop()
    assert counts(api, GADGET) == counts(api, "devic.es/renamed") == ("1", "0")


async def test_a_stop_leaves_alone_what_another_plugin_has_taken_over(kubelet, api, agent):
    kubelet.stale = {WIDGET: ["theirs"]}
    await agent.stop()
    assert (counts(api, WIDGET), counts(api, GADGET)) == (("1", "1"), ("1", "0"))


async def test_an_api_server_that_hangs_does_not_hold_up_a_stop(api, agent):
    api.delay = 20
    async with asyncio.timeout(10):
        await agent.stop()
    assert counts(api, WIDGET) == ("1", "1")
