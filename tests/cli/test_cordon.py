"""`hardpoint cordon` and `uncordon`, with a real agent. tests/cluster/test_cordon.py has real pods."""

import asyncio
import json
import signal

import pytest

from hardpoint.testing import simulate
from tests.fake_api import EVENTS, NODE, NODES, FakeApi
from tests.support import eventually, hardpoint, metric, reported, warns
from tests.usb import plug_usb

TTY, STICK = "devic.es/tty", "devic.es/stick"
CONFIG = """
devices:
  - {name: tty, groups: [{count: 2, paths: [{path: /dev/ttyUSB*}]}]}
  - {name: stick, groups: [{usb: [{vendor: 0403, product: 6001, nodes: [{kind: tty, mountPath: /dev/s}]}]}]}
"""


class Laptop:
    def __init__(self, api, start_agent):
        self.api, self._start_agent, self.agent = api, start_agent, None

    async def start(self, config=CONFIG):
        self.agent = await self._start_agent(*self.api.flags, config=config)
        self.api.proxied[NODE] = self.agent.port
        await eventually(lambda: reported(self.agent.port, "resources"))
        await eventually(lambda: reported(self.agent.port, "unready") == [])

    async def __call__(self, command, *words, node=NODE, status=0):
        access = "--kubeconfig", self.api.kubeconfig, "--context", "fake", "--agent-port", self.agent.port
        done = await asyncio.to_thread(hardpoint, command, node, *words, *access)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done.stdout + done.stderr

    def count(self, resource, health="cordoned"):
        return metric(self.agent.port, "hardpoint_devices", resource=resource, health=health)

    def paths(self, resource, kind):
        replicas = reported(self.agent.port, "resources")[resource]["replicas"]
        return sorted(path for each in replicas if each["kind"] == kind for path in each["files"])

    @property
    def cordons(self):
        annotations = self.api.objects(NODES)[NODE]["metadata"].get("annotations", {})
        return {key: text for key, text in annotations.items() if key.startswith("cordon.hardpoint/")}

    def annotate(self, annotations):
        node = self.api.objects(NODES)[NODE]
        node["metadata"]["annotations"] |= annotations
        self.api.put(NODES, node)


@pytest.fixture
def laptop(tmp_path, start_agent):
    with FakeApi(tmp_path) as api:
        yield Laptop(api, start_agent)


def plug(host, minor, serial, number):
    return plug_usb(host, f"1-{minor + 1}", "0403:6001", number, serial, [f"ttyUSB{minor}/tty/ttyUSB{minor}"])


async def test_a_stick_is_repaired_under_its_cordon_with_no_alarm(host, kubelet, laptop, tmp_path):
    unplug = plug(host, 0, "A", 2)
    await laptop.start()
    said = await laptop("cordon", "/dev/ttyUSB0", "--reason", "new\nantenna")
    assert said.startswith("cordoned /dev/ttyUSB0 (USB device 0403:6001 with serial A) on node\n")
    assert (laptop.count(TTY), laptop.count(STICK)) == (2, 1)
    await laptop("cordon", "/dev/ttyUSB0")  # keeps the reason

    here = "--host-root", host.root, "--config", tmp_path / "config.yaml", "--kubelet-root", kubelet.root
    here += "--state-dir", laptop.agent.state_dir
    for command, *more in (
        ["scan"],
        *([each, "--plugin-directory", kubelet.plugin_directory] for each in ("status", "doctor")),
    ):
        done = await asyncio.to_thread(hardpoint, command, *here, *more)
        assert done.returncode == 0 and "cordoned" in done.stdout and r"new\nantenna" in done.stdout, done

    unplug()
    await eventually(lambda: "lost: " in json.dumps(reported(laptop.agent.port, "resources")))
    plug(host, 0, "B", 3)
    unplug = plug(host, 1, "A", 4)
    await eventually(
        lambda: laptop.paths(TTY, "cordoned") == laptop.paths(STICK, "cordoned") == ["/dev/ttyUSB1"]
    )
    await kubelet.until_allocatable(TTY, 2)

    unplug()
    await eventually(lambda: "lost: " in json.dumps(reported(laptop.agent.port, "resources")))
    assert "uncordoned /dev/ttyUSB0 (USB device 0403:6001 with serial A)" in await laptop(
        "uncordon", "/dev/ttyUSB0"
    )
    assert [laptop.count(TTY, each) for each in ("healthy", "cordoned", "unhealthy")] == [2, 0, 0]
    assert [event["message"] for event in laptop.api.objects(EVENTS).values()] == []
    assert not laptop.cordons
    await eventually(lambda: not (laptop.agent.state_dir / "cordons.json").exists())


