"""Logs what changes in the snapshot: one line for each change of health, with its reason."""

import functools
import logging
import stat

from hardpoint._util.aio import Latest, in_daemon_thread
from hardpoint.core.changes import changes
from hardpoint.core.names import abridged
from hardpoint.core.snapshot import Offer, Snapshot
from hardpoint.linux.host import Host

log = logging.getLogger(__name__)


async def keep_journal(snapshots: Latest[Snapshot], host_root: str) -> None:
    before = Snapshot()
    async for snapshot in snapshots.values():
        _log_changes(before, snapshot)
        for name in snapshot.offers.keys() - before.offers.keys():
            in_daemon_thread(functools.partial(_log_modes, snapshot.offers[name], Host(host_root)))
        before = snapshot


def _log_changes(before: Snapshot, snapshot: Snapshot) -> None:
    for change in changes(before, snapshot):
        fields = {
            "resource": change.resource,
            "state": change.word,
            "reason": change.reason,
            "devices": len(change.devices),
        }
        level = logging.WARNING if change.is_fault else logging.INFO
        log.log(level, "%s", change.message(snapshot), extra={"fields": fields})
    for warning in snapshot.warnings:
        if warning not in before.warnings:
            log.warning("%s", warning)
    if snapshot.ready and not before.ready and not snapshot.offers:
        log.info("no hardware found; watching for it")


def _log_modes(offer: Offer, host: Host) -> None:
    """A container's file keeps the host's mode and group, which is what refuses a non-root user."""
    modes = []
    for path in dict.fromkeys(
        node.host_path for device in offer.resource.devices for node in device.grant.nodes
    ):
        status = host.stat(path)
        if status:
            modes.append(
                f"{path} (mode {stat.S_IMODE(status.st_mode):04o}, uid {status.st_uid}, gid {status.st_gid})"
            )
    if modes:
        log.info("%s: grants %s", offer.resource.name, abridged(modes))
