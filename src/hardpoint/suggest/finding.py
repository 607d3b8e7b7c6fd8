"""Looks for hardware that no resource has. Blocks on the host."""

import itertools
import re
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from hardpoint.api.hardware import hardware_at
from hardpoint.api.model import Held
from hardpoint.config import Options
from hardpoint.core.snapshot import Offer
from hardpoint.linux.host import Host
from hardpoint.linux.usb import usb_devices
from hardpoint.providers.files import DeviceFiles
from hardpoint.providers.files.presets import PRESETS
from hardpoint.suggest import Suggestion, Suggestions
from hardpoint.suggest.usb import Stick

_UARTS = "/sys/class/tty/tty[A-Za-z]*"


def find(offers: Mapping[str, Offer], options: Options) -> Suggestions:
    domain, host = options.domain, Host(options.host_root)
    served = {name for offer in offers.values() for name in offer.by_hardware}

    def is_served(*paths: str) -> bool:
        return not served.isdisjoint(map(str, hardware_at(paths, host)))

    # The first has the line behind a console such as uart8250, the second is all that old kernels have.
    listed = f"{host.read('/proc/consoles') or ''} {host.read('/sys/class/tty/console/active') or ''}"
    consoles = {f"/dev/{word}" for word in listed.split()}
    plugged = usb_devices(host)
    sticks = [Stick(each, plugged, host) for each in plugged]
    on_usb = {path for each in sticks for path in each.files}

    entries, left_out = list[Suggestion](), list[str]()
    for preset, devices in _presets(domain, host):
        # A USB device gets an entry of its own, which follows it through a replug.
        free = [files for files in devices if not is_served(files[0]) and files[0] not in on_usb]
        if free == devices:
            entries.append(Suggestion(preset, ", ".join(files[0] for files in free)))
            continue
        for path, *companions in free:
            if companions:
                left_out.append(
                    f"{path} has several files; the preset `{preset}` serves it, with all its like"
                )
            else:
                entries.append(Suggestion(path.rpartition("/")[2], path, {"path": path}))
    for path in _uarts(host):
        if path in consoles:
            left_out.append(f"{path} is a console")
        elif path not in on_usb and not is_served(path):
            entries.append(Suggestion(path.removeprefix("/dev/"), f"{path}, a serial port", {"path": path}))
    for stick in sticks:
        if stick.is_hub or is_served(*stick.files):
            continue
        if why := stick.objection(consoles):
            left_out.append(f"{stick.title} {why}")
        else:
            entries.append(stick.suggestion())
    taken = {name.removeprefix(f"{domain}/") for name in offers}
    return Suggestions(domain, list(_named_apart(entries, taken)), left_out, options.api)


def _presets(domain: str, host: Host) -> Iterator[tuple[str, list[tuple[str, ...]]]]:
    """Those that would give a device here, with each device's files, the main one first."""
    for name, groups in PRESETS.items():
        once = tuple(replace(group, count=1) for group in groups)
        (resource,) = DeviceFiles(name=name, domain=domain, groups=once).scan(host, Held()).resources
        files = sorted(each.grant.host_paths for each in resource.devices if each.healthy)
        if files and name != "serial":
            yield name, files


def _uarts(host: Host) -> Iterator[str]:
    """The serial core lists ports that are not there too, with the type 0."""
    for at in host.glob(_UARTS):
        if host.read_int(f"{at}/type") and host.is_device(path := f"/dev/{at.rpartition('/')[2]}"):
            yield path


def _named_apart(entries: list[Suggestion], taken: set[str]) -> Iterator[Suggestion]:
    for entry in entries:
        plain = re.sub(r"[^a-z0-9]+", "-", entry.name.lower())[:40].strip("-")
        names = itertools.chain([plain], (f"{plain}-{number}" for number in itertools.count(2)))
        taken.add(name := next(each for each in names if each not in taken))
        keys = entry.keys or ({} if name == entry.name else {"preset": entry.name})
        if "usb" in keys and "kind" not in keys:
            # The host's name for a tty changes with the order of plugging. In a directory of its own,
            # a product's name cannot take the place of a file such as /dev/null.
            keys = keys | {"mountPath": f"/dev/serial/{name}"}
        yield Suggestion(name, entry.what, keys)
