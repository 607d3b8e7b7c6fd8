"""`hardpoint status`, and its tables."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from hardpoint.api.conditions import Kind
from hardpoint.cli import options
from hardpoint.cli.terminal import (
    print_document,
    print_line,
    print_table,
    print_warnings,
    progress_bars,
    text,
)
from hardpoint.core.names import short_id, unnamed

if TYPE_CHECKING:
    from hardpoint.cli.cluster.usage import Holder, NamedDevice, Usage
    from hardpoint.cli.status.gathering import Status


@click.command("status")
@click.option(
    "--resource",
    "resources",
    metavar="NAME",
    multiple=True,
    callback=options.split_names,
    help="Only these resources, with or without their domain.",
)
@click.option(
    "--trouble", is_flag=True, help="Only devices that are missing or not healthy, or have a stale holder."
)
@options.scope_flags()
def command(resources: list[str], trouble: bool, output: str, **flags: Any) -> None:
    """Show which pod holds which device, and what is free or unhealthy.

    Shows this node or, from a machine that is no node, every node. --node and --resource can be repeated.
    """
    from hardpoint.cli.scope import Scope
    from hardpoint.cli.status.gathering import gather, narrow

    scope = Scope(flags)
    with progress_bars() as scope.progress:
        whole = asyncio.run(gather(scope))
    status = narrow(whole, resources, scope.namespace, trouble)
    if output != "text":
        print_document(status, output)
        return
    if any(node.resources for node in status.nodes):
        _print_tables(status)
    else:
        in_trouble = " in trouble" if trouble else ""
        held = f" held in the namespace {scope.namespace}" if scope.namespace else ""
        unsure = " are known, but see the warnings" if trouble and status.warnings else ""
        print_line(f"No devices{in_trouble}{held}{unsure}.")
    print_warnings(status.warnings)


def _print_tables(status: "Status") -> None:
    count_rows = []
    device_rows = []
    for node in status.nodes:
        for usage in node.resources:
            count_rows.append([node.name, usage.name, usage.api, *_counts(usage)])
            device_rows += [[node.name, usage.name, *row] for row in _device_rows(usage)]
    print_table(["NODE", "RESOURCE", "API", "TOTAL", "FREE", "HELD", "UNHEALTHY"], count_rows)
    if device_rows:
        print_line()
        print_table(["NODE", "RESOURCE", "DEVICE", "ID", "COUNT", "HOLDER", "STATE"], device_rows)


def _counts(usage: "Usage") -> list[object]:
    figures = [
        "?" if count is None else usage.amount(count) for count in (usage.total, usage.free, usage.held)
    ]
    return [*figures, text(usage.unhealthy, "red" if usage.unhealthy else "")]


def _device_rows(usage: "Usage") -> Iterator[list[object]]:
    """A row for each holder of a device, and one for the replicas that are left."""
    positions_by_id = defaultdict(list)  # These are positions in `usage.holders`.
    for position, holder in enumerate(usage.holders):
        for id in holder.devices:
            positions_by_id[id].append(position)
    all_holders_known = usage.held is not None and all(holder.devices for holder in usage.holders)
    nobody = "-" if all_holders_known else "?"

    for device in usage.devices:
        shares = defaultdict(list)
        for id in device.ids:
            for position in positions_by_id.get(id, ()):
                shares[position].append(id)
        for position, ids in sorted(shares.items()):
            holder = usage.holders[position]
            yield [device.name, _ids(ids), len(ids), _holder_cell(holder), _state(device, holder.stale)]
        free = [id for id in device.ids if id not in positions_by_id]
        if free:
            yield [device.name, _ids(free), len(free), nobody, _state(device, "")]
    yield from _rows_without_device(usage)
    if usage.missing:
        yield ["-", "-", "-", "-", text(usage.missing, "red")]


def _rows_without_device(usage: "Usage") -> Iterator[list[object]]:
    for holder in usage.holders:
        if not holder.devices:  # Only the API server could be asked, or the resource is an amount.
            unknown = "-" if usage.api == "node" else "?"
            yield [unknown, unknown, usage.amount(holder.count), _holder_cell(holder), unknown]
        elif not any(id in usage.by_id for id in holder.devices):
            yield [unnamed(holder.devices[0]), _ids(holder.devices), holder.count, _holder_cell(holder), "?"]


def _ids(ids: Sequence[str]) -> str:
    return short_id(ids[0]) + (", ..." if len(ids) > 1 else "")


def _holder_cell(holder: "Holder") -> str:
    details = [holder.container] if holder.container else []
    if holder.pod and holder.claim:
        details.append(f"claim {holder.claim}")
    details += holder.addresses
    return f"{holder.name} ({', '.join(details)})" if details else holder.name


def _state(device: "NamedDevice", stale: str) -> object:
    faults = []
    if device.condition is not Kind.HEALTHY:
        faults.append(f"{device.condition.word}: {device.reason}")
    if stale:
        faults.append(f"stale: {stale}")
    if not faults:
        return text("healthy", "green")
    return text("; ".join(faults), "red" if stale or device.condition.is_fault else "yellow")
