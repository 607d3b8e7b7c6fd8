"""Sets and lifts one node's cordons. The agent says what a name means, and the Node keeps the cordon."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import msgspec

from hardpoint._util.errors import HardpointError
from hardpoint.cli.cluster.agents import Endpoint, NoAnswerError, endpoints_on
from hardpoint.cli.cluster.objects import annotations_of
from hardpoint.cli.cordon.names import cordons_named, hardware_named
from hardpoint.clients.kube import Client, url
from hardpoint.inventory.changes import abridged
from hardpoint.inventory.cordons import Cordon, Parsed, parse
from hardpoint.inventory.locating import Listing, Unit
from hardpoint.inventory.names import short_id

_TIMEOUT_SECONDS = 15
_POLL_SECONDS = 0.3


class Cordoner:
    def __init__(
        self,
        client: Client,
        node: str,
        agent_port: int | None,
        say: Callable[[str], None],
        namespace: str = "",
    ) -> None:
        self._client = client
        self._node = node
        self._say = say
        self._path = url("/api/v1/nodes/{}", node)
        self._namespace = namespace
        self._endpoints = [Endpoint(f"{self._path}:{agent_port}/proxy")] if agent_port else []

    async def cordoned_names(self) -> set[str]:
        return {cordon.device for cordon in (await self._read_cordons()).cordons.values()}

    async def device_names(self) -> set[str]:
        return {name for unit in await self._read_units() for name in unit.names or unit.ids}

    async def cordon(self, name: str, reason: str | None) -> None:
        existing = (await self._read_cordons()).cordons
        hardware = hardware_named(name, await self._read_units(), self._node)
        cordon = Cordon(name, hardware, reason or "")
        if reason is None and cordon.key in existing:
            cordon = existing[cordon.key]
        await self._annotate({cordon.key: msgspec.json.encode(cordon).decode()})
        units = await self._wait_for_agent(lambda in_force: cordon.key in in_force)

        self._say(f"cordoned {cordon} on {self._node}")
        covered: dict[str, list[str]] = defaultdict(list)
        for unit in units:
            if cordon.key in unit.cordons:
                covered[unit.resource] += map(short_id, unit.ids)
        for resource, ids in covered.items():
            self._say(f"  {resource}: {abridged(ids)}")
        if any(part.port for part in cordon.hardware):
            self._say("It has no serial of its own, so the cordon stays with that port.")

    async def uncordon(self, name: str) -> None:
        parsed = await self._read_cordons()
        units = []
        why_no_units = ""
        try:
            units = await self._read_units()
        except HardpointError as error:  # The cordon's own names will do.
            why_no_units = str(error)
        keys = cordons_named(name, units, parsed, self._node, why_no_units)
        if not keys:
            self._say(f"{name} is not cordoned on {self._node}")
            return
        await self._annotate(dict.fromkeys(keys))
        if not why_no_units:
            await self._wait_for_agent(lambda in_force: in_force.isdisjoint(keys))
        for key in keys:
            self._say(f"uncordoned {parsed.cordons.get(key, key)} on {self._node}")

    async def _read_cordons(self) -> Parsed:
        node = await self._client.find(self._path)
        if node is None:
            raise HardpointError(f"there is no Node {self._node}; see `kubectl get nodes`")
        return parse(annotations_of(node))

    async def _annotate(self, changes: Mapping[str, str | None]) -> None:
        await self._client.patch(self._path, {"metadata": {"annotations": changes}})

    async def _read_units(self) -> list[Unit]:
        """The devices of each of the node's agents that answers."""
        why = "no pod of it runs there; if it runs outside a pod, give --agent-port"
        try:
            self._endpoints = self._endpoints or await endpoints_on(self._client, self._node, self._namespace)
        except HardpointError as error:
            why = str(error)
        listings = []
        for endpoint in self._endpoints:
            try:
                listings.append(await endpoint.ask(self._client, "devices", Listing))
            except NoAnswerError as error:
                why = str(error)
        if not listings:
            raise HardpointError(f"cannot ask the agent on {self._node} for its devices: {why}")
        return [unit for listing in listings for unit in listing.units]

    async def _wait_for_agent(self, has_followed: Callable[[set[str]], bool]) -> list[Unit]:
        """`has_followed` is given the keys of the cordons that cover a device."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        why = ""
        while time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                units = await self._read_units()
            except HardpointError as error:
                why = str(error)
                continue
            if has_followed({key for unit in units for key in unit.cordons}):
                return units
            why = "it may only observe, or not see its Node; read its log"
        raise HardpointError(f"the Node {self._node} is changed, but its agent has not followed yet: {why}")
