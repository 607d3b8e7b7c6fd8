"""One guest and one agent serve the whole session. A guest that cannot boot is a failure, never a skip."""

import tempfile
from pathlib import Path

import pytest

from tests.kernel.node import CONFIG, Node
from tests.kernel.vm import Vm


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """An emulated guest keeps one core busy, so each has a worker of its own."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group("nitro" if item.path.parent.name == "nitro" else "mixed"))


@pytest.fixture(scope="session")
def vm():
    """A test leaves the hardware as it found it."""
    with tempfile.TemporaryDirectory(prefix="hp", dir="/tmp") as directory:  # short, for its sockets
        guest = Vm(Path(directory))
        try:
            guest.up()
            yield guest
        finally:
            guest.down()


@pytest.fixture(scope="session")
def _node(vm):
    node = Node(vm)
    node.up()
    yield node
    node.down()


@pytest.fixture
def node(_node):
    """A running agent with config.yaml, and no pods. After a test's own config, it may still be reloading."""
    _node.configure(CONFIG)
    if not _node.running:
        _node.start_agent()
    earlier = len(_node.log())
    yield _node
    print(log := _node.log()[earlier:])
    _node.delete(*_node.pods)
    assert "Traceback" not in log
