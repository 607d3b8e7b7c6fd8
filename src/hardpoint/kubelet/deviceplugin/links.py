"""Files that an Allocate response names, made before the device is advertised.

The kubelet replays that response at every restart of the container, so it cannot name a node that
moves at a replug. It names a symlink, which the runtime follows and the agent keeps pointing right.
"""

import os
from collections.abc import Collection
from pathlib import Path

from hardpoint.api.conditions import Kind
from hardpoint.api.model import Device, DeviceNode, short_hash
from hardpoint.clients.cdi import write_filesystem_spec
from hardpoint.config import Options
from hardpoint.inventory import Offer
from hardpoint.inventory.holdings import Holding

LINKS = "links"


def needs_files(offer: Offer, device: Device) -> bool:
    grant = device.grant
    return bool(grant.filesystems) or any(node.moves or offer.container_owns for node in grant.nodes)


class Links:
    def __init__(self, options: Options, resource: str) -> None:
        self._cdi = Path(options.cdi_dir)
        self._links = Path(os.path.abspath(options.state_dir), LINKS, short_hash(resource))

    def link(self, device: Device, node: DeviceNode) -> str:
        place = node.container_path or str(device.grant.nodes.index(node))  # the host's path does not stay
        return f"{self._links}/{short_hash(device.id, place)}"

    def is_link(self, path: str) -> bool:
        return path.startswith(f"{self._links}/")

    def follow(self, path: str) -> str:
        """The host path that a path in an Allocate response stands for. Raises OSError."""
        return os.readlink(path) if self.is_link(path) else path

    def exist(self) -> bool:
        return os.path.isdir(self._links)

    def update(self, offer: Offer | None, holdings: Collection[Holding]) -> None:
        """Blocks, and raises OSError. A lost device's link goes: its old node may be another's by now.

        `holdings` are the resource's. Their links outlast an edit of the config, until the next replug.
        """
        present = [device for device in offer.resource.devices if offer.present(device.id)] if offer else []
        held = {path for each in holdings if not (each.away or each.earlier) for path in each.paths}
        for filesystem in {each for device in present for each in device.grant.filesystems}:
            write_filesystem_spec(self._cdi, filesystem)
        wanted = {
            Path(self.link(device, node)): node.host_path
            for device in present
            for node in device.grant.nodes
            if node.moves
        }
        lost = {
            Path(self.link(device, node))
            for device in (offer.resource.devices if offer else ())
            if offer and offer.uncordoned(device.id).kind is Kind.LOST
            for node in device.grant.nodes
        }
        for link in self._links.iterdir() if self.exist() else ():
            if (target := os.readlink(link)) == wanted.get(link):
                del wanted[link]
            elif link in wanted or link in lost or target not in held:
                link.unlink()
        for link, target in wanted.items():
            self._links.mkdir(parents=True, exist_ok=True)
            link.symlink_to(target)
