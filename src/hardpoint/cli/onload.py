"""`hardpoint onload install|uninstall`"""

from typing import TYPE_CHECKING, Any

import click

from hardpoint._util import logs
from hardpoint._util.errors import ConfigError
from hardpoint.cli.options import F, flags
from hardpoint.config import Options, Source

if TYPE_CHECKING:
    from hardpoint.onload_installer import Machine


def _shared_flags(command: F) -> F:
    command = flags("host-root", "kubelet-root", "state-dir", "log-level", "log-format")(command)
    in_pod = "Work on the node from a privileged pod with hostPID."
    command = click.option("--in-pod", is_flag=True, help=in_pod)(command)
    return click.option("--dry-run", is_flag=True, help="Make every check, and run no script.")(command)


def _prepare(in_pod: bool, settings: dict[str, Any]) -> tuple["Machine", Options]:
    from hardpoint.agent.context import check_host_root
    from hardpoint.onload_installer import Machine

    if in_pod and settings["host_root"]:
        raise ConfigError("--in-pod finds the node's files itself; leave out --host-root")
    options = Source.from_flags(lambda _: {}, settings).load().options
    check_host_root(options)
    logs.configure(options.log_level, options.log_format)
    return Machine(options.host_root, options.state_dir, in_pod), options


@click.group("onload")
def command() -> None:
    """Install or remove Onload on this node."""


@command.command()
@click.argument("tarball")
@click.option("--sha256", required=True, metavar="HEX", help="What the tarball must hash to.")
@_shared_flags
def install(tarball: str, sha256: str, dry_run: bool, in_pod: bool, **settings: Any) -> None:
    """Build and install Onload from TARBALL, a file or URL.

    Replaces the installed version. Every Solarflare port goes down while the drivers are reloaded.
    """
    from hardpoint import onload_installer

    source = onload_installer.Tarball.parse(tarball, sha256)
    machine, options = _prepare(in_pod, settings)
    click.echo(logs.printable(onload_installer.install(machine, source, options.kubelet_root, dry_run)))


@command.command()
@_shared_flags
def uninstall(dry_run: bool, in_pod: bool, **settings: Any) -> None:
    """Unload and remove Onload. Every Solarflare port goes down."""
    from hardpoint import onload_installer

    machine, options = _prepare(in_pod, settings)
    click.echo(onload_installer.uninstall(machine, options.kubelet_root, dry_run))
