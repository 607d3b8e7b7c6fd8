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
from hardpoint.config.text import Retyped, Section
from hardpoint.linux.quantity import UNITS, is_likely_mebibytes

S = TypeVar("S", bound=msgspec.Struct)

BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_META_FACTS = ("ge", "gt", "le", "lt", "min_length", "max_length", "description", "examples")
_EXPECTED = "Expected "  # With this, msgspec starts to say what a type takes.
_PLAIN_WORDS = {
    "`int | str`": "a whole number or text",
    "`int`": "a whole number",
    "`float`": "a number",
    "`str`": "text",
    "`object`": "'key: value' lines",
}
_fields = functools.cache(msgspec.structs.fields)


class Entry(NamedTuple):
    """A value, with where it came from."""

    value: Any
    place: str  # a file and line, or a flag
    path: str = ""  # such as devices[0].groups

    @property
    def where(self) -> str:
        return f"{self.place}: {self.path}" if self.path else self.place

    def error(self, problem: str) -> "EntryError":
        return EntryError(self, problem)

    def keys(self) -> dict[str, "Entry"]:
        """A mapping's entries by folded key. A key with no value counts as absent."""
        if self.value is None:
            return {}
        if not isinstance(self.value, Mapping):
            raise self.error(f"expected 'key: value' lines, not {_describe(self.value)}")
        entries: dict[str, Entry] = {}
        for written, entry in self.pairs():
            key = fold(written)
            if key in entries:
                raise entry.error(f"already set as {entries[key].path}; remove one")
            if entry.value is not None:
                entries[key] = entry
        return entries

    def find(self, key: str) -> "Entry | None":
        """The entry of this key in any spelling, even if it has no value."""
        pairs = self.pairs() if isinstance(self.value, Mapping) else ()
        return next((entry for written, entry in pairs if fold(written) == fold(key)), None)

    def missing(self, key: str) -> ConfigError:
        """The error for a required key that `keys` does not give."""
        blank = self.find(key)
        if blank:
            return blank.error("has no value (null); give it one")
        if self.value is None and self.path.endswith("]"):
            return self.error("this item has no value (null); remove it")
        return self.error(f"{key} is missing; add it")

    def pairs(self) -> Iterator[tuple[str, "Entry"]]:
        """A mapping's keys and entries, as written."""
        for key, value in self.value.items():
            place = _places(self.value).get(key, self.place)
            yield key, Entry(value, place, f"{self.path}.{key}".removeprefix("."))

    def items(self) -> list["Entry"]:
        if not isinstance(self.value, list | tuple):
            remedy = "put it in [ ], or start each item with '- '"
            raise self.error(f"expected a list, not {_describe(self.value)}; {remedy}")
        entries = []
        for index, item in enumerate(self.value):
            # A mapping is on the line of its first key.
            place = next(iter(_places(item).values()), self.place)
            entries.append(Entry(item, place, f"{self.path}[{index}]"))
        return entries


class EntryError(ConfigError):
    def __init__(self, entry: Entry, problem: str) -> None:
        super().__init__(f"{entry.where}: {problem}")
        self.entry = entry
        self.problem = problem


class _WrongValueError(EntryError):
    """`wanted` is what to write in its place."""

    def __init__(self, entry: Entry, value: object, wanted: str) -> None:
        super().__init__(entry, f"{_describe(value)} will not do; write {wanted}")
        self.wanted = wanted


def _places(value: object) -> Mapping[str, str]:
    return value.places if isinstance(value, Section) else {}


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
    close = difflib.get_close_matches(key[:64], names, n=1, cutoff=0.7)
    if close:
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
            raise whole.missing(field.encode_name)
    with blaming(whole, entries):
        return struct(**values)


@contextlib.contextmanager
def blaming(whole: Entry, entries: Mapping[str, Entry]) -> Iterator[None]:
    """Gives a struct's own refusal its place. "key: problem" points at that key's line."""
    try:
        yield
    except (ValueError, TypeError) as error:
        key, _, problem = str(error).partition(": ")
        if fold(key) in entries:
            raise entries[fold(key)].error(problem) from error
        raise whole.error(str(error)) from error


def members(wanted: Any) -> list[Any]:
    """The members of a union, without None. Any other type is its own only member."""
    if typing.get_origin(wanted) not in (typing.Union, types.UnionType):
        return [wanted]
    return [member for member in typing.get_args(wanted) if member is not types.NoneType]


def item_type(wanted: Any) -> Any:
    """The type of a list's items. None if `wanted` is no list."""
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    is_open_tuple = origin is tuple and arguments[-1:] == (...,)
    if arguments and (origin in (list, collections.abc.Sequence) or is_open_tuple):
        return arguments[0]
    return None


def annotated(wanted: Any) -> tuple[Any, dict[str, Any]]:
    """The bare type, and what its annotations set, such as `le` or a shape's `pattern`."""
    if typing.get_origin(wanted) is not Annotated:
        return wanted, {}
    base, *notes = typing.get_args(wanted)
    facts: dict[str, Any] = {}
    for note in notes:
        if isinstance(note, msgspec.Meta):
            facts |= {name: getattr(note, name) for name in _META_FACTS if getattr(note, name) is not None}
            facts |= note.extra or {}
    return base, facts


def is_struct(wanted: Any) -> bool:
    return isinstance(wanted, type) and issubclass(wanted, msgspec.Struct)


