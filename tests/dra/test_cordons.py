"""Cordons in slices and claims."""

import msgspec
import pytest

from hardpoint.api.identity import HardwareId
from hardpoint.api.model import dra_device_name
from hardpoint.core.cordons import Cordon
from tests.dra_kubelet import cdi_devices, claim, result, until_published
from tests.fake_api import NODE, NODES, SLICES
from tests.support import eventually

RESOURCE = "devic.es/widget"


def schedulable(api):
    devices = [device for each in api.objects(SLICES).values() for device in each["spec"]["devices"]]
    return [device["name"] for device in devices if not device.get("taints")], len(devices)


@pytest.mark.parametrize("gate", ["on", "off", "on one of the servers"])
async def test_a_cordon_stops_new_claims_and_leaves_a_prepared_one_alone(
    host, api, kubelet, start_driver, gate
):
    def admit(collection, item):
        if (
            collection == SLICES
            and gate != "on"
            and (gate == "off" or not item["metadata"]["name"].endswith("-trial"))
        ):
            for device in item["spec"]["devices"]:
                device.pop("taints", None)

    api.admit = admit
    host.plug("/dev/widget")
    agent = await start_driver(
        config="devices: [{name: widget, groups: [{count: 2, paths: [{path: /dev/widget}]}]}]"
    )
    held, free = await until_published(api, 2)
    claim(api, "old", result(RESOURCE, held))
    claim(api, "new", result(RESOURCE, free))
    (before,), specs = await kubelet.prepare("old"), cdi_devices(agent.cdi_dir)

    node, cordon = api.objects(NODES)[NODE], Cordon("/dev/widget", (HardwareId(path="/dev/widget"),), "noisy")
    node["metadata"]["annotations"] = {cordon.key: msgspec.json.encode(cordon).decode()}
    api.put(NODES, node)
    await eventually(lambda: schedulable(api) == ([], 2 if gate == "on" else 0))
    assert api.count("PUT", "resourceslices") == (2 if "servers" in gate else 1)

    again, refused = await kubelet.prepare("old", "new")
    assert (again, again.error, cdi_devices(agent.cdi_dir)) == (before, "", specs)
    assert "cordoned: noisy" in refused.error
    name = dra_device_name(RESOURCE, held)
    await kubelet.until_health(lambda reasons: reasons[name] == "")
    host.remove("/dev/widget")
    await kubelet.until_health(lambda reasons: reasons[name].startswith("lost"))
    await eventually(lambda: schedulable(api) == ([], 0))
