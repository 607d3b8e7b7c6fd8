"""Scans and doctor's findings, on the host that `hardpoint simulate DIR pci` writes."""

import json
import re
import struct
import subprocess
import sys

import pytest

from hardpoint import Attachment, Device, Held, Host, Sandbox
from hardpoint._util.errors import ConfigError
from hardpoint.kubelet.deviceplugin.preference import prefer
from hardpoint.linux import sriov
from hardpoint.ports import lending, vf
from hardpoint.ports.vf import VfSettings
from hardpoint.testing import pci_host, simulate
from hardpoint.testing.pci_host import ACCELERATOR, CONSOLE, DISK, INTEL, SPARE, UPLINK, home, rebind
from tests.released.files import released
from tests.support import load, offer_of

NAME = "devic.es/fast"
VF = [f"0000:18:01.{number}" for number in range(6)]  # the last two have vfio-pci
MLX = ["0000:d8:01.0", "0000:d8:01.1"]


@pytest.fixture
def host(tmp_path):
    return simulate(tmp_path, "pci")


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("host"), "pci")


def entry(selector, keys=""):
    return f"pci: [{{name: fast, selectors: [{{{selector}}}], {keys}}}]"


def look(host, config, held=None):
    return load(config).providers[f"pci/{NAME}"].scan(Host(host.root), held or Held(known=True))


def devices(host, config, held=None):
    return {each.id: each for resource in look(host, config, held).resources for each in resource.devices}


def findings(host, config):
    found = load(config).providers[f"pci/{NAME}"].checks(Host(host.root))
    return "\n".join(f"{each.cause}. {each.remedy}" for each in found)


def holding(*ids):
    return Held(frozenset((NAME, id) for id in ids), known=True)


@pytest.mark.parametrize(
    ("selector", "keys", "wanted"),
    [
        ("vendors: [8086]", "", [SPARE, *VF]),
        ("vendors: ['0x15B3'], devices: [101E]", "", MLX),
        ("drivers: [iavf, mlx5_core]", "", [*VF[:4], *MLX]),
        ("pciAddresses: ['18:01.1', '0000:D8:01.0']", "", [VF[1], MLX[0]]),
        ("pfNames: ['ENS2F0#0,2-3', 'ens2f0#5']", "", [VF[0], VF[2], VF[3], VF[5]]),
        ("pfNames: [ens2f1]", "", []),
        ("pfNames: ['ens3f0#*']", "", MLX),
        ("rootDevices: ['0000:18:00.0#4-9', 'd8:00.0']", "", [*VF[4:], *MLX]),
        ("rootDevices: ['18:00.0'], pfNames: [ens3f0]", "", []),
        ("linkTypes: [ether], drivers: [vfio-pci]", "", VF[4:]),
        ("linkTypes: [infiniband]", "", []),
        ("isRdma: true", "", MLX),
        ("pfNames: ['ens2f0#1']}, {isRdma: true", "", [VF[1], *MLX]),
        ("vendors: [8086]", "deviceType: accelerator", [ACCELERATOR]),
        ("classes: [12]", "", [ACCELERATOR]),
        ("devices: [0d5c]", "", [ACCELERATOR]),
        ("devices: [0d5c]", "deviceType: netDevice", []),
    ],
)
def test_selectors(untouched, selector, keys, wanted):
    found = devices(untouched, entry(selector, keys))
    assert list(found) == wanted
    assert all(each.healthy for each in found.values())


