"""The real agent, while the host floods it with events, hangs its reads and starves it."""

import asyncio
import contextlib
import errno
import os
import resource
import sys
from pathlib import Path

import pytest
from asyncinotify import Inotify

from hardpoint._util.watch_set import WatchSet
from hardpoint._util.watching import Watcher
from hardpoint.testing import AdmissionError, simulate
from tests.soak.support import WIDGET, WIDGETS, Usage, frozen
from tests.support import eventually, metric, warns

NITRO = "aws.ec2.nitro/nitro_enclaves"
ENCLAVE = "sgx.intel.com/enclave"
EVENTS_ONLY = ("--rescan-interval", "3600")


def overflow_inotify(*files):
    """In turns, since the kernel merges an event with an equal one before it."""
    for number in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 1):
        os.utime(files[number % 2])


async def test_bursts_of_plug_events(soak, kubelet, start_agent, widgets):
    agent = await start_agent(*EVENTS_ONLY, config=WIDGETS)
    await kubelet.until_allocatable(WIDGET, 4)
    for devices in soak.pick([100], [8, 100, 1000] * 3):
        for event in range(soak.pick(2000, 10_000)):
            widgets.toggle(soak.random.randrange(devices))
            if event % 100 == 0:
                await asyncio.sleep(0)  # lets the kubelet read
        await soak.calm(widgets.are_advertised)
        await widgets.change_holders()
    assert kubelet.registrations == [WIDGET]
    soak.figures = [str(Usage.of(agent.process.pid))]


async def test_thousands_of_devices_arrive_and_leave_at_once(soak, kubelet, start_agent, widgets):
    """One scan of that many takes much of a second, so recovery has no deadline here."""
    agent = await start_agent(*EVENTS_ONLY, "--scan-timeout", "60", config=WIDGETS)
    await kubelet.until_allocatable(WIDGET, 4)
    for _ in ("arrive", "leave"):
        for number in range(4, soak.pick(1000, 10_000)):
            widgets.toggle(number)
        await eventually(widgets.are_advertised, timeout=60)
        await widgets.change_holders()
    assert kubelet.registrations == [WIDGET]
    soak.figures = [str(Usage.of(agent.process.pid))]


async def test_a_frozen_agent_catches_up(soak, host, kubelet, start_agent, widgets):
    agent = await start_agent(*EVENTS_ONLY, config=WIDGETS)
    await kubelet.until_allocatable(WIDGET, 4)
    for _ in range(soak.pick(1, 10)):
        with frozen(agent):
            overflow_inotify(host.path("/dev/widget0"), host.path("/dev/widget1"))
            widgets.toggle(soak.random.randrange(2, 8))
            await kubelet.restart()
        await soak.calm(widgets.are_advertised)
        await widgets.change_holders()


def watch_set(*entries):
    looked_at = WatchSet()
    for entry in entries:
        looked_at.note(str(entry.parent), entry.name)
    return looked_at


async def test_an_event_lost_in_an_overflow_still_wakes(tmp_path):
    woken, noise = asyncio.Event(), [tmp_path / "a", tmp_path / "b"]
    for file in noise:
        file.touch()
    with Watcher().subscribe(woken.set) as watching:
        watching.follow(watch_set(tmp_path / "wanted"))
        overflow_inotify(*noise)
        (tmp_path / "wanted").touch()
        assert await eventually(woken.is_set)


async def test_a_reader_that_dies_wakes_its_subscribers_and_is_replaced(tmp_path, monkeypatch):
    async def fail(_):
        raise OSError(errno.EIO, "the read failed")

    woken, wanted = asyncio.Event(), watch_set(tmp_path / "wanted")
    with Watcher().subscribe(woken.set) as subscription:
        with monkeypatch.context() as patch:
            patch.setattr(Inotify, "get", fail)
            subscription.follow(wanted)
            await eventually(woken.is_set)
        assert subscription.timeout(10) < 1
        await eventually(lambda: subscription.follow(wanted) and not subscription.lacks_watches)
        woken.clear()
        (tmp_path / "wanted").touch()
        await eventually(woken.is_set)


async def test_one_directory_under_two_paths_is_watched_for_both_and_settles(tmp_path):
    """As the state directory is, in a pod that also mounts the host's root."""
    (tmp_path / "alias").symlink_to(".")
    woken, both = asyncio.Event(), watch_set(tmp_path / "a", tmp_path / "alias/b")
    with Watcher().subscribe(woken.set) as watching:
        assert [watching.follow(both), watching.follow(both)] == [True, False]
        (tmp_path / "a").touch()
        assert await eventually(woken.is_set)


@contextlib.contextmanager
def hanging(host, path):
    """Reads of this file block, as in a wedged driver."""
    file, aside = host.path(path), host.path("/aside")
    os.link(file, aside)
    host.plug("/pipe")
    writer = os.open(host.path("/pipe"), os.O_RDWR)
    host.path("/pipe").rename(file)
    try:
        yield
    finally:
        aside.rename(file)
        os.close(writer)


EPC_SIZE = "/sys/devices/system/node/node0/x86/sgx_total_bytes"


