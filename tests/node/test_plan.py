import json

import jsonpatch
import pytest

from hardpoint import Device, NodeFacts, Provider, Resource
from hardpoint.controllers.node.facts import PUBLISHED, plan, taint_removal, why_taint_stays
from hardpoint.core.snapshot import Offer, Snapshot

EPC = "sgx.intel.com/epc"
FACTS = NodeFacts({EPC: 4096000}, {"a.b/label": "true"}, {"note": ""})
RECORD = json.dumps(
    {"annotations": ["note"], "capacity": [EPC], "labels": ["a.b/label"]}, separators=(",", ":")
)


def node(capacity=None, labels=None, **annotations):
    metadata = {"resourceVersion": "7", "labels": labels, "annotations": annotations}
    return {"metadata": metadata, "status": {"capacity": capacity, "allocatable": capacity}}


def published(epc="4096k", **annotations):
    return node({EPC: epc}, {"a.b/label": "true"}, note="", **{PUBLISHED: RECORD} | annotations)


def test_facts_and_the_list_of_them_go_in_one_guarded_patch():
    assert plan(node(), FACTS).patch == {
        "metadata": {
            "resourceVersion": "7",
            "labels": {"a.b/label": "true"},
            "annotations": {"note": "", PUBLISHED: RECORD},
        },
        "status": {"capacity": {EPC: "4096000"}, "allocatable": {EPC: "4096000"}},
    }


def test_nothing_is_written_when_values_are_equal():
    assert plan(published(), FACTS).patch is None
    assert plan(node({EPC: "1"}), NodeFacts()).patch is None


@pytest.mark.parametrize("drifted", [published("0"), published("5"), node({EPC: "0"})])
def test_drift_is_repaired(drifted):
    assert plan(drifted, FACTS).patch["status"]["capacity"] == {EPC: "4096000"}


@pytest.mark.parametrize(
    "theirs",
    [
        node({EPC: "1"}),
        node({EPC: "4096k"}),
        node(**{"nfd.node.kubernetes.io/extended-resources": f"x,{EPC}"}),
    ],
)
def test_another_programs_key_is_never_claimed(theirs):
    assert plan(theirs, NodeFacts({EPC: 4096000})) == (None, frozenset(), {("capacity", EPC)})


def test_a_key_that_nfd_takes_over_is_given_up_and_not_removed():
    patch = plan(published("1", **{"nfd.node.kubernetes.io/extended-resources": EPC}), FACTS).patch
    assert "status" not in patch
    assert EPC not in patch["metadata"]["annotations"][PUBLISHED]


def test_only_its_own_keys_are_withdrawn_and_only_when_every_provider_has_answered():
    mixed = published(theirs="x")
    assert plan(mixed, NodeFacts(), withdraw=False).patch is None
    patch = plan(mixed, NodeFacts()).patch
    assert patch["metadata"]["annotations"] == {"note": None, PUBLISHED: None}
    assert (patch["metadata"]["labels"], patch["status"]["capacity"]) == ({"a.b/label": None}, {EPC: None})


def test_a_spoilt_list_is_restored_from_memory():
    owned = plan(published(), FACTS).owned
    patch = plan(published(**{PUBLISHED: "junk"}), FACTS, remembered=owned).patch
    assert patch["metadata"]["annotations"] == {PUBLISHED: RECORD}


def test_only_the_startup_taint_is_removed():
    taints = [
        {"key": "ours", "effect": "NoSchedule"},
        {"key": "theirs"},
        {"key": "ours", "effect": "NoExecute"},
    ]
    tainted = {"spec": {"taints": taints}}
    assert jsonpatch.apply_patch(tainted, taint_removal(tainted, "ours")) == {
        "spec": {"taints": [{"key": "theirs"}]}
    }
    assert taint_removal({"spec": {}}, "ours") == []


@pytest.mark.parametrize(
    ("allocatable", "changes", "api", "sliced", "waits"),
    [
        ({"a.b/c": "2"}, {}, "device-plugin", False, False),
        ({"a.b/c": "1"}, {}, "device-plugin", False, True),
        ({"a.b/c": "2"}, {"devices": []}, "device-plugin", False, True),
        ({"a.b/c": "2"}, {"unusable": "no pool"}, "device-plugin", False, True),
        ({"a.b/c": "2", "hugepages-1Gi": "0"}, {"needs": {"hugepages-1Gi": 1}}, "device-plugin", False, True),
        (
            {"a.b/c": "2", "hugepages-1Gi": "1Gi"},
            {"needs": {"hugepages-1Gi": 1}},
            "device-plugin",
            False,
            False,
        ),
        ({}, {}, "dra", False, True),
        ({}, {}, "dra", True, False),
    ],
)
def test_what_the_taint_waits_for(allocatable, changes, api, sliced, waits):
    resource = Resource(**{"name": "a.b/c", "devices": [Device("x"), Device("y")]} | changes)
    snapshot = Snapshot({"a.b/c": Offer(resource, api, "key", Provider())})
    assert bool(why_taint_stays(node(allocatable), snapshot, {"a.b/c": 2}, sliced)) == waits
