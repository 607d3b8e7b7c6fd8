"""veth links as the two ports of a simulated Onload host. `start(lab, host)` adds them to a cluster's node.

Run as a program in the node's network namespace, this does what the kernel does for a real card. It keeps
the simulated sysfs true. When a pod's namespace dies, which destroys a veth, it brings the port back as a
physical one comes back: down, with no address, under another name.
"""

import contextlib
import json
import select
import socket
import subprocess
import sys
from pathlib import Path

from hardpoint.ports import netns
from hardpoint.testing import SimulatedHost
from hardpoint.testing.onload_host import BRIDGE, PORTS, hide_interface, show_interface

# What answers at the far end of each port's cable, in a /24 and a /64.
FAR_ENDS = {
    "0000:3b:00.0": ("192.0.2.254", "2001:db8:a::fe"),
    "0000:3b:00.1": ("198.51.100.254", "2001:db8:b::fe"),
}
FAR_HOST = "10.9.0.1"  # a host behind the far ends
FAR_NAMESPACE = "/far-namespace"  # a file of the simulated host, which holds that path


def start(lab, host):
    """`host` is `simulate(directory, "onload")`. The ports last as long as the process that this gives."""
    process = lab.start(sys.executable, __file__, host.root)
    lab.wait(lambda: "ready" in process.log() or not process.running)
    assert process.running, process.log()
    return process


class Visited:
    """The network namespace at a path."""

    def __init__(self, path):
        self.path = path
        self.prefix = ["nsenter", f"--net={path}"]

    def ip(self, *commands):
        return ip(*commands, prefix=self.prefix)

    @contextlib.contextmanager
    def entered(self):
        """A socket that is made meanwhile stays in it."""
        with netns.open_netns(self.path) as namespace, netns.inside(namespace):
            yield


class Namespace(Visited):
    """One that lasts until `close`, or until this process ends."""

    def __init__(self):
        command = ["unshare", "--net", "sh", "-c", "ip link set lo up; echo; exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline(), "cannot make a network namespace: this needs root"
        self.pid = self._holder.pid
        super().__init__(f"/proc/{self.pid}/ns/net")

    def close(self):
        self._holder.kill()
        self._holder.communicate()


def ip(*commands, prefix=()):
    """Gives what the last command shows."""
    done = subprocess.run(
        [*prefix, "ip", "-json", "-batch", "-"], input="\n".join(commands), capture_output=True, text=True
    )
    assert done.returncode == 0, f"{commands}: {done.stderr}"
    return json.loads(done.stdout.splitlines()[-1]) if done.stdout.strip() else None


def _plug(far, address, name):
    end, (four, six) = f"far{address[-1]}", FAR_ENDS[address]
    mac = PORTS[address][1]
    ip(f"link add name {name} address {mac} type veth peer name {end} netns {far.pid}")
    far.ip(f"address add {four}/24 dev {end}", f"address add {six}/64 dev {end} nodad", f"link set {end} up")


def _show_master(host, path, master):
    if master:
        host.directory(f"/sys/devices/virtual/net/{master}")
        host.link(path, f"/sys/devices/virtual/net/{master}")
    elif host.path(path).is_symlink():
        host.remove(path)


def _mirror(host, shown):
    by_mac = {link.get("address"): link for link in reversed(ip("link show type veth"))}
    for address, (_, mac) in PORTS.items():
        link = by_mac.get(mac)
        state = link and (link["ifname"], mac, link["ifindex"], link["mtu"], "UP" in link["flags"])
        state = state and (*state, link.get("master"), "NO-CARRIER" in link["flags"])
        if state != shown.get(address, ()):
            if state:
                *settings, master, no_carrier = state
                show_interface(host, address, *settings)
                if no_carrier:
                    host.write(f"{BRIDGE}/{address}/net/{state[0]}/carrier", 0)
                _show_master(host, f"{BRIDGE}/{address}/net/{state[0]}/master", master)
            for entry in host.path(f"{BRIDGE}/{address}/net").iterdir():
                if not state or entry.name != state[0]:
                    hide_interface(host, address, entry.name)
            shown[address] = state


def _main(host):
    events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    events.bind((0, 1))  # RTMGRP_LINK
    far, shown = Namespace(), {}
    far.ip(f"address add {FAR_HOST}/32 dev lo")
    host.write(FAR_NAMESPACE, far.path)
    with far.entered():  # so that it answers only through a gateway
        Path("/proc/sys/net/ipv4/conf/all/arp_ignore").write_text("1")
    for address, (name, _) in PORTS.items():
        _plug(far, address, name)
    _mirror(host, shown)
    print("ready", flush=True)
    while True:
        if select.select([events], [], [], 0.1)[0]:
            while select.select([events], [], [], 0)[0]:
                events.recv(1)
            _mirror(host, shown)
        ends = Path(f"/proc/{far.pid}/net/dev").read_text()
        for address in PORTS:
            if f"far{address[-1]}:" not in ends:
                _plug(far, address, f"dev{7 + int(address[-1])}")


if __name__ == "__main__":
    _main(SimulatedHost(sys.argv[1]))
