"""The real agent follows the host. Its timer is set to an hour unless a test is about sysfs."""

import json
import os
import re
import sys

import pytest
import yaml

from hardpoint.testing import AdmissionError, simulate
from tests.support import eventually, http_get, metric, reported, warns
from tests.usb import plug_usb

NITRO = "aws.ec2.nitro/nitro_enclaves"
ENCLAVE = "sgx.intel.com/enclave"
THING = "devic.es/thing"
EVENTS_ONLY = ("--rescan-interval", "3600")


def things(*groups):
    return f"devices: [{{name: thing, groups: [{', '.join(groups)}]}}]"


async def test_an_unplugged_device_is_unhealthy_with_one_log_line_and_recovers(host, kubelet, start_agent):
    simulate(host.root, "sgx")
    agent = await start_agent(*EVENTS_ONLY, "--log-format", "json")
    await kubelet.until_allocatable(ENCLAVE, 110)
    await kubelet.admit("pod", ENCLAVE)
    host.remove("/dev/sgx_provision")
    await kubelet.until_allocatable(ENCLAVE, 0)
    assert len(kubelet.devices[ENCLAVE]) == 110
    with pytest.raises(AdmissionError, match="/dev/sgx_provision does not exist"):
        await kubelet.allocate(ENCLAVE, ["sgx-enclave-0"])
    assert metric(agent.port, "hardpoint_devices", resource=ENCLAVE, health="unhealthy") == 110
    for name in ("allocations_total", "allocation_errors_total"):
        assert metric(agent.port, f"hardpoint_{name}", resource=ENCLAVE) == 1
    assert metric(agent.port, "hardpoint_allocation_duration_seconds_count", resource=ENCLAVE) == 2

    host.plug("/dev/sgx_provision")
    await kubelet.until_allocatable(ENCLAVE, 110)
    await agent.stop()
    lines = [line for line in map(json.loads, agent.log().splitlines()) if line.get("resource") == ENCLAVE]
    assert [line["state"] for line in lines] == ["found", "unhealthy", "healthy"]
    assert "/dev/sgx_provision" in lines[1]["reason"]
    assert kubelet.registrations.count(ENCLAVE) == 1


async def test_directories_that_appear_later_and_symlink_targets_are_watched(host, kubelet, start_agent):
    await start_agent(*EVENTS_ONLY, config=things("{paths: [{path: /dev/serial/*/stick*}]}"))
    await kubelet.until_allocatable(THING, 0)
    for _ in range(2):
        host.link("/dev/serial/by-id/stick", "/dev/elsewhere/tty")
        await kubelet.until(lambda: kubelet.devices[THING])
        host.plug("/dev/elsewhere/tty")
        await kubelet.until_allocatable(THING, 1)
        host.remove("/dev/elsewhere")
        await kubelet.until_allocatable(THING, 0)
        host.remove("/dev/serial")


async def test_hardware_that_appears_later_is_served(host, kubelet, start_agent):
    agent = await start_agent(*EVENTS_ONLY)
    await eventually(lambda: http_get(agent.port, "/readyz")[0] == 200)
    assert reported(agent.port, "resources") == {}
    simulate(host.root, "nitro")
    await kubelet.until_allocatable(NITRO, 4)


async def test_the_timer_finds_changes_in_sysfs(host, kubelet, start_agent):
    simulate(host.root, "nitro")
    await start_agent("--rescan-interval", "0.1", env={"ENCLAVE_CPU_ADVERTISEMENT": "true"})
    await kubelet.until_allocatable(f"{NITRO}_cpus", 4)
    host.write("/sys/module/nitro_enclaves/parameters/ne_cpus", "1-3,5-7")
    await kubelet.until_allocatable(f"{NITRO}_cpus", 6)


async def test_what_allocate_named_follows_a_replugged_stick(host, kubelet, start_agent):
    unplug = plug_usb(host, "1-1", "0403:6001", 5, "A1", ["ttyUSB0/tty/ttyUSB0"])
    stick = "{usb: [{vendor: 0403, product: 6001, nodes: [{kind: tty, mountPath: /dev/zigbee}]}]}"
    await start_agent(*EVENTS_ONLY, config=things(stick))
    await kubelet.until_allocatable(THING, 1)
    (node,) = (await kubelet.admit("pod", THING)).nodes
    assert (os.readlink(node.host_path), node.container_path) == ("/dev/ttyUSB0", "/dev/zigbee")
    unplug()
    await kubelet.until_allocatable(THING, 0)
    await eventually(lambda: not os.path.lexists(node.host_path))
    plug_usb(host, "1-2", "0403:6001", 6, "A1", ["ttyUSB1/tty/ttyUSB1"])
    await kubelet.until_allocatable(THING, 1)
    await eventually(lambda: os.path.lexists(node.host_path))
    assert (os.readlink(node.host_path), len(kubelet.devices[THING])) == ("/dev/ttyUSB1", 1)


