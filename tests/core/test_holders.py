"""What the kubelet's answers, and its silence, do to allocations."""

import pytest

from hardpoint.api.model import Attachment, Sandbox
from hardpoint.controllers.stored import worth_storing
from hardpoint.core import events
from hardpoint.core.allocations import CONFIRM_SECONDS, Phase
from hardpoint.core.grants import NotVacatedError
from tests.core.support import ONE, TWO, Core, char, device

RESOURCES = {ONE: [device("a", char("188:0"))], TWO: [device("b", char("188:0"))]}  # two names of one tty
HELD = ONE, "a"
POD = {"pod0": [HELD]}
OTHERS = {"other": []}


@pytest.fixture
def core():
    made = Core(RESOURCES)
    made.hold(HELD)
    assert (made.phases, made.kept_back) == ([Phase.RUNNING], {(TWO, "b")})
    return made


def names(core):
    return [(holder.pod, holder.pod_uid) for holder in core.snapshot.holders]


def test_an_absence_counts_only_once_it_is_confirmed(core):
    core.answer(OTHERS, POD)
    core.see_running()
    core.answer(OTHERS, POD, after=CONFIRM_SECONDS / 2)
    assert (core.phases, core.kept_back) == ([Phase.UNLISTED], {(TWO, "b")})
    core.answer(OTHERS, POD, after=CONFIRM_SECONDS)
    assert (core.phases, core.kept_back) == ([], set())


def test_a_pod_that_is_listed_again_was_never_gone(core):
    core.answer(OTHERS, POD)
    core.answer(POD, POD, after=60)
    assert core.phases == [Phase.RUNNING]


@pytest.mark.parametrize("recorded", [None, POD], ids=["no checkpoint", "checkpoint"])
def test_silence_never_counts(core, recorded):
    for _ in range(3):
        core.answer(None, recorded, after=600)
        core.see_running()
    assert (core.phases, core.kept_back, core.snapshot.held.known) == ([Phase.RUNNING], {(TWO, "b")}, False)


def test_a_deleted_pod_keeps_its_hardware_until_its_containers_are_seen_to_have_stopped(core):
    core.see_running()  # This is from before it went.
    for _ in range(3):
        core.answer(OTHERS, {}, after=60, version="2")
    assert core.phases == [Phase.TERMINATING]
    core.see_running("pod0")
    assert core.kept_back == {HELD, (TWO, "b")}
    with pytest.raises(NotVacatedError, match="pod ns/pod0 has not stopped"):
        core.grant(*HELD)
    core.see_running()
    assert (core.phases, core.kept_back) == ([], set())


def test_an_answer_that_was_asked_for_before_a_grant_says_nothing_of_it():
    core = Core(RESOURCES)
    asked_at = core.now - 1
    core.grant(*HELD)
    core.now += 60
    core.send(events.KubeletAsked(asked_at, core.kubelet, events.PodList(frozenset()), None))
    assert core.phases == [Phase.GRANTED]


def test_a_grant_that_comes_to_nothing_is_released():
    core = Core(RESOURCES)
    core.grant(*HELD)
    core.answer(OTHERS, {})
    assert core.phases == [Phase.GRANTED]
    core.answer(OTHERS, {}, after=CONFIRM_SECONDS)
    assert core.phases == []


def end_pod(core):
    core.answer(OTHERS, POD)
    core.answer(OTHERS, POD, after=CONFIRM_SECONDS)
    core.see_running()
    assert core.phases == []


@pytest.mark.parametrize("pods", [None, OTHERS], ids=["silent", "listing"])
def test_a_stale_checkpoint_brings_no_pod_back(core, pods):
    end_pod(core)
    core.answer(pods, POD)
    assert core.phases == []


def test_a_stale_checkpoint_does_not_name_the_next_holder(core):
    end_pod(core)
    core.grant(*HELD, checkpoint="1")
    core.answer({"next": [HELD]}, POD)
    assert names(core) == [("next", "")]
    core.answer({"next": [HELD]}, {"next": [HELD]}, version="2")
    assert names(core) == [("next", "uid-next")]


def test_a_new_agent_believes_a_stale_checkpoint_only_until_the_kubelet_answers():
    core = Core(RESOURCES)
    core.answer(None, POD)
    assert core.kept_back == {(TWO, "b")}
    end_pod(core)


def test_the_checkpoint_names_the_containers_of_a_pod_that_was_deleted_before_it_was_listed():
    core = Core(RESOURCES)
    core.grant(*HELD)
    core.answer(OTHERS, POD)
    assert [allocation.containers for allocation in core.snapshot.allocations] == [{("uid-pod0", "app")}]


def test_what_only_an_init_container_has_stays_held_across_a_restart_of_the_agent():
    core = Core(RESOURCES)
    core.answer(OTHERS, {}, version="0")
    with_init = OTHERS | {"pod0": []}  # PodResources leaves out init containers.
    core.answer(with_init, {}, version="0", after=60)  # It lists a pod before that pod's Allocate.
    core.grant(*HELD, checkpoint="0")
    core.answer(with_init, POD)
    core = Core(RESOURCES, worth_storing(core.snapshot).allocations)
    for _ in range(3):
        core.answer(with_init, POD, after=60)
        core.see_running()
    assert (names(core), core.kept_back) == ([("pod0", "uid-pod0")], {(TWO, "b")})
    end_pod(core)


def test_a_new_kubelet_that_lists_only_static_pods_ends_no_holder(core):
    core.kubelet = "second"
    for _ in range(3):
        core.answer({"etcd-node": []}, POD, after=60, synced=False)
        core.see_running()
    assert core.phases == [Phase.RUNNING]
    end_pod(core)


def test_a_kubelet_that_has_listed_the_pod_is_believed_when_only_static_pods_are_left(core):
    for _ in range(2):
        core.answer({"etcd-node": []}, POD, after=60, synced=False)
    assert core.phases == [Phase.TERMINATING]


def attachments(*pods):
    sandboxes = (Sandbox("id", "ns", pod, f"uid-{pod}", "/netns", 1) for pod in pods)
    attached = (Attachment(*HELD, sandbox, None) for sandbox in sandboxes)
    return events.AttachmentsRead({attachment.id: attachment for attachment in attached})


@pytest.mark.parametrize("is_known", [True, False], ids=["after its pod", "after a restart"])
def test_an_attachment_with_no_listed_pod_holds_its_device_until_it_is_undone(core, is_known):
    core = core if is_known else Core(RESOURCES)
    core.send(attachments("pod0"))
    for _ in range(3):
        core.answer(OTHERS, {}, after=60, version="2")
        core.see_running()
    assert (core.phases, names(core), core.kept_back) == ([Phase.DETACHING], [("", "uid-pod0")], {(TWO, "b")})
    core.send(attachments())
    assert (core.phases, core.kept_back) == ([], set())
