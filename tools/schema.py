"""`make schema`: writes the config's JSON Schema (draft 7) for editors, and its part of the chart's.

The schema follows config/binding.py, and takes all that the agent takes. It refuses what a key's name, type,
range or shape rules out. What a class checks beyond that passes.

In values.schema.json this writes the definitions named config.*, one to a line. The rest is edited by hand.
"""

import collections.abc
import json
import math
import pkgutil
import re
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from hardpoint._util import shapes
from hardpoint._util.shapes import Json
from hardpoint.api.provider import Provider
from hardpoint.config import DEVICES, MAX_ENTRIES, Options, options
from hardpoint.config.binding import BOOLEANS, annotated, field_keys, is_struct, item_type, members
from hardpoint.config.sections import LONG, short_forms
from hardpoint.linux.quantity import UNITS
from hardpoint.providers import BUILT_IN
from hardpoint.providers.files import paths, short, usb
from tools.patterns import any_case, any_spelling, numerals, stripped

REPO = Path(__file__).resolve().parent.parent
EDITORS = REPO / "docs/config.schema.json"
CHART = REPO / "charts/hardpoint/values.schema.json"

Schema = dict[str, Any]

_PREFIX = "config."
_ROOT = f"{_PREFIX}file"
_OPENING = '  "definitions": {\n'
_NULL = {"type": "null"}
_ALL_TYPES = ("string", "number", "boolean", "array", "object", "null")
_NOT_BLANK = r"\S[\s\S]*"
_EXPONENT = r"-?[0-9]+(\.[0-9]+)?[eE][-+]?[0-9]+"
_BOUNDS = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
_WORDINGS = {
    annotated(shaped)[1]["pattern"]: words
    for shaped, words in (
        (shapes.Domain, "a domain in lower case, such as example.com"),
        (shapes.Name, "a name of up to 63 letters and digits, with any - _ or . between them"),
        (shapes.PathOrEmpty, "an absolute path"),
        (typing.get_args(shapes.Env)[0], "the name of a variable, such as TZ"),
        (options.Expect, "DOMAIN/NAME=AMOUNT, with commas between several, such as devic.es/zigbee=1"),
        (paths.Glob, "a path or a glob, such as /dev/ttyUSB*, with each [ closed"),
        (paths.PathType, "Device or Mount"),
        (paths.Permissions, "any of the letters r, w and m"),
        (short.Ids, "VENDOR:PRODUCT as lsusb shows them, such as 10c4:ea60, with or without :SERIAL"),
        (usb.Hex, "up to four hex digits in quotes, as lsusb shows them"),
        (usb.Port, "a name in /sys/bus/usb/devices, such as 1-1.2"),
    )
}


def wanted() -> dict[Path, str]:
    """The text that each of the two files should have."""
    lines = CHART.read_text().splitlines(keepends=True)
    by_hand = "".join(line for line in lines if not line.startswith(f'    "{_PREFIX}'))
    head, tail = by_hand.split(_OPENING)
    editors = f"""{{
  "$schema": "http://json-schema.org/draft-07/schema#",
  "title": "hardpoint's config file",
  "allOf": [{{"$ref": "#/definitions/{_ROOT}"}}],
{_OPENING}{_definitions(helm=False)}
  }}
}}
"""
    return {EDITORS: editors, CHART: f"{head}{_OPENING}{_definitions(helm=True)},\n{tail}"}


def _definitions(helm: bool) -> str:
    writer = _Writer(helm)
    root = writer.root({section: pkgutil.resolve_name(name) for section, name in BUILT_IN.items()})
    definitions = {_ROOT: root, **dict(sorted(writer.defined.items()))}
    if helm:
        definitions = _in_words(definitions)
    return ",\n".join(f'    "{name}": {json.dumps(schema)}' for name, schema in definitions.items())


