"""Each rule has a day that needs it. The oracle passes that day, and finds the fault with the rule off."""

from collections.abc import Callable
from typing import NamedTuple

import pytest

from hardpoint.core.cordons import Cordons
from hardpoint.core.listings import build_listings
from hardpoint.kubelet.grant_files import _link_targets
from tests.model.machine import Entry, Machine
from tests.model.node import DRA, PLUGIN

APIS = PLUGIN, DRA


def _links_of_scanned_devices(resource, present, _, links):
    return _link_targets(resource, present, [], links)


def _listings_of_the_config(*arguments):
    return {name: listing for name, listing in build_listings(*arguments).items() if not listing.retained}


# By rule: what to patch, and with what, to switch it off.
RULES = {
    "a path is granted as its hardware": {
        "api.file_finder.FileFinder._as_usb_file": lambda _, file, *__: file
    },
    "a link or a spec has a witness": {
        "kubelet.grant_files.link_target": lambda file: file.path,
        "kubelet.grant_files._witness_mounts": lambda *_: [],
    },
    "the wrong hardware stops a container": {"core.derive.wrong_hardware": lambda _: ()},
    "a container shows its claim's files": {"core.state.State.containers_with_witness": lambda *_: set()},
    "twins go by their ports": {"core.promises.Promise.in_last_port": lambda _, hardware: hardware},
    "a stick is one pod's at a time": {"core.apply.sticks_in_plugs": lambda *_: {}},
    "a holder keeps its links": {"kubelet.grant_files._link_targets": _links_of_scanned_devices},
    "CRI-O gets CDI names": {"tests.model.agent.runs_cri_o": lambda _: False},
    "a new kubelet finds held devices healthy": {"core.listings._awaits_admission": lambda *_: False},
    "a held resource stays listed": {"core.derive.build_listings": _listings_of_the_config},
    "a second name stays listed": {"core.derive.needs_pre_start": lambda *_: False},
    "cordons are stored": {"core.cordons.Cordons.restored": lambda _: Cordons()},
    "a holder keeps its hardware from others": {
        "core.offers._withheld": lambda *_: {},
        "core.offers._still_running": lambda *_: {},
        "core.grants.is_in_the_way": lambda *_: False,
        "providers.files.units.Holders.held_hardware": lambda _: [],
    },
}


class Day(NamedTuple):
    rule: str
    fault: str  # what the oracle says without the rule
    steps: Callable  # of the API
    apis: tuple = APIS
    runtime: str = "containerd"


def held(entry, stick="a", name="one", privileged=False):
    """The config's last entry is the new one."""
    return [
        ("edit_entry", name, entry),
        ("plug_or_unplug", stick),
        ("start_pod", -1, 0, None, False, privileged),
    ]


def printer_and_zigbee(api):
    return held(Entry("first", 1, api)) + held(Entry("zigbee", 1, api), "zigbee", "two")


def two_sticks(api):
    return held(Entry("serial", 1, api)) + held(Entry("zigbee", 1, api), "zigbee", "two")


def more_pods_after(spelling, *upset):
    """An entry among the upset's arguments gets the day's API."""

    def steps(api):
        step = [word._replace(api=api) if isinstance(word, Entry) else word for word in upset]
        return [*held(Entry(spelling, 1, api)), step, *(("start_pod", entry) for entry in (0, 0, 1, 1))]

    return Day("a holder keeps its hardware from others", "two holders", steps)


