"""Takes hardpoint off a node whose agent has stopped: what it left there, and nothing else."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from hardpoint._util.errors import HardpointError
from hardpoint.agent.api_server import why_no_api_server
from hardpoint.agent.context import look
from hardpoint.agent.last_config import LAST_CONFIG
from hardpoint.api.provider import declarations
from hardpoint.cli.cleanup import node
from hardpoint.clients.kube import ApiError, Client
from hardpoint.clients.podresources import socket_path
from hardpoint.config import Config, Options
from hardpoint.controllers import stored
from hardpoint.controllers.missing import BASELINES
from hardpoint.controllers.node.facts import PUBLISHED
from hardpoint.controllers.seccomp import profile_directory
from hardpoint.core.names import abridged
from hardpoint.core.snapshot import Snapshot
from hardpoint.kubelet.cdi import PLUGIN_SPEC_PREFIX, SIGNATURE
from hardpoint.kubelet.deviceplugin import device_info
from hardpoint.kubelet.deviceplugin.directory import SOCKET_PREFIX, PluginDirectory, answers
from hardpoint.kubelet.dra import leftovers
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.linux.host import Host
from hardpoint.loop import LINKS
from hardpoint.ports.attach import records
from hardpoint.providers import installed


class Cleanup:
    def __init__(self, config: Config, dry_run: bool, say: Callable[[str], None]) -> None:
        self._config = config
        self._options = config.options
        self._dry_run = dry_run
        self._say = say
        self._names: set[str] = set()
        self._domains = {self._options.domain}
        self._leftovers: dict[str, str] = {}
        self._profiles: set[Path] = set()
        for declaration in declarations(config.kinds).values():
            self._names.update(resource.name for resource in declaration.resources)
            self._domains.update(declaration.domains)
            self._leftovers |= declaration.leftovers
            self._profiles |= {
                profile_directory(self._options.kubelet_root) / resource.seccomp_profile
                for resource in declaration.resources
                if resource.seccomp_profile
            }

    async def run(self) -> None:
        """If it is not safe, this raises HardpointError before any change. It can always be run again."""
        options = self._options
        directory = PluginDirectory(options.plugin_directory, options.kubelet_root)
        directory.look()
        paths = _files_left_behind(options, directory, self._leftovers)
        paths += [path for path in self._profiles if path.exists()]
        self._refuse_while_running(paths)
        snapshot = await look(self._config)
        resources, handed_back = _resources(snapshot, directory)
        self._refuse_while_held(snapshot, resources)
        paths += device_info.left_behind(options.host_root, snapshot.held.devices)

        why = why_no_api_server(options)
        if why:
            self._say(f"leaving the Node and its slices alone: {why}")
            await self._return_attached()
            self._remove_files(paths)
            return
        async with Client.connect(options.kubeconfig) as client:
            await node.fetch(client, options.node_name)  # Wrong access must fail before any change.
            await self._return_attached()
            await self._clean_cluster(client)
            self._remove_files(paths)
            await self._withdraw_resources(client, resources, handed_back)

    def _refuse_while_running(self, paths: list[Path]) -> None:
        for path in paths:
            if path.is_socket() and answers(str(path)):
                raise HardpointError(f"an agent still serves this node at {path}; stop it first")
        host = Host(state_dir=self._options.state_dir)
        for name, command in self._leftovers.items():
            if name.endswith(".lock") and host.maintenance(Path(name).stem):
                raise HardpointError(f"`{command}` is running; wait for it to end")

    def _remove_files(self, paths: list[Path]) -> None:
        for path in paths:
            self._remove(path)
        for directory in _own_directories(self._options):
            self._remove_if_empty(directory, paths)

    async def _withdraw_resources(self, client: Client, resources: set[str], handed_back: set[str]) -> None:
        name = self._options.node_name
        async for resource in node.withdraw_resources(
            client, name, resources, handed_back, self._is_ours, self._dry_run, self._say
        ):
            self._removed(f"capacity {resource} from the Node")
        if await node.withdraw_list(client, name, self._dry_run):
            self._removed(f"annotation {PUBLISHED} from the Node")

    def _is_ours(self, resource: str) -> bool:
        return resource in self._names or resource.partition("/")[0] in self._domains

    def _refuse_while_held(self, snapshot: Snapshot, resources: set[str]) -> None:
        if not snapshot.held.known:
            path = socket_path(self._options.kubelet_root)
            raise HardpointError(
                f"cannot tell whether pods hold devices, as {path} does not answer; "
                "start the kubelet, or check --kubelet-root"
            )
        # One that has left the config may still be held through a link or spec of ours, or be in its pod.
        ours = (allocation.resource for allocation in snapshot.allocations if allocation.ours)
        resources = resources.union(ours)
        holders = {
            f"{holder} ({holder.resource})"
            for holder in snapshot.holders
            if holder.container and holder.resource in resources
        }
        holders |= {f"claim {claim}" for claim in leftovers.prepared_claims(self._options)}
        if holders:
            raise HardpointError(f"devices are held by {abridged(sorted(holders))}; drain the node first")

    async def _return_attached(self) -> None:
        attached = records.recorded(self._options)
        failed = {}
        if not self._dry_run:
            failed = await asyncio.to_thread(records.release_all, self._options, lambda: installed([]))
        for record in attached:
            if record.id not in failed:
                self._did("return", "returned", f"{record.id} of {record.resource} to the node")
        if failed:
            raise HardpointError("; ".join(f"cannot return {id}: {why}" for id, why in failed.items()))

    def _remove(self, path: Path) -> None:
        if not self._dry_run:
            try:
                if path.name in self._leftovers and path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
            except OSError as error:
                raise HardpointError(f"cannot remove {path}: {error.strerror}") from error
        self._removed(str(path))

    def _remove_if_empty(self, directory: Path, removed: list[Path]) -> None:
        if directory.is_dir() and not os.path.ismount(directory) and set(directory.iterdir()) <= set(removed):
            with contextlib.suppress(OSError):  # It is a bind mount, or its parent is read-only.
                if not self._dry_run:
                    directory.rmdir()
                removed.append(directory)
                self._removed(f"{directory}/")

    async def _clean_cluster(self, client: Client) -> None:
        name = self._options.node_name
        slices = []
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
            self._removed(f"{key} from the Node")
        for key in await node.withdraw_annotations(client, name, self._dry_run):
            self._removed(f"annotation {key} from the Node")

    def _removed(self, what: str) -> None:
        self._did("remove", "removed", what)

    def _did(self, verb: str, past: str, what: str) -> None:
        self._say(f"would {verb} {what}" if self._dry_run else f"{past} {what}")


def _resources(snapshot: Snapshot, directory: PluginDirectory) -> tuple[set[str], set[str]]:
    """The config's resources: our own, and those that a replaced plugin serves again."""
    handed_back = {
        name for name, offer in snapshot.offers.items() if directory.replaced_plugin(offer.resource)
    }
    return (snapshot.offers.keys() | snapshot.missing.keys()) - handed_back, handed_back


