"""The public toolkit."""

import re
import socket
import subprocess
import sys

from hardpoint import Held, Host, linux
from hardpoint.linux.polling import Recheck
from hardpoint.linux.proc_net import netns_problem
from hardpoint.testing import simulate
from hardpoint.testing.onload_host import PORTS
from tests.support import REPO

PAGE = (REPO / "docs/providers.md").read_text().partition("## The Linux toolkit")[2]


def test_the_documented_provider_finds_the_simulated_sticks(host):
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    (resource,) = names["Modems"]().scan(Host(simulate(host.root, "usb").root), Held()).resources
    assert [device.grant.host_paths for device in resource.devices] == [("/dev/ttyUSB0",), ("/dev/ttyUSB1",)]


def test_pci_functions_are_read_with_their_interfaces(host):
    node = Host(simulate(host.root, "onload", "nitro").root)
    assert {function.vendor for function in linux.pci_functions(node)} == {0x1924, 0x1D0F}
    found = linux.pci_functions(node, {0x1924})
    assert {each.address: (each.interfaces[0].name, each.interfaces[0].mac) for each in found} == PORTS
    assert (found[0].driver, found[0].numa_node, found[0].pcie_root) == ("sfc", 0, "pci0000:3a")


def test_every_public_name_and_field_is_described(host):
    fields = list(linux.Interface._fields)
    (stick, _) = linux.usb_devices(Host(simulate(host.root, "usb").root))
    fields += [name for name in dir(stick) if not name.startswith("_")]
    assert [name for name in [*linux.__all__, *fields] if f"`{name}" not in PAGE] == []


def test_a_virtual_function_has_every_documented_attribute(host):
    functions = {
        function.address: function for function in linux.pci_functions(Host(simulate(host.root, "pci").root))
    }
    child = functions["0000:18:01.2"]
    assert (child.vendor, child.device, child.class_code, child.driver) == (0x8086, 0x1889, 0x020000, "iavf")
    assert (child.numa_node, child.pcie_root, child.interfaces[0].name) == (0, "pci0000:00", "ens2f0v2")
    assert (child.vf_number, child.num_vfs, functions[child.physfn].num_vfs) == (2, 0, 6)


def test_the_counters_of_proc_net_do_not_repeat_a_scan():
    netns_problem(seen := Host(), [])
    recheck = Recheck(seen)
    with socket.socket(type=socket.SOCK_DGRAM) as loopback:
        loopback.bind(("127.0.0.1", 0))
        loopback.sendto(b"counted", loopback.getsockname())
    assert not recheck.finds_change()


def test_importing_it_loads_no_netlink():
    script = "import sys, hardpoint.linux; print({'pyroute2', 'ctypes'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_links_load_part_of_pyroute2_and_the_rest_still_imports():
    script = (
        "import sys, hardpoint.ports.links as links; print('pyroute2.ndb' in sys.modules); "
        "from pyroute2 import NDB, IPRoute; print(IPRoute is links.IPRoute, 'pyroute2.ndb' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\nTrue True\n"
