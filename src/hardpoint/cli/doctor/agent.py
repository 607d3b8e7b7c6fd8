"""What a running agent says of its own config and registration. Nothing here does I/O."""

from collections.abc import Iterator

from hardpoint.agent.report import Report
from hardpoint.api.model import Finding
from hardpoint.cli.doctor.findings import (
    READ_AGENT_LOG,
    failure,
    faults,
    warning,
)
from hardpoint.cli.doctor.runtime import check_access, kubelet_is_unreachable
from hardpoint.core.names import abridged

OBSERVING = warning("registration", "the agent only observes, and serves nothing", "Turn --observe off.")


def check_agent(report: Report) -> Iterator[Finding]:
    yield from check_config(report)
    if report.observing:
        yield OBSERVING
    for name, served in report.resources.items():
        if served.left_to:
            yield left_to_plugin(name, served.left_to)
    if kubelet_is_unreachable(report):
        return  # That is why it is not ready, and has a finding of its own.
    for reason in report.unready:
        yield failure("registration", f"the agent is not ready: {reason}", READ_AGENT_LOG)


def check_config(report: Report) -> Iterator[Finding]:
    """What only a running agent knows of its config."""
    if report.recovery_obstacle:
        remedy = (
            "Give the agent what it lacks. With the chart, host.criSocket must be the runtime's socket, "
            "runtimeSocket not false, and the holders' entry still in the config."
        )
        yield warning("recovery", f"may only be able to report: {report.recovery_obstacle}", remedy)
    if report.pending:
        cause = f"the agent has not applied a change of {abridged(report.pending)}, which needs a restart"
        remedy = "Restart it now, and change the pods' manifests to match. Or undo the change."
        yield failure("config", cause, remedy)
    if report.config_refusal:
        cause = f"the agent keeps an earlier config: {report.config_refusal}"
        remedy = (
            "Correct the config, and test it with `hardpoint check --strict FILE`. "
            "Helm's --reuse-values keeps a misspelt key, so upgrade once without that flag."
        )
        yield failure("config", cause, remedy)


def agent_faults(report: Report) -> list[Finding]:
    """Whatever may keep a running agent from serving."""
    return faults([*check_access(report), *check_agent(report)])


def left_to_plugin(resource: str, socket: str) -> Finding:
    remedy = "Remove that plugin from the node: hardpoint then takes over by itself."
    return warning(resource, f"left to the plugin at {socket}", remedy)
