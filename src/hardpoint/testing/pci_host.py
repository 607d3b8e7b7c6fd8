"""A node with SR-IOV cards, an accelerator, and the functions that it needs for itself."""

import itertools
import os

from hardpoint.testing.tree import SimulatedHost

INTEL, SPARE, MELLANOX = "0000:18:00.0", "0000:18:00.1", "0000:d8:00.0"
UPLINK, DISK, CONSOLE, ACCELERATOR = "0000:04:00.0", "0000:05:00.0", "0000:03:00.0", "0000:da:00.0"

_DEVICES = "/sys/bus/pci/devices"
_GROUPS = "/sys/kernel/iommu_groups"
_ROUTES = (
    "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT",
    "eno1\t00000000\t010200C0\t0003\t0\t0\t100\t00000000\t0\t0\t0",
    "eno1\t000200C0\t00000000\t0001\t0\t0\t100\t00FFFFFF\t0\t0\t0",
)
_IPV6_ROUTE = f"{0:032} 00 {0:032} 00 fe80{1:028} 00000400 00000001 00000000 00000003     eno1"


def pci(host: SimulatedHost) -> None:
    plug_function(host, CONSOLE, "1a03:2000", "ast", "030000", boot_vga="1")
    plug_function(host, UPLINK, "8086:1533", "igb")
    add_interface(host, UPLINK, "eno1")
    default_routes(host)
    _root_disk(host, plug_function(host, DISK, "144d:a808", "nvme", "010802"))
    plug_function(host, ACCELERATOR, "8086:0d5c", "vfio-pci", "120001")

    for address, name in ((INTEL, "ens2f0"), (SPARE, "ens2f1")):
        plug_card(host, address, name)
    make_vfs(host, INTEL, ["iavf"] * 4 + ["vfio-pci"] * 2)
    plug_card(host, MELLANOX, "ens3f0", "15b3:101d", "mlx5_core", vf_device="101e")
    for number, address in enumerate(make_vfs(host, MELLANOX, ["mlx5_core"] * 2), 1):
        _rdma(host, address, number)
    for path in ("/dev/vhost-net", "/dev/net/tun", "/dev/infiniband/rdma_cm"):
        host.plug(path, 0o666)


def home(host: SimulatedHost, address: str) -> str:
    """The function's directory under /sys/devices."""
    return "/" + os.path.relpath(host.path(f"{_DEVICES}/{address}").resolve(), host.root.resolve())


def default_routes(host: SimulatedHost) -> None:
    """They go through eno1."""
    host.write("/proc/1/net/route", "\n".join(line.ljust(127) for line in _ROUTES))
    host.write("/proc/1/net/ipv6_route", _IPV6_ROUTE)


def plug_pci(host: SimulatedHost, at: str, driver: str, files: dict[str, str]) -> None:
    for name, value in files.items():
        host.write(f"{at}/{name}", value)
    for listing in ("devices", f"drivers/{driver}"):
        host.link(f"/sys/bus/pci/{listing}/{at.rpartition('/')[2]}", at)
    host.link(f"{at}/driver", f"/sys/bus/pci/drivers/{driver}")


def plug_function(
    host: SimulatedHost,
    address: str,
    ids: str,
    driver: str,
    class_code: str = "020000",
    beside: str = "",
    group: int | None = None,
    **files: str,
) -> str:
    """`ids` are as `lspci -n` shows them. The upper half of the buses is NUMA node 1. Gives its directory."""
    bus = int((beside or address)[5:7], 16)
    root = bus & 0x80
    at = f"/sys/devices/pci0000:{root:02x}/0000:{root:02x}:{0x10 + bus // 8 % 16:02x}.{bus % 8}/{address}"
    facts = {"vendor": f"0x{ids[:4]}", "device": f"0x{ids[5:]}", "class": f"0x{class_code}"}
    plug_pci(host, at, driver, facts | {"numa_node": str(root >> 7)} | files)
    if group is None:
        used = set(os.listdir(host.path(_GROUPS))) if host.path(_GROUPS).exists() else set()
        group = next(number for number in itertools.count(len(used)) if str(number) not in used)
    host.link(f"{_GROUPS}/{group}/devices/{address}", at)
    host.link(f"{at}/iommu_group", f"{_GROUPS}/{group}")
    _driver_files(host, at, driver)
    return at


def plug_card(
    host: SimulatedHost,
    address: str,
    name: str,
    ids: str = "8086:159b",
    driver: str = "ice",
    vf_device: str = "1889",
) -> None:
    """A port that can have virtual functions."""
    plug_function(
        host, address, ids, driver, sriov_totalvfs="128", sriov_numvfs="0", sriov_vf_device=vf_device
    )
    add_interface(host, address, name)


