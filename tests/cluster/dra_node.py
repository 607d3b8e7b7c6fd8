"""A node with every kind of hardware, for running examples/dra. The device nodes are stand-ins."""

from hardpoint.testing import simulate
from tests.cluster.examples import as_written, with_pods
from tests.cluster.lab import IMAGE
from tests.support import REPO
from tests.usb import plug_usb

EXAMPLES = REPO / "examples/dra"
ZERO, FULL = "1:5", "1:7"  # two devices that a pod can read, and tell apart
_NODES = "nitro_enclaves sgx_enclave sgx_provision onload onload_epoll sfc_char fuse ttyUSB0"


def example(name, pod=None):
    """Its objects, with the cluster's image and, if given, another name for the pod."""
    objects = with_pods(as_written(f"dra/{name}.yaml"))
    for each in objects:
        if each["kind"] == "Pod":
            each["metadata"]["name"] = pod or name
            each["spec"]["containers"][0]["image"] = IMAGE
    return objects


class DraNode:
    """The agent scans a simulated host, and the runtime finds real nodes at the same paths."""

    def __init__(self, lab, config=""):
        self.lab = lab
        self.host = simulate(lab.directory / "host", "nitro", "sgx", "onload")
        self.host.plug("/dev/fuse")
        plug_usb(self.host, "1-1", "0403:6001", 5, "OTHER", ["ttyUSB0/tty/ttyUSB0"])
        plug_usb(self.host, "1-2", "0403:6001", 6, "A50285BI", ["ttyUSB1/tty/ttyUSB1"])
        self.host.directory("/run")
        self.host.path("/opt/onload").rename(self.host.path("/run/onload"))  # the node's /run is its own
        lab.run("cp", "-a", self.host.path("/run/onload"), "/run/onload")
        lab.run("sh", "-ec", f"for n in {_NODES}; do mknod /dev/$n c 1 5; done; mknod /dev/ttyUSB1 c 1 7")
        shipped = (EXAMPLES / "agent-config.yaml").read_text()
        self.host.write("/config.yaml", f"{shipped}{config}\nonload: {{hostOnloadPath: /run/onload}}")
        lab.apply(*example("deviceclasses"))
        self.start()

    def start(self, *flags):
        self.agent = self.lab.start_agent(
            "--host-root", self.host.root, "--config", self.host.path("/config.yaml"), *flags
        )
        self.lab.wait(lambda: self.lab.http_get("/readyz") == "ok\n")

    def run(self, *names):
        self.lab.apply(*(each for name in names for each in example(name)))
        self.lab.wait_running(*names)

    def slices(self):
        return {each["metadata"]["uid"]: each for each in self.lab.get("resourceslices")["items"]}

    def devices(self, pod):
        """The stand-ins in a pod, with their numbers. Each is read, so the cgroup allows it."""
        script = """
            for path in $(find /dev -type c ! -name zero ! -name full); do
              numbers=$(stat -c %t:%T $path)
              case $numbers in 1:5 | 1:7) head -c 1 $path >/dev/null && echo $path $numbers ;; esac
            done"""
        return dict(line.split() for line in self.lab.shell(pod, script).splitlines())

    def upheaval(self, *pods):
        """Restart the kubelet, kill the agent, empty the CDI directory, then restart these containers."""
        lab, before = self.lab, self.slices()
        lab.kubelet("restart")
        lab.wait(lambda: len(now := self.slices()) == len(before) and not now.keys() & before.keys())
        self.agent.kill()
        lab.run("sh", "-ec", "rm /var/run/cdi/*")
        self.start()

        def states():
            statuses = [lab.get("pod", name)["status"]["containerStatuses"][0] for name in pods]
            return {(each["restartCount"], *each["state"]) for each in statuses}

        assert states() == {(0, "running")}
        for name in pods:
            lab.shell(name, "kill 1", check=False)
        lab.wait(lambda: states() == {(1, "running")})

    def clear(self):
        """Pods end only if their claims are unprepared."""
        self.lab.delete_pods()
        self.lab.wait(lambda: not self.lab.run("find", "/var/run/cdi", "-name", "dra.*", check=False).stdout)
        assert "Traceback" not in self.agent.log()