def _in_words(schema: Any) -> Any:
    """Helm quotes a pattern that is not met. For a constant it says "value must be", and then our words."""
    if isinstance(schema, list):
        return [_in_words(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    # What fails under `if` is never shown.
    worded = {key: value if key == "if" else _in_words(value) for key, value in schema.items()}
    if isinstance(schema.get("pattern"), str):
        worded["if"] = {"pattern": worded.pop("pattern")}
        worded["else"] = {"const": _wording(schema)}
    return worded


def _wording(schema: Schema) -> str:
    types = schema.get("type", ())
    example = f", such as {schema['examples'][0]}" if schema.get("examples") else ""
    for unit, words in (("seconds", "a time, such as 30 or 5m"), ("bytes", "a size, such as 64Mi")):
        if UNITS[unit].syntax in schema["pattern"]:
            return words
    if "integer" in types and "maximum" in schema:
        return f"a whole number from {schema.get('minimum', 0)} to {schema['maximum']}{example}"
    if "integer" in types:
        return f"a whole number{example}"
    for pattern, words in _WORDINGS.items():
        if schema["pattern"] in (stripped(pattern), f"^({pattern})$"):
            return words
    if schema["pattern"] == stripped(_NOT_BLANK):
        return "text that is not empty"
    if example:
        return f"of the right form{example}"
    return "of the right form, which `hardpoint check` on this file explains"


class _Writer:
    """`complete` says that a mapping must have its required keys.

    Helm merges a pool's mappings into the default's, so for Helm only a list's items must be complete.
    """

    def __init__(self, helm: bool) -> None:
        self._helm = helm
        self._names: dict[tuple[type, bool], str] = {}
        self.defined: dict[str, Schema] = {}

    def root(self, kinds: Mapping[str, type[Provider]]) -> Schema:
        """Other sections may hold anything, as they may be another package's."""
        keys = self._fields(Options, complete=not self._helm)
        for section, kind in kinds.items():
            name = field_keys(kind).get("name")
            is_list = name is not None and name.required
            if is_list:
                items = {"items": self._entry(kind), "maxItems": MAX_ENTRIES, "uniqueItems": True}
                keys[section] = {"type": ["array", "null"], **items}
            else:
                keys[section] = self._struct(kind, complete=False)
        root = _mapping(keys, strict=False)
        root["patternProperties"][any_spelling("device")] = keys[DEVICES]
        root["allOf"] += [_either(DEVICES, "device", _NULL), _either("apiVersion", "kind", _NULL)]
        return root

    def _entry(self, kind: type[Provider]) -> Schema:
        """An item of a list section: a word, a short form or the long form."""
        inherited = field_keys(Options)  # the file sets `domain` for every entry
        long = self._struct(kind, True, inherited)
        forms = short_forms(kind)
        if not forms:
            return long
        short = long
        for key, form in reversed(list(forms.items())):
            short = {"if": _lacks(key), "then": short, "else": self._struct(form, True, inherited)}
        word_key, word_form = next(iter(forms.items()))
        word = self._value(field_keys(word_form)[word_key].type, True)
        names = [field.encode_name for form in forms.values() for field in field_keys(form).values()]
        name = f"{_PREFIX}{kind.__name__}.entry"
        self.defined[name] = {
            "if": {"type": "string"},
            "then": word,
            "else": {"if": _lacks(LONG), "then": short, "else": long},
            "properties": {key: {} for key in names},
            "examples": word["examples"],
        }
        return {"$ref": f"#/definitions/{name}"}

    def _struct(self, struct: type[Struct], complete: bool, inherited: Collection[str] = ()) -> Schema:
        complete = complete or not (self._helm or issubclass(struct, Provider))
        if (struct, complete) not in self._names:
            name = _PREFIX + struct.__name__
            while name in self._names.values():
                name += "_"
            self._names[struct, complete] = name
            self.defined[name] = self._define(struct, complete, inherited)
        return {"$ref": f"#/definitions/{self._names[struct, complete]}"}

    def _define(self, struct: type[Struct], complete: bool, inherited: Collection[str]) -> Schema:
        schema = _mapping(self._fields(struct, complete), struct.__struct_config__.forbid_unknown_fields)
        for key, field in field_keys(struct).items():
            if complete and field.required and key not in inherited:
                schema["allOf"].append(_required(field.encode_name))
                schema["type"] = "object"
        rivals = getattr(struct, "either", None)
        if rivals:
            schema["allOf"].append(_either(rivals[0], rivals[1], {"maxItems": 0}))
        return schema

    def _fields(self, struct: type[Struct], complete: bool) -> dict[str, Schema]:
        keys = {}
        for field in field_keys(struct).values():
            keys[field.encode_name] = self._value(field.type, complete)
            if isinstance(field.default, int | float | str) and field.default != "":
                keys[field.encode_name] |= {"default": field.default}
        return keys

    def _value(self, wanted: Any, complete: bool) -> Schema:
        """Null always passes, since a key with no value counts as absent."""
        choices = members(wanted)
        if len(choices) > 1:
            return {"anyOf": [self._value(choice, complete) for choice in choices]}
        wanted = choices[0]
        if wanted == Json:
            return {"type": ["object", "null"]}
        if item_type(wanted):
            return {"type": ["array", "null"], "items": self._not_null(item_type(wanted), True)}
        if is_struct(wanted):
            return {"if": _NULL, "else": self._struct(wanted, complete)}
        base, facts = annotated(wanted)
        if typing.get_origin(base) in (dict, collections.abc.Mapping) and typing.get_args(base):
            return self._dictionary(base, complete)
        return self._scalar(base, facts)

    def _dictionary(self, wanted: Any, complete: bool) -> Schema:
        key_type, value_type = typing.get_args(wanted)
        schema = {"type": ["object", "null"], "additionalProperties": self._not_null(value_type, complete)}
        _, key_facts = annotated(key_type)
        if key_facts.get("pattern"):
            schema["propertyNames"] = {"pattern": f"^({key_facts['pattern']})$"}
        return schema

    def _scalar(self, base: Any, facts: Mapping[str, Any]) -> Schema:
        notes = {key: facts[key] for key in ("description", "examples") if key in facts}
        if typing.get_origin(base) is Literal:
            values = list(typing.get_args(base))
            return _choice(values, [str(value) for value in values]) | notes
        if base is bool:
            return _choice([True, False, 1, 0], BOOLEANS) | {"examples": [True, False]} | notes
        if base in (int, float):
            return _number(base is int, facts) | notes
        if base is str:
            return self._text(facts) | notes
        return {}

    def _not_null(self, wanted: Any, complete: bool) -> Schema:
        if is_struct(wanted):
            return self._struct(wanted, complete)
        schema = self._value(wanted, complete)
        types = schema.get("type", _ALL_TYPES)
        return schema | {"type": [name for name in types if name != "null"]}

    def _text(self, facts: Mapping[str, Any]) -> Schema:
        pattern = facts.get("pattern") or (_NOT_BLANK if facts.get("min_length") else "")
        types = ["string", "null"]
        schema: Schema = {"type": types}
        if not (self._helm and facts.get("quoted")):
            # To the agent, a number or a boolean is the characters that were typed.
            fits = re.compile(pattern or ".*").fullmatch
            types += [name for name, text in (("number", "1"), ("boolean", "true")) if fits(text)]
            if fits("1") and not fits("-1"):
                schema["minimum"] = 0
        if "max_length" in facts:
            schema["maxLength"] = facts["max_length"]
        if pattern:
            schema["pattern"] = stripped(pattern)
        return schema


def _mapping(keys: Mapping[str, Schema], strict: bool) -> Schema:
    # Editors complete only plain names. With the rules here too, Helm would say everything twice.
    for_editors = {
        key: {note: value[note] for note in ("description", "default", "examples") if note in value}
        for key, value in keys.items()
    }
    schema: Schema = {
        "type": ["object", "null"],
        "patternProperties": {any_spelling(key): value for key, value in keys.items()},
        "allOf": [{"properties": for_editors}],
    }
    if strict:
        # An unknown key with no value counts as absent, and so passes.
        known = {"patternProperties": {any_spelling(*keys): True}}
        schema["if"] = known | {"additionalProperties": _NULL}
        schema["else"] = known | {"additionalProperties": False}
    return schema


def _lacks(key: str, empty: Mapping[str, Any] = _NULL) -> Schema:
    return {"patternProperties": {any_spelling(key): empty}}


def _required(key: str) -> Schema:
    return {"if": _lacks(key), "then": {"required": [key], "properties": {key: {"not": _NULL}}}}


def _either(first: str, second: str, empty: Mapping[str, Any]) -> Schema:
    return {"if": _lacks(first, empty), "else": _lacks(second, empty)}


def _choice(values: list[Any], words: Collection[str]) -> Schema:
    spelled = {"type": ["string", "null"], "pattern": any_case(words)}
    return {"if": spelled, "else": {"enum": values}, "examples": values}


def _number(is_whole: bool, facts: Mapping[str, Any]) -> Schema:
    bounds = {name: facts[key] for key, name in _BOUNDS.items() if key in facts}
    pattern = _quoted_number(is_whole, facts)
    if "unit" in facts:
        pattern += f"|{UNITS[facts['unit']].syntax}"
    return {
        "type": ["integer" if is_whole else "number", "string", "null"],
        **bounds,
        "pattern": stripped(pattern),
    }


def _quoted_number(is_whole: bool, facts: Mapping[str, Any]) -> str:
    low = facts.get("ge", facts.get("gt", -1))
    high = facts.get("le", facts.get("lt"))
    whole_part = numerals(max(0, math.floor(low)), None if high is None else max(0, math.floor(high)))
    if low < 0:
        whole_part += "|-[0-9]+"
    elif low == 0:
        whole_part += "|-0"
    decimal = "0" if is_whole else "[0-9]"
    return rf"({whole_part})(\.{decimal}+)?|{_EXPONENT}"


if __name__ == "__main__":
    for path, text in wanted().items():
        path.write_text(text)
