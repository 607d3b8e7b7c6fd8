"""Whether the pods that hold devices could outlast a reboot of their node, with no change to their manifests.

After a reboot the kubelet fails a pod whose device plugin has not registered yet, but waits for a DRA driver.
The feature DRAExtendedResource lets a plain limit be served through DRA.
"""

from hardpoint.api.model import Finding
from hardpoint.cli.cluster.fleet import Fleet
from hardpoint.cli.cluster.queries import DRA
from hardpoint.cli.cluster.usage import ClusterUsage
from hardpoint.cli.doctor.findings import warning
from hardpoint.clients.kube import ApiError, Client
from hardpoint.core.names import abridged

_TRIAL_CLASS = {
    "apiVersion": "resource.k8s.io/v1",
    "kind": "DeviceClass",
    "metadata": {"generateName": "hardpoint-doctor-"},
    "spec": {"extendedResourceName": "dra.hardpoint/doctor"},
}


async def check_reboots(client: Client, fleet: Fleet, usage: ClusterUsage) -> list[Finding]:
    at_risk = _held_through_device_plugins(fleet, usage)
    if not (at_risk and await has_extended_resources(client)):
        return []
    cause = (
        f"a node's reboot fails the pods that hold {abridged(at_risk)}, "
        "and this cluster has the feature DRAExtendedResource, which would keep them"
    )
    remedy = (
        "Set `api: dra` for these in the config, and the chart's dra.extendedResources=true. "
        "Then create the pods again, from the same manifests."
    )
    return [warning("reboots", cause, remedy)]


def _held_through_device_plugins(fleet: Fleet, usage: ClusterUsage) -> list[str]:
    """Resources that Multus uses are left out, since it finds them only through the device plugin API."""
    names = set()
    for node, report in fleet.reports.items():
        for name, served in report.resources.items():
            resource = usage.get(node, {}).get(name)
            if served.api == "device-plugin" and not served.for_multus and resource and resource.held:
                names.add(name)
    return sorted(names)


async def has_extended_resources(client: Client) -> bool:
    """Without the feature the API server drops the field, which a dry run shows. False if it is refused."""
    try:
        answer = await client.create(f"{DRA}/deviceclasses", _TRIAL_CLASS, dryRun="All")
    except ApiError:
        return False
    return "extendedResourceName" in answer["spec"]
