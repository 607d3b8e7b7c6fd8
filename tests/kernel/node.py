"""The agent and the embedded kubelet in the guest, as a test on this machine drives them."""

import compileall
import itertools
import json
import os
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

import msgspec

from hardpoint import Grant
from hardpoint.testing import AdmissionError
from tests.support import REPO

CONFIG = Path(__file__).with_name("config.yaml").read_text()
# No timer, so only the kernel's events cause a scan. A scan may be slow in the guest.
FLAGS = ("--rescan-interval", "3600", "--scan-timeout", "120")
FLAGS += ("--cri-socket", "/var/lib/kubelet/cri.sock", "--cni-bin-dir", "/usr/lib/cni")


class Node:
    guest_script = Path(__file__).with_name("guest.py")

    def __init__(self, vm):
        self.vm = vm
        self._config, self._log = vm.share / "config.yaml", vm.share / "agent.log"
        self._numbers = itertools.count(1)

    def up(self):
        """Starts the kubelet."""
        vm, packages = self.vm, self.vm.share / "packages"
        self.install_providers(packages)
        compileall.compile_dir(REPO / "src", quiet=1)  # far quicker here than in the guest

        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(str(vm.state / "control.sock"))
        self._socket.settimeout(300)
        self._replies = self._socket.makefile("rb")
        output = vm.share / "guest.log"
        vm.shell(
            """
            for own in /var/lib/kubelet /var/lib/hardpoint /etc/hardpoint; do
              mkdir -p $own; mount -t tmpfs tmpfs $own
            done
            (PYTHONPATH=$3 LD_LIBRARY_PATH=$4 "$1" -P "$2" || touch "$5.ended") >"$5" 2>&1 &""",
            *(sys.executable, self.guest_script, f"{packages}:{REPO}"),
            *(os.environ.get("LD_LIBRARY_PATH", ""), output),
        )
        vm.wait(lambda: select.select([self._socket], [], [], 0)[0] or Path(f"{output}.ended").exists())
        assert not Path(f"{output}.ended").exists(), output.read_text()
        self._reply(0)

    def install_providers(self, directory):
        flags = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", directory]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *flags, REPO / "examples/provider"], check=True
        )

    def down(self):
        self._replies.close()
        self._socket.close()

    def configure(self, config):
        """Replaces the config file, which a running agent then reloads."""
        self._config.write_text(config)
        # Written in the guest, whose inotify hears nothing of this machine.
        self.vm.shell('cd /etc/hardpoint; cp "$1" .new; mv .new config.yaml', self._config)

    def start_agent(self, *flags):
        """Returns once it is ready."""
        flags = ["--config", "/etc/hardpoint/config.yaml", *FLAGS, *flags]
        self._call("start_agent", str(self._log), flags)
        self.vm.wait(lambda: not self.running or self.http_get("/readyz")[0] == 200, timeout=300)
        assert self.running, self.log()

    def stop_agent(self, how=signal.SIGTERM):
        """Gives the exit status."""
        return self._call("stop_agent", how)

    def kill_agent(self):
        self.stop_agent(signal.SIGKILL)

    def restart_kubelet(self):
        self._call("restart_kubelet")

    @property
    def running(self):
        return self._call("state")["running"]

    @property
    def pods(self):
        """By name: IDs by resource."""
        return self._call("state")["pods"]

    @property
    def registrations(self):
        return self._call("state")["registrations"]

    def devices(self, resource):
        """Whether each ID is healthy, as the kubelet last heard."""
        return self._call("state")["devices"].get(resource, {})

    def numa_nodes(self, resource):
        return self._call("numa_nodes", resource)

    def wait_allocatable(self, resource, count):
        self.vm.wait(lambda: sum(self.devices(resource).values()) == count)

    def admit(self, pod, resource, count=1):
        """Gives a Grant, or raises AdmissionError."""
        return msgspec.convert(self._call("admit", pod, resource, count), Grant)

    def allocate(self, resource, ids):
        """One Allocate call, with no bookkeeping."""
        return msgspec.convert(self._call("allocate", resource, ids), Grant)

    def run_sandbox(self, pod, netns):
        self._call("run_sandbox", pod, netns)

    def delete(self, *pods):
        for pod in pods:
            self._call("delete", pod)

    def http_get(self, path):
        """Status and body from the agent; status 0 if nothing listens."""
        return tuple(self._call("http_get", path))

    def log(self):
        """Of every agent so far."""
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def _call(self, name, *args):
        number = next(self._numbers)
        self._socket.sendall(json.dumps([number, name, *args]).encode() + b"\n")
        return self._reply(number)

    def _reply(self, number):
        # A test that timed out leaves its reply behind.
        reply = next(each for each in map(json.loads, self._replies) if each["number"] == number)
        if "refused" in reply:
            raise AdmissionError(reply["refused"])
        assert "error" not in reply, reply["error"]
        return reply["result"]
