"""The CPU that the agent spends on one pod's admission, with all that follows from it."""

import asyncio
import statistics

from benchmarks.measuring import cpu_seconds, print_table, rounded
from benchmarks.rescan import RESOURCE, serving_widgets

SIZES = 110, 1100, 10_000
# By then the agent has asked the kubelet whose grant it was, and has stored the answer.
_FOLLOW_UP_SECONDS = 1.5


async def _measure(count, rounds):
    samples = []
    async with serving_widgets(count) as (_, kubelet, pid):
        await kubelet.admit("first", RESOURCE)  # This loads what any later one needs.
        await asyncio.sleep(3 * _FOLLOW_UP_SECONDS)
        for number in range(rounds):
            before = cpu_seconds(pid)
            await kubelet.admit(f"pod-{number}", RESOURCE)
            await asyncio.sleep(_FOLLOW_UP_SECONDS)
            samples.append((cpu_seconds(pid) - before) * 1000)
    return [f"{count:,}", rounded(statistics.median(samples))]


async def run(rounds):
    rows = [await _measure(count, rounds) for count in SIZES]
    print_table(["Device files", "CPU for one admission (ms)"], rows)
