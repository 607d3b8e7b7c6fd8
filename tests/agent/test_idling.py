"""An idle agent sleeps, and uses a timer for whatever the kernel would not wake it for."""

import asyncio
import math
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from hardpoint import Host
from hardpoint._util.kernel_events import Uevents
from hardpoint._util.watching import Watcher
from hardpoint.agent.context import Context
from hardpoint.core.allocations import Holder
from hardpoint.core.events import KubeletAsked, PodList
from hardpoint.core.grants import ContainerRequest, grant_to_container
from hardpoint.linux import usb_devices
from hardpoint.linux.host import questions_of, uptime, watch_set_for
from hardpoint.linux.polling import watch_set_after_scan
from hardpoint.linux.sysfs import link_in, names_in, text_in
from hardpoint.providers.files import DeviceFiles
from hardpoint.testing import simulate
from tests.support import HARDPOINT, eventually, load, reported
from tests.usb import plug_usb

WIDGET = "devic.es/widget"
CONFIG = "devices: [{name: widget, path: /dev/w*}]"


async def until_asleep(agent):
    """For far longer than its rescan interval."""
    last = [None, 0]

    def asleep():
        status = Path(f"/proc/{agent.process.pid}/status").read_text()
        if (wakeups := re.search(r"\nvoluntary_ctxt_switches:\s*(\d+)", status)[1]) != last[0]:
            last[:] = wakeups, time.monotonic()
        return time.monotonic() - last[1] > 1.5

    await eventually(asleep, 60)


@pytest.mark.skipif(
    Path("/proc/self/uid_map").read_text().split()[-1] != "4294967295"
    or not os.major(os.stat("/tmp").st_dev),
    reason="in a user namespace, or on a file system with no disk, the agent has to poll",
)
async def test_it_sleeps_and_still_hears_of_a_plug_a_holder_and_the_kubelet(host, kubelet, start_agent):
    agent = await start_agent("--rescan-interval", "0.1", config=CONFIG)
    await until_asleep(agent)
    host.plug("/dev/w0")
    await kubelet.until_allocatable(WIDGET, 1)
    await kubelet.admit("one", WIDGET)
    await eventually(lambda: reported(agent.port, "holds"))
    kubelet.delete("one")
    await eventually(lambda: not reported(agent.port, "holds"))
    await until_asleep(agent)
    await kubelet.stop()
    await eventually(lambda: not reported(agent.port, "holdsKnown"))


async def test_a_link_that_is_removed_is_put_back_with_no_timer(host, kubelet, start_agent):
    plug_usb(host, "1-1", "0403:6001", 5, "A", ["ttyUSB0/tty/ttyUSB0"])
    agent = await start_agent(
        "--rescan-interval", "3600", config="devices: [{name: stick, usb: '0403:6001'}]"
    )
    await kubelet.until_allocatable("devic.es/stick", 1)
    link = await eventually(lambda: next(agent.state_dir.glob("links/*/*"), None))
    for _ in range(2):
        link.unlink()
        await eventually(link.is_symlink)


@pytest.mark.parametrize(
    ("path", "silent"),
    [
        ("/dev/null", False),
        ("/dev/absent", False),
        ("/sys/bus/absent/devices", False),
        ("/sys/class/mem/null/dev", False),
        ("/sys/module/absent", False),
        ("/sys/class/net/lo", True),  # its uevents stay in the node's network namespace
        ("/sys/devices/system/cpu/online", True),
        ("/sys/class/firmware/timeout", os.path.exists("/sys/class/firmware/timeout")),
        ("/proc/devices", True),
        (__file__, True),
    ],
)
def test_what_the_kernel_announces(path, silent):
    (host := Host()).exists(path)
    watch_set = watch_set_after_scan(host)
    assert (watch_set.needs_polling, watch_set.uevents) == (silent, path.startswith("/sys/"))


def test_a_copy_of_sysfs_makes_no_uevents(tmp_path):
    (host := Host(simulate(tmp_path, "usb").root)).listdir("/sys/bus/usb/devices")
    assert watch_set_after_scan(host).needs_polling


async def test_with_no_uevents_the_timer_stands_in(monkeypatch):
    def refuse(self):
        raise PermissionError(1, "no")

    monkeypatch.setattr(Uevents, "__init__", refuse)
    (files := Host()).exists("/dev/null")
    (drivers := Host()).exists("/sys/module/absent")
    with Watcher().subscribe(asyncio.Event().set) as watching:
        watching.follow(watch_set_after_scan(files))
        assert watching.timeout(10) == math.inf
        watching.follow(watch_set_after_scan(drivers))
        assert watching.timeout(10) == 10


@pytest.mark.skipif(
    subprocess.run(["sh", "-c", "unshare -m true"], capture_output=True, check=False).returncode != 0
    or not os.major(os.stat("/tmp").st_dev),
    reason="needs a mount namespace, and a file system with a disk",
)
async def test_each_of_two_mounts_in_a_row_is_heard(host, kubelet, start_agent):
    host.plug("/dev/a b/w0")
    agent = await start_agent(
        "--rescan-interval",
        "3600",
        config=CONFIG.replace("/dev/", "/dev/a b/"),
        command=("unshare", "-m", "--propagation", "private", *HARDPOINT, "agent"),
    )
    await kubelet.until_allocatable(WIDGET, 1)
    for count in (2, 3):
        for number in range(count):
            host.plug(f"/{count}/w{number}")
        await asyncio.sleep(0.7)  # past the second scan that follows a change, and within the pause
        mount = "mount", "--bind", host.path(f"/{count}"), host.path("/dev/a b")
        await asyncio.to_thread(subprocess.check_call, ["nsenter", "-m", f"-t{agent.process.pid}", *mount])
        await kubelet.until_allocatable(WIDGET, count)


