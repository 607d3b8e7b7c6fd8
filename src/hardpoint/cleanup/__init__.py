"""Takes hardpoint off a node whose agent has stopped: what it left there, and nothing else."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from hardpoint._util.errors import HardpointError
from hardpoint.agent.api_server import why_no_api_server
from hardpoint.agent.once import look
from hardpoint.api.provider import declarations
from hardpoint.cleanup import files, node
from hardpoint.clients.kube import ApiError, Client
from hardpoint.clients.podresources import socket_path
from hardpoint.config import Config
from hardpoint.controllers.node.facts import PUBLISHED
from hardpoint.inventory import Inventory
from hardpoint.inventory.changes import abridged
from hardpoint.kubelet.deviceplugin import device_info
from hardpoint.kubelet.deviceplugin.directory import PluginDirectory, answers
from hardpoint.kubelet.deviceplugin.links import Links
from hardpoint.kubelet.deviceplugin.specs import names_specs
from hardpoint.kubelet.dra import leftovers
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.linux.host import Host
from hardpoint.ports.attach import records
from hardpoint.providers import installed


class Cleanup:
    def __init__(self, config: Config, dry_run: bool, say: Callable[[str], None]) -> None:
        self._config = config
        self._options = config.options
        self._dry_run = dry_run
        self._say = say
        declared = declarations(config.kinds).values()
        self._names = {resource.name for each in declared for resource in each.resources}
        self._domains = {self._options.domain, *(domain for each in declared for domain in each.domains)}
        self._leftovers = {name: command for each in declared for name, command in each.leftovers.items()}

    async def run(self) -> None:
        """Raises HardpointError, and if it is not safe, before any change. Can be run again at any point."""
        options = self._options
        directory = PluginDirectory(options.plugin_directory, options.kubelet_root)
        directory.look()
        paths = files.left_behind(options, directory, self._leftovers)
        if live := next((path for path in paths if path.is_socket() and answers(str(path))), None):
            raise HardpointError(f"an agent still serves this node at {live}; stop it first")
        for name, command in self._leftovers.items():
            if name.endswith(".lock") and Host(state_dir=options.state_dir).maintenance(Path(name).stem):
                raise HardpointError(f"`{command}` is running; wait for it to end")
        inventory = await look(self._config)
        resources, theirs = _resources(inventory, directory)
        self._refuse_while_held(inventory, resources)
        paths += device_info.left_behind(options.host_root, inventory.assignments.value.devices)

        async with contextlib.AsyncExitStack() as stack:
            client = None
            if why := why_no_api_server(options):
                self._say(f"leaving the Node and its slices alone: {why}")
            else:
                client = await stack.enter_async_context(Client.connect(options.kubeconfig))
                await node.fetch(client, options.node_name)  # so that wrong access fails before any change
            await self._return_attached()
            if client:
                await self._clean_cluster(client)
            for path in paths:
                self._remove(path)
            for path in files.own_directories(options):
                self._remove_if_empty(path, paths)
            if client:
                async for resource in node.withdraw_resources(
                    client, options.node_name, resources, theirs, self._is_ours, self._dry_run, self._say
                ):
                    self._did("remove", "removed", f"capacity {resource} from the Node")
                if await node.withdraw_list(client, options.node_name, self._dry_run):
                    self._did("remove", "removed", f"annotation {PUBLISHED} from the Node")

    def _is_ours(self, resource: str) -> bool:
        return resource in self._names or resource.partition("/")[0] in self._domains

    def _refuse_while_held(self, inventory: Inventory, resources: set[str]) -> None:
        if not inventory.assignments.value.known:
            path = socket_path(self._options.kubelet_root)
            raise HardpointError(
                f"cannot tell whether pods hold devices, as {path} does not answer; "
                "start the kubelet, or check --kubelet-root"
            )
        # One that has left the config may still be held through a link or spec of ours, or be in its pod.
        resources = resources | {each.resource for each in records.recorded(self._options)}
        resources |= {each.resource_name for each in inventory.tracker.checkpoint.value if names_specs(each)}
        holders = {
            f"pod {hold.namespace}/{hold.pod} ({hold.resource})"
            for hold in inventory.assignments.value
            if hold.container and (hold.resource in resources or Links(self._options, hold.resource).exist())
        }
        holders |= {f"claim {claim}" for claim in leftovers.prepared_claims(self._options)}
        if holders:
            raise HardpointError(f"devices are held by {abridged(sorted(holders))}; drain the node first")

    async def _return_attached(self) -> None:
        attached = records.recorded(self._options)
        failed = (
            {}
            if self._dry_run
            else await asyncio.to_thread(records.release_all, self._options, lambda: installed([]))
        )
        for each in attached:
            if each.id not in failed:
                self._did("return", "returned", f"{each.id} of {each.resource} to the node")
        if failed:
            raise HardpointError("; ".join(f"cannot return {id}: {why}" for id, why in failed.items()))

    def _remove(self, path: Path) -> None:
        if not self._dry_run:
            try:
                files.remove(path, tree=path.name in self._leftovers)
            except OSError as error:
                raise HardpointError(f"cannot remove {path}: {error.strerror}") from error
        self._did("remove", "removed", str(path))

    def _remove_if_empty(self, directory: Path, removed: list[Path]) -> None:
        if directory.is_dir() and not os.path.ismount(directory) and set(directory.iterdir()) <= set(removed):
            with contextlib.suppress(OSError):  # a bind mount, or a parent that is not ours to write
                if not self._dry_run:
                    directory.rmdir()
                removed.append(directory)
                self._did("remove", "removed", f"{directory}/")

    async def _clean_cluster(self, client: Client) -> None:
        name, slices = self._options.node_name, []
        try:
            slices = await leftovers.slices(client, name)
        except ApiError as error:
            # An install without DRA has no such permission, and no slices.
            if error.status != 403 or DraPaths(self._options).sliced.exists():
                raise
        for path in slices:
            if not self._dry_run:
                await client.delete(path)
            self._did("delete", "deleted", f"ResourceSlice {path.rpartition('/')[2]}")
        for key in await node.withdraw_facts(client, name, self._dry_run):
            self._did("remove", "removed", f"{key} from the Node")
        for key in await node.withdraw_cordons(client, name, self._dry_run):
            self._did("remove", "removed", f"annotation {key} from the Node")

    def _did(self, verb: str, past: str, what: str) -> None:
        self._say(f"would {verb} {what}" if self._dry_run else f"{past} {what}")


def _resources(inventory: Inventory, directory: PluginDirectory) -> tuple[set[str], set[str]]:
    """Those of the config, present or lost: our own, and those that a replaced plugin serves again."""
    snapshot = inventory.snapshot.value
    theirs = {name for name, offer in snapshot.offers.items() if directory.replaced_plugin(offer.resource)}
    return (snapshot.offers.keys() | snapshot.missing.keys()) - theirs, theirs
