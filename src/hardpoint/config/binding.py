"""From text to typed settings, with errors that name the line, the key and the remedy."""

import collections.abc
import contextlib
import functools
import re
import types
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec

from hardpoint._util.errors import ConfigError
from hardpoint._util.shapes import Json
from hardpoint.config.text import Retyped

S = TypeVar("S", bound=msgspec.Struct)

BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_fields = functools.cache(msgspec.structs.fields)


class Entry(NamedTuple):
    """A value, with where it came from."""

    value: Any
    place: str  # a file and line, or a flag
    path: str = ""  # such as devices[0].groups

    @property
    def where(self) -> str:
        return f"{self.place}: {self.path}" if self.path else self.place

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.where}: {problem}")

    def keys(self) -> dict[str, "Entry"]:
        """A mapping's entries by folded key. A key with no value counts as absent."""
        if self.value is None:
            return {}
        if not isinstance(self.value, Mapping):
            raise self.error(f"expected 'key: value' lines, not {_describe(self.value)}")
        entries: dict[str, Entry] = {}
        for key, entry in self.pairs():
            if fold(key) in entries:
                raise entry.error(f"already set as {entries[fold(key)].path}; remove one")
            if entry.value is not None:
                entries[fold(key)] = entry
        return entries

    def pairs(self) -> Iterator[tuple[str, "Entry"]]:
        """A mapping's keys and entries, as written."""
        for key, value in self.value.items():
            place = getattr(self.value, "places", {}).get(key, self.place)
            yield key, Entry(value, place, f"{self.path}.{key}".removeprefix("."))

    def items(self) -> list["Entry"]:
        if not isinstance(self.value, list | tuple):
            raise self.error(f"expected a list, not {_describe(self.value)}; start each item with '- '")
        return [
            Entry(item, next(iter(getattr(item, "places", {}).values()), self.place), f"{self.path}[{index}]")
            for index, item in enumerate(self.value)
        ]


class UnknownKey(str):
    """A warning that a key was ignored."""

    entry: Entry
    problem: str

    def __new__(cls, entry: Entry, problem: str) -> "UnknownKey":
        warning = super().__new__(cls, f"{entry.where}: ignored {problem}")
        warning.entry, warning.problem = entry, problem
        return warning


def fold(key: str) -> str:
    """mountPath, mountpath and mount-path are one key."""
    return key.strip().lower().replace("-", "").replace("_", "")


def field_keys(struct: type[msgspec.Struct]) -> dict[str, msgspec.structs.FieldInfo]:
    return {fold(field.encode_name): field for field in _fields(struct)}


def unknown_key(key: str, known: Iterable[str]) -> str:
    import difflib

    names = {fold(name): name for name in known}
    if close := difflib.get_close_matches(key[:64], names, n=1, cutoff=0.7):
        return f"unknown key; did you mean {names[close[0]]}?"
    return f"unknown key; the keys here are {', '.join(names.values())}"


def bind(struct: type[S], whole: Entry, entries: Mapping[str, Entry], warnings: list[str]) -> S:
    """Build `struct` from the entries of `whole`."""
    fields = field_keys(struct)
    values = {}
    for key, entry in entries.items():
        if key in fields:
            values[fields[key].name] = _convert(fields[key].type, entry, warnings)
            continue
        problem = unknown_key(key, (field.encode_name for field in fields.values()))
        if struct.__struct_config__.forbid_unknown_fields:
            raise entry.error(problem)
        warnings.append(UnknownKey(entry, problem))
    for field in fields.values():
        if field.required and field.name not in values:
            raise whole.error(f"{field.encode_name} is missing; add it")
    with blaming(whole, entries):
        return struct(**values)


@contextlib.contextmanager
def blaming(whole: Entry, entries: Mapping[str, Entry]) -> Iterator[None]:
    """Gives a struct's own refusal its place. "key: problem" points at that key's line."""
    try:
        yield
    except (ValueError, TypeError) as error:
        key, _, problem = str(error).partition(": ")
        raise (
            entries[fold(key)].error(problem) if fold(key) in entries else whole.error(str(error))
        ) from error


def members(wanted: Any) -> list[Any]:
    """Of a union, without None. Any other type is its own only member."""
    union = typing.get_origin(wanted) in (typing.Union, types.UnionType)
    return [each for each in typing.get_args(wanted) if each is not types.NoneType] if union else [wanted]


def item_type(wanted: Any) -> Any:
    """None if it is no list."""
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    listed = origin in (list, collections.abc.Sequence) or (origin is tuple and arguments[-1:] == (...,))
    return arguments[0] if listed and arguments else None


