"""Which pods are agents, and how to ask one through the API server.

The chart's agents have its labels. One in `compat` mode keeps the labels of the plugin that it replaced,
and is known by its arguments. Any tenant can give a pod such labels or arguments, and would then be sent the
page key and be believed. So an agent must also mount a directory of its node, as every real one does.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import msgspec

from hardpoint._util.errors import HardpointError
from hardpoint.agent.page_access import KEY_ANNOTATION, KEY_HEADER, REFUSAL
from hardpoint.cli.cluster.objects import (
    Object,
    affinity_terms,
    annotations_of,
    containers,
    labels_of,
    name_of,
    namespace_of,
)
from hardpoint.cli.cluster.queries import pod_path, pods_in
from hardpoint.clients.kube import ApiError, Client

Page = TypeVar("Page")

AGENTS = "app.kubernetes.io/name=hardpoint,app.kubernetes.io/component=agent"
COMPAT_AGENTS = ("nitro", "sgx", "sfc", "onload", "generic", "sriov")

_COMPAT = re.compile(rf"(?:^|(?:^|[\s/])hardpoint\s+)compat\s+({'|'.join(COMPAT_AGENTS)})(?:\s|$)")
_LISTEN = re.compile(r"\s--?listen(?:=|\s+)(\S*)")
_DEFAULT_PORT = 8080


class NoAnswerError(HardpointError):
    """An agent cannot be asked. The message says why."""


class Endpoint(NamedTuple):
    """Where the API server's proxy leads to an agent's pages."""

    path: str
    keys: tuple[str, ...]  # The agent takes one of these, as agent/page_access.py explains.

    async def ask(self, client: Client, page: str, kind: type[Page]) -> Page:
        try:
            answer = await client.get(f"{self.path}/{page}", {KEY_HEADER: " ".join(self.keys).strip()})
            return msgspec.convert(answer, kind)
        except msgspec.ValidationError as error:
            raise NoAnswerError("the agent is of a release that this one does not understand") from error
        except ApiError as error:
            if REFUSAL in str(error):
                why = f"the agent wants the key in its Node's annotation {KEY_ANNOTATION}"
                raise NoAnswerError(f"{why}, which your role must read and the agent write") from error
            if error.status == 403:
                proxied = "pods" if "/pods/" in self.path else "nodes"
                raise NoAnswerError(f"your role cannot get {proxied}/proxy") from error
            if error.status == 404 and page != "report":
                raise NoAnswerError("it is cleaning up") from error
            raise NoAnswerError(str(error)) from error


class AgentPod(NamedTuple):
    pod: Object
    program: str  # This is the program of `compat`, or empty for the chart's agent.
    port: int | None

    def endpoint(self, node: Object | None) -> Endpoint:
        if self.port is None:
            advice = "add --listen=:8080, or any free port, to its arguments"
            raise NoAnswerError(f"`compat {self.program}` opens no port: {advice}")
        path = pod_path(namespace_of(self.pod), name_of(self.pod))
        # A static pod has one UID on its node, and another in the API server.
        uid = annotations_of(self.pod).get("kubernetes.io/config.mirror") or self.pod["metadata"]["uid"]
        return Endpoint(f"{path}:{self.port}/proxy", (page_key(node), uid))


def page_key(node: Object | None) -> str:
    key = annotations_of(node or {}).get(KEY_ANNOTATION, "")
    return key if key.isascii() and key.isprintable() else ""


async def running_agents(client: Client, node: str, namespace: str = "") -> list[AgentPod]:
    """A role that cannot list all pods looks in `namespace`."""
    running = f"spec.nodeName={node},status.phase=Running"
    try:
        pods = await client.list_all("/api/v1/pods", fieldSelector=running)
    except ApiError as error:
        if error.status != 403 or not namespace:
            raise
        pods = await client.list_all(pods_in(namespace), fieldSelector=running)
    agents = agents_by_node(pods).get(node, [])
    listening = [agent for agent in agents if agent.port]
    # If none listens, asking the first gives an error that says how to make it.
    return listening or agents


def agent_in(pod: Object) -> AgentPod | None:
    """The agent that a pod, or a DaemonSet's template, runs."""
    if not any("hostPath" in volume for volume in pod["spec"].get("volumes") or ()):
        return None
    for container in pod["spec"].get("containers") or ():
        line = " ".join([*(container.get("command") or ()), *(container.get("args") or ())])
        compat = _COMPAT.search(line)
        if compat:
            return AgentPod(pod, compat[1], _compat_port(container, compat[1], line))
    if _has_chart_labels(pod):
        return AgentPod(pod, "", _http_port(containers(pod)) or _DEFAULT_PORT)
    return None


def runs_agents(daemon_set: Object) -> bool:
    return bool(agent_in(daemon_set["spec"]["template"]))


def _has_chart_labels(item: Object) -> bool:
    labels = {f"{key}={value}" for key, value in labels_of(item).items()}
    return labels.issuperset(AGENTS.split(","))


def agents_by_node(pods: Iterable[Object]) -> dict[str, list[AgentPod]]:
    """A node can have the chart's agent, which comes first, and one for each replaced plugin."""
    found: dict[str, dict[tuple[str, str], AgentPod]] = defaultdict(dict)
    # Terminating pods come first, so that their successors take their place.
    for pod in sorted(pods, key=lambda pod: "deletionTimestamp" not in pod["metadata"]):
        agent = agent_in(pod)
        if agent is None:
            continue
        node = _node_of(pod)
        owner = f"{namespace_of(pod)}/{pod['metadata'].get('generateName', name_of(pod))}"
        if node:
            found[node][agent.program, owner if agent.program else ""] = agent
    return {node: [agents[key] for key in sorted(agents)] for node, agents in found.items()}


def _node_of(pod: Object) -> str:
    """A DaemonSet's pod that is not scheduled yet names its node in its affinity."""
    if pod["spec"].get("nodeName"):
        return str(pod["spec"]["nodeName"])
    for term in affinity_terms(pod["spec"]):
        for field in term.get("matchFields") or ():
            return str(field["values"][0])
    return ""


def _http_port(among: Iterable[Object]) -> int | None:
    for container in among:
        for port in container.get("ports") or ():
            if port.get("name") == "http":
                return int(port["containerPort"])
    return None


def _compat_port(container: Object, program: str, line: str) -> int | None:
    """An address that the pod's spec does not spell out is left to the container's ports."""
    address = _listen_address(container, program, line)
    named_port = _http_port([container])
    if address is None:
        listens_by_default = program == "generic"
        return named_port or (_DEFAULT_PORT if listens_by_default else None)
    if not address:
        return None
    port = re.search(r":([0-9]{1,5})$", address)
    return int(port[1]) if port else named_port or _DEFAULT_PORT


def _listen_address(container: Object, program: str, line: str) -> str | None:
    """The last flag wins, and any flag beats a variable. The kubelet expands `$(NAME)` in both."""
    env = {variable["name"]: variable.get("value", "?") for variable in container.get("env") or ()}
    variables = ("HARDPOINT_LISTEN", "LISTEN") if program == "generic" else ("HARDPOINT_LISTEN",)
    given = list(reversed(_LISTEN.findall(line)))
    given += [env[name] for name in variables if env.get(name)]
    if not given:
        return None
    return re.sub(r"\$\((\w+)\)", lambda reference: env.get(reference[1], "?"), given[0].strip("\"'"))
