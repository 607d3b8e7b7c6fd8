"""Checks that only a process on the node can make, whether on the host or in the agent's pod."""

import glob
import os
import re
import time
from collections.abc import Iterator, Mapping

import msgspec
from msgspec.structs import replace

from hardpoint._util.aio import in_daemon_thread
from hardpoint._util.errors import HardpointError
from hardpoint.agent.report import Report
from hardpoint.api.model import DRA_DRIVER, Api, Finding
from hardpoint.cli.doctor.agent import OBSERVING, left_to_plugin
from hardpoint.cli.doctor.findings import failure, ok, warning
from hardpoint.cli.doctor.runtime import SELINUX_REMEDY, kubelet_is_unreachable
from hardpoint.cli.own_agent import read_page
from hardpoint.clients.grpc import RpcError
from hardpoint.clients.podresources import list_allocatable
from hardpoint.config import Options
from hardpoint.kubelet.deviceplugin.directory import PluginDirectory, answers
from hardpoint.linux.host import Host

_AUDIT_LOG = "/var/log/audit/audit.log"
_AUDIT_BYTES = 2**20
_AUDIT_SECONDS = 600
_REPORT_SECONDS = 10
_DENIAL = re.compile(r"audit\((\d{1,12})\.[\d:]+\): avc: +denied +\{ ([^}]+) \}(.*) permissive=0")
_SAME_CONFIG = "If the agent has a config file or `compat` arguments, give this command the same in --config."
_START_AGENT = (
    "Start the agent on this node: see `kubectl get pods -A -o wide -l app.kubernetes.io/name=hardpoint`."
)


async def ask_agent(listen: str) -> Report:
    """The running agent knows what no look at the host shows. Raises HardpointError."""
    page = await in_daemon_thread(lambda: read_page(listen, "/report", _REPORT_SECONDS))
    try:
        return msgspec.json.decode(page, type=Report)
    except msgspec.DecodeError as error:
        raise HardpointError(f"what answers at {listen} gives no agent's report") from error


async def check_registration(report: Report, options: Options) -> list[Finding]:
    """This asks the kubelet and not the agent, which may be the thing that is missing."""
    if report.observing:
        return [OBSERVING]
    if kubelet_is_unreachable(report):
        return []
    try:
        allocatable = await list_allocatable(options.kubelet_root)
    except RpcError as error:
        return [failure("kubelet", f"does not list its devices: {error}", "Try again; then read its log.")]
    return list(_Registrations(report, options, allocatable).check())


class _Registrations:
    """Compares what this command found with the sockets that answer and the devices that the kubelet has."""

    def __init__(self, report: Report, options: Options, allocatable: Mapping[str, set[str]]) -> None:
        self._report = report
        self._allocatable = allocatable
        self._directory = PluginDirectory(options.plugin_directory)
        self._directory.look()
        self._registry = os.path.join(options.kubelet_root, "plugins_registry")
        driver_sockets = glob.glob(f"{glob.escape(self._registry)}/{DRA_DRIVER}*.sock")
        self._driver_answers = any(map(answers, driver_sockets))

    def check(self) -> Iterator[Finding]:
        working = []
        unserved = []
        for name, served in self._report.resources.items():
            if served.left_to:
                yield left_to_plugin(name, served.left_to)
            if served.left_to or not served.healthy:
                continue
            absence = self._check_for_agent(name, served.api)
            if absence:
                unserved.append(absence)
                continue
            fault = None if served.api == "dra" else self._check_plugin(name)
            if fault:
                yield fault
            else:
                working.append(name)
        if unserved:  # They have one cause, which is that no agent runs.
            yield replace(unserved[0], subject=", ".join(fault.subject for fault in unserved))
        unknown = self._allocatable.keys() - self._report.resources.keys() - self._report.missing.keys()
        for name in sorted(filter(self._plugin_answers, unknown)):
            cause = "not checked: an agent serves it with settings that this command lacks"
            yield warning(name, cause, _SAME_CONFIG)
        if working:
            yield ok("registration", f"the agent serves {', '.join(working)}")

    def _plugin_answers(self, name: str) -> bool:
        return any(map(answers, self._directory.siblings(name)))

    def _check_for_agent(self, name: str, api: Api) -> Finding | None:
        """A failure if nothing at all serves this resource."""
        if self._driver_answers:
            return None
        if api == "dra":
            cause = f"not registered: no {DRA_DRIVER} socket answers in {self._registry}"
            return failure(name, cause, _START_AGENT)
        if self._plugin_answers(name) or self._allocatable.get(name):
            return None
        cause = f"not registered: no agent serves it in {self._directory.path}"
        return failure(name, cause, f"{_START_AGENT} {_SAME_CONFIG}")

    def _check_plugin(self, name: str) -> Finding | None:
        found = self._report.resources[name].healthy
        listed = self._allocatable.get(name, set())
        if not self._plugin_answers(name):
            return self._explain_other_server(name)
        if not listed:
            cause = "the agent is running, but the kubelet has no healthy device from it"
            remedy = "Read the agent's log, and run this command in its pod to see as it does."
            return failure(name, cause, remedy)
        # A held device that no new pod may have is healthy to the kubelet, so that it blocks no free one.
        held = {hold.id for hold in self._report.holds if hold.resource == name}
        if found != listed - (held - found):
            cause = f"the kubelet's {len(listed)} devices are not the {len(found)} found now"
            return warning(name, cause, _SAME_CONFIG)
        return None

    def _explain_other_server(self, name: str) -> Finding:
        if self._allocatable.get(name):
            remedy = "Remove it before hardpoint starts."
            return warning(name, "served by a plugin that is not hardpoint", remedy)
        return warning(name, "not on the device plugin API; the agent may serve it by DRA", _SAME_CONFIG)


def check_audit_log(report: Report, host_root: str) -> Iterator[Finding]:
    """On the host this process is not confined, so only the log can show what the agent or a pod met."""
    device_files = {os.path.basename(path) for path in report.files}
    for action, fields in _recent_denials(host_root):
        target = fields.get("path") or fields.get("name", "")
        context = fields.get("scontext", "").split(":")  # It has a user, a role, a type and a level.
        source_type = context[2] if len(context) > 2 else ""
        denied = f"{{ {action} }} on {target or fields.get('tclass', 'a file')} as {source_type}"
        if fields.get("comm") == "hardpoint":
            yield failure("SELinux", f"the agent was denied {denied}", SELINUX_REMEDY)
        elif fields.get("tclass") == "chr_file" and os.path.basename(target) in device_files:
            remedy = (
                "Run `setsebool -P container_use_devices on`, or allow that file's type in a policy module."
            )
            yield failure("SELinux", f"the process {fields.get('comm')} was denied {denied}", remedy)


def _recent_denials(host_root: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Gives the action that was denied, and the record's fields."""
    for when, action, rest in _DENIAL.findall(_audit_log_tail(host_root)):
        if time.time() - int(when) < _AUDIT_SECONDS:
            yield action, {key: value.strip('"') for key, value in re.findall(r"\b(\w+)=(\S+)", rest)}


def _audit_log_tail(host_root: str) -> str:
    try:
        path = host_root.rstrip("/") + (Host(host_root).resolve(_AUDIT_LOG) or _AUDIT_LOG)
        if not os.path.isfile(path):
            return ""
        with open(path, "rb") as log:
            size = log.seek(0, os.SEEK_END)
            log.seek(max(size - _AUDIT_BYTES, 0))
            return log.read().decode(errors="replace")
    except OSError:
        return ""
