import importlib.util
import os
import sys

import pytest

from hardpoint import Host
from hardpoint.linux.cpuid import RECORD, Registers, format_leaves, read_leaves
from hardpoint.linux.host import boot_id
from hardpoint.testing import simulate
from tests.support import load, scan

EPC_FILE = "/sys/devices/system/node/node{}/x86/sgx_total_bytes"


@pytest.fixture(autouse=True)
def hardware(host):
    simulate(host.root, "sgx")


def resources(host, config=""):
    return {each.name.removeprefix("sgx.intel.com/"): each for each in scan(host, config, "sgx").resources}


def files(resource):
    return [
        (node.host_path, node.target, node.permissions) for node in resource.grant(resource.devices[:1]).nodes
    ]


def test_names_ids_and_grants(host):
    found = resources(host)
    assert list(found) == ["enclave", "provision"]
    for kind, resource in found.items():
        assert [device.id for device in resource.devices] == [f"sgx-{kind}-{n}" for n in range(110)]
        assert files(resource) == [(f"/dev/sgx_{kind}", f"/dev/sgx_{kind}", "rw")]


def test_legacy_paths_come_from_the_same_file_and_never_bring_provision(host):
    host.link("/dev/sgx/enclave", "/dev/sgx_enclave")
    assert files(resources(host, "sgx: {legacyPaths: true}")["enclave"]) == [
        ("/dev/sgx_enclave", "/dev/sgx_enclave", "rw"),
        ("/dev/sgx_enclave", "/dev/sgx/enclave", "rw"),
    ]


def test_dcap_resources_and_a_zero_limit(host):
    found = resources(host, "sgx: {dcapInfraResources: true, provisionLimit: 0, enclaveLimit: 1}")
    assert {kind: [device.id for device in each.devices] for kind, each in found.items()} == {
        "enclave": ["sgx-enclave-0"],
        "qe": ["qe-1"],
        "registration": ["registration-1"],
    }
    assert [path for path, *_ in files(found["qe"])] == ["/dev/sgx_enclave", "/dev/sgx_provision"]


def test_one_file_missing_advertises_nothing(host):
    host.remove("/dev/sgx_provision")
    found = scan(host, key="sgx")
    assert not found.resources
    assert not found.node.labels
    assert "/dev/sgx_provision" in found.missing["sgx.intel.com/enclave"]


def test_epc_is_summed_over_numa_nodes(host):
    for node in (0, 1):
        host.write(EPC_FILE.format(node), 2126512128)
    facts = scan(host, key="sgx").node
    assert facts.capacity == {"sgx.intel.com/epc": 4253024256}
    assert facts.labels == {"intel.feature.node.kubernetes.io/sgx": "true", "sgx.intel.com/capable": "true"}


def test_an_old_kernel_gives_devices_and_says_how_to_set_the_size(host):
    host.remove(EPC_FILE.format(0))
    found = scan(host, key="sgx")
    assert (len(found.resources), found.node.capacity) == (2, {})
    assert "epcBytes" in found.warnings[0]
    assert scan(host, "sgx: {epcBytes: 4096}", "sgx").node.capacity == {"sgx.intel.com/epc": 4096}


@pytest.mark.parametrize(
    ("text", "per_core"), [("3", 3), ("0", 0), ("", 0), ("-1", 0), ("+2", 0), ("2.5", 0), ("9" * 9, 0)]
)
def test_pods_per_core(text, per_core):
    provider = load(environ={"PODS_PER_CORE": text}).providers["sgx"]
    expected = per_core * len(os.sched_getaffinity(0)) or 110
    assert (provider.enclave_limit, provider.provision_limit) == (expected, expected)


# Subleaves 2 and up, as owners published them. The first three are from github.com/ayeks/SGX-hardware.
@pytest.mark.parametrize(
    ("sections", "mebibytes"),
    [
        pytest.param([(0x70200001, 0, 0x05D80001, 0)], 93.5, id="Xeon E-2276G"),
        pytest.param([(0x18000001, 0x70, 0xE7800002, 0xF)], 65144, id="Xeon Gold 5315Y"),
        pytest.param([(0x40000001, 0x6, 0xD0000002, 0x5)], 23808, id="Alibaba Cloud guest"),
        pytest.param(
            [(0xC00001, 0x80, 0x7EC00002, 0), (0xC00001, 0x100, 0x7F400002, 0)],
            2028 + 2036,
            id="2 x Xeon Gold 6354",
        ),
        pytest.param(
            [(0xC0200001, 1, 0x1A00001, 0), (0xC1E00001, 1, 0x200001, 0)], 26 + 2, id="two small sections"
        ),
    ],
)
def test_an_old_kernels_epc_comes_from_cpuid(host, sections, mebibytes):
    host.remove(EPC_FILE.format(0))
    leaves = {(0x12, number): Registers(*each) for number, each in enumerate([*sections, (0, 0, 0, 0)], 2)}
    host.write(RECORD, format_leaves(leaves))
    found = scan(host, key="sgx")
    assert (found.node.capacity, found.warnings) == ({"sgx.intel.com/epc": mebibytes * 2**20}, [])


@pytest.mark.parametrize("fault", ["no section", "no library"])
def test_cpuid_that_cannot_be_read_is_a_warning_and_no_capacity(host, monkeypatch, fault):
    host.remove(EPC_FILE.format(0))
    host.write("/proc/sys/kernel/random/boot_id", boot_id())
    monkeypatch.setitem(sys.modules, "cpuid_native", None)
    if fault == "no section":
        host.write(RECORD, "0x00000012 0x02: eax=garbage")
    found = scan(host, key="sgx")
    assert (len(found.resources), found.node.capacity) == (2, {})
    assert {"no section": "no EPC section", "no library": "hardpoint[cpuid]"}[fault] in found.warnings[0]


def test_this_processor_is_asked_only_for_this_machine(host):
    with pytest.raises(OSError, match="this machine"):
        read_leaves(Host(host.root), [(7, 0)])
    if importlib.util.find_spec("cpuid_native"):
        flags = Host().read("/proc/cpuinfo").split()
        assert bool(read_leaves(Host(), [(7, 0)])[7, 0].ebx >> 8 & 1) == ("bmi2" in flags)
