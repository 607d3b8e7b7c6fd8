"""The profile that the agent keeps for enclave pods. tests/cluster compares it with the runtimes' own."""

import json

import pytest

from hardpoint.controllers import seccomp
from hardpoint.providers.nitro.seccomp import profile
from hardpoint.testing import simulate
from tests.support import eventually, reported


@pytest.fixture
def directory(kubelet):
    made = seccomp.profile_directory(kubelet.root)
    made.mkdir(parents=True)
    return made


async def test_it_comes_with_the_hardware_and_is_put_right_at_a_start(host, kubelet, start_agent, directory):
    simulate(host.root, "sgx")
    (directory / "theirs.json").write_text("{}")
    agent = await start_agent()
    await kubelet.until_allocatable("sgx.intel.com/enclave", 110)
    assert [path.name for path in directory.iterdir()] == ["theirs.json"]

    simulate(host.root, "nitro")
    ours = directory / "nitro-enclaves.json"
    await eventually(ours.exists)
    assert json.loads(ours.read_text())["defaultAction"] == "SCMP_ACT_ERRNO"
    await agent.stop()
    ours.write_text("an older one")
    await start_agent()
    await eventually(lambda: ours.read_text() == profile())
    assert sorted(path.name for path in directory.iterdir()) == ["nitro-enclaves.json", "theirs.json"]


async def test_an_agent_that_was_given_no_directory_makes_none_and_says_so(host, kubelet, start_agent):
    simulate(host.root, "nitro")
    agent = await start_agent()
    directory = str(seccomp.profile_directory(kubelet.root))
    await eventually(lambda: reported(agent.port, "missingSeccompDir") == directory)
    await eventually(lambda: directory in agent.log())
    await agent.stop()
    assert not (kubelet.root / "seccomp").exists()
