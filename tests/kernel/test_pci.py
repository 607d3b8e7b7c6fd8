"""The agent serves the virtual functions of the guest's igb cards. The e1000e is their cable's far end."""

import json
import re
import sys

import pytest

from hardpoint.testing import pci_host
from tests.kernel.node import CONFIG
from tests.kernel.test_simulation import differences

NEAR, FAR = "0000:01:00.0", "0000:81:00.0"  # the second is on NUMA node 1
MOVED, DPDK, RDMA = "example.com/moved", "example.com/dpdk", "example.com/rdma"
PCI = "/sys/bus/pci/devices"
ENTRIES = f"""
pci:
  - name: {MOVED}
    selectors: [{{pfNames: ["enp1s0#1-2"], drivers: [igbvf]}}]
    mode: exclusive
    network: {{name: fast0, ipam: {{type: static, addresses: [{{address: 192.0.2.7/24}}]}}}}
  - name: {DPDK}
    selectors: [{{rootDevices: ["{FAR}"], drivers: [vfio-pci, uio_pci_generic], needVhostNet: true}}]
  - name: {RDMA}
    selectors: [{{vendors: ["8086"], devices: ["10ca"], linkTypes: [ether], isRdma: true}}]
"""
# What DPDK does first. Prints whether the group is viable, and the IDs in the function's config space.
VFIO = """import fcntl, os, struct, sys
container, group = (os.open(path, os.O_RDWR) for path in sys.argv[1:3])
viable = struct.unpack("II", fcntl.ioctl(group, 0x3B67, struct.pack("II", 8, 0)))[1] & 1
fcntl.ioctl(group, 0x3B68, struct.pack("i", container))
fcntl.ioctl(container, 0x3B66, 3)
device = fcntl.ioctl(group, 0x3B6A, bytearray(sys.argv[3].encode() + b"\\0"))
print(viable, "%04x:%04x" % struct.unpack("HH", os.pread(device, 4, 7 << 40)))"""


def make_vfs(vm, card, count):
    """Gives their addresses."""
    script = """cd $1; echo 0 >sriov_numvfs; echo $2 >sriov_numvfs; udevadm settle
        for link in virtfn*; do [ ! -e $link ] || basename $(readlink $link); done"""
    return vm.shell(script, f"{PCI}/{card}", count).split()


def bind(vm, address, driver):
    script = """cd $1/$2; [ ! -e driver ] || echo $2 >driver/unbind
        if [ "$3" ]; then modprobe $3; echo $3 >driver_override; echo $2 >/sys/bus/pci/drivers_probe; fi
        udevadm settle"""
    vm.shell(script, PCI, address, driver)


def report(node, resource):
    return json.loads(node.http_get("/report")[1])["resources"].get(resource, {"replicas": []})


def problem(node, resource, address):
    return "".join(each["problem"] for each in report(node, resource)["replicas"] if address in each["ids"])


@pytest.fixture
def served(vm, node):
    node.configure(CONFIG + ENTRIES)
    vm.shell("ip link set enp129s0 up")
    yield node
    vm.monitor("set_link", "igb0", "on")
    node.delete(*node.pods)
    node.configure(CONFIG)
    for card in (NEAR, FAR):
        make_vfs(vm, card, 0)
    vm.shell("ip link set enp1s0 down; ip link set enp129s0 down")


