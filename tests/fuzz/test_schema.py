"""The JSON Schema takes what the agent takes, and refuses what the agent refuses of any one key."""

import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft7Validator

from hardpoint._util.errors import ConfigError
from hardpoint.config import Options, Source
from hardpoint.config.binding import field_keys, is_struct, item_type, members
from hardpoint.config.sections import short_forms
from hardpoint.providers import installed
from tests.fuzz.support import fuzz
from tools.patterns import numerals
from tools.schema import CHART, EDITORS, wanted

KINDS = installed([])
FILE, VALUES = (Draft7Validator(json.loads(path.read_text())) for path in (EDITORS, CHART))
ODD = [
    *(
        None,
        True,
        False,
        0,
        1,
        -1,
        4,
        5,
        68,
        4095,
        100_000,
        100_001,
        1.5,
        [],
        {},
        [None],
        ["a"],
        [{}],
        {"a": "b"},
    ),
    *("", " 3 ", "5", "03", "4.0", "-1", "100001", "YES", "x", "a b", "/dev/x", "DRA", "Bus", "Mount", "rw"),
    *("1-2", "1:2", ["1:2"], "KVM", "auto", {"a": None}, {"=": 1}),
]
QUOTED = ("vendor", "product", "serial", "version")
# What a key needs in order to be valid, by its name.
VALID = {
    "name": "a",
    "path": "/dev/a",
    "preset": "kvm",
    "usb": "1:2",
    "kind": "tty",
    "ports": ["a"],
    "dst": "10.0.0.0/8",
    "selectors": [{"vendors": ["8086"]}],
}


def smallest(struct):
    keys = {field.encode_name for field in field_keys(struct).values() if field.required}
    needed = {key: VALID[key] for key in keys - {"domain"}}
    if "interface" in field_keys(struct) and "nodes" in field_keys(struct):
        needed["nodes"] = [{"kind": "tty"}]  # A bus node has no interface.
    return needed | (
        {"mode": "exclusive"} if "network" in field_keys(struct) and "mode" in field_keys(struct) else {}
    )


def places(struct, wrap):
    """Each struct of the config, with a function that puts a mapping in its place in a valid file."""
    yield struct, wrap
    for field in field_keys(struct).values():
        for member in members(field.type):
            listed = item_type(member)
            if is_struct(inner := listed or member):

                def around(keys, key=field.encode_name, listed=listed):
                    return wrap(smallest(struct) | {key: [keys] if listed else keys})

                yield from places(inner, around)


def every_place():
    yield Options, dict
    for section, kind in KINDS.items():
        for form in (kind, *short_forms(kind).values()):
            listed = "name" in smallest(kind)
            yield from places(form, lambda keys, at=section, listed=listed: {at: [keys] if listed else keys})


def respelled(key, rng):
    words = re.sub("(?=[A-Z])", rng.choice(["", "-", "_"]), key)
    return rng.choice([key, words.lower(), words.upper(), words.title()])


def refusal(config):
    try:
        Source(lambda _: KINDS, "config.yaml", environ={}).load(json.dumps(config).encode())
    except ConfigError as error:
        return error
    return None


def test_the_committed_schemas_are_current():
    for path, text in wanted().items():
        assert path.read_text() == text, "run `make schema`"
        Draft7Validator.check_schema(json.loads(text))


@pytest.mark.parametrize(
    ("struct", "wrap"), list(dict(every_place()).items()), ids=lambda each: each.__name__
)
def test_odd_values_under_every_key(request, struct, wrap):
    rng, wrong = random.Random(struct.__name__), []
    for key in [*(field.encode_name for field in field_keys(struct).values()), "unknown"]:
        for value in ODD if request.config.getoption("--soak") else [None, *rng.sample(ODD, 8)]:
            config = wrap({respelled(k, rng): v for k, v in (smallest(struct) | {key: value}).items()})
            error, valid = refusal(config), FILE.is_valid(config)
            # A class's own rule may pass, but for those of `devices`, whose keys have shapes.
            may_pass = error and type(error.__cause__) is ValueError and "devices" not in config
            # Helm would alter these, and no pattern applies to a number.
            unquoted = key in QUOTED and isinstance(value, int | float)
            if valid == bool(error) and not may_pass and not (valid and unquoted):
                wrong.append((config, error))
            if VALUES.is_valid({"config": config}) != (valid and not unquoted):
                wrong.append((config, "in the chart"))
    assert wrong == []


@pytest.mark.parametrize(
    "config",
    [
        {"devices": [" KVM", "tun"], "tpm": {"slots": [1]}, "other": 1},
        {"devices": [{"preset": "kvm", "replaceAfter": "1h30m"}], "scanTimeout": "500ms"},
        {"devices": [{"preset": "kvm", "replaceAfter": "5min"}]},
        {"sgx": {"epcBytes": "94Mi"}},
        {"sgx": {"epcBytes": "94MB"}},
        {"devices": ["kwm"]},
        {"devices": ["kvm", "kvm"]},
        {"devices": [None]},
        {"onload": {"mode": "exclusive", "claimsMaySet": [None]}},
        {"onload": {"mode": "exclusive", "network": {"sysctls": {"net.core.somaxconn": None}}}},
        {"device": [{"name": 1, "count": "many", "usb": [], "groups": []}]},
        {"device": [{"name": "a/b"}]},
        {"devices": [{"name": "a", "count": "many"}]},
        {"devices": [{"name": "a", "path": "/a", "usb": "1:2"}]},
        {"devices": [{"name": "a", "path": "/a", "groups": None, "usb": None}]},
        {"devices": [{"name": "a", "groups": [{"paths": [{"path": "/a"}], "usb": [{}]}]}]},
        {"devices": [{"name": "a", "groups": [{"paths": [], "usb": [{}]}]}]},
        {"devices": [], "device": []},
        {"apiVersion": "v1", "kind": "ConfigMap"},
    ],
)
def test_whole_entries(config):
    assert FILE.is_valid(config) == VALUES.is_valid({"config": config}) == (not refusal(config))


@fuzz
@given(text=st.text("a[]^-\\*/", max_size=7))
def test_globs(text):
    config = {"devices": [{"name": "a", "path": f"/{text}"}]}
    assert FILE.is_valid(config) == (not refusal(config)) or (FILE.is_valid(config) and "[^" in text)


@fuzz
@given(low=st.integers(0, 2000), span=st.none() | st.integers(0, 2**63), step=st.integers(-1100, 1100))
def test_the_pattern_for_a_quoted_number_has_its_range(low, span, step):
    high = None if span is None else low + span
    for number in (low + step, (high or 10**6) + step, low + (span or 0) // 3):
        inside = low <= number and (high is None or number <= high)
        assert bool(re.fullmatch(numerals(low, high), str(number))) == inside
