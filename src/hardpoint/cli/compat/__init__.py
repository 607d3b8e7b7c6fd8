"""`hardpoint compat`: each replaced program's own command line, serving only its hardware."""

import logging
import os
import textwrap

import click

from hardpoint._util import logs
from hardpoint._util.gosyntax import TRUE, boolean
from hardpoint.cli.compat.invocation import Invocation, Program
from hardpoint.cli.compat.programs import GENERIC, PROGRAMS
from hardpoint.config import Options, Source
from hardpoint.config.binding import Entry, bind

log = logging.getLogger(__name__)


class _Replacement(click.Command):
    """Takes its words unparsed: click cannot read Go's flags."""

    def __init__(self, name: str, program: Program) -> None:
        super().__init__(name, help=program.summary)
        self._program = program

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.args = args
        return []

    def invoke(self, ctx: click.Context) -> None:
        given = self._program.read(ctx.args, os.environ)
        if given.flags.keys() & {"h", "help"}:
            click.echo(self.get_help(ctx))
        elif self._wants_version(given):
            from importlib.metadata import version

            click.echo(f"hardpoint {version('hardpoint')}")
        else:
            _serve(self._program, given)

    def _wants_version(self, given: Invocation) -> bool:
        # generic-device-plugin also takes each of its flags as a variable.
        by_variable = self._program is GENERIC and given.environ.get("VERSION") in TRUE
        return bool(given.flags.get("version", by_variable))

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        arguments = " ".join(self._program.arguments)
        return [f"[{arguments}]", "[FLAGS]"] if arguments else ["[FLAGS]"]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = self._program.flags
        with formatter.section("Flags, with one dash or two"):
            formatter.write_dl(
                [
                    (f"-{name}" if flag.convert is boolean else f"-{name} VALUE", flag.help)
                    for name, flag in flags.items()
                    if flag.help
                ]
            )
        ignored = [f"-{name}" for name, flag in flags.items() if not flag.help]
        own = [f"--{name}" for name in self._program.own]
        for title, names in (("Accepted and ignored", ignored), ("hardpoint's own", own)):
            if names:
                with formatter.section(title):
                    # click's write_text would break a flag at a hyphen.
                    for line in textwrap.wrap(" ".join(names), formatter.width - 2, break_on_hyphens=False):
                        formatter.write(f"  {line}\n")


def _serve(program: Program, given: Invocation) -> None:
    prepared = program.prepare(given)
    chosen = prepared.overrides if isinstance(prepared, Source) else given.options
    logging_flags = Entry({name: chosen.get(name) for name in ("log-level", "log-format")}, "command line")
    options = bind(Options, logging_flags, logging_flags.keys(), [])
    logs.configure(options.log_level, options.log_format)
    for warning in given.warnings:
        log.warning("%s", warning)
    if isinstance(prepared, Source):
        from hardpoint.agent.main import run_agent

        run_agent(prepared)
    else:
        from hardpoint.webhook.server import serve

        serve(**prepared)


command = click.Group(
    "compat",
    [_Replacement(name, program) for name, program in PROGRAMS.items()],
    help="Stand in for a replaced program, with its own flags and variables.",
)