def test_a_range_of_virtual_functions_is_found_moved_and_returned(vm, served):
    node = served
    vm.shell("ip link set enp1s0 up; ip netns add trader; ip netns add far")
    vm.shell("ip link set enp2s0 netns far up; ip -n far address add 192.0.2.9/24 dev enp2s0")
    try:
        vfs = make_vfs(vm, NEAR, 3)
        vm.wait(lambda: node.devices(MOVED) == {vfs[1]: True, vfs[2]: True})

        # The node's own use of one takes it out.
        vm.shell("ip address add 203.0.113.1/24 dev enp1s0v2; ip link set enp1s0v2 up")
        vm.shell("ip route add default via 203.0.113.2 table 7")
        vm.wait(lambda: "carries a default route" in problem(node, MOVED, vfs[2]))

        node.run_sandbox("trader", "/run/netns/trader")
        env = node.admit("trader", MOVED).env
        assert (env["PCIDEVICE_EXAMPLE_COM_MOVED"], env["NETDEVICE_EXAMPLE_COM_MOVED"]) == (vfs[1], "fast0")
        assert f"bus-info: {vfs[1]}" in vm.shell("ip netns exec trader ethtool -i fast0")
        ping = "ip netns exec trader busybox ping -c 1 -W 1 192.0.2.9"
        vm.wait(lambda: vm.run(*ping.split(), check=False).returncode == 0, timeout=30)
        node.delete("trader")
        vm.wait(lambda: vm.run("test", "-e", "/var/lib/hardpoint/attachments.json", check=False).returncode)
        assert vm.shell("ls $1/net; ip -n trader -oneline link | wc -l", f"{PCI}/{vfs[1]}") == "enp1s0v1\n1"

        vm.monitor("set_link", "igb0", "off")
        vm.wait(lambda: "enp1s0, has no carrier" in problem(node, MOVED, vfs[1]))
        vm.monitor("set_link", "igb0", "on")
        vm.shell("ip link set enp1s0 down")
        vm.wait(lambda: "enp1s0, is down" in problem(node, MOVED, vfs[1]))
        vm.shell("ip link set enp1s0 up")
        make_vfs(vm, NEAR, 2)
        vm.wait(lambda: node.devices(MOVED) == {vfs[1]: True, vfs[2]: False})
        bind(vm, vfs[1], "")
        vm.wait(lambda: "is bound to no driver" in problem(node, MOVED, vfs[1]))
    finally:
        vm.shell("ip -n far link set enp2s0 netns 1; ip netns delete far; ip netns delete trader")


def test_vfio_on_the_second_numa_node_and_soft_rdma(vm, served):
    node = served
    vm.shell("modprobe -a vhost_net rdma_rxe rdma_ucm")
    first, second = make_vfs(vm, FAR, 2)
    bind(vm, first, "vfio-pci")
    vm.shell("rdma link add soft0 type rxe netdev enp129s0v1")
    vm.wait(lambda: (node.devices(DPDK), node.devices(RDMA)) == ({first: True}, {second: True}))
    assert node.numa_nodes(DPDK) == {first: [1]}

    grant = node.admit("dpdk", DPDK)
    given = {each.container_path: each.host_path for each in grant.nodes}
    group = "/dev/vfio/" + vm.shell("basename $(readlink $1/iommu_group)", f"{PCI}/{first}")
    assert given.keys() == {group, "/dev/vfio/vfio", "/dev/vhost-net", "/dev/net/tun"}
    opened = vm.run(sys.executable, "-IS", "-c", VFIO, given["/dev/vfio/vfio"], given[group], first)
    assert opened.stdout == "1 8086:10ca\n"

    grant = node.admit("verbs", RDMA)
    info = json.loads(grant.env["PCIDEVICE_EXAMPLE_COM_RDMA_INFO"])[second]["rdma"]
    assert info == {
        "rdma_dev": "soft0",
        "uverbs": "/dev/infiniband/uverbs0",
        "rdma_cm": "/dev/infiniband/rdma_cm",
    }
    vm.shell('for file; do : <>"$file"; done', *(each.host_path for each in grant.nodes))
    written = vm.shell(f"cat /run/k8s.cni.cncf.io/devinfo/dp/example.com-rdma-{second}-device.json")
    assert json.loads(written)["pci"] == {"pci-address": second, "rdma-device": "soft0"}

    bind(vm, first, "igbvf")
    vm.wait(lambda: "is bound to igbvf" in problem(node, DPDK, first))
    assert vm.run("test", "-e", given[group], check=False).returncode  # its number may be another's by now


def test_virtual_functions_that_are_made_under_a_pods_card_are_withheld(vm, served):
    node, card = served, "example.com/card"
    node.configure(f"""{CONFIG}
pci:
  - {{name: {card}, selectors: [{{pciAddresses: ["{NEAR}"]}}], mode: exclusive}}
  - {{name: {MOVED}, selectors: [{{rootDevices: ["{NEAR}"]}}], mode: exclusive}}""")
    vm.shell("ip netns add owner")
    try:
        node.wait_allocatable(card, 1)
        node.run_sandbox("owner", "/run/netns/owner")
        node.admit("owner", card)
        (function,) = make_vfs(vm, NEAR, 1)
        vm.wait(lambda: f"belongs to {NEAR}" in node.http_get("/report")[1])
        assert not node.devices(MOVED).get(function)
        node.delete("owner")
        vm.wait(lambda: "enp1s0, is down" in problem(node, MOVED, function))
        vm.shell("ip link set enp1s0 up")
        vm.wait(lambda: node.devices(MOVED) == {function: True})
    finally:
        vm.shell("ip netns delete owner")


