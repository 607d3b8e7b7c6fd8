import json
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from hardpoint._util.errors import ConfigError
from hardpoint.config import Source
from hardpoint.providers import installed
from tests.support import hardpoint, load

CLEAN = """\
nitro:
  maxEnclaves: 2
  advertiseCpus: true
devices:
  - name: fuse
    groups:
      - count: 10
        paths:
          - path: /dev/fuse
            mountPath: /dev/é
"""


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        f"---\n{CLEAN}---\n".encode(),
        CLEAN.replace("10", '"10"').replace("true", "'True'").encode(),
        CLEAN.replace("true", "yes").encode(),
        CLEAN.replace("groups", "GROUPS").replace("maxEnclaves", "max_enclaves").encode(),
        CLEAN.replace("devices", "device").encode(),
        CLEAN.replace("maxEnclaves: 2", "<<: {maxEnclaves: 2, advertiseCpus: false}").encode(),
        (CLEAN + "sgx:\ndomain: ~\n").encode(),
        json.dumps(yaml.safe_load(CLEAN), indent="\t").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(content):
    config = Source(installed, "config.yaml", environ={}).load(content)
    assert replace(config, lint={}) == load(CLEAN)


def entry(group):
    return f"devices:\n- name: thing\n  groups:\n  - {group}\n"


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30)
)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("nitro:\n  maxEnclaves: 9", ["line 2", "nitro.maxEnclaves", "<= 4, or auto"]),
        ("nitro:\n  maxEnclave: 1", ["line 2", "did you mean maxEnclaves"]),
        ("nitro: {enabled: maybe}", ["nitro.enabled", "true or false"]),
        ("nitro: [1]", ["nitro", "key: value"]),
        ("nitro: {api: grpc}", ["device-plugin or dra"]),
        ("sgx: {epcCapacity: true}", ["api: dra"]),
        ("sgx: {}\nSGX: {}", ["line 2", "already set"]),
        ("sgx: {}\nsgx: {}", ["line 2", "twice"]),
        ("sgx:\n\tenabled: true", ["line 2", "tabs"]),
        ("sgx: {}\n---\nnitro: {}", ["2 YAML documents"]),
        ("apiVersion: v1\nkind: ConfigMap", ["manifest"]),
        ("domain: Not_A_Domain", ["Not_A_Domain"]),
        ("domain: kubernetes.io", ["reserved"]),
        ("listen: 8080", ["HOST:PORT"]),
        ("sgx: {replaceAfter: 5min}", ["'5min'", "in seconds or with a unit as in 90s or 5m"]),
        ("sgx: {replaceAfter: 500ms}", ["'500ms'", "a whole number"]),
        ("rescanInterval: 2h", ["'2h'", "<= 3600"]),
        ("sgx: {epcBytes: 64MB}", ["'64MB'", "in bytes or with a unit as in 64Mi"]),
        ("sgx: {enabled:\N{NO-BREAK SPACE}false}", ["line 1", "non-breaking space"]),
        ("startupTaint: a", ["expect"]),
        ("expect: devic.es/a=-1", ["expect", "devic.es/a=0"]),
        ("domain: {{ .Values.domain }}", ["template"]),
        ("devices: {name: a}", ["devices", "expected a list"]),
        ("devices: [{groups: []}]", ["devices[0]", "name is missing"]),
        ("devices: [{name: net/tun}]", ["net/tun", "not a resource name"]),
        ("devices: [{name: _a}]", ["letter or digit at both ends"]),
        ("devices: [{name: a}, {name: a, domain: devic.es}]", ["twice"]),
        ("devices:\n- name: aa\n- name: aa", ["line 3", "twice"]),
        (entry("count: 50001"), ["line 4", "devices[0].groups[0].count", "50000"]),
        (
            "devices: [{preset: kvm, count: 50000}, {preset: tun, count: 50000}]",
            ["devices[1]", "limit of 50,000"],
        ),
        ("sgx: {enclaveLimit: 30000}\nonload: {maxPods: 30000}", ["onload", "limit of 50,000"]),
        ("devices: [{preset: kvm, count: 10001, api: dra}]", ["devices[0]", "through DRA counts 5 times"]),
        (entry("count: -1"), ["count"]),
        (entry("{paths: [{path: /a}], usb: [{}]}"), ["never both"]),
        (entry("paths: [{path: dev/a}]"), ["devices[0].groups[0].paths[0]", "absolute"]),
        (entry("paths: [{path: '/dev/['}]"), ["glob"]),
        (entry("paths: [{path: /a, type: mount}]"), ["Device or Mount"]),
        (entry("paths: [{path: /a, permissions: rxw}]"), ["permissions"]),
        (entry("paths: [/dev/a]"), ["key: value"]),
        (entry("usb: [{vendor: acme}]"), ["hex"]),
        ("a: " + "[" * 100_000, ["nest"]),
        ("a: " + "[" * 70 + "]" * 70, ["deeper than the limit of 64"]),
        ("a: &a [*a]", ["contains itself"]),
        (BOMB, ["alias"]),
        ("api: dra\nlisten: 8080", ["line 2: listen", "HOST:PORT"]),
        ("domain: kubernetes.io", ["line 1: domain", "choose another domain"]),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_file_names_the_place_and_the_remedy(text, words):
    with pytest.raises(ConfigError) as raised:
        load(text)
    assert [word for word in ["config.yaml", *words] if word not in str(raised.value)] == []


