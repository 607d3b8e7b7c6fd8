"""`hardpoint suggest`: gets suggestions from this machine or a node's agents, and prints them as a config."""

import asyncio
import json
import re
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from hardpoint._util.errors import ConfigError, HardpointError
from hardpoint._util.logs import printable
from hardpoint.cli import options
from hardpoint.cli.terminal import print_json
from hardpoint.config import Options
from hardpoint.inventory.changes import abridged
from hardpoint.suggest import Suggestion, Suggestions

if TYPE_CHECKING:
    from hardpoint.cli.scope import Scope
    from hardpoint.clients.kube import Client

_LONGEST_COMMENT = 200


@click.command("suggest")
@options.scope_flags
def command(output: str, **flags: Any) -> None:
    """Print a config for the hardware that is there and not served.

    Looks at this node or, from a machine that is no node, asks the agent on --node-name.
    """
    from hardpoint.cli.scope import Scope

    found = asyncio.run(_gather(Scope(flags)))
    if output == "json":
        print_json(found)
    else:
        click.echo(as_config(found, found.domain == Options().domain))


async def _gather(scope: "Scope") -> Suggestions:
    from hardpoint.agent.once import look
    from hardpoint.suggest.finding import find

    if scope.on_node:
        inventory = await look(scope.config)
        return find(inventory.snapshot.value.offers, scope.options)
    async with scope.connect() as client:
        return await ask_node(client, scope.options.node_name, scope.namespace)


async def ask_node(client: "Client", node: str, namespace: str) -> Suggestions:
    """Each agent knows only what it serves itself, so an entry must come from all of them."""
    from hardpoint.cli.cluster.agents import NoAnswerError, endpoints_on

    node = node.strip().lower() or await _only_node(client)
    if not re.fullmatch(r"[-.a-z0-9]{1,253}", node):
        raise ConfigError(f"{node[:80]!r} is no node's name; give one from `kubectl get nodes`")
    endpoints = await endpoints_on(client, node, namespace)
    if not endpoints:
        raise HardpointError(f"no agent runs on {node}; see `kubectl get nodes` and `hardpoint doctor`")
    try:
        answers = [await endpoint.ask(client, "suggestions", Suggestions) for endpoint in endpoints]
    except NoAnswerError as error:
        raise HardpointError(f"cannot ask the agent on {node}: {error}") from error
    unserved = set.intersection(*({entry.what for entry in answer.entries} for answer in answers))
    return replace(answers[0], entries=[entry for entry in answers[0].entries if entry.what in unserved])


async def _only_node(client: "Client") -> str:
    names = [node["metadata"]["name"] for node in await client.list_all("/api/v1/nodes")]
    if len(names) != 1:
        raise ConfigError(f"say which node with --node-name: {abridged(names) or 'there is none'}")
    return str(names[0])


def as_config(found: Suggestions, domain_is_default: bool) -> str:
    """Values are quoted as JSON, and a comment is one printable line, so a device's strings stay text."""
    if not found.entries:
        lines = ["# Nothing was found that is not served already.", "devices: []"]
    else:
        lines = [
            "# Add those that you want to your `devices`. In the chart's values, that is under `config`."
        ]
        if not domain_is_default:
            lines.append(f"domain: {json.dumps(found.domain)}")
        lines.append("devices:")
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


def _comment(text: str) -> str:
    return f"# {printable(text[:_LONGEST_COMMENT])}"
