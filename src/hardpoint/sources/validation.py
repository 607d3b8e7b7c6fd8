"""Checks what a provider has returned, and works out the hardware and the files of each device."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from hardpoint.api.file_finder import FileFinder
from hardpoint.api.hardware import hardware_of
from hardpoint.api.identity import DeviceFile, function_of
from hardpoint.api.model import EMPTY, Device, NodeFacts, Resource, Scan
from hardpoint.core.limits import MAX_DEVICES
from hardpoint.linux.host import Host

MAX_ANNOTATION = 16_384  # This is in characters. All of a Node's annotations share 256 KiB.

_NAME = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_NODE_KEY = re.compile(rf"((?=.{{,253}}/){_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_NAME}", re.ASCII)
_LABEL_VALUE = re.compile(f"({_NAME})?", re.ASCII)

T = TypeVar("T")


def well_formed(scan: Scan, host: Host, checked: Scan | None = None) -> Scan:
    """With each device's hardware. Raises for a value of the wrong type now, as this provider's failure."""
    if not isinstance(scan, Scan):
        raise TypeError(f"scan returned {type(scan).__name__}, not Scan")
    rest = _typed(replace(scan, resources=()), Scan)
    known = {resource.name: resource for resource in checked.resources} if checked else {}
    node, refused = _acceptable(rest.node)
    resources = tuple(_typed_resource(resource, host, known) for resource in scan.resources)
    return replace(rest, resources=resources, node=node, warnings=(*rest.warnings, *refused))


def _typed_resource(resource: Resource, host: Host, known: Mapping[str, Resource]) -> Resource:
    rest = _typed(replace(resource, devices=(), environment=None), Resource)
    before = known[rest.name].devices if rest.name in known else ()
    devices = tuple(_with_hardware(resource.devices, host, before))
    if devices == before:  # That is so on most scans.
        devices = tuple(before)
    elif len(devices) <= MAX_DEVICES:  # A longer list is refused unread.
        devices = tuple(_typed_devices(devices, before))
    return replace(rest, devices=devices, environment=resource.environment)


def _typed_devices(devices: Sequence[Device], before: Sequence[Device]) -> Iterator[Device]:
    """One that has not changed keeps its object, which makes every later comparison cheap."""
    checked = {device.id: device for device in before}
    for device in devices:
        earlier = checked.get(device.id) if isinstance(device.id, str) else None
        yield earlier if earlier and earlier == device else _typed(device, Device)


def _with_hardware(devices: Sequence[Device], host: Host, before: Sequence[Device]) -> Iterator[Device]:
    finder = FileFinder(host)
    functions = {device.id: device for device in before if device.exclusive and function_of(device.hardware)}
    last, completed = Device(""), Device("", hardware=())
    for device in devices:
        if not _is_replica(device, last):
            hardware = hardware_of(device.grant, host) if device.hardware is None else device.hardware
            files = device.files or _files(device, finder, _unchanged_files(device, functions.get(device.id)))
            last, completed = device, replace(device, hardware=hardware, files=files)
        yield replace(device, hardware=completed.hardware, files=completed.files)


def _is_replica(device: Device, other: Device) -> bool:
    return device.grant is other.grant and device.hardware == other.hardware and device.files == other.files


def _unchanged_files(device: Device, before: Device | None) -> Mapping[str, DeviceFile]:
    """A node can have a thousand functions. One whose hardware has the same inodes has the same files."""
    if before is None or before.hardware != device.hardware or before.grant.nodes != device.grant.nodes:
        return EMPTY
    return {path: file for path, file in before.files.items() if file.numbers in (device.hardware or ())}


def _files(
    device: Device, finder: FileFinder, unchanged: Mapping[str, DeviceFile]
) -> Mapping[str, DeviceFile]:
    files = {}
    function = function_of(device.hardware)
    for item in device.grant.nodes or device.grant.mounts:
        with contextlib.suppress(OSError, ValueError):  # The runtime cannot open it either.
            file = unchanged.get(item.host_path) or finder.identify(item.host_path, function)
            if file:
                files[item.host_path] = file
    return files or EMPTY


def _plain(value: Any) -> dict[Any, Any]:
    if not isinstance(value, MappingProxyType | Mapping):
        raise TypeError(f"{value!r:.80} is not text, a number, a list or a mapping")
    return dict(value.items())


_encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode


def _typed(value: T, kind: type[T]) -> T:
    """A struct checks its fields only when it is decoded. The original is kept for what it shares."""
    decoded = msgspec.msgpack.decode(_encode(value), type=kind)
    return value if decoded == value else decoded


def _acceptable(facts: NodeFacts) -> tuple[NodeFacts, list[str]]:
    """One key that the API server refuses would fail the whole patch, with every other provider's keys."""
    refused = []

    def keep(kind: str, entries: Mapping[str, T], fits: Callable[[T], object]) -> dict[str, T]:
        kept = {key: value for key, value in entries.items() if _NODE_KEY.fullmatch(key) and fits(value)}
        for key in sorted(entries.keys() - kept.keys()):
            refused.append(
                f"the {kind} {key}={entries[key]!s:.80} is left off the Node: Kubernetes refuses it"
            )
        return kept

    return NodeFacts(
        keep("capacity", facts.capacity, lambda amount: 0 <= amount < 2**63),
        keep("label", facts.labels, _LABEL_VALUE.fullmatch),
        keep("annotation", facts.annotations, lambda text: len(text) <= MAX_ANNOTATION),
    ), refused
