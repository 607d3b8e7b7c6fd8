"""A container gets the same from both fronts. tests/cluster/test_dra.py checks the runtime's half."""

import os
import sys

from hardpoint import DeviceNode, Grant, Host, Mount
from hardpoint.kubelet.cdi import container_edits
from hardpoint.testing import simulate
from tests.dra_kubelet import cdi_devices, claim, published, result, until_published
from tests.support import eventually, http_get
from tests.usb import plug_usb

AGENT = """
from hardpoint import *
from hardpoint.providers import installed

class Thing(Provider, frozen=True):
    def scan(self, host, held):
        return Scan([Resource("example.com/thing", [Device("a", Grant(env={"K": "a=b"})), Device("b")]),
                     Resource("example.com/token", [Device("nothing")])])

run(thing=Thing, **installed([]))
"""
CONFIG = """
nitro: {advertiseCpus: true}
sgx: {legacyPaths: true, dcapInfraResources: true, enclaveLimit: 2, provisionLimit: 2}
onload: {maxPods: 2}
devices:
  - {name: widget, groups: [{paths: [{path: "/dev/widget*", mountPath: /dev/w/, permissions: r}]}]}
  - {name: notes, groups: [{paths: [{path: /notes, type: Mount}, {path: /ro, type: Mount, readOnly: true}]}]}
  - {name: bus, groups: [{usb: [{vendor: 0bda, product: 2838}]}]}
  - {name: stick, groups: [{usb: [{vendor: 0403, product: 6001, nodes: [{kind: tty, mountPath: /dev/s}]}]}]}
"""


def as_grant(edits):
    binds = [each for each in edits.get("mounts", ()) if "rbind" in each["options"]]
    return Grant(
        tuple(
            DeviceNode(each["hostPath"], each["path"], each["permissions"])
            for each in edits.get("deviceNodes", ())
        ),
        tuple(Mount(each["hostPath"], each["containerPath"], "ro" in each["options"]) for each in binds),
        dict(each.split("=", 1) for each in edits.get("env", ())),
    )


def with_links_followed(grant, agent):
    def source(path):
        return os.readlink(path) if path.startswith(str(agent.state_dir)) else path

    nodes = tuple(DeviceNode(source(each.host_path), each.target, each.permissions) for each in grant.nodes)
    return Grant(nodes, grant.mounts, grant.env)


async def test_every_provider_grants_the_same_through_both_apis(
    host, api, kubelet, start_agent, start_driver
):
    simulate(host.root, "nitro", "sgx", "onload")
    plug_usb(host, "1-1", "0403:6001", 5, "A1", ["ttyUSB0/tty/ttyUSB0"])
    plug_usb(host, "1-2", "0bda:2838", 6)
    for name in ("dev/widget0", "dev/widget1", "notes/a", "ro/a"):
        host.plug(f"/{name}")
    how = {"config": CONFIG, "command": [sys.executable, "-c", AGENT]}
    agent = await start_agent(**how)
    await kubelet.until(lambda: len(kubelet.devices) == 13)
    listed = {resource: list(ids) for resource, ids in kubelet.devices.items()}
    chosen = {resource: ids[:2] for resource, ids in listed.items()}
    expected = {
        resource: with_links_followed(await kubelet.allocate(resource, ids), agent)
        for resource, ids in chosen.items()
    }
    efivars = cdi_devices(agent.cdi_dir)["intel.cdi.k8s.io/sgx=efivarfs"]
    await agent.stop()

    agent = await start_driver(**how)
    # The last agent's grants keep their devices until the kubelet has shown that they came to nothing.
    await until_published(api, sum(map(len, listed.values())))
    await eventually(lambda: http_get(agent.port, "/readyz")[0] == 200)
    for number, (resource, ids) in enumerate(chosen.items()):
        assert list(published(api, resource)) == listed[resource]
        claim(api, f"c{number}", *(result(resource, id) for id in ids))
        (outcome,) = await kubelet.prepare(f"c{number}")
        assert (outcome.error, len(outcome.devices)) == ("", len(ids))
        names = outcome.devices[0].cdi_device_ids
        edits = cdi_devices(agent.cdi_dir)[names[0]] if names else {}
        assert as_grant(edits) == expected[resource], resource
        assert (edits.get("mounts") == efivars["mounts"]) == resource.endswith("/registration")


def test_symlinks_are_followed_and_directories_walked_as_the_runtime_does(host):
    for name in ("card0", "deep/card1", "console", "shm/skipped"):
        host.plug(f"/dev/dri/{name}", 0o640)
    host.write("/dev/dri/README", "no device")
    host.link("/dev/dri/by-path/alias", "/dev/dri/card0")
    host.link("/dev/gpus", "/dev/dri")
    grant = Grant((DeviceNode("/dev/gpus", "/gpus/"), DeviceNode("/dev/dri/by-path/alias", permissions="r")))
    nodes = container_edits(grant, Host(host.root))["deviceNodes"]
    assert [(each["path"], each["hostPath"], each["permissions"], each["fileMode"]) for each in nodes] == [
        ("/gpus/card0", "/dev/dri/card0", "rw", 0o640),
        ("/gpus/deep/card1", "/dev/dri/deep/card1", "rw", 0o640),
        ("/dev/dri/by-path/alias", "/dev/dri/card0", "r", 0o640),
    ]


def test_real_device_files_get_their_present_numbers_and_others_get_none(host):
    def numbers(edits):
        return [tuple(each.get(key) for key in ("type", "major", "minor")) for each in edits["deviceNodes"]]

    host.plug("/dev/null")
    assert numbers(container_edits(Grant.of("/dev/null"), Host(host.root))) == [(None, None, None)]
    edits = container_edits(Grant.of("/dev/null"), Host())
    assert numbers(edits) == [("c", 1, 3)]
