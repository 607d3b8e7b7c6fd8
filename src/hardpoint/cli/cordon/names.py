"""What an operator means by DEVICE. Nothing here does I/O."""

import difflib
import re
from collections.abc import Collection, Sequence

from hardpoint._util.errors import HardpointError
from hardpoint.api.identity import HardwareId
from hardpoint.core.cordons import Parsed
from hardpoint.core.names import SHORT_HASH, short_id
from hardpoint.sources.cordons import Unit

_NAMES_SHOWN = 5
_IDS_CONSIDERED = 100
_PCI = re.compile(r"([0-9a-f]{4,}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


def hardware_named(name: str, units: Sequence[Unit], node: str) -> tuple[HardwareId, ...]:
    name = _normalise(name)
    named = _units_named(name, units)
    if not named:
        raise _no_such_device(name, units, node)
    meanings = [(unit.names[name],) if name in unit.names else _own_parts(unit, units) for unit in named]
    is_only_an_id = not any(name in unit.names for unit in named)
    if is_only_an_id and len(set(meanings)) > 1:
        choices = ", ".join(f"{unit.resource}/{name}" for unit in named)
        raise HardpointError(f"{name} is the ID of several devices on {node}; write one of {choices}")
    # Where one resource has a stick's tty and another the whole stick, the tty is what was named.
    return max(meanings, key=lambda parts: bool(parts[0].node))


def _no_such_device(name: str, units: Sequence[Unit], node: str) -> HardpointError:
    of_resource = [unit for unit in units if name in (unit.resource, unit.resource.partition("/")[2])]
    if of_resource:
        return HardpointError(f"{name} is a resource; name one device. It has {_some(_names(of_resource))}.")
    return HardpointError(f"{node} has no device {name}. {_hint(name, _names(units), 'It has')}")


def cordons_named(
    name: str, units: Sequence[Unit], parsed: Parsed, node: str, why_no_units: str
) -> list[str]:
    """The annotations of the cordons that `name` means. A device that has no cordon gives none."""
    name = _normalise(name)
    keys = parsed.cordons.keys() | parsed.errors.keys()
    if name in keys:
        return [name]
    named = _units_named(name, units)
    covering = {key for unit in named for key in unit.cordons} & keys
    if covering:
        return sorted(covering)
    by_former_name = [key for key, cordon in parsed.cordons.items() if name == _normalise(cordon.device)]
    if len(by_former_name) > 1:
        choices = "; ".join(f"{key} for {parsed.cordons[key]}" for key in by_former_name)
        raise HardpointError(f"several devices were cordoned as {name}; write {choices}")
    if by_former_name or named:
        return by_former_name

    known = {*parsed.errors, *(cordon.device for cordon in parsed.cordons.values())}
    known |= _names([unit for unit in units if unit.cordons])
    hint = _hint(name, known, "Cordoned are")
    if why_no_units:
        hint += f" Other names are not known: {why_no_units}"
    raise HardpointError(f"{node} has no cordoned device {name}. {hint}")


def _normalise(name: str) -> str:
    """lspci leaves out a PCI address's domain."""
    address = _PCI.fullmatch(name.lower())
    if not address:
        return name
    return address[0] if address[1] else f"0000:{address[0]}"


def _units_named(name: str, units: Sequence[Unit]) -> list[Unit]:
    named = [unit for unit in units if name in unit.names or _has_id(unit, name)]
    # A device that has gone may have left its path to another.
    return [unit for unit in named if unit.present] or named


def _has_id(unit: Unit, name: str) -> bool:
    """An ID may be typed in full, or as `status` shortens it."""
    id = name.removeprefix(f"{unit.resource}/")
    return id in unit.ids or (len(id) == SHORT_HASH and id in map(short_id, unit.ids))


def _own_parts(unit: Unit, units: Sequence[Unit]) -> tuple[HardwareId, ...]:
    """This leaves out a file such as /dev/kfd, which other devices have beside hardware of their own."""
    users = {}
    for part in unit.hardware:
        users[part] = {position for position, other in enumerate(units) if part in other.hardware}

    def is_common_file(part: HardwareId) -> bool:
        return bool(part.path) and any(fewer < users[part] for fewer in users.values())

    return tuple(part for part in unit.hardware if not is_common_file(part))


def _names(units: Sequence[Unit]) -> set[str]:
    """What a person could type. A hash is of no help where a device has a name."""
    names: set[str] = set()
    for unit in units:
        names.update(unit.names)
        for id in unit.ids[:_IDS_CONSIDERED]:
            if short_id(id) == id or not unit.names:
                names.add(short_id(id))
    return names


def _hint(name: str, known: Collection[str], opening: str) -> str:
    """Gives the near matches or, if there is none, a few of the known names after `opening`."""
    by_lower_case = {other.lower(): other for other in sorted(known)}
    near = [other for other in by_lower_case if name.lower() in other]
    near += difflib.get_close_matches(name.lower(), by_lower_case, _NAMES_SHOWN)
    if not near:
        return f"{opening} {_some(known)}."
    matches = [by_lower_case[other] for other in dict.fromkeys(near)]
    return f"Near matches: {', '.join(matches[:_NAMES_SHOWN])}"


def _some(known: Collection[str]) -> str:
    shortest_first = sorted(known, key=lambda name: (len(name), name))
    shown = ", ".join(shortest_first[:_NAMES_SHOWN]) or "none"
    return f"{shown} and {len(known) - _NAMES_SHOWN} more" if len(known) > _NAMES_SHOWN else shown
