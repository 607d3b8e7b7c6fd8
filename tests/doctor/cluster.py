"""A cluster of several nodes, made of lists, for doctor to read."""

import asyncio
import re
from urllib.parse import unquote

import msgspec

from hardpoint.cli.cluster.agents import AGENTS
from hardpoint.cli.doctor.pod import explain_pod
from hardpoint.clients.kube import ApiError, Client
from hardpoint.providers import installed

LABELS = dict(pair.split("=") for pair in AGENTS.split(","))
ON_THE_HOST = [{"name": "plugins", "hostPath": {"path": "/var/lib/kubelet/device-plugins"}}]
READY = [{"type": "Ready", "status": "True"}]


class Cluster(Client):
    """Answers from lists of objects, by the last word of each path."""

    def __init__(self):
        self.objects, self.reports, self.forbidden = {"nodes": [], "pods": []}, {}, ()
        self.kubelet_configs = {}
        self.kinds = installed([])

    async def get(self, path, headers=None, /, **params):
        if agent := re.search(r"/agent-(\w+):8080/proxy/report$", path):
            if "proxy" in self.forbidden:
                raise ApiError(403, "forbidden")
            return msgspec.to_builtins(self.reports[agent[1]])
        if kubelet := re.search(r"/nodes/(\w+)/proxy/configz$", path):
            if "configz" in self.forbidden:
                raise ApiError(403, "forbidden")
            config = self.kubelet_configs.get(kubelet[1], {})
            if isinstance(config, Exception):
                raise config
            return {"kubeletconfig": config}
        if path in self.forbidden:
            raise ApiError(403, "forbidden")
        *_, kind, last = map(unquote, path.split("/"))
        if "limit" in params:
            items = self.objects.get(last, [])
            if "/namespaces/" in path:
                items = [item for item in items if item["metadata"].get("namespace") == kind]
            return {"metadata": {}, "items": items}
        for each in self.objects.get(kind, ()):
            if each["metadata"]["name"] == last:
                return each
        raise ApiError(404, "not found")

    def node(self, name, capacity=None, allocatable=None, report=None, labels=None, taints=()):
        status = {"capacity": capacity, "allocatable": allocatable or capacity, "conditions": READY}
        metadata = {"name": name, "labels": labels}
        self.objects["nodes"].append({"metadata": metadata, "spec": {"taints": taints}, "status": status})
        if report:
            self.reports[name] = report
            self.pod(f"agent-{name}", {}, name, volumes=ON_THE_HOST)["metadata"]["labels"] = LABELS

    def pod(self, name, limits, node=None, **spec):
        spec |= {"nodeName": node, "containers": [{"name": "app", "resources": {"limits": limits}}]}
        status = {"phase": "Running", "conditions": READY} if node else {"phase": "Pending"}
        made = {
            "metadata": {"namespace": "default", "name": name, "uid": name},
            "spec": spec,
            "status": status,
        }
        self.objects["pods"].append(made)
        return made

    def compat_agent(self, name, node, *args):
        made = self.pod(name, {}, node, volumes=ON_THE_HOST)
        made["spec"]["containers"][0]["args"] = ["compat", *args]
        return made

    def explain(self, name="p", level="failure"):
        found = asyncio.run(explain_pod(self, self.kinds, "default", name))
        return "\n".join(
            f"{each.subject}: {each.cause} -> {each.remedy}" for each in found if each.level == level
        )
