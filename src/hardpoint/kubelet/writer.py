"""The one writer of links and CDI specs. `grant_files` has what they say, and this has when."""

import asyncio
import functools
import os
from collections.abc import Callable, Collection
from typing import TypeVar

from hardpoint._util.aio import Turns, Wakeup, reconcile
from hardpoint._util.errors import HardpointError
from hardpoint._util.watch_set import WatchSet
from hardpoint._util.watching import Subscription, Watcher
from hardpoint.api.model import short_hash
from hardpoint.config import Options
from hardpoint.core.events import FilesWritten
from hardpoint.core.snapshot import Snapshot
from hardpoint.kubelet.deviceplugin.directory import PluginDirectory, answers
from hardpoint.kubelet.dra.store import ClaimStore
from hardpoint.kubelet.grant_files import names_files, write_for_claim, write_for_resource
from hardpoint.linux.host import Host, watch_set_for
from hardpoint.linux.polling import watch_set_after_scan
from hardpoint.loop import CoreLoop

T = TypeVar("T")

_BURST_SECONDS = 0.02  # Events that come within this time are one change.


def file_inputs(snapshot: Snapshot) -> object:
    """All that the files are made from. It is false while there is nothing to write."""
    listed = (listing.offer for listing in snapshot.listings.values())
    offers = [
        (offer.resource, offer.statuses, offer.container_owns) for offer in listed if offer.has_grant_files
    ]
    allocations = [
        (held.device, held.claim_uid, held.is_active, held.provisional, held.grant, held.promises)
        for held in snapshot.allocations
        if names_files(held)
    ]
    claimed = [offer.statuses for offer in snapshot.served_by("dra").values()] if snapshot.claims else []
    return (offers or allocations) and (offers, allocations, snapshot.outcomes, claimed)


def resources_with_files(snapshot: Snapshot) -> set[str]:
    """On the device plugin API."""
    listed = {name for name, listing in snapshot.listings.items() if listing.offer.has_grant_files}
    held = (held for held in snapshot.allocations if held.api == "device-plugin" and names_files(held))
    return listed | {allocation.resource for allocation in held}


class GrantWriter:
    def __init__(
        self, options: Options, core: CoreLoop, directory: PluginDirectory, claims: ClaimStore
    ) -> None:
        self._options = options
        self._core = core
        self._links = core.state.links
        self._directory = directory
        self._claims = claims
        self._inputs = core.select(file_inputs)
        self._turn = Turns()
        self._written: set[str] = set()  # the resources that may have files

    async def run(self, watcher: Watcher) -> None:
        """Follows the snapshot, changed modes, and what others do to the files."""
        listings = (await self._core.until_ready()).listings
        self._written.update(name for name in listings if os.path.isdir(f"{self._links}/{short_hash(name)}"))
        wake = Wakeup()
        with watcher.subscribe(wake.set) as subscription:
            step = functools.partial(self._write_all, subscription)
            await reconcile("writing links and CDI specs", step, on=[self._inputs], wake=wake)

    async def write_resource(self, resource: str) -> None:
        """Returns once its files on the device plugin API are true. Raises HardpointError."""
        failures = await self._in_turn(
            lambda snapshot: self._write_resources(snapshot, [resource], self._host())
        )
        self._report([resource], failures)
        if failures:
            raise HardpointError(failures[resource])

    async def write_claim(self, uid: str) -> list[str]:
        """Gives the requests that have a CDI name, once its spec is true. Raises HardpointError."""

        def write(snapshot: Snapshot) -> list[str]:
            with self._claims.locked() as records:
                if uid not in records:
                    return []
                return write_for_claim(snapshot, uid, records[uid], self._host(), self._options.cdi_dir)

        return await self._in_turn(write)

    async def _write_all(self, subscription: Subscription) -> float | None:
        if not (self._inputs.value or self._written):
            subscription.follow(watch_set_for([]))
            return None
        await asyncio.sleep(_BURST_SECONDS)
        host = self._host()

        def write(snapshot: Snapshot) -> tuple[set[str], dict[str, str]]:
            resources = resources_with_files(snapshot) | self._written
            failures = self._write_resources(snapshot, resources, host)
            failures |= self._write_claims(snapshot, host)
            return resources, failures

        resources, failures = await self._in_turn(write)
        self._report({*resources, *self._core.state.unwritten}, failures)
        watch_set = watch_set_after_scan(host)
        if not failures:  # Otherwise each try would cause the next.
            self._watch_own_files(watch_set)
        if subscription.follow(watch_set):
            subscription.wake()
        # Nothing announces the end of a failure's cause, or of another agent that keeps a resource's files.
        if failures or resources - self._written:
            return subscription.interval(self._options.rescan_interval)
        return subscription.timeout(self._options.rescan_interval)

    def _watch_own_files(self, watch_set: WatchSet) -> None:
        cdi_dir = os.path.realpath(self._options.cdi_dir)
        watch_set.add(watch_set_for([self._options.cdi_dir, self._links]))
        watch_set.with_files.add(cdi_dir)
        for resource in self._written:
            directory = os.path.realpath(f"{self._links}/{short_hash(resource)}")
            if os.path.isdir(directory):
                watch_set.note(directory, None)

    def _write_resources(self, snapshot: Snapshot, resources: Collection[str], host: Host) -> dict[str, str]:
        """Blocks. Gives the failures."""
        failures = {}
        for resource in resources:
            is_offered = resource in snapshot.listings and not snapshot.listings[resource].retained
            if not is_offered and any(map(answers, self._directory.siblings(resource))):
                self._written.discard(resource)  # Its files are another agent's.
                continue
            self._written.add(resource)
            try:
                write_for_resource(snapshot, resource, host, self._links, self._options.cdi_dir)
            except OSError as error:
                failures[resource] = f"cannot write {error.filename}: {error.strerror}"
        self._written -= set(resources) - resources_with_files(snapshot) - failures.keys()
        return failures

    def _write_claims(self, snapshot: Snapshot, host: Host) -> dict[str, str]:
        """Blocks. Gives the failures. A claim that this agent has not yet heard of is left alone."""
        known = {allocation.claim_uid for allocation in snapshot.allocations if allocation.is_active}
        if not any(known):
            return {}
        failures = {}
        try:
            with self._claims.locked() as records:
                for uid in records.keys() & known:
                    try:
                        write_for_claim(snapshot, uid, records[uid], host, self._options.cdi_dir)
                    except HardpointError as error:
                        failures[f"the claim {records[uid]}"] = str(error)
        except HardpointError as error:
            failures["the claims"] = str(error)
        return failures

    def _report(self, tried: Collection[str], failures: dict[str, str]) -> None:
        before = self._core.state.unwritten
        after = {subject: failure for subject, failure in before.items() if subject not in tried} | failures
        if after != before:
            self._core.send(FilesWritten(after))

    def _host(self) -> Host:
        return Host(self._options.host_root)

    async def _in_turn(self, write: Callable[[Snapshot], T]) -> T:
        """The snapshot is taken in turn too, so that an older one cannot undo a newer one."""
        return await self._turn.run(lambda: functools.partial(write, self._core.latest()))
