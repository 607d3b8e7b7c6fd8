"""`hardpoint cordon`, `uncordon` and `forget`, which tell an agent something by way of its Node."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import click

from hardpoint._util.logs import printable
from hardpoint.cli import options
from hardpoint.core.cordons import MAX_REASON

if TYPE_CHECKING:
    from hardpoint.cli.cordon.cordoner import Cordoner

_MAX_NAME = 1024


class _Text(click.ParamType[str]):
    """Text that can go in an annotation."""

    name = "text"

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest = shortest
        self._longest = longest

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        text = value.strip()
        if not self._shortest <= len(text) <= self._longest:
            self.fail(f"write {self._shortest} to {self._longest} characters", param, ctx)
        if text != text.encode(errors="replace").decode():
            self.fail("it is not valid UTF-8", param, ctx)
        return text


def _shared_flags(target: str) -> Callable[[options.F], options.F]:
    return options.combine(
        click.argument("node", type=_Text(1, _MAX_NAME)),
        click.argument("device", type=_Text(1, _MAX_NAME), required=False, metavar=target),
        click.option("--node", "node_flag", metavar="NODE", help="In place of the argument NODE."),
        options.flags("kubeconfig"),
        click.option("--context", metavar="NAME", help="Of the kubeconfig."),
        options.namespace_flag,
        click.option(
            "--agent-port",
            type=click.IntRange(1, 65535),
            metavar="PORT",
            help="Of an agent that runs on the node itself, not in a pod.",
        ),
    )


@click.command("cordon")
@_shared_flags("DEVICE")
@click.option("--reason", metavar="TEXT", type=_Text(0, MAX_REASON), help="For `status` to show.")
def command(reason: str | None, **flags: Any) -> None:
    """Keep new pods off one device. Its holder keeps it.

    DEVICE is an ID, a host path, a PCI address or an interface name.
    """
    asyncio.run(_run(lambda cordoner, device: cordoner.cordon(device, reason), **flags))


@click.command("uncordon")
@_shared_flags("DEVICE")
def uncordon(**flags: Any) -> None:
    """Put a cordoned device back into service.

    DEVICE is a name that it has now, or the one that it was cordoned by.
    """
    asyncio.run(_run(lambda cordoner, device: cordoner.uncordon(device), **flags))


@click.command("forget")
@_shared_flags("RESOURCE")
def forget(**flags: Any) -> None:
    """Say that a resource's missing hardware is gone for good.

    From then on, the node is expected to have what it has now.
    """
    asyncio.run(_run(lambda cordoner, resource: cordoner.forget(resource), **flags))


async def _run(
    action: Callable[["Cordoner", str], Awaitable[None]],
    node: str,
    device: str | None,
    node_flag: str | None,
    kubeconfig: str | None,
    context: str | None,
    agent_port: int | None,
) -> None:
    from hardpoint.cli.cordon.cordoner import Cordoner
    from hardpoint.clients.kube import Client

    if node_flag and device is None:
        node, device = node_flag, node
    elif node_flag or device is None:
        raise click.UsageError("name the node once, first or in --node, and then what on it you mean")
    node = options.node_name(node)

    def say(line: str) -> None:
        click.echo(printable(line))

    async with Client.connect(kubeconfig, context) as client:
        await action(Cordoner(client, node, agent_port, say, options.namespace()), device)
