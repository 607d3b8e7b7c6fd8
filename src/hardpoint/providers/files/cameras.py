"""Video cards, whose camera sensors the kernel shows apart from the receivers that they are wired to."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from hardpoint.linux.host import Host
from hardpoint.providers.files.cards import Cards, Files

_ENDPOINTS = ("port*/endpoint*", "ports/port*/endpoint*")
_SENSOR_PARTS = ("lens-focus", "flash-leds")
_PHANDLE_BYTES = 4


class Cameras(Cards, frozen=True):
    """A card's name is its directory below /sys/devices.

    A sensor, a lens or a bridge has only a sub-device, and goes to the one card that it is part of.
    """

    def strays_by_card(
        self, cards: dict[str, Files], strays: dict[str, Files], host: Host
    ) -> dict[str, Files]:
        given: dict[str, Files] = {card: [] for card in cards}
        for files, receivers in _receivers(cards, strays, host):
            if len(receivers) == 1:
                given[receivers[0]] += files
        return given

    def warnings(self, host: Host) -> Iterator[str]:
        yield from super().warnings(host)
        cards, strays = self.sorted_files(host)
        for files, receivers in _receivers(cards, strays, host):
            if len(receivers) > 1:
                videos = " or ".join(cards[card][0][1] for card in receivers)
                for _, path in files:
                    yield f"{path} is left out, as it may be wired to {videos}; pair them in `groups`"


class _Wiring(NamedTuple):
    """One device's links in the device tree. Each is a phandle, which is a number that names a node."""

    own: frozenset[bytes]
    remote: frozenset[bytes]  # The two ends of a wire name each other. A sensor names its lens and its flash.


def _receivers(
    cards: dict[str, Files], strays: dict[str, Files], host: Host
) -> Iterator[tuple[Files, list[str]]]:
    """The files of each stray sub-device, with the cards that it may be part of."""
    parts = {name: _named("/dev/v4l-subdev", files) for name, files in strays.items()}
    parts = {name: files for name, files in parts.items() if files}
    if not parts:
        return
    wiring = {name: _read_wiring(name, host) for name in (*cards, *parts)}
    # ACPI's wiring is not in sysfs. A sensor's receiver has a media device, and is not on USB.
    possible = [card for card, files in cards.items() if "/usb" not in card and _named("/dev/media", files)]
    for name, files in parts.items():
        carriers = [card for card in cards if name.startswith(f"{card}/")]  # A TV card has its own I2C bus.
        yield files, carriers or _wired_cards(name, cards, wiring) or possible


def _named(prefix: str, files: Files) -> Files:
    return [(spec, path) for spec, path in files if path.startswith(prefix)]


def _wired_cards(part: str, cards: Collection[str], wiring: dict[str, _Wiring]) -> list[str]:
    """Follows the links through other parts, such as a bridge, as far as the first cards."""
    reached = {part}
    to_follow = [part]
    while to_follow:
        own = wiring[to_follow.pop()].own
        neighbours = {name for name in wiring.keys() - reached if own & wiring[name].remote}
        reached |= neighbours
        to_follow += neighbours.difference(cards)
    return [card for card in cards if card in reached]


def _read_wiring(device: str, host: Host) -> _Wiring:
    node = host.resolve(f"/sys/devices/{device}/of_node")
    if not node:
        return _Wiring(frozenset(), frozenset())
    endpoints = [path for pattern in _ENDPOINTS for path in host.glob(f"{node}/{pattern}")]
    leds = host.glob(f"{node}/*led*")  # A sensor names one of a flash controller's LEDs.
    own = [f"{path}/phandle" for path in (node, *endpoints, *leds)]
    remote = [f"{path}/remote-endpoint" for path in endpoints] + [f"{node}/{name}" for name in _SENSOR_PARTS]
    return _Wiring(_phandles(own, host), _phandles(remote, host))


def _phandles(properties: list[str], host: Host) -> frozenset[bytes]:
    values = b"".join(host.read_bytes(path) or b"" for path in properties)
    return frozenset(
        values[start : start + _PHANDLE_BYTES] for start in range(0, len(values), _PHANDLE_BYTES)
    )
