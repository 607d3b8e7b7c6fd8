import json
import socket

import pytest
import yaml

from hardpoint.cli import COMMANDS
from tests.support import hardpoint


@pytest.fixture
def flags(host, short_path):
    assert hardpoint("simulate", host.root, "nitro", "sgx").returncode == 0
    return ["--host-root", host.root, "--kubelet-root", short_path, "--state-dir", short_path / "state"]


def test_help_lists_every_command():
    listed = hardpoint("--help").stdout
    assert [name for name in COMMANDS if f"\n  {name} " not in listed] == []


def test_scan_as_json(flags):
    done = hardpoint("scan", "-o", "json", *flags, env={"MAX_ENCLAVES_PER_NODE": "1"})
    scanned = json.loads(done.stdout)
    assert [(each["name"], len(each["devices"])) for each in scanned["resources"]] == [
        ("aws.ec2.nitro/nitro_enclaves", 1),
        ("sgx.intel.com/enclave", 110),
        ("sgx.intel.com/provision", 110),
    ]
    first = {"id": "sgx-enclave-0", "healthy": True, "reason": "", "hostPaths": ["/dev/sgx_enclave"]}
    assert first.items() <= scanned["resources"][1]["devices"][0].items()
    assert (scanned["node"]["capacity"], scanned["warnings"]) == ({"sgx.intel.com/epc": "98566144"}, [])
    assert (done.returncode, done.stderr) == (0, "")


def test_scan_says_why_not_and_shows_names_as_they_are(host, flags, tmp_path):
    host.remove("/dev/nitro_enclaves")
    host.plug("/dev/odd[red]\x1b")
    (tmp_path / "c.yaml").write_text("devices: [{name: odd, groups: [{paths: [{path: /dev/odd*}]}]}]")
    shown = hardpoint("scan", *flags, env={"HARDPOINT_CONFIG": str(tmp_path / "c.yaml")}).stdout
    assert "/dev/nitro_enclaves does not exist" in shown
    assert "/dev/odd[red]\\x1b" in shown


def test_scan_describes_the_node_to_autoscalers(flags):
    overlay = yaml.safe_load(hardpoint("scan", "-o", "karpenter", *flags).stdout)
    assert overlay["spec"]["requirements"][0]["values"] == ["m6g.2xlarge"]
    assert overlay["spec"]["capacity"]["aws.ec2.nitro/nitro_enclaves"] == "4"
    assert overlay["spec"]["capacity"]["hugepages-1Gi"] == "4Gi"
    tags = hardpoint("scan", "-o", "cluster-autoscaler", *flags).stdout.splitlines()
    assert "k8s.io/cluster-autoscaler/node-template/resources/sgx.intel.com/epc=98566144" in tags
    assert "k8s.io/cluster-autoscaler/node-template/label/sgx.intel.com/capable=true" in tags


@pytest.mark.parametrize("command", [["agent", "--config"], ["scan", "--config"], ["check"]])
def test_bad_config_exits_2_with_one_line(command, tmp_path):
    (tmp_path / "c.yaml").write_text("sgx:\n  enclaveLimit: lots\n")
    done = hardpoint(*command, tmp_path / "c.yaml")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{tmp_path}/c.yaml, line 2: sgx.enclaveLimit" in line


def test_check_passes_warnings_unless_strict():
    assert hardpoint("check", "-", stdin="nitor: {}").returncode == 0
    assert hardpoint("check", "--strict", "-", stdin="nitor: {}").returncode == 2


def test_an_agent_that_cannot_start_says_why(flags, short_path):
    too_long = hardpoint("agent", *flags, "--plugin-directory", short_path / ("x" * 80))
    assert (too_long.returncode, "too long" in too_long.stderr) == (2, True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        busy = hardpoint("agent", *flags, "--plugin-directory", short_path, "--listen", address)
    assert (busy.returncode, "--listen" in busy.stderr) == (1, True)
