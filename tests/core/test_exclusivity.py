"""A case for each rule of core/exclusivity.py. tests/model has them together, on real scans."""

from typing import NamedTuple

import pytest

from hardpoint.api.identity import DeviceFile, Hardware, HardwareId
from hardpoint.core.allocations import Allocation, Phase
from hardpoint.core.exclusivity import can_share, clash, has_one_holder, is_contested
from tests.core.support import ONE, TWO, Core, char, device

TTY, OTHER_TTY, BUS_NODE = char("188:0"), char("188:1"), char("189:1")
FUSE = char("10:229", shareable=True)
CONTROL = char("10:196", shareable=True, companion=True)  # as /dev/vfio/vfio
GROUP = char("240:0")
CARD, AUDIO = Hardware("pci", "0000:01:00.0"), Hardware("pci", "0000:01:00.1")


def replicas(prefix, count, *hardware):
    return [device(f"{prefix}{number}", *hardware) for number in range(count)]


def stick(id, tty):
    """One stick, under whichever numbers."""
    path = f"/dev/ttyUSB{tty.name[-1]}"
    return device(id, tty, files={path: DeviceFile(path, tty, HardwareId("0403:6001", "A", "1-1"), "tty")})


class Case(NamedTuple):
    at_grant: dict  # A pod gets the device a0 of the resource ONE.
    later: dict | None  # after an edit of the config
    kept_back: str  # IDs


CASES = {
    "other hardware is free": Case({ONE: [device("a0", TTY)], TWO: [device("b0", OTHER_TTY)]}, None, ""),
    "replicas are meant to share": Case({ONE: replicas("a", 3, TTY)}, None, ""),
    "a part of the holder's device": Case(
        {ONE: [device("a0", BUS_NODE, TTY), device("a1", TTY)]}, None, "a1"
    ),
    "the whole of the holder's part": Case(
        {ONE: [device("a0", TTY), device("a1", BUS_NODE, TTY)]}, None, "a1"
    ),
    "the whole, where the part is shareable": Case(
        {ONE: [device("a0", FUSE), device("a1", FUSE, TTY)]}, None, ""
    ),
    "another function of its IOMMU group": Case(
        {ONE: [device("a0", CARD, GROUP), device("a1", AUDIO, GROUP)]}, None, "a1"
    ),
    "devices that only meet in one file": Case(
        {ONE: [device("a0", TTY, GROUP), device("a1", OTHER_TTY, GROUP)]}, None, ""
    ),
    "a second name of a file with one user": Case(
        {ONE: replicas("a", 2, TTY), TWO: replicas("b", 2, TTY)}, None, "b0 b1"
    ),
    "a second name of a shareable file": Case(
        {ONE: [device("a0", FUSE)], TWO: [device("b0", FUSE)]}, None, ""
    ),
    "a second name that is exclusive": Case(
        {ONE: [device("a0", FUSE)], TWO: [device("b0", char(FUSE.name))]}, None, "b0"
    ),
    "a companion in two resources": Case(
        {ONE: [device("a0", TTY, CONTROL)], TWO: [device("b0", OTHER_TTY, CONTROL)]}, None, ""
    ),
    "a companion, when the holder's resource has gone": Case(
        {ONE: [device("a0", TTY, CONTROL)]}, {TWO: [device("b0", OTHER_TTY, CONTROL)]}, ""
    ),
    "a companion, when the holder's ID has gone": Case(
        {ONE: [device("a0", TTY, CONTROL)]}, {ONE: [device("a1", OTHER_TTY, CONTROL)]}, ""
    ),
    "what was shared at the grant stays shared": Case(
        {ONE: [device("a0", FUSE)], TWO: [device("b0", FUSE)]}, {TWO: [device("b0", FUSE)]}, ""
    ),
    "a renamed resource keeps a place for the holder": Case(
        {ONE: [device("a0", FUSE)]}, {TWO: replicas("b", 3, FUSE)}, "b0"
    ),
    "so does one whose IDs have changed": Case(
        {ONE: [device("a0", TTY)]}, {ONE: replicas("b", 2, TTY)}, "b0"
    ),
    "one place serves for all the holder's files": Case(
        {ONE: [device("a0", TTY, BUS_NODE)]}, {TWO: replicas("b", 2, TTY, BUS_NODE)}, "b0"
    ),
    "files that are apart now take a place each": Case(
        {ONE: [device("a0", TTY, OTHER_TTY)]}, {TWO: [device("b0", TTY), device("b1", OTHER_TTY)]}, "b0 b1"
    ),
    "the rarest file picks the place": Case(
        {ONE: [device("a0", FUSE, TTY)]},
        {TWO: [device("b0", FUSE, OTHER_TTY), device("b1", FUSE, TTY)]},
        "b1",
    ),
    "a scan finds the stick before its promise is followed": Case(
        {ONE: [stick("a0", TTY)]}, {TWO: [stick("b0", OTHER_TTY)]}, "b0"
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_what_a_holder_keeps_from_new_pods(case):
    core = Core(case.at_grant)
    core.hold((ONE, "a0"))
    if case.later:
        core.configure(case.later)
    assert {id for _, id in core.kept_back} == set(case.kept_back.split())


@pytest.mark.parametrize(("places", "kept_back"), [(3, {"b0", "b1"}), (1, {"b0"})])
def test_each_holder_takes_a_place_for_as_long_as_there_are_any(places, kept_back):
    core = Core({ONE: replicas("a", 2, FUSE)})
    core.hold((ONE, "a0"), (ONE, "a1"))
    core.configure({TWO: replicas("b", places, FUSE)})
    assert {id for _, id in core.kept_back} == kept_back


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        (FUSE, FUSE, True),
        (FUSE, TTY, False),
        (TTY, TTY, False),
        (CONTROL, TTY, True),
        (char("1:1", companion=True), FUSE, False),
    ],
)
def test_both_must_allow_sharing_unless_one_is_a_shared_companion(first, second, shared):
    assert can_share(first, second) == can_share(second, first) == shared