def make_vfs(host: SimulatedHost, parent: str, drivers: list[str]) -> list[str]:
    """As a write to sriov_numvfs does, with one for each driver. Gives their addresses."""
    at, addresses = home(host, parent), []
    vendor, device = (host.path(f"{at}/{file}").read_text().strip() for file in ("vendor", "sriov_vf_device"))
    (name,) = os.listdir(host.path(f"{at}/net"))
    for number, driver in enumerate(drivers):
        place = 8 + 128 * int(parent[-1]) + number
        address = f"0000:{int(parent[5:7], 16) + place // 256:02x}:{place // 8 % 32:02x}.{place % 8}"
        own = plug_function(host, address, f"{vendor[2:]}:{device}", driver, beside=parent)
        host.link(f"{own}/physfn", at)
        host.link(f"{at}/virtfn{number}", own)
        if driver != "vfio-pci":
            add_interface(host, address, f"{name}v{number}", up=False)
        addresses.append(address)
    host.write(f"{at}/sriov_numvfs", len(drivers))
    return addresses


def remove_vfs(host: SimulatedHost, parent: str) -> None:
    """As a write of 0 to sriov_numvfs does."""
    at = home(host, parent)
    for link in list(host.path(at).glob("virtfn*")):
        address, group = link.resolve().name, (link / "iommu_group").resolve().name
        own = home(host, address)
        rebind(host, address, "")
        for path in (f"{at}/{link.name}", f"{_GROUPS}/{group}", f"{_DEVICES}/{address}", own):
            host.remove(path)
    host.write(f"{at}/sriov_numvfs", 0)


def add_interface(host: SimulatedHost, address: str, name: str, up: bool = True) -> None:
    mac = f"02:00:00:{address[5:7]}:{address[8:10]}:0{address[-1]}"
    show_interface_at(host, home(host, address), name, mac, up=up)


def show_interface_at(
    host: SimulatedHost, function: str, name: str, mac: str, index: int = 4, mtu: int = 1500, up: bool = True
) -> None:
    at = f"{function}/net/{name}"
    state = {"flags": "0x1003", "operstate": "up", "carrier": 1, "speed": 25000}
    if not up:  # the kernel then refuses to read carrier and speed
        state = {"flags": "0x1002", "operstate": "down", "carrier": "", "speed": ""}
    files = {"address": mac, "ifindex": index, "mtu": mtu, "type": 1, "dev_port": 0, **state}
    for file, value in files.items():
        host.write(f"{at}/{file}", str(value))
    host.link(f"{at}/device", function)
    host.link(f"/sys/class/net/{name}", at)


def rebind(host: SimulatedHost, address: str, driver: str) -> None:
    """To no driver, if that is empty. A network driver's interface is yours to add."""
    at = home(host, address)
    old = host.path(f"{at}/driver")
    if old.exists():
        host.remove(f"/sys/bus/pci/drivers/{old.resolve().name}/{address}")
        if old.resolve().name == "vfio-pci":
            host.remove(f"/dev/vfio/{host.path(f'{at}/iommu_group').resolve().name}")
        host.remove(f"{at}/driver")
    if host.path(f"{at}/net").exists():
        for name in os.listdir(host.path(f"{at}/net")):
            host.remove(f"/sys/class/net/{name}")
        host.remove(f"{at}/net")
    if driver:
        plug_pci(host, at, driver, {})
        _driver_files(host, at, driver)


def _driver_files(host: SimulatedHost, at: str, driver: str) -> None:
    if driver == "vfio-pci":
        for name, mode in (("vfio", 0o666), (host.path(f"{at}/iommu_group").resolve().name, 0o660)):
            if not host.path(f"/dev/vfio/{name}").exists():
                host.plug(f"/dev/vfio/{name}", mode)


def _rdma(host: SimulatedHost, address: str, number: int) -> None:
    at = home(host, address)
    host.directory(f"{at}/infiniband/mlx5_{number}")
    for kind, directory in (
        ("uverbs", "infiniband_verbs"),
        ("umad", "infiniband_mad"),
        ("issm", "infiniband_mad"),
    ):
        host.write(f"{at}/{directory}/{kind}{number}/ibdev", f"mlx5_{number}")
        host.plug(f"/dev/infiniband/{kind}{number}", 0o666)


def _root_disk(host: SimulatedHost, at: str) -> None:
    for minor, path in enumerate(("nvme0n1", "nvme0n1/nvme0n1p1")):
        host.write(f"{at}/nvme/nvme0/{path}/dev", f"259:{minor}")
        host.link(f"/sys/class/block/{path.rpartition('/')[2]}", f"{at}/nvme/nvme0/{path}")
    host.write("/proc/1/mountinfo", "26 1 259:1 / / rw,relatime shared:1 - ext4 /dev/nvme0n1p1 rw")
