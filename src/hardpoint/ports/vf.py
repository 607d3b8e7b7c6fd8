"""A virtual function's own settings. Its parent keeps them, so a pod cannot undo them.

They are recorded and set before the function's link is recorded and moved, and put back after the link is.
So a function that has no link, as with VFIO, takes the same steps. Each step may be repeated, or be the last.
"""

import contextlib
import errno
import os
import re
import struct
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from hardpoint._util.shapes import shape
from hardpoint.linux import sriov
from hardpoint.linux.host import Host
from hardpoint.linux.netdev import mac_of
from hardpoint.linux.pci import PciFunction, pci_function
from hardpoint.linux.proc_net import netns_problem
from hardpoint.linux.sriov import VfAttribute

_MAC = r"[0-9A-Fa-f]{2}(:[0-9A-Fa-f]{2}){5}"
_NO_MAC = "00:00:00:00:00:00"
_UNSUPPORTED = 2**32 - 1
_SERVICE_VLAN = b"\x88\xa8"  # 802.1ad
# Each of the kernel's attributes holds these keys, as 32-bit numbers.
_NUMBERS = {
    VfAttribute.VLAN: ("vlan", "qos"),
    VfAttribute.SPOOFCHK: ("spoofchk",),
    VfAttribute.TRUST: ("trust",),
    VfAttribute.RATE: ("minTxRate", "maxTxRate"),
}

Rate = Annotated[int, Meta(ge=0, le=10_000_000, description="In Mb/s. 0 is no limit")]


class VfSettings(Struct, frozen=True, rename="camel", forbid_unknown_fields=True, omit_defaults=True):
    """The `vf` key. None leaves a setting as the node has it."""

    mac: Annotated[str, shape(_MAC, quoted=True)] | None = None
    vlan: Annotated[int, Meta(ge=0, le=4094)] | None = None
    qos: Annotated[int, Meta(ge=0, le=7)] | None = None
    spoofchk: bool | None = None
    trust: bool | None = None
    min_tx_rate: Rate | None = None
    max_tx_rate: Rate | None = None

    def __post_init__(self) -> None:
        if self.mac is not None:
            if not re.fullmatch(_MAC, self.mac):
                raise ValueError(f"mac: {self.mac[:60]!r} is not a MAC, such as 02:00:00:00:00:01")
            if self.mac == _NO_MAC or int(self.mac[:2], 16) & 1:
                raise ValueError(f"mac: {self.mac} is a multicast or zero address, which a port cannot have")

    def check_together(self) -> None:
        """For what an entry, a class and a claim come to, as each may bring some keys. Raises ValueError."""
        if self.qos and not self.vlan:
            raise ValueError("vf.qos: is a field of the VLAN's tag; also set vlan")
        if self.max_tx_rate and (self.min_tx_rate or 0) > self.max_tx_rate:
            raise ValueError("vf.minTxRate: is more than maxTxRate")

    def overridden_by(self, other: "VfSettings") -> "VfSettings":
        """Key by key."""
        given = {key: value for key, value in asdict(other).items() if value is not None}
        return VfSettings(**asdict(self) | given)


class SavedVf(Struct, frozen=True, rename="camel", omit_defaults=True):
    """What is stored. A container's restart sets `wanted` again, whatever the config is by then."""

    wanted: VfSettings
    numbers: dict[str, int]  # What the node had, for every key of each attribute that is changed.
    mac: str | None = None  # What the parent had, if the MAC is changed,
    link_mac: str | None = None  # and what the function's own link had.


def obstacle(function: PciFunction) -> str:
    """Why the function can have no such settings. It completes a sentence that starts with the function."""
    if function.parent is None:
        return "is no virtual function, so `vf` cannot be set"
    if not function.parent.ports:
        return f"has a parent, {function.physfn}, with no interface on the node through which to set `vf`"
    return ""


def capture(function: PciFunction, wanted: VfSettings) -> SavedVf:
    """Raises OSError or ValueError."""
    why = obstacle(function)
    if why:
        raise ValueError(f"{function} {why}")
    present = _read(function)
    given = _numbers_in(wanted)
    if "vlan" in given and present.get(VfAttribute.VLAN_LIST, b"")[12:14] == _SERVICE_VLAN:
        raise ValueError(f"vf.vlan: {function} has an 802.1ad VLAN, which could not be put back")
    numbers: dict[str, int] = {}
    for kind, keys in _NUMBERS.items():
        if given.keys().isdisjoint(keys):
            continue
        values = _unpack(present, kind)
        if values is None:
            raise ValueError(f"vf.{keys[0]}: the driver of {function.physfn} has no such setting")
        numbers |= dict(zip(keys, values, strict=True))
    if wanted.mac is None:
        return SavedVf(wanted, numbers)
    link_mac = function.interfaces[0].mac if function.interfaces else None
    wanted = replace(wanted, mac=wanted.mac.lower())
    return SavedVf(wanted, numbers, _mac_in(present), link_mac)


