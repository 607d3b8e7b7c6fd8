"""The guest that has the Nitro Enclaves device, and the pods on it, as a test on this machine drives them."""

import compileall
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

from hardpoint.linux.quantity import parse_quantity
from tests.enclave_pods import PAGES, SOUND, recipe_pod
from tests.kernel import node
from tests.kernel.vm import Vm
from tests.support import REPO, wait_for

TOOLS = Path(os.environ.get("LAB_VM_TOOLS", "/var/tmp/lab-vm/tools"))
SMALL_PAGES = "/sys/devices/system/node/node0/hugepages/hugepages-2048kB"
FOUR_CORES = ("--cpus=8", "--memory=256Mi")


class NitroVm(Vm):
    """Its CPUs are 0 to 9, two to a core. It has one page of 1Gi from the boot."""

    def __init__(self, directory):
        super().__init__(directory)
        self.environment["LAB_VM_MACHINE"] = "nitro"
        self.environment.pop("LAB_VM_CPUS", None)
        self.image = self.share / "image"

    def up(self):
        super().up()
        (self.image / "bin").mkdir(parents=True)
        source = Path(__file__).with_name("enclave.c")
        subprocess.run(["gcc", "-static", "-O1", "-o", self.image / "bin/enclave", source], check=True)
        shutil.copy(TOOLS / "guest/bin/busybox", self.image / "bin/sh")
        compileall.compile_dir(REPO / "tests", quiet=1)  # far quicker here than in the guest
        # The loopback transport stands in for EC2's virtio one.
        self.shell('cp -r "$1" /run/image; chcpu -e 1-9; modprobe vsock_loopback', self.image)

    def pool(self):
        return self.shell("cat /sys/module/nitro_enclaves/parameters/ne_cpus")

    def slots(self):
        """The hypervisor's books: each slot's uid, cid, state, cpus and memory."""
        return json.loads((self.state / "enclaves.json").read_text())

    def crash_oldest_enclave(self):
        os.kill(int((self.state / "hypervisor.pid").read_text()), signal.SIGUSR1)

    def free_pages(self):
        return int(self.shell('cat "$1/free_hugepages"', SMALL_PAGES))


def enclave_pod(name, limits=SOUND, command=None):
    """It has the recipe's security context, and gives its enclave all of its huge pages."""
    mebibytes = parse_quantity(limits.get(PAGES) or limits.get("hugepages-1Gi") or "64Mi") // 2**20
    return recipe_pod(name, limits, command=command or ["enclave", "run", str(mebibytes)])


class NitroNode(node.Node):
    guest_script = Path(__file__).with_name("guest.py")

    def install_providers(self, directory):
        """It needs none but the built-in ones."""

    def configure(self, config):
        """A changed config also makes the agent look at the pool, of which no event tells it."""
        if not self._config.exists() or self._config.read_text() != config:
            super().configure(config)

    def reserve(self, *flags):
        """Gives the exit status and the output."""
        return tuple(self._call("run_command", ["nitro", "reserve", *flags]))

    def offered(self, resource):
        return self._call("offered", resource)

    def wait_offered(self, resource, count):
        wait_for(lambda: len(self.offered(resource)) == count, timeout=300, poll=1)

    def start_pod(self, pod):
        """Raises AdmissionError if its devices are not free."""
        self._call("start_pod", pod, str(self._output(pod["metadata"]["name"])))

    def start_enclave(self, pod):
        """Gives the hypervisor's slot, once the pod says that its enclave runs."""
        name = pod["metadata"]["name"]
        self.start_pod(pod)
        self.vm.wait(lambda: self.output(name))
        assert self.output(name).startswith("running with CID "), self.output(name)
        cid = int(self.output(name).split()[3])
        return next(slot for slot in self.vm.slots() if slot["cid"] == cid)

    def run_pod(self, pod):
        """Gives its output, once it has ended and is deleted."""
        name = pod["metadata"]["name"]
        self.start_pod(pod)
        self.vm.wait(lambda: self.output(name))
        if not self.output(name).startswith("running"):
            self.wait_for_exit(name)
        self.delete_pod(name)
        return self.output(name)

    def delete_pod(self, name, how=signal.SIGTERM):
        self._call("delete_pod", name, how)

    def wait_for_exit(self, name):
        return self._call("wait_for_exit", name)

    def exit_statuses(self):
        return self._call("exit_statuses")

    def output(self, name):
        return self._output(name).read_text().strip()

    def diagnose(self, pod, **settings):
        return self._call("diagnose", pod, {"advertise_cpus": True} | settings)

    def _output(self, name):
        return self.vm.share / f"pod-{name}.log"
