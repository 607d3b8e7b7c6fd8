import copy
import subprocess
import sys

import jsonpatch
import pytest
from hypothesis import given

from hardpoint.linux.quantity import parse_quantity
from hardpoint.webhook.mutation import Outcome, lasting_mistakes, mutate, patched
from tests.webhook.pods import (
    EMPTY_DIR,
    ENCLAVE,
    EPC,
    HOST_PATH,
    MOUNT,
    PROVISION,
    VARIABLE,
    container,
    pod,
    seeded,
    sidecar,
    valid_pods,
)

UNEQUAL = f"'limits' and 'requests' for \"{EPC}\" must be equal as extended resources cannot be overcommitted"
FRACTION = f'resource quantity isn\'t of integral type for "{EPC}"'


def admitted(subject):
    outcome = mutate(subject)
    assert not outcome.denial
    return jsonpatch.apply_patch(subject, copy.deepcopy(outcome.patch))


def all_containers(subject):
    return subject["spec"].get("initContainers", []) + subject["spec"]["containers"]


def gains(each):
    """e for the enclave device, p for provision, s for aesmd's socket."""
    limits = each["resources"]["limits"]
    assert each["resources"]["requests"] == limits
    has_socket = each.get("volumeMounts") == [MOUNT]
    assert each.get("env") == ([VARIABLE] if has_socket else None)
    return "e" * (limits.get(ENCLAVE) == "1") + "p" * (limits.get(PROVISION) == "1") + "s" * has_socket


A, B, AESMD, PLAIN = container("a"), container("b"), container("aesmd"), container("plain", None)
MODES = {
    "no quotes": (pod(A, PLAIN, B), ["e", "", "e"], None),
    "empty provider": (pod(A, provider=""), ["e"], None),
    "zero EPC": (pod(container(epc="0")), ["e"], None),
    "aesmd not asked for": (pod(A, AESMD), ["e", "e"], None),
    "in-process": (pod(A, B, provider="b"), ["e", "ep"], None),
    "in-process, in an init container": (pod(A, provider="b", initContainers=[B]), ["ep", "e"], None),
    "client": (pod(A, PLAIN, provider="aesmd"), ["es", ""], HOST_PATH),
    "daemon set": (pod(AESMD, PLAIN, provider="aesmd"), ["eps", ""], HOST_PATH),
    "sidecar": (pod(A, AESMD, provider="aesmd"), ["es", "eps"], EMPTY_DIR),
    "aesmd without EPC": (pod(A, container("aesmd", None), provider="aesmd"), ["es", ""], HOST_PATH),
    "native sidecar": (pod(A, provider="aesmd", initContainers=[sidecar("aesmd")]), ["eps", "es"], EMPTY_DIR),
    "native sidecar, init client": (
        pod(PLAIN, provider="aesmd", initContainers=[sidecar("aesmd"), A]),
        ["eps", "es", ""],
        EMPTY_DIR,
    ),
    "daemon set with init": (pod(AESMD, provider="aesmd", initContainers=[A]), ["es", "eps"], HOST_PATH),
    "no EPC": (pod(PLAIN, provider="aesmd"), [""], None),
}


@pytest.mark.parametrize(("subject", "expected", "volume"), MODES.values(), ids=MODES)
def test_quote_modes(subject, expected, volume):
    result = admitted(subject)
    assert [gains(each) for each in all_containers(result)] == expected
    assert result["spec"].get("volumes") == ([volume] if volume else None)
    assert [warning for warning in mutate(subject).warnings if "is 0, so" not in warning] == []


def test_the_patch_of_the_simplest_pod():
    assert mutate(pod()).patch == [
        {"op": "add", "path": "/spec/containers/0/resources/limits/sgx.intel.com~1enclave", "value": "1"},
        {"op": "add", "path": "/spec/containers/0/resources/requests/sgx.intel.com~1enclave", "value": "1"},
        {"op": "add", "path": "/metadata/annotations", "value": {EPC: "1Mi"}},
    ]


