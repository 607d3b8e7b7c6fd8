"""Runs in the guest: the embedded kubelet with both APIs, a stand-in API server, and real containers."""

import asyncio
import base64
import json
import tempfile
from pathlib import Path

from hardpoint import Host
from hardpoint.api.declaration import Pod
from hardpoint.api.model import Held
from hardpoint.clients.proto.deviceplugin_pb2 import ContainerAllocateResponse
from hardpoint.linux.quantity import parse_quantity
from hardpoint.providers.nitro import Nitro
from hardpoint.testing import AdmissionError
from tests.dra_kubelet import DraKubelet, cdi_devices, claim, published, result
from tests.fake_api import CLAIMS, FakeApi
from tests.kernel.guest import Guest, answer_calls
from tests.kernel.nitro import runc
from tests.kernel.nitro.spawner import Spawner

_CDI_DIRECTORY = Path("/var/run/cdi")


class NitroGuest(Guest):
    def __init__(self, kubelet, api_server, spawner):
        super().__init__(kubelet, runtime=None)
        self._api_server = api_server
        self._spawner = spawner
        self._uses_dra = False
        self._containers = {}  # by pod
        self._claimed = {}  # by pod: each device's resource and ID

    async def start_agent(self, log, flags):
        self._uses_dra = "dra" in flags
        if self._uses_dra:
            flags = [*flags, *self._api_server.flags]
        self._agent = self._spawner.start(["agent", *flags], log)
        if self._uses_dra:
            self._registering = asyncio.create_task(self._register_driver())

    async def _register_driver(self):
        while not (await self.http_get("/healthz"))[0]:
            await asyncio.sleep(2)
        await self._kubelet.register(other_than=self._kubelet.endpoint)

    async def run_command(self, arguments):
        """Gives the exit status and the output of a `hardpoint` command."""
        with tempfile.NamedTemporaryFile("r") as output:
            status = await asyncio.to_thread(self._spawner.start(arguments, output.name).wait)
            return status, output.read()

    async def offered(self, resource):
        """The IDs that a scheduler may give to pods, held or not."""
        if self._uses_dra:
            return sorted(published(self._api_server, resource) or ())
        return sorted(id for id, healthy in self._kubelet.devices.get(resource, {}).items() if healthy)

    async def start_pod(self, pod, output):
        """Through DRA, a claim stands in for the limits on devices."""
        name = pod["metadata"]["name"]
        limits = pod["spec"]["containers"][0]["resources"]["limits"]
        wanted = {resource: count for resource, count in limits.items() if "/" in resource}
        admit = self._prepare if self._uses_dra else self._allocate
        plain_edits, cdi_names = await admit(name, wanted)
        specs = cdi_devices(_CDI_DIRECTORY)
        cdi_edits = [specs[cdi_name] for cdi_name in dict.fromkeys(cdi_names)]
        self._containers[name] = runc.start(pod, plain_edits, cdi_edits, output)

    async def _allocate(self, name, wanted):
        """Like the real kubelet, this starts a container from what its checkpoint has."""
        await self._kubelet.admit_limits(name, wanted)
        checkpoint = json.loads((self._kubelet.plugin_directory / "kubelet_internal_checkpoint").read_text())
        responses = [
            ContainerAllocateResponse.FromString(base64.b64decode(entry["AllocResp"]))
            for entry in checkpoint["Data"]["PodDeviceEntries"]
            if entry["PodUID"] == f"uid-{name}"
        ]
        cdi_names = [device.name for response in responses for device in response.cdi_devices]
        return [_as_edits(response) for response in responses], cdi_names

    async def _prepare(self, name, wanted):
        taken = {device for devices in self._claimed.values() for device in devices}
        chosen = []
        for resource, count in wanted.items():
            free = [(resource, id) for id in await self.offered(resource) if (resource, id) not in taken]
            if len(free) < count:
                raise AdmissionError(f"Insufficient {resource}")
            chosen += free[:count]
        requests = {resource: f"request-{number}" for number, resource in enumerate(wanted)}
        results = [result(resource, id, requests[resource]) for resource, id in chosen]
        claim(self._api_server, name, *results)
        (outcome,) = await self._kubelet.prepare(name)
        assert not outcome.error, outcome.error
        self._claimed[name] = chosen
        self._kubelet.claimed[name] = [allocated["device"] for allocated in results]
        return [], [cdi_name for device in outcome.devices for cdi_name in device.cdi_device_ids]

    async def wait_for_exit(self, name):
        return await asyncio.to_thread(self._containers[name].wait)

    async def exit_statuses(self):
        """By pod. It is None while the container runs."""
        return {name: container.poll() for name, container in self._containers.items()}

    async def delete_pod(self, name, signal):
        container = self._containers.pop(name)
        if container.poll() is None:
            runc.send_signal(name, signal)
        await asyncio.to_thread(container.wait)
        if self._claimed.pop(name, None):
            del self._kubelet.claimed[name]
            assert await self._kubelet.unprepare(name) == [""]
            self._api_server.delete(CLAIMS, name)
        else:
            self._kubelet.delete(name)

    async def diagnose(self, pod, settings):
        """What doctor's Nitro checks find wrong with this node, and with a pod on it."""
        nitro = Nitro(**settings)
        resources = nitro.scan(Host(), Held(known=True)).resources
        names = {name for resource in resources for name in (resource.name, *resource.needs)}
        limits = pod["spec"]["containers"][0]["resources"]["limits"]
        amounts = {name: int(parse_quantity(str(amount))) for name, amount in limits.items()}
        summary = Pod(pod, {}, {"app": amounts}, [names], {"lab-vm": nitro.host_traits(Host())})
        findings = [*nitro.checks(Host()), *nitro.check_pod(summary)]
        return [finding.cause for finding in findings if finding.level != "ok"]


def _as_edits(response):
    return {
        "env": [f"{name}={value}" for name, value in response.envs.items()],
        "deviceNodes": [
            {"path": node.container_path, "hostPath": node.host_path, "permissions": node.permissions}
            for node in response.devices
        ],
        "mounts": [
            {
                "containerPath": mount.container_path,
                "hostPath": mount.host_path,
                "options": ["rbind", "ro" if mount.read_only else "rw"],
            }
            for mount in response.mounts
        ],
    }


async def serve(spawner):
    with FakeApi(Path("/run")) as api_server:
        # Loading the system's authorities would take each agent a minute here, and the server has no TLS.
        kubeconfig = json.loads(api_server.kubeconfig.read_text())
        kubeconfig["clusters"][0]["cluster"]["insecure-skip-tls-verify"] = True
        api_server.kubeconfig.write_text(json.dumps(kubeconfig))
        async with DraKubelet("/var/lib/kubelet") as kubelet:
            await answer_calls(NitroGuest(kubelet, api_server, spawner))


if __name__ == "__main__":
    asyncio.run(serve(Spawner()))
