"""`kubectl hardpoint`: the commands that work through the API server, as kubectl runs a plugin."""

import copy

import click

from hardpoint.cli import execute, load_command, options

NAME = "kubectl hardpoint"
COMMANDS = ("status", "doctor", "suggest", "cordon", "uncordon", "forget")
_KUBECTL_FLAGS = ("-n", "--namespace", "--context", "--kubeconfig")
# Of the agent's flags, the rest are for looking at the machine that the command runs on.
_FOR_A_CLUSTER = {"kubeconfig": "[default: as for kubectl]"}
_FOR_A_NODE = {*options.ALL, "bundle", "cluster"} - _FOR_A_CLUSTER.keys()


def command_first(words: list[str]) -> list[str]:
    """kubectl's own flags may come before the command, and are that command's all the same."""
    at = 0
    while at < len(words) and words[at].startswith((*_KUBECTL_FLAGS, "-A", "--all-namespaces")):
        at += 2 if words[at] in _KUBECTL_FLAGS else 1
    if at >= len(words):
        return words
    return [words[at], *words[:at], *words[at + 1 :]]


def _as_shown(parameter: click.Parameter) -> click.Parameter:
    """Help and completion leave out a node's flags, which still work."""
    parameter = copy.copy(parameter)
    if isinstance(parameter, click.Option):
        flag = parameter.opts[-1].removeprefix("--")
        parameter.hidden |= flag in _FOR_A_NODE
        parameter.help = _FOR_A_CLUSTER.get(flag, parameter.help)
    return parameter


class _Plugin(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command = copy.copy(load_command(cmd_name))
        command.params = [_as_shown(parameter) for parameter in command.params]
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[options.AS_PLUGIN] = True
        return super().parse_args(ctx, command_first(args))


@click.group(cls=_Plugin, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="hardpoint", message="hardpoint %(version)s")
@options.namespace_flag
@click.option("--context", metavar="NAME", expose_value=False, help="Of the kubeconfig.")
@click.option("--kubeconfig", metavar="FILE", expose_value=False, help=_FOR_A_CLUSTER["kubeconfig"])
def plugin() -> None:
    """See and manage the devices that hardpoint gives to pods."""


def main() -> None:
    execute(plugin, NAME)
