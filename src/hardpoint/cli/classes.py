import click
import yaml

from hardpoint._util.errors import ConfigError
from hardpoint.api.provider import declarations
from hardpoint.providers import installed


@click.command("classes")
@click.argument("providers", nargs=-1, required=True)
def command(providers: tuple[str, ...]) -> None:
    """Print the chart values that install these providers' DeviceClasses."""
    warnings: list[str] = []
    declared = declarations(installed(warnings))
    unknown = [name for name in providers if name not in declared]
    if unknown:
        refusal = (
            f"{unknown[0]!r} is not an installed provider with a declaration; write {' or '.join(declared)}"
        )
        raise ConfigError("; ".join([refusal, *warnings]))
    resources = [resource for provider in providers for resource in declared[provider].resources]
    classes = {}
    for resource in resources:
        for position, (name, selector) in enumerate(resource.classes.items()):
            # Plain limits map to a resource's first class.
            classes[name] = {
                "resource": resource.name,
                "selector": selector,
                "extendedResource": position == 0,
            }
    click.echo(f"# From `hardpoint classes {' '.join(providers)}`")
    click.echo(yaml.safe_dump({"dra": {"classes": classes}}, sort_keys=False), nl=False)
