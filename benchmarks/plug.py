"""From plugging a stick in to the first instruction of a pod that was waiting for it, on the real cluster."""

import statistics
import time

from benchmarks.cluster import marking, running_lab
from benchmarks.measuring import print_table, rounded
from tests.cluster.sticks import TTY, Sticks, asking, usb
from tests.support import wait_for

# The scheduler holds a pod back for a second after it has failed to place it.
_BACKOFF_SECONDS = 1.5


def _measure(lab, sticks, api, rounds):
    marks = lab.directory / "marks"
    marks.mkdir(exist_ok=True)
    sticks.configure(api, {"stick": usb("0001", nodes=TTY)})
    sticks.start_agent()
    samples = []
    for number in range(rounds):
        name = f"{api}-{number}"
        lab.apply(marking(asking(api, name, "stick"), marks))
        lab.wait_unschedulable(name)
        time.sleep(_BACKOFF_SECONDS)
        began = time.time()
        sticks.plug(0, "0001", "A", (1, 5))
        wait_for((marks / name).exists, poll=0.1)
        samples.append(((marks / name).stat().st_mtime - began) * 1000)
        lab.delete_pods()
        sticks.unplug(0)
        lab.wait(lambda: not lab.metric("hardpoint_devices", resource="devic.es/stick", health="healthy"))
    sticks.clear()
    return [api, rounded(statistics.median(samples)), rounded(max(samples))]


def run(rounds):
    with running_lab() as lab:
        sticks = Sticks(lab)
        rows = [_measure(lab, sticks, api, rounds) for api in ("device-plugin", "dra")]
    print_table(["API", "From the plug to a running pod (ms)", "Slowest"], rows)