def _files_left_behind(options: Options, directory: PluginDirectory, declared: Iterable[str]) -> list[Path]:
    """A directory may hold others' files too, so ours are known by name or by signature."""
    state = Path(options.state_dir)
    found = [Path(directory.path, name) for name in directory.named([f"{SOCKET_PREFIX}*.sock"])]
    found += leftovers.files(options)
    found += filter(_is_signed, Path(options.cdi_dir).glob("*.yaml"))
    found += Path(options.cdi_dir).glob(f"*{PLUGIN_SPEC_PREFIX}*")
    found += state.glob(f"{LINKS}/*/*")
    for pattern in (
        f"{records.FILE}.damaged-*",
        f".{records.FILE}.partial",
        f"*{stored.HARDWARE}*",
        f"*{stored.CORDONS}*",
        f"*{BASELINES}*",
        f"*{LAST_CONFIG}*",
    ):
        found += state.glob(pattern)
    return found + [state / name for name in declared if os.path.lexists(state / name)]


def _own_directories(options: Options) -> list[Path]:
    """Each comes before the one that holds it."""
    state = Path(options.state_dir)
    return [
        *state.glob(f"{LINKS}/*"),
        state / LINKS,
        state,
        DraPaths(options).home,
        profile_directory(options.kubelet_root),
    ]


def _is_signed(spec: Path) -> bool:
    try:
        with spec.open("rb") as file:
            return file.read(len(SIGNATURE)) == SIGNATURE
    except OSError:
        return False
