"""`hardpoint check` on a values file. tests/cluster/test_chart_config.py compares it with Helm."""

import pytest
import yaml

from hardpoint._util.errors import ConfigError
from hardpoint.config import Source
from hardpoint.config.values import load_pools
from hardpoint.providers import installed
from tests.support import REPO, hardpoint

VALUES = """\
config:
  sgx: {enabled: false}
  onload: {enabled: no}
  devices: [kvm]
pools:
  home:
    nodeSelector: {at: home}
    config:
      nitro: {enabled: false}
      devices:
        - {name: zigbee, usb: "10c4:ea60", count: 1}
  off-duty: {enabled: false, config: {nitro: 7}}
"""


def pools(text, name="mine.yaml"):
    return load_pools(Source(installed, name, environ={}), text.encode())


def test_check_reports_each_enabled_pool():
    done = hardpoint("check", "--strict", "-", stdin=VALUES)
    assert (done.returncode, done.stderr) == (0, "")
    default, home = done.stdout.splitlines()
    assert "pool default: valid" in default and "nitro" in default and "devic.es/kvm" in default
    assert home == "-, pool home: valid; providers: devices/devic.es/zigbee"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (VALUES.replace("count: 1", "count: many"), r"line 11: config.devices\[0\].count: .*\(pool home\)"),
        (
            "config: {onload: {mountOnload: true, setPreload: false}}\n"
            "pools: {a: {config: {onload: {setPreload: true}}}}",
            r"two ways.*\(pool a\)",
        ),
        ("config: {sgx: {}}\npools: {a: {config: {SGX: {}}}}", "already set"),
        ("config: {devices: [{name: a, groups: [{usb: [{vendor: 2838}]}]}]}", "put it in quotes"),
        ("config: {kubelet-root: /a}", "set the value host.kubeletRoot"),
        ("agent: {env: {HARDPOINT_API: grpc}}", "agent.env.*device-plugin or dra"),
        ("agent: {startupTaint: {key: a, expect: [kvm]}}", "not a resource name"),
        ("config: {}\ndevices: [kvm]", "line 2: devices: .*indent it under config"),
        ("webhook: {enabled: false}\ndevices: [kvm]", "indent it under config"),
        ("config: {}\nwebhok: {enabled: false}", "line 2: webhok: .*did you mean webhook"),
        ("pools: [a]", "'key: value' lines"),
        ("config: |\n  devices: [kvm]", "'key: value' lines"),
    ],
)
def test_a_bad_file_names_the_line_and_the_pool(text, words):
    with pytest.raises(ConfigError, match=words):
        pools(text)


@pytest.mark.parametrize("name", ["values.yaml", "a/values-prod.yml", "home.values.yaml"])
def test_a_config_in_a_file_named_as_values_is_refused_as_helm_would(tmp_path, name):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text("devices: [kvm]")
    done = hardpoint("check", file)
    assert done.returncode == 2 and "indent it under config" in done.stderr


def test_an_empty_values_file_gives_the_charts_defaults():
    assert list(pools("# nothing yet", "values.yaml")) == ["default"]


def test_each_of_the_charts_keys_marks_a_values_file():
    for key, value in yaml.safe_load((REPO / "charts/hardpoint/values.yaml").read_text()).items():
        assert pools(yaml.safe_dump({key: value}))["default"].warnings == ()


def test_text_that_helm_would_alter_is_warned_of():
    config = pools("config: {devices: [{preset: kvm, count: 010, env: {A: 1.10, B: '1.10', C: 2}}]}")[
        "default"
    ]
    assert [each.split("turns ")[1].split(";")[0] for each in config.warnings] == [
        "010 into 8",
        "1.10 into 1.1",
    ]


@pytest.mark.parametrize("text", ["", "nitor: {}", "devices: []\npools: [a]", "sgx: {}\nimage: a"])
def test_a_config_file_is_not_taken_for_values(text):
    assert pools(text) is None


@pytest.mark.parametrize(
    "path", sorted((REPO / "charts/hardpoint").glob("distributions/*")), ids=lambda p: p.stem
)
def test_the_charts_own_values_pass(path):
    assert pools(path.read_text())["default"].warnings == ()
