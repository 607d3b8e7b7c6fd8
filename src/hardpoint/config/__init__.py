"""The agent's configuration. A flag beats the environment, which beats the file."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from hardpoint._util.errors import ConfigError
from hardpoint.api.model import EMPTY
from hardpoint.api.provider import Provider
from hardpoint.config.binding import Entry, UnknownKey, bind, field_keys, fold, unknown_key
from hardpoint.config.lint import Lint, find_lint
from hardpoint.config.options import Options
from hardpoint.config.sections import DEVICES, MAX_ENTRIES, PCI, Sections
from hardpoint.config.text import parse

__all__ = ["DEVICES", "MAX_ENTRIES", "PCI", "Config", "Options", "Source"]

MAX_BYTES = 2**20  # what a ConfigMap holds

# Gives the kinds of provider by section. It may add to the list of warnings that it is passed.
Registry = Callable[[list[str]], Mapping[str, type[Provider]]]


class Config(Struct, frozen=True):
    options: Options
    providers: Mapping[str, Provider]  # the enabled ones, by section, or by <list>/<domain>/<name>
    warnings: tuple[str, ...] = ()
    kinds: Mapping[str, type[Provider]] = EMPTY  # the whole registry, enabled or not
    lint: Lint = EMPTY


class Source(Struct, frozen=True):
    """Where the configuration comes from, so that it can be loaded again."""

    registry: Registry
    path: str | None = None
    # These are shaped like the file, and beat it key by key. A list replaces the file's. None is unset.
    overrides: Mapping[str, Any] = EMPTY
    environ: Mapping[str, str] = field(default_factory=lambda: os.environ)
    content: bytes | None = None  # This stands in for the file's.

    @classmethod
    def from_flags(cls, registry: Registry, flags: Mapping[str, Any]) -> "Source":
        overrides = {name.replace("_", "-"): value for name, value in flags.items() if name != "config"}
        return cls(registry, flags.get("config"), overrides)

    @property
    def _name(self) -> str:
        return self.path or "config"

    def read(self) -> bytes:
        if self.path is None:
            return b""
        if self.content is not None:
            return self.content
        try:
            with open(self.path, "rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{self.path}: {error.strerror}; name a readable config file") from error
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{self.path}: larger than the limit of 1 MiB; use globs to shorten it")
        return content

    def load(self, content: bytes | None = None) -> Config:
        """Raises ConfigError. `content` is the result of `read`, if the caller has it already."""
        if content is None:
            content = self.read()
        whole = Entry(parse(content, self._name) if content or self.path else None, self._name)
        if whole.find("resourceList"):
            from hardpoint.config.sriov import load_resource_list

            rest = replace(self, path=None)
            return load_resource_list(content, self._name, self.overrides.get("domain"), rest)
        return self.bind(whole)

    def bind(self, whole: Entry, overrides_place: str = "command line") -> Config:
        """Raises ConfigError."""
        file = _top_level_keys(whole)
        flags = Entry(self.overrides, overrides_place).keys()
        warnings: list[str] = []
        kinds = self.registry(warnings)

        known = [*kinds, *(option.encode_name for option in field_keys(Options).values())]
        for key in file.keys() - set(map(fold, known)):
            warnings.append(UnknownKey(file[key], unknown_key(key, known)))

        options = self._bind_options(file, flags, warnings)
        sections = Sections(options, self.environ, warnings)
        for section in kinds:
            written = file.get(fold(section), Entry(None, self._name, section))
            sections.add(section, kinds, written, flags.get(fold(section)))
        enabled = {key: provider for key, provider in sections.providers.items() if provider.enabled}
        lint = find_lint(whole, warnings) if self.path else {}
        return Config(options, enabled, tuple(sorted(map(str, warnings))), kinds, lint)

    def _bind_options(self, file: dict[str, Entry], flags: dict[str, Entry], warnings: list[str]) -> Options:
        node_name = Entry({"nodeName": self.environ.get("NODE_NAME") or None}, "NODE_NAME").keys()
        option_keys = field_keys(Options)
        chosen = {key: entry for key, entry in (file | node_name | flags).items() if key in option_keys}
        # An error that is about no single key names every place that set one.
        places = {self._name if entry is file.get(key) else entry.place for key, entry in chosen.items()}
        return bind(Options, Entry(None, " or ".join(sorted(places))), chosen, warnings)


def _top_level_keys(whole: Entry) -> dict[str, Entry]:
    file = whole.keys()
    if "apiversion" in file and "kind" in file:
        raise whole.error("this is a Kubernetes manifest; give the config that is inside it")
    # generic-device-plugin calls the list `device`.
    if "device" in file:
        if DEVICES in file:
            raise whole.error("both device and devices are set; keep devices")
        file[DEVICES] = file.pop("device")
    return file
