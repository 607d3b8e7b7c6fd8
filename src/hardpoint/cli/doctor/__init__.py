"""`hardpoint doctor`. Facts are gathered first, and pure functions then say what they mean."""

import asyncio
import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import click

from hardpoint._util.errors import ConfigError, HardpointError
from hardpoint.api.model import Finding
from hardpoint.cli import options
from hardpoint.cli.doctor.findings import failures, ordered
from hardpoint.cli.terminal import console, print_document, print_line, print_warnings, progress_bars, text
from hardpoint.config import Config

_STYLES = {"ok": "green", "warning": "yellow", "failure": "bold red"}
_LEVEL_WIDTH = 9
_POD = re.compile(r"(?:([a-z0-9][-.a-z0-9]{0,62})/)?([a-z0-9][-.a-z0-9]{0,252})")


@click.command("doctor")
@click.option(
    "--pod", metavar="[NS/]NAME", help="Explain why this pod has no device. Also pod/NAME or deploy/NAME."
)
@click.option(
    "--listen",
    metavar="HOST:PORT",
    envvar=options.environment_name("listen"),
    help="The agent's. On a node, ask it too.",
)
@click.option(
    "--bundle",
    metavar="FILE|-",
    help="Only write a .tar.gz of the host files that the scans read. Unpacked, it is a --host-root.",
)
@options.scope_flags()
def command(pod: str | None, bundle: str | None, output: str, **flags: Any) -> None:
    """Say what is wrong, and how to put it right.

    Checks this node or, from a machine that is no node, the whole cluster. Exits 1 if a finding is a failure.
    """
    from hardpoint.cli.doctor.overview import check_everything
    from hardpoint.cli.doctor.target import check_target
    from hardpoint.cli.scope import Scope

    if bundle is not None:
        if pod is not None or flags["cluster"] or flags["context"] or flags["nodes"]:
            raise click.UsageError(
                "--bundle is of the node that it runs on; leave out --pod, --node, --cluster and --context"
            )
        _write_bundle(bundle, Scope(flags).config)
        return
    named = None if pod is None else _parse_pod(pod)
    scope = Scope(flags)
    with progress_bars() as scope.progress:
        checks = check_target(scope, *named) if named else check_everything(scope, flags["listen"] or "")
        findings = ordered(asyncio.run(checks))
    if output != "text":
        print_document({"findings": findings}, output)
    else:
        _print_text(findings)
    sys.exit(1 if failures(findings) else 0)


def _parse_pod(typed: str) -> tuple[str, str]:
    """Gives the namespace or the kind, which may be empty, and the name."""
    found = _POD.fullmatch(typed.strip().lower())
    if not found:
        raise click.BadParameter(
            f"{typed[:80]!r} is no pod's name; write NAMESPACE/NAME, pod/NAME or deploy/NAME",
            param_hint="--pod",
        )
    return found[1] or "", found[2]


def _write_bundle(file: str, config: Config) -> None:
    from hardpoint.cli.doctor.bundle import bundle

    if file == "-" and sys.stdout.isatty():
        raise ConfigError("the archive would go to a terminal: redirect it, and leave -t off `kubectl exec`")
    if file != "-" and os.path.isfile(file):
        raise ConfigError(f"{file} exists; remove it, or name another file")
    archive, warnings = asyncio.run(bundle(config))
    try:
        is_stream = file == "-" or os.path.exists(file)
        with click.open_file(file, "wb" if is_stream else "xb") as stream:
            stream.write(archive)
    except OSError as error:
        raise HardpointError(f"cannot write {file}: {error.strerror}; `--bundle -` prints it") from error
    print_warnings([*config.warnings, *warnings])
    click.echo(
        "The bundle may have devices' serial numbers, MAC addresses, routes and process names.", err=True
    )


def _print_text(findings: Sequence[Finding]) -> None:
    """These are lines and not a table, as causes are long and a remedy's command must survive a copy."""
    for finding in findings:
        level = text(finding.level.ljust(_LEVEL_WIDTH), _STYLES[finding.level])
        subject = text(f"{finding.subject}:", "bold")
        console().print(level, subject, text(f" {finding.cause}"), sep="", soft_wrap=True)
        if finding.remedy:
            print_line(" " * _LEVEL_WIDTH + finding.remedy)
    counts = Counter(finding.level for finding in findings)
    print_line()
    print_line(f"{_counted(counts['failure'], 'failure')}, {_counted(counts['warning'], 'warning')}")


def _counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
