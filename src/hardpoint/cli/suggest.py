"""`hardpoint suggest`: gets suggestions from this machine or a node's agents, and prints them as a config."""

import asyncio
import json
import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import click
from msgspec.structs import replace

from hardpoint._util.errors import ConfigError, HardpointError
from hardpoint._util.logs import printable
from hardpoint.cli import options
from hardpoint.cli.terminal import print_document
from hardpoint.config import Options
from hardpoint.core.names import abridged
from hardpoint.suggest import Suggestion, Suggestions

if TYPE_CHECKING:
    from hardpoint.cli.scope import Scope
    from hardpoint.clients.kube import Client

_LONGEST_COMMENT = 200
_POOL_LABEL = "hardpoint/pool"
_DEFAULT_POOL = "default"


class Answer(NamedTuple):
    found: Suggestions
    pool: str = ""  # This is empty unless the chart runs the node's agent.


@click.command("suggest")
@options.scope_flags("values")
def command(output: str, **flags: Any) -> None:
    """Print a config for the hardware that is there and not served.

    Looks at this node or, from a machine that is no node, asks the agent on --node.
    For an agent of the chart, and with `-o values`, it prints Helm values.
    """
    from hardpoint.cli.scope import Scope

    found, pool = asyncio.run(_gather(Scope(flags)))
    if output in ("json", "yaml"):
        print_document(found, output)
    elif pool or output == "values":
        click.echo(as_values(found, pool or _DEFAULT_POOL))
    else:
        click.echo("# This is an agent's config. For the chart's values, run this with `-o values`.")
        click.echo(as_config(found))


async def _gather(scope: "Scope") -> Answer:
    from hardpoint.agent.context import look
    from hardpoint.suggest.finding import find

    if scope.on_node:
        snapshot = await look(scope.config)
        return Answer(find(snapshot.offers, scope.options, scope.source))
    if len(scope.nodes) > 1:
        raise ConfigError("suggest looks at one node; give --node once")
    node = options.node_name(scope.nodes[0]) if scope.nodes else ""
    async with scope.connect() as client:
        return await ask_node(client, node, scope.agents_namespace)


async def ask_node(client: "Client", node: str, namespace: str) -> Answer:
    """Each agent knows only what it serves itself, so an entry must come from all of them."""
    from hardpoint.cli.cluster.agents import NoAnswerError, running_agents
    from hardpoint.cli.cluster.objects import labels_of
    from hardpoint.cli.cluster.queries import list_if_allowed

    by_name = f"metadata.name={node}" if node else ""
    nodes = await list_if_allowed(client, "/api/v1/nodes", selector=by_name) or []
    names = [found["metadata"]["name"] for found in nodes]
    if not node and len(names) != 1:
        raise ConfigError(f"say which node with --node: {abridged(names) or 'your role sees none'}")
    node = node or names[0]
    agents = await running_agents(client, node, namespace)
    if not agents:
        raise HardpointError(f"no agent runs on {node}; see `kubectl get nodes` and `hardpoint doctor`")
    try:
        endpoints = [agent.endpoint(nodes[0] if nodes else None) for agent in agents]
        answers = [await endpoint.ask(client, "suggestions", Suggestions) for endpoint in endpoints]
    except NoAnswerError as error:
        raise HardpointError(f"cannot ask the agent on {node}: {error}") from error
    unserved = set.intersection(*({entry.what for entry in answer.entries} for answer in answers))
    entries = [entry for entry in answers[0].entries if entry.what in unserved]
    return Answer(replace(answers[0], entries=entries), labels_of(agents[0].pod).get(_POOL_LABEL, ""))


def as_values(found: Suggestions, pool: str) -> str:
    """Helm replaces a list, so this one has the entries that the pool has already."""
    parents = ["config"] if pool == _DEFAULT_POOL else ["pools", json.dumps(pool), "config"]
    text = as_config(found, kept=found.configured)
    for key in reversed(parents):
        text = f"{key}:\n{textwrap.indent(text, '  ')}"
    return f"# These are values for `helm upgrade --reuse-values -f FILE`.\n{text}"


def as_config(found: Suggestions, kept: Sequence[Any] = ()) -> str:
    """Values are quoted as JSON, and a comment is one printable line, so a device's strings stay text."""
    if found.entries:
        lines = ["# Keep the entries that you want."]
    else:
        lines = ["# No more entries can be suggested. `path` serves any other file in /dev."]
    if found.entries and found.domain != Options().domain:
        lines.append(f"domain: {json.dumps(found.domain)}")
    lines.append("devices:" if found.entries or kept else "devices: []")
    if kept:
        lines.append("  # These are configured already.")
        lines += [f"  - {_one_line(entry)}" for entry in kept]
    for entry in found.entries:
        lines += _entry_lines(entry, found)
    if found.left_out:
        lines += ["", "# Left out:"]
        lines += [_comment(f"  {reason}") for reason in found.left_out]
    return "\n".join(lines)


def _entry_lines(entry: Suggestion, found: Suggestions) -> list[str]:
    if found.api == "dra":
        usage = f"A claim asks with   exactly: {{deviceClassName: {entry.name}.{found.domain}}}"
    else:
        usage = f"A container asks with   resources: {{limits: {{{found.domain}/{entry.name}: 1}}}}"
    lines = ["", f"  {_comment(entry.what)}", f"  {_comment(usage)}"]
    if not entry.keys:
        return [*lines, f"  - {entry.name}"]
    lines.append(f"  - name: {json.dumps(entry.name)}")
    return lines + [f"    {key}: {json.dumps(value)}" for key, value in entry.keys.items()]


def _one_line(entry: Any) -> str:
    """Each scalar is quoted, since Helm takes more words for numbers and booleans than PyYAML does."""
    import yaml

    plain = json.loads(json.dumps(entry))
    return yaml.safe_dump(
        plain, default_flow_style=True, default_style='"', sort_keys=False, width=math.inf
    ).rstrip()


def _comment(text: str) -> str:
    return f"# {printable(text[:_LONGEST_COMMENT])}"