def from_json(content):
    return Source(installed, "config.json", environ={}).load(content)


@pytest.mark.parametrize("ensure_ascii", [True, False])
@pytest.mark.parametrize(
    "text", ["\U0001f600", "a\x85b", "a\x9b\x7fb", "a\u2028 b", 'a \\ud83d "/* //', "a\nb"]
)
def test_any_string_of_valid_json_is_read_as_it_is(text, ensure_ascii):
    config = {"devices": [{"preset": "kvm", "env": {"A": text}}]}
    for encoding in ("utf-8", "utf-8-sig"):
        content = json.dumps(config, ensure_ascii=ensure_ascii).encode(encoding)
        assert from_json(content).providers["devices/devic.es/kvm"].env == {"A": text}


def listing(selectors):
    return '{"resourceList": [{"resourceName": "a", "selectors": ' + selectors + "}]}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("\ufeff \r\n", "is empty"),
        ("null", "holds only null"),
        ('// ports\n{"resourceList": []}', "line 1: JSON has no comments"),
        ('{"devices": [\n"kvm", // for VMs\n"tun"]}', "line 2: JSON has no comments"),
        ('{"devices": ["kvm"/* for VMs */]}', "line 1: JSON has no comments"),
        ('{"devices": [null]}', "devices[0]: this item has no value (null); remove it"),
        ('{"devices": [{"name": null}]}', "devices[0].name: has no value (null)"),
        ('{"resourceList": [null]}', "resourceList[0]: this item has no value (null)"),
        (listing('{"vendors": ["8086"],\n}'), "trailing comma"),
        (listing("null"), "selectors: has no value (null)"),
        (listing("[null]"), "selectors[0]: has no value (null)"),
        (listing('{"vendors": null}'), "selectors.vendors: has no value (null)"),
        (listing('{"vendors": ["8086", null]}'), "vendors[1]: an empty value (null) will not do"),
        (listing('{"pfNames": ["a", null]}'), "pfNames[1]: this item has no value (null)"),
        ('{"domain":\n"\\ud83d"}', "line 2: not valid"),
    ],
)
def test_a_bad_config_json_gets_its_true_cause(text, words):
    with pytest.raises(ConfigError, match=re.escape(words)):
        from_json(text.encode())