RESTART, RESTART_OTHER = ("restart_container", 0), ("restart_container", 1)
DAYS = {
    "a hub reset under a path": Day(
        "a path is granted as its hardware",
        "starts with other hardware",
        lambda api: [*printer_and_zigbee(api), ("reset_hub", "unseen", "restarts"), RESTART],
    ),
    "a hub reset under running containers": Day(
        "the wrong hardware stops a container",
        "reaches other hardware",
        lambda api: [*two_sticks(api), ("reset_hub",)],
    ),
    "a hub reset under a pod that was force-deleted as it started": Day(
        "a container shows its claim's files",
        "reaches other hardware",
        lambda api: [
            *[("edit_entry", "one", Entry("glob", 1, api)), ("plug_or_unplug", "a")],
            ("start_pod", 0, 0, None, False, False, "is force-deleted"),
            *[("plug_or_unplug", "b"), ("reset_hub",)],
        ],
        [DRA],
    ),
    "a hub reset under an init container": Day(
        "the wrong hardware stops a container",
        "reaches other hardware",
        lambda api: [
            *[("edit_entry", "one", Entry("glob", 1, api)), ("plug_or_unplug", "a")],
            ("start_pod", 0, 0, None, False, False, "initialises"),
            *[("plug_or_unplug", "b"), ("reset_hub",)],
        ],
    ),
    "a hub reset under a container that has both sticks": Day(
        "the wrong hardware stops a container",
        "reaches other hardware",
        lambda api: [("plug_or_unplug", "b"), *held(Entry("pair", 1, api)), ("reset_hub",)],
    ),
    "a hub reset under a mount": Day(
        "a path is granted as its hardware",
        "starts without its stick",
        lambda api: [
            *held(Entry("mount", 1, api), privileged=True),
            *[("plug_or_unplug", "b"), ("reset_hub",), RESTART],
        ],
    ),
    # A kubelet that has restarted since makes no call before a start.
    "a hub reset with no agent": Day(
        "a link or a spec has a witness",
        "starts with other hardware",
        lambda api: [
            *two_sticks(api),
            *[
                ("stop_agent",),
                ("restart_kubelet",),
                ("reset_hub",),
                RESTART,
                RESTART_OTHER,
                ("start_agent",),
            ],
        ],
    ),
    "a hub reset beside a twin": Day(
        "twins go by their ports",
        "other hardware",
        lambda api: [
            *held(Entry("nodes", 1, api)),
            ("stop_agent",),
            ("plug_or_unplug", "twin"),
            ("reset_hub",),
            ("start_agent",),
        ],
    ),
    "a stick that is moved to the port of a twin that has gone": Day(
        "a stick is one pod's at a time",
        "have one stick",
        lambda api: [
            *held(Entry("nodes", 1, api)),
            *[("plug_or_unplug", "twin"), ("plug_or_unplug", "a"), ("start_pod",), ("replug", 0, 0)],
            *[RESTART_OTHER, RESTART],
        ],
    ),
    "a stick that is granted while its held twin is away": Day(
        "a stick is one pod's at a time",
        "other hardware|have one stick",
        lambda api: [
            *[
                ("edit_entry", "one", Entry("nodes", 1, api)),
                ("plug_or_unplug", "a"),
                ("plug_or_unplug", "twin"),
            ],
            *[("start_pod",), ("plug_or_unplug", "twin"), ("start_pod",), ("plug_or_unplug", "a")],
            *[("plug_or_unplug", "twin", 1), ("plug_or_unplug", "a"), RESTART, RESTART_OTHER],
        ],
    ),
    "a stick that is moved to a port that another pod holds": Day(
        "a stick is one pod's at a time",
        "have one stick",
        lambda api: [
            *held(Entry("port", 1, api), "b"),
            *held(Entry("serial", 1, api), "a", "two"),
            *[("plug_or_unplug", "b"), ("replug", 0, 0), RESTART_OTHER, RESTART],
        ],
    ),
    "an edit of mountPath, and a replug": Day(
        "a holder keeps its links",
        "does not start",
        lambda api: [
            *held(Entry("nodes", mount="x")),
            ("edit_mount_path", 0, "y"),
            ("replug", 0, 4),
            RESTART,
        ],
        [PLUGIN],
    ),
    "a privileged container on CRI-O": Day(
        "CRI-O gets CDI names",
        "already exists on the host",
        lambda api: held(Entry("nodes"), privileged=True),
        [PLUGIN],
        "cri-o",
    ),
    "a missing stick on CRI-O": Day(
        "CRI-O gets CDI names",
        "starts without its stick",
        lambda api: [
            *held(Entry("nodes")),
            ("stop_agent",),
            ("restart_kubelet",),
            ("plug_or_unplug", "a"),
            RESTART,
        ],
        [PLUGIN],
        "cri-o",
    ),
    "a cordon and a kubelet restart": Day(
        "a new kubelet finds held devices healthy",
        "the kubelet killed",
        lambda api: [*held(Entry("nodes")), RESTART, ("cordon", 0), ("restart_kubelet", 40)],
        [PLUGIN],
    ),
    "a rename and a kubelet restart": Day(
        "a held resource stays listed",
        "the kubelet killed",
        lambda api: [*held(Entry("nodes")), RESTART, ("rename_entry", "one", "two"), ("restart_kubelet",)],
        [PLUGIN],
    ),
    "one container with two names": Day(
        "a second name stays listed",
        "what was offered is refused",
        lambda api: [
            *[("edit_entry", "one", Entry("glob")), ("edit_entry", "two", Entry("nodes", mount="x"))],
            *[("plug_or_unplug", "a"), ("start_pod", 0, 0, 1), RESTART],
        ],
        [PLUGIN],
    ),
    "a cordon and a new agent": Day(
        "cordons are stored",
        "a cordoned stick went to a new pod",
        lambda api: [
            *[("edit_entry", "one", Entry("glob", 1, api)), ("plug_or_unplug", "a"), ("cordon", 0)],
            *[("restart_agent",), ("start_pod",), ("uncordon",), ("start_pod",)],
        ],
    ),
    "a twin": more_pods_after("nodes", "plug_or_unplug", "twin"),
    "a second dongle": more_pods_after("bundle", "plug_or_unplug", "b"),
    "a rename": more_pods_after("glob", "rename_entry", "one", "two"),
    "another spelling": more_pods_after("glob", "edit_entry", "one", Entry("by-id")),
    "a second entry": more_pods_after("glob", "edit_entry", "two", Entry("nodes")),
    "a force deletion": more_pods_after("glob", "force_delete_pod"),
    "a force-deleted pod whose claim is unprepared while it runs": Day(
        "a holder keeps its hardware from others",
        "two holders",
        lambda api: [
            *held(Entry("glob", 1, api)),
            ("force_delete_pod",),
            ("unprepare_deleted",),
            ("start_pod",),
        ],
        [DRA],
    ),
    "a force deletion after the claims' records were lost": Day(
        "a holder keeps its hardware from others",
        "two holders",
        lambda api: [
            *held(Entry("glob", 1, api)),
            ("truncate_claims", True),
            ("force_delete_pod",),
            ("start_pod",),
        ],
        [DRA],
    ),
}
each_day = pytest.mark.parametrize(
    ("day", "api"),
    [pytest.param(day, api, id=f"{name}, {api}") for name, day in DAYS.items() for api in day.apis],
)


