"""When doctor recommends `dra.extendedResources`. tests/cluster/test_reboot.py shows that it works."""

import pytest

from hardpoint.agent.report import Report, Served
from hardpoint.cli.cluster.fleet import Fleet
from hardpoint.cli.cluster.usage import Usage
from hardpoint.cli.doctor.reboots import check_reboots
from hardpoint.clients.kube import ApiError

STICK = "devic.es/stick"


class ApiServer:
    def __init__(self, feature):
        self.feature, self.writes = feature, []

    async def create(self, path, body, **params):
        self.writes.append(params)
        if self.feature == "forbidden":
            raise ApiError(403, "forbidden")
        return body if self.feature == "on" else body | {"spec": {}}


async def check(server, served, held):
    fleet = Fleet(reports={"a": Report(resources={STICK: served})})
    return await check_reboots(server, fleet, {"a": {STICK: Usage(STICK, served.api, 1, 1 - held, held, 0)}})


async def test_it_is_recommended_for_a_held_device_plugin_resource():
    server = ApiServer("on")
    (finding,) = await check(server, Served(), held=1)
    assert STICK in finding.cause and "dra.extendedResources=true" in finding.remedy
    assert server.writes == [{"dryRun": "All"}]


@pytest.mark.parametrize("feature", ["off", "forbidden"])
async def test_it_is_not_recommended_unless_the_cluster_is_known_to_have_the_feature(feature):
    assert await check(ApiServer(feature), Served(), held=1) == []


@pytest.mark.parametrize(
    ("served", "held"), [(Served(), 0), (Served(api="dra"), 1), (Served(for_multus=True), 1)]
)
async def test_the_api_server_is_not_asked_where_nothing_would_be_gained(served, held):
    server = ApiServer("on")
    assert (await check(server, served, held), server.writes) == ([], [])
