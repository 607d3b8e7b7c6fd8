"""Results on stdout, for people and for programs."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator

import click
import msgspec
import yaml
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID
from rich.text import Text

from hardpoint._util.logs import printable

_PIPE_WIDTH = 10_000  # With this, grep sees whole rows.


def text(content: object, style: str = "") -> Text:
    """Shown as it is: neither markup nor control characters take effect."""
    return Text(printable(str(content)), style)


def console() -> Console:
    return Console(highlight=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)


def print_line(content: object = "", style: str = "") -> None:
    console().print(text(content, style), soft_wrap=True)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.echo(f"warning: {printable(warning)}", err=True)


def print_table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """As kubectl does, it never folds a cell. rich's own table takes seconds for a fleet's rows."""
    out = console()
    colours = out.color_system and not out.no_color
    lines = [[text(header, "bold") for header in headers]]
    for row in rows:
        lines.append([cell if isinstance(cell, Text) else text(cell) for cell in row])
    widths = [max(cell.cell_len for cell in column) for column in zip(*lines, strict=True)]

    def padded(cell: Text, width: int) -> str:
        shown = out.get_style(cell.style).render(cell.plain) if colours and cell.style else cell.plain
        return shown + " " * (width - cell.cell_len)

    print("\n".join("  ".join(map(padded, line, widths)).rstrip() for line in lines))


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[str, int | None], None]]:
    """Each kind of thing that is counted gets a bar. They are drawn only on a terminal, and leave nothing."""
    columns = "Reading {task.description}", BarColumn(), MofNCompleteColumn()
    out = Console(stderr=True)
    shown = out.is_interactive and out.file.isatty()
    bars = Progress(*columns, console=out, transient=True)
    tasks: dict[str, TaskID] = {}

    def advance(what: str, total: int | None) -> None:
        if not shown:
            return
        if not tasks:  # Drawn any sooner, they would wipe out the prompt of a kubeconfig's login program.
            drawing.enter_context(bars)
        if what not in tasks:
            tasks[what] = bars.add_task(what, total=total)
        bars.advance(tasks[what])

    with contextlib.ExitStack() as drawing:
        yield advance


def print_document(document: object, output: str) -> None:
    """As JSON or YAML. Both are ASCII, so that a device's own strings cannot act on a terminal."""
    if output == "yaml":
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        plain = msgspec.json.decode(msgspec.json.encode(document))
        print(yaml.dump(plain, Dumper=dumper, sort_keys=False), end="")
        return
    formatted = msgspec.json.format(msgspec.json.encode(document)).decode()
    print(re.sub(r"[^\n -~]", lambda found: json.dumps(found[0])[1:-1], formatted))
