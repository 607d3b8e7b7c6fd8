"""squat/generic-device-plugin."""

import os

from hardpoint._util.errors import ConfigError
from hardpoint.cli.compat.goflags import Flag
from hardpoint.cli.compat.program import VERSION, Invocation, Program
from hardpoint.config import DEVICES, Source
from hardpoint.config.text import parse
from hardpoint.providers.files import DeviceFiles

_CONFIG_DIRECTORIES = ("/etc/generic-device-plugin", ".")
_CONFIG_NAMES = ("config.json", "config.yaml", "config.yml", "config")
_VARIABLES = {
    "domain": "DOMAIN",
    "plugin-directory": "PLUGIN_DIRECTORY",
    "listen": "LISTEN",
    "log-level": "LOG_LEVEL",
}


def _source(given: Invocation) -> Source:
    texts = given.flags.get("device", [])
    if given.environ.get("DEVICE") and not texts:
        raise ConfigError("the variable DEVICE cannot name a device; use --device or --config")
    variables = {name: given.environ.get(variable) or None for name, variable in _VARIABLES.items()}
    devices = [_device(text, f"--device number {number}") for number, text in enumerate(texts, 1)]
    overrides = {"log-format": "json", **variables, **given.options, DEVICES: devices or None}
    path = overrides.pop("config", None) or _default_config()
    source = Source(lambda _: {DEVICES: DeviceFiles}, path, overrides, given.environ)
    # A pipe cannot be read twice, so it is left to the agent.
    if not devices and (path is None or os.path.isfile(path)) and not source.load().providers:
        where = f"{path} lists none" if path else f"{_CONFIG_DIRECTORIES[0]}/config.yaml does not exist"
        raise ConfigError(f"no device to serve: there is no --device, and {where}")
    return source


def _device(text: str, place: str) -> object:
    device = parse(text.encode(), place)
    if not isinstance(device, dict):
        raise ConfigError(f"{place}: write one device, as in {{name: fuse, groups: [{{paths: [...]}}]}}")
    return device


def _default_config() -> str | None:
    paths = (f"{directory}/{name}" for directory in _CONFIG_DIRECTORIES for name in _CONFIG_NAMES)
    return next(filter(os.path.isfile, paths), None)


GENERIC = Program(
    "Replace generic-device-plugin.\n\n"
    f"Reads {', '.join(_VARIABLES.values())} and VERSION. Without --config, looks for config.yaml in "
    f"{_CONFIG_DIRECTORIES[0]}, then in the working directory.",
    {"device": Flag("One device, as YAML or JSON. Repeatable; replaces the file's list.", repeats=True)}
    | VERSION,
    _source,
    interspersed=True,
)
