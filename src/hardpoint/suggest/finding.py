"""Looks for hardware that no resource has. This blocks on the host."""

import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from hardpoint._util.errors import ConfigError
from hardpoint.api.hardware import hardware_at
from hardpoint.api.model import Hardware, Held
from hardpoint.config import DEVICES, Options, Source
from hardpoint.config.binding import Entry
from hardpoint.config.text import parse
from hardpoint.core.names import abridged
from hardpoint.core.snapshot import Offer
from hardpoint.linux.host import Host
from hardpoint.linux.pci import pci_functions
from hardpoint.linux.usb import usb_devices
from hardpoint.providers.files import DeviceFiles
from hardpoint.providers.files.presets import PRESETS
from hardpoint.suggest import Suggestion, Suggestions, accelerators
from hardpoint.suggest.usb import Stick

_UARTS = "/sys/class/tty/tty[A-Za-z]*"
_LONGEST_NAME = 40


def find(offers: Mapping[str, Offer], options: Options, source: Source) -> Suggestions:
    search = _Search(offers, options)
    search.add_presets()
    search.add_accelerators()
    search.add_uarts()
    search.add_sticks()
    search.add_virtual_functions()
    taken = {name.removeprefix(f"{options.domain}/") for name in offers}
    entries = list(_named_apart(search.entries, taken))
    return Suggestions(options.domain, entries, search.left_out, options.api, _configured(source))


def _configured(source: Source) -> list[Any]:
    if not (source.path and os.path.isfile(source.path)):  # A pipe cannot be read twice.
        return []
    try:
        file = Entry(parse(source.read(), source.path), source.path)
    except ConfigError:  # Doctor reports that.
        return []
    entries = file.find(DEVICES) or file.find("device")
    return entries.value if entries and isinstance(entries.value, list) else []


class _Search:
    def __init__(self, offers: Mapping[str, Offer], options: Options) -> None:
        self.entries: list[Suggestion] = []
        self.left_out: list[str] = []
        self._domain = options.domain
        self._host = Host(options.host_root)
        self._served = {name for offer in offers.values() for name in offer.by_hardware}
        self._consoles = _consoles(self._host)
        plugged = usb_devices(self._host)
        self._sticks = [Stick(device, plugged, self._host) for device in plugged]
        self._usb_files = {path for stick in self._sticks for path in stick.files}

    def _is_served(self, *paths: str) -> bool:
        return not self._served.isdisjoint(map(str, hardware_at(paths, self._host)))

    def _needs_an_entry(self, path: str) -> bool:
        """A USB device gets an entry of its own, which follows it through a replug."""
        return path not in self._usb_files and not self._is_served(path)

    def _add_file(self, path: str, what: str) -> None:
        self.entries.append(Suggestion(posixpath.basename(path), what, {"path": path}))

    def add_presets(self) -> None:
        for preset, devices in _preset_devices(self._domain, self._host):
            unserved = [files for files in devices if self._needs_an_entry(files[0])]
            if unserved == devices:
                self.entries.append(Suggestion(preset, ", ".join(files[0] for files in devices)))
                continue
            for path, *companions in unserved:
                if companions:
                    reason = f"has several files; the preset `{preset}` serves it, with all its like"
                    self.left_out.append(f"{path} {reason}")
                else:
                    self._add_file(path, path)

    def add_accelerators(self) -> None:
        known_files = self._host.glob("/dev/dri/renderD*")
        known_drivers = set()
        for accelerator in accelerators.KNOWN:
            files = list(filter(self._host.is_device, self._host.glob(accelerator.pattern)))
            if files:
                known_files += files
                known_drivers.add(accelerator.driver)
                self._add_accelerator(accelerator, files)
        self._add_rocm()
        self.left_out += accelerators.unknown(self._host, known_files, known_drivers, self._served)

    def _add_accelerator(self, accelerator: accelerators.Accelerator, files: list[str]) -> None:
        unserved = list(filter(self._needs_an_entry, files))
        if unserved == files:
            what = f"{', '.join(files)}, {accelerator.title}"
            self.entries.append(Suggestion(accelerator.name, what, accelerator.keys(accelerator.pattern)))
            return
        for path in unserved:
            what = f"{path}, {accelerator.title}"
            self.entries.append(Suggestion(posixpath.basename(path), what, accelerator.keys(path)))

    def _add_rocm(self) -> None:
        if not self._host.is_device(accelerators.ROCM) or self._is_served(accelerators.ROCM):
            return
        nodes = accelerators.amd_render_nodes(self._host)
        groups = [{"paths": [{"path": node}, {"path": accelerators.ROCM}]} for node in nodes]
        if groups:
            what = f"{', '.join(nodes)} with {accelerators.ROCM}, an AMD GPU for ROCm"
            self.entries.append(Suggestion("rocm", what, {"groups": groups}))

    def add_uarts(self) -> None:
        for path in _uarts(self._host):
            if path in self._consoles:
                self.left_out.append(f"{path} is a console")
            elif self._needs_an_entry(path):
                self._add_file(path, f"{path}, a serial port")

    def add_sticks(self) -> None:
        for stick in self._sticks:
            if stick.is_hub:
                continue
            unserved = [entry for entry, files in stick.suggestions() if not self._is_served(*files)]
            objection = stick.objection(self._consoles)
            if unserved and objection:
                self.left_out.append(f"{stick.title} {objection}")
            else:
                self.entries += unserved

    def add_virtual_functions(self) -> None:
        """Only the operator knows which of them pods may have, and with what network."""
        functions = (function for function in pci_functions(self._host) if function.physfn)
        unserved = [
            found.address for found in functions if str(Hardware("pci", found.address)) not in self._served
        ]
        if unserved:
            self.left_out.append(
                f"the virtual functions {abridged(unserved)} need a `pci` entry: see docs/ports.md"
            )


