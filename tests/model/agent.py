"""The agent with no event loop: the real core, sources and writers, called in turn on the node's clock.

Each decision is the product's. This file has only the order of the calls, which in the real agent is that of
its tasks. Since that order is not fixed there, `Node.shuffle` may change it here.
"""

import math
import os

from msgspec.structs import replace

from hardpoint._util.errors import HardpointError
from hardpoint.api.model import short_hash
from hardpoint.controllers.recovery.plan import plan, waits
from hardpoint.controllers.stored import StoredState, worth_storing
from hardpoint.core import events
from hardpoint.core.apply import apply
from hardpoint.core.claims import ClaimRecord
from hardpoint.core.derive import derive, next_deadline
from hardpoint.core.following import FileQuery
from hardpoint.core.grants import (
    ContainerRequest,
    NotVacatedError,
    active_allocations,
    grant_to_claim,
    grant_to_container,
    start_obstacle,
)
from hardpoint.core.snapshot import NodeWarning, Snapshot, WarningReason
from hardpoint.kubelet.cdi import CLAIM_KIND
from hardpoint.kubelet.deviceplugin.admission import response_for
from hardpoint.kubelet.dra.allocation import claim_record
from hardpoint.kubelet.dra.prepared import claims_without_record
from hardpoint.kubelet.dra.store import ClaimStore
from hardpoint.kubelet.grant_files import names_files, write_for_claim, write_for_resource
from hardpoint.kubelet.writer import file_inputs, resources_with_files
from hardpoint.linux.containers import runs_cri_o
from hardpoint.linux.host import Host
from hardpoint.loop import first_state
from hardpoint.sources.containers import open_questions, read_containers
from hardpoint.sources.files import file_query, read_files
from hardpoint.sources.kubelet import is_confirming, is_kubelet_needed, pod_list, recorded_grant, urgency
from hardpoint.sources.scans import Rescans, scan_once

_EVENT_SECONDS = 0.0001  # No two events have the same time.
_IDLE_POLL_SECONDS = 5
_LATE_SECONDS = 0.3  # The polls that could learn nothing are left out, and the next comes this much later.
_VACATE_SECONDS = 3
_MAX_ROUNDS = 50


