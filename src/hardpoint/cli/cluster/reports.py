"""Asks a fleet's agents for their reports, through the API server's proxy."""

import asyncio
import functools
import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from hardpoint.agent.report import Report
from hardpoint.cli.cluster.agents import AgentPod, NoAnswerError
from hardpoint.cli.cluster.fleet import Fleet, Progress, no_progress
from hardpoint.cli.cluster.objects import (
    full_name,
    phase,
)
from hardpoint.clients.kube import Client
from hardpoint.core.snapshot import WarningReason

_REPORTS_AT_ONCE = 32
_REPORT_SECONDS = 10
_GIVE_UP_SECONDS = 50  # Once no agent has answered for this long, the rest are not asked.
_UNREACHED = "the API server does not reach the agent's port in time"


async def fetch_reports(
    client: Client, fleet: Fleet, nodes: Collection[str], progress: Progress = no_progress
) -> None:
    """Adds to `fleet` what the agents of these nodes say."""
    turns = asyncio.Semaphore(_REPORTS_AT_ONCE)
    last_answer = time.monotonic()

    async def ask(agent: AgentPod, node: str) -> Report | str:
        """Gives the report, or the reason why there is none."""
        nonlocal last_answer
        try:
            endpoint = agent.endpoint(fleet.nodes.get(node))
            async with turns, asyncio.timeout(_REPORT_SECONDS):
                if time.monotonic() - last_answer > _GIVE_UP_SECONDS:
                    return _UNREACHED
                report = await endpoint.ask(client, "report", Report)
        except TimeoutError:
            return _UNREACHED
        except NoAnswerError as error:
            return str(error)
        last_answer = time.monotonic()
        return report

    async def ask_node(node: str) -> None:
        running = [agent for agent in fleet.agents_on(node) if phase(agent.pod) == "Running"]
        answers = await asyncio.gather(*(ask(agent, node) for agent in running))
        _record_answers(fleet, node, zip(running, answers, strict=True))
        progress("agents", len(nodes))

    await asyncio.gather(*map(ask_node, nodes))
    for _, report in sorted(fleet.reports.items()):
        fleet.declarations |= report.declarations


def _record_answers(fleet: Fleet, node: str, answers: Iterable[tuple[AgentPod, Report | str]]) -> None:
    reports = []
    reasons = []
    for agent, answer in answers:
        if isinstance(answer, str):
            reasons.append(answer)
        elif answer.cleanup:
            fleet.cleanups[node] = answer.cleanup
        else:
            reports.append(answer)
            fleet.answered.add(full_name(agent.pod))
    if reports:
        fleet.reports[node] = _merge_reports(reports)
    if reasons:
        fleet.silent[node] = "; ".join(dict.fromkeys(reasons))


def _merge_reports(reports: Sequence[Report]) -> Report:
    """One report for a node with several agents. One that only observes adds nothing to one that serves."""
    serving = [report for report in reports if not report.observing]
    return functools.reduce(_merge_pair, serving or reports)


def _merge_pair(first: Report, second: Report) -> Report:
    second_fields = asdict(second)
    both = Report(**{name: _merge_field(value, second_fields[name]) for name, value in asdict(first).items()})
    resources = dict(both.resources)
    for name, served in second.resources.items():
        if resources[name].left_to and not served.left_to:
            resources[name] = served
    # Each agent reads all of the Node's cordons, and warns of those whose hardware is the other's.
    of_one_only = set(first.warnings) ^ set(second.warnings)
    mistaken = {warning for warning in of_one_only if warning.reason is WarningReason.CORDON}
    first_has_error = first.kubelet.plugin_error or first.kubelet.root_error
    return replace(
        both,
        warnings=[warning for warning in both.warnings if warning not in mistaken],
        resources=resources,
        holds_known=first.holds_known and second.holds_known,
        kubelet=first.kubelet if first_has_error else second.kubelet,
        containerd=first.containerd if first.containerd.config else second.containerd,
    )


def _merge_field(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return second | first
    if isinstance(first, list):
        return list(dict.fromkeys(first + second))
    return first or second
