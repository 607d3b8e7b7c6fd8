"""Where the DRA driver's files are. Every agent looks for them, so this imports nothing of the driver."""

import os
from pathlib import Path

from hardpoint._util.errors import ConfigError
from hardpoint.api.model import DRA_DRIVER
from hardpoint.clients.grpc import MAX_SOCKET_PATH
from hardpoint.config import Options
from hardpoint.kubelet.deviceplugin.directory import answers

_TOKEN_BYTES = 3


class DraPaths:
    def __init__(self, options: Options) -> None:
        self._root = Path(os.path.abspath(options.kubelet_root))
        self.registry = self._root / "plugins_registry"
        self.home = self._root / "plugins" / DRA_DRIVER
        self.claims = Path(options.state_dir, "claims.json")
        self.lock = self.home / "lock"
        # This file exists while the node may have slices.
        self.sliced = self.home / "sliced"
        # Two agents overlap during an upgrade, and the kubelet refuses a repeated endpoint.
        token = os.urandom(_TOKEN_BYTES).hex()
        self.registration = self.registry / f"{DRA_DRIVER}-{token}.sock"
        self.endpoint = self.home / f"{token}.sock"

    def check_length(self) -> None:
        excess = len(os.fsencode(self.registration)) - MAX_SOCKET_PATH
        if excess > 0:
            raise ConfigError(
                f"--kubelet-root {self._root} is {excess} bytes too long for the DRA sockets in it; "
                "name a shorter symlink to it that the host has too"
            )

    def sockets(self) -> list[Path]:
        """The sockets of every agent, dead or alive, with the registration sockets first."""
        return [*self.registry.glob(f"{DRA_DRIVER}-*.sock"), *self.home.glob("*.sock")]

    def served(self) -> bool:
        """Whether a live agent serves DRA on this node."""
        return any(answers(str(path)) for path in self.sockets())
