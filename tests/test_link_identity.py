"""Which link is the recorded one. Real links are in cluster/test_port_moves.py and kernel/test_ports.py."""

import pytest
from msgspec.structs import replace

from hardpoint.linux.netdev import Interface
from hardpoint.ports.identity import among, in_pod
from hardpoint.ports.links import Link
from hardpoint.ports.record import Origin, load
from tests.released.files import released

ADDRESS = "0000:3b:00.0"
PORT = Link(4, "ens1f0", "aa", "aa", ADDRESS, 1500, "", up=True, running=True, master=None)
TWIN = PORT._replace(ifindex=5, name="ens1f0d1", mac="bb", permanent_mac="bb")
VLAN = PORT._replace(ifindex=2, permanent_mac="", pci_address="")
MAULED = PORT._replace(ifindex=9, name="ens1f0d1", mac="bb")
NEW_MAC = MAULED._replace(permanent_mac="cc")

(RELEASED,) = released("attachments.json")["records"].values()
OLD = replace(
    load(RELEASED["attachment"]["saved"]), mac="aa", permanent_mac="aa", pci_address=ADDRESS, index=4
)
ALONE = replace(OLD, origin=Origin(1, alone=True, dev_port=0, port_name="", others=()))
PAIRED = replace(OLD, origin=Origin(1, alone=False, dev_port=0, port_name="", others=(5,)))
TWIN_WAS_AWAY = replace(OLD, origin=replace(PAIRED.origin, others=()))


def on_node(saved, *links, dev_port=0, one_away=False, virtual=False, rebound=False):
    shown = [(Interface(each.name, dev_port=dev_port), each) for each in links]
    return among(shown, saved, len(links) == 1 and not one_away, virtual, binding=2 if rebound else 1)


@pytest.mark.parametrize("saved", [OLD, PAIRED, TWIN_WAS_AWAY])
@pytest.mark.parametrize("address", [ADDRESS, ""])  # an old kernel gives none
def test_a_twin_never_passes_whatever_the_pod_did(saved, address):
    saved = replace(saved, pci_address=address)
    assert on_node(saved, TWIN) is None
    assert on_node(saved, TWIN._replace(name="ens1f0", mac="aa")) is None
    assert on_node(saved, TWIN, MAULED) == MAULED
    assert in_pod([VLAN, TWIN, MAULED], saved) == MAULED
    assert in_pod([VLAN], saved) is None


def test_twins_with_one_permanent_mac_are_told_apart_by_index_or_port():
    clone = TWIN._replace(permanent_mac="aa")
    assert on_node(PAIRED, clone) is None
    assert on_node(TWIN_WAS_AWAY, clone, dev_port=1) is None
    assert on_node(TWIN_WAS_AWAY, clone._replace(port_name="p1")) is None


def test_a_new_permanent_mac_passes_only_where_no_other_link_could_be_meant():
    assert in_pod([VLAN, NEW_MAC], ALONE) == in_pod([NEW_MAC], OLD) == NEW_MAC
    assert in_pod([NEW_MAC], PAIRED) is None
    assert on_node(ALONE, NEW_MAC) == NEW_MAC
    assert on_node(ALONE, TWIN, one_away=True) is None  # the function has gained an interface
    assert on_node(ALONE, NEW_MAC, rebound=True) is None  # another card in that slot
    for saved, proved in ((ALONE, NEW_MAC), (OLD, NEW_MAC), (PAIRED, None)):
        assert on_node(saved, NEW_MAC, virtual=True, rebound=True) == proved
    assert on_node(OLD, NEW_MAC) is None
    assert on_node(OLD, same := NEW_MAC._replace(ifindex=4)) == same


def test_a_link_with_no_permanent_mac_is_told_from_its_vlan():
    plain = VLAN._replace(ifindex=4)
    assert in_pod([VLAN, plain], replace(OLD, pci_address="", permanent_mac="")) == plain


def test_a_record_of_the_release_asks_for_no_setting_that_it_did_not_save():
    assert (OLD.altnames, OLD.flags, OLD.addr_gen_mode) == (None,) * 3
    assert not (OLD.settings or OLD.driver_settings or OLD.ipv4_conf or OLD.sysctls or OLD.programs)
