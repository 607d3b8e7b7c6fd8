"""Names, filters, and the kubectl plugin's parsing. tests/cluster/test_kubectl.py has real kubectl."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from hardpoint import Device, Grant
from hardpoint.api.model import Hardware
from hardpoint.cli.kubectl import COMMANDS, command_first
from hardpoint.core.names import Name, name_of
from tests.fake_api import EVENTS, NODE, FakeApi
from tests.support import clean_environment, eventually, hardpoint, reported
from tests.usb import plug_usb

HASH = "244c4e" + "0" * 34
TTY, STICK = "devic.es/tty", "devic.es/stick"
CONFIG = """
devices:
  - {name: tty, groups: [{paths: [{path: /dev/ttyUSB*}]}]}
  - {name: stick, groups: [{usb: [{vendor: 1cf1, product: 30, nodes: [{kind: tty, mountPath: /dev/s}]}]}]}
  - {name: fuse, groups: [{count: 1000, paths: [{path: /dev/fuse}]}]}
"""
SONOFF = "/dev/ttyUSB0, ITead Sonoff Zigbee 3.0 at port 1-2"


def plug(host, port, ids, number, node, **strings):
    home = f"/sys/devices/pci0000:00/0000:00:14.0/usb1/{port}"
    for name, text in strings.items():
        host.write(f"{home}/{name}", text)
    return plug_usb(host, port, ids, number, nodes=[f"{node}/tty/{node}"])


@pytest.mark.parametrize(
    ("device", "name"),
    [
        (Device(HASH, Grant.of("/dev/fuse")), "/dev/fuse"),
        (Device(HASH, Grant.of(*(f"/dev/{each}" for each in "abcd"))), "/dev/a + /dev/b + /dev/c + ..."),
        (Device(HASH, hardware=(Hardware("usb", "1-2 001/003"),)), "USB device at port 1-2"),
        (Device("a", hardware=(Hardware("pci", "0000:3b:00.0"),)), "PCI function 0000:3b:00.0"),
        (
            Device("a", attributes={"interface": "ens1f0"}, hardware=(Hardware("pci", "0000:3b:00.0"),)),
            "ens1f0 at 0000:3b:00.0",
        ),
        (Device("slot-1"), "slot-1"),
        (Device(HASH), "a device with no known file (ID 244c4e000000)"),
    ],
)
def test_a_name_comes_from_the_grant_and_the_hardware(device, name):
    assert str(name_of(device)) == name


def test_a_message_gains_only_what_it_lacks():
    assert Name("/dev/a", "Stick").within("/dev/a is gone") == "/dev/a, Stick, is gone"
    assert Name("/dev/a").within("/dev/a is gone") == "/dev/a is gone"
    assert Name("/dev/a").within("no carrier") == "/dev/a: no carrier"


async def test_a_lost_stick_keeps_its_name_though_another_takes_its_file(
    host, kubelet, start_agent, tmp_path
):
    unplug = plug(host, "1-2", "1cf1:0030", 2, "ttyUSB0", manufacturer="ITead", product="Sonoff  Zigbee 3.0")
    with FakeApi(tmp_path) as api:
        agent = await start_agent(*api.flags, config=CONFIG)

        def names(resource):
            served = (reported(agent.port, "resources") or {}).get(resource, {})
            return [each["name"] for each in served.get("replicas", ())]

        def events():
            return {each["message"] for each in api.objects(EVENTS).values()}

        await kubelet.until_allocatable(STICK, 1)
        await kubelet.admit("zigbee", STICK)
        await eventually(lambda: names(STICK) == names(TTY) == [SONOFF] and reported(agent.port, "holds"))
        unplug()
        await eventually(lambda: f"{STICK}: {SONOFF}, is gone" in events())
        await eventually(lambda: any(f"{STICK}: 1 device unhealthy ({SONOFF})" in each for each in events()))
        plug(host, "1-3", "0403:6001", 3, "ttyUSB0", product="Bad\x1b[2J\nname")
        await eventually(lambda: names(TTY) == [r"/dev/ttyUSB0, Bad\x1b[2J name at port 1-3"])
        assert names(STICK) == [SONOFF]
        assert not re.search("[0-9a-f]{40}", " ".join(events()))

        api.proxied[NODE], (id,) = agent.port, kubelet.devices[TTY]
        access = "--kubeconfig", api.kubeconfig, "--agent-port", agent.port
        done = await asyncio.to_thread(hardpoint, "cordon", NODE, id[:12], *access)
        assert f"  {TTY}: {id[:12]}\n" in done.stdout, done.stderr


async def test_status_lists_and_filters_though_a_stick_never_says_its_name(
    host, kubelet, start_agent, tmp_path
):
    plug(host, "1-2", "1cf1:0030", 2, "ttyUSB0")
    os.mkfifo(host.path("/sys/devices/pci0000:00/0000:00:14.0/usb1/1-2/product"))  # a read of it hangs
    host.plug("/dev/fuse")
    agent = await start_agent(config=CONFIG)
    for resource in (STICK, "devic.es/fuse"):
        await kubelet.until(lambda resource=resource: kubelet.allocatable(resource))
        await kubelet.admit(resource.partition("/")[2], resource)
    here = "--host-root", host.root, "--config", tmp_path / "config.yaml", "--kubelet-root", kubelet.root
    here += (
        "--plugin-directory",
        kubelet.plugin_directory,
        "--state-dir",
        agent.state_dir,
        "--node-name",
        "n1",
    )

    async def status(*flags):
        done = await asyncio.to_thread(hardpoint, "status", *here, *flags)
        assert done.returncode == 0, done.stderr
        return done

    shown = await status("--resource", "Fuse,stick", "--resource", "ttys", "--node", "n1")
    rows = [re.split(r"  +", line) for line in shown.stdout.split("\n\n")[1].splitlines()[1:]]
    assert [[row[2], *row[4:]] for row in rows] == [
        ["/dev/fuse", "1", "default/fuse (app)", "healthy"],
        ["/dev/fuse", "999", "-", "healthy"],
        ["/dev/ttyUSB0, USB device 1cf1:0030 at port 1-2", "1", "default/stick (app)", "healthy"],
    ]
    assert "no node has the resource ttys; try tty" in shown.stderr
    (troubled,) = json.loads((await status("--trouble", "-o", "json")).stdout)["nodes"][0]["resources"]
    assert (troubled["name"], [each["condition"] for each in troubled["devices"]]) == (TTY, ["withheld"])
    assert (await status("-n", "other")).stdout == "No devices held in the namespace other.\n"


def run(program, *words):
    command = [Path(sys.executable).with_name(program), *words]
    return subprocess.run(command, env=clean_environment(), capture_output=True, text=True, check=False)


def test_the_plugins_help_leaves_out_a_nodes_flags_which_still_work(host):
    shown = run("kubectl-hardpoint", "suggest", "--help").stdout
    assert "--node " in shown and "--cdi-dir" not in shown and "in-cluster" not in shown
    assert run("kubectl-hardpoint", "suggest", "--host-root", str(host.root)).returncode == 0


def test_kubectls_flags_may_come_before_the_command():
    words = ["-n", "status", "--context=c", "-nx", "doctor", "--pod", "p"]
    assert command_first(words) == ["doctor", "-n", "status", "--context=c", "-nx", "--pod", "p"]
    listed = run("kubectl-hardpoint", "--help").stdout.partition("Commands:")[2]
    assert re.findall(r"^  (\w+)", listed, re.MULTILINE) == list(COMMANDS)
    refused = run("kubectl-hardpoint", "-n", "../x", "status")
    assert (refused.returncode, "is no namespace's name" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("words", "lines"),
    [
        (["-n", "x", "status", "--tro"], ["--trouble", ":4"]),
        (["doctor", "--output=j"], ["json", ":4"]),
        (["status", "--kubeconfig", ""], [":0"]),
        (["cordon", ""], [":4"]),  # there is no cluster to ask
    ],
)
def test_completion(words, lines):
    done = run("kubectl_complete-hardpoint", *words)
    assert ([each.partition("\t")[0] for each in done.stdout.splitlines()], done.stderr) == (lines, "")
