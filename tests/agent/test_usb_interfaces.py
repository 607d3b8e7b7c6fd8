"""The `interface` key: each radio of one stick goes to a pod of its own."""

import os

import pytest

from hardpoint._util.errors import ConfigError
from tests.support import eventually, load
from tests.usb import plug_two_radios

ZWAVE, ZIGBEE, WHOLE = (f"devic.es/{name}" for name in ("zwave", "zigbee", "whole"))
CONFIG = """
devices:
  - {name: zwave, usb: "10c4:8a2a", interface: 0, mountPath: /dev/radio}
  - {name: zigbee, usb: "10c4:8a2a", interface: 1, mountPath: /dev/radio}
  - {name: whole, usb: "10c4:8a2a"}
"""


async def test_each_interface_has_its_own_holder_also_after_a_replug(host, kubelet, start_agent):
    def leads_to(grant):
        (node,) = grant.nodes
        return os.path.basename(os.readlink(node.host_path)) if os.path.islink(node.host_path) else ""

    unplug = plug_two_radios(host)
    await start_agent(config=CONFIG)
    for resource in (ZWAVE, ZIGBEE, WHOLE):
        await kubelet.until_allocatable(resource, 1)
    zwave = await kubelet.admit("zwave", ZWAVE)
    await kubelet.until_allocatable(WHOLE, 0)
    unplug()
    await kubelet.until_allocatable(ZIGBEE, 0)
    plug_two_radios(host, "1-2", 3, first=4)
    await kubelet.until_allocatable(ZIGBEE, 1)
    zigbee = await kubelet.admit("zigbee", ZIGBEE)
    await eventually(lambda: (leads_to(zwave), leads_to(zigbee)) == ("ttyUSB4", "ttyUSB5"))
    assert kubelet.allocatable(WHOLE) == 0


def test_a_bus_node_has_no_interface():
    with pytest.raises(ConfigError, match="reaches the whole device"):
        load("devices: [{name: a, usb: '10c4:8a2a', interface: 0, kind: bus}]")
