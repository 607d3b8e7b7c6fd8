"""The SR-IOV network device plugin's config.json, as `pci` entries that choose the same functions."""

import json
import re
from typing import Any

from msgspec.structs import replace

from hardpoint._util.documents import refuse_non_json
from hardpoint._util.errors import ConfigError
from hardpoint.config import PCI, Config, Source
from hardpoint.config.binding import Entry, EntryError, UnknownKey, fold, unknown_key
from hardpoint.config.lint import find_lint

_PREFIX = "intel.com"
_RESOURCE_KEYS = (
    "resourceName",
    "resourcePrefix",
    "deviceType",
    "selectors",
    "excludeTopology",
    "additionalInfo",
)
_GENERATED = ("selectorobj", "selectorobjs")  # the SR-IOV operator writes these, and nothing reads them
_ACCELERATOR_KEYS = ("vendors", "devices", "drivers", "pciAddresses")
_NETWORK_KEYS = (
    *_ACCELERATOR_KEYS,
    "pfNames",
    "rootDevices",
    "linkTypes",
    "acpiIndexes",
    "isRdma",
    "needVhostNet",
)
_UNSUPPORTED = ("ddpProfiles", "pKeys", "vdpaType", "auxTypes")
_KEEP = "keep the SR-IOV device plugin for this resource"


class SriovSource(Source, frozen=True, kw_only=True):
    """`path` is config.json, and so that is the file which the agent reloads."""

    prefix: str | None
    own_config: str | None

    def load(self, content: bytes | None = None) -> Config:
        rest = Source(self.registry, self.own_config, self.overrides, self.environ)
        content = self.read() if content is None else content
        return load_resource_list(content, str(self.path), self.prefix, rest)


def load_resource_list(content: bytes, name: str, prefix: str | None, rest: Source) -> Config:
    """`rest` has every setting but `pci`. Raises ConfigError."""
    warnings: list[str] = []
    entries = _translate(content, name, prefix or _PREFIX, warnings)
    try:
        config = replace(rest, overrides={**rest.overrides, PCI: entries}).load()
    except EntryError as error:
        if error.entry.path.partition("[")[0] != PCI:
            raise
        raise _as_written(error.entry, name).error(error.problem) from error
    # A mistyped key widens a selector. A null is no mistake, since programs write these files.
    lint = find_lint(Entry({PCI: []}, name), warnings)
    return replace(config, warnings=(*map(str, warnings), *config.warnings), lint={**config.lint, **lint})


def _as_written(translated: Entry, name: str) -> Entry:
    """The place in config.json that a part of a `pci` entry came from."""
    path = "resourceList" + translated.path.removeprefix(PCI)
    return Entry(translated.value, name, re.sub(r"\]\.name$", "].resourceName", path))


def _translate(content: bytes, name: str, prefix: str, warnings: list[str]) -> list[dict[str, Any]]:
    refuse_non_json(content, name)
    try:
        whole = Entry(json.loads(content, parse_int=str, parse_float=str), name)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{name}, line {error.lineno}: this is not JSON: {_cause(error)}") from error
    except (UnicodeDecodeError, RecursionError) as error:
        raise ConfigError(f"{name}: this is not JSON in UTF-8, or is nested too deeply") from error
    if not whole.find("resourceList"):
        raise whole.error("resourceList is missing; give the config.json that is inside the ConfigMap")
    resources = whole.keys().get("resourcelist")
    items = resources.items() if resources else []
    entries = [_entry(resource, prefix, warnings) for resource in items]
    if not entries:
        warnings.append(f"{name}: lists no resource, so nothing is served")
    return entries


def _cause(error: json.JSONDecodeError) -> str:
    """Before Python 3.13, the parser does not name the commonest one."""
    if error.doc[: error.pos].rstrip().endswith(",") and error.doc.startswith(("]", "}"), error.pos):
        return "a trailing comma comes before this bracket; remove it"
    return error.msg


def _entry(resource: Entry, prefix: str, warnings: list[str]) -> dict[str, Any]:
    keys = _known(resource, _RESOURCE_KEYS, warnings)
    for key in ("resourceName", "selectors"):
        if key not in keys:
            raise resource.missing(key)
    kind = _text(keys.get("deviceType")) or "netDevice"
    if kind.lower() == "auxnetdevice":
        raise keys["deviceType"].error(f"auxNetDevice is not supported; {_KEEP}")
    selectors = keys["selectors"]
    listed = selectors.items() if isinstance(selectors.value, list) else [selectors]
    is_accelerator = kind.lower() == "accelerator"
    domain = _text(keys.get("resourcePrefix")) or prefix
    return {
        "name": f"{domain}/{_text(keys['resourceName'])}",
        "deviceType": kind,
        "selectors": [_selector(selector, is_accelerator, warnings) for selector in listed],
        **{key: keys[key].value for key in ("excludeTopology", "additionalInfo") if key in keys},
    }


def _selector(selector: Entry, is_accelerator: bool, warnings: list[str]) -> dict[str, Any]:
    supported = _ACCELERATOR_KEYS if is_accelerator else _NETWORK_KEYS
    values = {}
    for key, entry in _known(selector, (*supported, *_UNSUPPORTED), warnings).items():
        if not entry.value:
            continue
        if key in _UNSUPPORTED:
            raise entry.error(f"{key} is not supported, and to ignore it would match more functions; {_KEEP}")
        names_parents = key in ("pfNames", "rootDevices")
        values[key] = _one_item_per_parent(entry, warnings) if names_parents else entry.value
    if is_accelerator and values:
        # Without this, hardpoint's accelerators would include co-processors.
        values["classes"] = ["12"]
    if not values:
        _refuse_nulls(selector)
    return values


def _refuse_nulls(selector: Entry) -> None:
    """Go writes null for a key that is not set. It is a mistake only where no other key is."""
    entries = [selector] if selector.value is None else [entry for _, entry in selector.pairs()]
    nulls = [entry for entry in entries if entry.value is None]
    if nulls:
        raise nulls[0].error(
            "has no value (null), and an empty selector would match every function; give it one"
        )


def _one_item_per_parent(parents: Entry, warnings: list[str]) -> list[str]:
    by_parent: dict[str, str] = {}
    for item in parents.items():
        parent = _text(item).partition("#")[0].lower()
        if parent in by_parent:
            warnings.append(f"{item.where}: ignored, as by the replaced program: write one item to a parent")
        else:
            by_parent[parent] = _text(item)
    return list(by_parent.values())


def _known(mapping: Entry, names: tuple[str, ...], warnings: list[str]) -> dict[str, Entry]:
    """By the usual spelling. Go reads a key in any letter case, and passes over those it does not know."""
    spellings = {fold(name): name for name in names}
    found = {}
    for key, entry in mapping.keys().items():
        if key in spellings:
            found[spellings[key]] = entry
        elif key not in _GENERATED:
            warnings.append(UnknownKey(entry, unknown_key(key, names)))
    return found


def _text(entry: Entry | None) -> str:
    if entry is None:
        return ""
    if entry.value is None:
        raise entry.error("this item has no value (null); remove it")
    if not isinstance(entry.value, str):
        raise entry.error("write text in quotes")
    return entry.value.strip()