def test_an_init_container_that_no_agent_knows_of_does_not_start_with_another_stick():
    with Machine() as machine:
        machine.do("edit_entry", "one", Entry("glob"))
        for stick in ("a", "b"):
            machine.do("plug_or_unplug", stick)
        machine.do("start_pod", 0, 0, None, False, False, "initialises")
        node = machine.node
        (pod,) = node.pods.values()
        node.stop_container(pod)
        node.stop_agent(killed=True)
        (machine.root / "state/hardware.json").unlink()
        node.start_agent(machine.providers())
        node.settle(8)
        node.start_container(pod)
        assert not pod.files and "create the pod again" in pod.why_waiting


def test_a_stale_container_is_not_restarted_while_a_new_kubelet_does_not_list_its_lost_claim():
    with Machine() as machine:
        machine.do("edit_entry", "one", Entry("serial", 1, PLUGIN, "restart"))
        machine.do("edit_entry", "two", Entry("zigbee", 1, DRA, "restart"))
        for stick in ("a", "zigbee"):
            machine.do("plug_or_unplug", stick)
        machine.do("start_pod", 0, 0, 1)
        (pod,) = machine.node.pods.values()
        assert len(pod.requests) == 2
        machine.do("plug_or_unplug", "zigbee")
        machine.do("replug", 0)
        for order in range(8):
            machine.do("restart_kubelet", 40, order=order)
    assert not machine.oracle.counts["restarts"]


def live(day, api):
    with Machine(day.runtime) as machine:
        for step in day.steps(api):
            machine.do(*step)
    return machine.oracle.counts


@each_day
def test_the_day_passes(day, api):
    counts = live(day, api)
    assert counts["grants"] and not counts["rejections"]


@each_day
def test_without_its_rule_the_oracle_finds_the_fault(monkeypatch, day, api):
    switch_off(monkeypatch, day.rule)
    with pytest.raises(AssertionError, match=day.fault):
        live(day, api)


def switch_off(monkeypatch, rule):
    for name, replacement in RULES[rule].items():
        monkeypatch.setattr(name if name.startswith("tests.") else f"hardpoint.{name}", replacement)
