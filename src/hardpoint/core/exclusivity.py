"""One piece of hardware, one holder: which devices a holder keeps from new pods.

The config asks for as much sharing as it lists: ten devices with /dev/fuse are ten holders. So a holder whose
hardware is listed under its own ID takes nothing from its own resource. `kept_from` has the rules beyond
that, one for each way in which a resource can have a piece of a holder's hardware. tests/core has a case for
each.
"""

from collections.abc import Collection, Sequence

from msgspec import Struct

from hardpoint.api.identity import Hardware
from hardpoint.api.model import Device
from hardpoint.core.allocations import Allocation, unique
from hardpoint.core.catalog import Catalog, names_of, piece_named
from hardpoint.core.snapshot import Offer


class Footprint(Struct, frozen=True):
    """What one allocation has, in the terms of the present scans."""

    allocation: Allocation
    reach: Sequence[Hardware]
    listed: frozenset[str]  # the hardware that its own ID stands for; empty if that has gone
    own: Offer | None  # its own resource


def can_share(first: Hardware, second: Hardware) -> bool:
    """Whether two resources may hand out this hardware at the same time.

    A shared companion, such as /dev/vfio/vfio, never conflicts. Otherwise both must allow sharing.
    """
    if any(piece.shareable and piece.companion for piece in (first, second)):
        return True
    return first.shareable and second.shareable


def has_one_holder(device: Device) -> bool:
    """Whether two pods that had this very ID would get in each other's way."""
    if device.exclusive:
        return True
    return not device.capacities and not all(piece.shareable for piece in device.hardware or ())


def reach_of(allocation: Allocation, catalog: Catalog) -> tuple[Hardware, ...]:
    """A scan can find a promised file in its new place before the promise has been followed there."""
    if not allocation.has_files_that_move:
        return allocation.reach
    pieces = list(allocation.reach)
    for promise in allocation.promises:
        for file in catalog.moving_files.get(promise.role, ()) if promise.moves else ():
            if promise.matches(file):
                pieces += allocation.reached_through(promise, file)
    return unique(pieces)


def kept_from(offer: Offer, footprint: Footprint, unavailable: Collection[str]) -> set[str]:
    """The IDs in `offer` that this holder keeps from new pods. `unavailable` are held, or kept by others."""
    index = offer.by_hardware
    reached = [piece for piece in footprint.reach if str(piece) in index]
    kept: set[str] = set()
    placed: set[str] = set()
    # The rarest piece comes first, since a device that has it may have the others too.
    for piece in sorted(reached, key=lambda piece: len(index[str(piece)])):
        devices = index[str(piece)]
        in_conflict = _in_conflict(offer, footprint, piece)
        if in_conflict is not None:
            kept.update(device.id for device in in_conflict)
        elif str(piece) not in placed:
            # The holder's ID has gone, or leads elsewhere. It takes one of the places that are listed now.
            free = (device for device in devices if device.id not in unavailable and device.id not in kept)
            place = next(free, None)
            placed |= names_of(place or devices[0])
            kept.update(device.id for device in ([place] if place else devices))
    return kept


def _in_conflict(offer: Offer, footprint: Footprint, piece: Hardware) -> list[Device] | None:
    """The devices with this piece that the holder rules out; None if it only needs a place among them."""
    name, listed = str(piece), footprint.listed
    devices = offer.by_hardware[name]
    theirs = piece_named(name, devices[0])
    one_user = not can_share(piece, theirs)
    is_own_resource = offer.resource.name == footprint.allocation.resource

    if is_own_resource and name in listed:
        # Its own ID counts the holder already, so only devices that are not its replicas can conflict.
        return [device for device in devices if one_user and _overlaps(device, listed)]
    in_own_resource = footprint.own is not None and name in footprint.own.by_hardware
    if not is_own_resource and in_own_resource:
        return devices if one_user else []  # The config names it in two resources.
    if theirs.companion and (is_own_resource or piece.companion or not one_user):
        return []  # These devices are meant to have it, each beside hardware of its own.
    if not one_user and (offer.resource.name, name) in footprint.allocation.beside:
        return []  # This resource shared it with the holder's at the time of the grant.
    return None


def _overlaps(device: Device, listed: frozenset[str]) -> bool:
    """A stick as a whole and its tty are one thing. So are an IOMMU group's functions, and a disk's parts."""
    names = names_of(device)
    is_other_part = any(
        piece.kind in ("pci", "block") and str(piece) not in listed for piece in device.hardware or ()
    )
    return names < listed or names > listed or is_other_part


def is_contested(device: Device, offer: Offer, catalog: Catalog) -> bool:
    """Whether a holder of some other device could keep this one from new pods. Most are not."""
    return any(
        str(piece) in catalog.shared
        or (not piece.shareable and len(offer.by_hardware.get(str(piece), ())) > 1)
        for piece in device.hardware or ()
    )


def clash(first: Allocation, second: Allocation) -> bool:
    """Whether the two have hardware that must not be in two pods, other than as replicas of one device."""
    theirs = {str(piece): piece for piece in second.reach}
    if first.resource == second.resource and theirs.keys() == set(map(str, first.reach)):
        return False
    return any(not can_share(piece, theirs[str(piece)]) for piece in first.reach if str(piece) in theirs)
