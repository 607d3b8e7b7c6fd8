"""The node that this process runs on, whether on the host or in the agent's pod."""

import asyncio
import glob
import os
import re
import time
from collections.abc import Iterator, Mapping

import httpx2
import msgspec
from msgspec.structs import replace

from hardpoint._util.aio import in_daemon_thread
from hardpoint._util.errors import HardpointError
from hardpoint._util.gosyntax import split_address
from hardpoint.agent.once import look
from hardpoint.agent.report import Replicas, Report, Served, survey
from hardpoint.api.conditions import Kind
from hardpoint.api.model import DRA_DRIVER, Finding
from hardpoint.clients.grpc import RpcError
from hardpoint.clients.podresources import list_allocatable
from hardpoint.config import Config, Options
from hardpoint.doctor.findings import failure, ok, warning
from hardpoint.doctor.node import OBSERVING, SELINUX_REMEDY, yielded_to
from hardpoint.kubelet.deviceplugin.directory import PluginDirectory, answers
from hardpoint.linux.host import Host

_AUDIT_LOG = "/var/log/audit/audit.log"
_AUDIT_BYTES = 2**20
_AUDIT_SECONDS = 600
_REPORT_SECONDS = 10
_DENIAL = re.compile(r"audit\((\d{1,12})\.[\d:]+\): avc: +denied +\{ ([^}]+) \}(.*) permissive=0")
_SAME_CONFIG = "If the agent has a config file or `compat` arguments, give this command the same in --config."


async def report_here(config: Config) -> Report:
    options, inventory = config.options, await look(config)
    surveying = in_daemon_thread(lambda: survey(options, inventory, config.providers, []))
    try:
        return _with_lost(await asyncio.wait_for(surveying, 2 * options.scan_timeout))
    except TimeoutError:
        raise HardpointError("a read of the host hangs; see `dmesg`, or raise --scan-timeout") from None


async def ask_agent(listen: str) -> Report:
    """For what no look at the host shows. Raises HardpointError."""
    host, port = split_address(listen)
    host = "localhost" if host in ("", "0.0.0.0", "::") else host
    try:
        async with httpx2.AsyncClient(trust_env=False, timeout=_REPORT_SECONDS) as client:
            answer = await client.get(httpx2.URL(scheme="http", host=host, port=port, path="/report"))
        return msgspec.json.decode(answer.raise_for_status().content, type=Report)
    except (httpx2.HTTPError, httpx2.InvalidURL, msgspec.DecodeError) as error:
        raise HardpointError(f"no agent gives a report at {listen} ({type(error).__name__})") from error


def _with_lost(report: Report) -> Report:
    """One look has no memory of a device that has gone, but its holder shows that it was there."""
    resources = dict(report.resources)
    for name, why in report.missing.items():
        holds = [hold for hold in report.holds if hold.resource == name]
        if holds and not (served := resources.get(name, Served(holds[0].api))).left_to:
            present = {id for each in served.replicas for id in each.ids}
            if gone := sorted({hold.id for hold in holds} - present):
                resources[name] = replace(
                    served, replicas=[*served.replicas, Replicas(gone, f"lost: {why}", kind=Kind.LOST)]
                )
    return replace(report, resources=resources)


async def check_registration(report: Report, options: Options) -> list[Finding]:
    """Asks the kubelet, not the agent, which may be the thing that is missing."""
    if report.observing:
        return [OBSERVING]
    if report.kubelet.plugin_error or report.kubelet.root_error:
        return []
    try:
        allocatable = await list_allocatable(options.kubelet_root)
    except RpcError as error:
        return [failure("kubelet", f"does not list its devices: {error}", "Try again; then read its log.")]
    return list(_registrations(report, options, allocatable))


def _registrations(
    report: Report, options: Options, allocatable: Mapping[str, set[str]]
) -> Iterator[Finding]:
    directory = PluginDirectory(options.plugin_directory)
    directory.look()
    registry = os.path.join(options.kubelet_root, "plugins_registry")
    driver = any(map(answers, glob.glob(f"{glob.escape(registry)}/{DRA_DRIVER}*.sock")))
    start = (
        "Start the agent on this node: see `kubectl get pods -A -o wide -l app.kubernetes.io/name=hardpoint`."
    )
    working = []
    for name, served in report.resources.items():
        ours, theirs = served.healthy, allocatable.get(name, set())
        if served.left_to:
            yield yielded_to(name, served.left_to)
        elif not ours:
            continue
        elif served.api == "dra":
            if driver:
                working.append(name)
            else:
                yield failure(name, f"not registered: no {DRA_DRIVER} socket answers in {registry}", start)
        elif not any(map(answers, directory.siblings(name))):
            if theirs:
                yield warning(
                    name, "served by a plugin that is not hardpoint", "Remove it before hardpoint starts."
                )
            elif driver:
                yield warning(
                    name, "not on the device plugin API; the agent may serve it by DRA", _SAME_CONFIG
                )
            else:
                yield failure(
                    name, f"not registered: no agent serves it in {directory.path}", f"{start} {_SAME_CONFIG}"
                )
        elif not theirs:
            cause = "the agent is running, but the kubelet has no healthy device from it"
            yield failure(
                name, cause, "Read the agent's log, and run this command in its pod to see as it does."
            )
        # A held device that no new pod may have is healthy to the kubelet, so that it blocks no free one.
        elif ours != theirs - ({hold.id for hold in report.holds if hold.resource == name} - ours):
            yield warning(
                name, f"the kubelet's {len(theirs)} devices are not the {len(ours)} found now", _SAME_CONFIG
            )
        else:
            working.append(name)
    unknown = allocatable.keys() - report.resources.keys() - report.missing.keys()
    for name in sorted(name for name in unknown if any(map(answers, directory.siblings(name)))):
        yield warning(
            name, "not checked: an agent serves it with settings that this command lacks", _SAME_CONFIG
        )
    if working:
        yield ok("registration", f"the agent serves {', '.join(working)}")


def check_audit_log(report: Report, host_root: str) -> Iterator[Finding]:
    """On the host this process is not confined, so only the log can show what the agent or a pod met."""
    files = {os.path.basename(path) for path in report.files}
    for action, fields in _recent_denials(host_root):
        target = fields.get("path") or fields.get("name", "")
        source = [*fields.get("scontext", "").split(":"), "", "", ""][2]
        denied = f"{{ {action} }} on {target or fields.get('tclass', 'a file')} as {source}"
        if fields.get("comm") == "hardpoint":
            yield failure("SELinux", f"the agent was denied {denied}", SELINUX_REMEDY)
        elif fields.get("tclass") == "chr_file" and os.path.basename(target) in files:
            remedy = (
                "Run `setsebool -P container_use_devices on`, or allow that file's type in a policy module."
            )
            yield failure("SELinux", f"the process {fields.get('comm')} was denied {denied}", remedy)


def _recent_denials(host_root: str) -> Iterator[tuple[str, dict[str, str]]]:
    try:
        path = host_root.rstrip("/") + (Host(host_root).resolve(_AUDIT_LOG) or _AUDIT_LOG)
        if not os.path.isfile(path):
            return
        with open(path, "rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _AUDIT_BYTES, 0))
            tail = log.read().decode(errors="replace")
    except OSError:
        return
    for when, action, rest in _DENIAL.findall(tail):
        if time.time() - int(when) < _AUDIT_SECONDS:
            yield action, {key: value.strip('"') for key, value in re.findall(r"\b(\w+)=(\S+)", rest)}
