"""Turns what the kubelet and the attachments say into facts about allocations.

Nothing announces who a grant was for, or that a pod has ended. PodResources has pods' names, the checkpoint
has their UIDs, and each may lag behind the other. So each answer is matched against the allocations, which
then are listed or absent. A holder that no allocation explains is adopted, with only the paths of its grant.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from hardpoint.core import claim_holders
from hardpoint.core.allocations import (
    ADMISSION_SECONDS,
    CONFIRM_SECONDS,
    Allocation,
    DeviceKey,
    Fact,
    Holder,
    Phase,
    PodName,
)
from hardpoint.core.binding import with_recorded_grant
from hardpoint.core.events import AttachmentsRead, GivenAgain, KubeletAsked, RecordedGrant
from hardpoint.core.state import State


class _Mention(Struct, frozen=True):
    """All that one answer says of one device on the device plugin API."""

    device: DeviceKey
    listed: Sequence[Holder]  # from PodResources
    position: int
    recorded: Sequence[RecordedGrant]  # from the checkpoint

    @property
    def pod_uid(self) -> str:
        return self.recorded[-1].pod_uid if self.recorded else ""


def after_asking(state: State, event: KubeletAsked, now: float) -> State:
    state = replace(state, holders_known=event.listed is not None)
    if event.listed is not None:
        first_seen = {name: state.pods_first_seen.get(name, now) for name in event.listed.pods}
        state = replace(state, pods_first_seen=first_seen)
    elif event.checkpoint is None:
        return state
    if event.checkpoint:
        grants = event.checkpoint.grants
        recorded = {((grant.resource, id), grant.pod_uid) for grant in grants for id in grant.ids}
        state = replace(state, ended=state.ended & recorded)
    by_plugin = _PluginMatcher(state, event, now).allocations()
    return state.with_allocations([*by_plugin, *claim_holders.as_listed(state, event, now)])


class _PluginMatcher:
    """Matches one answer of the kubelet against the allocations of the device plugin API."""

    def __init__(self, state: State, event: KubeletAsked, now: float) -> None:
        self._state = state
        self._event = event
        self._now = now
        self._mentions = _mentions(event)
        self._names = _pod_names(state, self._mentions.values())

    def allocations(self) -> Iterator[Allocation]:
        for device in dict.fromkeys([*self._state.allocations, *self._mentions]):
            known = [held for held in self._state.allocations.get(device, ()) if held.api == "device-plugin"]
            yield from self._of_device(known, self._mentions.get(device) or _Mention(device, (), 0, ()))

    def _of_device(self, known: list[Allocation], mention: _Mention) -> Iterator[Allocation]:
        if any(self._is_newer_than_answer(allocation) for allocation in known):
            yield from known
            return
        if any(self._is_newer_than_checkpoint(allocation) for allocation in known):
            mention = replace(mention, recorded=())
        matched = next((allocation for allocation in reversed(known) if _is_about(mention, allocation)), None)
        yield from (self._absent(allocation, mention) for allocation in known if allocation is not matched)
        if matched is None and self._is_news(mention):
            matched = Allocation(
                *mention.device, "device-plugin", Phase.GRANTED, -math.inf, ours=False, bound=False
            )
        if matched is not None:
            yield self._mentioned(with_recorded_grant(matched, mention.recorded), mention)

    def _is_newer_than_answer(self, allocation: Allocation) -> bool:
        has_let_go = allocation.phase is Phase.TERMINATING
        return (allocation.since if has_let_go else allocation.granted_at) > self._event.asked_at

    def _is_newer_than_checkpoint(self, allocation: Allocation) -> bool:
        checkpoint = self._event.checkpoint
        return checkpoint is not None and allocation.checkpoint == checkpoint.version

    def _is_news(self, mention: _Mention) -> bool:
        has_ended = (mention.device, mention.pod_uid) in self._state.ended
        return bool(mention.listed or (mention.recorded and not has_ended))

    def _mentioned(self, allocation: Allocation, mention: _Mention) -> Allocation:
        if mention.listed:
            return self._listed(allocation, mention)
        unnamed = Holder(*mention.device, "device-plugin", pod_uid=mention.pod_uid)
        containers = tuple(grant.container for grant in mention.recorded)
        if not allocation.holders:
            allocation = replace(allocation, holders=(unnamed,), other_containers=containers)
        if self._event.listed is None:  # The checkpoint stands in, but it cannot bring a pod back.
            is_new = allocation.phase is Phase.GRANTED
            return allocation.after(Fact.LISTED, self._now) if is_new else allocation
        pods = self._possible_pods(allocation)
        if self._event.listed.pods.isdisjoint(pods):
            return self._absent(allocation, mention)
        namespace, pod = pods[0] if len(pods) == 1 else ("", "")
        holder = replace(unnamed, namespace=namespace, pod=pod)
        allocation = replace(allocation, holders=(holder,), other_containers=containers, possible_pods=pods)
        return self._admitted(allocation)

    def _listed(self, allocation: Allocation, mention: _Mention) -> Allocation:
        pod_uid = mention.pod_uid or min(allocation.pod_uids, default="")
        holders = tuple(replace(holder, pod_uid=pod_uid) for holder in mention.listed)
        others = {grant.container for grant in mention.recorded} - {holder.container for holder in holders}
        allocation = replace(
            allocation,
            holders=holders,
            position=mention.position,
            other_containers=tuple(sorted(others)),
            possible_pods=(),
        )
        return self._admitted(allocation)

    def _admitted(self, allocation: Allocation) -> Allocation:
        if allocation.kubelet != self._event.kubelet:
            admitted_at = self._now + CONFIRM_SECONDS
            allocation = replace(allocation, kubelet=self._event.kubelet, admitted_at=admitted_at)
        return allocation.after(Fact.LISTED, self._now)

    def _possible_pods(self, allocation: Allocation) -> tuple[PodName, ...]:
        """The pods that may have this device in an init container, which PodResources leaves out."""
        if any(holder.container for holder in allocation.holders):
            return ()
        by_other_devices = [self._names[uid] for uid in allocation.pod_uids if uid in self._names]
        candidates = by_other_devices or list(allocation.possible_pods)
        if not candidates and allocation.phase is Phase.GRANTED and allocation.granted_at:
            # The kubelet lists a pod from the start of its admission.
            earliest = allocation.granted_at - ADMISSION_SECONDS
            recent = {name for name, seen in self._state.pods_first_seen.items() if seen >= earliest}
            candidates = list(recent - {name for uid, name in self._names.items() if uid})
        return tuple(sorted(candidates))

    def _absent(self, allocation: Allocation, mention: _Mention) -> Allocation:
        listed = self._event.listed
        still_recorded = mention.pod_uid in allocation.pod_uids
        awaits_admission = allocation.kubelet != self._event.kubelet and not (listed and listed.synced)
        if still_recorded and awaits_admission and allocation.phase is not Phase.GRANTED:
            return allocation
        return allocation.after_absence(self._event.asked_at, self._now)


def _pod_names(state: State, mentions: Iterable[_Mention]) -> dict[str, PodName]:
    """By UID, for the pods that are known by some device of theirs."""
    holders = (
        holder for allocation in state.holding if allocation.is_active for holder in allocation.holders
    )
    names = {holder.pod_uid: (holder.namespace, holder.pod) for holder in holders if holder.pod}
    for mention in mentions:
        for holder in mention.listed:
            names[mention.pod_uid] = holder.namespace, holder.pod
    return names


def _mentions(event: KubeletAsked) -> dict[DeviceKey, _Mention]:
    listed: dict[DeviceKey, list[Holder]] = defaultdict(list)
    positions: dict[DeviceKey, int] = {}
    counts: dict[PodName, int] = defaultdict(int)
    for holder in event.listed.devices if event.listed else ():
        listed[holder.device].append(holder)
        positions.setdefault(holder.device, counts[holder.namespace, holder.pod])
        counts[holder.namespace, holder.pod] += 1
    recorded: dict[DeviceKey, list[RecordedGrant]] = defaultdict(list)
    for grant in event.checkpoint.grants if event.checkpoint else ():
        for id in grant.ids:
            recorded[grant.resource, id].append(grant)
    return {
        device: _Mention(device, listed.get(device, ()), positions.get(device, 0), recorded.get(device, ()))
        for device in [*listed, *recorded]
    }


def _is_about(mention: _Mention, allocation: Allocation) -> bool:
    if not (mention.listed or mention.recorded):
        return False
    if mention.pod_uid and allocation.pod_uids:
        return mention.pod_uid in allocation.pod_uids
    names = {(holder.namespace, holder.pod) for holder in mention.listed}
    if names and allocation.pod_names:
        return allocation.is_active and not names.isdisjoint(allocation.pod_names)
    return allocation.is_active


def after_given_again(state: State, event: GivenAgain, now: float) -> State:
    """The kubelet gives an ID again once its pod has ended, which frees that pod's other devices too.

    It also gives an init container's IDs to the later containers of the same pod, while it admits that pod.
    """
    devices = {(event.resource, id) for id in event.ids}
    plugin = [allocation for allocation in state.all_allocations if allocation.api == "device-plugin"]
    replaced = [allocation for allocation in plugin if allocation.device in devices]
    ended_pods = {uid for allocation in replaced for uid in allocation.pod_uids}

    def updated(allocation: Allocation) -> Allocation:
        is_sibling = now >= allocation.admitting_until and not ended_pods.isdisjoint(allocation.pod_uids)
        if allocation.api != "device-plugin" or not (allocation.device in devices or is_sibling):
            return allocation
        let_go = replace(allocation, kubelet=state.kubelet, admitted_at=0, admitting_until=0)
        return let_go.after(Fact.GIVEN_AGAIN, now)

    return state.with_allocations(map(updated, state.all_allocations))


def after_attachments(state: State, event: AttachmentsRead, now: float) -> State:
    """A device that is in a sandbox is held, whatever else is known of its pod."""
    state = replace(state, attachments=event.attachments, outcomes=event.outcomes)
    adopted = []
    for attachment in event.attachments.values():
        device = attachment.resource, attachment.id
        if any(map(state.is_attached, state.allocations.get(device, ()))):
            continue
        holder = Holder(
            *device, "dra" if attachment.claim else "device-plugin", pod_uid=attachment.sandbox.uid
        )
        allocation = Allocation(*device, holder.api, Phase.DETACHING, now, holders=(holder,), bound=False)
        adopted.append(replace(allocation, claim_uid=attachment.claim))
    return state.with_allocations([*state.all_allocations, *adopted])


def settled(state: State, allocation: Allocation, now: float) -> Allocation:
    """An allocation that nothing vouches for ends once its containers have stopped and its device is back."""
    if allocation.phase is Phase.TERMINATING and state.is_running(allocation) is False:
        allocation = allocation.after(Fact.CONTAINERS_STOPPED, now)
    if allocation.phase is not Phase.DETACHING:
        return allocation
    if not state.is_attached(allocation):
        return allocation.after(Fact.DETACHED, now)
    unnamed = (replace(holder, pod="", container="") for holder in allocation.holders)
    return replace(allocation, holders=tuple(dict.fromkeys(unnamed)))
