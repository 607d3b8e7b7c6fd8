"""The chart's values file: the config and the variables that Helm gives each pool's agent."""

import contextlib
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from msgspec.structs import replace

from hardpoint._util.errors import ConfigError
from hardpoint.config import Config, Options, Source
from hardpoint.config.binding import Entry, field_keys, fold, unknown_key
from hardpoint.config.text import Retyped, Section, parse

_FILE_NAME = re.compile(r"(.*[-_.])?values([-_.].*)?\.ya?ml")  # as Helm's users name them
_KEYS = {
    "image",
    "config",
    "agent",
    "pools",
    "host",
    "webhook",
    "dra",
    "policy",
    "onloadInstaller",
    "monitoring",
    "priorityQuota",
    "openshift",
    "global",
}
# Options that the pod has to match, and the value that sets each.
_OWNED = {
    "hostroot": "host.root",
    "kubeletroot": "host.kubeletRoot",
    "plugindirectory": "host.pluginDirectory",
    "statedir": "host.stateDir",
    "cdidir": "host.cdiDir",
    "crisocket": "host.criSocket",
    "cnibindir": "host.cniBinDir",
    "nrisocket": "host.nriSocket",
    "listen": "agent.hostNetworkPort",
    "observe": "agent.observe",
    "startuptaint": "agent.startupTaint.key",
    "expect": "agent.startupTaint.expect",
}
_BOOLEANS = {
    spelling: value
    for value, words in (("true", "y yes on true"), ("false", "n no off false"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
}


def load_pools(source: Source, content: bytes) -> dict[str, Config] | None:
    """By name, for each enabled pool. None if this is no values file. Raises ConfigError."""
    name = source.path or "config"
    written = parse(content, name)
    if not isinstance(written, Mapping):
        return None
    sections = source.registry([]).keys()
    ours = {*map(fold, sections), *field_keys(Options), "device"}
    strays = [key for key in written if fold(key) in ours]
    # A config may have stray keys too, and then they are only warned of.
    chart = {
        key
        for key in written.keys() & _KEYS - set(sections)
        if not strays or isinstance(written[key], Mapping)
    }
    if not (chart or _FILE_NAME.fullmatch(os.path.basename(name))):
        return None
    values = _children(Entry(parse(content, name, _as_helm_passes_on), name))
    if strays:
        raise values[strays[0]].error("this is a key of the agent's config; indent it under config")
    if unknown := next((key for key in values if key not in _KEYS), None):
        raise values[unknown].error(unknown_key(fold(unknown), sorted(_KEYS)))
    configs = {}
    for pool, settings in _pools(values).items():
        try:
            configs[pool] = _load(source, settings)
        except ConfigError as error:
            raise ConfigError(f"{error} (pool {pool})") from error
    return configs


def _pools(values: Mapping[str, Entry]) -> dict[str, dict[str, Entry]]:
    agent = _children(values.get("agent"))
    inherited = {key: each for key, each in agent.items() if key != "enabled"}
    inherited |= {"config": values["config"]} if "config" in values else {}
    written = {"default": agent} | {
        name: _children(each) for name, each in _children(values.get("pools")).items()
    }
    pools = {}
    for name, own in written.items():
        if "enabled" not in own or own["enabled"].value != "false":
            pools[name] = inherited | {
                key: each._replace(value=_merged(inherited[key].value, each.value))
                if key in inherited
                else each
                for key, each in own.items()
            }
    return pools


def _load(source: Source, pool: Mapping[str, Entry]) -> Config:
    config = pool.get("config", Entry(None, source.path or "values"))._replace(path="config")
    variables = _children(pool.get("env"))
    flags = {
        fold(name.removeprefix("HARDPOINT_")): v
        for name, v in variables.items()
        if name.startswith("HARDPOINT_")
    }
    for key, entry in (config.keys() | flags).items():
        if key in _OWNED:
            raise entry.error(f"the pod has to match it, so set the value {_OWNED[key]} in its place")
    overrides = {key: entry.value or None for key, entry in flags.items()}
    if taint := _children(pool.get("startupTaint")):
        overrides["startuptaint"] = taint["key"].value if "key" in taint else ""
        expected = taint["expect"].items() if "expect" in taint else []
        overrides["expect"] = ",".join(str(each.value) for each in expected)
    environ = {name: str(entry.value) for name, entry in variables.items()}
    return replace(source, overrides=overrides, environ=environ).bind(
        config, "agent.env or agent.startupTaint"
    )


def _children(entry: Entry | None) -> dict[str, Entry]:
    """By their exact keys, as Helm has them."""
    if entry is None or entry.value is None:
        return {}
    if not isinstance(entry.value, Mapping):
        entry.keys()  # raises
    return {key: each for key, each in entry.pairs() if each.value is not None}


def _merged(base: Any, over: Any) -> Any:
    """Mappings are merged. Anything else replaces, even a null."""
    if not (isinstance(base, Section) and isinstance(over, Section)):
        return over
    merged = Section()
    merged.update(base | {key: _merged(base.get(key), each) for key, each in over.items()})
    merged.places, merged.bare = base.places | over.places, (base.bare - over.keys()) | over.bare
    return merged


def _as_helm_passes_on(text: str) -> str:
    """Helm reads text with no quotes by YAML 1.1's rules, and keeps each number as a float."""
    if text in _BOOLEANS:
        return Retyped(_BOOLEANS[text], text)
    digits = text.replace("_", "") if re.match(r"[-+.0-9]", text) else ""
    with contextlib.suppress(ValueError, OverflowError):
        if re.fullmatch(r"[-+]?0[0-7]+", digits):
            number = float(int(digits, 8))
        elif re.fullmatch(r"[-+]?0[xXoObB][0-9a-fA-F]+", digits):
            number = float(int(digits, 0))
        elif re.fullmatch(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?", digits):
            number = float(digits)
        else:
            return text
        whole = number.is_integer() and abs(number) < 2**64
        if abs(number) != float("inf"):
            return Retyped(str(int(Decimal(repr(number)))) if whole else repr(number), text)
    return text