def test_a_mount_variable_and_volume_of_the_users_are_kept():
    own = {"env": [{**VARIABLE, "value": "0"}], "volumeMounts": [{**MOUNT, "name": "mine"}]}
    result = admitted(pod(container(**own), provider="aesmd", volumes=[EMPTY_DIR]))
    assert own.items() <= result["spec"]["containers"][0].items()
    assert result["spec"]["volumes"] == [EMPTY_DIR]


@pytest.mark.parametrize("path", ["/var/run/aesmd", "/var/run/aesmd/"])
def test_a_pod_that_mounts_its_own_socket_gets_no_host_path(path):
    own = [{"name": "mine", "mountPath": path}]
    spec = admitted(pod(container(volumeMounts=own), provider="aesmd"))["spec"]
    assert (spec["containers"][0]["volumeMounts"], spec.get("volumes")) == (own, None)


@pytest.mark.parametrize(
    ("init", "apps", "total"),
    [
        ([], ["512k"], "500Ki"),
        ([], ["1Mi", "0.5Mi"], "1536Ki"),
        ([], ["1Pi"], "1Pi"),
        ([], ["0"], "the user's"),
        ([container("i", "2Mi")], ["4Mi"], "4Mi"),
        ([container("i", "5e18")], ["5e18"], "4882812500000000Ki"),
        ([sidecar("s", "1Mi"), container("i", "8Mi"), sidecar("t", "2Mi")], ["4Mi"], "9Mi"),
        ([sidecar("s", "1Mi"), container("i", "2Mi"), sidecar("t", "2Mi")], ["4Mi"], "7Mi"),
    ],
)
def test_the_annotation_is_the_schedulers_total(init, apps, total):
    subject = pod(*(container(f"c{n}", epc) for n, epc in enumerate(apps)), initContainers=init)
    subject["metadata"]["annotations"] = {EPC: "the user's"}
    assert admitted(subject)["metadata"]["annotations"] == {EPC: total}


@pytest.mark.parametrize("field", ["containers", "initContainers"])
@pytest.mark.parametrize(
    ("resources", "reason"),
    [
        ({"requests": {EPC: "1Mi"}}, UNEQUAL),
        ({"limits": {EPC: "2Mi"}, "requests": {EPC: "1Mi"}}, UNEQUAL),
        ({"limits": {EPC: "1500m"}}, FRACTION),
        ({"limits": {EPC: "0.1Gi"}}, FRACTION),
        ({"limits": {EPC: "-1Mi"}}, "must not be negative"),
        ({"limits": {EPC: "1e19"}}, "must be at most 9223372036854775807"),
        ({"limits": {EPC: "10MB"}}, "'10MB' is not a quantity"),
        ({"limits": {ENCLAVE: "0.5"}}, f'integral type for "{ENCLAVE}"'),
    ],
)
def test_denials_name_the_container_and_the_reason(field, resources, reason):
    outcome = mutate({"spec": {field: [container(), {"name": "bad", "resources": resources}]}})
    assert outcome.denial.startswith('container "bad": ')
    assert reason in outcome.denial
    assert outcome.patch == []


def test_a_total_that_would_overflow_is_denied():
    assert "total" in mutate(pod(container("a", "5e18"), container("b", "5e18"))).denial


def test_a_pod_of_the_wrong_shape_is_denied_with_the_place():
    assert "$.spec.containers[0].env" in mutate(pod(container(env="A=1"))).denial


def test_limits_and_requests_are_compared_by_value():
    resources = {"limits": {EPC: "1Mi"}, "requests": {EPC: 1048576}}
    assert admitted(pod({"name": "a", "resources": resources}))["metadata"]["annotations"] == {EPC: "1Mi"}


