"""The Helm chart: rendered offline, or installed in the lab with the built image."""

import functools
import json
import subprocess

import yaml

from tests.cluster import image
from tests.cluster.examples import as_written, with_pods
from tests.cluster.lab import IMAGE, SCRIPT
from tests.support import REPO, sample

CHART = REPO / "charts" / "hardpoint"
NAMESPACE = "hardpoint"


@functools.cache
def _helm():
    subprocess.run([SCRIPT, "install"], check=True)
    return subprocess.run(
        [SCRIPT, "which", "helm"], capture_output=True, text=True, check=True
    ).stdout.strip()


def template(values="", *flags, kubernetes="1.34.3", chart=CHART):
    """`values` is YAML text, or data."""
    command = [_helm(), "template", "hardpoint", chart, "-n", NAMESPACE, "--kube-version", kubernetes]
    text = values if isinstance(values, str) else json.dumps(values)
    return subprocess.run(
        [*command, *flags, "-f", "-"], input=text, capture_output=True, text=True, check=False
    )


def render(values="", *flags, **how):
    """The objects, by "Kind/name"."""
    done = template(values, *flags, **how)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.load_all(done.stdout, yaml.CSafeLoader))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in objects}


def example(path):
    """The objects of examples/PATH, with the lab's image and containers that stay."""
    objects = with_pods(as_written(path))
    for each in objects:
        if each["kind"] == "Pod":
            spec = each["spec"]
            spec["terminationGracePeriodSeconds"] = 1
            for container in spec["containers"] + spec.get("initContainers", []):
                container.update(image=IMAGE, command=["sleep", "3600"])
    return objects


class Release:
    def __init__(self, lab, directory):
        """The image is built once for each `directory`."""
        self.lab = lab
        self.values = {}
        lab.run("ctr", "-n", "k8s.io", "images", "import", image.build(directory))

    def helm(self, *args, **how):
        return self.lab.run("helm", "-n", NAMESPACE, *args, **how)

    def kubectl(self, *args, **how):
        return self.lab.kubectl("-n", NAMESPACE, *args, **how)

    def deploy(self, values, wait=True):
        """Install or upgrade."""
        self.values = values
        command = [
            "upgrade",
            "--install",
            "--reset-values",
            "--create-namespace",
            "hardpoint",
            CHART,
            "-f",
            "-",
        ]
        self.helm(*command, stdin=json.dumps(values))
        if wait:
            self.wait()

    def wait(self, seconds=180):
        command = ["rollout", "status", "daemonset,deployment", f"--timeout={seconds}s"]
        done = self.kubectl(*command, check=False, timeout=seconds + 60)
        assert done.returncode == 0, self.describe()
        self.lab.wait(lambda: not any("deletionTimestamp" in each["metadata"] for each in self.pods("agent")))

    def describe(self):
        logs = self.kubectl(
            "logs", "-l", "app.kubernetes.io/name=hardpoint", "--prefix", "--tail=30", check=False
        )
        return self.kubectl("get", "pods,events").stdout[-4000:] + logs.stdout

    def pods(self, component):
        return self.lab.get("-n", NAMESPACE, "pods", "-l", f"app.kubernetes.io/component={component}")[
            "items"
        ]

    def agent(self):
        """The node's one agent pod."""
        (only,) = self.pods("agent")
        return only

    def in_agent(self, *command, **how):
        return self.kubectl("exec", self.agent()["metadata"]["name"], "--", *command, **how)

    def log(self):
        return self.kubectl("logs", self.agent()["metadata"]["name"]).stdout

    def metric(self, name, **labels):
        """Through the API server's proxy."""
        pod = self.agent()
        port = pod["spec"]["containers"][0]["ports"][0]["containerPort"]
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/{pod['metadata']['name']}:{port}/proxy/metrics"
        return sample(self.lab.kubectl("get", "--raw", path, check=False).stdout, name, **labels)

    def as_agent(self, *args, stdin=None, bound=True):
        """kubectl with a token like the agent pod's."""
        agent = self.agent()
        binding = ["--bound-object-kind=Pod", f"--bound-object-name={agent['metadata']['name']}"] * bound
        token = self.kubectl("create", "token", agent["spec"]["serviceAccountName"], *binding).stdout.strip()
        return self.lab.kubectl("--token", token, *args, stdin=stdin, check=False)

    def traces(self):
        """The parts of the Node and of its disk that an agent could leave something in."""
        node = self.lab.node()
        places = [f"/var/lib/kubelet/{name}" for name in ("device-plugins", "plugins", "plugins_registry")]
        # The checkpoint is the kubelet's, and `find` goes on past a directory that is absent.
        found = self.lab.run("find", *places, "/run/cdi", "-not", "-name", "*_checkpoint", check=False)
        profiles = self.lab.run("find", "/var/lib/kubelet/seccomp", "-type", "f", check=False)
        return {
            "files": sorted(found.stdout.split() + profiles.stdout.split()),
            "spec": node["spec"],
            **{key: node["metadata"].get(key) for key in ("labels", "annotations")},
            **{key: node["status"][key] for key in ("capacity", "allocatable")},
        }

    def leftover_objects(self):
        """Of every kind that the API server can list. Events expire by themselves."""
        kinds = self.lab.kubectl("api-resources", "--verbs=list", "-o", "name").stdout.split()
        wanted = ",".join(kind for kind in kinds if not kind.startswith(("events", "componentstatuses")))
        names = self.lab.kubectl("get", wanted, "-A", "-o", "name").stdout.split()
        return [name for name in names if "hardpoint" in name and name != f"namespace/{NAMESPACE}"]
