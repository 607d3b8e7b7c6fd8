"""Likely mistakes, which a start lets pass and a running agent refuses.

An edit of a ConfigMap reaches every node at once, so a mistyped key or a file that was cut short must not
take devices away from running agents.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from hardpoint._util.errors import ConfigError
from hardpoint.config.binding import Entry, UnknownKey, fold

# Messages by kind and key. The key has no line or index, so it stays the same when entries move.
Lint = Mapping[tuple[Literal["blank", "unknown"], str], list[str]]


def find_lint(whole: Entry, warnings: Iterable[str]) -> Lint:
    lint: dict[tuple[Literal["blank", "unknown"], str], list[str]] = defaultdict(list)
    if not whole.keys():
        lint["blank", ""].append(f"{whole.place}: holds no setting; if that is intended, write `devices: []`")
    for entry in _blanks(whole):
        lint["blank", _key(entry)].append(f"{entry.where}: has no value; give it one, or remove the key")
    for warning in warnings:
        if isinstance(warning, UnknownKey):
            lint["unknown", _key(warning.entry)].append(f"{warning.entry.where}: {warning.problem}")
    return dict(lint)


def blank_settings(lint: Lint) -> list[str]:
    """The messages that are not among the config's warnings."""
    return [message for (kind, _), messages in lint.items() if kind == "blank" for message in messages]


def refuse_new_lint(before: Lint, after: Lint) -> None:
    for key, messages in after.items():
        known = before.get(key, [])
        if len(messages) > len(known):
            new = [message for message in messages if message not in known]
            raise ConfigError(new[0] if new else messages[-1])


def _key(entry: Entry) -> str:
    return fold(re.sub(r"\[\d+\]", "", entry.path))


def _blanks(entry: Entry) -> Iterator[Entry]:
    """Keys and items with no value, as a file that was cut short or a template's missing variable leaves."""
    if entry.value is None and entry.path:
        yield entry
    elif isinstance(entry.value, Mapping):
        for _, child in entry.pairs():
            yield from _blanks(child)
    elif isinstance(entry.value, list):
        for item in entry.items():
            yield from _blanks(item)
