"""Flags that several commands share. Each is also HARDPOINT_<NAME> in the environment."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from hardpoint._util.logs import LEVELS

F = TypeVar("F", bound=Callable[..., Any])

# These are keys of click's `meta`.
AS_PLUGIN = "hardpoint.kubectl"
_NAMESPACE = "hardpoint.namespace"


def _choice(*values: str) -> dict[str, Any]:
    return {"type": click.Choice(values, case_sensitive=False)}


# Defaults live in config.Options, below the config file, so an unset flag is None here.
_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "config": ("Config file, YAML or JSON.", {"metavar": "FILE"}),
    "config-map": (
        "The ConfigMap that --config is mounted from, to watch for edits. Its key is the file's name.",
        {"metavar": "NAME"},
    ),
    "host-root": ("Where to read the host's files. [default: /]", {"metavar": "DIR"}),
    "plugin-directory": (
        "Holds kubelet.sock. [default: /var/lib/kubelet/device-plugins]",
        {"metavar": "DIR"},
    ),
    "kubelet-root": ("The kubelet's --root-dir. [default: /var/lib/kubelet]", {"metavar": "DIR"}),
    "state-dir": ("Made only when needed. [default: /var/lib/hardpoint]", {"metavar": "DIR"}),
    "cdi-dir": ("Where CDI specs go. [default: /var/run/cdi]", {"metavar": "DIR"}),
    "cri-socket": (
        "The runtime's socket. [default: containerd's, then CRI-O's]",
        {"metavar": "FILE"},
    ),
    "cni-bin-dir": ("Holds the IPAM plugins for ports. [default: /opt/cni/bin]", {"metavar": "DIR"}),
    "nri-socket": ("Only for NICs through DRA. [default: /var/run/nri/nri.sock]", {"metavar": "FILE"}),
    "api": ("For providers with no `api` key. [default: device-plugin]", _choice("device-plugin", "dra")),
    "domain": ("Domain of `devices` and `pci` entries. [default: devic.es]", {"metavar": "DOMAIN"}),
    "kubeconfig": ("How to reach the API server. [default: in-cluster]", {"metavar": "FILE"}),
    "node-name": ("This node's name. [default: $NODE_NAME]", {"metavar": "NAME"}),
    "listen": ("For probes, metrics and the commands. [default: :8080]", {"metavar": "HOST:PORT"}),
    "rescan-interval": (
        "For what changes with no event, as sysfs values do. [default: 10]",
        {"metavar": "DURATION"},
    ),
    "scan-timeout": ("A longer scan makes its devices unhealthy. [default: 5]", {"metavar": "DURATION"}),
    "observe": ("Register and write nothing; report differences.", {"is_flag": True, "default": None}),
    "startup-taint": ("Remove this taint once --expect holds.", {"metavar": "KEY"}),
    "expect": ("What this node must have. Less is trouble.", {"metavar": "RESOURCE[=AMOUNT],..."}),
    "log-level": ("[default: info]", _choice(*LEVELS)),
    "log-format": ("[default: text]", _choice("text", "json")),
}
ALL = tuple(_FLAGS)


def environment_name(flag: str) -> str:
    return "HARDPOINT_" + flag.upper().replace("-", "_")


def combine(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """One decorator that adds all of these parameters, in this order."""

    def decorate(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def flags(*names: str) -> Callable[[F], F]:
    return combine(*map(_flag, names))


def _flag(name: str) -> Callable[[F], F]:
    text, settings = _FLAGS[name]
    return click.option(f"--{name}", envvar=environment_name(name), help=text, **settings)


def _keep_namespace(ctx: click.Context, _: click.Parameter, text: str | None) -> None:
    name = (text or "").strip().lower()
    if name and not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise click.BadParameter(f"{name[:80]!r} is no namespace's name")
    ctx.meta[_NAMESPACE] = name


# This is no argument of the command, which asks `namespace()` for it.
namespace_flag = click.option(
    "-n",
    "--namespace",
    metavar="NS",
    expose_value=False,
    callback=_keep_namespace,
    help="Whose pods to look at. Agents are looked for in it if your role cannot list all pods.",
)


_all_namespaces_flag = click.option(
    "-A", "--all-namespaces", is_flag=True, help="Look in every namespace, whatever -n or the context says."
)


def namespace() -> str:
    return str(click.get_current_context().meta.get(_NAMESPACE, ""))


def is_kubectl_plugin() -> bool:
    return AS_PLUGIN in click.get_current_context().meta


def split_names(_: click.Context, __: click.Parameter, given: Sequence[str]) -> list[str]:
    """The callback of a flag that can be repeated, or given names with commas between them."""
    names = [name.strip() for value in given for name in value.split(",")]
    if not all(names):
        raise click.BadParameter("a name is empty")
    return names


def node_names(ctx: click.Context, parameter: click.Parameter, given: Sequence[str]) -> list[str]:
    return [node_name(name) for name in split_names(ctx, parameter, given)]


def node_name(typed: str) -> str:
    """This takes node/NAME too, as `kubectl get nodes -o name` prints it."""
    name = re.sub(r"^(no|nodes?)/", "", typed.strip().lower())
    if not re.fullmatch(r"[-.a-z0-9]{1,253}", name):
        raise click.BadParameter(f"{typed[:80]!r} is no node's name; give one from `kubectl get nodes`")
    return name


def output(*formats: str) -> Callable[[F], F]:
    """`-o`, whose default is the first format."""
    return click.option(
        "-o", "--output", default=formats[0], show_default=True, help="Output format.", **_choice(*formats)
    )


def scope_flags(*more_formats: str) -> Callable[[F], F]:
    """The flags of `doctor`, `status` and `suggest`.

    They include all that decides what the agent serves, so that in its pod these commands see what it sees.
    """
    return combine(
        output("text", "json", "yaml", *more_formats),
        click.option(
            "--node", "nodes", metavar="NODE", multiple=True, callback=node_names, help="Only this node."
        ),
        click.option("--cluster", is_flag=True, help="Look at every node. [default: if this is no node]"),
        click.option("--context", metavar="NAME", help="Of the kubeconfig. Implies --cluster."),
        namespace_flag,
        _all_namespaces_flag,
        flags("kubeconfig", "node-name", "config", "host-root", "plugin-directory", "kubelet-root"),
        flags("state-dir", "nri-socket", "cdi-dir", "api", "domain", "scan-timeout", "observe"),
        flags("startup-taint", "expect"),
    )
