"""`hardpoint webhook`"""

import re
from collections.abc import Callable
from typing import Any

import click

from hardpoint._util import logs
from hardpoint.api.model import check_resource_name
from hardpoint.cli.options import F, environment_name, flags
from hardpoint.webhook import DEFAULT_CONFIGURATION, DEFAULT_LISTEN, DEFAULT_SECRET, DEFAULT_SERVICE


def _option(name: str, metavar: str, text: str, **settings: Any) -> Callable[[F], F]:
    return click.option(
        f"--{name}", envvar=environment_name(name), metavar=metavar, help=text, show_default=True, **settings
    )


def _object_name(_context: click.Context, _option: click.Parameter, name: str | None) -> str | None:
    if name is not None and not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", name):
        raise click.BadParameter(f"{name!r} is not a Kubernetes name: use a-z, 0-9, '-' and '.'")
    return name


def _name_option(name: str, text: str, default: str | None = None) -> Callable[[F], F]:
    return _option(name, "NAME", text, default=default, callback=_object_name)


def _aliases(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> frozenset[str]:
    names = frozenset(" ".join(given).replace(",", " ").split())
    for name in names:
        try:
            _check_alias(name)
        except ValueError as error:
            raise click.BadParameter(str(error)) from error
    return names


def _check_alias(name: str) -> None:
    from hardpoint.providers.sgx import EPC_IN_MIB

    if "/" not in name:
        raise ValueError(f"{name[:80]!r} has no domain; write it as in alibabacloud.com/sgx_epc_MiB")
    if name.startswith("sgx.intel.com"):
        raise ValueError(f"{name[:80]!r} is one of SGX's own names; give another plugin's")
    # In another letter case it would match no pod, and nothing would say so.
    for known in EPC_IN_MIB:
        if name != known and name.lower() == known.lower():
            raise ValueError(f"Kubernetes reads names exactly; write {known!r}, not {name!r}")
    check_resource_name(name)


def epc_alias(command: F) -> F:
    text = "A limit in MiB under this name is EPC. Repeatable."
    return _option("epc-alias", "NAME", text, multiple=True, callback=_aliases)(command)


@click.command("webhook")
@_option("listen", "HOST:PORT", "For reviews, health and metrics, over TLS.", default=DEFAULT_LISTEN)
@_option("metrics-listen", "HOST:PORT", "Also serve health and metrics here, without TLS.")
@_option("cert-dir", "DIR", "Holds tls.crt and tls.key. Without it, the webhook keeps its own certificate.")
@_name_option("namespace", "Of the Service and the Secret. [default: the pod's, or the kubeconfig's]")
@_name_option("service", "The Service that the own certificate is for.", DEFAULT_SERVICE)
@_name_option("secret", "Where the own certificate is kept.", DEFAULT_SECRET)
@_name_option("webhook-configuration", "Whose caBundle to keep right.", DEFAULT_CONFIGURATION)
@epc_alias
@flags("kubeconfig", "log-level", "log-format")
def command(log_level: str | None, log_format: str | None, **settings: Any) -> None:
    """Serve the admission webhook that gives SGX pods their devices."""
    from hardpoint.webhook.server import serve

    logs.configure(log_level or "info", log_format or "text")
    serve(**settings)