async def test_cordons_outlast_a_spoilt_annotation_and_a_restart_without_the_api_server(
    host, kubelet, laptop
):
    unplug = [plug(host, minor, serial, minor + 2) for minor, serial in enumerate("ABC")]
    await laptop.start()
    await kubelet.until_allocatable(STICK, 3)
    await asyncio.gather(*(laptop("cordon", f"/dev/ttyUSB{minor}") for minor in (0, 1)))
    # A warning that lasts only until the next scan shows nowhere but in the log.
    assert "is not found" not in laptop.agent.log()
    first, _ = sorted(laptop.cordons, key=laptop.cordons.get)
    laptop.annotate({first: '{"device": "x", "hardware": [{"path": "x"}]}', "cordon.hardpoint/mine": "yes"})
    await eventually(
        lambda: warns(laptop.agent.port, "/dev/ttyUSB0 (USB device 0403:6001 with serial A) stays")
    )
    assert warns(laptop.agent.port, "cordon.hardpoint/mine is not valid, so it cordons nothing")

    await laptop.agent.stop(signal.SIGKILL)
    laptop.api.stop()
    unplug[1]()
    await laptop.start(CONFIG.replace("name: tty", "name: uart"))
    assert laptop.paths("devic.es/uart", "cordoned") == ["/dev/ttyUSB0"]
    assert warns(laptop.agent.port, "serial B) is not found, and stays cordoned")
    laptop.api.start()
    await eventually(lambda: warns(laptop.agent.port, "serial A) stays cordoned"))

    await laptop("uncordon", "/dev/ttyUSB0")
    await laptop("uncordon", "cordon.hardpoint/mine")
    await laptop.agent.stop()
    assert "cannot ask the agent" in await laptop("cordon", "/dev/ttyUSB2", status=1)
    await laptop("uncordon", "/dev/ttyUSB1")
    assert not laptop.cordons


async def test_a_lost_device_is_cordoned_and_its_holder_raises_no_alarm_after_a_restart(
    host, kubelet, laptop
):
    unplug = plug(host, 0, "A", 2)
    await laptop.start()
    await kubelet.until_allocatable(STICK, 1)
    await kubelet.admit("holder", STICK)
    # The kernel takes a stick's tty away before the stick itself, and a scan may come between the two.
    host.remove("/dev/ttyUSB0")
    await eventually(lambda: laptop.count(STICK, "unhealthy") and laptop.count(TTY, "unhealthy"))
    unplug()
    await eventually(lambda: json.dumps(reported(laptop.agent.port, "resources")).count("lost: ") == 2)
    assert "with serial A" in await laptop("cordon", "/dev/ttyUSB0")
    assert (laptop.count(STICK), laptop.count(STICK, "unhealthy")) == (1, 0)
    await laptop.agent.stop()
    await laptop.start()
    await eventually(lambda: laptop.count(STICK) == 1)
    assert laptop.count(STICK, "unhealthy") == 0