def test_an_acpi_index_and_a_co_processor(host):
    host.write(f"{home(host, SPARE)}/acpi_index", 7)
    pci_host.plug_function(host, "0000:6b:00.0", "8086:4940", "vfio-pci", "0b4000")
    assert list(devices(host, entry("acpiIndexes: [7]"))) == [SPARE]
    assert "0000:6b:00.0" in devices(host, entry("vendors: [8086]", "deviceType: accelerator"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (entry(""), "an empty selector"),
        (entry("vendors: [], needVhostNet: true"), "an empty selector"),
        ("pci: [{name: a, selectors: []}]", "list from 1"),
        ("pci: [{name: a}]", "selectors is missing"),
        ("pci: {name: a}", "expected a list"),
        (entry("vendors: [intel]"), "vendors: 'intel' is not four hex digits"),
        (entry("pfNames: ['a#3-1']"), "names no virtual function"),
        (entry("pfNames: [a#0,2]"), "in quotes"),
        (entry("pfNames: ['ens*']"), "no wildcard"),
        (entry("rootDevices: [ens1]"), "not a PCI address"),
        (entry("pKeys: ['0x1']"), "pKeys: unknown key"),
        (entry("isRdma: true", "network: {keep: true}"), "set mode to exclusive"),
        (entry("isRdma: true", "additionalInfo: {all: {a: b}}"), "additionalInfo: 'all'"),
        (entry("isRdma: true", "earlier: {}"), "earlier: unknown key"),
        (entry("vendors: [15b3]", "count: 2"), "add isRdma: true"),
        (entry("isRdma: true", "count: 2, mode: exclusive"), "has one holder"),
        (entry("isRdma: true", "env: {'a b': c}"), "not a variable's name"),
        (entry("isRdma: true", "vf: {qos: 3}"), "also set vlan"),
        (entry("isRdma: true", "vf: {vlan: 4095}"), "4094"),
        (entry("isRdma: true", "vf: {mac: '01:00:5e:00:00:01'}"), "multicast"),
        (entry("isRdma: true", "vf: {mac: 02-00}"), "is not a MAC"),
        (entry("isRdma: true", "vf: {minTxRate: 2, maxTxRate: 1}"), "more than maxTxRate"),
        (entry("isRdma: true", "vf: {}, count: 2"), "has one holder"),
        ("pci: [{name: a b, selectors: [{isRdma: true}]}]", "not a resource name"),
        ("pci: [&it {name: a, selectors: [{isRdma: true}]}, *it]", "used twice"),
    ],
)
def test_mistakes(config, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(config)


def test_a_node_with_no_entry_loads_none_of_this():
    script = """import sys, hardpoint.agent.main, hardpoint.cli.compat
hardpoint.config.Source(hardpoint.providers.installed).load(b"pci: []")
print([name for name in sys.modules if "providers.pci" in name])"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_attributes_and_topology(untouched):
    assert devices(untouched, entry("isRdma: true"))[MLX[1]].attributes == {
        "vendor": "15b3",
        "device": "101e",
        "class": "020000",
        "driver": "mlx5_core",
        "rdmaDevice": "mlx5_2",
        "pfAddress": "0000:d8:00.0",
        "pfName": "ens3f0",
        "vfNumber": 1,
        "linkSpeedMbps": 25000,
        "interface": "ens3f0v1",
        "pciAddress": MLX[1],
        "resource.kubernetes.io/pcieRoot": "pci0000:80",
    }
    nodes = [
        devices(untouched, entry("isRdma: true", keys))[MLX[0]].numa_node
        for keys in ("", "excludeTopology: true")
    ]
    assert nodes == [1, None]


def test_files_and_variables(host):
    rebind(host, VF[0], "igb_uio")
    host.directory(f"{home(host, VF[0])}/uio/uio3")
    host.plug("/dev/uio3")
    host.path("/dev/vfio/10").rename(host.path("/dev/vfio/noiommu-10"))
    selectors = "isRdma: true}, {drivers: [igb_uio]}, {pfNames: ['ens2f0#4'], needVhostNet: true"
    extra = "additionalInfo: {'*': {token: a, zone: b}, '18:01.0': {token: c}}"
    (resource,) = look(host, entry(selectors, extra)).resources
    grant = resource.grant(resource.devices[:3])
    assert {each.target: each.host_path for each in grant.nodes if each.container_path} == {
        "/dev/vfio/10": "/dev/vfio/noiommu-10"
    }
    assert grant.env["PCIDEVICE_DEVIC_ES_FAST"] == f"{VF[0]},{VF[4]},{MLX[0]}"
    usual = {"token": "a", "zone": "b"}
    assert json.loads(grant.env["PCIDEVICE_DEVIC_ES_FAST_INFO"]) == {
        VF[0]: {
            "generic": {"deviceID": VF[0]},
            "uio": {"mount": "/dev/uio3"},
            "extra": usual | {"token": "c"},
        },
        VF[4]: {
            "generic": {"deviceID": VF[4]},
            "vfio": {"mount": "/dev/vfio/vfio", "dev-mount": "/dev/vfio/10"},
            "vhost": {"net-mount": "/dev/vhost-net", "tun-mount": "/dev/net/tun"},
            "extra": usual,
        },
        MLX[0]: {
            "generic": {"deviceID": MLX[0]},
            "rdma": {kind: f"/dev/infiniband/{kind}1" for kind in ("uverbs", "umad", "issm")}
            | {"rdma_cm": "/dev/infiniband/rdma_cm", "rdma_dev": "mlx5_1"},
            "extra": usual,
        },
    }


def test_without_vhost_net_the_rest_is_still_given(host):
    host.remove("/dev/vhost-net")
    scan = look(host, entry("drivers: [vfio-pci], needVhostNet: true"))
    assert scan.resources[0].devices[0].grant.host_paths == ("/dev/vfio/10", "/dev/vfio/vfio")
    assert "load the vhost_net module" in scan.warnings[0]


def test_what_the_node_needs_is_left_out(host):
    host.link(f"{home(host, VF[0])}/net/ens2f0v0/master", "/sys/class/net/eno1")
    host.link(f"{home(host, VF[1])}/net/ens2f0v1/upper_vlan5", "/sys/class/net/eno1")
    with host.path("/proc/1/net/route").open("a") as routes:
        routes.write(
            "ens2f0v2\t00000000\t010200C0\t0003\t0\t0\t9\t00000000\t0\t0\t0\nens9\t00000000\t0\t3\t0\t0\t9\t00000000\n"
        )
    virtio = pci_host.plug_function(host, "0000:06:00.0", "1af4:1041", "virtio-pci")
    host.directory(f"{virtio}/virtio0/net/ens9")
    scan = look(host, entry("classes: ['01', '02', '03']"))
    assert {id: why.partition(": it ")[2].partition(";")[0] for id, why in scan.withdrawn.items()} == {
        CONSOLE: "holds the boot console",
        UPLINK: "carries a default route",
        DISK: "holds nvme0n1p1, which is mounted",
        "0000:06:00.0": "carries a default route",
        INTEL: "has virtual functions enabled",
        pci_host.MELLANOX: "has virtual functions enabled",
        VF[0]: "is a member of eno1",
        VF[1]: "is the parent of vlan5",
        VF[2]: "carries a default route",
    }
    assert len(scan.warnings) == 5  # one for each reason, but for the parents
    assert [each.id for each in scan.resources[0].devices] == [SPARE, *VF[3:], *MLX]


def test_an_entry_can_ask_for_a_disk_or_a_console_that_the_node_uses_but_not_for_its_uplink(untouched):
    found = devices(untouched, entry("classes: ['01', '02', '03']", "allowInUse: true"))
    assert {DISK, CONSOLE} <= found.keys() and UPLINK not in found


@pytest.mark.parametrize(
    ("onload", "left"),
    [
        ("mode: shared", "01"),
        ("mode: multus", ""),
        ("mode: exclusive, exclude: [ens1f1]", "1"),
        ("mode: multus, enabled: no", "01"),
    ],
)
def test_onload_keeps_the_ports_that_it_gives_out_whole(tmp_path, onload, left):
    host, config = simulate(tmp_path, "onload"), f"{entry('vendors: [1924]')}\nonload: {{{onload}}}"
    assert "".join(id[-1] for id in devices(host, config)) == left
    assert ("is served by onload" in str(look(host, config).warnings)) == (len(left) < 2)


def test_the_first_entry_that_chooses_a_function_has_it(untouched):
    config = """pci:
    - {name: unused, enabled: false, selectors: [{drivers: [iavf]}]}
    - {name: intel.com/first, selectors: [{pfNames: ["ens2f0#0-2"]}]}
    - {name: fast, selectors: [{drivers: [iavf]}]}"""
    assert list(devices(untouched, config)) == [VF[3]]
    assert (
        "and 2 more are not offered: each is served by intel.com/first" in look(untouched, config).warnings[0]
    )


def test_health(host):
    config = entry("pfNames: [ens2f0]")
    rebind(host, VF[0], "")
    host.remove(f"{home(host, VF[1])}/net/ens2f0v1")
    host.remove("/dev/vfio/10")
    host.link(f"/sys/kernel/iommu_groups/11/devices/{SPARE}", home(host, SPARE))
    wanted = [
        "bound to no driver",
        "no interface on the node",
        "^$",
        "^$",
        "10 does not exist",
        "which ice drives",
    ]
    for device, pattern in zip(devices(host, config).values(), wanted, strict=True):
        assert re.search(pattern, device.problem)
    assert devices(host, config, holding(VF[1]))[VF[1]].healthy  # Multus has moved it

    host.write(f"{home(host, INTEL)}/net/ens2f0/carrier", 0)
    assert "ens2f0, has no carrier" in devices(host, config)[VF[2]].problem


def test_a_virtual_function_that_is_up_has_a_carrier_of_its_own(host):
    pci_host.add_interface(host, VF[0], "ens2f0v0")
    host.write(f"{home(host, VF[0])}/net/ens2f0v0/carrier", 0)
    found = devices(host, entry("drivers: [iavf]"))
    assert "up but has no carrier" in found[VF[0]].problem and found[VF[1]].healthy


def test_an_accelerator_is_not_offered_in_one_pool_with_its_virtual_functions(host):
    card, own = "0000:6b:00.0", "0000:6b:00.1"
    at = pci_host.plug_function(host, card, "8086:4940", "4xxx", "0b4000")
    host.link(f"{at}/virtfn0", pci_host.plug_function(host, own, "8086:4941", "vfio-pci", "0b4000"))
    assert list(devices(host, entry("classes: ['0b40']"))) == [own]
    assert list(devices(host, entry("devices: [4940]"))) == [card]


def test_doctor_says_when_a_pod_would_get_no_file(host):
    config = entry("classes: ['01', '12']")  # the mounted disk is not one to bind anew
    assert "no device file" not in findings(host, config)
    rebind(host, ACCELERATOR, "xocl")
    assert f"{ACCELERATOR} is bound to xocl, so a pod gets its address and no" in findings(host, config)


def test_exclusive_mode_needs_an_interface_and_remembers_a_moved_one(host):
    config = entry("pfNames: [ens2f0]", "mode: exclusive")
    host.remove(f"{home(host, VF[0])}/net/ens2f0v0")
    moved = Attachment(NAME, VF[0], Sandbox("s", "n", "p", "u", "/x", 1), {"name": "ens2f0v0", "speed": 0})
    found = devices(host, config, Held(known=True, attachments={VF[0]: moved}))
    assert found[VF[0]].healthy and found[VF[0]].attributes["interface"] == "ens2f0v0"
    assert "is bound to vfio-pci, so it has no interface" in found[VF[4]].problem


def test_a_parent_in_switchdev_mode_is_known_by_its_uplink(host):
    host.write(f"{home(host, pci_host.MELLANOX)}/net/enp0rep/phys_port_name", "pf0vf0")
    assert list(devices(host, entry("pfNames: [ens3f0]"))) == MLX


def test_doctor_names_the_key_that_ruled_the_nearest_function_out(untouched):
    assert findings(untouched, entry("pfNames: [ens2f0]")) == ""
    said = findings(untouched, entry("isRdma: true}, {vendors: [15b3], devices: [101e], drivers: [mlx5_ib]"))
    assert "selectors[1] matches nothing" in said
    assert f"{MLX[0]} (ens3f0v0), is ruled out by drivers (it has mlx5_core)" in said
    assert "by deviceType (it has class 1200)" in findings(
        untouched, entry("devices: [0d5c]", "deviceType: netDevice")
    )


@pytest.mark.parametrize(
    "selector", ["pfNames: ['ens2f1#4-7']", "vendors: [8086], devices: [1889], drivers: [iavf]"]
)
def test_doctor_finds_a_card_with_no_virtual_functions(untouched, selector):
    assert f"{SPARE} (ens2f1) has no virtual functions yet. Write a number up to 128" in findings(
        untouched, entry(selector)
    )


def test_a_card_with_no_virtual_functions_is_named_only_where_they_are_missed(untouched):
    assert (
        f"there is no virtual function on {SPARE}"
        in look(untouched, entry("pfNames: [ens2f1]")).missing[NAME]
    )
    assert findings(untouched, entry("drivers: [vfio-pci]")) == ""


def test_doctor_finds_a_shared_group_and_no_iommu(host):
    config = entry("pfNames: [ens2f0], drivers: [vfio-pci]")
    host.link(f"/sys/kernel/iommu_groups/10/devices/{VF[5]}", home(host, VF[5]))
    assert f"shares IOMMU group 10 with {VF[5]}" in findings(host, config)
    for address in VF[4:]:
        rebind(host, address, "")
    host.remove("/sys/kernel/iommu_groups")
    assert "the IOMMU is off, and vfio-pci needs it" in findings(host, config)


def problems(host, config, held=None):
    return {id: device.problem for id, device in devices(host, config, held).items() if device.problem}


def test_virtual_functions_are_unhealthy_while_their_parent_is_set_down(host):
    pci_host.add_interface(host, INTEL, "ens2f0", up=False)
    found = problems(host, entry("pfNames: [ens2f0, ens3f0]"))
    assert list(found) == VF and all("ens2f0, is down" in problem for problem in found.values())


def test_a_bonded_virtual_function_is_judged_in_its_pod_and_not_by_its_parent(host):
    host.write(f"{home(host, INTEL)}/net/ens2f0/carrier", 0)
    sandbox = Sandbox("s", "n", "p", "u", "/gone", 1)
    (stored,) = released("attachments.json", "0.1.0")["records"].values()
    link = stored["attachment"]["saved"]
    attachments = {
        address: Attachment(NAME, address, sandbox, link | {"pod": in_pod})
        for address, in_pod in (
            (VF[0], {"driver": "iavf", "name": "a", "network": {"bond": {}}, "bond": "pair0"}),
            (VF[1], {"driver": "iavf", "name": "b", "network": {}}),
        )
    }
    held = Held(holding(*attachments).devices, True, attachments)
    found = devices(host, entry("drivers: [iavf]", "mode: exclusive, network: {bond: {}}"), held)
    assert found[VF[0]].healthy
    assert all("ens2f0, has no carrier" in found[address].problem for address in VF[1:3])


def test_the_address_annotation_does_not_count_a_vfio_function(untouched, monkeypatch):
    config = entry("drivers: [iavf]", "mode: exclusive")
    port = devices(untouched, config)[VF[0]]
    vfio = devices(untouched, entry("drivers: [vfio-pci]", "vf: {vlan: 5}"))[VF[4]]
    monkeypatch.setattr(lending, "lend", lambda host, held, ports, *_: ports)
    (lent,) = (
        load(config)
        .providers[f"pci/{NAME}"]
        .attach(
            Host(untouched.root),
            Held(attaching=(("devic.es/dpdk", vfio), (NAME, port))),
            [port],
            Sandbox("s", "n", "p", "u", "/x", 1),
            {"sfc-nic-ip": "192.0.2.7/24"},
            None,
        )
    )
    assert lent.network.addresses == ("192.0.2.7/24",)


def test_a_forced_link_does_not_follow_the_cable(host, monkeypatch):
    states = {0: 1, 1: 2, 2: 0}  # on, off and auto
    answer = {number: {sriov.VfAttribute.LINK_STATE: struct.pack("I", states[number])} for number in states}
    monkeypatch.setattr(sriov, "read_vfs", lambda port: answer)
    config = entry("pfNames: ['ens2f0#0-2']")
    assert list(problems(host, config)) == [VF[1]] and "forced off" in problems(host, config)[VF[1]]
    host.write(f"{home(host, INTEL)}/net/ens2f0/carrier", 0)
    assert list(problems(host, config)) == VF[1:3]


def test_a_virtual_function_of_a_card_with_two_ports_follows_its_own(host):
    pci_host.add_interface(host, INTEL, "ens2f0d1")
    card = f"{home(host, INTEL)}/net"
    host.write(f"{card}/ens2f0/carrier", 0)
    for number, port in enumerate(("ens2f0", "ens2f0d1")):
        host.write(f"{card}/{port}/phys_port_id", f"aa0{number}")
        host.write(f"{home(host, VF[number])}/net/ens2f0v{number}/phys_port_id", f"aa0{number}")
    config = entry("rootDevices: ['18:00.0']")
    assert list(problems(host, config)) == [VF[0]]  # The others do not say which port is theirs.
    host.write(f"{card}/ens2f0d1/carrier", 0)
    assert list(problems(host, config)) == VF


def test_no_child_link_is_offered_on_a_function_whose_card_a_pod_has(untouched):
    held = Held(frozenset({("example.com/card", INTEL)}), known=True)
    scan = look(untouched, entry("pfNames: [ens2f0]", "mode: macvlan"), held)
    assert (list(scan.withdrawn), list(scan.resources)) == (VF, [])


def test_virtual_functions_are_withheld_while_a_pod_has_their_card(untouched):
    held = Held(frozenset({("example.com/card", INTEL)}), known=True)
    scan = look(untouched, entry("pfNames: [ens2f0, ens3f0]"), held)
    assert list(scan.withdrawn) == VF and f"belongs to {INTEL}" in scan.withdrawn[VF[0]]
    assert [device.id for device in scan.resources[0].devices] == MLX


def test_a_function_that_is_not_back_from_its_pod_is_preferred_last(host):
    host.remove(f"{home(host, VF[0])}/net/ens2f0v0")
    found = devices(host, entry("drivers: [iavf]"), holding(VF[0]))
    assert prefer(offer_of(found), VF[:4], [], 1) == [VF[1]]
    assert prefer(offer_of(found), VF[:4], [], 4) == [*VF[1:4], VF[0]]


def test_a_function_whose_kernel_driver_gives_a_pod_nothing_is_unhealthy_unless_it_is_listed(host):
    rebind(host, ACCELERATOR, "xocl")
    assert "a pod would get no device file" in problems(host, entry("classes: ['12']"))[ACCELERATOR]
    assert devices(host, entry("classes: ['12'], drivers: [xocl]"))[ACCELERATOR].healthy


def test_soft_rdma_is_not_moved(host):
    host.write("/sys/devices/virtual/infiniband_verbs/uverbs7/ibdev", "soft0")
    host.write("/sys/class/infiniband/soft0/parent", "ens2f0v1")
    scan = look(host, entry("drivers: [iavf]", "mode: exclusive"))
    assert list(scan.withdrawn) == [VF[1]] and "a move would destroy" in scan.withdrawn[VF[1]]


@pytest.mark.parametrize(("keys", "unhealthy"), [("mode: exclusive", 2), ("count: 2", 4), ("", 0)])
def test_rdma_that_is_confined_to_the_node_serves_only_multus(host, keys, unhealthy):
    host.write("/sys/module/ib_core/parameters/netns_mode", "N")
    found = problems(host, entry("isRdma: true", keys)).values()
    assert len(found) == unhealthy and all("netns shared" in problem for problem in found)


def test_count_shares_the_rdma_files_of_a_function_that_the_node_uses(host):
    host.link(f"{home(host, MLX[0])}/net/ens3f0v0/master", "/sys/class/net/eno1")
    config = entry("isRdma: true, pfNames: ['ens3f0#0']", "count: 3, env: {UCX_TLS: rc}")
    (resource,) = look(host, config).resources
    assert [device.id for device in resource.devices if device.healthy] == [f"{MLX[0]}-{n}" for n in range(3)]
    assert not (resource.attached or resource.for_multus or resource.devices[0].exclusive)
    grant = resource.grant(resource.devices[:2])
    assert {"/dev/infiniband/uverbs1", "/dev/infiniband/rdma_cm"} <= set(grant.host_paths)
    assert (grant.env["PCIDEVICE_DEVIC_ES_FAST"], grant.env["UCX_TLS"]) == (MLX[0], "rc")

    pci_host.add_interface(host, MLX[0], "ens3f0v0")
    host.write(f"{home(host, MLX[0])}/net/ens3f0v0/carrier", 0)
    assert len(problems(host, config)) == 3


def test_vf_settings_need_a_virtual_function_that_multus_does_not_move(untouched):
    config = entry(f"pfNames: ['ens2f0#3-4']}}, {{pciAddresses: ['{SPARE}']", "vf: {vlan: 5}")
    found = problems(untouched, config)
    assert found.keys() == {SPARE, VF[3]} and look(untouched, config).resources[0].attached
    assert "is no virtual function" in found[SPARE] and "needs mode: exclusive" in found[VF[3]]


def test_kubevirt_is_told_the_functions_that_have_vfio(untouched):
    config = "pci: [{name: example.com/e810-vf, selectors: [{pfNames: ['ens2f0#3-5']}]}]"
    provider = load(config).providers["pci/example.com/e810-vf"]
    (resource,) = provider.scan(Host(untouched.root), Held(known=True)).resources
    assert resource.grant(resource.devices).env["PCI_RESOURCE_EXAMPLE_COM_E810-VF"] == f"{VF[4]},{VF[5]}"
    assert not any(name.startswith("PCI_RESOURCE") for name in resource.grant(resource.devices[:1]).env)


@pytest.mark.parametrize(
    ("keys", "of_class", "of_claim", "outcome"),
    [
        ("vf: {vlan: 5, trust: false}", {"vf": {"vlan": 6}}, {}, VfSettings(vlan=6, trust=False)),
        ("vf: {vlan: 5}", {"vf": {"qos": 3}}, {}, VfSettings(vlan=5, qos=3)),
        ("vf: {}", {"vf": {"qos": 3}}, {}, "also set vlan"),
        ("vf: {vlan: 5}", {}, {"vf": {"vlan": 6}}, "add vf to claimsMaySet"),
        ("mode: exclusive", {"vf": {"vlan": 5}}, {"vf": {"trust": True}}, "add vf to claimsMaySet"),
        (
            "mode: exclusive, claimsMaySet: [vf]",
            {"vf": {"vlan": 5}},
            {"vf": {"trust": True}},
            VfSettings(vlan=5, trust=True),
        ),
        ("vf: {maxTxRate: 5}", {"vf": {"minTxRate": 6}}, {}, "more than maxTxRate"),
        ("vf: {}", {"mtu": 9000}, {}, "mtu: .* gives a pod no link"),
        ("mode: macvlan", {"vf": {"vlan": 5}}, {}, "vf: is for"),
    ],
)
def test_vf_settings_from_a_class_and_a_claim(untouched, monkeypatch, keys, of_class, of_claim, outcome):
    provider = load(entry("drivers: [iavf]", keys)).providers[f"pci/{NAME}"]
    head = {"apiVersion": "dra.hardpoint/v1", "kind": "PortConfig"}
    device = Device(VF[0], parameters=(head | of_class, head | of_claim), class_parameters=1)
    if isinstance(outcome, str):
        with pytest.raises(ValueError, match=outcome):
            provider.check_parameters([device])
        return
    provider.check_parameters([device])

    def refuse(function, wanted):
        raise ValueError(wanted)

    monkeypatch.setattr(vf, "capture", refuse)
    with pytest.raises(ValueError) as refusal:
        provider.attach(
            Host(untouched.root), Held(), [device], Sandbox("s", "n", "p", "u", "/x", 1), {}, None
        )
    assert refusal.value.args == (outcome,)