def test_soft_rdma_is_shared_by_two_and_never_moved(vm, served):
    node = served
    node.configure(f"""{CONFIG}
pci:
  - {{name: {RDMA}, count: 2, selectors: [{{isRdma: true, pciAddresses: ["{FAR}"]}}], env: {{UCX_TLS: rc}}}}
  - {{name: {MOVED}, selectors: [{{isRdma: true, pciAddresses: ["{NEAR}"]}}], mode: exclusive}}""")
    vm.shell("modprobe -a rdma_rxe rdma_ucm")
    vm.shell("rdma link add shared0 type rxe netdev enp129s0; rdma link add kept0 type rxe netdev enp1s0")
    try:
        node.wait_allocatable(RDMA, 2)
        vm.wait(lambda: "a move would destroy" in node.http_get("/report")[1])
        assert not any(node.devices(MOVED).values())

        grants = [node.admit(pod, RDMA) for pod in ("first", "second")]
        assert [grant.env["PCIDEVICE_EXAMPLE_COM_RDMA"] for grant in grants] == [FAR, FAR]
        verbs = [
            file.host_path for grant in grants for file in grant.nodes if "uverbs" in file.container_path
        ]
        # Each opens its file in a network namespace of its own, while the other has it open.
        vm.shell("""unshare -n sh -ec 'exec 3<>$0; unshare -n sh -ec ": <>$1"' "$@" """, *verbs)

        node.delete("first", "second")
        vm.wait(lambda: vm.run(*["rdma", "system", "set", "netns", "exclusive"], check=False).returncode == 0)
        vm.shell("ip link set enp1s0 up")  # The change sends no event, and this agent has no timer.
        vm.wait(lambda: "netns shared" in problem(node, RDMA, f"{FAR}-0"))
    finally:
        vm.shell("rdma system set netns shared; rdma link delete shared0; rdma link delete kept0")


def test_scans_go_on_while_a_holder_keeps_its_function_from_being_removed(vm, served):
    first, second = make_vfs(vm, FAR, 2)
    for address in (first, second):
        bind(vm, address, "vfio-pci")
    vm.wait(lambda: served.devices(DPDK) == {first: True, second: True})
    group = "/dev/vfio/" + vm.shell("basename $(readlink $1/iommu_group)", f"{PCI}/{first}")
    holding = f"{VFIO}\nimport signal; sys.stdout.flush(); signal.pause()"
    start = 'setsid "$@" >>/run/holder 2>&1 </dev/null & echo $!'
    holder = vm.shell(start, sys.executable, "-IS", "-c", holding, "/dev/vfio/vfio", group, first)
    try:
        vm.wait(lambda: "8086" in vm.shell("cat /run/holder"))
        writer = vm.shell(start, "sh", "-c", f"echo 0 >{PCI}/{FAR}/sriov_numvfs")
        vm.wait(lambda: "vfio" in vm.shell("cat /proc/$1/stack", writer))
        bind(vm, second, "")
        vm.wait(lambda: "is bound to no driver" in problem(served, DPDK, second))
    finally:
        vm.run("sh", "-c", f"kill {holder}")
    vm.wait(lambda: f"{first} is no longer found" in problem(served, DPDK, first))


def test_the_simulated_cards_are_laid_out_as_the_real_ones(vm, host):
    pci_host.plug_card(host, pci_host.INTEL, "ens2f0")
    pci_host.add_interface(host, pci_host.INTEL, "ens2f0", up=False)
    ours = [pci_host.INTEL, *pci_host.make_vfs(host, pci_host.INTEL, ["iavf", "vfio-pci"])]
    try:
        real = [NEAR, *make_vfs(vm, NEAR, 2)]
        bind(vm, real[2], "vfio-pci")
        names = {
            re.escape(pci_host.home(host, ours[0]).split("/")[4]): vm.shell(
                f"basename $(realpath {PCI}/{NEAR}/..)"
            )
        }
        names |= {re.escape(each): its for each, its in zip(ours, real, strict=True)}
        names |= {"ens2f0": "enp1s0", "drivers/ice": "drivers/igb", "drivers/iavf": "drivers/igbvf"}
        groups = [vm.shell(f"basename $(readlink {PCI}/{each}/iommu_group)") for each in real]
        names[r"(?:(?<=/iommu_groups/)|(?<=/dev/vfio/))\d+"] = lambda found: groups[int(found[0])]
        assert differences(vm, host, names) == {}
    finally:
        make_vfs(vm, NEAR, 0)
