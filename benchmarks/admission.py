"""The CPU that the agent spends on one pod's admission, with all that follows from it."""

import asyncio
import statistics

from benchmarks.measuring import cpu_seconds, print_table, rounded, scratch
from benchmarks.rescan import CONFIG, RESOURCE
from hardpoint.testing import AgentProcess, Kubelet, simulate
from tests.support import MALLOC

SIZES = 110, 1100, 10_000
# By then the agent has asked the kubelet whose grant it was, and has stored the answer.
_FOLLOW_UP_SECONDS = 1.5


async def _measure(count, rounds):
    with scratch() as directory:
        host, samples = simulate(directory / "host"), []
        host.write("/config.yaml", CONFIG)
        for number in range(count):
            host.plug(f"/dev/widget{number}")
        flags = "--config", host.path("/config.yaml")
        async with Kubelet(directory) as kubelet, AgentProcess(host, kubelet, *flags, env=MALLOC) as agent:
            await kubelet.until_allocatable(RESOURCE, count)
            await kubelet.admit("first", RESOURCE)  # This loads what any later one needs.
            await asyncio.sleep(3 * _FOLLOW_UP_SECONDS)
            for number in range(rounds):
                before = cpu_seconds(agent.process.pid)
                await kubelet.admit(f"pod-{number}", RESOURCE)
                await asyncio.sleep(_FOLLOW_UP_SECONDS)
                samples.append((cpu_seconds(agent.process.pid) - before) * 1000)
    return [f"{count:,}", rounded(statistics.median(samples))]


async def run(rounds):
    rows = [await _measure(count, rounds) for count in SIZES]
    print_table(["Device files", "CPU for one admission (ms)"], rows)
