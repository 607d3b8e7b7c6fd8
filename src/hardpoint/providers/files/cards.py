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

Files = list[tuple[PathSpec, str]]  # Each path is beside the pattern that matched it.


class Cards(Group, frozen=True):
    """A device for each card that the first path matches, with all that the other paths match of that card.

    Only presets have these.
    """

    card: str = ""  # a regular expression, whose group is the same in the paths of one card's files
    sysfs: Mapping[str, str] = EMPTY  # by pattern: a directory where its names lead to the paths to go by
    common: tuple[PathSpec, ...] = ()  # one for the node, and given with each card

    # A card has these too, but they are no part of its ID.
    extras: tuple[PathSpec, ...] = ()

    def find(self, host: Host) -> Iterator[Files]:
        cards, strays = self.sorted_files(host)
        given = self.strays_by_card(cards, strays, host)
        common = [(spec, path) for spec in self.common for path in host.glob(spec.pattern)]
        return (files + given.get(card, []) + common for card, files in cards.items())

    def sorted_files(self, host: Host) -> tuple[dict[str, Files], dict[str, Files]]:
        """The cards, and the strays: the hardware that the first path does not match."""
        by_card = defaultdict[str, Files](list)
        for spec in (*self.paths, *self.extras):
            for path in sorted(host.glob(spec.pattern), key=natural_order):
                files = by_card[self._card_of(spec, path, host)]
                # Only one file can be at a mountPath that is not a directory.
                taken = files and not spec.mount_path.endswith("/")
                files.append((replace(spec, mount_path="") if taken else spec, path))
        cards = {card: files for card, files in by_card.items() if files[0][0].path == self.paths[0].path}
        return cards, {name: files for name, files in by_card.items() if name not in cards}

    def strays_by_card(
        self, cards: dict[str, Files], strays: dict[str, Files], host: Host
    ) -> dict[str, Files]:
        """The strays' files that are part of a card after all."""
        return {}

    def identity(self, files: Files) -> str:
        return "".join(path for spec, path in files if spec not in self.extras)

    def _card_of(self, spec: PathSpec, path: str, host: Host) -> str:
        directory = self.sysfs.get(spec.pattern)
        home = directory and host.resolve(f"{directory}/{posixpath.basename(path)}")
        found = re.search(self.card, home or path)
        return found[1] if found else path
