"""A host with every kind of hardware, and what `scan -o json` says of it."""

import json

from hardpoint.testing import simulate
from tests.support import hardpoint
from tests.usb import plug_usb

_TTY = "nodes: [{kind: tty, mountPath: /dev/stick}]"
_DEVICES = f"""
devices:
  - {{name: fuse, groups: [{{count: 2, paths: [{{path: /dev/fuse}}]}}]}}
  - {{name: sound, groups: [{{paths: [{{path: /dev/snd/pcm*}}, {{path: /dev/snd/timer, limit: 2}}]}}]}}
  - {{name: notes, groups: [{{paths: [{{path: /opt/onload, type: Mount}}]}}]}}
  - {{name: dangling, groups: [{{paths: [{{path: /dev/dangling}}]}}]}}
  - {{name: absent, groups: [{{paths: [{{path: /dev/absent}}]}}]}}
  - {{name: stick, groups: [{{usb: [{{vendor: "0403", product: "6001", {_TTY}}}]}}]}}
  - {{name: twin, groups: [{{usb: [{{vendor: "1a86", product: "7523", {_TTY}}}]}}]}}
  - {{name: bundle, groups: [{{usb: [{{vendor: "1a86", product: "7523"}}]}}]}}
"""
_SLOTS = """
nitro: {advertiseCpus: true, maxEnclaves: 4}
onload: {maxPods: 2}
sgx:
  enclaveLimit: 2
  provisionLimit: 2
  dcapInfraResources: true
"""
_PORTS_ONLY = "nitro: {enabled: false}\nsgx: {enabled: false}\n"
CONFIGS = {
    "device-plugin": _DEVICES + _SLOTS,
    "dra": f"api: dra{_DEVICES}{_SLOTS}  epcCapacity: true",
    "exclusive": f"{_PORTS_ONLY}onload: {{mode: exclusive, pools: [{{name: orders, ports: [ens1f1]}}]}}",
    "multus": f"{_PORTS_ONLY}onload: {{mode: multus}}",
}


def full_host(root):
    host = simulate(root, "nitro", "sgx", "onload")
    for path in ("/dev/fuse", "/dev/snd/pcmC0D0p", "/dev/snd/pcmC1D0p", "/dev/snd/timer"):
        host.plug(path)
    host.link("/dev/dangling", "/dev/gone")
    sticks = [("0403:6001", "A50285BI"), ("0403:6001", None), ("1a86:7523", "0001"), ("1a86:7523", "0001")]
    for n, (ids, serial) in enumerate(sticks):
        plug_usb(host, f"1-{n + 1}", ids, n + 2, serial, [f"ttyUSB{n}/tty/ttyUSB{n}"])
    return host


def scan(host, name):
    """With one of CONFIGS. The state directory is the host's /state."""
    host.write("/config.yaml", CONFIGS[name])
    done = hardpoint(
        *("scan", "-o", "json", "--host-root", host.root, "--config", host.path("/config.yaml")),
        *("--state-dir", host.path("/state"), "--kubelet-root", host.path("/kubelet")),
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def without_wording(scanned):
    """Messages may be reworded. Paths become keys, so that a further file counts as an addition."""
    for resource in scanned["resources"]:
        for device in resource["devices"]:
            device["reason"] = bool(device["reason"])
            device["hostPaths"] = dict.fromkeys(device["hostPaths"])
    return scanned | {"missing": dict.fromkeys(scanned["missing"]), "warnings": type(scanned["warnings"])}
