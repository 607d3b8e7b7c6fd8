"""Both commands as a user runs them on a node, with a real agent and the embedded kubelet."""

import asyncio
import json
import os
import time

import msgspec
import pytest
from msgspec.structs import replace

from hardpoint import Device, Finding, Grant, Host, Provider, Resource, Scan
from hardpoint.agent import host_settings
from hardpoint.agent.report import Kubelet, Replicas, Report, Served
from hardpoint.cli.doctor.agent import check_agent
from hardpoint.cli.doctor.runtime import check_access, check_cdi
from hardpoint.cli.scope import report_here
from hardpoint.config import Source
from hardpoint.testing import simulate
from tests.fake_api import NODE, NODES, FakeApi
from tests.old_plugin import OldPlugin
from tests.support import eventually, hardpoint, http_get, reported

NITRO = "aws.ec2.nitro/nitro_enclaves"
POD_UID = "0b9f6c1e-58d7-4c5e-9a53-0d6d3a1f7b11"


@pytest.fixture
def run(host, kubelet):
    async def command(*args):
        places = {
            "HOST_ROOT": host.root,
            "PLUGIN_DIRECTORY": kubelet.plugin_directory,
            "KUBELET_ROOT": kubelet.root,
            "STATE_DIR": kubelet.root / "hardpoint",
        }
        env = {f"HARDPOINT_{name}": str(path) for name, path in places.items()}
        done = await asyncio.to_thread(hardpoint, *args, env=env)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return command


@pytest.fixture
def doctor(run):
    async def found(*args, level="failure"):
        """By subject."""
        done = await run("doctor", "-o", "json", *args)
        findings = json.loads(done.stdout)["findings"]
        assert done.returncode == any(each["level"] == "failure" for each in findings)
        assert all(each["remedy"] for each in findings if each["level"] != "ok")
        return {
            each["subject"]: f"{each['cause']} -> {each['remedy']}"
            for each in findings
            if each["level"] == level
        }

    return found


async def test_ports_through_dra_without_nri(host, tmp_path, doctor):
    simulate(host.root, "onload")
    (config := tmp_path / "ports.yaml").write_text("onload: {mode: exclusive, api: dra}")
    found = await doctor("--config", config, "--nri-socket", tmp_path / "nri.sock")
    assert any(
        "2 of 2 unhealthy: NRI does not answer" in each and "disable = false" in each
        for each in found.values()
    ), found


async def test_all_is_well_only_once_an_agent_serves(host, kubelet, start_agent, doctor, run):
    assert await doctor() == {}  # a node with no hardware needs no agent
    simulate(host.root, "nitro", "sgx", "onload")
    ((unserved, cause),) = (await doctor()).items()
    assert NITRO in unserved and "amd.com/onload" in unserved and "not registered" in cause
    await start_agent()
    await kubelet.until(lambda: len(kubelet.devices) == 4)
    assert await doctor() == {}
    shown = (await run("doctor")).stdout
    assert f"ok       {NITRO}: 4 healthy" in shown and "ok       Onload:" in shown
    assert f"add {os.getegid()} to the pod's securityContext.supplementalGroups" in shown
    directory = kubelet.root / "seccomp/hardpoint"
    assert f"Run `mkdir -p {directory}`" in shown and shown.endswith("0 failures, 2 warnings\n")
    directory.mkdir(parents=True)
    assert (await run("doctor")).stdout.endswith("0 failures, 1 warning\n")

    host.remove("/sys/module/onload")
    assert "100 of 100 unhealthy" in (await doctor())["amd.com/onload"]


async def test_the_group_of_a_file_in_a_granted_directory_is_named(host, doctor):
    host.plug("/dev/dri/renderD128", 0o660)
    host.plug("/dev/dri/open", 0o666)
    host.link("/dev/dri/by-path/render", "/dev/dri/renderD128")
    host.write("/config.yaml", "devices: [{name: dri, groups: [{paths: [{path: /dev/dri}]}]}]")
    said = (await doctor("--config", host.path("/config.yaml"), level="ok"))["device modes"]
    assert said.startswith("/dev/dri/renderD128: mode 0660") and f"add {os.getegid()} to" in said


async def test_status_warns_that_the_kubelet_does_not_have_what_it_shows(host, run):
    simulate(host.root, "nitro")
    assert f"warning: {NITRO}: not registered" in (await run("status")).stderr