def test_nulls_that_go_writes_for_unset_keys_are_read():
    assert from_json(listing('{"vendors": ["8086"], "drivers": null}').encode()).warnings == ()
    assert "lists no resource" in from_json(b'{"resourceList": null}').warnings[0]


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("300", 300), ("5m", 300), ("' 5m '", 300), ("1h30m", 5400), ("1.5h", 5400), ("2d", 172800), ("0s", 0)],
)
def test_a_time_is_a_number_of_seconds_or_a_duration(written, seconds):
    assert load(f"sgx: {{replaceAfter: {written}}}").providers["sgx"].device_replace_after == seconds


def test_the_agents_intervals_take_durations_as_keys_and_as_flags():
    options = load("scanTimeout: 500ms", **{"rescan-interval": "1m"}).options
    assert (options.scan_timeout, options.rescan_interval) == (0.5, 60)


@pytest.mark.parametrize(("written", "size"), [("1024", 1024), ("94Mi", 94 * 2**20), ("1.5G", 1_500_000_000)])
def test_a_size_is_a_number_of_bytes_or_a_quantity(written, size):
    assert load(f"sgx: {{epcBytes: {written}}}").providers["sgx"].epc_bytes == size


@pytest.mark.parametrize(
    ("written", "meant"), [("94", "94Mi"), ('"8192"', "8192Mi"), ("64Ki", ""), ("98566144", "")]
)
def test_a_size_that_looks_like_mebibytes_is_warned_of(written, meant):
    warnings = load(f"sgx: {{epcBytes: {written}}}").warnings
    assert [warning.rpartition("for MiB, write ")[2] for warning in warnings] == ([meant] if meant else [])


@pytest.mark.parametrize("text", ["", "# nothing yet", "sgx:\n"])
def test_check_warns_of_what_a_running_agent_would_refuse(text):
    assert hardpoint("check", "-", stdin=text).returncode == 0
    assert hardpoint("check", "--strict", "-", stdin=text).returncode == 2


def test_keys_that_generic_device_plugin_ignores_are_warned_of():
    config = load("nitor: {}\ndevices: [{name: fuse, count: 3, groups: [{pahts: []}]}]")
    assert list(config.providers)[-1] == "devices/devic.es/fuse"
    for words in ("nitor", "devices[0].count", "did you mean paths"):
        assert sum(words in warning for warning in config.warnings) == 1


def test_flag_beats_environment_beats_file():
    file = "log-level: debug\ndomain: file.example\nnitro: {maxEnclaves: 1}\ndevices: [{name: aa}]"
    variable = {"MAX_ENCLAVES_PER_NODE": "2"}
    assert load(file).providers["nitro"].max_enclaves == 1
    assert load(file, variable).providers["nitro"].max_enclaves == 2
    config = load(file, variable, nitro={"maxEnclaves": 3}, domain="flag.example")
    assert config.providers["nitro"].max_enclaves == 3
    assert config.providers["devices/flag.example/aa"].resource_name == "flag.example/aa"
    assert config.options.log_level == "debug"


def test_api_and_enabled_are_per_provider():
    providers = load("api: DRA\nsgx: {enabled: no}\ndevices: [{name: aa, api: device-plugin}]").providers
    assert (providers["nitro"].api, providers["devices/devic.es/aa"].api) == ("dra", "device-plugin")
    assert "sgx" not in providers


def test_an_endless_file_is_refused():
    with pytest.raises(ConfigError, match="1 MiB"):
        Source(installed, "/dev/zero").load()


KEYS = [
    "devices",
    "name",
    "groups",
    "paths",
    "path",
    "usb",
    "nodes",
    "count",
    "nitro",
    "sgx",
    "onload",
    "pools",
    "expect",
]
TREES = st.recursive(
    st.none() | st.sampled_from(["aa", "/dev/a", "1", "-1", "1e999", "nan"]) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.binary(max_size=40) | TREES.map(lambda tree: yaml.safe_dump(tree).encode()))
def test_any_file_loads_or_gives_a_config_error(content):
    try:
        assert Source(installed, "config.yaml", environ={}).load(content).options
    except ConfigError as error:
        assert "config.yaml" in str(error)