def _consoles(host: Host) -> set[str]:
    # The first has the line behind a console such as uart8250. The second is all that old kernels have.
    listings = [host.read(path) or "" for path in ("/proc/consoles", "/sys/class/tty/console/active")]
    return {f"/dev/{word}" for listing in listings for word in listing.split()}


def _preset_devices(domain: str, host: Host) -> Iterator[tuple[str, list[tuple[str, ...]]]]:
    """The presets that would give a device here, with each device's files, the main one first."""
    for name, groups in PRESETS.items():
        if name == "serial":
            continue  # All of its devices are on USB.
        unshared = tuple(replace(group, count=1) for group in groups)
        (resource,) = DeviceFiles(name=name, domain=domain, groups=unshared).scan(host, Held()).resources
        files = sorted(device.grant.host_paths for device in resource.devices if device.healthy)
        if files:
            yield name, files


def _uarts(host: Host) -> Iterator[str]:
    """The serial core also lists ports that are not there, with the type 0."""
    for directory in host.glob(_UARTS):
        path = f"/dev/{posixpath.basename(directory)}"
        if host.read_int(f"{directory}/type") and host.is_device(path):
            yield path


def _named_apart(entries: list[Suggestion], taken: set[str]) -> Iterator[Suggestion]:
    for entry in entries:
        stem = re.sub(r"[^a-z0-9]+", "-", entry.name.lower())[:_LONGEST_NAME].strip("-")
        candidates = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(candidate for candidate in candidates if candidate not in taken)
        taken.add(name)
        keys = dict(entry.keys)
        if not keys and name != entry.name:
            keys["preset"] = entry.name
        if "usb" in keys and "kind" not in keys:
            # The host's name for a tty changes with the order of plugging. In a directory of its own,
            # a product's name cannot take the place of a file such as /dev/null.
            keys["mountPath"] = f"/dev/serial/{name}"
        yield Suggestion(name, entry.what, keys)