async def test_the_cordon_of_a_lost_file_follows_its_stick_and_not_its_path(host, kubelet, laptop):
    unplug = plug(host, 0, "A", 2)
    await laptop.start("devices: [{name: tty, path: /dev/ttyUSB*}]")
    await kubelet.until_allocatable(TTY, 1)
    host.remove("/dev/ttyUSB0")
    await kubelet.until_allocatable(TTY, 0)
    unplug()
    await laptop("cordon", "/dev/ttyUSB0")

    plug(host, 0, "B", 3)
    plug(host, 1, "A", 4)
    await eventually(lambda: laptop.paths(TTY, "cordoned") == ["/dev/ttyUSB1"])
    assert laptop.paths(TTY, "healthy") == ["/dev/ttyUSB0"]


async def test_a_holder_hears_of_its_lost_stick_only_once_the_cordon_is_lifted(host, kubelet, laptop):
    unplug = plug(host, 0, "A", 2)
    await laptop.start()
    await kubelet.until_allocatable(STICK, 1)
    await kubelet.admit("holder", STICK)
    await laptop("cordon", "/dev/ttyUSB0")
    unplug()
    await eventually(lambda: json.dumps(reported(laptop.agent.port, "resources")).count("lost: ") == 2)
    assert not laptop.api.objects(EVENTS)
    await laptop("uncordon", "/dev/ttyUSB0")
    await eventually(lambda: "DeviceLost" in {each["reason"] for each in laptop.api.objects(EVENTS).values()})


async def test_only_the_named_part_of_shared_hardware_is_cordoned(host, laptop):
    plug_usb(host, "1-1", "0403:6011", 2, "Q", [f"ttyUSB{n}/tty/ttyUSB{n}" for n in (0, 1)])
    for name in ("gpu0", "gpu1", "kfd"):
        host.plug(f"/dev/{name}")
    host.link("/dev/serial/by-id/quad-if01", "/dev/ttyUSB1")
    gpus = [
        {"name": each, "groups": [{"paths": [{"path": f"/dev/{each}"}, {"path": "/dev/kfd"}]}]}
        for each in ("gpu0", "gpu1")
    ]
    await laptop.start(CONFIG + "".join(f"  - {json.dumps(each)}\n" for each in gpus))
    ((id,),) = (each["ids"] for each in reported(laptop.agent.port, "resources")["devic.es/gpu0"]["replicas"])
    await laptop("cordon", id)
    await laptop("cordon", "/dev/serial/by-id/quad-if01")
    assert [laptop.count(f"devic.es/{each}") for each in ("gpu0", "gpu1", "tty")] == [1, 0, 2]
    await eventually(lambda: laptop.paths(TTY, "cordoned") == ["/dev/ttyUSB1"])


async def test_a_port_has_three_names_and_a_wrong_one_gets_the_near_matches(host, laptop):
    simulate(host.root, "onload")
    await laptop.start("onload: {mode: multus}")
    ((resource, served),) = reported(laptop.agent.port, "resources").items()
    address = served["replicas"][0]["ids"][0]
    assert f"PCI function {address}" in await laptop("cordon", "ens1f0")
    await laptop("cordon", address.upper().removeprefix("0000:"))
    assert (len(laptop.cordons), laptop.count(resource), laptop.count(resource, "healthy")) == (1, 1, 1)

    assert "node has no device ens1f9. Near matches: ens1f" in await laptop("cordon", "ens1f9", status=1)
    assert "is a resource; name one device. It has ens1f0, " in await laptop("cordon", resource, status=1)
    assert "Near matches: ens1f0\n" in await laptop("uncordon", "ens1f9", status=1)
    assert "there is no Node other" in await laptop("cordon", "ens1f0", node="other", status=1)
    assert "256 characters" in await laptop("cordon", "ens1f0", "--reason", "x" * 257, status=2)
    assert "is not cordoned" in await laptop("uncordon", "ens1f1")
    await laptop("uncordon", "ens1f0")
    assert laptop.count(resource) == 0