@pytest.mark.parametrize("provider", ["aesm", "AESMD", "aesmd ", "plain"])
def test_a_mistyped_quote_provider_is_admitted_with_a_warning(provider):
    subject = pod(A, PLAIN, provider=provider)
    [warning] = mutate(subject).warnings
    assert f'"{provider}"' in warning
    assert gains(admitted(subject)["spec"]["containers"][0]) == "e"


@pytest.mark.parametrize(
    ("epc", "words"),
    [
        (10, "only 10 of them; for MiB, write 10Mi"),
        ("8192", "write 8192Mi"),
        ("4k", "write 4000Mi"),
        ("0", "gets the enclave device"),
        ("8Ki", None),
        ("512k", None),
    ],
)
def test_an_epc_limit_that_is_too_small_to_be_meant_gets_its_device_and_a_warning(epc, words):
    subject = pod(container(epc=epc))
    outcome = mutate(subject)
    assert patched(subject, outcome.patch)["spec"]["containers"][0]["resources"]["limits"][ENCLAVE] == "1"
    assert [words in warning for warning in outcome.warnings] == ([True] if words else [])
    assert lasting_mistakes(subject) == outcome.warnings


def test_a_warning_is_one_short_line_whatever_the_annotation():
    [warning] = mutate(pod(provider="a\n\x1b" * 1000)).warnings
    assert warning.isprintable()
    assert len(warning) <= 256


@pytest.mark.parametrize(
    ("epc", "name", "asked", "given", "warned"),
    [
        ("1Mi", ENCLAVE, "1", "1", False),
        ("1Mi", ENCLAVE, "3", "1", True),
        ("1Mi", PROVISION, "2", "2", True),
        (None, ENCLAVE, "3", "3", True),
    ],
)
def test_naming_a_device_directly(epc, name, asked, given, warned):
    subject = pod(container(epc=epc, limits={name: asked}))
    resources = admitted(subject)["spec"]["containers"][0]["resources"]
    assert resources["limits"][name] == resources["requests"][name] == given
    assert [f"{name} should not be used" in each for each in mutate(subject).warnings] == [True] * warned


def test_a_pod_without_sgx_is_left_alone():
    assert mutate(pod({"name": "a"}, container("b", None, {"cpu": "500m"}))) == Outcome()


@seeded
@given(valid_pods())
def test_a_second_pass_changes_nothing_and_adds_no_warning(subject):
    second = mutate(admitted(subject))
    assert (second.patch, second.denial) == ([], "")
    assert set(second.warnings) <= set(mutate(subject).warnings)


@seeded
@given(valid_pods())
def test_the_patch_means_the_same_to_another_library_and_has_no_idle_operation(subject):
    before = copy.deepcopy(subject)
    patch = mutate(subject).patch
    assert patched(subject, patch) == admitted(subject)
    assert subject == before
    for index in range(len(patch)):
        assert patched(subject, patch[:index] + patch[index + 1 :]) != admitted(subject)


def assert_kept(before, after, key=None):
    if isinstance(before, dict):
        for name, value in before.items():
            assert_kept(value, after[name], name)
    elif isinstance(before, list):
        for index, value in enumerate(before):
            assert_kept(value, after[index])
    elif before is not None and key not in (ENCLAVE, PROVISION, EPC):
        assert after == before


@seeded
@given(valid_pods())
def test_every_field_survives_and_only_epc_containers_change(subject):
    result = admitted(subject)
    assert_kept(subject, result)
    for before, after in zip(all_containers(subject), all_containers(result), strict=True):
        if EPC in before["resources"]["limits"]:
            assert after["resources"]["limits"][EPC] == before["resources"]["limits"][EPC]
            assert [parse_quantity(after["resources"][key][ENCLAVE]) for key in ("limits", "requests")] == [
                1,
                1,
            ]
        else:
            assert after == before


def test_the_mutation_loads_no_server():
    script = "import sys, hardpoint.webhook.mutation; print({'uvicorn', 'cryptography'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
