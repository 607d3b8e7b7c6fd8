"""The names that the manual of 0.2.0 shows are there, and its programs run."""

import inspect
import pkgutil
import subprocess
import sys

import pytest

from hardpoint import Held, Host
from hardpoint.linux import Interface, PciFunction, UsbDevice, pci_functions, usb_devices
from hardpoint.testing import AgentProcess, simulate
from tests.released.files import LATEST, released
from tests.support import clean_environment

EXAMPLES = released("examples.json", LATEST)
MEMBERS = {
    "hardpoint": "Attachment Filesystem Finding Mount NetworkData Sandbox check_resource_name run",
    "hardpoint:Provider": "declaration check_seconds karpenter_note",
    "hardpoint:Declaration": "resources leftovers domains",
    "hardpoint:ResourceName": "name old_names classes",
    "hardpoint:Pod": "manifest annotations limits claimed nodes traits",
    "hardpoint:Held": "known attachments hardware __contains__",
    "hardpoint:Attachment": "problem",
    "hardpoint:Host": "exists stat resolve is_device device_problem read read_int read_bytes listdir glob "
    "watch_links maintenance",
    "hardpoint:Scan": "resources node warnings missing withdrawn lost",
    "hardpoint:NodeFacts": "capacity labels annotations",
    "hardpoint:Resource": "name devices attached for_multus",
    "hardpoint:Device": "id grant problem numa_node attributes exclusive hardware parameters",
    "hardpoint:Hardware": "kind name",
    "hardpoint:Grant": "nodes mounts env filesystems of host_paths",
    "hardpoint:DeviceNode": "moves series",
    "hardpoint.linux": "parse_cpu_list parse_quantity pci_functions usb_devices",
    "hardpoint.testing": "AdmissionError plug simulate unplug",
    "hardpoint.testing:SimulatedHost": "plug write link directory remove path",
    "hardpoint.testing:Kubelet": "start stop restart allocatable until_allocatable until "
    "allocate admit delete",
    "hardpoint.testing:AgentProcess": "log stop",
}
# What the agent passes to the methods that a provider overrides.
HOOKS = {
    "scan": "host held",
    "checks": "host",
    "check_pod": "pod",
    "host_traits": "host",
    "from_environment": "environ warnings",
    "dra_obstacle": "",
    "attach": "host held devices sandbox annotations save",
    "release": "host attachment",
    "release_after_reboot": "host attachment",
    "check_attachment": "host attachment",
    "check_parameters": "devices",
}


@pytest.mark.parametrize("owner", MEMBERS)
def test_each_documented_name_is_there(owner):
    found = pkgutil.resolve_name(owner)
    known = {*dir(found), *getattr(found, "__annotations__", ())}
    assert set(MEMBERS[owner].split()) - known == set()


@pytest.mark.parametrize("hook", HOOKS)
def test_each_method_of_a_provider_gets_the_same_arguments(hook):
    parameters = inspect.signature(pkgutil.resolve_name(f"hardpoint:Provider.{hook}")).parameters
    assert [name for name in parameters if name != "self"] == HOOKS[hook].split()


def test_a_usb_device_has_its_documented_fields(host):
    (stick,) = (found for found in usb_devices(Host(simulate(host.root, "usb").root)) if found.port == "1-1")
    assert isinstance(stick, UsbDevice)
    assert (stick.vendor, stick.product, stick.serial) == ("0403", "6001", "A50285BI")
    assert stick.node == "/dev/bus/usb/001/002"


def test_a_pci_function_and_its_interface_have_their_documented_fields(host):
    function = next(iter(pci_functions(Host(simulate(host.root, "onload").root), {0x1924})))
    assert isinstance(function, PciFunction)
    assert (function.address, function.pcie_root, function.numa_node) == ("0000:3b:00.0", "pci0000:3a", 0)
    assert (function.vendor, function.device, function.class_code) == (0x1924, 0x0B03, 0x020000)
    assert (function.driver, function.num_vfs, function.physfn, function.vf_number) == ("sfc", 0, "", None)
    (interface,) = function.interfaces
    assert isinstance(interface, Interface)
    assert (interface.name, interface.mac, interface.speed) == ("ens1f0", "00:0f:53:00:00:10", 25000)
    assert (interface.no_carrier, interface.master, interface.uppers, interface.dev_port) == (
        False,
        "",
        (),
        0,
    )


async def test_an_agent_process_has_its_port(host, kubelet):
    async with AgentProcess(host, kubelet, command=["true"]) as agent:
        assert agent.port > 0


@pytest.mark.parametrize("program", ["docs/providers.md 1", "docs/device-files.md 5"])
def test_each_program_runs(tmp_path, program):
    (tmp_path / "hardpoint_tpm.py").write_text(EXAMPLES["docs/providers.md 0"])
    environment = clean_environment(PYTHONPATH=str(tmp_path))
    done = subprocess.run([sys.executable, "-c", EXAMPLES[program]], cwd=tmp_path, env=environment)
    assert done.returncode == 0


def test_the_toolkits_provider_finds_its_sticks(host):
    names = {}
    exec(EXAMPLES["docs/linux.md 0"], names)
    (modems,) = names["Modems"]().scan(Host(simulate(host.root, "usb").root), Held()).resources
    assert [(device.id, *device.grant.host_paths) for device in modems.devices] == [
        ("1-1", "/dev/ttyUSB0"),
        ("1-2", "/dev/ttyUSB1"),
    ]
