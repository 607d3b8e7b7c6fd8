"""Webhook replicas on the lab's node, behind a real Service and with only the documented RBAC."""

import json
import signal
import sys

import yaml

from tests.cluster.lab import NODE_IP
from tests.support import HARDPOINT, REPO

NAMESPACE = "hardpoint"
SERVICE = "hardpoint-webhook"
SECRET = "hardpoint-webhook-tls"
HOST = f"{SERVICE}.{NAMESPACE}.svc"
CONFIGURATION = "mutatingwebhookconfiguration/hardpoint"
ALIAS = "kubernetes.azure.com/sgx_epc_mem_in_MiB"
_METRICS_OFFSET = 100


def documented_objects():
    """The objects that the manual gives for the webhook, so that what it says is what is tested."""
    return list(yaml.safe_load_all((REPO / "examples/webhook.yaml").read_text()))


def namespaced(kind, name, api_version="v1", **fields):
    metadata = {"name": name, "namespace": NAMESPACE}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


class Replicas:
    def __init__(self, lab):
        self.lab = lab
        self.processes = {}
        lab.kubectl("create", "namespace", NAMESPACE)
        lab.apply(
            namespaced("ServiceAccount", SERVICE),
            namespaced("Service", SERVICE, spec={"ports": [{"name": "https", "port": 443}]}),
            namespaced("Secret", SECRET),
            *documented_objects(),
        )
        for scope in ("role", "clusterrole"):
            account = f"--serviceaccount={NAMESPACE}:{SERVICE}"
            lab.kubectl(
                "-n", NAMESPACE, "create", f"{scope}binding", SERVICE, f"--{scope}={SERVICE}", account
            )
        config = yaml.safe_load(lab.kubeconfig.read_text())
        token = lab.kubectl("-n", NAMESPACE, "create", "token", SERVICE).stdout.strip()
        config["users"][0]["user"]["token"] = token
        config["contexts"][0]["context"]["namespace"] = NAMESPACE
        self.kubeconfig = lab.directory / "webhook-kubeconfig"
        self.kubeconfig.write_text(json.dumps(config))

    def launch(self, *ports):
        for port in ports:
            listen = [
                "--listen",
                f"{NODE_IP}:{port}",
                "--metrics-listen",
                f"127.0.0.1:{port + _METRICS_OFFSET}",
            ]
            self.processes[port] = self.lab.start(
                *HARDPOINT, "webhook", "--kubeconfig", self.kubeconfig, "--epc-alias", ALIAS, *listen
            )

    def start(self, *ports):
        """All at once. Each becomes an endpoint when it is ready, as a pod would."""
        self.launch(*ports)
        for port in ports:
            self.lab.wait(lambda port=port: self.readiness(port) == "ok\n")
            endpoint = namespaced(
                "EndpointSlice",
                f"replica-{port}",
                "discovery.k8s.io/v1",
                addressType="IPv4",
                endpoints=[{"addresses": [NODE_IP], "conditions": {"ready": True}}],
                ports=[{"name": "https", "port": port}],
            )
            endpoint["metadata"]["labels"] = {"kubernetes.io/service-name": SERVICE}
            self.lab.apply(endpoint)

    def stop(self, port, how=signal.SIGTERM):
        """Gives the exit status."""
        self.lab.kubectl("-n", NAMESPACE, "delete", "endpointslice", f"replica-{port}", "--ignore-not-found")
        return self.processes.pop(port).stop(how)

    def kill_all(self):
        for port in list(self.processes):
            self.stop(port, signal.SIGKILL)

    def readiness(self, port):
        return self.lab.http_get("/readyz", port + _METRICS_OFFSET)

    def logs(self):
        return "".join(process.log() for process in self.processes.values())

    def secret(self):
        found = self.lab.kubectl("-n", NAMESPACE, "get", "secret", SECRET, "-o", "json", check=False)
        return json.loads(found.stdout or "{}").get("data", {})

    def set_secret(self, data):
        self.lab.kubectl("replace", "-f", "-", stdin=json.dumps(namespaced("Secret", SECRET, data=data)))

    def served(self):
        """The certificates that the replicas present, in PEM."""
        script = "import ssl, sys; print(ssl.get_server_certificate((sys.argv[1], int(sys.argv[2]))), end='')"
        return {self.lab.run(sys.executable, "-c", script, NODE_IP, port).stdout for port in self.processes}
