import asyncio
import compileall
import os
import shutil

import click

from benchmarks import compare, fleet, full_node, plot, plug, pods, ports, recovery, rescan, webhook
from tests.support import REPO

PARTS = ("compare", "full-node", "ports", "pods", "plug", "recovery", "fleet", "rescan", "webhook")


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--peer", type=click.Path(exists=True, dir_okay=False), help="A generic-device-plugin binary.")
@click.option("--plot", "plot_path", metavar="FILE", help="Draw the comparison, as SVG or PNG.")
@click.option("--rounds", default=11, show_default=True, help="Samples of each slow figure.")
@click.option("--seconds", default=60, show_default=True, help="Of idling, and of load on the webhook.")
@click.option("--nodes", multiple=True, default=[1000, 5000], show_default=True, help="Sizes of the fleet.")
def main(parts, peer, plot_path, rounds, seconds, nodes):
    """Measure these parts, or all, and print Markdown tables."""
    parts = parts or PARTS
    if "webhook" in parts and not shutil.which("wrk"):
        raise click.UsageError("the webhook part needs wrk; install it, or name the other parts")
    compileall.compile_dir(REPO / "src", quiet=1)  # as pip and the image do
    if "compare" in parts:
        results = asyncio.run(compare.measure(peer and os.path.abspath(peer), rounds, seconds))
        compare.report(results)
        if plot_path:
            plot.save(results, plot_path)
    if "full-node" in parts:
        asyncio.run(full_node.run(seconds))
    if os.geteuid() and (left_out := {"ports", "pods", "plug", "recovery", "fleet"} & set(parts)):
        click.echo(f"Left out, for want of root: {', '.join(sorted(left_out))}.\n", err=True)
        parts = set(parts) - left_out
    if "ports" in parts:
        asyncio.run(ports.run(rounds))
    if "pods" in parts:
        pods.run(rounds)
    if "plug" in parts:
        plug.run(rounds)
    if "recovery" in parts:
        recovery.run(rounds)
    if "fleet" in parts:
        fleet.run(sorted(nodes))
    if "rescan" in parts:
        asyncio.run(rescan.run(rounds))
    if "webhook" in parts:
        webhook.run(seconds)


main(prog_name="make bench ARGS=")
