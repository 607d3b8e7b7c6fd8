"""The agent's life: start every part, and stop them all on a signal."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from hardpoint._util import logs
from hardpoint._util.aio import keep_running
from hardpoint.agent import http
from hardpoint.agent.api_server import use_api_server
from hardpoint.agent.context import Context
from hardpoint.agent.journal import keep_journal
from hardpoint.agent.on_demand import Attaching, Recovery, serve_dra
from hardpoint.agent.reloading import FirstConfig, Reloader, first_config
from hardpoint.agent.report import Report, Reporter, survey
from hardpoint.agent.systemd import notify_when_scanned
from hardpoint.config import Source
from hardpoint.controllers.seccomp import keep_profiles
from hardpoint.controllers.stored import StateKeeper
from hardpoint.kubelet.deviceplugin.admission import Admissions
from hardpoint.kubelet.deviceplugin.manager import Manager
from hardpoint.kubelet.writer import GrantWriter
from hardpoint.linux.host import Host
from hardpoint.sources.cordons import DeviceList, device_list

log = logging.getLogger(__name__)

_STOP_SECONDS = 3

Parts = dict[str, Callable[[], Awaitable[None]]]  # by the name that each has in the log


def run_agent(source: Source) -> None:
    """Serve until SIGTERM or SIGINT. Raises HardpointError if it cannot start."""
    first = first_config(source)
    config = first.config
    options = config.options
    logs.configure(options.log_level, options.log_format)
    for warning in config.warnings:
        log.warning("%s", warning)
    asyncio.run(_serve(source, first))


async def _serve(source: Source, first: FirstConfig) -> None:
    config = first.config
    context = Context(config.options)
    context.directory.check_length()
    context.directory.look()
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    reloader = Reloader(context, source, first)
    pages = _pages(context, reloader)
    with http.serving(
        config.options.listen, partial(_readiness_problems, context), pages, context.page_access
    ):
        await context.start(config)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(keep_running(*part)) for part in _parts(context, reloader).items()]
            await stop.wait()
            log.info("stopping")
            await _end(tasks)


def _parts(context: Context, reloader: Reloader) -> Parts:
    parts: Parts = {
        "watching the plugin directory": partial(context.directory.watch, context.watcher),
        **context.sources.parts,
        "reloading": reloader.run,
        "notifying systemd": partial(notify_when_scanned, context.core),
        "logging changes": partial(keep_journal, context.core.snapshot, context.options.host_root),
    }
    if context.options.observe:
        from hardpoint.agent.observing import observe

        parts["observing"] = partial(observe, context)
    else:
        parts |= _serving_parts(context)
        parts["watching the ConfigMap"] = reloader.watch_config_map
        parts["storing the config in force"] = reloader.keep_on_disk
    return parts


def _serving_parts(context: Context) -> Parts:
    """Those that register or write anything."""
    options, core, sources, directory = context.options, context.core, context.sources, context.directory
    writer = GrantWriter(options, core, directory, context.claims)
    keeper = StateKeeper(context.stored, core)
    attaching = Attaching(context, writer)
    admissions = Admissions(options, core, sources, writer, keeper, attaching.pre_start)
    told = context.connection.told
    manager = Manager(options, core, sources.kubelet, directory, writer, admissions, context.unready, told)
    return {
        "serving the device plugin API": manager.run,
        "writing links and CDI specs": partial(writer.run, context.watcher),
        "storing holders and cordons": keeper.run,
        "keeping seccomp profiles": partial(keep_profiles, core.snapshot, options.kubelet_root),
        "storing baselines": partial(context.baselines.keep, core),
        "attaching": attaching.run,
        "recovering": Recovery(context).run,
        "serving DRA": partial(serve_dra, context, writer, keeper),
        "using the API server": partial(use_api_server, context),
    }


async def _end(tasks: Collection[asyncio.Task[None]]) -> None:
    """Whatever is left after the first try is cancelled again, however deep.

    Python 3.11's TaskGroup loses a cancellation that comes just as one of its tasks fails, and no group
    cancels its tasks twice.
    """
    running = [task for task in tasks if task.cancel()]
    while running:
        _, left = await asyncio.wait(running, timeout=_STOP_SECONDS)
        others = asyncio.all_tasks() - {asyncio.current_task()} if left else set()
        running = [task for task in others if task.cancel()]


def _pages(context: Context, reloader: Reloader) -> dict[str, http.Page]:
    return {
        "/metrics": partial(_metrics, context, reloader),
        "/config": lambda: (200, reloader.in_force.read()),
        "/report": Reporter(partial(_report, context, reloader)),
        "/devices": Reporter(partial(_devices, context)),
        "/suggestions": Reporter(partial(_suggestions, context, reloader)),
    }


def _metrics(context: Context, reloader: Reloader) -> tuple[int, bytes]:
    from hardpoint.agent.exposition import render

    return 200, render(context.core.snapshot.value, config_valid=not reloader.refusal)


def _report(context: Context, reloader: Reloader) -> Report:
    snapshot = context.core.snapshot.value
    report = survey(context.options, snapshot, reloader.providers, _unready(context), reloader.refusal)
    return replace(report, recovery_obstacle=context.recovery_obstacle.value, pending=reloader.pending)


def _devices(context: Context) -> DeviceList:
    snapshot = context.core.snapshot.value
    return device_list(snapshot.offers, snapshot.cordons, Host(context.options.host_root))


def _suggestions(context: Context, reloader: Reloader) -> Struct:
    from hardpoint.suggest.finding import find

    return find(context.core.snapshot.value.offers, context.options, reloader.in_force)


def _readiness_problems(context: Context) -> list[str]:
    return _unready(context) or context.directory.kubelet_probe.problems()


def _unready(context: Context) -> list[str]:
    scanning = [] if context.core.snapshot.value.ready else ["the first scan has not finished"]
    return scanning + [f"{what}: {why}" for what, why in sorted(context.unready.copy().items())]
