"""`doctor --bundle`. tests/kernel makes one of a real kernel."""

import asyncio
import io
import os
import stat
import subprocess
import tarfile

import pytest
from msgspec.structs import replace

from hardpoint import Held, Host, Provider, Scan
from hardpoint.cli.doctor.bundle import bundle
from hardpoint.linux import interface_use
from hardpoint.linux.cpuid import RECORD
from hardpoint.linux.pci import interface_names
from hardpoint.providers.nitro.reserve import reserve
from hardpoint.testing import SimulatedHost, simulate
from tests.released.hardware import CONFIGS, full_host, scan
from tests.support import HARDPOINT, clean_environment, hardpoint, load


def unpack(archive, directory):
    directory.mkdir()
    subprocess.run(["tar", "-xzpf", "-", "-C", directory], input=archive, check=True)
    return SimulatedHost(directory)


def members(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {f"/{each.name}": tar.extractfile(each).read() if each.isreg() else each for each in tar}


def test_unpacked_it_scans_the_same(host, tmp_path):
    config = "device-plugin"
    full_host(host.root).remove("/sys/devices/system/node/node0/x86")
    host.write(RECORD, "0x00000012 0x02: eax=0x70200001 ebx=0x00000000 ecx=0x05d80001 edx=0x00000000")
    host.write("/config.yaml", CONFIGS[config])
    command = [
        *HARDPOINT,
        "doctor",
        "--bundle=-",
        "--host-root",
        host.root,
        "--config",
        host.path("/config.yaml"),
    ]
    done = subprocess.run(command, env=clean_environment(), capture_output=True, check=True)
    assert b"warning" not in done.stderr
    assert scan(unpack(done.stdout, tmp_path / "unpacked"), config) == scan(host, config)


PORTS = """
onload: {mode: exclusive}
pci:
  - {name: fast, selectors: [{pfNames: ["ens2f0#0-3"]}], mode: exclusive}
  - {name: dpdk, selectors: [{drivers: [vfio-pci]}]}
  - {name: rdma, selectors: [{isRdma: true}]}
  - {name: disk, selectors: [{classes: ["0108"]}]}
"""


def bundled(host, text, directory):
    archive, warnings = asyncio.run(bundle(load(text, hostRoot=str(host.root))))
    assert not warnings
    return unpack(archive, directory)


def seen(host, text):
    found = {}
    for key, provider in load(text).providers.items():
        looked = provider.scan(Host(host.root), Held(known=True))
        devices = [(it.id, it.problem, it.attributes) for each in looked.resources for it in each.devices]
        found[key] = devices, looked.missing, looked.warnings, list(provider.checks(Host(host.root)))
    return found


@pytest.mark.parametrize(
    ("file", "disk"),
    [
        ("/proc/1/mountinfo", "26 1 259:1 / /SECRET rw shared:1 - ext4 /dev/root rw,SECRET"),
        ("/proc/1/mountinfo", "26 1 0:30 /SECRET / rw - btrfs /dev/nvme0n1p1 rw"),
        ("/proc/swaps", "/dev/nvme0n1p1 partition"),
    ],
    ids=["ext4", "btrfs", "swap"],
)
def test_pci_functions_scan_the_same(host, tmp_path, file, disk):
    simulate(host.root, "pci", "onload").write("/proc/1/mountinfo", "")
    host.write(file, disk)
    copy, there = bundled(host, PORTS, tmp_path / "unpacked"), seen(host, PORTS)
    assert seen(copy, PORTS) == there and "nvme0n1p1" in str(there)
    assert "SECRET" not in copy.path("/proc/1/mountinfo").read_text()


@pytest.mark.parametrize("same", [True, False])
def test_it_shows_whether_the_scan_was_in_the_nodes_network_namespace(host, tmp_path, same):
    simulate(host.root, "onload").write("/proc/42/net/dev", "ens1f0: 0")
    host.link("/proc/self", "/proc/42")
    host.write("/proc/1/net/dev", "ens1f0: 0")
    if same:
        host.remove("/proc/1/net/dev")
        host.path("/proc/1/net/dev").hardlink_to(host.path("/proc/42/net/dev"))
    copy, there = bundled(host, PORTS, tmp_path / "unpacked"), seen(host, PORTS)
    assert seen(copy, PORTS) == there and ("hostNetwork" in str(there)) != same


def test_a_port_that_only_netlink_shows_in_use_is_withheld_on_it_too(host, tmp_path, monkeypatch):
    simulate(host.root, "pci", "onload")
    function, why = interface_names(Host(host.root), "0000:18:01.0")[0], "has the node's address, 192.0.2.1"
    with monkeypatch.context() as node:
        used = ("ens1f1", function)
        node.setattr(interface_use, "_ask_kernel", lambda *_: dict.fromkeys(used, why))
        copy, there = bundled(host, PORTS, tmp_path / "unpacked"), seen(host, PORTS)
    assert seen(copy, PORTS) == there != seen(host, PORTS)


def test_a_reservation_is_planned_the_same_on_it(host, tmp_path):
    simulate(host.root, "nitro")
    copy = unpack(asyncio.run(bundle(load("", hostRoot=str(host.root))))[0], tmp_path / "unpacked")
    there, here = (reserve(str(each.root), 6, 8 * 2**30, None, dry_run=True) for each in (copy, host))
    assert there == here


class Nosy(Provider, frozen=True):
    def scan(self, host, held):
        for path in (
            "/etc/vendor/licence",
            "/proc/1/environ",
            "/proc/1/cmdline",
            "/sys/chap",
            "/sys/version",
        ):
            host.read(path)
        if host.exists("/broken"):
            raise RuntimeError("broken")
        return Scan()


def test_it_holds_no_secret(host):
    simulate(host.root, "sgx")
    for path in ("/etc/vendor/licence", "/proc/1/environ", "/proc/1/cmdline", "/etc/keys/a", "/etc/shadow"):
        host.write(path, "SECRET")
    host.write("/sys/chap", "SECRET", 0o400)
    host.write("/sys/version", "1.2")
    host.write("/broken", "")
    dev = "25 1 0:5 / /dev rw,noexec - devtmpfs udev rw\n"
    host.write("/proc/1/mountinfo", f"{dev}26 1 0:6 / /mnt rw - cifs //server rw,username=SECRET")
    text = "devices: [{name: keys, groups: [{paths: [{path: /etc/keys/*, type: Mount}]}]}]"
    config = load(text, hostRoot=str(host.root))
    archive, warnings = asyncio.run(bundle(replace(config, providers={**config.providers, "nosy": Nosy()})))
    found = members(archive)
    assert "SECRET" not in str(found) and "/etc/shadow" not in found
    assert (found["/etc/keys/a"], found["/sys/version"], found["/proc/1/mountinfo"]) == (
        b"",
        b"1.2\n",
        dev.encode(),
    )
    assert len(warnings) == 5 and "the nosy scan did not finish" in warnings[0]


def test_no_link_leads_out_of_it(host, tmp_path):
    host.plug("/dev/real")
    host.path("/dev/link-absolute").symlink_to("/dev/real")
    host.path("/dev/link-climbing").symlink_to("../../../../dev/real")
    config = load("devices: [{name: a, groups: [{paths: [{path: /dev/link*}]}]}]", hostRoot=str(host.root))
    copy = unpack(asyncio.run(bundle(config))[0], tmp_path / "unpacked")
    assert {each.resolve() for each in copy.path("/dev").glob("link*")} == {copy.path("/dev/real")}


def test_a_real_device_becomes_a_fifo_that_keeps_its_numbers(tmp_path):
    config = load("devices: [{name: a, groups: [{paths: [{path: /dev/zero}]}]}]")
    copy = unpack(
        asyncio.run(bundle(replace(config, providers={"a": config.providers["devices/devic.es/a"]})))[0],
        tmp_path / "u",
    )
    seen, real = Host(copy.root).stat("/dev/zero"), os.stat("/dev/zero")
    assert stat.S_ISFIFO(copy.path("/dev/zero").stat().st_mode)
    assert (seen.st_mode, seen.st_rdev) == (real.st_mode, real.st_rdev)


@pytest.mark.parametrize(
    ("flags", "status", "words"), [(["--cluster"], 2, "leave out"), ([], 1, "No such file or directory")]
)
def test_refusals(host, flags, status, words):
    done = hardpoint("doctor", "--bundle", host.path("/absent/b.tar.gz"), "--host-root", host.root, *flags)
    assert (done.returncode, words in done.stderr) == (status, True)
