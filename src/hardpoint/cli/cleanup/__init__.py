"""`hardpoint cleanup`, once or as a DaemonSet."""

import asyncio
import logging
import signal
from typing import Any

import click
import msgspec

from hardpoint._util import logs
from hardpoint._util.errors import HardpointError
from hardpoint.agent import http
from hardpoint.agent.report import Report
from hardpoint.cli import options
from hardpoint.cli.cleanup.removal import Cleanup
from hardpoint.config import Config, Source
from hardpoint.providers import installed

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5


@click.command("cleanup")
@click.option("--dry-run", is_flag=True, help="Print what would be removed, and change nothing.")
@click.option("--stay", is_flag=True, help="For a DaemonSet: retry until done, then answer /readyz with 200.")
@options.flags(
    "config",
    "host-root",
    "plugin-directory",
    "kubelet-root",
    "state-dir",
    "cdi-dir",
    "kubeconfig",
    "node-name",
    "domain",
    "listen",
)
def command(dry_run: bool, stay: bool, **flags: Any) -> None:
    """Remove what a stopped agent left on this node.

    Refuses while pods hold its devices. Give it the agent's config and directories.
    """
    config = Source.from_flags(installed, flags).load()
    logs.configure(config.options.log_level if stay else "warning", config.options.log_format)
    asyncio.run(_stay(config, dry_run) if stay else _once(config, dry_run))


async def _once(config: Config, dry_run: bool) -> None:
    await Cleanup(config, dry_run, lambda line: click.echo(logs.printable(line))).run()
    click.echo("Nothing was changed." if dry_run else "This node is clean.")


async def _stay(config: Config, dry_run: bool) -> None:
    unready = ["cleaning up"]

    async def clean_until_done() -> None:
        error_log = logs.ErrorLog(log, "cleaning up")
        while unready:
            try:
                await Cleanup(config, dry_run, lambda line: log.info("%s", line)).run()
                unready.clear()
            except HardpointError as error:
                error_log.report(error)
                unready[0] = str(error)
                await asyncio.sleep(_RETRY_SECONDS)
        log.info("nothing was changed" if dry_run else "this node is clean")

    def report() -> tuple[int, bytes]:
        return 200, msgspec.json.encode(Report(cleanup="".join(unready) or "done"))

    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    with http.serving(config.options.listen, unready.copy, {"/report": report}):
        async with asyncio.TaskGroup() as tasks:
            cleaning = tasks.create_task(clean_until_done())
            await stop.wait()
            cleaning.cancel()
