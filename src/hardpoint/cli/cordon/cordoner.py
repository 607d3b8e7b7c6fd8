"""Sets and lifts one node's cordons. The agent says what a name means, and the Node keeps the cordon."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import msgspec

from hardpoint._util.errors import HardpointError
from hardpoint.agent.report import Report
from hardpoint.api.conditions import Kind
from hardpoint.cli.cluster.agents import Endpoint, NoAnswerError, Page, page_key, running_agents
from hardpoint.cli.cluster.objects import Object, amounts, annotations_of, dig, sliced_devices
from hardpoint.cli.cluster.queries import NoSuchNodeError, our_slices
from hardpoint.cli.cordon.names import cordons_named, hardware_named
from hardpoint.clients.kube import ApiError, Client, url
from hardpoint.controllers.missing import FORGET
from hardpoint.core.cordons import Cordon, Parsed, parse
from hardpoint.core.names import abridged, short_id
from hardpoint.core.snapshot import Shortfall
from hardpoint.sources.cordons import DeviceList, Unit

_TIMEOUT_SECONDS = 25  # If the agent cannot patch the Node, the kubelet does so within 10 s.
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
        self._agent_port = agent_port
        self._affected: set[str] = set()  # The resources that have had a cordoned device.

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
        units = await self._wait_until_in_effect(lambda in_force: cordon.key in in_force)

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
            self._affected.update(unit.resource for unit in units if unit.cordons)
            await self._wait_until_in_effect(lambda in_force: in_force.isdisjoint(keys))
        for key in keys:
            self._say(f"uncordoned {parsed.cordons.get(key, key)} on {self._node}")

    async def shortfalls(self) -> dict[str, Shortfall]:
        reports = await self._ask_agents("report", Report)
        return {name: shortfall for report in reports for name, shortfall in report.shortfalls.items()}

    async def forget(self, typed: str) -> None:
        await self._read_node()
        shortfalls = await self.shortfalls()
        names = [name for name in shortfalls if typed in (name, name.partition("/")[2])]
        if len(names) != 1:
            others = f"; it misses only {abridged(sorted(shortfalls))}" if shortfalls else ""
            raise HardpointError(f"{typed} names no one resource that {self._node} misses{others}")
        (resource,) = names
        if shortfalls[resource].expected:
            raise HardpointError(
                f"the config asks for {shortfalls[resource].wanted}; lower its `expect` first"
            )
        await self._annotate({FORGET: resource})
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while resource in await self.shortfalls():
            if time.monotonic() > deadline:
                await self._annotate({FORGET: None})
                raise HardpointError(f"the agent on {self._node} has not followed; it may not see its Node")
            await asyncio.sleep(_POLL_SECONDS)
        self._say(f"{self._node} is now expected to have {shortfalls[resource].found} of {resource}")

    async def _read_node(self) -> Object:
        node = await self._client.find(self._path)
        if node is None:
            raise NoSuchNodeError(self._node)
        return node

    async def _read_cordons(self) -> Parsed:
        return parse(annotations_of(await self._read_node()))

    async def _annotate(self, changes: Mapping[str, str | None]) -> None:
        await self._client.patch(self._path, {"metadata": {"annotations": changes}})

    async def _endpoints(self) -> list[Endpoint]:
        node = await self._read_node()
        if self._agent_port:
            return [Endpoint(f"{self._path}:{self._agent_port}/proxy", (page_key(node),))]
        agents = await running_agents(self._client, self._node, self._namespace)
        return [agent.endpoint(node) for agent in agents]

    async def _ask_agents(self, page: str, kind: type[Page]) -> list[Page]:
        """Gives the page of each of the node's agents that answers."""
        why = "no pod of it runs there; if it runs outside a pod, give --agent-port"
        endpoints = []
        try:
            endpoints = await self._endpoints()
        except (ApiError, NoAnswerError) as error:
            why = str(error)
        answers = []
        for endpoint in endpoints:
            try:
                answers.append(await endpoint.ask(self._client, page, kind))
            except NoAnswerError as error:
                why = str(error)
        if not answers:
            raise HardpointError(f"cannot ask the agent on {self._node} for its devices: {why}")
        return answers

    async def _read_units(self) -> list[Unit]:
        return [unit for listing in await self._ask_agents("devices", DeviceList) for unit in listing.units]

    async def _wait_until_in_effect(self, has_followed: Callable[[set[str]], bool]) -> list[Unit]:
        """Waits for the agent and the scheduler. `has_followed` gets the keys of the cordons in force."""
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        why = ""
        while time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                units = await self._read_units()
                if not has_followed({key for unit in units for key in unit.cordons}):
                    why = "its agent has not followed yet: it may only observe, or not see its Node"
                    continue
                lagging = await self._lagging_resources(units)
            except HardpointError as error:
                why = f"its agent has not followed yet: {error}"
                continue
            if not lagging:
                return units
            why = f"the scheduler does not see that in {abridged(lagging)} yet; run `hardpoint doctor`"
        raise HardpointError(f"the Node {self._node} is changed, but {why}")

    async def _lagging_resources(self, units: list[Unit]) -> list[str]:
        """The resources whose count on the Node, or in its slices, is not yet what the cordons leave."""
        cordoned: dict[str, set[str]] = defaultdict(set)
        for unit in units:
            if unit.cordons:
                cordoned[unit.resource].update(unit.ids)
        self._affected.update(cordoned)
        reports = await self._ask_agents("report", Report)
        allocatable = amounts(dig(await self._read_node(), "status", "allocatable"))
        lagging = []
        for report in reports:
            for name in sorted(self._affected & report.resources.keys()):
                is_dra = report.resources[name].api == "dra"
                shown = await self._count_in_slices(name) if is_dra else allocatable.get(name)
                if not _agrees(shown, name, cordoned[name], report):
                    lagging.append(name)
        return lagging

    async def _count_in_slices(self, resource: str) -> int | None:
        slices = await our_slices(self._client, self._node)
        if slices is None:
            return None
        return sum(not device.get("taints") for device in sliced_devices(slices).get(resource, ()))


def _agrees(shown: int | None, resource: str, cordoned: set[str], report: Report) -> bool:
    """`shown` is what the scheduler counts, or None if there is no such count to wait for."""
    served = report.resources[resource]
    if shown is None or served.left_to:
        return True
    reported = {id for replicas in served.replicas if replicas.kind is Kind.CORDONED for id in replicas.ids}
    if reported != cordoned:
        return False  # The report is from before the change.
    # A held device may stay allocatable, since the scheduler subtracts its holder.
    held = {hold.id for hold in report.holds if hold.resource == resource}
    return len(served.healthy) <= shown <= len(served.healthy | held)