class Agent:
    def __init__(self, node, options, providers):
        """It starts as `Context.start` does."""
        self.node, self.options = node, options
        self.state, self.snapshot = first_state(self.options), Snapshot()
        self.providers = {}
        self._stored = StoredState(self.options.state_dir, node.boot_id)
        self._claims = ClaimStore(self.options)
        self._rescans, self._to_scan, self._last_scans = Rescans(self.snapshot), set(), {}
        self._inputs = {}  # by part: what it last worked from
        self._host_changed = False
        self._checkpoint, self._next_poll, self._last_answer = None, 0, None
        self._urgency = urgency(self.snapshot)
        self._written = None  # the resources that may have files
        self._waits, self._remedies, self._carried_out = {}, {}, set()
        self._stopped_for = frozenset()

        claims = self._claims.peek()
        self.send(self._stored.load(claims.records))
        self.send(claims)
        self._ask_kubelet()
        self._read_files(self.snapshot.allocations)
        self._follow_containers()
        self.configure(providers)

    def send(self, event):
        self.node.now += _EVENT_SECONDS
        self.state = apply(self.state, event, self.node.now)
        self.snapshot = derive(self.state, self.node.now, self.snapshot)
        self._to_scan |= self._rescans.due(self.snapshot, self.providers)
        before, self._urgency = self._urgency, urgency(self.snapshot)
        if self._urgency.exceeds(before):
            self.notice_kubelet()

    def configure(self, providers):
        changed = {key for key, provider in providers.items() if self.providers.get(key) != provider}
        self.providers = providers
        self._last_scans = {key: self._last_scans.get(key) for key in providers.keys() - changed}
        self._to_scan = (self._to_scan & providers.keys()) | changed
        self.send(events.Configured(providers))

    def notice_host(self):
        """As inotify does."""
        self._to_scan.update(self.providers)
        self._host_changed = True

    def notice_kubelet(self):
        """It has written its checkpoint, or made or closed a socket."""
        self._next_poll = min(self._next_poll, self.node.now + 0.1)

    def notice_claims_file(self):
        self._claims.reload()
        self._report_claims()

    def run_until(self, end):
        while True:
            self.catch_up()
            now = self.node.now
            deadline = next_deadline(self.state, now)
            remedies = (remedy.due for remedy in self._remedies.values() if remedy.due > now)
            next_poll = self._next_poll if self._could_learn_from_kubelet() else math.inf
            due = min(deadline, next_poll, self._files_settle_at(), *remedies)
            if due > end:
                if self._next_poll <= end:
                    self._next_poll = end + _LATE_SECONDS
                return
            self.node.now = max(now, due)
            if due == deadline:
                self.send(events.DeadlinePassed())

    def catch_up(self):
        """Each part works until none has anything left to do at this moment."""
        parts = [self._scan, self._follow_files, self._poll_kubelet, self._follow_containers, self._mend]
        for _ in range(_MAX_ROUNDS):
            before, stops = self.state, self.node.oracle.counts["stops"]
            for part in self.node.shuffle([*parts, self._stop_wrong_hardware, self._write_all]):
                part()
            # A stopped container is news for the next round.
            if self.state is before and not self._to_scan and stops == self.node.oracle.counts["stops"]:
                self.node.hear_lists()
                self.save()
                self._recover()
                if self.state is before:
                    return
        raise AssertionError("the agent never comes to rest")

    def _is_new(self, part, inputs):
        is_new = self._inputs.get(part) != inputs
        self._inputs[part] = inputs
        return is_new

    def _host(self):
        return Host(self.options.host_root)

    # The sources.

    def _scan(self):
        for key in self.node.shuffle(sorted(self._to_scan)):
            self._to_scan.discard(key)
            provider = self.providers[key]
            try:
                event = scan_once(key, provider, self._host(), self.snapshot, self._last_scans.get(key))
                self._last_scans[key] = event.scan
            except OSError as error:
                event = events.ScanFailed(key, provider, NodeWarning(WarningReason.SCAN_FAILED, str(error)))
            history = self.state.catalog.histories.get(key)
            if self._is_new(("scan", key), event) or history is None or history.provider != provider:
                self.send(event)

    def _follow_files(self):
        if self._is_new("files", file_query(self.snapshot.allocations)) or self._host_changed:
            self._host_changed = False
            self._read_files(self.snapshot.allocations)

    def _read_files(self, allocations):
        query = file_query(allocations)
        if query != FileQuery():
            reading = read_files(self._host(), query, booted_at=0)
            made_at = {
                path: self.node.bus.made_at(path) for path in reading.made_at
            }  # A ctime cannot be set.
            self.send(events.FilesRead(self.node.now, replace(reading, made_at=made_at)))

    def _follow_containers(self):
        questions = open_questions(self.snapshot)
        inputs = questions, self.node.container_changes, self._files_settle_at()
        if self._is_new("containers", inputs) and questions:
            self.send(read_containers(self.options.host_root, self.node.now)[0])

    def _files_settle_at(self):
        """The real agent polls /proc. Here it is read at each change, and at the next of these times."""
        times = (held.files_settle_at for held in self.snapshot.allocations if held.has_earlier_files)
        return min((time for time in times if time > self.node.now), default=math.inf)

    def _poll_kubelet(self):
        is_needed = is_kubelet_needed(self.snapshot)
        if self._is_new("kubelet", is_needed):
            self.notice_kubelet()
        if self.node.now < self._next_poll:
            return
        if is_needed and self._could_learn_from_kubelet():
            self._ask_kubelet()
        poll = min(self._urgency.poll_seconds, _IDLE_POLL_SECONDS)
        self._next_poll = self.node.now + poll if is_needed else math.inf

    def _ask_kubelet(self):
        node = self.node
        version, entries = node.checkpoint
        if version and not (self._checkpoint and self._checkpoint.version == version):
            grants = [recorded_grant(entry, self.state.links, self._host()) for entry in entries]
            self._checkpoint = events.Checkpoint(version, grants)
        pods = node.pod_resources()
        listed = None if pods is None else pod_list(pods, self.options.node_name)
        self.send(events.KubeletAsked(node.now, node.kubelet_identity, listed, self._checkpoint))
        self._last_answer = node.kubelet_view, self.state

    def _could_learn_from_kubelet(self):
        return is_confirming(self.snapshot) or self._last_answer != (self.node.kubelet_view, self.state)

    def _report_claims(self):
        if self._is_new("claims", self._claims.contents):
            self.send(self._claims.contents)

    def _mend(self):
        """As `PreparedClaims.rebuild_lost_records`."""
        if not (self.snapshot.ready and self._claims.contents.unrecorded):
            return
        self._ask_kubelet()
        for namespace, name in claims_without_record(self.snapshot):
            claim = self.node.claim_named(name)
            uid = claim["metadata"]["uid"] if claim else ""
            if uid in self._claims.contents.unrecorded:
                try:
                    record = claim_record(claim, uid, namespace, name, "node", self.snapshot)
                except HardpointError:
                    return
                self._claims.restore(uid, record)
                self._report_claims()

    # What follows the snapshot.

    def _write_all(self):
        snapshot = self.snapshot
        if not snapshot.ready:
            return
        if self._written is None:
            links = self.state.links
            self._written = {
                name for name in snapshot.listings if os.path.isdir(f"{links}/{short_hash(name)}")
            }
        inputs = file_inputs(snapshot)
        if not (self._is_new("writer", inputs) and (inputs or self._written)):
            return
        host = self._host()
        for resource in resources_with_files(snapshot) | self._written:
            write_for_resource(snapshot, resource, host, self.state.links, self.options.cdi_dir)
        self._written = resources_with_files(snapshot)
        records = self._claims.contents.records
        for uid in records.keys() & {held.claim_uid for held in snapshot.allocations if held.is_active}:
            write_for_claim(snapshot, uid, records[uid], host, self.options.cdi_dir)

    def save(self):
        wanted = worth_storing(self.snapshot)
        if self._is_new("keeper", wanted):
            self._stored.save(wanted)

    def _stop_wrong_hardware(self):
        cases, handled = self.snapshot.wrong_hardware, self._stopped_for
        self._stopped_for = cases
        for case in sorted(cases - handled):
            self.node.stop_for_wrong_hardware(case)

    def _recover(self):
        """The Executor's own rules, such as its rate limit, have their tests in tests/recovery."""
        self._waits = waits(self._waits, self.snapshot, self.node.now)
        self._remedies = plan(self.snapshot, self._waits)
        self._carried_out.intersection_update(self._remedies.values())
        for remedy in self._remedies.values():
            if remedy.due <= self.node.now and remedy not in self._carried_out:
                self._carried_out.add(remedy)
                self.node.carry_out(remedy)

    # The kubelet's calls. Each raises HardpointError.

    def connect(self):
        if self.node.kubelet_identity != self.state.kubelet:
            self.send(events.KubeletConnected(self.node.kubelet_identity))

    def allocate(self, resource, ids):
        """As `Admissions.allocate`."""
        if any(allocation.holders for allocation in self._allocations(resource, ids)):
            self.send(events.GivenAgain(resource, ids))
        offer = self.snapshot.offers.get(resource)
        by_cdi = bool(offer and offer.has_files_that_move) and runs_cri_o(self.options.host_root)

        def grant():
            request = ContainerRequest(resource, ids, self.node.checkpoint[0], by_cdi)
            granted, given = grant_to_container(self.state, self.snapshot, request, self.node.now)
            self.send(granted)
            return response_for(granted.allocations[0], given, self.state.links)

        return self._once_vacated(grant)

    def before_start(self, resource, ids):
        """As `Admissions.before_start`."""
        allocations = active_allocations(self.state, resource, ids)
        if len(allocations) < len(ids) or any(allocation.provisional for allocation in allocations):
            self._ask_kubelet()
        moving = [held for held in self._allocations(resource, ids) if held.has_files_that_move]
        self._read_files(moving)
        obstacle = start_obstacle(self.state, resource, ids)
        if obstacle:
            raise HardpointError(obstacle)
        self.send(events.StartAllowed(resource, ids))
        if any(map(names_files, self._allocations(resource, ids))):
            write_for_resource(self.snapshot, resource, self._host(), self.state.links, self.options.cdi_dir)
        if moving:
            self.save()

    def prepare(self, name, uid):
        """As `DraServer._answer_prepare`. Gives the CDI names."""
        try:
            record = claim_record(self.node.claim_named(name), uid, "default", name, "node", self.snapshot)
            if not self.snapshot.held.known:
                self._ask_kubelet()
            self._mend()
            self._once_vacated(
                lambda: self.send(grant_to_claim(self.state, self.snapshot, uid, record, self.node.now))
            )
            granted = (held for held in self.snapshot.allocations if held.claim_uid == uid)
            self._claims.put(uid, replace(record, moves=any(held.has_files_that_move for held in granted)))
            self._report_claims()
            requests = write_for_claim(self.snapshot, uid, record, self._host(), self.options.cdi_dir)
            self.save()
            return [f"{CLAIM_KIND}={uid}_{request}" for request in requests]
        except HardpointError:
            self._claims.note_refusal(uid, ClaimRecord("default", name, ()))
            self._report_claims()
            raise
        finally:
            self.send(events.PrepareEnded(uid))

    def unprepare(self, uid):
        self._claims.remove(uid)
        self._report_claims()

    def _once_vacated(self, grant):
        for _ in range(_VACATE_SECONDS):
            try:
                return grant()
            except NotVacatedError:
                self.node.settle(1)
        return grant()

    def _allocations(self, resource, ids):
        known = self.state.allocations
        return [held for id in ids for held in known.get((resource, id), ()) if held.api == "device-plugin"]