def annotated(wanted: Any) -> tuple[Any, dict[str, Any]]:
    """The bare type, and what its annotations set, such as `le` or a shape's `pattern`."""
    base, *notes = typing.get_args(wanted) if typing.get_origin(wanted) is Annotated else (wanted,)
    facts: dict[str, Any] = {}
    for meta in (each for each in notes if isinstance(each, msgspec.Meta)):
        names = ("ge", "gt", "le", "lt", "min_length", "max_length", "description", "examples")
        facts |= {name: value for name in names if (value := getattr(meta, name)) is not None}
        facts |= meta.extra or {}
    return base, facts


def is_struct(wanted: Any) -> bool:
    return isinstance(wanted, type) and issubclass(wanted, msgspec.Struct)


def _convert(wanted: Any, entry: Entry, warnings: list[str]) -> Any:
    if len(choices := members(wanted)) > 1:
        return _convert_union(wanted, choices, entry, warnings)
    wanted, value = choices[0], entry.value
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if item_type(wanted):
        items = [_convert(arguments[0], item, warnings) for item in entry.items()]
        return items if origin is list else tuple(items)
    if is_struct(wanted):
        return bind(wanted, entry, entry.keys(), warnings)
    if wanted == Json:
        entry.keys()  # refuses anything but a mapping
        return _as_json(value)
    if origin in (dict, collections.abc.Mapping) and isinstance(value, Mapping) and arguments:
        for _, each in entry.pairs():  # so that an error names the key
            if isinstance(each.value, Retyped):
                _convert(arguments[1], each, warnings)
            _decode(arguments[1], each)
    if origin is Literal:
        return _choose({str(choice).lower(): choice for choice in arguments}, entry)
    if wanted is bool:
        return _choose(BOOLEANS, entry, "true or false")
    if isinstance(value, Retyped) and annotated(wanted)[1].get("quoted"):
        raise entry.error(f"Helm does not take {value.typed} for text; put it in quotes")
    if isinstance(value, Retyped) and value != value.typed:
        warnings.append(f"{entry.where}: Helm turns {value.typed} into {value}; put it in quotes")
    return _decode(wanted, entry)


def _convert_union(wanted: Any, choices: Sequence[Any], entry: Entry, warnings: list[str]) -> Any:
    listed = isinstance(entry.value, list | tuple)
    # msgspec's own choice comes first, as of a tagged struct. TypeError: it cannot tell the members apart.
    with contextlib.suppress(ConfigError, TypeError):
        if not listed:
            return _decode(wanted, entry)
    remedies = []
    for choice in [each for each in choices if bool(item_type(each)) == listed] or choices:
        try:
            return _convert(choice, entry, warnings)
        except ConfigError as error:
            remedies.append(str(error))
    others = (each.partition(" will not do; write ")[2] for each in remedies[1:])
    raise ConfigError(", or ".join([remedies[0], *filter(None, others)]))


def _decode(wanted: Any, entry: Entry) -> Any:
    value = entry.value.strip() if isinstance(entry.value, str) else entry.value
    try:
        return msgspec.convert(value, wanted, strict=False)
    except UnicodeEncodeError as error:
        raise entry.error(f"{_describe(value)} is not UTF-8 text") from error
    except msgspec.ValidationError as error:
        expected = str(error).split(", got")[0].replace("`int`", "a whole number").replace("`str`", "text")
        expected = expected.replace("`float`", "a number").replace("Expected", "write")
        expected = expected.replace("`object`", "'key: value' lines")
        if examples := annotated(wanted)[1].get("examples"):
            expected += f" such as {examples[0]}"
        raise entry.error(f"{_describe(value)} will not do; {expected}") from error


def _as_json(value: Any, bare: bool = False) -> Any:
    """No field says what each scalar is, so its quotes do."""
    if isinstance(value, Mapping):
        return {key: _as_json(each, key in getattr(value, "bare", ())) for key, each in value.items()}
    if isinstance(value, list):
        return [_as_json(each) for each in value]
    if bare and re.fullmatch(r"true|false|0|-?[1-9][0-9]{0,17}", str(value).lower()):
        return msgspec.json.decode(value.lower())
    return value


def _choose(choices: Mapping[str, Any], entry: Entry, hint: str = "") -> Any:
    try:
        return choices[str(entry.value).strip().lower()]
    except KeyError:
        raise entry.error(
            f"{_describe(entry.value)} will not do; write {hint or ' or '.join(choices)}"
        ) from None


def _describe(value: object) -> str:
    if isinstance(value, Mapping | list | tuple):
        return "a mapping" if isinstance(value, Mapping) else "a list"
    return "nothing" if value is None else repr(value)[:60]
