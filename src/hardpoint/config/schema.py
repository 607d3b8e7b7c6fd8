"""A JSON Schema (draft 7) from the config's types. It follows binding.py, and takes all that the agent takes.

It refuses what a key's name, type, range or shape rules out. What a class checks beyond that passes.
"""

import collections.abc
import math
import re
import typing
from collections.abc import Collection, Mapping
from typing import Any, Literal

from msgspec import Struct

from hardpoint._util.shapes import Json
from hardpoint.api.provider import Provider
from hardpoint.config import DEVICES, MAX_ENTRIES, Options
from hardpoint.config.binding import BOOLEANS, annotated, field_keys, is_struct, item_type, members
from hardpoint.config.forms import LONG, short_forms
from hardpoint.config.patterns import any_case, any_spelling, numerals, stripped

Schema = dict[str, Any]

PREFIX = "config."  # of every definition
ROOT = f"{PREFIX}file"
_NULL = {"type": "null"}
_EXPONENT = r"-?[0-9]+(\.[0-9]+)?[eE][-+]?[0-9]+"


def definitions(kinds: Mapping[str, type[Provider]], helm: bool) -> dict[str, Schema]:
    """Other sections may hold anything, as they may be another package's.

    Helm merges a pool's mappings into the default's, so with `helm` only a list's items must be complete.
    """
    writer = _Writer(helm)
    keys = writer.fields(Options, whole=not helm)
    for section, kind in kinds.items():
        name = field_keys(kind).get("name")
        if name and name.required:  # each entry of a list has one
            entry = writer.entry(kind)
            keys[section] = {"type": ["array", "null"], "items": entry, "maxItems": MAX_ENTRIES}
            keys[section]["uniqueItems"] = True
        else:
            keys[section] = writer.struct(kind, whole=False)
    root = _mapping(keys, strict=False)
    root["patternProperties"][any_spelling("device")] = keys[DEVICES]
    root["allOf"] += [_either(DEVICES, "device", _NULL), _either("apiVersion", "kind", _NULL)]
    return {ROOT: root, **dict(sorted(writer.defined.items()))}


