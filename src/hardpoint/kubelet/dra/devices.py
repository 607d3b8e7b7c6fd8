"""The snapshot as entries of ResourceSlices. One bad entry would get its whole slice refused."""

import re
from collections.abc import Mapping
from typing import Any

from hardpoint.api.model import DRA_DRIVER, Device, Resource, dra_device_name
from hardpoint.core.snapshot import Offer
from hardpoint.linux import pci
from hardpoint.linux.host import Host
from hardpoint.linux.quantity import format_binary
from hardpoint.linux.sysfs import device_path

Entry = dict[str, Any]

PER_SLICE = 64  # A slice may hold twice as many, but not once one of them has a taint.
CORDON_TAINT = {"key": f"{DRA_DRIVER}/cordoned", "effect": "NoSchedule"}
_MAX_FIELDS = 32  # Attributes and capacities count together.
_MAX_TEXT = 64
_BUS_ID = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")  # The standard has no longer domains.
_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_FIELD_NAME = re.compile(rf"((?=[^/]{{1,63}}/){_LABEL}(\.{_LABEL})*/)?[A-Za-z_]\w{{0,31}}", re.ASCII)


def pages(offers: Mapping[str, Offer], host: Host) -> tuple[list[list[Entry]], set[str]]:
    """The healthy devices of each slice, and what was left out. Blocks on sysfs.

    An unhealthy device keeps its place in the count, so that a change of health rewrites one slice.
    """
    places: list[Entry | None] = []
    alone: list[list[Entry]] = []
    warnings: set[str] = set()
    for name, offer in sorted(offers.items()):
        why = _obstacle(offer.resource)
        if why:
            warnings.add(f"{name} is left out: {why}")
            continue
        for device in offer.resource.devices:
            entry = _entry(name, device, host, warnings) if offer.uncordoned(device.id).schedulable else None
            if entry and device.id in offer.cordoned:
                entry["taints"] = [CORDON_TAINT]
            if device.capacities:
                # The scheduler of 1.34.3 checks a request against the capacity of the slice's first device.
                alone.append([entry] if entry else [])
            else:
                places.append(entry)
    starts = range(0, len(places), PER_SLICE)
    return [list(filter(None, places[start : start + PER_SLICE])) for start in starts] + alone, warnings


def untainted(page: list[Entry]) -> list[Entry]:
    return [entry for entry in page if not entry.get("taints")]


def _obstacle(resource: Resource) -> str:
    if len(resource.name) > _MAX_TEXT:
        return f"an attribute holds at most {_MAX_TEXT} characters; shorten the name or the domain"
    return ""


def _entry(resource: str, device: Device, host: Host, warnings: set[str]) -> Entry | None:
    amounts = device.capacities
    if not all(_is_name(name) and type(size) is int and size >= 0 for name, size in amounts.items()):
        warnings.add(f"a device of {resource} is left out: its capacities {dict(amounts)} are not valid")
        return None
    attributes = {}
    for name, value in _facts(resource, device, host).items():
        typed = _typed(value)
        if not _is_name(name):
            warnings.add(f"{resource}: the attribute {name!r} is left out: not an identifier of up to 32")
        elif typed:
            attributes[name] = typed
        else:
            warnings.add(
                f"{resource}: the attribute {name} is left out: {value!r} is not a boolean, "
                f"a 64-bit number or text of up to {_MAX_TEXT} bytes"
            )
    if len(attributes) + len(amounts) > _MAX_FIELDS:
        warnings.add(
            f"a device of {resource} is left out: it has over {_MAX_FIELDS} attributes and capacities"
        )
        return None
    entry: Entry = {"name": dra_device_name(resource, device.id), "attributes": attributes}
    if amounts:
        entry["capacity"] = {name: {"value": format_binary(size)} for name, size in amounts.items()}
        entry["allowMultipleAllocations"] = True
    return entry


def _facts(resource: str, device: Device, host: Host) -> dict[str, object]:
    facts: dict[str, object] = {}
    if device.numa_node is not None and device.numa_node >= 0:
        facts["numaNode"] = device.numa_node
    if device.grant.host_paths:
        facts["hostPath"] = device.grant.host_paths[0]
    home = _sysfs_home(device, host)
    root, address = pci.pcie_root(home), pci.pci_address(home)
    if root:
        facts["resource.kubernetes.io/pcieRoot"] = root
    if address:
        facts["pciAddress"] = address
    facts |= {**device.attributes, "resource": resource, "id": device.id}
    standard = _standard_facts(facts, home)
    has_room = len(facts) + len(standard) + len(device.capacities) <= _MAX_FIELDS
    return standard | facts if has_room else facts


def _standard_facts(facts: Mapping[str, object], home: str) -> dict[str, object]:
    """Kubernetes' names for two facts, by which a claim can match another driver's devices."""
    standard = {}
    if "numaNode" in facts:
        standard["resource.kubernetes.io/numaNode"] = facts["numaNode"]
    # The function on the way to a USB device is its controller, and not the device.
    if _BUS_ID.fullmatch(str(facts.get("pciAddress"))) and "/usb" not in home:
        standard["resource.kubernetes.io/pciBusID"] = facts["pciAddress"]
    return standard


def _sysfs_home(device: Device, host: Host) -> str:
    """The device's directory under /sys/devices, whose path leads through the PCI tree; or empty."""
    address = device.attributes.get("pciAddress")
    if address:
        return host.resolve(f"{pci.DEVICES}/{address}") or ""
    return device_path(host, device.grant.nodes[0].host_path) if device.grant.nodes else ""


def _is_name(name: object) -> bool:
    return isinstance(name, str) and bool(_FIELD_NAME.fullmatch(name))


def _typed(value: object) -> Entry | None:
    if isinstance(value, bool):
        return {"bool": value}
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return {"int": value}
    if isinstance(value, str):
        encoded = value.encode(errors="replace")
        return {"string": encoded.decode()} if len(encoded) <= _MAX_TEXT else None
    return None
