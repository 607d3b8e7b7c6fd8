"""Observe-only mode: how what hardpoint would advertise differs from what the kubelet has now."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from hardpoint._util import metrics
from hardpoint._util.aio import Backoff, reconcile
from hardpoint._util.errors import HardpointError
from hardpoint.agent.context import Context
from hardpoint.api.model import natural_order
from hardpoint.clients.grpc import RpcError
from hardpoint.clients.podresources import list_allocatable, socket_path
from hardpoint.core.names import abridged
from hardpoint.core.snapshot import Snapshot

log = logging.getLogger(__name__)


class Comparison(NamedTuple):
    differing_ids: int
    summary: str


async def observe(context: Context) -> None:
    log.info("observing only: nothing is registered or written")
    options = context.options
    context.unready["observing"] = "the kubelet has not answered yet"
    reported: dict[str, Comparison] = {}

    async def compare_with_kubelet() -> float:
        nonlocal reported
        snapshot = await context.core.until_ready()
        try:
            allocatable = await list_allocatable(options.kubelet_root)
        except RpcError as error:
            raise HardpointError(f"{error}; check --kubelet-root") from error
        context.unready.pop("observing", None)
        comparisons = {}
        for name in sorted(snapshot.offers.keys() | allocatable.keys()):
            comparisons[name] = _compare(snapshot, name, allocatable.get(name, set()))
        _report(comparisons, reported)
        reported = comparisons
        return options.rescan_interval

    await reconcile(
        f"asking {socket_path(options.kubelet_root)} what the kubelet has",
        compare_with_kubelet,
        on=[context.core.snapshot],
        backoff=Backoff(min(1, options.rescan_interval), options.rescan_interval),
    )


def _compare(snapshot: Snapshot, name: str, theirs: set[str]) -> Comparison:
    offer = snapshot.offers.get(name)
    ours = {device.id for device in offer.schedulable} if offer else set()
    if ours == theirs:
        summary = f"the same {len(ours)} IDs as the kubelet has"
    elif offer is None:
        why = snapshot.missing.get(name, "no provider has that name")
        summary = f"the kubelet has {len(theirs)}, and hardpoint would not serve it: {why}"
    else:
        summary = f"hardpoint would serve {len(ours)}, and the kubelet has {len(theirs)}"
        for side, ids in (("hardpoint", ours - theirs), ("the kubelet", theirs - ours)):
            if ids:
                summary += f"; only {side} has {abridged(sorted(ids, key=natural_order))}"
    return Comparison(len(ours ^ theirs), summary)


def _report(comparisons: Mapping[str, Comparison], before: Mapping[str, Comparison]) -> None:
    for name in before.keys() - comparisons.keys():
        del metrics.OBSERVED_DIFFERENCES[name]
    for name, comparison in comparisons.items():
        metrics.OBSERVED_DIFFERENCES[name] = comparison.differing_ids
        if comparison != before.get(name):
            level = logging.WARNING if comparison.differing_ids else logging.INFO
            log.log(level, "%s: %s", name, comparison.summary)
