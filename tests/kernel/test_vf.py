"""A virtual function's own settings, on the real igb driver. The e1000e is the cable's far end."""

import pytest

from hardpoint.testing import AdmissionError
from tests.kernel.node import CONFIG
from tests.kernel.test_pci import NEAR, bind, make_vfs

TAGGED, DPDK, REFUSED = "example.com/tagged", "example.com/dpdk", "example.com/refused"
MAC = "02:00:00:00:00:aa"
ENTRIES = f"""
pci:
  - name: {TAGGED}
    selectors: [{{pfNames: ["enp1s0#0"]}}]
    mode: exclusive
    vf: {{mac: "{MAC.upper()}", vlan: 100, qos: 3, maxTxRate: 100}}
    network:
      name: fast0
      ipam: {{type: static, addresses: [{{address: 198.51.100.7/24}}, {{address: 192.0.2.7/24}}]}}
  - name: {DPDK}
    selectors: [{{pfNames: ["enp1s0#1"], drivers: [vfio-pci]}}]
    vf: {{mac: "02:00:00:00:00:bb", vlan: 200, spoofchk: false, trust: true}}
  - name: {REFUSED}
    selectors: [{{pfNames: ["enp1s0#2"]}}]
    mode: exclusive
    vf: {{vlan: 300, minTxRate: 10}}
"""


def settings(vm):
    """The parent's line for each function, and the MAC of the first one's link if that is on the node."""
    return vm.shell("ip link show enp1s0 | grep 'vf '; cat /sys/class/net/enp1s0v0/address || true").split(
        "\n"
    )


@pytest.fixture
def functions(vm, node):
    vm.shell("ip link set enp1s0 up; ip netns add tenant; ip netns add far")
    addresses = make_vfs(vm, NEAR, 3)
    bind(vm, addresses[1], "vfio-pci")
    vm.shell("ip link set enp1s0 vf 1 vlan 7 qos 1")
    node.configure(CONFIG + ENTRIES)
    for resource in (TAGGED, DPDK, REFUSED):
        node.wait_allocatable(resource, 1)
    yield addresses
    node.delete(*node.pods)
    node.configure(CONFIG)
    make_vfs(vm, NEAR, 0)
    vm.shell("""ip -n far link set enp2s0 netns 1 || true
        ip netns delete far; ip netns delete tenant; ip link set enp1s0 down""")


def test_a_function_hears_only_its_vlan_and_is_put_back_after_a_crash(vm, node, functions):
    vm.shell("""ip link set enp2s0 netns far up; ip -n far address add 192.0.2.9/24 dev enp2s0
        ip -n far link add link enp2s0 name v100 up type vlan id 100
        ip -n far address add 198.51.100.9/24 dev v100""")

    def in_pod(command):
        return vm.run(*f"ip netns exec tenant {command}".split(), check=False).returncode == 0

    before = settings(vm)
    for pod, resource in (("moved", TAGGED), ("dpdk", DPDK)):
        node.run_sandbox(pod, "/run/netns/tenant")
        node.admit(pod, resource)
    during = settings(vm)
    assert all(text in during[0] for text in (MAC, "vlan 100, qos 3", "max_tx_rate 100Mbps"))
    assert all(text in during[1] for text in (":bb ", "vlan 200, spoof checking off", "trust on"))
    assert MAC in vm.shell("ip -n tenant link show fast0")
    vm.wait(lambda: in_pod("busybox ping -c 1 -W 1 198.51.100.9"), timeout=60)
    assert not in_pod("busybox ping -c 1 -W 2 192.0.2.9")
    assert not in_pod("ip link set fast0 address 02:00:00:00:00:cc")

    node.run_sandbox("refused", "/run/netns/tenant")
    with pytest.raises(AdmissionError, match=r"cannot set vf\.minTxRate to 10"):
        node.admit("refused", REFUSED)
    node.delete("refused")
    node.run_sandbox("on-the-node", "/proc/self/ns/net")
    with pytest.raises(AdmissionError, match="without hostNetwork"):
        node.admit("on-the-node", REFUSED)
    assert settings(vm) == during

    node.kill_agent()
    node.delete("moved", "dpdk", "on-the-node")
    node.start_agent()
    vm.wait(lambda: vm.run("test", "-e", "/var/lib/hardpoint/attachments.json", check=False).returncode)
    assert settings(vm) == before
