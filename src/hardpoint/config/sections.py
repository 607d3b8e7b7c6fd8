"""From the sections of a config to providers.

Most sections give one provider. `devices` and `pci` are lists, in which each entry gives a provider of its
own. An entry of `devices` is a word, a short form or the long form.
"""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from hardpoint._util.shapes import MAX_COPIES
from hardpoint.api.provider import Provider
from hardpoint.config.binding import (
    Entry,
    UnknownKey,
    annotated,
    bind,
    blaming,
    field_keys,
    members,
    unknown_key,
)
from hardpoint.config.options import Options

DEVICES, PCI = "devices", "pci"
LONG = "groups"  # an entry that has this key is in the long form, whatever else it has
MAX_ENTRIES = 256  # of a list: each has a socket and a scan of its own
DRA_WEIGHT = 5  # a device in a ResourceSlice takes this many times the memory of one in a plugin's list


def short_forms(kind: type[Provider]) -> Mapping[str, Any]:
    """By the key that chooses each. Their `long_form` gives a name and groups."""
    return getattr(kind, "short_forms", {})


class Sections:
    """Collects providers, in the order of their sections. Its methods raise ConfigError."""

    def __init__(self, options: Options, environ: Mapping[str, str], warnings: list[str]) -> None:
        self.providers: dict[str, Provider] = {}
        self._options = options
        self._environ = environ
        self._warnings = warnings
        self._copies = 0

    def add(
        self, section: str, kinds: Mapping[str, type[Provider]], written: Entry, flags: Entry | None
    ) -> None:
        """To look a kind up is to load it, which a node with no `pci` entry is spared."""
        if section == DEVICES:
            self._add_devices(kinds[section], flags or written)
        elif section == PCI:
            self._add_pci(kinds, flags or written)
        else:
            self._add_single(section, kinds[section], written, flags)

    def _add_single(self, section: str, kind: type[Provider], written: Entry, flags: Entry | None) -> None:
        variables = Entry(kind.from_environment(self._environ, self._warnings), "environment", section)
        entries = written.keys() | variables.keys() | (flags.keys() if flags else {})
        needs_settings = any(field.required for field in field_keys(kind).values())
        if entries or not needs_settings:
            self.providers[section] = self._complete(bind(kind, written, entries, self._warnings), written)

    def _add_devices(self, kind: type[Provider], section: Entry) -> None:
        for item in _items(section, remedy="use globs, or a config per node pool"):
            entries = self._with_domain(item, _device_keys(kind, item))
            provider = self._bind_device(kind, item, entries)
            key = f"{DEVICES}/{provider.domain}/{provider.name}"
            if key in self.providers:
                name = entries.get("name", item)
                raise name.error("this name is used twice; rename one, or put all its groups under one entry")
            self.providers[key] = self._complete(provider, item)

    def _add_pci(self, kinds: Mapping[str, type[Provider]], section: Entry) -> None:
        """A function goes to the first provider that chooses it, so each entry is told of those before it."""
        earlier = dict(self.providers)
        for item in _items(section, remedy="use a config per node pool"):
            kind = kinds[PCI]
            entries = self._with_domain(item, item.keys())
            provider: Any = self._complete(bind(kind, item, entries, self._warnings), item)
            key = f"{PCI}/{provider.resource}"
            if key in self.providers:
                raise entries["name"].error("this name is used twice; put all its selectors under one entry")
            self.providers[key] = provider.after(earlier)
            earlier[key] = provider

    def _with_domain(self, item: Entry, entries: dict[str, Entry]) -> dict[str, Entry]:
        return {"domain": item._replace(value=self._options.domain)} | entries

    def _complete(self, provider: Provider, section: Entry) -> Provider:
        provider = self._with_api(provider, section)
        if provider.enabled:
            self._copies += _copies_in(provider) * (DRA_WEIGHT if provider.api == "dra" else 1)
        if self._copies > MAX_COPIES:
            raise section.error(
                f"the counts add up to more than the limit of {MAX_COPIES:,}, in which one through DRA "
                f"counts {DRA_WEIGHT} times; lower them to the number of pods that a node can run"
            )
        return provider

    def _with_api(self, provider: Provider, section: Entry) -> Provider:
        api = provider.api or self._options.api
        obstacle = provider.dra_obstacle() if api == "dra" and provider.enabled else ""
        if obstacle and provider.api:
            raise section.error(f"api: dra is not possible, because {obstacle}; remove the api key")
        if obstacle:
            self._warnings.append(f"{section.path} stays on the device plugin API, because {obstacle}")
            api = "device-plugin"
        try:
            return replace(provider, api=api)
        except ValueError as error:
            raise section.error(str(error)) from error

    def _bind_device(self, kind: type[Provider], item: Entry, entries: dict[str, Entry]) -> Any:
        forms = short_forms(kind)
        chosen = [] if LONG in entries else [key for key in forms if key in entries]
        if len(chosen) > 1:
            first, second = chosen[:2]
            raise entries[second].error(f"an entry has {first} or {second}, never both; make two entries")
        if not chosen:
            return self._bind_long_form(kind, item, entries)
        short = bind(forms[chosen[0]], item, entries, self._warnings)
        settings = {key: getattr(short, key) for key in kind.__struct_fields__ if key != LONG}
        with blaming(item, entries):
            settings["name"], settings[LONG] = short.long_form()
            return kind(**settings)

    def _bind_long_form(self, kind: type[Provider], item: Entry, entries: dict[str, Entry]) -> Provider:
        """generic-device-plugin ignores the keys that it does not know, so they cannot be errors."""
        own_keys = field_keys(kind)
        for key in entries.keys() - own_keys.keys():
            self._warnings.append(UnknownKey(entries[key], _why_ignored(kind, key, LONG in entries)))
        known = {key: entry for key, entry in entries.items() if key in own_keys}
        provider = bind(kind, item, known, self._warnings)
        if short_forms(kind) and LONG not in entries and known == entries:
            self._warnings.append(f"{item.where}: offers nothing; add {' or '.join(short_forms(kind))}")
        return provider


