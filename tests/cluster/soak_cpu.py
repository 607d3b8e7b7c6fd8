"""An agent that gets no more CPU than the chart requests. Only `make soak-cluster` names this file."""

import contextlib
import os
from pathlib import Path

import pytest

from tests.cluster.lab import pod

FILES = 1100
PODS = 10
WIDGET = "devic.es/widget"
CGROUPS = Path("/sys/fs/cgroup")


@contextlib.contextmanager
def limited_to_10m(pid):
    """The process gets 1 ms of CPU in each 100 ms, in a cgroup of its own."""
    is_v2 = (CGROUPS / "cgroup.controllers").exists()
    root = CGROUPS if is_v2 else CGROUPS / "cpu"
    group = root / f"hardpoint-soak-{os.getpid()}"
    group.mkdir()
    try:
        if is_v2:
            (group / "cpu.max").write_text("1000 100000")
        else:
            (group / "cpu.cfs_period_us").write_text("100000")
            (group / "cpu.cfs_quota_us").write_text("1000")
        (group / "cgroup.procs").write_text(str(pid))
        yield group
    finally:
        for member in (group / "cgroup.procs").read_text().split():
            (root / "cgroup.procs").write_text(member)
        group.rmdir()


@pytest.mark.timeout(1800)
def test_a_scan_that_waits_for_cpu_refuses_no_pod(lab):
    lab.run("sh", "-ec", f"for number in $(seq {FILES}); do mknod /dev/widget$number c 60 $number; done")
    config = lab.directory / "config.yaml"
    config.write_text("devices: [{name: widget, groups: [{paths: [{path: /dev/widget*}]}]}]")
    agent = lab.start_agent("--config", config)
    lab.wait_allocatable(WIDGET, FILES)

    def phases():
        return [item["status"]["phase"] for item in lab.get("pods")["items"]]

    with limited_to_10m(agent.pid) as group:
        for number in range(PODS):
            # Each plug makes the agent read all the files again, while the pod is admitted.
            lab.run("mknod", f"/dev/widget-new-{number}", "c", 61, number)
            lab.apply(pod(f"pod-{number}", {WIDGET: 1}))
            lab.wait(lambda: "Pending" not in phases(), timeout=300)
        lab.wait(lambda: lab.node()["status"]["allocatable"][WIDGET] == str(FILES + PODS), timeout=600)
        statistics = dict(line.split() for line in (group / "cpu.stat").read_text().splitlines())

    assert int(statistics["nr_throttled"]) > 0
    assert phases() == ["Running"] * PODS
    assert not lab.get("events", "--field-selector", "reason=DeviceUnhealthy")["items"]
    assert "Traceback" not in agent.log()
