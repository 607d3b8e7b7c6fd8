"""`hardpoint nitro reserve`"""

import os
import signal

import click

from hardpoint._util.errors import ConfigError, HardpointError
from hardpoint._util.logs import printable
from hardpoint.cli.options import flags
from hardpoint.linux.cpulist import MAX_CPUS, parse_cpu_list
from hardpoint.linux.quantity import MAX_INT64, parse_quantity


def _size(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    try:
        size = parse_quantity(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error
    # AWS's allocator and nitro-cli take a bare number as MiB, and Kubernetes as bytes.
    if not 2**20 <= size <= MAX_INT64:
        raise click.BadParameter(f"{text!r} will not do; write a size with its unit, as in 512Mi or 4Gi")
    return int(size)


def _cpu_list(_context: click.Context, _option: click.Parameter, text: str | None) -> frozenset[int] | None:
    if text is None:
        return None
    try:
        cpus = parse_cpu_list(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}; write a list such as 3,7 or 2-5") from error
    if not cpus:
        raise click.BadParameter("it names no CPU; write a list such as 3,7 or 2-5")
    return cpus


@click.group("nitro")
def command() -> None:
    """Set this node up for Nitro Enclaves."""


@command.command()
@click.option("--cpus", type=click.IntRange(1, MAX_CPUS), metavar="N", help="For all enclaves together.")
@click.option("--cpu-pool", metavar="LIST", callback=_cpu_list, help="Exactly these CPUs, as in 3,7 or 2-5.")
@click.option(
    "--memory", required=True, metavar="SIZE", callback=_size, help="For all enclaves, as in 512Mi or 4Gi."
)
@click.option(
    "--page-size",
    metavar="SIZE",
    callback=_size,
    help="The size of the huge pages. "
    "[default: 1Gi if it divides --memory, the node has such pages, or --memory is over 8Gi; else 2Mi]",
)
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
@click.option("--warn-only", is_flag=True, help="Exit 0 after a refusal, so that what follows still starts.")
@flags("host-root")
def reserve(
    cpus: int | None,
    cpu_pool: frozenset[int] | None,
    memory: int,
    page_size: int | None,
    dry_run: bool,
    warn_only: bool,
    host_root: str | None,
) -> None:
    """Set aside whole cores and huge pages, on one NUMA node.

    For a node without AWS's allocator service. It lasts until the next boot, and is safe to run again.
    """
    from hardpoint.providers.nitro import reserve

    wanted_cpus = cpus or cpu_pool
    if wanted_cpus is None or (cpus and cpu_pool):
        raise click.UsageError("Give either --cpus or --cpu-pool.")
    # An empty root is a script's unset variable, and must not mean this machine.
    if host_root is not None and not os.path.isdir(host_root):
        raise ConfigError(f"--host-root {host_root!r} is not a directory")
    # Each signal becomes an exception, so that half-done work is undone. One that nohup ignores stays so.
    for number in reserve.STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        for line in reserve.reserve(host_root or "/", wanted_cpus, memory, page_size, dry_run):
            click.echo(line)
    except HardpointError as error:
        if not warn_only:
            raise
        click.echo(f"warning: {printable(str(error))}", err=True)
