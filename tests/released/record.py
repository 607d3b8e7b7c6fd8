"""Writes what this checkout promises, at a release: `pytest tests/released/record.py`, as root.

The files go to a directory named for the version in pyproject.toml, and are never recorded again.
"""

import asyncio
import json
import re
import shutil
import sys
import tomllib

import pytest

from tests import nri_runtime
from tests.cluster.ports_rig import SET_UP, rigged
from tests.container_runtime import FakeRuntime
from tests.dra_kubelet import DraKubelet, cdi_devices, claim, result, until_published
from tests.fake_api import CLAIMS, NODE, NODES, FakeApi
from tests.released import stored
from tests.released.commands import commands
from tests.released.hardware import CONFIGS, full_host, scan
from tests.released.metrics import agent_metrics, webhook_metrics
from tests.support import REPO, eventually, hardpoint, metric, reported

VERSION = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["version"]
INTO = REPO / "tests/released" / VERSION
NITRO = "aws.ec2.nitro/nitro_enclaves"
BADGE = "example.com/badge"


@pytest.fixture
async def kubelet(short_path):
    INTO.mkdir(exist_ok=True)
    async with DraKubelet(short_path) as running:
        yield running


@pytest.fixture
def api(tmp_path):
    with FakeApi(tmp_path) as running:
        yield running


def write_json(name, content):
    (INTO / name).write_text(json.dumps(content, indent=1) + "\n")


def write_lines(name, lines):
    (INTO / name).write_text("".join(f"{line}\n" for line in lines))


async def test_interfaces(kubelet, tmp_path):
    write_lines("commands.txt", commands())
    write_lines("webhook-metrics.txt", webhook_metrics(tmp_path))
    await kubelet.stop()
    write_lines("agent-metrics.txt", await agent_metrics(kubelet.root))
    for name in CONFIGS:
        write_json(f"scan-{name}.json", scan(full_host(tmp_path / name), name))


def test_the_manuals_examples(kubelet):
    examples = {}
    for page in [REPO / "README.md", *sorted((REPO / "docs").rglob("*.md"))]:
        pattern = r"^```(?:yaml\n(?=# (?:config|values)\.yaml)|python\n)(.*?)^```"
        for number, block in enumerate(re.findall(pattern, page.read_text(), re.MULTILINE | re.DOTALL)):
            examples[f"{page.relative_to(REPO)} {number}"] = block
    write_json("examples.json", examples)


async def test_what_a_busy_node_stores(host, kubelet, api, start_agent, tmp_path):
    _, replug = stored.busy_host(host.root)
    agent = await start_agent(*api.flags, config=stored.CONFIG)
    api.proxied[NODE] = agent.port
    for pod in stored.HOLDERS:
        await kubelet.until(lambda pod=pod: kubelet.allocatable(f"devic.es/{pod}"))
        await kubelet.admit(pod, f"devic.es/{pod}")
        await eventually(lambda pod=pod: metric(agent.port, "hardpoint_device_held", pod=pod))
    replug()
    await eventually(lambda: "/dev/ttyUSB5" in json.dumps(reported(agent.port, "resources")))
    access = "--kubeconfig", api.kubeconfig, "--agent-port", agent.port
    for devices in stored.CORDONED.values():
        for device in devices:
            done = await asyncio.to_thread(hardpoint, "cordon", NODE, device, "--reason", "repairs", *access)
            assert done.returncode == 0, done.stderr
    await agent.stop()
    for name in ("hardware.json", "cordons.json", "baselines.json"):
        shutil.copy(agent.state_dir / name, INTO)
    last_config = (agent.state_dir / "last-config.json").read_text()
    (INTO / "last-config.json").write_text(last_config.replace(str(tmp_path), "/etc/hardpoint"))
    annotations = api.objects(NODES)[NODE]["metadata"]["annotations"]
    write_json("node.json", {"pods": kubelet.pods, "inodes": stored.inodes(host), "annotations": annotations})


def reserve(api, name):
    """For a pod of the claim's name."""
    allocated = api.objects(CLAIMS)[name]
    allocated["status"]["reservedFor"] = [{"resource": "pods", "name": name, "uid": f"uid-{name}"}]
    api.put(CLAIMS, allocated)


async def test_claims_that_use_every_field(host, kubelet, api, start_agent):
    full_host(host.root)
    agent = await start_agent(*api.flags, config=CONFIGS["dra"])
    await kubelet.register()
    sticks = await until_published(api, 2, "devic.es/stick")
    (stick,) = (id for id, attributes in sticks.items() if attributes.get("usbSerial") == "A50285BI")
    cpus = [result(f"{NITRO}_cpus", f"nitro_enclaves_cpus_{number}", "cpus") for number in (0, 1)]
    claim(api, "enclave", result(NITRO, "nitro_enclaves_0", shareID="share"), *cpus)
    claim(api, "stick", result("devic.es/stick", stick))
    claim(api, "admin", result(NITRO, "nitro_enclaves_1", adminAccess=True))
    claim(api, "refused", result(NITRO, "no-such-slot"))
    reserve(api, "stick")
    outcomes = await kubelet.prepare("enclave", "stick", "admin", "refused")
    assert [bool(outcome.error) for outcome in outcomes] == [False, False, False, True]
    shutil.copy(agent.state_dir / "claims.json", INTO)
    write_json("claims-cdi.json", cdi_devices(agent.cdi_dir))


async def test_an_attached_claim(kubelet, api, start_agent, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # so that the record names no directory of this run
    runtime, nri = FakeRuntime(kubelet.root / "cri.sock"), nri_runtime.FakeNri(kubelet.root / "nri.sock")
    await runtime.listener.bind()
    await nri.start()
    command = sys.executable, REPO / "tests/attach/badges.py"
    agent = await start_agent(*api.flags, config="{api: dra, badges: {directory: .}}", command=command)
    await kubelet.register()
    await eventually(nri.connected.is_set)
    opaque = {"driver": "dra.hardpoint", "parameters": {"title": "Dr"}}
    claim(api, "badge", result(BADGE, "a"), config=[{"source": "FromClaim", "opaque": opaque}])
    reserve(api, "badge")
    await kubelet.prepare("badge")
    assert await nri.event(nri_runtime.RUN, nri_runtime.pod("sandbox", "badge", "/proc/self/ns/uts")) == ""
    for name in ("claims.json", "attachments.json"):
        shutil.copy(agent.state_dir / name, INTO / f"badge-{name}")
    nri.stop()
    runtime.listener.close()


async def test_a_port_in_a_pod(host, kubelet, start_agent):
    async with rigged(host, kubelet, start_agent) as rig:
        await rig.configure(*SET_UP, "route add 2001:db8:9::/48 via 2001:db8:f::2 metric 7")
        ipam = "{type: static, addresses: [{address: 192.0.2.7/24, gateway: 192.0.2.254}]}"
        network = f"{{name: feed0, mtu: 1400, ipam: {ipam}, routes: [{{dst: 239.0.0.0/8}}]}}"
        await rig.start(f"network: {network}", flags=("--cni-bin-dir", "/usr/lib/cni"))
        rig.schedule("port", "")
        await rig.start_container()
        shutil.copy(rig.state_file, INTO)
