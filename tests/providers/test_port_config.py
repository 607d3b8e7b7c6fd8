"""A claim's parameters for Onload's ports. tests/cluster has them on real links."""

import contextlib

import pytest
from msgspec.structs import replace

from hardpoint import Device
from hardpoint.testing import simulate
from tests.support import load, scan

CONFIG = """
onload:
  mode: exclusive
  api: dra
  network: {name: pool0, vlan: 7}
  claimsMaySet: [name, mtu, addresses]
  pools: [{name: fixed, ports: [ens1f1], addressAnnotation: false}]
"""
HEAD = {"apiVersion": "dra.hardpoint/v1", "kind": "PortConfig"}


@pytest.fixture
def resources(host):
    return {each.name: each for each in scan(simulate(host.root, "onload"), CONFIG, "onload").resources}


def claimed(resource, *parameters):
    return replace(resource.devices[0], parameters=parameters)


def test_the_claim_wins_over_the_class_and_that_over_the_pool(resources):
    ports = resources["solarflare/smartNIC"]

    def name(*parameters):
        return ports.grant([claimed(ports, *parameters)]).env["NETDEVICE_SOLARFLARE_SMARTNIC"]

    of_class = HEAD | {"name": "class0", "vlan": "8"}
    assert [name(), name(of_class), name(of_class, HEAD | {"name": "x"})] == ["pool0.7", "class0.8", "x.8"]


@pytest.mark.parametrize(
    ("parameters", "key"),
    [
        (None, "apiVersion"),
        (HEAD | {"kind": "portconfig"}, "kind"),
        (HEAD | {"MTU": 9000}, "MTU"),
        (HEAD | {"vlan": 4095}, "vlan"),
        (HEAD | {"ipam": {"type": "static"}}, "ipam"),
        (HEAD | {"addresses": "192.0.2.7/24"}, "addresses"),
        (HEAD | {"addresses": ["192.0.2.7"]}, "addresses"),
        (HEAD | {"routes": [{"dst": "10.0.0.0/8", "gw": "::1"}]}, "gw"),
        (HEAD | {"name": "fourteen-chars"}, "name"),  # with the pool's VLAN
    ],
)
def test_bad_parameters_are_refused_by_their_key(resources, parameters, key):
    with pytest.raises(ValueError, match=key):
        load(CONFIG).providers["onload"].check_parameters(
            [claimed(resources["solarflare/smartNIC"], parameters)]
        )


def test_what_two_ports_cannot_share_and_what_a_pool_forbids(resources):
    check, addresses = load(CONFIG).providers["onload"].check_parameters, {"addresses": ["192.0.2.7/24"]}
    check([claimed(each, HEAD | {"mtu": 9000}) for each in resources.values()])
    for keys in {"name": "feed0"}, addresses:
        with pytest.raises(ValueError, match=f"{min(keys)}: two ports"):
            (port,) = resources["solarflare/smartNIC"].devices
            check([replace(port, id=name, parameters=(HEAD | keys,)) for name in "ab"])
    with pytest.raises(ValueError, match="solarflare/fixed lets no pod choose"):
        check([claimed(resources["solarflare/fixed"], HEAD | addresses)])


IPAM = "ipam: {type: host-local}"
ADDRESSES = {"addresses": ["192.0.2.7/24"]}
ROUTES = {"routes": [{"dst": "239.0.0.0/8"}]}


@pytest.mark.parametrize("section", ["onload: {%s}", "pci: [{name: a, selectors: [{drivers: [sfc]}], %s}]"])
@pytest.mark.parametrize(
    ("settings", "of_class", "of_claim", "refused"),
    [
        ("", {}, {"name": "a", "mtu": 1500, "keep": False, **ADDRESSES, **ROUTES}, None),
        ("", {}, {"keep": True}, "keep"),
        ("", {}, {"vlan": 5}, "vlan"),
        ("", {}, {"bond": {}}, "bond"),
        ("", {}, {"sysctls": {"net.core.somaxconn": 9}}, "sysctls"),
        ("", {}, {"ethtool": {"rings": {"rx": 64}}}, "ethtool"),
        ("", {}, {"mtu": 9000}, "mtu"),
        ("network: {mtu: 9000}", {}, {"mtu": 4000}, None),
        ("network: {mtu: 1400}", {}, {"mtu": 1500}, "mtu"),
        ("network: {name: a, vlan: 5}", {}, {"name": "a", "vlan": 5}, None),
        ("network: {name: a}", {}, {"name": "b"}, "name"),
        (f"network: {{{IPAM}}}", {}, ADDRESSES, "addresses"),
        (f"network: {{{IPAM}}}", {}, {"addresses": []}, "addresses"),
        ("network: {keep: true}", {}, ADDRESSES, "addresses"),
        ("network: {keep: true}", {}, {"keep": False}, "keep"),
        ("network: {routes: [{dst: 10.0.0.0/8}]}", {}, ROUTES, "routes"),
        (f"network: {{{IPAM}}}, claimsMaySet: [addresses, vlan]", {}, {"vlan": 5, **ADDRESSES}, None),
        ("claimsMaySet: [vlan]", {}, {"name": "a"}, "name"),
        ("claimsMaySet: []", {"keep": True, "vlan": 5, "mtu": 9000, **ADDRESSES}, {}, None),
        ("", {"mtu": 9000}, {"mtu": 4000}, None),
        ("", ADDRESSES, {"addresses": ["192.0.2.8/24"]}, "addresses"),
    ],
)
def test_a_tenant_chooses_only_what_the_operator_has_left_open(
    section, settings, of_class, of_claim, refused
):
    providers = load(section % f"mode: exclusive, {settings}").providers
    (provider,) = (found for found in providers.values() if getattr(found, "mode", "") == "exclusive")
    device = Device("0000:3b:00.0", parameters=(HEAD | of_class, HEAD | of_claim), class_parameters=1)
    refusal = pytest.raises(ValueError, match=f"^{refused}: .* add {refused} to claimsMaySet")
    with refusal if refused else contextlib.nullcontext():
        provider.check_parameters([device])
