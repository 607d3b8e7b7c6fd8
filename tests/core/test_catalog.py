import pytest
from hardpoint.inventory.ledger import LOST_SECONDS, MAX_LOST, Ledger
from hypothesis import given, settings
from hypothesis import strategies as st

from hardpoint import Device, Grant, Held, Provider, Resource, Scan
from hardpoint.api.conditions import Condition, Kind
from hardpoint.clients.proto.deviceplugin_pb2 import ListAndWatchResponse
from hardpoint.core.limits import list_bytes

NAME = "example.com/thing"
FREE = Held(known=True)


def listing(*ids):
    return Scan([Resource(NAME, [Device(id, Grant.of(f"/dev/{id}")) for id in ids])])


def health(ledger):
    return {id: offer.condition(id).schedulable for offer in ledger.offers() for id in offer.devices}


@pytest.fixture
def ledger():
    made = Ledger("thing", Provider())
    made.record(listing("a", "b"), FREE, 0)
    return made


def test_a_lost_device_stays_unhealthy_for_ten_minutes_and_can_return(ledger):
    ledger.record(listing("a"), FREE, 1)
    assert ledger.offers()[0].condition("b") == Condition(
        Kind.LOST, "NotFound", "lost: /dev/b is no longer found"
    )
    assert not ledger.record(listing("a"), FREE, LOST_SECONDS)
    assert health(ledger) == {"a": True, "b": False}
    assert ledger.record(listing("a"), FREE, LOST_SECONDS + 1)
    assert health(ledger) == {"a": True}
    ledger.record(listing("a", "b"), FREE, LOST_SECONDS + 2)
    assert health(ledger) == {"a": True, "b": True}


@pytest.mark.parametrize(
    ("held", "kept"), [(Held(frozenset({(NAME, "b")}), True), "b"), (Held(), "ab"), (FREE, "")]
)
def test_after_that_it_stays_while_held_or_while_holders_are_unknown(ledger, held, kept):
    ledger.record(Scan(), FREE, 1)
    ledger.record(Scan(), held, LOST_SECONDS * 9)
    assert health(ledger) == dict.fromkeys(kept, False)
    assert bool(ledger.offers()) == bool(kept)


def test_lost_devices_are_capped_and_held_ones_are_kept_first(ledger):
    held = Held(frozenset({(NAME, "a")}))
    ledger.record(listing(*map(str, range(MAX_LOST + 5))), held, 1)
    ledger.record(listing(), held, 2)
    assert len(health(ledger)) == MAX_LOST
    assert "a" in health(ledger)


def test_a_device_that_its_provider_leaves_out_on_purpose_is_withdrawn_and_not_lost(ledger):
    ledger.record(Scan(listing("a").resources, withdrawn={"b": "the node needs it"}), FREE, 1)
    assert ledger.offers()[0].conditions == {
        "b": Condition(Kind.WITHDRAWN, "NotOffered", "the node needs it")
    }


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (Resource("no-domain", []), "resource name"),
        (Resource("a.b/c", [Device("x" * 64)]), "63"),
        (Resource("a.b/c", [Device("x"), Device("x")]), "twice"),
        (Resource("a.b/c", [Device(f"{n:063}") for n in range(60_000)]), "4 MiB"),
    ],
)
def test_a_resource_that_breaks_a_limit_is_refused_alone(ledger, bad, words):
    ledger.record(Scan([*listing("a", "b").resources, bad]), FREE, 1)
    assert health(ledger) == {"a": True, "b": True}
    assert words in ledger.warnings[0]


@settings(derandomize=True, deadline=None)
@given(
    st.lists(
        st.builds(Device, st.text("ab", min_size=1, max_size=63), numa_node=st.none() | st.integers(0, 999))
    )
)
def test_the_size_of_a_list_is_never_underestimated(devices):
    message = ListAndWatchResponse()
    for device in devices:
        entry = message.devices.add(ID=device.id, health="Unhealthy")
        if device.numa_node is not None:
            entry.topology.nodes.add(ID=device.numa_node)
    assert list_bytes(devices) == message.ByteSize()
