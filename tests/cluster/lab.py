"""Drives the real one-node cluster that `lab-cluster` starts."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

from tests.support import HARDPOINT, MALLOC, clean_environment, sample, wait_for

SCRIPT = Path(__file__).with_name("lab-cluster")
IMAGE = "lab/busybox:1"
NODE = "lab"
NODE_IP = "10.88.0.1"
# For `pod`: it takes its time to stop.
STUBBORN = {
    "command": "trap 'touch /terminated' TERM; until [ -e /stop ]; do sleep 0.2; done",
    "terminationGracePeriodSeconds": 600,
}


def pod(name, limits=None, command=None, annotations=None, **spec):
    """A one-container pod; the container is called `app`."""
    container = {"name": "app", "image": IMAGE, "resources": {"limits": limits or {}}}
    if command:
        container["command"] = ["sh", "-c", command]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": {"containers": [container], "terminationGracePeriodSeconds": 1, **spec},
    }


class NodeProcess:
    """A long-running program on the node, with its output in a file."""

    def __init__(self, lab, command, log_path, env):
        self._log_path = log_path
        with log_path.open("wb") as log:
            self._nsenter = subprocess.Popen(
                [SCRIPT, "exec", *map(str, command)], env=lab.environment | env, stdout=log, stderr=log
            )

    @property
    def pid(self):
        """nsenter forks to enter the PID namespace, so the program is its child."""
        children = Path(f"/proc/{self._nsenter.pid}/task/{self._nsenter.pid}")
        command = ["pgrep", "-P", str(self._nsenter.pid)]
        wait_for(lambda: (children / "comm").read_text() == "nsenter\n")
        return int(wait_for(lambda: subprocess.run(command, capture_output=True, check=False).stdout))

    @property
    def running(self):
        return self._nsenter.poll() is None

    def log(self):
        return self._log_path.read_text()

    def stop(self, how=signal.SIGTERM):
        if self.running:
            os.kill(self.pid, how)
        return self._nsenter.wait(60)

    def kill(self):
        return self.stop(signal.SIGKILL)


class Lab:
    def __init__(self, directory, gates="", kubernetes="", containerd="", admission=""):
        self.directory = directory  # for the module's own files
        self.state = directory / "state"
        self.kubeconfig = self.state / "kubeconfig"
        self.environment = clean_environment(
            LAB_STATE=str(self.state), LAB_GATES=gates, KUBERNETES=kubernetes, CONTAINERD=containerd
        )
        self.environment["LAB_ADMISSION"] = str(admission)
        self.environment["HOME"] = str(directory)
        self.processes = []

    def up(self):
        # Installing needs the machine's own package settings.
        environment = os.environ | self.environment | {"HOME": os.environ.get("HOME", "/root")}
        subprocess.run([SCRIPT, "up"], env=environment, check=True)

    def down(self):
        subprocess.run([SCRIPT, "down"], env=self.environment, check=True)

    def device_files(self):
        return set(self.run("find", "/dev", "-mindepth", 1, "-maxdepth", 1).stdout.splitlines())

    def tidy(self, device_files):
        """For the next module: no pod, no process of a test, and only these device files."""
        self.delete_pods()
        while self.processes:
            self.processes.pop().stop()
        self.run("rm", "-rf", *self.device_files() - device_files)
        # Or the next module could take this one's figures for its own.
        self.wait(
            lambda: (
                {amount for name, amount in self.node()["status"]["allocatable"].items() if "/" in name}
                <= {"0"}
            )
        )

    def kubelet(self, action):
        """`start`, `stop` or `restart`."""
        subprocess.run([SCRIPT, "kubelet", action], env=self.environment, check=True)

    def restart_containerd(self):
        subprocess.run([SCRIPT, "containerd", "restart"], env=self.environment, check=True)

    def power(self, action):
        """`off` or `on`. Processes that a test started are its own to stop."""
        subprocess.run([SCRIPT, "power", action], env=self.environment, check=True)

    def run(self, *command, stdin=None, check=True, env=None, timeout=300):
        """Run a command on the node, where kubectl, helm and ctr are on PATH."""
        done = subprocess.run(
            [SCRIPT, "exec", *map(str, command)],
            env=self.environment | (env or {}),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )
        assert not check or done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
        return done

    def hardpoint(self, *args, **how):
        return self.run(*HARDPOINT, *args, **how)

    def start(self, *command, env=None):
        process = NodeProcess(self, command, self.directory / f"process-{len(self.processes)}.log", env or {})
        self.processes.append(process)
        return process

    def start_agent(self, *args, env=None):
        """The agent as a process on the node, with the administrator's kubeconfig."""
        access = ["--kubeconfig", self.kubeconfig, "--node-name", NODE, "--listen", "127.0.0.1:8080"]
        state = "--state-dir", self.directory / "hardpoint"
        return self.start(*HARDPOINT, "agent", *access, *state, *args, env=MALLOC | (env or {}))

    def http_get(self, path, port=8080):
        """The body from the node's loopback, whatever the status."""
        # Tests poll this, and starting Python would cost far more than bash does.
        script = r'exec 3<>"/dev/tcp/127.0.0.1/$0" && printf "GET %s HTTP/1.0\r\n\r\n" "$1" >&3 && cat <&3'
        answer = self.run("timeout", 10, "bash", "-c", script, port, path, check=False)
        return answer.stdout.partition("\n\n")[2] if answer.returncode == 0 else ""

    def metric(self, name, **labels):
        """One sample's value from the agent's /metrics, or None."""
        return sample(self.http_get("/metrics"), name, **labels)

    def report(self):
        """The agent's /report; empty until it answers."""
        return json.loads(self.http_get("/report") or "{}")

    def kubectl(self, *args, **how):
        return self.run("kubectl", *args, **how)

    def get(self, *args):
        return json.loads(self.kubectl("get", *args, "-o", "json").stdout)

    def apply(self, *objects, check=True):
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return self.kubectl("apply", "-f", "-", stdin=listed, check=check)

    def wait(self, condition, timeout=120):
        return wait_for(condition, timeout, poll=0.3)

    @contextlib.contextmanager
    def restricted(self):
        """Meanwhile, the default namespace enforces Pod Security's restricted level."""
        label = "pod-security.kubernetes.io/enforce"
        self.kubectl("label", "namespace", "default", f"{label}=restricted")
        try:
            yield
        finally:
            self.kubectl("label", "namespace", "default", f"{label}-")

    def node(self):
        return self.get("node", NODE)

    def wait_allocatable(self, resource, amount):
        self.wait(lambda: self.node()["status"]["allocatable"].get(resource) == str(amount))

    def run_pods(self, *pods):
        self.apply(*pods)
        self.wait_running(*(each["metadata"]["name"] for each in pods))

    def wait_running(self, *names):
        pods = [f"pod/{name}" for name in names]
        if self.kubectl("wait", "--for=condition=Ready", "--timeout=150s", *pods, check=False).returncode:
            raise AssertionError(self.kubectl("describe", *pods, check=False).stdout)

    def wait_unschedulable(self, name):
        """The scheduler's reason."""

        def reason():
            conditions = self.get("pod", name)["status"].get("conditions", [])
            return next(
                (each["message"] for each in conditions if each.get("reason") == "Unschedulable"), None
            )

        return self.wait(reason)

    def shell(self, name, script, container="app", check=True):
        """Run a shell script inside a pod, and give its output."""

        def attempt():
            done = self.kubectl("exec", name, "-c", container, "--", "sh", "-c", script, check=False)
            return None if "error dialing backend" in done.stderr else done  # the kubelet is still starting

        done = self.wait(attempt)
        assert not check or done.returncode == 0, f"{script}: {done.stdout}{done.stderr}"
        return done.stdout.strip()

    def force_delete(self, name):
        """A pod that runs STUBBORN, and so outlasts its object. Gives its process, as a path in /proc."""
        pid = self.run("pgrep", "-of", "^sh -c trap 'touch /terminated'").stdout.strip()
        self.kubectl("delete", "pod", name, "--wait=false")
        self.wait(lambda: self.run("test", "-e", f"/proc/{pid}/root/terminated", check=False).returncode == 0)
        self.kubectl("delete", "pod", name, "--force", "--grace-period=0")
        return f"/proc/{pid}"

    def delete_pods(self, *names):
        """These, or all in the default namespace."""
        self.kubectl("delete", "pod", *(names or ["--all"]), "--ignore-not-found", "--timeout=150s")
