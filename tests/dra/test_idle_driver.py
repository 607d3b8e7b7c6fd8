"""Claims, and a kubelet with no device plugin, make no event in the plugin directory."""

import pytest

from tests.dra_kubelet import claim, result, until_published
from tests.support import HARDPOINT, eventually, reported

WIDGET = "devic.es/widget"
CONFIG = "devices: [{name: widget, path: /dev/w0}]"
_HURRY = """
import hardpoint.sources.kubelet, runpy
hardpoint.sources.kubelet._POLL_SECONDS = 0.1
runpy.run_module("hardpoint", run_name="__main__")
"""
HURRIED = HARDPOINT[0], "-c", _HURRY, "agent"


@pytest.fixture
def asked(kubelet, monkeypatch):
    """Waits for more questions than a start, or one piece of news, would cause."""
    times, at_each_list = [], kubelet._record_added_pods
    monkeypatch.setattr(kubelet, "_record_added_pods", lambda: times.append(at_each_list()))

    async def again():
        times.clear()
        await eventually(lambda: len(times) > 8)

    return again


async def test_a_killed_kubelet_is_noticed_with_no_device_plugin(host, kubelet, start_agent, asked):
    host.plug("/dev/w0")
    agent = await start_agent("--observe", config=CONFIG, command=HURRIED)
    await asked()
    for listener in kubelet._listeners:
        listener._identity = None  # so that it leaves its socket
    await kubelet.stop()
    await eventually(lambda: reported(agent.port, "holdsKnown") is False)


async def test_another_agents_claim_is_noticed(host, api, kubelet, start_agent, start_driver, asked):
    host.plug("/dev/w0")
    await start_driver(config=CONFIG)
    first = kubelet.endpoint
    successor = await start_driver("--rescan-interval", "3600", config=CONFIG)
    kubelet.endpoint = first
    plugin = await start_agent(config=CONFIG, command=HURRIED)
    (id,) = await until_published(api, 1)
    await kubelet.until_allocatable(WIDGET, 1)
    await asked()

    claim(api, "a", device := result(WIDGET, id))
    assert not (await kubelet.prepare("a"))[0].error
    await eventually(lambda: reported(successor.port, "holds"))
    kubelet.claimed["a"] = [device["device"]]
    await eventually(lambda: reported(plugin.port, "holds"))