def _convert(wanted: Any, entry: Entry, warnings: list[str]) -> Any:
    choices = members(wanted)
    if len(choices) > 1:
        return _convert_union(wanted, choices, entry, warnings)
    wanted = choices[0]
    origin, arguments = typing.get_origin(wanted), typing.get_args(wanted)
    if item_type(wanted):
        items = [_convert(arguments[0], item, warnings) for item in entry.items()]
        return items if origin is list else tuple(items)
    if is_struct(wanted):
        return bind(wanted, entry, entry.keys(), warnings)
    if wanted == Json:
        entry.keys()  # refuses anything but a mapping
        return _as_json(entry.value)
    if origin is Literal:
        return _choose({str(choice).lower(): choice for choice in arguments}, entry)
    if wanted is bool:
        return _choose(BOOLEANS, entry, "true or false")
    if origin in (dict, collections.abc.Mapping) and arguments and isinstance(entry.value, Mapping):
        if arguments[1] is bool:
            return {key: _convert(bool, value, warnings) for key, value in entry.pairs()}
        # Each value is tried by itself first, so that an error names its key.
        for _, value in entry.pairs():
            _check_quotes(arguments[1], value, warnings)
            _decode(arguments[1], value)
    _check_quotes(wanted, entry, warnings)
    value = _decode(wanted, entry)
    if annotated(wanted)[1].get("unit") == "bytes" and is_likely_mebibytes(value, str(entry.value)):
        warnings.append(
            f"{entry.where}: counts bytes, so it is only {value} of them; for MiB, write {value}Mi"
        )
    return value


def _check_quotes(wanted: Any, entry: Entry, warnings: list[str]) -> None:
    value = entry.value
    if not isinstance(value, Retyped):
        return
    _, facts = annotated(wanted)
    if facts.get("quoted"):
        raise entry.error(f"Helm does not take {value.typed} for text; put it in quotes")
    if value != value.typed:
        warnings.append(f"{entry.where}: Helm turns {value.typed} into {value}; put it in quotes")


def _convert_union(wanted: Any, choices: Sequence[Any], entry: Entry, warnings: list[str]) -> Any:
    is_list = isinstance(entry.value, list | tuple)
    if not is_list:
        # msgspec chooses first, as between tagged structs. It raises TypeError if it cannot tell them apart.
        with contextlib.suppress(ConfigError, TypeError):
            return _decode(wanted, entry)
    likely = [choice for choice in choices if bool(item_type(choice)) == is_list]
    errors = []
    for choice in likely or choices:
        try:
            return _convert(choice, entry, warnings)
        except EntryError as error:
            errors.append(error)
    first, *others = errors
    alternatives = [other.wanted for other in others if isinstance(other, _WrongValueError)]
    raise first.entry.error(", or ".join([first.problem, *alternatives]))


def _decode(wanted: Any, entry: Entry) -> Any:
    value = entry.value.strip() if isinstance(entry.value, str) else entry.value
    try:
        return msgspec.convert(_without_unit(wanted, value), wanted, strict=False)
    except UnicodeEncodeError as error:
        raise entry.error(f"{_describe(value)} is not UTF-8 text") from error
    except msgspec.ValidationError as error:
        remedy = _remedy(wanted, error)
        if remedy.startswith(_EXPECTED):
            raise _WrongValueError(entry, value, remedy.removeprefix(_EXPECTED)) from error
        raise entry.error(f"{_describe(value)} will not do; {remedy}") from error


def _without_unit(wanted: Any, value: Any) -> Any:
    """Turns 5m into 300, and 1Ki into 1024, for a setting that has that kind of unit."""
    _, facts = annotated(wanted)
    unit = UNITS.get(facts.get("unit", ""))
    if not (unit and isinstance(value, str) and len(value) < 64 and re.fullmatch(unit.syntax, value)):
        return value
    amount = unit.parse(value)
    return int(amount) if amount.denominator == 1 else float(amount)


def _remedy(wanted: Any, error: msgspec.ValidationError) -> str:
    remedy = str(error).split(", got")[0]
    for jargon, words in _PLAIN_WORDS.items():
        remedy = remedy.replace(jargon, words)
    _, facts = annotated(wanted)
    if "unit" in facts:
        remedy += f", in {facts['unit']} or with a unit as in {UNITS[facts['unit']].example}"
    elif facts.get("examples"):
        remedy += f" such as {facts['examples'][0]}"
    return remedy


def _as_json(value: Any, is_bare: bool = False) -> Any:
    """No field says what each scalar is, so its quotes do."""
    if isinstance(value, Mapping):
        bare = value.bare if isinstance(value, Section) else set()
        return {key: _as_json(inner, key in bare) for key, inner in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if is_bare and re.fullmatch(r"true|false|0|-?[1-9][0-9]{0,17}", str(value).lower()):
        return msgspec.json.decode(value.lower())
    return value


def _choose(choices: Mapping[str, Any], entry: Entry, hint: str = "") -> Any:
    word = str(entry.value).strip().lower()
    if word not in choices:
        raise _WrongValueError(entry, entry.value, hint or " or ".join(choices))
    return choices[word]


def _describe(value: object) -> str:
    if isinstance(value, Mapping):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    return "an empty value (null)" if value is None else repr(value)[:60]