@pytest.mark.parametrize("plugged_meanwhile", [False, True])
async def test_a_new_name_in_a_watched_directory_needs_a_second_reading_only_after_an_event(
    host, plugged_meanwhile
):
    def watch_set(name):
        (seen := Host(host.root)).exists(f"/dev/{name}")
        return watch_set_after_scan(seen)

    host.plug("/dev/w0")
    watcher, heard = Watcher(), asyncio.Event()
    with watcher.subscribe(heard.set) as other, watcher.subscribe(asyncio.Event().set) as reader:
        other.follow(watch_set("w1"))
        reader.follow(watch_set("w0"))
        reader.begin_reading()
        read = watch_set("w1")
        read.directories = {str(host.path("/dev")): {"w1"}}  # Other tests make events in those above it.
        if plugged_meanwhile:
            host.plug("/dev/w1")
            await heard.wait()
        assert reader.follow(read) == plugged_meanwhile


def test_only_a_mount_on_the_way_matters(host):
    (seen := Host(host.root)).glob("/dev/w*")
    watch_set = watch_set_after_scan(seen)
    on_the_way = [host.path("/dev/w0"), host.path("/dev"), host.path("/"), host.path("/").parent]
    assert all(watch_set.leads_through(str(each)) for each in on_the_way)
    assert not watch_set.leads_through(str(host.path("/var/lib/kubelet/pods/1/volumes/token")))


@pytest.mark.parametrize("root", ["absent", "link"])
def test_a_root_that_is_absent_or_a_link_is_polled(host, tmp_path, root):
    (tmp_path / "link").symlink_to(host.root)
    (seen := Host(tmp_path / root)).exists("/absent")
    assert watch_set_after_scan(seen).needs_polling


@pytest.mark.parametrize(
    "read",
    [
        lambda host: names_in(host, "/sys/class/net"),
        lambda host: link_in(host, "/sys/class/net", "lo"),
        lambda host: text_in(host, "/sys/class/net/lo", "mtu"),
        lambda host: host.maintenance("work"),
    ],
)
def test_what_a_scan_reads_past_its_host_is_polled(tmp_path, read):
    (tmp_path / "work.lock").touch()
    read(host := Host("/", tmp_path))
    assert watch_set_after_scan(host).needs_polling


def test_a_scan_that_shares_anothers_usb_listing_is_repeated_whole(host, monkeypatch):
    monkeypatch.setattr("hardpoint.linux.usb._LISTING_SECONDS", 3600)
    simulate(host.root, "usb")
    first, second = Host(host.root), Host(host.root)
    assert usb_devices(first) == usb_devices(first) == usb_devices(second)
    assert [questions_of(each).are_repeatable for each in (first, second)] == [True, False]


def test_a_socket_behind_a_link_is_followed(tmp_path):
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins/kubelet.sock").symlink_to("../real.sock")
    assert watch_set_for([str(tmp_path / "plugins")]).leads_through(str(tmp_path / "real.sock"))
    assert watch_set_for([f"/proc/self/root{tmp_path}"]).needs_polling


@pytest.fixture
async def scanning(host, tmp_path, monkeypatch):
    """An agent's sources with two entries, at rest. Gives its core, and the entries scanned since."""
    host.plug("/dev/w0")
    host.plug("/dev/other")
    places = {"hostRoot": str(host.root), "stateDir": str(tmp_path / "state"), "rescanInterval": 3600}
    config = load("devices: [{name: widget, path: /dev/w*}, {name: other, path: /dev/other}]", **places)
    providers = {key: provider for key, provider in config.providers.items() if key.startswith("devices/")}
    scans, scan = [], DeviceFiles.scan
    monkeypatch.setattr(DeviceFiles, "scan", lambda *args: scans.append(args[0].name) or scan(*args))
    monkeypatch.setattr("hardpoint.sources.host_watch.SETTLE_SECONDS", 3600)
    context = Context(config.options)
    context.sources.scans.configure(providers)
    await eventually(lambda: len(scans) == 4)  # Each scans once more, with its watches in place.
    context.core.send(KubeletAsked(uptime(), "kubelet", PodList(frozenset()), None))
    await eventually(lambda: len(scans) == 6)
    scans.clear()
    yield context.core, scans
    context.sources.scans.configure({})


async def test_a_grant_rescans_nothing_and_its_release_only_its_own_entry(scanning):
    core, scans = scanning
    (id,) = core.snapshot.value.offers[WIDGET].devices
    granted, _ = grant_to_container(core.state, core.snapshot.value, ContainerRequest(WIDGET, [id]), uptime())
    core.send(granted)
    holder = Holder(WIDGET, id, "device-plugin", "default", "pod", "app")
    core.send(KubeletAsked(uptime(), "kubelet", PodList(frozenset({("default", "pod")}), [holder]), None))
    assert core.snapshot.value.holders == (holder,)
    for later in (0, 10):
        core.send(KubeletAsked(uptime() + later, "kubelet", PodList(frozenset()), None))
    assert not core.snapshot.value.holders
    assert await eventually(lambda: scans) == ["widget"]
