"""Doctor, cleanup and the chart know a provider by what it declares, so they serve the TPM example too."""

import asyncio
import fcntl
import re
import runpy

import pytest
import yaml

from hardpoint import Declaration
from hardpoint.agent.report import Report
from hardpoint.providers import installed
from tests.doctor.cluster import Cluster
from tests.fake_api import NODE, NODES, FakeApi
from tests.support import REPO, hardpoint

EXAMPLE = REPO / "examples/provider"
Tpm = runpy.run_path(EXAMPLE / "hardpoint_tpm.py")["Tpm"]
TPM = "example.com/tpm"


@pytest.fixture
def with_tpm(tmp_path):
    """The environment of a hardpoint that has the example installed."""
    metadata = tmp_path / "site" / "hardpoint_tpm-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: hardpoint-tpm\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[hardpoint.providers]\ntpm = hardpoint_tpm:Tpm\n")
    return {"PYTHONPATH": f"{metadata.parent}:{EXAMPLE}"}


def test_only_a_vendors_own_code_names_it():
    own = r"(providers|webhook|testing|onload_installer|cli/compat)/"
    own += r"|cli/(__init__|demo|nitro|onload|webhook)\.py"
    own += r"|config/values\.py|cli/cluster/agents\.py"  # the names of chart values and `compat` programs
    source = REPO / "src/hardpoint"
    others = [path for path in source.rglob("*.py") if not re.match(own, str(path.relative_to(source)))]
    vendor = re.compile(r"sgx|nitro|onload|solarflare|enclave|\bepc\b", re.IGNORECASE)
    assert others and [path for path in others if vendor.search(path.read_text())] == []


@pytest.mark.parametrize("asked", ["example.org/tpmrm", "example.com/tmp"])
def test_doctor_learns_names_from_the_agents(asked):
    cluster = Cluster()
    cluster.node("a", report=Report(declarations={"tpm": Tpm.declaration}))
    cluster.pod("p", {asked: 1})
    assert f" {TPM} in the manifest" in cluster.explain()


def test_doctor_runs_a_providers_checks_of_a_pod_and_outlives_a_broken_one():
    class Broken(Tpm, frozen=True):
        @classmethod
        def check_pod(cls, pod):
            raise KeyError("slip")

    cluster = Cluster()
    cluster.kinds = {"broken": Broken, "tpm": Tpm, **installed([])}
    cluster.node("a", {TPM: 8})
    cluster.pod("p", {TPM: 2}, "a")
    warnings = cluster.explain(level="warning")
    assert "container app: has one TPM twice" in warnings
    assert "broken: its checks of the pod failed: KeyError('slip')" in warnings


async def test_cleanup_removes_a_providers_leftovers(with_tpm, host, kubelet, short_path, tmp_path):
    lock = short_path / "state" / "tpm.lock"
    lock.parent.mkdir()
    flags = ["--host-root", host.root, "--state-dir", lock.parent, "--cdi-dir", short_path / "cdi"]
    flags += ["--kubelet-root", short_path, "--plugin-directory", short_path / "device-plugins"]
    with FakeApi(tmp_path) as api:
        amounts = {TPM: "0", "example.com/theirs": "0"}
        status = {"capacity": amounts, "allocatable": amounts}
        api.put(NODES, {"metadata": {"name": NODE}, "spec": {}, "status": status})
        with lock.open("w") as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            refused = hardpoint("cleanup", *flags, *api.flags, env=with_tpm)
        done = await asyncio.to_thread(hardpoint, "cleanup", *flags, *api.flags, env=with_tpm)
        assert "`tpm-provision` is running" in refused.stderr
        assert (done.returncode, done.stderr, lock.exists()) == (0, "", False)
        assert api.objects(NODES)[NODE]["status"]["capacity"] == {"example.com/theirs": "0"}


def test_a_leftover_cannot_be_a_path():
    with pytest.raises(ValueError, match="not a path"):
        Declaration(leftovers={"../kubelet": "oops"})


def test_classes_prints_values_for_the_chart(with_tpm):
    classes = yaml.safe_load(hardpoint("classes", "tpm", env=with_tpm).stdout)["dra"]["classes"]
    assert classes == {"tpm.example.com": {"resource": TPM, "selector": "", "extendedResource": True}}
    assert hardpoint("classes", "tpm").returncode == 2


def test_the_charts_own_classes_are_those_that_the_providers_declare():
    printed = hardpoint("classes", "nitro", "sgx", "onload").stdout
    assert printed == (REPO / "charts/hardpoint/device-classes.yaml").read_text()