class _Writer:
    def __init__(self, helm: bool) -> None:
        self._helm = helm
        self._names: dict[tuple[type, bool], str] = {}
        self.defined: dict[str, Schema] = {}

    def entry(self, kind: type[Provider]) -> Schema:
        given = field_keys(Options)  # as `domain` is, by the file
        schema = long = self.struct(kind, True, given)
        if not (forms := short_forms(kind)):
            return schema
        for key, form in reversed(list(forms.items())):
            schema = {"if": _lacks(key), "then": schema, "else": self.struct(form, True, given)}
        key, form = next(iter(forms.items()))
        word = self._value(field_keys(form)[key].type, True)
        names: Schema = {
            each.encode_name: {} for form in forms.values() for each in field_keys(form).values()
        }
        mapping = {"if": _lacks(LONG), "then": schema, "else": long}
        entry = {"if": {"type": "string"}, "then": word, "else": mapping}
        name = f"{PREFIX}{kind.__name__}.entry"
        self.defined[name] = entry | {"properties": names, "examples": word["examples"]}
        return {"$ref": f"#/definitions/{name}"}

    def struct(self, struct: type[Struct], whole: bool, given: Collection[str] = ()) -> Schema:
        whole = whole or not (self._helm or issubclass(struct, Provider))
        if (name := self._names.get((struct, whole))) is None:
            name = PREFIX + struct.__name__
            while name in self._names.values():
                name += "_"
            self._names[struct, whole] = name
            schema = _mapping(self.fields(struct, whole), struct.__struct_config__.forbid_unknown_fields)
            for key, field in field_keys(struct).items():
                if whole and field.required and key not in given:
                    schema["allOf"].append(_required(field.encode_name))
                    schema["type"] = "object"
            if pair := getattr(struct, "either", None):
                schema["allOf"].append(_either(pair[0], pair[1], {"maxItems": 0}))
            self.defined[name] = schema
        return {"$ref": f"#/definitions/{name}"}

    def fields(self, struct: type[Struct], whole: bool) -> dict[str, Schema]:
        keys = {}
        for field in field_keys(struct).values():
            keys[field.encode_name] = self._value(field.type, whole)
            if isinstance(field.default, int | float | str) and field.default != "":
                keys[field.encode_name] |= {"default": field.default}
        return keys

    def _value(self, wanted: Any, whole: bool) -> Schema:
        """Null always passes, since a key with no value counts as absent."""
        if len(choices := members(wanted)) > 1:
            return {"anyOf": [self._value(each, whole) for each in choices]}
        if (wanted := choices[0]) == Json:
            return {"type": ["object", "null"]}
        if item := item_type(wanted):
            return {"type": ["array", "null"], "items": self._present(item, True)}
        if is_struct(wanted):
            schema = self.struct(wanted, whole)
            return {"if": _NULL, "else": schema}
        base, facts = annotated(wanted)
        origin, arguments = typing.get_origin(base), typing.get_args(base)
        notes = {key: facts[key] for key in ("description", "examples") if key in facts}
        if origin is Literal:
            return _choice(list(arguments), [str(each) for each in arguments]) | notes
        if base is bool:
            return _choice([True, False, 1, 0], BOOLEANS) | {"examples": [True, False]} | notes
        if base in (int, float):
            return _number(base is int, facts) | notes
        if base is str:
            return self._text(facts) | notes
        if origin in (dict, collections.abc.Mapping) and arguments:
            schema = {"type": ["object", "null"], "additionalProperties": self._present(arguments[1], whole)}
            if pattern := annotated(arguments[0])[1].get("pattern"):
                schema["propertyNames"] = {"pattern": f"^({pattern})$"}
            return schema
        return {}

    def _present(self, wanted: Any, whole: bool) -> Schema:
        if is_struct(wanted):
            return self.struct(wanted, whole)
        schema = self._value(wanted, whole)
        if isinstance(schema.get("type"), list) and len(members(wanted)) == 1:
            return schema | {"type": [each for each in schema["type"] if each != "null"]}
        return schema

    def _text(self, facts: Mapping[str, Any]) -> Schema:
        pattern = facts.get("pattern") or (r"\S[\s\S]*" if facts.get("min_length") else "")
        types = ["string", "null"]
        schema: Schema = {"type": types}
        if not (self._helm and facts.get("quoted")):  # to the agent, these are the characters typed
            fits = re.compile(pattern or ".*").fullmatch
            types += [name for name, text in (("number", "1"), ("boolean", "true")) if fits(text)]
            if fits("1") and not fits("-1"):
                schema["minimum"] = 0
        if "max_length" in facts:
            schema["maxLength"] = facts["max_length"]
        return schema | ({"pattern": stripped(pattern)} if pattern else {})


def _mapping(keys: Mapping[str, Schema], strict: bool) -> Schema:
    notes = ("description", "default", "examples")
    schema: Schema = {
        "type": ["object", "null"],
        "patternProperties": {any_spelling(key): value for key, value in keys.items()},
        # For editors, which complete only names. With the rules here too, Helm would say everything twice.
        "allOf": [{"properties": {key: {n: v[n] for n in notes if n in v} for key, v in keys.items()}}],
    }
    if strict:  # but an unknown key with no value is absent too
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


def _number(whole: bool, facts: Mapping[str, Any]) -> Schema:
    names = {"ge": "minimum", "le": "maximum", "gt": "exclusiveMinimum", "lt": "exclusiveMaximum"}
    bounds = {name: facts[key] for key, name in names.items() if key in facts}
    low, high = facts.get("ge", facts.get("gt", -1)), facts.get("le", facts.get("lt"))
    digits = numerals(max(0, math.floor(low)), None if high is None else max(0, math.floor(high)))
    negative = "|-[0-9]+" if low < 0 else "|-0" if low == 0 else ""
    quoted = rf"({digits}{negative})(\.{'0' if whole else '[0-9]'}+)?|{_EXPONENT}"
    return {
        "type": ["integer" if whole else "number", "string", "null"],
        **bounds,
        "pattern": stripped(quoted),
    }
