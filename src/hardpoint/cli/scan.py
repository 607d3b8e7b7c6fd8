"""`hardpoint scan`, for people, for programs and for autoscalers."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import click
import yaml

from hardpoint._util import logs
from hardpoint._util.errors import ConfigError, HardpointError
from hardpoint.agent.context import look_now
from hardpoint.api.model import Device
from hardpoint.cli import options
from hardpoint.cli.own_agent import source_in_force
from hardpoint.cli.terminal import print_document, print_line, print_table, print_warnings, text
from hardpoint.config import Config
from hardpoint.core.snapshot import Offer, Snapshot
from hardpoint.linux.host import Host
from hardpoint.linux.quantity import format_binary

_TEMPLATE = "k8s.io/cluster-autoscaler/node-template"


@click.command("scan")
@options.output("text", "json", "yaml", "karpenter", "cluster-autoscaler")
@click.option("--instance-type", metavar="TYPE", help="For -o karpenter. [default: this node's, from DMI]")
@options.flags(
    "config",
    "host-root",
    "kubelet-root",
    "state-dir",
    "nri-socket",
    "api",
    "domain",
    "scan-timeout",
    "startup-taint",
    "expect",
)
def command(output: str, instance_type: str | None, **flags: Any) -> None:
    """Print what the agent would advertise, and why not."""
    config = source_in_force(flags).load()
    logs.configure("warning", config.options.log_format)
    snapshot = look_now(config)
    warnings = [*config.warnings, *map(str, snapshot.warnings)]
    if output in ("json", "yaml"):
        print_document(_as_json(snapshot, warnings), output)
        return
    if output == "karpenter":
        print(_node_overlay(snapshot, config, instance_type), end="")
    elif output == "cluster-autoscaler":
        for tag, value in _node_template_tags(snapshot).items():
            print_line(f"{tag}={value}")
    else:
        _print_text(snapshot)
    print_warnings(warnings)


def _device_as_json(offer: Offer, device: Device) -> dict[str, Any]:
    condition = offer.condition(device.id)
    return {
        "id": device.id,
        "healthy": condition.schedulable,
        "reason": condition.message,
        "hostPaths": device.grant.host_paths,
        "numaNode": device.numa_node,
        "attributes": dict(device.attributes),
    }


def _as_json(snapshot: Snapshot, warnings: list[str]) -> dict[str, Any]:
    resources = []
    for name, offer in sorted(snapshot.offers.items()):
        devices = [_device_as_json(offer, device) for device in offer.resource.devices]
        resources.append({"name": name, "api": offer.api, "devices": devices})
    return {
        "resources": resources,
        "node": {
            "capacity": {name: str(amount) for name, amount in snapshot.node.capacity.items()},
            "labels": dict(snapshot.node.labels),
            "annotations": dict(snapshot.node.annotations),
        },
        "missing": dict(sorted(snapshot.missing.items())),
        "warnings": warnings,
    }


def _print_text(snapshot: Snapshot) -> None:
    if snapshot.offers:
        rows = [row for _, offer in sorted(snapshot.offers.items()) for row in _rows(offer)]
        print_table(["RESOURCE", "COUNT", "ID", "HEALTH", "HOST PATHS"], rows)
    else:
        print_line("No devices to advertise.")
    node = snapshot.node
    facts = {"capacity": node.capacity, "label": node.labels, "annotation": node.annotations}
    lines = [f"{kind} {key}={value}" for kind, values in facts.items() for key, value in values.items()]
    _print_list("On the Node:", lines)
    _print_list("Not found:", [f"{name}: {why}" for name, why in sorted(snapshot.missing.items())])


def _print_list(title: str, lines: Sequence[str]) -> None:
    if lines:
        print_line()
        print_line(title, "bold")
    for line in lines:
        print_line(f"  {line}")


def _rows(offer: Offer) -> Iterator[list[object]]:
    """One row for all the replicas of a device."""
    replicas: dict[object, list[Device]] = defaultdict(list)
    for device in offer.resource.devices:
        stands_alone = device.id if device.exclusive else None
        replicas[device.grant.host_paths, offer.condition(device.id), stands_alone].append(device)
    if not replicas:
        yield [offer.resource.name, 0, "", "", ""]
    for first, *others in sorted(replicas.values(), key=lambda devices: devices[0].grant.host_paths):
        condition = offer.condition(first.id)
        health = text("healthy", "green")
        if not condition.schedulable:
            colour = "red" if condition.kind.is_fault else "yellow"
            health = text(f"{condition.kind.word}: {condition.message}", colour)
        ids = first.id + (", ..." if others else "")
        yield [offer.resource.name, 1 + len(others), ids, health, " ".join(first.grant.host_paths)]


def _capacity(snapshot: Snapshot) -> dict[str, str]:
    """The extended resources of a node like this one. Autoscalers learn of DRA devices in other ways."""
    capacity = {name: str(amount) for name, amount in snapshot.node.capacity.items()}
    for name, offer in snapshot.served_by("device-plugin").items():
        if offer.schedulable:
            capacity[name] = str(len(offer.schedulable))
            capacity |= {need: format_binary(amount) for need, amount in offer.resource.needs.items()}
    if not capacity:
        raise HardpointError("this node has no extended resource to describe; `hardpoint scan` says why")
    return dict(sorted(capacity.items()))


def _node_overlay(snapshot: Snapshot, config: Config, instance_type: str | None) -> str:
    capacity = _capacity(snapshot)
    if not instance_type:
        # EC2 puts the instance type here. Other makers' product names are not of this form.
        instance_type = Host(config.options.host_root).read("/sys/class/dmi/id/product_name") or ""
        if not re.fullmatch(r"[a-z0-9-]+\.[a-z0-9-]+", instance_type):
            raise ConfigError("this node does not show its instance type; pass --instance-type")
    requirement = {"key": "node.kubernetes.io/instance-type", "operator": "In", "values": [instance_type]}
    overlay = {
        "apiVersion": "karpenter.sh/v1alpha1",
        "kind": "NodeOverlay",
        "metadata": {"name": re.sub(r"[^a-z0-9]+", "-", f"hardpoint-{instance_type.lower()}").strip("-")},
        "spec": {"requirements": [requirement], "capacity": capacity},
    }
    notes = (provider.karpenter_note(capacity) for provider in config.providers.values())
    comments = "".join(f"# {line}\n" for note in notes for line in note.splitlines())
    return comments + yaml.safe_dump(overlay, sort_keys=False)


def _node_template_tags(snapshot: Snapshot) -> dict[str, str]:
    resources = {f"{_TEMPLATE}/resources/{name}": amount for name, amount in _capacity(snapshot).items()}
    labels = {f"{_TEMPLATE}/label/{name}": value for name, value in sorted(snapshot.node.labels.items())}
    return resources | labels
