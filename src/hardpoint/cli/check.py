import click

from hardpoint._util.errors import ConfigError
from hardpoint._util.logs import printable
from hardpoint.config import Source
from hardpoint.config.lint import blank_settings
from hardpoint.config.values import load_pools
from hardpoint.providers import installed


@click.command("check")
@click.argument("file")
@click.option("--strict", is_flag=True, help="Also fail on a warning, such as an ignored key.")
def command(file: str, strict: bool) -> None:
    """Validate a config file, or each pool's config in a Helm values file. Needs no node and no cluster."""
    source = Source(installed, "/dev/stdin" if file == "-" else file, environ={})
    content = source.read()
    pools = load_pools(source, content)
    if pools is None:
        configs = {file: source.load(content)}
    else:
        configs = {f"{file}, pool {name}": config for name, config in pools.items()}
    warnings = dict.fromkeys(warning for config in configs.values() for warning in config.warnings)
    if pools is None:
        # A running agent would refuse these. In Helm's values, a null removes a key.
        warnings |= dict.fromkeys(blank_settings(configs[file].lint))
    for warning in warnings:
        click.echo(f"warning: {printable(warning)}", err=True)
    if strict and warnings:
        raise ConfigError(f"{file}: has warnings, and --strict is set")
    for name, config in configs.items():
        click.echo(printable(f"{name}: valid; providers: {', '.join(config.providers) or 'none'}"))
    if not configs:
        click.echo(printable(f"{file}: valid; no pool is enabled"))
