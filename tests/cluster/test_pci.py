"""PCI functions in pods, through each API of the real kubelet. sysfs is simulated, and the port is a veth."""

import json
import os
import sys

import pytest

from hardpoint.testing import pci_host, simulate
from tests.cluster import standin_ports
from tests.cluster.lab import pod
from tests.cluster.sticks import asking, class_and_template
from tests.support import HARDPOINT, REPO

pytestmark = pytest.mark.shared_cluster

VFIO = "0000:18:01.4", "0000:18:01.5"
UNTIL_TOLD = "until [ -e /dev/shm/stop ]; do sleep 0.2; done; rm /dev/shm/stop"
CONFIG = """
onload: {enabled: false}
pci:
  - name: example.com/port
    selectors: [{pciAddresses: ["3b:00.0"]}]
    mode: exclusive
    network: {name: fast0, ipam: {type: static, addresses: [{address: 192.0.2.7/24}]}}
  - {name: example.com/claimed-port, selectors: [{vendors: ["1924"]}], mode: exclusive, api: dra}
  - {name: example.com/dpdk, selectors: [{drivers: [vfio-pci]}], api: dra}
"""


@pytest.fixture(scope="module")
def host(lab):
    """The runtime needs real device files where the agent's host has them."""
    made = simulate(lab.directory / "host", "onload", "pci")
    lab.run("mkdir", "/dev/vfio")
    for minor, name in enumerate(sorted(each.name for each in made.path("/dev/vfio").iterdir())):
        made.remove(f"/dev/vfio/{name}")
        for path in (f"/dev/vfio/{name}", made.path(f"/dev/vfio/{name}")):
            lab.run("mknod", path, "c", 1, (3, 7, 8, 5)[minor])
    return made


def group(host, address):
    return "/dev/vfio/" + host.path(f"/sys/bus/pci/devices/{address}/iommu_group").resolve().name


def request(name, expression):
    selectors = [{"cel": {"expression": f'cel.bind(it, device.attributes["dra.hardpoint"], {expression})'}}]
    return {"name": name, "exactly": {"deviceClassName": "any-function", "selectors": selectors}}