async def test_a_refused_config_reaches_the_laptop(host, kubelet, start_agent):
    host.write("/config.yaml", "nitro: {maxEnclaves: 2}")
    agent = await start_agent("--config", host.path("/config.yaml"))
    await eventually(lambda: http_get(agent.port, "/readyz")[0] == 200)
    host.write("/config.yaml", "nitro: {maxEnclaves: 9}")

    def causes():
        report = msgspec.json.decode(http_get(agent.port, "/report")[1], type=Report)
        return " ".join(each.cause for each in check_agent(report))

    await eventually(lambda: "nitro.maxEnclaves: '9' will not do" in causes())


async def test_on_the_node_a_refused_config_is_heard_from_the_agent(host, start_agent, doctor, tmp_path):
    agent = await start_agent(config="nitro: {maxEnclaves: 2}")
    await eventually(lambda: http_get(agent.port, "/readyz")[0] == 200)
    flags = "--config", tmp_path / "config.yaml", "--listen", f"127.0.0.1:{agent.port}"
    assert await doctor(*flags) == {}
    (tmp_path / "config.yaml").write_text("")
    await eventually(lambda: reported(agent.port, "configRefusal"))
    assert "holds no setting" in (await doctor(*flags))["config"]
    await agent.stop()
    assert "no agent gives /report" in (await doctor(*flags, level="warning"))["agent"]


async def test_a_resource_of_the_agents_own_config_is_not_passed_over(host, kubelet, start_agent, run):
    host.plug("/dev/fuse")
    await start_agent(config="devices: [{name: fuse, groups: [{paths: [{path: /dev/fuse}]}]}]")
    await kubelet.until_allocatable("devic.es/fuse", 1)
    assert "warning: devic.es/fuse: not checked" in (await run("status")).stderr


async def test_a_regular_file_is_no_device(host, doctor):
    host.write("/etc/licence", "text")
    host.write("/config.yaml", "devices: [{name: licence, groups: [{paths: [{path: /etc/licence}]}]}]")
    found = await doctor("--config", host.path("/config.yaml"), level="failure")
    assert "type: Mount" in found["devic.es/licence"]


class Careless(Provider, frozen=True):
    fault: str = ""

    def scan(self, host, held):
        if self.fault == "bug":
            raise KeyError("k")
        return Scan([Resource("example.com/a", [Device("a", Grant.of("dev/a"))])])

    def checks(self, host):
        yield Finding("error", "a", "b")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("bug", "KeyError: 'k' (test_on_the_node.py, line"),
        ("", "'dev/a' of 'a' is not absolute"),
        ("", "the careless checks failed"),
    ],
)
async def test_a_providers_mistake_is_named(host, kubelet, fault, words):
    places = {"hostRoot": host.root, "kubeletRoot": kubelet.root, "pluginDirectory": kubelet.plugin_directory}
    settings = {key: str(path) for key, path in (places | {"stateDir": kubelet.root}).items()}
    config = Source(
        lambda _: {"careless": Careless}, None, settings | {"careless": {"fault": fault}}, {}
    ).load()
    report = await report_here(config)
    assert words in " ".join([*map(str, report.warnings), *(finding.cause for finding in report.findings)])


async def test_status_shows_holders_and_a_device_that_was_lost_under_one(
    host, kubelet, start_agent, run, doctor
):
    simulate(host.root, "nitro")
    agent = await start_agent()
    await kubelet.until_allocatable(NITRO, 4)
    await kubelet.admit("signer", NITRO, 2)
    ids = ["nitro_enclaves_0", "nitro_enclaves_1"]
    holder = {
        "namespace": "default",
        "pod": "signer",
        "container": "app",
        "claim": "",
        "count": 2,
        "devices": ids,
        "hostPaths": ["/dev/nitro_enclaves"],
    }
    slots = [f"nitro_enclaves_{number}" for number in range(4)]
    counts = {"total": 4, "free": 2, "held": 2, "unhealthy": 0}
    usage = {
        "name": NITRO,
        "api": "device-plugin",
        **counts,
        "holders": [holder | {"stale": "", "addresses": []}],
        "problems": [],
        "missing": "",
        "devices": [{"name": "/dev/nitro_enclaves", "ids": slots, "condition": "healthy", "reason": ""}],
    }
    assert json.loads((await run("status", "-o", "json", "--node-name", "n1")).stdout) == {
        "nodes": [{"name": "n1", "resources": [usage]}],
        "warnings": [],
    }
    rows = [line.split()[1:] for line in (await run("status")).stdout.splitlines()]
    assert [NITRO, "device-plugin", "4", "2", "2", "0"] in rows
    assert [
        NITRO,
        "/dev/nitro_enclaves",
        f"{ids[0]},",
        "...",
        "2",
        "default/signer",
        "(app)",
        "healthy",
    ] in rows
    assert "container app holds" in (await doctor("--pod", "signer", level="ok"))[NITRO]
    assert "holds no device on this node" in (await doctor("--pod", "other"))["pod default/other"]

    status, body = await asyncio.to_thread(http_get, agent.port, "/report")
    report = msgspec.json.decode(body, type=Report)
    assert (status, report.files["/dev/nitro_enclaves"].mode) == (200, 0o660)
    assert any("huge pages" in each.cause for each in report.findings)

    host.remove("/dev/nitro_enclaves")
    assert "lost: /dev/nitro_enclaves does not exist" in (await run("status")).stdout
    assert "held by default/signer" in (await doctor())[NITRO]
    assert "unhealthy: lost" in (await doctor("--pod", "default/signer"))[NITRO]


