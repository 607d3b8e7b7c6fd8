"""kubectl_complete-hardpoint. kubectl passes the words so far, the unfinished one last, and reads one
candidate to a line, then a directive for the shell."""

import asyncio
import subprocess
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import click

from hardpoint._util.errors import HardpointError
from hardpoint.cli import options
from hardpoint.cli.kubectl import NAME, command_first, plugin

if TYPE_CHECKING:
    from hardpoint.clients.kube import Client

_FILES, _NO_FILES = ":0", ":4"  # These are values of cobra's ShellCompDirective.
_TIMEOUT_SECONDS = 5
_FROM_CLUSTER = ("namespace", "node", "node_flag", "nodes", "node_name", "resources", "pod", "device")


def main() -> None:
    *words, unfinished = sys.argv[1:] or [""]
    if unfinished.startswith("--") and "=" in unfinished:  # The shell completes only what follows the sign.
        flag, _, unfinished = unfinished.partition("=")
        words.append(flag)
    words = command_first(words)
    ctx = plugin.make_context(NAME, [], resilient_parsing=True)
    command = plugin.get_command(ctx, words[0]) if words else None
    if command:
        ctx = command.make_context(words[0], words[1:], ctx, resilient_parsing=True)
    parameter = _parameter_being_typed(ctx, words[-1] if words else "", unfinished)
    if parameter is None:
        candidates = {item.value: item.help or "" for item in ctx.command.shell_complete(ctx, unfinished)}
    else:
        candidates = dict.fromkeys(sorted(_values(parameter, ctx, unfinished)), "")
    for value, meaning in candidates.items():
        if value.startswith(unfinished) and value.isprintable():
            print(f"{value}\t{meaning}" if meaning else value)
    print(_FILES if parameter and parameter.metavar in ("FILE", "DIR") else _NO_FILES)


def _parameter_being_typed(ctx: click.Context, last_word: str, unfinished: str) -> click.Parameter | None:
    for parameter in ctx.command.params:
        if isinstance(parameter, click.Option) and last_word in parameter.opts and not parameter.is_flag:
            return parameter
    if unfinished.startswith("-"):
        return None
    for parameter in ctx.command.params:
        is_filled = isinstance(ctx.params.get(parameter.name or ""), str)
        if isinstance(parameter, click.Argument) and not is_filled:
            return parameter
    return None


def _values(parameter: click.Parameter, ctx: click.Context, unfinished: str) -> Iterable[str]:
    """A cluster that cannot be asked gives none: an error would land in the middle of the user's line."""
    with ctx:
        namespace = options.namespace()
    try:
        if parameter.name == "context":
            return _contexts(ctx.params.get("kubeconfig"))
        if parameter.name in _FROM_CLUSTER:
            given = {"command": ctx.info_name, **ctx.params}
            # After --node, the first argument of `cordon` is the device.
            kind = "device" if parameter.name == "node" and given.get("node_flag") else parameter.name
            lookup = _from_cluster(kind, given, namespace, unfinished)
            return asyncio.run(asyncio.wait_for(lookup, _TIMEOUT_SECONDS))
    except (HardpointError, OSError):
        return ()
    return [item.value for item in parameter.shell_complete(ctx, unfinished)]


def _contexts(kubeconfig: str | None) -> list[str]:
    command = ["kubectl", "config", "get-contexts", "--output=name", f"--kubeconfig={kubeconfig or ''}"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()


async def _from_cluster(
    kind: str, given: Mapping[str, Any], namespace: str, unfinished: str
) -> Iterable[str]:
    from hardpoint.cli.cluster.queries import pods_in
    from hardpoint.cli.cordon.cordoner import Cordoner
    from hardpoint.clients.kube import Client

    async with Client.connect(given.get("kubeconfig"), given.get("context")) as client:

        async def names(path: str) -> list[str]:
            return [item["metadata"]["name"] for item in await client.list_all(path)]

        match kind:
            case "namespace":
                return await names("/api/v1/namespaces")
            case "pod":
                prefix, slash, _ = unfinished.rpartition("/")
                named_namespace = "" if prefix in ("po", "pod", "pods") else prefix
                pods = await names(pods_in(named_namespace or namespace or client.namespace))
                return [prefix + slash + pod for pod in pods]
            case "resources":
                resources = await _resources(client)
                if unfinished and "/" not in unfinished:
                    resources |= {resource.partition("/")[2] for resource in resources}
                return resources
            case "device":
                node = given.get("node_flag") or given["node"]
                cordoner = Cordoner(client, node.lower(), given.get("agent_port"), print, namespace)
                if given["command"] == "forget":
                    return await cordoner.shortfalls()
                if given["command"] == "uncordon":
                    return await cordoner.cordoned_names()
                return await cordoner.device_names()
        return await names("/api/v1/nodes")


async def _resources(client: "Client") -> set[str]:
    from hardpoint.cli.cluster.objects import attribute, dig, is_extended
    from hardpoint.cli.cluster.queries import our_slices

    names: set[str] = set()
    for node in await client.list_all("/api/v1/nodes"):
        names.update(dig(node, "status", "capacity") or ())
    for resource_slice in await our_slices(client) or ():
        names.update(attribute(device, "resource") for device in resource_slice["spec"].get("devices") or ())
    return set(filter(is_extended, names))
