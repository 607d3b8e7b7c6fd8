"""`hardpoint mutate`"""

import sys

import click

from hardpoint._util.documents import read_limited
from hardpoint._util.errors import ConfigError, HardpointError
from hardpoint._util.logs import printable
from hardpoint.cli import options
from hardpoint.cli.webhook import epc_alias
from hardpoint.webhook import manifests
from hardpoint.webhook.mutation import mutate, patched

_MAX_BYTES = 16 * 2**20


@click.command("mutate")
@click.argument("file", metavar="FILE|-")
@epc_alias
@options.output("yaml", "json")
def command(file: str, epc_alias: frozenset[str], output: str) -> None:
    """Print manifests as the webhook would change them.

    Reads YAML or JSON, and needs no cluster. If the webhook would deny a pod, prints only why, and exits 1.
    """
    source = "standard input" if file == "-" else file
    try:
        with sys.stdin.buffer if file == "-" else open(file, "rb") as stream:
            objects = manifests.load(read_limited(stream, source, _MAX_BYTES), source)
    except OSError as error:
        raise ConfigError(f"cannot read {source}: {error.strerror}") from error

    labelled_pods = [found for manifest in objects for found in manifests.pods(manifest, aliases=epc_alias)]
    denied = 0
    for label, pod in labelled_pods:
        outcome = mutate(pod, epc_alias)
        for warning in outcome.warnings:
            click.echo(printable(f"warning: {label}: {warning}"), err=True)
        if outcome.denial:
            denied += 1
            click.echo(printable(f"denied: {label}: {outcome.denial}"), err=True)
        elif outcome.patch:
            pod.update(patched(pod, outcome.patch))
    if denied:
        raise HardpointError(f"{source}: the webhook would deny {denied} of its pods")
    click.echo(manifests.to_json(objects) if output == "json" else manifests.to_yaml(objects), nl=False)
