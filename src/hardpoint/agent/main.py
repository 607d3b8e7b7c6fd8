"""The agent's life: start every part, and stop them all on a signal."""

import asyncio
import functools
import logging
import os
import signal
from collections.abc import Awaitable, Callable, Collection

from msgspec import Struct
from msgspec.structs import replace

from hardpoint._util import logs
from hardpoint._util.aio import keep_running
from hardpoint._util.errors import ConfigError
from hardpoint.agent import attaching, dra, http, recovering
from hardpoint.agent.api_server import use_api_server
from hardpoint.agent.context import Context
from hardpoint.agent.journal import keep_journal
from hardpoint.agent.once import check_host_root
from hardpoint.agent.reloading import Reloader
from hardpoint.agent.report import Reporter, survey
from hardpoint.agent.systemd import notify_when_scanned
from hardpoint.config import Config, Source
from hardpoint.inventory.locating import Listing, listing
from hardpoint.kubelet.deviceplugin.manager import Manager
from hardpoint.linux.host import Host
from hardpoint.providers import installed

log = logging.getLogger(__name__)

_STOP_SECONDS = 3


def run_agent(source: Source) -> None:
    """Serve until SIGTERM or SIGINT. Raises HardpointError if it cannot start."""
    content = source.read()
    config = source.load(content)
    options = config.options
    check_host_root(options)
    dra.check(config)
    if options.kubeconfig and not os.path.isfile(options.kubeconfig):
        raise ConfigError(f"--kubeconfig {options.kubeconfig}: no such file")
    logs.configure(options.log_level, options.log_format)
    for warning in config.warnings:
        log.warning("%s", warning)
    asyncio.run(_serve(source, config, content))


async def _serve(source: Source, config: Config, content: bytes) -> None:
    options = config.options
    context = Context.create(options)
    inventory, directory = context.inventory, context.directory
    directory.check_length()
    directory.look()
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    reloader = Reloader(context, source, config, content)
    parts: dict[str, Callable[[], Awaitable[None]]] = {
        "watching the plugin directory": functools.partial(directory.watch, context.watcher),
        "tracking holders": inventory.tracker.run,
        "finding stale containers": inventory.staleness.run,
        "naming devices": inventory.naming.run,
        "reloading": reloader.run,
        "notifying systemd": functools.partial(notify_when_scanned, inventory),
    }
    if options.observe:
        from hardpoint.agent.observing import observe

        parts["observing"] = functools.partial(observe, context)
    else:
        attacher = attaching.Attaching(
            context,
            lambda: installed([], {key: type(each) for key, each in reloader.providers.items()}),
        )
        manager = Manager(
            options, inventory, directory, context.unready, attacher.pre_start, context.connection.told
        )
        parts["serving the device plugin API"] = manager.run
        parts["keeping CDI specs"] = functools.partial(manager.specs.keep, context.watcher)
        parts["remembering hardware"] = inventory.keep_memory
        parts["attaching"] = attacher.run
        parts["recovering"] = functools.partial(recovering.run, context)
        parts["serving DRA"] = functools.partial(dra.run, context)
        parts["using the API server"] = functools.partial(use_api_server, context)
    parts["logging changes"] = functools.partial(keep_journal, inventory, options.host_root)

    report = Reporter(
        lambda: replace(
            survey(options, inventory, reloader.providers, _unready(context), reloader.refusal),
            recovery_obstacle=context.recovery_obstacle.value,
        )
    )
    pages: dict[str, http.Page] = {
        "/metrics": lambda: _metrics(context, reloader),
        "/report": report,
        "/devices": Reporter(functools.partial(_devices, context)),
        "/suggestions": Reporter(functools.partial(_suggestions, context)),
    }
    with http.serving(options.listen, functools.partial(_unready, context), pages, context.page_access):
        attaching.restore(context)
        dra.restore(context)
        await inventory.start(config.providers)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(keep_running(name, part)) for name, part in parts.items()]
            await stop.wait()
            log.info("stopping")
            await _end(tasks)


async def _end(tasks: Collection[asyncio.Task[None]]) -> None:
    """Python 3.11's TaskGroup loses a cancellation that comes just as one of its tasks fails, and no group
    cancels its tasks twice. So whatever is left after the first try is cancelled again, however deep."""
    while tasks := [task for task in tasks if task.cancel()]:
        if (await asyncio.wait(tasks, timeout=_STOP_SECONDS))[1]:
            tasks = [task for task in asyncio.all_tasks() if task is not asyncio.current_task()]


def _metrics(context: Context, reloader: Reloader) -> tuple[int, bytes]:
    from hardpoint.agent.exposition import render

    inventory = context.inventory
    known = inventory.snapshot.value, inventory.assignments.value, not reloader.refusal
    return 200, render(*known, inventory.faults.value)


def _devices(context: Context) -> Listing:
    inventory = context.inventory
    return listing(
        inventory.snapshot.value.offers, inventory.cordons.records, Host(context.options.host_root)
    )


def _suggestions(context: Context) -> Struct:
    from hardpoint.suggest.finding import find

    return find(context.inventory.snapshot.value.offers, context.options)


def _unready(context: Context) -> list[str]:
    scanning = [] if context.inventory.snapshot.value.ready else ["the first scan has not finished"]
    return scanning + [f"{what}: {why}" for what, why in sorted(context.unready.copy().items())]