async def test_a_read_that_hangs_costs_one_thread_and_only_its_own_provider(
    soak, host, kubelet, start_agent, widgets
):
    simulate(host.root, "sgx")
    agent = await start_agent("--rescan-interval", "0.05", "--scan-timeout", "1", config=WIDGETS)
    await kubelet.until(lambda: kubelet.allocatable(ENCLAVE) and widgets.are_advertised())
    for _ in range(soak.pick(1, 10)):
        with hanging(host, EPC_SIZE):
            await kubelet.until_allocatable(ENCLAVE, 0)
            with pytest.raises(AdmissionError, match="has not finished"):
                await kubelet.allocate(ENCLAVE, ["sgx-enclave-0"])
            for _ in range(5):
                widgets.toggle(soak.random.randrange(8))  # in /dev, which the hung provider watches too
                await soak.calm(widgets.are_advertised)
                await widgets.change_holders()
            await eventually(lambda: Usage.of(agent.process.pid).threads == 2)
        await soak.calm(lambda: kubelet.allocatable(ENCLAVE) == 110)
    with hanging(host, EPC_SIZE):
        await kubelet.until_allocatable(ENCLAVE, 0)
        assert await agent.stop() == 0


async def test_new_settings_apply_while_a_read_hangs(host, kubelet, start_agent, tmp_path):
    simulate(host.root, "nitro")
    with hanging(host, "/sys/module/nitro_enclaves/parameters/ne_cpus"):
        agent = await start_agent("--scan-timeout", "1", config="nitro: {advertiseCpus: true}")
        await eventually(lambda: metric(agent.port, "hardpoint_warnings"))  # the scan has timed out
        host.remove("/sys/module/nitro_enclaves")  # the read that began goes on hanging
        (tmp_path / "config.yaml").write_text("nitro: {maxEnclaves: 2}")
        await kubelet.until_allocatable(NITRO, 2)
        host.directory("/sys/module/nitro_enclaves/parameters")


FAULTY = "example.com/faulty"
MISTAKES = [
    'raise RuntimeError("boom\\nforged line")',
    "sys.exit(3)",
    "raise KeyboardInterrupt",
    "raise asyncio.CancelledError",
    "next(iter(()))",
    "return None",
    "return Scan(node=NodeFacts(labels=None))",
    "return Scan([Resource(NAME, None)])",
    'return Scan([Resource(NAME, [Device("a")], replaces=None)])',
    'return Scan([Resource(NAME, [Device("a", Grant(nodes=("/dev/a",)))])])',
    'return Scan([Resource(NAME, [Device("a", Grant(env={"A": 1}))])])',
    'return Scan([Resource(NAME, [Device("a", attributes={"a": object()})])])',
    'return Scan([Resource(NAME, [Device("a", problem="\\udcff")])])',
    'return Scan([Resource(NAME, [Device("a", numa_node=2**70)])])',
]
FAULTY_AGENT = f"""
import asyncio, sys, threading
from hardpoint import *
from hardpoint.providers.files import DeviceFiles

NAME = {FAULTY!r}

class Faulty(Provider, frozen=True):
    def scan(self, host, held):
        if mistake := host.read("/mistake"):
            exec(f"def scan(): {{mistake}}", globals())
            return scan()
        labels = {{"example.com/fine": "yes", "example.com/spaced": "not a label"}}
        return Scan([Resource(NAME, [Device("a")])], NodeFacts(labels=labels))

run(faulty=Faulty, devices=DeviceFiles)
"""


async def test_a_providers_mistakes_cost_only_its_own_devices(soak, host, kubelet, start_agent, widgets):
    agent = await start_agent(*EVENTS_ONLY, config=WIDGETS, command=[sys.executable, "-c", FAULTY_AGENT])
    await kubelet.until(lambda: kubelet.allocatable(FAULTY) and widgets.are_advertised())
    for mistake in MISTAKES * soak.pick(1, 10):
        print(mistake)
        host.write("/mistake", mistake)
        widgets.toggle(soak.random.randrange(8))
        await soak.calm(lambda: kubelet.devices[FAULTY] == {"a": False} and widgets.are_advertised())
        with pytest.raises(AdmissionError, match="the faulty scan failed"):
            await kubelet.allocate(FAULTY, ["a"])
        await widgets.change_holders()
        host.remove("/mistake")
        await soak.calm(lambda: kubelet.allocatable(FAULTY))
    assert sorted(kubelet.registrations) == [WIDGET, FAULTY]
    assert "\nforged" not in agent.log()
    await eventually(lambda: warns(agent.port, "example.com/spaced=not a label is left off the Node"))


# Root is exempt from RLIMIT_NPROC, so a pod's limit on processes is acted out.
THREADLESS_AGENT = """
import os, threading
from hardpoint.cli import main

def start(thread, really=threading.Thread.start):
    if os.path.exists(os.environ["HARDPOINT_HOST_ROOT"] + "/no-threads"):
        raise RuntimeError("can't start new thread")
    really(thread)

threading.Thread.start = start
main()
"""


async def test_running_out_of_threads_passes(soak, host, kubelet, start_agent, widgets):
    command = [sys.executable, "-c", THREADLESS_AGENT, "agent"]
    agent = await start_agent(*EVENTS_ONLY, config=WIDGETS, command=command)
    await eventually(lambda: widgets.are_advertised() and "/dev/widget0" in agent.log())  # a thread logs it
    host.write("/no-threads", "")
    widgets.toggle(0)
    await kubelet.until_allocatable(WIDGET, 0)
    host.remove("/no-threads")
    await soak.calm(widgets.are_advertised)


async def test_running_out_of_descriptors_passes(soak, kubelet, start_agent, widgets):
    agent = await start_agent(*EVENTS_ONLY, config=WIDGETS)
    await kubelet.until_allocatable(WIDGET, 4)
    usual = resource.prlimit(agent.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(agent.process.pid, resource.RLIMIT_NOFILE, (3, usual[1]))
    widgets.toggle(0)
    await kubelet.restart()
    await eventually(lambda: agent.log().count("Too many open files") >= 2)
    resource.prlimit(agent.process.pid, resource.RLIMIT_NOFILE, usual)
    await soak.calm(widgets.are_advertised)
    await widgets.change_holders()
