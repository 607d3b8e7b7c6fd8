"""From a replug to a working container, or to a stopped one, on the real cluster.

Each sample is a new pod's first restart.
"""

import statistics
import time
from pathlib import Path

from benchmarks.cluster import running_lab
from benchmarks.measuring import print_table, rounded
from tests.cluster.sticks import TTY, Sticks, asking, usb
from tests.support import wait_for

_COMMAND = "trap exit TERM; head -c 1 /dev/stick >/dev/null && touch /marks/opened; sleep 100000 & wait"


def _measure(lab, sticks, api, rounds):
    marks = lab.directory / "marks"
    opened, events = marks / "opened", marks / "events"
    marks.mkdir(exist_ok=True)
    sticks.plug(0, "0001", "A", (1, 5))
    sticks.configure(api, {"stick": usb("0001", nodes=TTY)}, recovery="restart")
    sticks.start_agent()
    told, running = [], []
    for number in range(rounds):
        name, volume = f"{api}-{number}", {"name": "marks", "hostPath": {"path": str(marks)}}
        pod = asking(api, name, "stick", command=_COMMAND, volumes=[volume])
        pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "marks", "mountPath": "/marks"}]
        lab.run_pods(pod)
        script = 'exec kubectl get events --watch --field-selector "involvedObject.name=$0" >"$1"'
        watching = lab.start("sh", "-c", script, name, events)
        sticks.unplug(0)
        wait_for(lambda: events.exists() and "DeviceLost" in events.read_text())
        opened.unlink()
        began = time.perf_counter()
        sticks.plug(0, "0001", "A", (1, 5))
        for samples, done in ((told, lambda: "DeviceStale" in events.read_text()), (running, opened.exists)):
            wait_for(done, poll=0.005)
            samples.append((time.perf_counter() - began) * 1000)
        watching.stop()
        events.unlink()
        lab.delete_pods()
    sticks.clear()
    return [
        api,
        *(rounded(summary(times)) for times in (told, running) for summary in (statistics.median, max)),
    ]


def _measure_stop(lab, sticks, api, rounds):
    """Another stick gets the numbers that a container has. That container ignores SIGTERM."""
    sticks.configure(api, {"stick": usb("0001", nodes=TTY)})
    sticks.start_agent()
    stopped = []
    for number in range(rounds):
        sticks.plug(0, "0001", "A")
        lab.run_pods(asking(api, f"{api}-{number}", "stick", command="exec sleep 100001"))
        pid = lab.run("pgrep", "-xf", "sleep 100001").stdout.strip()
        process = Path(f"/proc/{sticks.agent.pid}/root/proc/{pid}")
        sticks.unplug(0)
        began = time.perf_counter()
        sticks.plug(0, "0002", "B")
        wait_for(lambda process=process: not process.exists(), poll=0.002)
        stopped.append((time.perf_counter() - began) * 1000)
        lab.delete_pods()
        sticks.unplug(0)
    sticks.clear()
    return [api, rounded(statistics.median(stopped)), rounded(max(stopped))]


def run(rounds):
    with running_lab() as lab:
        sticks = Sticks(lab)
        rows = [_measure(lab, sticks, api, rounds) for api in ("device-plugin", "dra")]
        stops = [_measure_stop(lab, sticks, api, rounds) for api in ("device-plugin", "dra")]
    print_table(["API", "To the Event (ms)", "Slowest", "To the device open again (ms)", "Slowest"], rows)
    print_table(["API", "Another stick plugged in, to the container stopped (ms)", "Slowest"], stops)
