"""Reading YAML and JSON that users wrote, within limits."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import msgspec
import yaml

from hardpoint._util.errors import ConfigError

MAX_DEPTH = 64
MAX_VALUES = 500_000  # with aliases expanded

_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_JSON_VALUE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[{]|[^\s,:"\[\]{}]++', re.DOTALL)
_JSON_STRING = re.compile(rb'"(?:[^"\\\n]++|\\.)*+"?')
_COMMENT = re.compile(rb"(?<![^\s,\[\]{}\"])(//|/\*)")
# What pasting leaves in a file. The parser's own words for these do not name them.
_PASTING_MISTAKES = {
    r"^\s*```": "a Markdown fence: remove it",
    r"[\u00a0\u2007\u202f\u3000]": "a non-breaking or wide space: type an ordinary one",
    r"(^|\s)(//|/\*)": "a comment of a kind that neither format has: remove it",
    r"[\u201c\u201d]": "curly quotes: type straight ones",
    r"\{\{": "'{{': is this a template not yet filled in?",
}


def read_limited(stream: IO[bytes], source: str, max_bytes: int) -> bytes:
    content = stream.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise ConfigError(f"{source}: larger than the limit of {max_bytes // 2**20} MiB")
    return content


@contextmanager
def yaml_errors(source: str, content: bytes = b"") -> Iterator[None]:
    """Turn PyYAML's errors into one line that names the place."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        if "nesting depth" in problem:  # libyaml looks ahead, and meets its own limit first
            raise ConfigError(f"{source}, line {number}: {_TOO_DEEP}") from error
        usual = "check brackets, quotes and indentation, which takes spaces and no tabs"
        remedy = _pasting_mistake(content, number) or usual
        raise ConfigError(
            f"{source}, line {number}: not valid YAML or JSON ({problem:.200}); {remedy}"
        ) from error
    except (yaml.YAMLError, UnicodeError) as error:
        raise ConfigError(f"{source}: not text ({str(error).splitlines()[0]}); save it as UTF-8") from error


def _pasting_mistake(content: bytes, failed_line: int) -> str:
    """Looks at the two lines before as well, since the parser often stumbles only later."""
    numbered = enumerate(io.BytesIO(content), 1)
    nearby = list(itertools.islice(numbered, max(failed_line - 3, 0), failed_line))
    for number, line in reversed(nearby):
        text = line.decode("utf-8-sig", errors="replace")
        for pattern, words in _PASTING_MISTAKES.items():
            if re.search(pattern, text):
                return f"line {number} has {words}"
    return ""


def json_as_yaml(content: bytes) -> bytes:
    """The same document on the same lines, for a YAML parser. Anything but valid JSON is left as it is.

    JSON's strings are not all YAML's, which have no surrogate pairs, and no raw C1 control characters.
    """
    try:
        msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8), type=msgspec.Raw)
        return _JSON_STRING.sub(_yaml_string, content)
    except (ValueError, RecursionError):
        return content


def _yaml_string(token: re.Match[bytes]) -> bytes:
    text: str = json.loads(token[0].decode())
    return b'"' + text.encode("unicode_escape").replace(b'"', b'\\"') + b'"'


def refuse_non_json(content: bytes, source: str) -> None:
    """For a file that should be JSON. A YAML parser would take it for empty, or a comment for text."""
    content = content.removeprefix(codecs.BOM_UTF8)
    if content.strip() in (b"", b"null"):
        state = "holds only null" if content.strip() else "is empty"
        raise ConfigError(f"{source}: {state}, so this is not JSON with settings; was it cut short?")
    outside_strings = _JSON_STRING.sub(b'""', content)
    comment = _COMMENT.search(outside_strings)
    if comment:
        line = outside_strings.count(b"\n", 0, comment.start()) + 1
        raise ConfigError(f"{source}, line {line}: JSON has no comments; remove this one")


def check_json_limits(text: str, source: str) -> None:
    """Count the values of JSON before any is built."""
    if next(itertools.islice(_JSON_VALUE.finditer(text), MAX_VALUES, None), None):
        raise ConfigError(f"{source}: more than the limit of {MAX_VALUES:,} values")


@dataclass
class _Collection:
    anchor: str | None
    values_before: int
    levels: int = 0  # of the deepest thing in it so far


class _Tally:
    """The size and depth of a YAML stream so far, with each use of an alias counted as what it stands for."""

    def __init__(self, max_values: int) -> None:
        self._max_values = max_values
        self._values = 0
        self._anchored: dict[str | None, tuple[int, int]] = {}  # each anchor's values and levels
        self._open: list[_Collection] = []

    def add(self, event: yaml.Event) -> str:
        """Gives the problem, if this event passes a limit."""
        levels = self._count(event)
        if self._open:
            self._open[-1].levels = max(self._open[-1].levels, levels)
        if len(self._open) + levels > MAX_DEPTH:
            return _TOO_DEEP
        if self._values > self._max_values:
            return f"more than the limit of {self._max_values:,} values, counting each use of an alias"
        if isinstance(event, yaml.AliasEvent) and any(outer.anchor == event.anchor for outer in self._open):
            return f"the alias *{event.anchor} contains itself"
        return ""

    def _count(self, event: yaml.Event) -> int:
        """Gives the levels of the value that this event completes."""
        values, levels = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            self._open.append(_Collection(event.anchor, self._values))
            values = 1
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = self._open.pop()
            levels = closed.levels + 1
            self._anchored[closed.anchor] = self._values - closed.values_before, levels
        elif isinstance(event, yaml.ScalarEvent):
            # Long text counts as many values, or aliases to it would multiply it unnoticed.
            values = 1 + len(event.value) // 100
            self._anchored[event.anchor] = values, 0
        elif isinstance(event, yaml.AliasEvent):
            values, levels = self._anchored.get(event.anchor, (1, 0))
        self._values += values
        return levels


def check_limits(content: bytes, source: str, max_values: int = MAX_VALUES) -> None:
    """Refuse deep nesting and alias bombs from the event stream, before anything is built."""
    tally = _Tally(max_values)
    with yaml_errors(source, content):
        for event in yaml.parse(content, yaml.CSafeLoader):
            problem = tally.add(event)
            if problem:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise ConfigError(f"{source}, line {line}: {problem}")
