"""Command lines as Go's `flag` package reads them. Pure."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hardpoint._util.errors import ConfigError
from hardpoint._util.gosyntax import boolean

_INTEGER = re.compile(
    r"[-+]?(?:0x(?:_?[0-9a-f])+|0b(?:_?[01])+|0o(?:_?[0-7])+|(?P<octal>0(?:_?[0-7])*)|[1-9](?:_?[0-9])*)",
    re.ASCII | re.IGNORECASE,
)
_MAX_INTEGER_LENGTH = 80


def integer(text: str) -> int:
    """As in Go, 010 is eight and 0x10 is sixteen."""
    match = _INTEGER.fullmatch(text) if len(text) <= _MAX_INTEGER_LENGTH else None
    if not match:
        raise ValueError("write a whole number")
    return int(text, 8 if match["octal"] else 0)


class Flag(NamedTuple):
    help: str = ""
    convert: Callable[[str], Any] = str  # raises ValueError; a `boolean` flag takes no next word
    repeats: bool = False  # gives a list; otherwise the last one wins


class Parsed(NamedTuple):
    flags: dict[str, Any]  # only those that were given
    arguments: list[str]


def parse(words: Sequence[str], known: Mapping[str, Flag], interspersed: bool = False) -> Parsed:
    """Flags end at `--` and, unless `interspersed`, at the first word that is no flag. Raises ConfigError."""
    parsed = Parsed({}, [])
    rest = iter(words)
    for word in rest:
        if word == "--":
            break
        if word == "-" or not word.startswith("-"):
            parsed.arguments.append(word)
            if interspersed:
                continue
            break
        name, value = _read_flag(word, rest, known)
        if known[name].repeats:
            parsed.flags.setdefault(name, []).append(value)
        else:
            parsed.flags[name] = value
    parsed.arguments.extend(rest)
    return parsed


def _read_flag(word: str, rest: Iterator[str], known: Mapping[str, Flag]) -> tuple[str, Any]:
    """Gives its name and its value, which may be the next word."""
    typed, equals, attached = word.partition("=")
    name = typed.removeprefix("-").removeprefix("-")
    if name not in known:
        raise ConfigError(f"{typed[:60]}: unknown flag; {_hint(name, known)}")
    convert = known[name].convert
    text: str | None = attached
    if not equals:
        text = "true" if convert is boolean else next(rest, None)
    if text is None:
        raise ConfigError(f"{typed} needs a value; write {typed}=VALUE")
    try:
        return name, convert(text)
    except ValueError as error:
        raise ConfigError(f"{typed}: {text[:60]!r} will not do; {error}") from error


def _hint(name: str, known: Mapping[str, Flag]) -> str:
    import difflib

    close = difflib.get_close_matches(name[:60], known, n=1, cutoff=0.7)
    return f"did you mean --{close[0]}?" if close else "--help lists them"
