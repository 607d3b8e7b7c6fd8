"""These tests have a guest of their own, whose pool has a core for each of four enclaves."""

import signal
import tempfile
from pathlib import Path

import pytest

from tests.enclave_pods import CPUS, SLOT
from tests.kernel.nitro.machine import FOUR_CORES, NitroNode, NitroVm

RECIPE_CONFIG = "nitro: {advertiseCpus: true, owner: container}"


@pytest.fixture(scope="package")
def vm():
    with tempfile.TemporaryDirectory(prefix="hp", dir="/tmp") as directory:  # short, for its sockets
        guest = NitroVm(Path(directory))
        try:
            guest.up()
            yield guest
        finally:
            guest.down()


@pytest.fixture(scope="package")
def _nitro_node(vm):
    node = NitroNode(vm)
    node.up()
    status, output = node.reserve(*FOUR_CORES)
    assert status == 0, output
    vm.shell("mkdir -p /var/lib/kubelet/seccomp/hardpoint")  # as the chart's volume does

    yield node
    node.down()


@pytest.fixture(scope="package", params=["device-plugin", "dra"])
def agent_flags(request, _nitro_node):
    """One agent serves the tests of each API."""
    yield "--api", request.param
    if _nitro_node.running:
        _nitro_node.stop_agent()


@pytest.fixture
def node(_nitro_node, agent_flags):
    """A running agent with the recipe's config, and no pods."""
    node = _nitro_node
    node.configure(RECIPE_CONFIG)
    if not node.running:
        node.start_agent(*agent_flags)
    earlier = len(node.log())
    node.wait_offered(SLOT, 4)
    node.wait_offered(CPUS, 8)
    yield node
    print(log := node.log()[earlier:])
    for name in node.exit_statuses():
        node.delete_pod(name, signal.SIGKILL)
    assert "Traceback" not in log
    assert node.vm.slots() == []
