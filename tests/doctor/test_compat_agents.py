"""Agents that stand in a replaced plugin's DaemonSet have none of the chart's labels."""

import asyncio

import pytest

from hardpoint.agent.report import Replicas, Report, Served
from hardpoint.cli.cluster.agents import COMPAT_AGENTS, agent_in
from hardpoint.cli.cluster.fleet import read_fleet
from hardpoint.cli.cluster.reports import fetch_reports
from hardpoint.cli.cluster.usage import in_cluster
from hardpoint.cli.compat.programs import PROGRAMS
from hardpoint.cli.doctor.agent_pods import check_agent_pods
from tests.doctor.cluster import LABELS, ON_THE_HOST, Cluster

FUSE, NITRO = "devic.es/fuse", "aws.ec2.nitro/nitro_enclaves"


def env(**variables):
    return [{"name": name, "value": value} for name, value in variables.items()]


@pytest.mark.parametrize(
    ("container", "found"),
    [
        ({"args": ["compat", "generic", "--device", "{}"]}, ("generic", 8080)),
        ({"args": ["compat", "generic"], "env": env(LISTEN=":9000")}, ("generic", 9000)),
        ({"args": ["compat", "generic", "--listen="]}, ("generic", None)),
        ({"args": ["compat", "nitro"], "env": env(LISTEN=":9000")}, ("nitro", None)),
        ({"args": ["compat", "sgx", "-listen", ":1"], "env": env(HARDPOINT_LISTEN=":2")}, ("sgx", 1)),
        ({"args": ["compat", "sgx", "--listen=[$(IP)]:$(PORT)"], "env": env(PORT="3")}, ("sgx", 3)),
        ({"command": ["/opt/bin/hardpoint", "compat"], "args": ["sfc", "--listen=:4"]}, ("sfc", 4)),
        ({"command": ["sh", "-c", "exec hardpoint compat onload --listen ':5'"]}, ("onload", 5)),
        ({"args": ["compat", "sgx-webhook"]}, None),
        ({"command": ["other"], "args": ["compat", "nitro"]}, None),
    ],
)
def test_an_agent_is_known_by_its_arguments(container, found):
    agent = agent_in({"metadata": {}, "spec": {"containers": [container], "volumes": ON_THE_HOST}})
    assert (agent and (agent.program, agent.port)) == found


def test_every_compat_agent_is_looked_for():
    assert PROGRAMS.keys() - set(COMPAT_AGENTS) == {"sgx-webhook"}


def serving(resource, path, **more):
    return Report({resource: Served(replicas=[Replicas(["a"], files={path: "rw"}, name=path)])}, **more)


def fleet_of(cluster, namespace=""):
    fleet = asyncio.run(read_fleet(cluster, cluster.kinds, namespace=namespace))
    asyncio.run(fetch_reports(cluster, fleet, fleet.nodes))
    return fleet


def test_a_tenants_pod_that_only_looks_like_an_agent_is_not_asked():
    cluster = Cluster()
    cluster.node("n", {FUSE: 1}, report=serving(FUSE, "/dev/fuse"))
    cluster.pod("agent-labels", {}, "n")["metadata"]["labels"] = LABELS
    cluster.pod("agent-args", {}, "n")["spec"]["containers"][0]["args"] = ["compat", "generic"]
    cluster.reports |= dict.fromkeys(("labels", "args"), serving("devic.es/forged", "/dev/forged"))
    fleet = fleet_of(cluster)
    assert fleet.answered == {"default/agent-n"}
    assert list(fleet.reports["n"].resources) == [FUSE]


def test_a_node_with_several_agents():
    cluster = Cluster()
    cluster.node("n", {FUSE: 1, NITRO: 1}, report=serving("devic.es/new", "/dev/new", observing=True))
    for name, args in {"generic": [], "nitro": ["--listen=:8080"], "sgx": []}.items():
        cluster.compat_agent(f"agent-{name}", "n", name, *args)
    cluster.reports |= {"generic": serving(FUSE, "/dev/fuse"), "nitro": serving(NITRO, "/dev/nitro_enclaves")}
    fleet = fleet_of(cluster)
    names = {name: each.names(["a"]) for name, each in in_cluster(fleet)["n"].items()}
    assert names == {FUSE: "/dev/fuse", NITRO: "/dev/nitro_enclaves"}
    (unheard,) = check_agent_pods(fleet, "n")
    assert "`compat sgx` opens no port: add --listen" in unheard.cause

    cluster.forbidden = ("/api/v1/pods",)
    assert not fleet_of(cluster).reports
    assert fleet_of(cluster, "default").reports == fleet.reports