async def test_a_replaced_plugin_that_still_serves_is_named(host, kubelet, doctor):
    simulate(host.root, "nitro")
    async with OldPlugin(kubelet.plugin_directory, "nitro_enclaves.sock", NITRO, ["nitro_enclaves_0"]):
        assert "left to the plugin at nitro_enclaves.sock" in (await doctor(level="warning"))[NITRO]


async def test_wrong_directories_and_a_stopped_kubelet_are_told_apart(host, kubelet, doctor, run, short_path):
    simulate(host.root, "nitro")
    wrong = short_path / "wrong"
    assert "though the kubelet is running" in (await doctor("--kubelet-root", wrong))["kubelet root"]
    token = f"/var/lib/k0s/kubelet/pods/{POD_UID}/volumes/kubernetes.io~projected/kube-api-access-x"
    host.write(
        "/proc/1/mountinfo", f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n90 22 0:50 / {token} rw - tmpfs tmpfs rw"
    )
    found = await doctor("--kubelet-root", wrong)
    assert list(found) == ["kubelet root"] and found["kubelet root"].endswith("to /var/lib/k0s/kubelet.")
    status = json.loads((await run("status", "-o", "json", "--kubelet-root", wrong)).stdout)
    assert (
        status["nodes"][0]["resources"][0]["free"] is None and "/var/lib/k0s/kubelet" in status["warnings"][0]
    )

    host.remove("/proc/1/mountinfo")
    assert "-> Set --plugin-directory" in (await doctor("--plugin-directory", wrong))["kubelet"]
    await kubelet.stop()
    found = await doctor()
    assert list(found) == ["kubelet"] and "-> Start the kubelet" in found["kubelet"]


async def test_the_node_object_is_compared_with_the_hardware(host, kubelet, doctor, tmp_path):
    simulate(host.root, "nitro", "sgx")
    with FakeApi(tmp_path) as api:
        status = {"capacity": {"hugepages-1Gi": "0"}, "conditions": [{"type": "Ready", "status": "True"}]}
        taints = [{"key": "example.com/starting", "effect": "NoSchedule"}]
        api.put(NODES, {"metadata": {"name": NODE}, "spec": {"taints": taints}, "status": status})
        found = await doctor(*api.flags, "--startup-taint", "example.com/starting", "--expect", NITRO)
        assert "the kernel has 4Gi, but the Node's capacity is 0" in found["hugepages-1Gi"]
        assert "the host has 94Mi, but the Node has none" in found["sgx.intel.com/epc"]
        assert f"still waits for {NITRO}" in found["Node"]
        assert "not installed" in (await doctor(*api.flags, level="warning"))["webhook"]
        assert "Check --node-name" in (await doctor(*api.flags, "--node-name", "other"))["Node"]
        api.failure = 500
        assert "cannot be read" in (await doctor(*api.flags))["Node"]


async def test_recent_enforced_denials_in_the_audit_log(host, kubelet, doctor):
    def denial(age, action, who, target, kind, permissive=0):
        contexts = "scontext=system_u:system_r:container_t:s0:c1,c2 tcontext=system_u:object_r:var_lib_t:s0"
        stamp = (
            f"type=AVC msg=audit({int(time.time()) - age}.123:45): avc:  denied  {{ {action} }} for  pid=7"
        )
        return f'{stamp} comm="{who}" name="{target}" ino=3 {contexts} tclass={kind} permissive={permissive}'

    harmless = [
        denial(7200, "write", "hardpoint", "kubelet.sock", "sock_file"),
        denial(5, "write", "hardpoint", "kubelet.sock", "sock_file", permissive=1),
        denial(5, "read", "nginx", "index.html", "file"),
    ]
    simulate(host.root, "sgx")
    for line, words in (
        (
            denial(5, "write", "hardpoint", "kubelet.sock", "sock_file"),
            "on kubelet.sock as container_t -> Run the agent",
        ),
        (denial(5, "read write", "app", "sgx_enclave", "chr_file"), "container_use_devices"),
        ("", None),
    ):
        host.write("/var/log/audit/audit.log", "\n".join([*harmless, line]))
        found = (await doctor()).get("SELinux")
        assert words in found if words else found is None