def _copies_in(settings: Struct) -> int:
    """The sum of its settings of the type Copies, at any depth, apart from defaults."""
    total = 0
    for field in field_keys(type(settings)).values():
        value = getattr(settings, field.name)
        if isinstance(value, tuple):
            total += sum(_copies_in(item) for item in value if isinstance(item, Struct))
        elif isinstance(value, int) and value != field.default:
            _, facts = annotated(members(field.type)[0])
            total += value if facts.get("copies") else 0
    return total


def _items(section: Entry, remedy: str) -> list[Entry]:
    items = [] if section.value is None else section.items()
    if len(items) > MAX_ENTRIES:
        raise section.error(f"more than the limit of {MAX_ENTRIES} entries; {remedy}")
    return items


def _device_keys(kind: type[Provider], item: Entry) -> dict[str, Entry]:
    """A word stands for the key of the first short form, which is `preset`."""
    if not (isinstance(item.value, str) and short_forms(kind)):
        return item.keys()
    if item.value.startswith("/"):
        raise item.error(f"a word here is a preset; write {{name: NAME, path: {item.value[:60]}}}")
    return {next(iter(short_forms(kind))): item}


def _why_ignored(kind: type[Provider], key: str, is_long_form: bool) -> str:
    forms = short_forms(kind)
    short_keys: dict[str, str] = {}
    for form in forms.values():
        short_keys |= {folded: field.encode_name for folded, field in field_keys(form).items()}
    if key in short_keys:
        remedy = f"move it into {LONG}" if is_long_form else f"add {' or '.join(forms)}"
        return f"key of the short form; {remedy}"
    known = [field.encode_name for field in field_keys(kind).values()]
    return unknown_key(key, known if is_long_form else [*known, *short_keys.values()])
