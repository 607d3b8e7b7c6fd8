"""Manifest files: reading them as kubectl does, finding their pods, and writing them back."""

import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar

import yaml

from hardpoint._util.documents import MAX_DEPTH, check_json_limits, check_limits, yaml_errors
from hardpoint._util.errors import ConfigError
from hardpoint.webhook.pod import ENCLAVE, EPC, PROVISION, QUOTE_PROVIDER

Object = dict[str, Any]

_TAG = "tag:yaml.org,2002:"
# These plain scalars are not text to Kubernetes. PyYAML's own rules differ on `n`, `1e3`, `12:30` and dates.
_NOT_TEXT = {
    "null": r"~|null|Null|NULL|",
    "bool": r"[yYnN]|yes|Yes|YES|no|No|NO|true|True|TRUE|false|False|FALSE|on|On|ON|off|Off|OFF",
    "int": r"[-+]?(0[xX][0-9a-fA-F_]+|0[bB][01_]+|0[oO]?[0-7_]*|[1-9][0-9_]*)",
    "float": r"[-+]?(\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}
# These keys lead from an object to what the mutation reads.
_SPELLINGS = {
    key.lower(): key
    for key in (
        *("kind", "items", "metadata", "annotations", "spec", "template", "jobTemplate", "containers"),
        *("initContainers", "restartPolicy", "resources", "limits", "requests"),
        *(EPC, ENCLAVE, PROVISION, QUOTE_PROVIDER),
    )
}
_POD_KINDS = {
    *("pod", "podtemplate", "replicationcontroller", "replicaset"),
    *("deployment", "statefulset", "daemonset", "job", "cronjob"),
}


class _Loader(yaml.CSafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_document(self, node: yaml.Node) -> Any:
        _refuse_repeated_keys(node)
        return super().construct_document(node)


class _Dumper(yaml.CSafeDumper):
    """Quotes text that either Kubernetes or PyYAML would read as something else."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar(_TAG + "str", text, style="|" if "\n" in text else None)


def _number(loader: _Loader, node: Any) -> int | float | str:
    """What only looks like one, such as `0x_` or a long key in hex, is text to Kubernetes."""
    text = str(loader.construct_scalar(node))
    digits = text.replace("_", "")
    try:
        if node.tag == _TAG + "float":
            return float(digits)
        is_octal = re.fullmatch(r"[-+]?0[0-7]+", digits)
        number = int(digits, 8 if is_octal else 0)
    except ValueError:
        return text
    max_bits = 64 if "x" in digits.lower() else 1024
    return text if number.bit_length() > max_bits else number


def _boolean(loader: _Loader, node: Any) -> bool:
    return str(loader.construct_scalar(node)).lower() in ("y", "yes", "true", "on")


for _name, _pattern in _NOT_TEXT.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _name, re.compile(rf"(?:{_pattern})\Z"), None)
_Loader.add_constructor(_TAG + "int", _number)
_Loader.add_constructor(_TAG + "float", _number)
_Loader.add_constructor(_TAG + "bool", _boolean)
_Loader.add_constructor(_TAG + "timestamp", lambda _, node: node.value)
_Dumper.add_representer(str, _Dumper.represent_text)


def load(content: bytes, source: str) -> list[Object]:
    """The objects of YAML documents or JSON values, with aliases expanded."""
    try:
        objects = []
        for number, document in enumerate(_documents(content, source), 1):
            values = document if isinstance(document, list) else [document]
            for value in values:
                if isinstance(value, dict) and isinstance(value.get("kind"), str):
                    objects.append(_as_json(value))
                elif value is not None:
                    raise ValueError(f"document {number} is not a Kubernetes object: it has no `kind`")
    except RecursionError as error:
        raise ConfigError(f"{source}: nested deeper than the limit of {MAX_DEPTH} levels") from error
    except ValueError as error:
        raise ConfigError(f"{source}: {error}") from error
    if not objects:
        raise ConfigError(f"{source}: holds no manifest")
    return objects


def to_yaml(objects: list[Object]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=2**20)


def to_json(objects: list[Object]) -> str:
    """Several objects become one List, as with kubectl."""
    whole = objects[0] if len(objects) == 1 else {"apiVersion": "v1", "kind": "List", "items": objects}
    return json.dumps(whole, indent=2) + "\n"


def pods(
    manifest: Object, list_kind: str = "", aliases: Collection[str] = ()
) -> Iterator[tuple[str, Object]]:
    """Each pod and pod template in an object, with a name for messages."""
    kind = str(manifest.get("kind") or list_kind.removesuffix("List"))  # A PodList's items may have none.
    items = manifest.get("items")
    if kind.lower().endswith("list") and isinstance(items, list):
        for item in items:
            if isinstance(item, dict):
                yield from pods(item, kind, aliases)
        return

    label = _label(kind, manifest.get("metadata"))
    found = [manifest] if kind.lower() == "pod" else list(_templates(manifest))
    # Outside its templates, a custom resource may spell its keys as it likes.
    with_known_keys = [manifest] if kind.lower() in _POD_KINDS else found
    spellings = _SPELLINGS | {alias.lower(): alias for alias in aliases}
    _refuse_wrong_case(with_known_keys, label, spellings)
    for pod in found:
        yield label, pod


def _label(kind: str, metadata: object) -> str:
    if not isinstance(metadata, dict):
        return kind
    name = metadata.get("name") or metadata.get("generateName")
    return f"{kind}/{name}" if name else kind


def _templates(value: object) -> Iterator[Object]:
    """They are found by shape, not by kind, so that custom workloads such as JobSets work too."""
    if isinstance(value, list):
        for item in value:
            yield from _templates(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            spec = item.get("spec") if isinstance(item, dict) else None
            if key.lower().endswith("template") and isinstance(spec, dict) and "containers" in spec:
                yield item
            else:
                yield from _templates(item)


def _refuse_wrong_case(
    value: object, label: str, spellings: Mapping[str, str], in_annotations: bool = False
) -> None:
    """Kubernetes would not see `Limits`, and a preview that changes nothing would not say why."""
    if isinstance(value, list):
        for item in value:
            _refuse_wrong_case(item, label, spellings)
    elif isinstance(value, dict):
        for key, item in value.items():
            right = spellings.get(key.strip().lower())
            if right and ("/" in right or not in_annotations):
                if key != right:
                    raise ConfigError(f"{label}: Kubernetes reads keys exactly; write {right!r}, not {key!r}")
                _refuse_wrong_case(item, label, spellings, in_annotations=key == "annotations")


def _documents(content: bytes, source: str) -> list[Any]:
    try:
        text = content.decode(json.detect_encoding(content))
        if not re.match(r"\s*[\[{]", text):
            raise json.JSONDecodeError("not an object or an array", "", 0)
        check_json_limits(text, source)
        return list(_json_values(text))
    except (json.JSONDecodeError, UnicodeError):
        check_limits(content, source)
        with yaml_errors(source):
            return list(yaml.load_all(content, _Loader))


def _json_values(text: str) -> Iterator[Any]:
    """YAML is not enough: it has no surrogate pairs, nor values in a row as jq prints them."""
    decoder, position = json.JSONDecoder(object_pairs_hook=_unique), 0
    visible = re.compile(r"\S")
    while start := visible.search(text, position):
        value, position = decoder.raw_decode(text, start.start())
        yield value


def _unique(pairs: list[tuple[str, Any]]) -> Object:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice")
        mapping[key] = value
    return mapping


def _refuse_repeated_keys(node: yaml.Node) -> None:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _refuse_repeated_keys(item)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, item in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if key.value in seen:
                    raise ValueError(
                        f"line {key.start_mark.line + 1}: the key {key.value!r} is given twice; "
                        "remove one, or put `---` between two objects"
                    )
                seen.add(key.value)
            _refuse_repeated_keys(item)


def _as_json(value: object, depth: int = 1) -> Any:
    """A copy that shares nothing, so that changing one use of an anchor leaves the others alone."""
    if isinstance(value, dict | list) and depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return {_key(key): _as_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item, depth + 1) for item in value]
    if isinstance(value, str):
        return value.encode().decode()  # This refuses half a surrogate pair.
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ValueError(f"{value!r:.80} has no JSON form; write it as quoted text")


def _key(key: object) -> str:
    plain = _as_json(key)
    return plain if isinstance(plain, str) else json.dumps(plain)
