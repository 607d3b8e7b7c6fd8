import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hardpoint import Device, Grant, Provider, Resource, Scan
from hardpoint.api.conditions import Condition, Kind
from hardpoint.clients.proto.deviceplugin_pb2 import ListAndWatchResponse
from hardpoint.core.catalog import LOST_SECONDS, MAX_LOST, History
from hardpoint.core.limits import list_bytes

NAME = "example.com/thing"


def listing(*ids):
    return Scan([Resource(NAME, [Device(id, Grant.of(f"/dev/{id}")) for id in ids])])


def after(history, scan, now, held="", holders_known=True):
    return history.with_scan(scan, now).without_expired({(NAME, id) for id in held}, holders_known, now)


def health(history):
    return {id: offer.condition(id).schedulable for offer in history.offers for id in offer.devices}


@pytest.fixture
def history():
    return after(History("thing", Provider()), listing("a", "b"), 0)


def test_a_lost_device_stays_unhealthy_for_ten_minutes_and_can_return(history):
    history = after(history, listing("a"), 1)
    lost = Condition(Kind.LOST, "NotFound", "lost: /dev/b is no longer found")
    assert history.offers[0].condition("b") == lost
    assert after(history, listing("a"), LOST_SECONDS) == history
    assert health(history) == {"a": True, "b": False}
    history = after(history, listing("a"), LOST_SECONDS + 1)
    assert health(history) == {"a": True}
    history = after(history, listing("a", "b"), LOST_SECONDS + 2)
    assert health(history) == {"a": True, "b": True}


@pytest.mark.parametrize(("held", "known", "kept"), [("b", True, "b"), ("", False, "ab"), ("", True, "")])
def test_after_that_it_stays_while_held_or_while_holders_are_unknown(history, held, known, kept):
    history = after(history, Scan(), 1)
    history = after(history, Scan(), LOST_SECONDS * 9, held, known)
    assert health(history) == dict.fromkeys(kept, False)
    assert bool(history.offers) == bool(kept)


def test_lost_devices_are_capped_and_held_ones_are_kept_first(history):
    history = after(history, listing(*map(str, range(MAX_LOST + 5))), 1, held="a", holders_known=False)
    history = after(history, listing(), 2, held="a", holders_known=False)
    assert len(health(history)) == MAX_LOST
    assert "a" in health(history)


def test_a_device_that_its_provider_leaves_out_on_purpose_is_withdrawn_and_not_lost(history):
    history = after(history, Scan(listing("a").resources, withdrawn={"b": "the node needs it"}), 1)
    assert history.offers[0].conditions == {"b": Condition(Kind.WITHDRAWN, "NotOffered", "the node needs it")}


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (Resource("no-domain", []), "resource name"),
        (Resource("a.b/c", [Device("x" * 64)]), "63"),
        (Resource("a.b/c", [Device("x"), Device("x")]), "twice"),
        (Resource("a.b/c", [Device(f"{n:063}") for n in range(60_000)]), "4 MiB"),
    ],
)
def test_a_resource_that_breaks_a_limit_is_refused_alone(history, bad, words):
    history = after(history, Scan([*listing("a", "b").resources, bad]), 1)
    assert health(history) == {"a": True, "b": True}
    assert words in history.warnings[0].message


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