def test_a_pod_gets_functions_through_each_api(lab, host):
    ports = standin_ports.start(lab, host)
    (config := lab.directory / "config.yaml").write_text(CONFIG)
    agent = lab.start_agent("--host-root", host.root, "--config", config, "--cni-bin-dir", "/usr/lib/cni")
    network = {"apiVersion": "dra.hardpoint/v1", "kind": "PortConfig", "addresses": ["198.51.100.7/24"]}
    devices = {
        "requests": [
            request("vf", 'it.resource == "example.com/dpdk" && it.pfName == "ens2f0" && it.vfNumber == 5'),
            request("port", 'it.resource == "example.com/claimed-port" && it.driver == "sfc"'),
        ],
        "config": [{"requests": ["port"], "opaque": {"driver": "dra.hardpoint", "parameters": network}}],
    }
    ours = [{"cel": {"expression": 'device.driver == "dra.hardpoint"'}}]
    lab.apply(
        *(
            {"apiVersion": "resource.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
            for kind, name, spec in (
                ("DeviceClass", "any-function", {"selectors": ours}),
                ("ResourceClaim", "functions", {"devices": devices}),
            )
        )
    )
    claiming = pod("claiming", resourceClaims=[{"name": "own", "resourceClaimName": "functions"}])
    claiming["spec"]["containers"][0]["resources"] = {"claims": [{"name": "own"}]}
    lab.wait_allocatable("example.com/port", 1)
    lab.run_pods(pod("limited", {"example.com/port": 1}), claiming)

    assert (
        lab.shell("limited", "ping -c 1 -W 5 192.0.2.254 >&2; echo $? $NETDEVICE_EXAMPLE_COM_PORT")
        == "0 fast0"
    )
    assert (
        lab.shell("claiming", "ping -c 1 -W 5 198.51.100.254 >&2; echo $? $PCIDEVICE_EXAMPLE_COM_DPDK")
        == f"0 {VFIO[1]}"
    )
    assert lab.shell("claiming", "for it in /dev/vfio/*; do : <>$it && echo $it; done").split() == [
        group(host, VFIO[1]),
        "/dev/vfio/vfio",
    ]

    config.write_text("onload: {enabled: false}")  # a port comes back though its entry has gone
    lab.wait(lambda: "example.com/dpdk" not in lab.report()["missing"] | lab.report()["resources"])
    lab.delete_pods()
    lab.wait(lambda: not (lab.directory / "hardpoint/attachments.json").exists())
    lab.run("sh", "-ec", "ip link show ens1f0; ip link show ens1f1")
    lab.kubectl("delete", "resourceclaim/functions", "deviceclass/any-function")
    agent.stop()
    ports.stop()


def renumber(lab, host, address, number):
    """As when a function is made again, and its IOMMU group gets another number."""
    old, home = group(host, address), pci_host.home(host, address)
    minor = os.minor(host.path(old).stat().st_rdev)
    lab.run("rm", old, host.path(old))
    host.remove(f"/sys/kernel/iommu_groups/{old.rpartition('/')[2]}")
    host.link(f"/sys/kernel/iommu_groups/{number}/devices/{address}", home)
    host.link(f"{home}/iommu_group", f"/sys/kernel/iommu_groups/{number}")
    for path in (f"/dev/vfio/{number}", host.path(f"/dev/vfio/{number}")):
        lab.run("mknod", path, "c", 1, minor)


def test_a_restarted_container_has_its_group_under_the_new_number(lab, host):
    apis = {"device-plugin": ("limited", VFIO[0], 40), "dra": ("claimed", VFIO[1], 41)}
    entries = [
        {"name": name, "api": api, "selectors": [{"pciAddresses": [address]}]}
        for api, (name, address, _) in apis.items()
    ]
    (config := lab.directory / "config.yaml").write_text(json.dumps({"pci": entries}))
    agent = lab.start_agent("--host-root", host.root, "--config", config)
    lab.apply(*class_and_template("claimed"))
    lab.wait_allocatable("devic.es/limited", 1)
    lab.run_pods(*(asking(api, name, name, command=UNTIL_TOLD) for api, (name, *_) in apis.items()))

    for name, address, number in apis.values():
        renumber(lab, host, address, number)
        lab.wait(lambda number=number: f"/dev/vfio/{number}" in str(lab.report()["resources"]))
        lab.shell(name, "touch /dev/shm/stop", check=False)
    for name, _, number in apis.values():
        lab.wait(lambda name=name: lab.get("pod", name)["status"]["containerStatuses"][0]["restartCount"])
        lab.wait_running(name)
        assert lab.shell(name, f": <>/dev/vfio/{number} && echo opened") == "opened"
    lab.delete_pods()
    lab.kubectl("delete", "resourceclaimtemplate/claimed", "deviceclass/claimed")
    agent.stop()


def give_real_files(lab, host, paths, first_minor):
    """Both the agent's host and the runtime need them. No driver has these numbers."""
    for minor, path in enumerate(paths, first_minor):
        host.path(path).unlink(missing_ok=True)
        lab.run("mkdir", "-p", os.path.dirname(path))
        for file in (path, host.path(path)):
            lab.run("mknod", file, "c", 60, minor)


def test_a_path_keeps_its_meaning_when_one_of_a_functions_files_goes(lab, host):
    files = sorted(f"/dev/infiniband/{file.name}" for file in host.path("/dev/infiniband").iterdir())
    give_real_files(lab, host, files, 0)
    # The scheduler may still see the last agent's slices, so these resources have names of their own.
    apis = {"device-plugin": "limited", "dra": "claimed-rdma"}
    entries = [
        {"name": name, "api": api, "selectors": [{"isRdma": True, "pfNames": [f"ens3f0#{number}"]}]}
        for number, (api, name) in enumerate(apis.items())
    ]
    (config := lab.directory / "config.yaml").write_text(json.dumps({"pci": entries}))
    agent = lab.start_agent("--host-root", host.root, "--config", config)
    lab.apply(*class_and_template("claimed-rdma"))
    lab.run_pods(*(asking(api, name, name, command=UNTIL_TOLD) for api, name in apis.items()))
    listing = "stat -c '%n %T' /dev/infiniband/*"
    before = {name: lab.shell(name, listing) for name in apis.values()}

    def status(name):
        return lab.get("pod", name)["status"]["containerStatuses"][0]

    verbs = ["/dev/infiniband/uverbs1", "/dev/infiniband/uverbs2"]
    for file in verbs:
        lab.run("rm", file, host.path(file))
    for name in apis.values():
        lab.shell(name, "touch /dev/shm/stop", check=False)
    for name in apis.values():
        lab.wait(
            lambda name=name: status(name)["state"].get("waiting", {}).get("reason", "").endswith("Error")
        )

    give_real_files(lab, host, verbs, files.index(verbs[0]))
    for name in apis.values():
        lab.wait(lambda name=name: "running" in status(name)["state"])
        assert lab.shell(name, listing) == before[name]
    lab.delete_pods()
    lab.kubectl("delete", "resourceclaimtemplate/claimed-rdma", "deviceclass/claimed-rdma")
    agent.stop()


def test_a_pod_that_asks_for_a_card_and_then_for_audio_gets_that_cards(lab, host):
    for bus, model, number in (("5e", "1eb8", 70), ("5f", "2204", 71)):
        pci_host.plug_function(host, f"0000:{bus}:00.0", f"10de:{model}", "vfio-pci", "030200", group=number)
        pci_host.plug_function(host, f"0000:{bus}:00.1", "10de:10f8", "vfio-pci", "040300", group=number)
    give_real_files(lab, host, ["/dev/vfio/70", "/dev/vfio/71"], 70)
    models = {"old": "1eb8", "new": "2204", "audio": "10f8"}
    entries = [{"name": name, "selectors": [{"devices": [model]}]} for name, model in models.items()]
    (config := lab.directory / "config.yaml").write_text(json.dumps({"pci": entries}))
    agent = lab.start_agent("--host-root", host.root, "--config", config)
    # The kubelet asks for one container's resources in no fixed order, but for its containers in turn.
    machine = pod("machine", {"devic.es/new": 1})
    (card,) = machine["spec"]["containers"]
    audio = card | {"name": "audio", "resources": {"limits": {"devic.es/audio": 1}}}
    machine["spec"]["containers"].append(audio)
    lab.run_pods(machine)
    assert lab.shell("machine", "echo $PCIDEVICE_DEVIC_ES_AUDIO", container="audio") == "0000:5f:00.1"
    lab.run_pods(pod("other", {"devic.es/old": 1}))
    lab.delete_pods()
    agent.stop()


def test_compat_takes_over_from_a_plugin_in_the_registry(lab, host):
    resource = "intel.com/dpdk"
    old = lab.start(
        sys.executable, "-m", "tests.old_sriov_plugin", resource, VFIO[0], env={"PYTHONPATH": str(REPO)}
    )
    lab.wait_allocatable(resource, 1)
    entry = {"resourceName": "dpdk", "selectors": {"drivers": ["vfio-pci"], "rootDevices": [pci_host.INTEL]}}
    (config := lab.directory / "config.json").write_text(json.dumps({"resourceList": [entry]}))
    own = "--host-root", host.root, "--state-dir", lab.directory / "compat", "--listen", "127.0.0.1:8080"
    lab.start(
        *HARDPOINT, "compat", "sriov", "--log-dir=sriovdp", "--log-level=10", f"--config-file={config}", *own
    )
    lab.wait(lambda: lab.report().get("resources", {}).get(resource, {}).get("leftTo"))
    lab.run_pods(pod("before", {resource: 1}))
    assert lab.shell("before", "echo $SERVED_BY") == "old"

    old.stop()
    lab.wait_allocatable(resource, 2)
    lab.run_pods(pod("after", {resource: 1}))
    assert json.loads(lab.shell("after", "echo $PCIDEVICE_INTEL_COM_DPDK_INFO")) == {
        VFIO[1]: {
            "generic": {"deviceID": VFIO[1]},
            "vfio": {"mount": "/dev/vfio/vfio", "dev-mount": group(host, VFIO[1])},
        }
    }
    lab.shell("after", f": <>{group(host, VFIO[1])}")
    assert lab.get("pod", "before")["status"]["containerStatuses"][0]["restartCount"] == 0
    # The kubelet deregisters the old plugin up to a second late, and by its resource's name.
    assert lab.metric("hardpoint_registrations_total", resource=resource) == 1
