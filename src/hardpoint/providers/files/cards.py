"""Hardware that the kernel shows as any number of files, such as a sound card or a camera."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from hardpoint.api.model import EMPTY, natural_order
from hardpoint.linux.host import Host
from hardpoint.providers.files.groups import Group
from hardpoint.providers.files.paths import PathSpec


class Cards(Group, frozen=True):
    """A device for each card that the first path matches, with all that the other paths match of that card.

    Only presets have these.
    """

    card: str = ""  # a regular expression, whose group is the same in the paths of one card's files
    sysfs: Mapping[str, str] = EMPTY  # by pattern: a directory where its names lead to the paths to go by
    common: tuple[PathSpec, ...] = ()  # one for the node, and given with each card

    # A card has these too, but they are no part of its ID.
    extras: tuple[PathSpec, ...] = ()

    def find(self, host: Host) -> Iterator[list[tuple[PathSpec, str]]]:
        by_card = defaultdict[str, list[tuple[PathSpec, str]]](list)
        for spec in (*self.paths, *self.extras):
            for path in sorted(host.glob(spec.pattern), key=natural_order):
                files = by_card[self._card_of(spec, path, host)]
                # Only one file can be at a mountPath that is not a directory.
                taken = files and not spec.mount_path.endswith("/")
                files.append((replace(spec, mount_path="") if taken else spec, path))
        cards = {card: files for card, files in by_card.items() if files[0][0].path == self.paths[0].path}
        others = [file for card, files in by_card.items() if card not in cards for file in files]
        for card in self._pipelines(cards):
            cards[card] += [(spec, path) for spec, path in others if "subdev" in spec.path]
        common = [(spec, path) for spec in self.common for path in host.glob(spec.pattern)]
        return (files + common for files in cards.values())

    def identity(self, files: list[tuple[PathSpec, str]]) -> str:
        return "".join(path for spec, path in files if spec not in self.extras)

    def _pipelines(self, cards: Mapping[str, list[tuple[PathSpec, str]]]) -> list[str]:
        """The cards that a camera sensor may be wired to.

        In sysfs a sensor is on its I2C bus, and only an ioctl on a media device shows its receiver. That
        has a media device and is not on USB. Most also have their own sub-device, which a codec lacks.
        """
        with_media = [
            card
            for card, files in cards.items()
            if "/usb" not in card and any(path.startswith("/dev/media") for _, path in files)
        ]
        with_subdevices = [card for card in with_media if any("subdev" in path for _, path in cards[card])]
        return with_subdevices or with_media

    def _card_of(self, spec: PathSpec, path: str, host: Host) -> str:
        directory = self.sysfs.get(spec.pattern)
        home = directory and host.resolve(f"{directory}/{posixpath.basename(path)}")
        found = re.search(self.card, home or path)
        return found[1] if found else path
