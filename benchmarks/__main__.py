import asyncio
import compileall
import os
import shutil

import click

from benchmarks import (
    admission,
    beside,
    compare,
    fleet,
    full_node,
    plug,
    pods,
    ports,
    recovery,
    rescan,
    webhook,
)
from tests.support import REPO

NEED_ROOT = ("beside", "ports", "pods", "plug", "recovery", "fleet")
PARTS = (*NEED_ROOT, "compare", "full-node", "admission", "rescan", "webhook")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option(
    "--peer",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    help="A generic-device-plugin binary.",
)
@click.option("--rounds", default=11, show_default=True, help="Samples of each slow figure.")
@click.option("--seconds", default=60, show_default=True, help="Of idling, and of load on the webhook.")
@click.option("--nodes", multiple=True, default=[1000, 5000], show_default=True, help="Sizes of the fleet.")
def main(parts, peer, rounds, seconds, nodes):
    """Measure these parts, or all, and print Markdown tables."""
    parts = set(parts or PARTS)
    if "webhook" in parts and not shutil.which("wrk"):
        raise click.UsageError("the webhook part needs wrk; install it, or name the other parts")
    if os.geteuid() and (left_out := parts.intersection(NEED_ROOT)):
        click.echo(f"Left out, for want of root: {', '.join(sorted(left_out))}.\n", err=True)
        parts -= left_out
    compileall.compile_dir(REPO / "src", quiet=1)  # as pip and the image do
    runners = {
        "beside": lambda: beside.run(peer, rounds, seconds),
        "compare": lambda: compare.report(asyncio.run(compare.measure(peer, rounds, seconds))),
        "full-node": lambda: asyncio.run(full_node.run(seconds)),
        "pods": lambda: pods.run(rounds),
        "ports": lambda: asyncio.run(ports.run(rounds)),
        "plug": lambda: plug.run(rounds),
        "recovery": lambda: recovery.run(rounds),
        "admission": lambda: asyncio.run(admission.run(rounds)),
        "rescan": lambda: asyncio.run(rescan.run(rounds)),
        "fleet": lambda: fleet.run(sorted(nodes)),
        "webhook": lambda: webhook.run(seconds),
    }
    for part, run in runners.items():
        if part in parts:
            run()


main(prog_name="make bench ARGS=")
