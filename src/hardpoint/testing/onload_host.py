"""A node with one dual-port X2 card and Onload, as the drivers and the installer lay it out."""

from hardpoint.testing.pci_host import default_routes, plug_pci, show_interface_at
from hardpoint.testing.tree import SimulatedHost

VERSION = "8.1.2.26"
BRIDGE = "/sys/devices/pci0000:3a/0000:3a:00.0"
PORTS = {"0000:3b:00.0": ("ens1f0", "00:0f:53:00:00:10"), "0000:3b:00.1": ("ens1f1", "00:0f:53:00:00:11")}

_MAJORS = {"onload_epoll": 237, "onload": 238, "sfc_char": 239}
_LATENCY = (
    "# Spin rather than sleep.\n"
    "onload_set EF_POLL_USEC 100000\n"
    "onload_set EF_TCP_FASTSTART_INIT 0\n"
    "onload_set EF_TCP_FASTSTART_IDLE 0"
)


def onload(host: SimulatedHost) -> None:
    for address, (name, mac) in PORTS.items():
        plug_port(host, address)
        show_interface(host, address, name, mac, index=4 + int(address[-1]))
    default_routes(host)
    _modules(host)
    for prefix in ("", "/opt/onload"):  # by the installer, and by AMD's init container
        _user_files(host, prefix)
    for tool in ("/sbin/onload_tool", "/usr/sbin/onload_uninstall"):
        host.write(tool, "#!/bin/sh", 0o755)
    host.write("/usr/libexec/onload/uninstall_manifest", "/usr/lib64/libonload.so")
    host.write("/usr/libexec/onload/profiles/latency.opf", _LATENCY)


def plug_port(host: SimulatedHost, address: str, device: str = "0x0b03", vendor: str = "0x1924") -> None:
    """A PCI function that is bound to the sfc driver, with no interface yet."""
    files = {"vendor": vendor, "device": device, "class": "0x020000", "subsystem_vendor": vendor}
    plug_pci(host, f"{BRIDGE}/{address}", "sfc", files | {"numa_node": "0", "sriov_numvfs": "0"})


def show_interface(
    host: SimulatedHost, address: str, name: str, mac: str, index: int = 4, mtu: int = 1500, up: bool = True
) -> None:
    show_interface_at(host, f"{BRIDGE}/{address}", name, mac, index, mtu, up)


def hide_interface(host: SimulatedHost, address: str, name: str) -> None:
    """What the node sees once the interface is in a pod."""
    host.remove(f"/sys/class/net/{name}")
    host.remove(f"{BRIDGE}/{address}/net/{name}")


def library(version: str) -> bytes:
    banner = (
        f"Onload {version}\nCopyright (c) 2002-2023 Advanced Micro Devices, Inc.\n"
        "Built: Jan  5 2024 10:00:00 (release)\n"
        "Build profile header: <ci/internal/transport_config_opt_extra.h>\n"
    )
    return b"\x7fELF\0" + banner.encode() + b"\0"


def _modules(host: SimulatedHost) -> None:
    for module in ("sfc", "sfc_resource", "sfc_char"):
        host.directory(f"/sys/module/{module}")
    host.write("/sys/module/sfc/version", "5.3.16.1004")
    host.write("/sys/module/onload/version", VERSION)
    host.write("/sys/module/onload/refcnt", 1)
    parameters = "/sys/module/onload/parameters"
    host.write(f"{parameters}/cplane_spawn_server", "Y")
    host.write(f"{parameters}/cplane_init_timeout", 10)
    host.write(f"{parameters}/cplane_server_grace_timeout", 30)
    host.write(f"{parameters}/cplane_server_path", b"/sbin/onload_cp_server")
    host.write(f"{parameters}/cplane_server_params", b"")

    for name, major in _MAJORS.items():
        host.plug(f"/dev/{name}", 0o666)
        host.write(f"/sys/devices/virtual/{name}/{name}/dev", f"{major}:0")
        host.link(f"/sys/class/{name}/{name}", f"/sys/devices/virtual/{name}/{name}")
    majors = "".join(f"{major} {name}\n" for name, major in _MAJORS.items())
    host.write("/proc/devices", f"Character devices:\n  1 mem\n{majors}\nBlock devices:\n  8 sd")

    driver = "/proc/driver/onload"
    host.write(
        f"{driver}/version", f"onload_product: Onload\nonload_version: {VERSION}\nuk_intf_ver: {'5' * 32}"
    )
    host.write(f"{driver}/cp_server_pids", b"")  # as a pod reads it: the server is in another PID namespace
    host.write("/proc/1234/comm", "onload_cp_serve")
    for name in ("stacks", "stacks_ul"):
        host.write(f"{driver}/{name}", b"")
    host.directory("/proc/driver/sfc_resource")


def _user_files(host: SimulatedHost, prefix: str) -> None:
    libraries = f"{prefix}/usr/lib64"
    host.write(f"{libraries}/libonload.so", library(VERSION), 0o755)
    host.write(f"{libraries}/libonload_ext.so.1.2.0", b"\x7fELF\0", 0o755)
    host.link(f"{libraries}/libonload_ext.so.1", f"{libraries}/libonload_ext.so.1.2.0")
    host.link(f"{libraries}/libonload_ext.so", f"{libraries}/libonload_ext.so.1")
    for program in ("/usr/bin/onload", "/sbin/onload_cp_server"):
        host.write(prefix + program, "#!/bin/sh", 0o755)