def apply(function: PciFunction, saved: SavedVf, link_is_here: bool) -> None:
    """Raises OSError, which names the setting. `link_is_here` is false once the link has moved."""
    _set_numbers(function, saved.numbers | _numbers_in(saved.wanted))
    if saved.wanted.mac:
        _set_mac(function, saved.wanted.mac, saved.wanted.mac if link_is_here else None)


def restore(host: Host, address: str, saved: SavedVf) -> None:
    """Raises OSError while a later call may do more."""
    function = pci_function(host, address)
    if function is None or function.parent is None:
        return  # Its settings went with it.
    why = netns_problem(host, [function.physfn])
    if why:
        raise OSError(errno.EINVAL, why)
    _set_numbers(function, saved.numbers)
    if saved.mac:
        _set_mac(function, saved.mac, saved.link_mac)


def _set_numbers(function: PciFunction, numbers: dict[str, int]) -> None:
    """Only what differs is set, since some drivers reset the function at each change."""
    present = _read(function)
    for kind, keys in _NUMBERS.items():
        if keys[0] not in numbers:
            continue
        values = tuple(numbers[key] for key in keys)
        if values != _unpack(present, kind):
            with _setting(function, " and ".join(f"vf.{key} to {numbers[key]}" for key in keys)):
                _write(function, kind, struct.pack(f"{len(values)}I", *values))


def _set_mac(function: PciFunction, mac: str, link_mac: str | None) -> None:
    """Once the parent has a MAC for it, igb refuses to change the link's. So the link's is changed first."""
    with _setting(function, f"vf.mac to {mac}"):
        for name in function.interface_names[:1]:
            if link_mac and mac_of(name) != link_mac:
                _write(function, VfAttribute.MAC, _packed(_NO_MAC))
                sriov.set_link_mac(name, _packed(link_mac)[:6])
                _write(function, VfAttribute.MAC, _packed(mac))
        if _mac_in(_read(function)) != mac:
            _write(function, VfAttribute.MAC, _packed(mac))


@contextlib.contextmanager
def _setting(function: PciFunction, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "; the agent needs CAP_NET_ADMIN" if error.errno == errno.EPERM else ""
        cause = f"{os.strerror(error.errno or errno.EIO)}{remedy}"
        raise OSError(error.errno, f"cannot set {what} on {function.address}: {cause}") from error


def _read(function: PciFunction) -> dict[int, bytes]:
    attributes = sriov.read_vfs(_parent_port(function)).get(function.vf_number or 0)
    if attributes is None:
        raise OSError(errno.EOPNOTSUPP, f"the driver of {function.physfn} has no settings for its functions")
    return attributes


def _write(function: PciFunction, kind: VfAttribute, value: bytes) -> None:
    sriov.write_vf(_parent_port(function), function.vf_number or 0, kind, value)


def _parent_port(function: PciFunction) -> str:
    ports = sriov.ports_of(function)
    if not ports:
        raise OSError(errno.ENODEV, f"{function.address} {obstacle(function)}")
    return ports[0].name


def _numbers_in(settings: VfSettings) -> dict[str, int]:
    """A VLAN is set with its priority, so the node's priority does not stay beside a new VLAN."""
    values: dict[str, Any] = {
        "vlan": settings.vlan,
        "qos": settings.qos if settings.vlan is None else settings.qos or 0,
        "spoofchk": settings.spoofchk,
        "trust": settings.trust,
        "minTxRate": settings.min_tx_rate,
        "maxTxRate": settings.max_tx_rate,
    }
    return {key: int(value) for key, value in values.items() if value is not None}


def _unpack(attributes: dict[int, bytes], kind: VfAttribute) -> tuple[int, ...] | None:
    """None if the driver does not have the setting."""
    if kind not in attributes:
        return None
    values = struct.unpack_from(f"{len(_NUMBERS[kind])}I", attributes[kind])
    return None if _UNSUPPORTED in values else values


def _mac_in(attributes: dict[int, bytes]) -> str:
    return attributes[VfAttribute.MAC][:6].hex(":")


def _packed(mac: str) -> bytes:
    return bytes.fromhex(mac.replace(":", "")).ljust(32, b"\0")
