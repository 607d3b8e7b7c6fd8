"""`hardpoint compat` as a process, against the embedded kubelet."""

import json
import os
from pathlib import Path

import pytest

from hardpoint.cli.compat.programs import PROGRAMS
from hardpoint.testing import simulate
from tests.support import HARDPOINT, eventually, free_port, hardpoint, http_get, metric

COMPAT = [*HARDPOINT, "compat"]
FUSE = "{name: fuse, groups: [{count: 3, paths: [{path: /dev/fuse}]}]}"
FUSE_0 = "a68db766f638034740111848aafee2d2dcd6b642"


def configured(name, *words, **environ):
    program = PROGRAMS[name]
    return program.prepare(program.read(words, environ)).load()


def listening_ports(pid):
    sockets = {os.readlink(entry) for entry in Path(f"/proc/{pid}/fd").iterdir() if entry.exists()}
    tables = Path(f"/proc/{pid}/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


async def test_nitro_serves_only_nitro_and_opens_no_port(host, kubelet, start_agent):
    simulate(host.root, "nitro", "sgx")
    env = {"MAX_ENCLAVES_PER_NODE": "2", "ENCLAVE_CPU_ADVERTISEMENT": "T", "HARDPOINT_LISTEN": ""}
    agent = await start_agent("nitro", "-logtostderr=true", "-v=0", command=COMPAT, env=env)
    await kubelet.until_allocatable("aws.ec2.nitro/nitro_enclaves", 2)
    await kubelet.until_allocatable("aws.ec2.nitro/nitro_enclaves_cpus", 4)
    assert len(kubelet.devices) == 2
    assert listening_ports(agent.process.pid) == []
    assert await agent.stop() == 0


async def test_sgx_flags_beat_pods_per_core_and_a_stray_word_is_reported(host, kubelet, start_agent):
    simulate(host.root, "sgx")
    words = ["-enclave-limit", "7", "--dcap-infra-resources", "false", "-provision-limit=1"]
    agent = await start_agent("sgx", *words, command=COMPAT, env={"PODS_PER_CORE": "2"})
    await kubelet.until_allocatable("sgx.intel.com/enclave", 7)
    await kubelet.until_allocatable("sgx.intel.com/provision", 2 * len(os.sched_getaffinity(0)))
    await kubelet.until_allocatable("sgx.intel.com/qe", 1)
    assert "ignored, as by the replaced program: 'false -provision-limit=1'" in agent.log()
    assert len(listening_ports(agent.process.pid)) == 1


async def test_generic_keeps_its_variables_ids_health_path_and_metrics(host, kubelet, start_agent):
    host.plug("/dev/fuse")
    port, resource = free_port(), "squat.ai/fuse"
    env = {"DOMAIN": "squat.ai", "LISTEN": f"127.0.0.1:{port}", "HARDPOINT_LISTEN": "", "VERSION": "1.2"}
    agent = await start_agent("generic", "--device", FUSE, command=COMPAT, env=env)
    await kubelet.until_allocatable(resource, 3)
    assert FUSE_0 in kubelet.devices[resource]
    assert http_get(port, "/health")[0] == 200

    def figures():
        names = ("devices", "allocations_total", "restarts_total")
        return [metric(port, f"generic_device_plugin_{name}", resource=resource) for name in names]

    assert figures() == [3, 0, 0]
    await kubelet.admit("two-copies", resource, 2)
    await eventually(lambda: metric(port, "hardpoint_registrations_total", resource=resource) == 1)
    await kubelet.restart()
    await eventually(lambda: figures() == [3, 1, 1])
    host.remove("/dev/fuse")
    await eventually(lambda: figures() == [0, 1, 1])
    assert all(json.loads(line)["message"] for line in agent.log().splitlines())


async def test_amds_flags_shape_the_grant(host, kubelet, start_agent):
    simulate(host.root, "onload").path("/opt/onload").rename(host.path("/opt/amd"))
    words = "-maxPods=3 -setPreload=false -mountOnload=true -needNic -hostOnloadPath=/opt/amd"
    words += " -baseMountPath=/base -binMountPath=/b -libMountPath=/l"
    await start_agent("onload", *words.split(), command=COMPAT)
    await kubelet.until_allocatable("amd.com/onload", 3)
    grant = await kubelet.admit("trader", "amd.com/onload")
    mounts = {mount.container_path: mount.host_path for mount in grant.mounts}
    assert mounts["/base/l/libonload.so"] == "/opt/amd/usr/lib64/libonload.so"
    assert mounts["/base/b/onload"] == "/opt/amd/usr/bin/onload"
    assert "LD_PRELOAD" not in grant.env


def test_sfcs_arguments_beat_its_variables():
    words = ["201811", "SFC9", "old", "example.com/nic", "https://unused", "my.key", "-logtostderr=true"]
    config = configured("sfc", *words, ONLOAD_VERSION="1")
    (onload,) = config.providers.values()
    assert (onload.mode, onload.version, onload.match) == ("exclusive", "201811", "SFC9")
    assert (onload.socket_name, onload.resource, onload.annotation_key) == (
        "old",
        "example.com/nic",
        "my.key",
    )
    assert config.options.listen == ""
    assert configured("sfc", ONLOAD_VERSION="1").providers["onload"].version == "1"


def test_generic_finds_its_file_and_flag_beats_variable_beats_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yml").write_text(f"domain: file\nlog-level: warn\ndevice: [{FUSE}]")
    options = configured("generic").options
    assert (options.domain, options.log_level, options.listen) == ("file", "warn", ":8080")
    assert configured("generic", DOMAIN="variable", CONFIG="/absent").options.domain == "variable"
    assert configured("generic", "stray", "--domain", "flag", DOMAIN="variable").options.domain == "flag"
    assert list(configured("generic", '--device={"name": "tun"}').providers) == ["devices/file/tun"]


def test_generic_reads_usb_ids_as_typed():
    device = "{name: ftdi, groups: [{usb: [{vendor: 0403, product: 1e10}]}]}"
    (provider,) = configured("generic", "--device", device).providers.values()
    assert provider.groups[0].usb[0].ids == "0403:1e10"


@pytest.mark.parametrize(
    ("words", "level"),
    [(["-v=3"], "info"), (["--v", "4"], "debug"), (["-v=9", "--log-level=error"], "error")],
)
def test_verbosity(words, level):
    assert configured("sgx", *words).options.log_level == level


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sgx", "-enclave-limit=-1"], "enclaveLimit: -1 will not do"),
        (["sgx", "-enclavelimit=1"], "did you mean --enclave-limit?"),
        (["sgx-webhook", "--log-level=loud"], "'loud' will not do"),
        (["sfc", "201811", "-logtostderr=true"], "got 1 arguments; give these six"),
        (["sfc", "$(ONLOAD_VERSION)", *"abcde"], "env lacks ONLOAD_VERSION"),
        (["onload", "-mountOnload"], "set setPreload: false"),
        (["generic"], "no device to serve"),
        (["generic", "--config", "/nonexistent.yaml"], "/nonexistent.yaml: No such file"),
        (["generic", "--device", FUSE, "--device", "/dev/tun"], "--device number 2: write one device"),
        (["generic", "--device", "name: ab\ngroups: [{count: x}]"], "--device number 1, line 2"),
    ],
)
def test_mistakes_get_one_line(words, message, tmp_path):
    env = {"HARDPOINT_LISTEN": "127.0.0.1:0", "HARDPOINT_PLUGIN_DIRECTORY": str(tmp_path)}
    done = hardpoint("compat", *words, env=env)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert message in done.stderr


@pytest.mark.parametrize(("words", "env"), [(["nitro", "-version"], {}), (["generic"], {"VERSION": "true"})])
def test_version(words, env):
    assert hardpoint("compat", *words, env=env).stdout == hardpoint("--version").stdout


@pytest.mark.parametrize("name", PROGRAMS)
def test_help_lists_every_flag(name):
    shown = hardpoint("compat", name, "-help").stdout.split()
    assert {f"-{flag}" for flag in PROGRAMS[name].flags} <= set(shown)
