"""The chart's values file: the config and the variables that Helm gives each pool's agent."""

import contextlib
import math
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
_CHART_KEYS = {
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
    "enabled",
    "commonLabels",
    "networkPolicy",
}
# Options that the pod has to match, and the value that sets each.
_SET_BY_VALUES = {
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
    written = parse(content, name) or {}
    if not isinstance(written, Mapping):
        return None
    sections = set(source.registry([]))
    config_keys = {*map(fold, sections), *field_keys(Options), "device"}
    strays = [key for key in written if fold(key) in config_keys]
    chart_keys = written.keys() & (_CHART_KEYS - sections)
    if strays:
        # Beside a config's own keys, a word such as `image: a` is only an unknown key of that config.
        chart_keys = {key for key in chart_keys if isinstance(written[key], Mapping)}
    if not (chart_keys or _FILE_NAME.fullmatch(os.path.basename(name))):
        return None

    values = _children(Entry(parse(content, name, _as_helm_passes_on), name))
    for key, entry in values.items():
        if key in strays:
            raise entry.error("this is a key of the agent's config; indent it under config")
    for key, entry in values.items():
        if key not in _CHART_KEYS:
            raise entry.error(unknown_key(fold(key), sorted(_CHART_KEYS)))
    configs = {}
    for pool, settings in _pools(values).items():
        try:
            configs[pool] = _load(source, settings)
        except ConfigError as error:
            raise ConfigError(f"{error} (pool {pool})") from error
    return configs


def _pools(values: Mapping[str, Entry]) -> dict[str, dict[str, Entry]]:
    """The settings of each enabled pool, over those of `agent`, which is also the pool `default`."""
    agent = _children(values.get("agent"))
    inherited = {key: entry for key, entry in agent.items() if key != "enabled"}
    if "config" in values:
        inherited["config"] = values["config"]
    written = {"default": agent}
    for name, pool in _children(values.get("pools")).items():
        written[name] = _children(pool)

    pools = {}
    for name, own in written.items():
        if "enabled" in own and own["enabled"].value == "false":
            continue
        pools[name] = inherited | own
        for key in own.keys() & inherited.keys():
            pools[name][key] = own[key]._replace(value=_merged(inherited[key].value, own[key].value))
    return pools


def _load(source: Source, pool: Mapping[str, Entry]) -> Config:
    config = pool.get("config", Entry(None, source.path or "values"))._replace(path="config")
    variables = _children(pool.get("env"))
    flags = {
        fold(name.removeprefix("HARDPOINT_")): entry
        for name, entry in variables.items()
        if name.startswith("HARDPOINT_")
    }
    for key, entry in (config.keys() | flags).items():
        if key in _SET_BY_VALUES:
            raise entry.error(f"the pod has to match it, so set the value {_SET_BY_VALUES[key]} in its place")
    overrides = {key: entry.value or None for key, entry in flags.items()}
    overrides |= _startup_taint(pool)
    environ = {name: str(entry.value) for name, entry in variables.items()}
    source = replace(source, overrides=overrides, environ=environ)
    return source.bind(config, "agent.env or agent.startupTaint")


def _startup_taint(pool: Mapping[str, Entry]) -> dict[str, str]:
    """The flags that the chart makes of `startupTaint`."""
    taint = _children(pool.get("startupTaint"))
    if not taint:
        return {}
    expected = taint["expect"].items() if "expect" in taint else []
    flags = {
        "startuptaint": taint["key"].value if "key" in taint else "",
        "expect": ",".join(str(item.value) for item in expected),
    }
    return {name: value for name, value in flags.items() if value}


def _children(entry: Entry | None) -> dict[str, Entry]:
    """By their exact keys, as Helm has them."""
    if entry is None or entry.value is None:
        return {}
    if not isinstance(entry.value, Mapping):
        entry.keys()  # raises the usual error
    return {key: child for key, child in entry.pairs() if child.value is not None}


def _merged(base: Any, over: Any) -> Any:
    """Mappings are merged. Anything else replaces, even a null."""
    if not (isinstance(base, Section) and isinstance(over, Section)):
        return over
    merged = Section()
    merged.update(base)
    merged.update({key: _merged(base.get(key), value) for key, value in over.items()})
    merged.places = base.places | over.places
    merged.bare = (base.bare - over.keys()) | over.bare
    return merged


def _as_helm_passes_on(text: str) -> str:
    """Helm reads text with no quotes by YAML 1.1's rules, and keeps each number as a float."""
    if text in _BOOLEANS:
        return Retyped(_BOOLEANS[text], text)
    number = _yaml_number(text)
    if number is None or math.isinf(number):
        return text
    if number.is_integer() and abs(number) < 2**64:
        return Retyped(str(int(Decimal(repr(number)))), text)
    return Retyped(repr(number), text)


def _yaml_number(text: str) -> float | None:
    if not re.match(r"[-+.0-9]", text):
        return None
    digits = text.replace("_", "")
    with contextlib.suppress(ValueError, OverflowError):
        if re.fullmatch(r"[-+]?0[0-7]+", digits):
            return float(int(digits, 8))
        if re.fullmatch(r"[-+]?0[xXoObB][0-9a-fA-F]+", digits):
            return float(int(digits, 0))
        if re.fullmatch(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?", digits):
            return float(digits)
    return None
