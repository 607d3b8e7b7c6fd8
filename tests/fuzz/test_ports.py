"""A claim's PortConfig and the `pci` section: taken, or refused in one line."""

import contextlib

from hypothesis import given
from hypothesis import strategies as st

from hardpoint import Device
from hardpoint._util.errors import ConfigError
from hardpoint.config import Source
from hardpoint.providers import installed
from tests.fuzz.support import each_value_replaced, fuzz, mistyped
from tests.support import load

PCI = """
pci:
  - name: example.com/fast
    mode: exclusive
    selectors:
      - vendors: ["8086"]
        devices: ["10ca"]
        classes: ["02"]
        drivers: [igbvf]
        pciAddresses: ["3b:02.0"]
        pfNames: ["enp1s0#0,2-7"]
        rootDevices: ["0000:3b:00.0#1"]
        isRdma: false
    network:
      mtu: 9000
      routes: [{dst: 10.9.0.0/16, gw: 192.0.2.254}]
      bond:
        mode: active-backup
      sysctls:
        net.ipv4.conf.IFNAME.force_igmp_version: 2
      ethtool:
        rings:
          rx: 4096
        coalesce:
          adaptiveRx: false
        features:
          gro: false
    claimsMaySet: [name, mtu, vlan, keep, addresses, routes, sysctls, ethtool, bond, vf]
    vf:
      mac: "02:00:00:00:00:01"
      vlan: 100
      qos: 3
      maxTxRate: 1000
    env:
      UCX_TLS: rc
  - name: example.com/children
    mode: macvlan
    count: 8
    selectors:
      - pciAddresses: ["3c:00.0"]
"""
PROVIDER = load(PCI).providers["pci/example.com/fast"]
WORDS = ["192.0.2.7/24", "192.0.2.254", "::/0", "2001:db8::1/64", "fe80::1%eth0/64", "feed0", "9000", "\0"]
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=20) | st.sampled_from(WORDS)
)
KEYS = st.sampled_from(
    [
        *("name", "mtu", "vlan", "keep", "addresses", "routes", "dst", "gw", "ipam", ""),
        *("sysctls", "net.core.somaxconn", "ethtool", "rings", "rx", "features", "gro", "bond", "mode"),
        *("vf", "mac", "qos", "trust", "minTxRate", "maxTxRate"),
    ]
)
VALUES = st.recursive(SCALARS, lambda it: st.lists(it, max_size=3) | st.dictionaries(KEYS, it, max_size=3))


@contextlib.contextmanager
def taken_or_refused(kind):
    try:
        yield
    except kind as error:
        assert 0 < len(str(error)) < 1000


@fuzz
@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_a_port_config(keys):
    parameters = {"apiVersion": "dra.hardpoint/v1", "kind": "PortConfig", **keys}
    with taken_or_refused(ValueError):
        PROVIDER.check_parameters([Device("0000:3b:02.0", parameters=(parameters,))])


@fuzz
@given(mistyped(PCI))
def test_a_mistyped_pci_section(content):
    with taken_or_refused(ConfigError):
        Source(installed, "config.yaml", {}, {}).load(content)


def test_every_oddity_in_every_selector():
    for content in each_value_replaced(PCI):
        with taken_or_refused(ConfigError):
            Source(installed, "config.yaml", {}, {}).load(content)
