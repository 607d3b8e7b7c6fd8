"""What the agent's parts share."""

from dataclasses import dataclass, field

from hardpoint._util.aio import Latest
from hardpoint._util.watching import Watcher
from hardpoint.agent.page_access import PageAccess
from hardpoint.config import Options
from hardpoint.controllers.node.connection import Connection
from hardpoint.inventory import Inventory
from hardpoint.kubelet.deviceplugin.directory import PluginDirectory


@dataclass
class Context:
    options: Options
    watcher: Watcher
    inventory: Inventory
    directory: PluginDirectory
    unready: dict[str, str] = field(default_factory=dict)  # what /readyz waits for, and why
    page_access: PageAccess = field(default_factory=PageAccess)
    connection: Connection = field(default_factory=Connection)
    recovery_obstacle: Latest[str] = field(default_factory=lambda: Latest(""))  # the privilege that it lacks

    @classmethod
    def create(cls, options: Options) -> "Context":
        watcher = Watcher()
        return cls(
            options,
            watcher,
            Inventory(options, watcher),
            PluginDirectory(options.plugin_directory, options.kubelet_root),
        )
