"""The command line: one module to a command, imported only when it is run."""

import importlib
import sys

import click

from hardpoint._util.errors import ConfigError, HardpointError
from hardpoint._util.logs import printable

COMMANDS = (
    "agent",
    "scan",
    "suggest",
    "doctor",
    "status",
    "cordon",
    "uncordon",
    "forget",
    "check",
    "classes",
    "webhook",
    "mutate",
    "nitro",
    "onload",
    "compat",
    "cleanup",
    "simulate",
    "demo",
)


def load_command(name: str) -> click.Command:
    module, attribute = ("cordon", name) if name in ("uncordon", "forget") else (name, "command")
    command: click.Command = getattr(importlib.import_module(f"hardpoint.cli.{module}"), attribute)
    return command


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return load_command(cmd_name) if cmd_name in COMMANDS else None


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="hardpoint", message="hardpoint %(version)s")
def hardpoint() -> None:
    """Give Kubernetes pods a node's special hardware."""


def execute(command: click.Command, name: str | None = None) -> None:
    try:
        command.main(prog_name=name)
    except HardpointError as error:
        print(f"hardpoint: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)


def main() -> None:
    execute(hardpoint, "hardpoint")
