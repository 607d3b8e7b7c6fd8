"""Gives each test its cluster. One that cannot start is a failure, never a skip.

A module gets a cluster of its own, and may set GATES (feature gates), KUBERNETES (a version) and ADMISSION
(the API server's admission config). Two markers change that: `shared_cluster` and `core`, which
pyproject.toml describes. Clusters run side by side.
"""

from typing import NamedTuple

import pytest

from tests.cluster.lab import Lab
from tests.cluster.sticks import Sticks

# For `core` tests. The Makefile installs these.
OTHER_VERSIONS = {"containerd-2": {"containerd": "forky"}, "kubernetes-1.31": {"kubernetes": "1.31.4"}}
# Longest first, so that their waits overlap the other work. test_chart waits out the kubelet's five minutes.
FIRST = (
    "test_chart",
    "shared",
    "test_faults",
    "test_chart_operations",
    "test_doctor",
    "test_exclusivity",
    "test_recovery",
    "test_working_pods",
    "test_dra",
    "test_dra_ports",
    "test_webhook",
    "test_port_moves",
    "test_port_network",
)


class Group(NamedTuple):
    """Tests that one worker runs in order, on one cluster."""

    name: str
    versions: str

    @classmethod
    def of(cls, node, versions):
        return cls("shared" if node.get_closest_marker("shared_cluster") else node.path.stem, versions)


def pytest_generate_tests(metafunc):
    if "lab" not in metafunc.fixturenames:
        return
    others = []
    if core := metafunc.definition.get_closest_marker("core"):
        # hardpoint's DRA needs the newest Kubernetes.
        dra = core.kwargs.get("dra")
        others = [name for name, versions in OTHER_VERSIONS.items() if not (dra and "kubernetes" in versions)]
    usual = pytest.param("", id=pytest.HIDDEN_PARAM)
    metafunc.parametrize("lab", [usual, *others], indirect=True, scope="module")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    def group(item):
        return Group.of(item, item.callspec.params.get("lab", "") if hasattr(item, "callspec") else "")

    def order(item):
        name, versions = group(item)
        return bool(versions), (*FIRST, name).index(name), name, versions, written[item]

    written = {item: number for number, item in enumerate(items)}
    for item in items:
        item.add_marker(pytest.mark.xdist_group("-".join(group(item))))
    yield  # pytest reorders tests by their parameters
    items.sort(key=order)


@pytest.fixture(scope="session")
def kept():
    """The shared cluster by its Group, from one module to the next."""
    clusters = {}
    yield clusters
    for cluster in clusters.values():
        cluster.down()


@pytest.fixture(scope="module")
def lab(request, tmp_path_factory, kept):
    group, directory = Group.of(request.node, request.param), tmp_path_factory.mktemp("lab")
    reused = kept.pop(group, None)
    while kept:
        kept.popitem()[1].down()
    own = {name.lower(): getattr(request.module, name, "") for name in ("GATES", "KUBERNETES", "ADMISSION")}
    assert not (group.name == "shared" and any(own.values())), "a shared cluster takes no settings"
    cluster = reused or Lab(directory, **own | OTHER_VERSIONS.get(group.versions, {}))
    cluster.directory = directory
    try:
        if not reused:
            cluster.up()
        devices = cluster.device_files()
        yield cluster
        if group.name == "shared":
            cluster.tidy(devices)
            kept[group] = cluster
    finally:
        if group not in kept:
            cluster.down()


@pytest.fixture(scope="module")
def _sticks(lab):
    return Sticks(lab)


@pytest.fixture
def sticks(_sticks):
    """The test starts an agent with it."""
    yield _sticks
    _sticks.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and (cluster := getattr(item, "funcargs", {}).get("lab")):
        for number, process in list(enumerate(cluster.processes))[-3:]:
            report.sections.append((f"process {number} on the node", process.log()[-4000:]))
    return report
