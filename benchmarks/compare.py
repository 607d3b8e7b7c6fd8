"""hardpoint beside generic-device-plugin: one config, one kubelet stand-in, samples taken in turns."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import statistics
from collections import defaultdict

import grpc

from benchmarks.measuring import (
    SETTLE_SECONDS,
    cpu_seconds,
    print_table,
    resident_mib,
    rounded,
    scratch,
    timed,
)
from hardpoint.clients.proto.deviceplugin_pb2 import AllocateRequest
from hardpoint.testing import AgentProcess, Kubelet, SimulatedHost
from tests.support import HARDPOINT, MALLOC, free_port, http_get

DEVICES = 110
RESOURCE = "devic.es/widget"
PEER_POLL_SECONDS = 5
ALLOCATIONS = 1000
_TURN = 20  # short, so that both programs meet the same moods of the machine

PLUG = "Device plugged in, to the kubelet told (ms)"
RESTART = "Kubelet restarted, to serving again (ms)"
ALLOCATE = "Allocate (ms)"
MEMORY = "Resident memory after 1,000 allocations (MiB)"
SCRAPED = "The same, once /metrics has been scraped (MiB)"
START = "Process start, to first list (ms)"
IDLE = "Idle CPU (% of a core)"
FIGURES = (PLUG, RESTART, ALLOCATE, MEMORY, SCRAPED, START, IDLE)


class Contestant:
    """The Go plugin has no host root, so both read stand-in files by their real paths."""

    def __init__(self, command, directory):
        self.command = command
        self.samples = defaultdict(list)
        self.kubelet = Kubelet(directory)
        self.files = [directory / "dev" / f"widget{number}" for number in range(DEVICES)]
        self.files[0].parent.mkdir()
        for file in self.files:
            os.mkfifo(file)
        self.config = directory / "config.yaml"
        groups = [{"paths": [{"path": f"{directory}/dev/widget*"}]}]
        self.config.write_text(json.dumps({"devices": [{"name": "widget", "groups": groups}]}))

    @contextlib.asynccontextmanager
    async def running(self):
        self.port = free_port()
        flags = ["--config", self.config, "--plugin-directory", self.kubelet.plugin_directory]
        flags += ["--listen", f"127.0.0.1:{self.port}", "--domain", "devic.es"]
        async with contextlib.AsyncExitStack() as stack:
            with timed(self.samples[START]):
                agent = AgentProcess(
                    SimulatedHost("/"), self.kubelet, *flags, command=self.command, env=MALLOC
                )
                await stack.enter_async_context(agent)
                await self.kubelet.until_allocatable(RESOURCE, DEVICES)
            self.pid = agent.process.pid
            yield
        await self.kubelet.until_allocatable(RESOURCE, 0)

    @contextlib.contextmanager
    def allocating(self):
        """Through grpcio, whose core is C. Requests are ready as bytes, and answers are left as bytes."""
        (socket,) = (
            each
            for each in self.kubelet.plugin_directory.iterdir()
            if each.is_socket() and each.name != "kubelet.sock"
        )
        requests = itertools.cycle(
            AllocateRequest(container_requests=[{"devices_ids": [id]}]).SerializeToString()
            for id in self.kubelet.devices[RESOURCE]
        )
        with grpc.insecure_channel(f"unix:{socket}", [("grpc.default_authority", "localhost")]) as channel:
            call = channel.unary_unary("/v1beta1.DevicePlugin/Allocate")

            def allocate(count):
                for request in itertools.islice(requests, count):
                    with timed(self.samples[ALLOCATE]):
                        call(request)

            yield allocate

    async def plug(self, pause):
        self.files[-1].unlink()
        await self.kubelet.until_allocatable(RESOURCE, DEVICES - 1)
        await asyncio.sleep(pause)
        with timed(self.samples[PLUG]):
            os.mkfifo(self.files[-1])
            await self.kubelet.until_allocatable(RESOURCE, DEVICES)

    async def restart_kubelet(self, pause):
        await asyncio.sleep(pause)
        await self.kubelet.stop()
        with timed(self.samples[RESTART]):
            await self.kubelet.start()
            await self.kubelet.until_allocatable(RESOURCE, DEVICES)


async def measure(peer, rounds, idle_seconds):
    """Samples by program, then by figure."""
    commands = {"hardpoint": [*HARDPOINT, "agent"]} | ({"Go plugin": [peer]} if peer else {})
    chance = random.Random(1)
    async with contextlib.AsyncExitStack() as stack:
        named = {name: Contestant(each, stack.enter_context(scratch())) for name, each in commands.items()}
        contestants = named.values()
        for each in contestants:
            await stack.enter_async_context(each.kubelet)
        for _ in range(rounds - 1):
            for each in contestants:
                async with each.running():
                    pass
        for each in contestants:
            await stack.enter_async_context(each.running())

        with contextlib.ExitStack() as channels:
            clients = [channels.enter_context(each.allocating()) for each in contestants]
            for allocate in clients * (ALLOCATIONS // _TURN):
                await asyncio.to_thread(allocate, _TURN)
        for each in contestants:
            each.samples[MEMORY].append(resident_mib(each.pid))
            assert http_get(each.port, "/metrics")[0] == 200
            each.samples[SCRAPED].append(resident_mib(each.pid))

        await asyncio.sleep(SETTLE_SECONDS)
        before = {each: cpu_seconds(each.pid) for each in contestants}
        await asyncio.sleep(idle_seconds)
        for each in contestants:
            each.samples[IDLE].append((cpu_seconds(each.pid) - before[each]) / idle_seconds * 100)

        # A program that polls is met at a random point of its cycle.
        for fault in (Contestant.plug, Contestant.restart_kubelet):
            for number in range(rounds):
                pause = (number + chance.random()) / rounds * PEER_POLL_SECONDS
                for each in contestants:
                    await fault(each, pause)
    return {name: each.samples for name, each in named.items()}


def _ratio(ours, theirs):
    less, more = sorted((ours, theirs))
    times = f"{rounded(more / less)} times " if less else ""  # An agent that sleeps takes no CPU at all.
    return times + ("less" if ours < theirs else "more")


def report(results):
    rows = []
    for figure in FIGURES:
        ours, *theirs = (statistics.median(samples[figure]) for samples in results.values())
        ratios = [_ratio(ours, each) for each in theirs]
        rows.append([figure, *map(rounded, (ours, *theirs)), *ratios])
    print_table(["Median", *results, *["hardpoint takes"] * (len(results) - 1)], rows)