async def test_the_efivarfs_spec_exists_while_registration_is_healthy(host, kubelet, start_agent):
    simulate(host.root, "sgx")
    (kubelet.root / "cdi").write_text("in the way")
    agent = await start_agent("--rescan-interval", "0.1", config="sgx: {dcapInfraResources: true}")
    await kubelet.until_allocatable("sgx.intel.com/qe", 1)
    await kubelet.until_allocatable("sgx.intel.com/registration", 0)
    agent.cdi_dir.unlink()
    await kubelet.until_allocatable("sgx.intel.com/registration", 1)
    spec = yaml.safe_load((agent.cdi_dir / "intel.cdi.k8s.io-sgx-efivarfs.yaml").read_text())
    options = ["rw", "nosuid", "nodev", "noexec", "relatime"]
    mount = {"hostPath": "efivarfs", "containerPath": "/run/efivars", "type": "efivarfs", "options": options}
    devices = [{"name": "efivarfs", "containerEdits": {"mounts": [mount]}}]
    assert spec == {"cdiVersion": "0.5.0", "kind": "intel.cdi.k8s.io/sgx", "devices": devices}


async def test_a_read_that_hangs_costs_only_its_own_provider(host, kubelet, start_agent):
    simulate(host.root, "nitro", "sgx")
    agent = await start_agent("--rescan-interval", "0.1", "--scan-timeout", "2")
    await kubelet.until(lambda: kubelet.allocatable(NITRO) and kubelet.allocatable(ENCLAVE))
    host.plug("/pipe")
    host.path("/pipe").rename(host.path("/sys/devices/system/node/node0/x86/sgx_total_bytes"))
    await kubelet.until_allocatable(ENCLAVE, 0)
    with pytest.raises(AdmissionError, match="has not finished"):
        await kubelet.allocate(ENCLAVE, ["sgx-enclave-0"])
    assert (await kubelet.admit("pod", NITRO)).nodes
    assert await agent.stop() == 0


FLAKY = """
from hardpoint import *

class Flaky(Provider, frozen=True):
    def scan(self, host, held):
        if host.exists("/dev/raise"):
            raise RuntimeError("boom\\nforged line")
        node = NodeFacts(labels=None) if host.exists("/dev/junk") else NodeFacts()
        return Scan([Resource("example.com/flaky", [Device("a")])], node)

run(flaky=Flaky)
"""


@pytest.mark.parametrize("fault", ["/dev/raise", "/dev/junk"])
async def test_a_provider_that_fails_is_unhealthy_until_it_works(host, kubelet, start_agent, fault):
    agent = await start_agent(*EVENTS_ONLY, command=[sys.executable, "-c", FLAKY])
    await kubelet.until_allocatable("example.com/flaky", 1)
    host.plug(fault)
    await kubelet.until_allocatable("example.com/flaky", 0)
    await eventually(lambda: warns(agent.port, "the flaky scan failed"))
    host.remove(fault)
    await kubelet.until_allocatable("example.com/flaky", 1)


async def test_a_text_log_has_one_line_to_a_record(host, start_agent):
    host.plug("/dev/raise")
    agent = await start_agent(command=[sys.executable, "-c", FLAKY])
    await eventually(lambda: "boom\\nforged line" in agent.log())
    await agent.stop()
    for line in agent.log().splitlines():
        assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z (info   |warning) \S.*", line)


async def test_a_list_over_4_mib_is_refused_alone(host, kubelet, start_agent):
    simulate(host.root, "nitro")
    host.plug("/dev/a0")
    host.plug("/dev/a1")
    agent = await start_agent(
        "--scan-timeout", "60", config=things("{count: 40000, paths: [{path: /dev/a*}]}")
    )
    await eventually(lambda: warns(agent.port, "4 MiB"))
    await kubelet.until_allocatable(NITRO, 4)
    assert kubelet.registrations == [NITRO]


async def test_holders_are_a_metric(host, kubelet, start_agent):
    simulate(host.root, "nitro")
    kubelet.pods['odd"name'] = {NITRO: ["nitro_enclaves_2"]}
    agent = await start_agent()
    await eventually(
        lambda: metric(agent.port, "hardpoint_device_held", pod='odd"name', device="nitro_enclaves_2")
    )