@pytest.mark.parametrize(
    ("context", "enforce", "uid", "subject", "words"),
    [
        ("system_u:system_r:container_t:s0:c1,c2\0", "1", 0, "SELinux", "spc_t"),
        ("system_u:system_r:container_t:s0:c1,c2\0", None, 0, "SELinux", "spc_t"),
        ("system_u:system_r:container_t:s0:c1,c2\0", "0", 0, "access", "owner and mode"),
        ("system_u:system_r:container_t:s0:c1,c2\0", "1", 1000, "access", "Run as root"),
        ("system_u:system_r:spc_t:s0\0", "1", 0, "access", "owner and mode"),
        ("cri-containerd.apparmor.d (enforce)", None, 0, "access", "AppArmor"),
    ],
)
def test_a_refused_socket_is_blamed_on_selinux_only_if_that_confines_root(
    host, context, enforce, uid, subject, words
):
    host.write("/proc/self/attr/current", context.encode())
    if enforce:
        host.write("/sys/fs/selinux/enforce", enforce)
    refused = Kubelet("/plugins/kubelet.sock", "Permission denied", "/root", "Permission denied")
    report = Report(kubelet=refused, selinux_type=host_settings.selinux_type(Host(host.root)), uid=uid)
    assert [(each.subject, words in each.remedy) for each in check_access(report)] == [(subject, True)]


CRI = '[plugins."io.containerd.grpc.v1.cri"]\n'


@pytest.mark.parametrize(
    ("runtime", "config", "level"),
    [
        ("containerd://1.6.28", None, "failure"),
        ("containerd://1.7.24", None, "warning"),
        ("containerd://1.7.24", "version = 2", "failure"),
        ("containerd://1.7.24-k3s1", CRI + "enable_cdi = true", "ok"),
        ("containerd://1.7.24", 'imports = ["conf.d/*.toml"]', "ok"),
        ("containerd://1.7.24", "not = [toml", "warning"),
        ("containerd://2.1.0", None, "ok"),
        ("containerd://2.1.0", CRI + "enable_cdi = false", "failure"),
        ("containerd://2.1.0", CRI + 'cdi_spec_dirs = ["/etc/cdi"]', "failure"),
        ("containerd://2.1.0", CRI + 'cdi_spec_dirs = ["/run/cdi/"]', "ok"),
        ("cri-o://1.34.0", CRI + "enable_cdi = false", "ok"),
    ],
)
def test_cdi_in_the_runtime(host, runtime, config, level):
    host.write("/etc/containerd/conf.d/cdi.toml", CRI + "enable_cdi = true")
    if config:
        host.write("/etc/containerd/config.toml", config)
    report = Report(
        {NITRO: Served("dra", [Replicas(["one"])], cdi=True)},
        cdi_dir="/var/run/cdi",
        containerd=host_settings.containerd(Host(host.root)),
    )
    node = {"status": {"nodeInfo": {"containerRuntimeVersion": runtime}}}
    assert [each.level for each in check_cdi(report, node)] == [level]
    assert list(check_cdi(replace(report, resources={NITRO: Served()}), node)) == []
    owned = {NITRO: Served(replicas=[Replicas(["one"])], cdi=True, container_owns=True)}
    (found,) = check_cdi(replace(report, resources=owned), node)
    assert found.level == level and "start without" not in found.cause


@pytest.mark.parametrize("name", ["", "a/b/c", "../secrets", "default/", "a b", "x" * 300])
async def test_a_bad_pod_name_is_bad_usage(run, name):
    done = await run("doctor", "--pod", name)
    assert done.returncode == 2 and "NAMESPACE/NAME" in done.stderr


async def test_names_from_the_host_cannot_drive_the_terminal(host, kubelet, run, tmp_path):
    host.link("/dev/tty\x1b[2J[bold]", "/dev/nothing")
    (tmp_path / "c.yaml").write_text("devices: [{name: tty, groups: [{paths: [{path: /dev/tty*}]}]}]")
    for command in ("doctor", "status"):
        assert (
            "/dev/tty\\x1b[2J[bold] is a symlink"
            in (await run(command, "--config", tmp_path / "c.yaml")).stdout
        )
