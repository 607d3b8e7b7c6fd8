"""From creating a pod to its first instruction, on the real cluster. The cases take turns."""

import json
import statistics
import time

from benchmarks.cluster import Api, marking, running_lab
from benchmarks.measuring import print_table, resident_mib, rounded
from hardpoint.testing import simulate
from tests.cluster import standin_ports
from tests.cluster.lab import pod
from tests.cluster.sticks import asking, class_and_template
from tests.support import wait_for

PODS = "/api/v1/namespaces/default/pods"
AT_ONCE = 110
CONFIG = """
onload: {mode: exclusive, exclude: [ens1f1]}
devices:
  - {name: file, path: /dev/widget, count: 110}
  - {name: claimed, path: /dev/gadget, api: dra}
"""
CASES = {
    "No device": lambda name: pod(name),
    "A device file": lambda name: asking("device-plugin", name, "file"),
    "A claim, from a template": lambda name: asking("dra", name, "claimed"),
    "A moved port": lambda name: pod(name, {"solarflare/smartNIC": 1}, None, {"sfc-nic-ip": "192.0.2.7/24"}),
    "A port from the `host-device` CNI plugin": lambda name: pod(f"cni-{name}"),
}
# As Multus does, it runs host-device for a second interface, and only for the pods that ask.
SECOND_NETWORK = """#!/bin/sh
case $CNI_ARGS in *K8S_POD_NAME=cni-*) CNI_IFNAME=net1 /usr/lib/cni/host-device >/dev/null || exit ;; esac
echo '{"cniVersion": "1.0.0"}'
"""


def _add_host_device(lab):
    plugins, network = lab.directory / "cni", "/etc/cni/net.d/10-lab.conflist"
    lab.run("cp", "-r", "/usr/lib/cni", plugins)
    (plugins / "second").write_text(SECOND_NETWORK)
    (plugins / "second").chmod(0o755)
    lab.run("mount", "--bind", plugins, "/usr/lib/cni")
    lab.run("ip", "link", "add", "spare0", "up", "type", "veth", "peer", "name", "spare1")
    lab.run("ip", "link", "set", "spare1", "up")
    chain = json.loads(lab.run("cat", network).stdout)
    ipam = {"type": "static", "addresses": [{"address": "203.0.113.7/24"}]}
    chain["plugins"].insert(0, {"type": "second", "device": "spare0", "ipam": ipam})
    lab.run("tee", network, stdin=json.dumps(chain))


def _one_by_one(lab, connect, marks, rounds):
    samples = {title: [] for title in CASES}
    for number in range(rounds + 1):
        for place, (title, make) in enumerate(CASES.items()):
            made, api = marking(make(f"p{number}-{place}"), marks), connect()
            mark = marks / made["metadata"]["name"]
            began = time.time()
            api.send("POST", PODS, made)
            wait_for(mark.exists, 120, poll=0.1)
            samples[title].append((mark.stat().st_mtime - began) * 1000)
            if mark.name.startswith("cni-"):
                lab.shell(mark.name, "ip link show net1")
            lab.delete_pods()
            time.sleep(1.5)  # past the scans that follow a pod's end
    medians = {title: statistics.median(each[1:]) for title, each in samples.items()}  # the first is cold
    rows = [
        [title, *map(rounded, (median, median - medians["No device"], max(samples[title][1:])))]
        for title, median in medians.items()
    ]
    print_table(["The pod has", "Median (ms)", "Added (ms)", "Slowest (ms)"], rows)


def _at_once(lab, api, marks):
    began = time.time()
    for number in range(AT_ONCE):
        api.send("POST", PODS, marking(asking("device-plugin", f"many-{number}", "file"), marks))
    wait_for(lambda: len(list(marks.glob("many-*"))) == AT_ONCE, 600, poll=0.5)
    last = max(each.stat().st_mtime for each in marks.glob("many-*")) - began
    failed = sum(each["status"]["phase"] == "Failed" for each in lab.get("pods")["items"])
    print_table(
        ["Device pods created at once", "The last one runs (s)", "Failed"], [[AT_ONCE, rounded(last), failed]]
    )


def run(rounds):
    with running_lab() as lab:
        host, marks = simulate(lab.directory / "host", "nitro", "sgx", "onload"), lab.directory / "marks"
        marks.mkdir()
        for name in ("onload", "onload_epoll", "sfc_char", "widget", "gadget"):
            host.plug(f"/dev/{name}")
            lab.run("mknod", f"/dev/{name}", "c", 1, 5)
        standin_ports.start(lab, host)
        _add_host_device(lab)
        lab.apply(*class_and_template("claimed"))
        (config := lab.directory / "config.yaml").write_text(CONFIG)
        pid = lab.start_agent("--host-root", host.root, "--config", config).pid
        lab.wait_allocatable("solarflare/smartNIC", 1)
        _one_by_one(lab, lambda: Api(lab, pid), marks, rounds)
        print_table(["The agent after those pods: resident (MiB)"], [[rounded(resident_mib(pid))]])
        _at_once(lab, Api(lab, pid), marks)