@pytest.mark.parametrize(
    ("listed", "one_holder"),
    [
        (device("a", FUSE), False),
        (device("a", FUSE, exclusive=True), True),
        (device("a", FUSE, TTY), True),
        (device("a", TTY, capacities={"memory": 4}), False),
        (device("a"), False),
    ],
)
def test_which_ids_have_one_holder_at_a_time(listed, one_holder):
    assert has_one_holder(listed) == one_holder


@pytest.mark.parametrize(
    ("resources", "contested"),
    [
        ({ONE: [device("a0", TTY), device("a1", OTHER_TTY)]}, False),
        ({ONE: replicas("a", 2, FUSE)}, False),
        ({ONE: replicas("a", 2, TTY)}, True),
        ({ONE: [device("a0", FUSE)], TWO: [device("b0", FUSE)]}, True),
    ],
)
def test_which_grants_need_a_look_at_other_holders(resources, contested):
    catalog = Core(resources).state.catalog
    assert is_contested(catalog.device(ONE, "a0"), catalog.offers[ONE], catalog) == contested


@pytest.mark.parametrize(
    ("first", "resource", "second", "clashes"),
    [
        ((TTY,), ONE, (TTY,), False),
        ((TTY,), ONE, (TTY, BUS_NODE), True),
        ((TTY,), TWO, (TTY,), True),
        ((TTY,), TWO, (OTHER_TTY,), False),
        ((FUSE,), TWO, (FUSE,), False),
    ],
)
def test_which_two_grants_must_be_of_one_pod(first, resource, second, clashes):
    one = Allocation(ONE, "a", "device-plugin", Phase.GRANTED, hardware=first)
    other = Allocation(resource, "b", "device-plugin", Phase.GRANTED, hardware=second)
    assert clash(one, other) == clash(other, one) == clashes
