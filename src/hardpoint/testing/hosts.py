"""Hosts as each vendor's driver lays them out."""

from pathlib import Path

from hardpoint.testing.onload_host import onload
from hardpoint.testing.pci_host import pci, plug_pci
from hardpoint.testing.tree import SimulatedHost
from hardpoint.testing.usb_host import usb

_NUMA_0 = "/sys/devices/system/node/node0"


def _nitro(host: SimulatedHost) -> None:
    """A Graviton instance of eight cores. Four of them and 4 GiB of huge pages are set aside."""
    host.plug("/dev/nitro_enclaves")
    host.write("/sys/module/nitro_enclaves/parameters/ne_cpus", "1,5,2,6")
    pci = "/sys/devices/pci0000:00/0000:00:02.0"
    facts = {"vendor": "0x1d0f", "device": "0xe4c1", "class": "0x078000", "numa_node": "-1"}
    plug_pci(host, pci, "nitro_enclaves", facts)
    host.write("/sys/devices/virtual/dmi/id/product_name", "m6g.2xlarge")
    host.link("/sys/class/dmi/id", "/sys/devices/virtual/dmi/id")

    cpus = "/sys/devices/system/cpu"
    host.write(f"{cpus}/online", "0,3-4,7")
    host.write(f"{cpus}/offline", "1-2,5-6")
    for cpu in range(8):
        host.link(f"{cpus}/cpu{cpu}/node0", _NUMA_0)
        if cpu % 4 in (0, 3):  # an offline CPU shows no topology
            host.write(f"{cpus}/cpu{cpu}/topology/thread_siblings_list", cpu)
    sizes = {"MemTotal": 32, "MemFree": 24, "MemUsed": 8}
    lines = (f"Node 0 {name + ':':15} {gibibytes * 2**20:8} kB" for name, gibibytes in sizes.items())
    host.write(f"{_NUMA_0}/meminfo", "\n".join(lines))
    for kilobytes, count in ((2048, 0), (1048576, 4)):
        for name in ("nr_hugepages", "free_hugepages"):
            host.write(f"{_NUMA_0}/hugepages/hugepages-{kilobytes}kB/{name}", count)


def _sgx(host: SimulatedHost) -> None:
    host.plug("/dev/sgx_enclave", 0o666)
    host.plug("/dev/sgx_provision")
    host.write(f"{_NUMA_0}/x86/sgx_total_bytes", 98566144)


KINDS = {"nitro": _nitro, "sgx": _sgx, "onload": onload, "usb": usb, "pci": pci}


def simulate(root: str | Path, *kinds: str) -> SimulatedHost:
    """A host with this hardware: any of "nitro", "sgx", "onload", "usb" and "pci"."""
    host = SimulatedHost(root)
    host.directory("/dev")
    for kind in kinds:
        KINDS[kind](host)
    return host
