"""The Nitro and SGX providers' own findings."""

import socket

import pytest

from hardpoint import Host
from hardpoint.agent.report import Replicas, Report, Served
from hardpoint.clients.kube import ApiError
from hardpoint.core.allocations import Holder
from hardpoint.linux.cpuid import RECORD, Registers, format_leaves
from hardpoint.providers.nitro import CPUS, SLOTS
from hardpoint.testing import simulate
from tests.doctor.cluster import Cluster
from tests.support import load

POOL = "/sys/module/nitro_enclaves/parameters/ne_cpus"
NUMA = "/sys/devices/system/node"
PAGES = "hugepages/hugepages-1048576kB/nr_hugepages"
PCI = "/sys/bus/pci/devices/0000:00:02.0"
DEVICE = "/dev/nitro_enclaves"
FITTING = "nitro: {maxEnclaves: 2}"


def faults(host, key, config=""):
    found = load(config).providers[key].checks(Host(host.root))
    return [(each.level, f"{each.cause} -> {each.remedy}") for each in found if each.level != "ok"]


def change(host, changes):
    for path, content in changes.items():
        host.remove(path) if content is None else host.write(path, content)


@pytest.mark.parametrize("key", ["nitro", "sgx"])
def test_a_sound_host_and_one_without_the_hardware_have_no_faults(host, key):
    assert list(load().providers[key].checks(Host(host.root))) == []
    simulate(host.root, key)
    assert {each.level for each in load(FITTING).providers[key].checks(Host(host.root))} == {"ok"}


@pytest.mark.parametrize(
    ("changes", "config", "level", "words"),
    [
        ({DEVICE: None, PCI: None}, FITTING, "warning", "EnclaveOptions"),
        ({DEVICE: None, POOL: None}, FITTING, "failure", "modprobe nitro_enclaves"),
        ({DEVICE: None}, FITTING, "failure", "the driver is loaded"),
        ({DEVICE: "text"}, FITTING, "failure", "is not a character device"),
        ({POOL: ""}, FITTING, "failure", "Set cpu_count"),
        ({POOL: "one"}, FITTING, "failure", "is not a CPU"),
        ({POOL: None}, FITTING, "failure", "host's /sys"),
        ({POOL: "1,5"}, "nitro: {maxEnclaves: 4}", "warning", "Set nitro.maxEnclaves to auto"),
        ({POOL: "1,5"}, "nitro: {advertiseCpus: true}", "warning", "offline CPUs (1,2,5,6)"),
        ({f"{NUMA}/node0/{PAGES}": 0}, FITTING, "failure", "Raise memory_mib"),
        ({f"{NUMA}/node0/{PAGES}": 0, f"{NUMA}/node1/{PAGES}": 2}, FITTING, "failure", "on node0, but node1"),
    ],
)
def test_nitro(host, changes, config, level, words):
    change(simulate(host.root, "nitro"), changes)
    assert [(found, words in text) for found, text in faults(host, "nitro", config)] == [(level, True)]


GONE = {"/dev/sgx_enclave": None, "/dev/sgx_provision": None}
MOUNTS = "25 1 0:5 / /dev rw,nosuid,{} - devtmpfs udev rw\n26 25 0:6 / /dev/pts rw,noexec - devpts pts rw"


def machine(flags, kernel="6.8.0", launch_control=True, epc=True):
    """A Xeon E-2276G with no SGX device."""
    leaves = {(7, 0): Registers(0, 0x029C6FBF, 0x40000000 * launch_control, 0x9C002E00)}
    leaves[0x12, 2] = Registers(0x70200001, 0, 0x05D80001, 0) if epc else Registers()
    files = {RECORD: format_leaves(leaves), "/proc/cpuinfo": f"flags\t: fpu {flags}"}
    return GONE | files | {"/proc/sys/kernel/osrelease": kernel}


@pytest.mark.parametrize(
    ("changes", "config", "level", "words"),
    [
        ({"/dev/sgx_provision": None}, "", "failure", "/dev/sgx_provision does not exist"),
        (GONE | {"/sys/class/misc/sgx_enclave/dev": "10:125"}, "", "failure", "the driver is running"),
        (GONE | {"/proc/cpuinfo": "flags\t: fpu sgx sgx_lc"}, "", "warning", "CONFIG_X86_SGX"),
        (GONE | {"/proc/cpuinfo": "flags\t: fpu sgx"}, "", "warning", "launch control"),
        (GONE | {"/proc/cpuinfo": "flags\t: fpu sgx_lc"}, "", "warning", "off in the BIOS"),
        (machine("sgx_lc", epc=False), "", "warning", "off in the BIOS"),
        (machine("", "5.4.0", epc=False), "", "warning", "off in the BIOS"),
        (machine("sgx", launch_control=False), "", "warning", "without flexible launch control"),
        (machine("sgx"), "", "warning", "Unlocked"),
        (machine("", "5.4.0-216-generic"), "", "warning", "5.4.0-216-generic is too old"),
        (machine("sgx_lc"), "", "warning", "nosgx"),
        (machine("sgx sgx_lc"), "", "warning", "no driver"),
        ({"/proc/1/mountinfo": MOUNTS.format("noexec")}, "", "warning", "remount,exec"),
        ({f"{NUMA}/node0/x86": None}, "", "warning", "set sgx.epcBytes"),
        ({}, "sgx: {epcBytes: 999999999}", "warning", "only 98566144"),
        ({}, "sgx: {epcBytes: 94}", "warning", "For MiB, write 94Mi"),
    ],
)
def test_sgx(host, changes, config, level, words):
    change(simulate(host.root, "sgx"), changes)
    assert [(found, words in text) for found, text in faults(host, "sgx", config)] == [(level, True)]


def test_the_out_of_tree_sgx_driver_is_named(host):
    host.plug("/dev/isgx")
    assert ["/dev/isgx" in text for _, text in faults(host, "sgx")] == [True]


def test_noexec_below_dev_is_no_fault(host):
    simulate(host.root, "sgx").write("/proc/1/mountinfo", MOUNTS.format("relatime"))
    assert faults(host, "sgx") == []


def traits(host, key):
    return dict(load().providers[key].host_traits(Host(host.root)))


@pytest.mark.parametrize(
    ("siblings", "cpus", "level"),
    [
        (["0,4"], 3, "failure"),
        (["0,4", "0"], 3, "warning"),
        (["0"], 3, None),
        (["0,4"], 2, None),
        ([], 1, "warning"),
    ],
)
def test_an_odd_cpu_count_is_judged_by_the_nodes_cores(host, siblings, cpus, level):
    cluster, slots = Cluster(), "aws.ec2.nitro/nitro_enclaves"
    for number, each in enumerate(siblings):
        simulate(host.root, "nitro").write("/sys/devices/system/cpu/cpu0/topology/thread_siblings_list", each)
        cluster.node(f"n{number}", {slots: 4}, report=Report(traits=traits(host, "nitro")))
    cluster.pod("p", {slots: 1, f"{slots}_cpus": cpus})
    found = [each for each in ("failure", "warning") if "whole cores" in cluster.explain(level=each)]
    assert found == [level] * bool(level)


@pytest.mark.parametrize(
    ("files", "listening", "missed"),
    [
        ({"/var/run/aesmd/log": ""}, False, True),
        ({"/var/run/aesmd/log": ""}, True, False),
        ({"/proc/1/comm": "systemd"}, False, True),
        ({"/proc/1/comm": "systemd", "/proc/7/comm": "aesm_service"}, False, False),
        ({"/proc/1/comm": "aesm_service", "/var/run/k8s.cni.cncf.io/devinfo/dp/a": ""}, False, False),
        ({}, False, False),
    ],
)
def test_a_pod_that_needs_the_nodes_aesmd(short_path, files, listening, missed):
    change(host := simulate(short_path, "sgx"), files)
    if listening:
        with socket.socket(socket.AF_UNIX) as aesmd:
            aesmd.bind(str(host.path("/var/run/aesmd/aesm.socket")))
    cluster, limits = Cluster(), {"sgx.intel.com/epc": 1, "sgx.intel.com/enclave": 1}
    cluster.node("a", limits, report=Report(traits=traits(host, "sgx")))
    cluster.pod("p", limits, "a", volumes=[{"name": "v", "hostPath": {"path": "/var/run/aesmd/"}}])
    cluster.pod("sidecar", limits, "a", volumes=[{"name": "aesmd-socket", "emptyDir": {}}])
    assert ("no /var/run/aesmd/aesm.socket on a" in cluster.explain()) == missed
    assert "aesm" not in cluster.explain("sidecar")


def test_another_vendors_name_for_epc_leads_to_the_alias():
    cluster = Cluster()
    cluster.node("a", {"sgx.intel.com/epc": 1})
    cluster.pod("p", {"alibabacloud.com/sgx_epc_MiB": 10})
    assert "webhook.epcAliases" in cluster.explain(level="warning")


def claiming(requests, limits=None, use=None, allocated=False):
    cluster = Cluster()
    cluster.node("a", report=Report(traits={"nitro.threadsPerCore": 2}))
    tests = {"slot": SLOTS, "cpus": CPUS}
    tests = {
        name: f'device.attributes["dra.hardpoint"].resource == "{each}"' for name, each in tests.items()
    } | {"gpu": 'device.driver == "gpu.example.com"'}
    cluster.objects["deviceclasses"] = [
        {"metadata": {"name": name}, "spec": {"selectors": [{"cel": {"expression": test}}]}}
        for name, test in tests.items()
    ]
    listed = [{"name": name, "exactly": {"deviceClassName": name, **more}} for name, more in requests.items()]
    claim = {"metadata": {"namespace": "default", "name": "c"}, "spec": {"devices": {"requests": listed}}}
    status = {"allocation": {"devices": {"results": []}}} if allocated else {}
    cluster.objects["resourceclaims"] = [claim | {"status": status}]
    pod = cluster.pod("p", limits or {}, "a", resourceClaims=[{"name": "c", "resourceClaimName": "c"}])
    pod["spec"]["containers"][0]["resources"]["claims"] = [{"name": "c", "request": use}]
    found = cluster.explain()
    return [words for words in ("no huge pages", "no slot", "whole cores") if words in found]


@pytest.mark.parametrize("allocated", [False, True])
def test_what_claims_bring_is_checked_as_limits_are(allocated):
    pages, both = {"hugepages-2Mi": "128Mi"}, {"slot": {}, "cpus": {"count": 2}}
    assert claiming(both, pages, allocated=allocated) == []
    assert claiming(both, allocated=allocated) == ["no huge pages"]
    assert claiming(both, pages, use="cpus", allocated=allocated) == ["no slot"]
    assert claiming({"gpu": {}, "cpus": {"count": 3}}, allocated=allocated) == ["no slot", "whole cores"]


@pytest.mark.parametrize("request_", [{}, {"allocationMode": "All"}])
def test_a_claim_may_bring_the_slot_for_cpus_in_limits(request_):
    assert claiming({"slot": request_}, {CPUS: 2, "hugepages-2Mi": "128Mi"}) == []


SOUND = {SLOTS: 1, "hugepages-2Mi": "128Mi"}
RUNTIME_DEFAULT = {"seccompProfile": {"type": "RuntimeDefault"}}
OURS = {"seccompProfile": {"type": "Localhost", "localhostProfile": "hardpoint/nitro-enclaves.json"}}


@pytest.mark.parametrize("node", ["a", None])
@pytest.mark.parametrize(
    ("of_pod", "of_container", "seccomp_default", "words"),
    [
        (RUNTIME_DEFAULT, {}, False, "In the pod's securityContext, set `seccompProfile: {type: Localhost"),
        (OURS, RUNTIME_DEFAULT, False, "In the container's securityContext"),
        ({}, {}, True, "by the kubelet's seccompDefault on a"),
        ({}, {}, False, None),
        (RUNTIME_DEFAULT, OURS, True, None),
        (RUNTIME_DEFAULT, {"privileged": True}, True, None),
        ({"seccompProfile": {"type": "Unconfined"}}, {}, True, None),
    ],
)
def test_a_seccomp_profile_that_blocks_vsock(node, of_pod, of_container, seccomp_default, words):
    cluster = Cluster()
    cluster.node("a", SOUND)
    cluster.kubelet_configs["a"] = {"seccompDefault": seccomp_default}
    pod = cluster.pod("p", SOUND, node, securityContext=of_pod)
    pod["spec"]["containers"][0]["securityContext"] = of_container
    warnings = cluster.explain(level="warning")
    assert words in warnings if words else "vsock" not in warnings


def test_only_an_enclave_pod_with_no_profile_needs_the_kubelets_config():
    cluster = Cluster()
    cluster.forbidden = ("configz",)
    cluster.node("a", SOUND | {"devic.es/fuse": 1})
    cluster.pod("bare", SOUND, "a")
    cluster.pod("named", SOUND, "a", securityContext=OURS)
    cluster.pod("other", {"devic.es/fuse": 1}, "a")
    cluster.pod("privileged", SOUND, "a")["spec"]["containers"][0]["securityContext"] = {"privileged": True}
    said = {name: cluster.explain(name, "warning") for name in ("bare", "named", "other", "privileged")}
    assert [name for name in said if "nodes/proxy" in said[name]] == ["bare"]
    assert "localhostProfile: hardpoint/nitro-enclaves.json}`, which works either way" in said["bare"]


@pytest.mark.parametrize("error", [ApiError(503, "no route to host"), ApiError(405, "off"), TimeoutError()])
def test_a_kubelet_that_gives_no_config_is_not_passed(error):
    cluster = Cluster()
    cluster.node("a", SOUND)
    cluster.kubelet_configs["a"] = error
    cluster.pod("p", SOUND, "a")
    assert "not checked: on a, the kubelet does not give its config" in cluster.explain(level="warning")


def test_only_kubelets_that_a_pending_pod_selects_are_asked_and_the_rest_of_them_are_named():
    cluster = Cluster()
    for name in "abcdefghij":
        cluster.node(name, SOUND, labels={"name": name})
    cluster.kubelet_configs["j"] = {"seccompDefault": True}
    cluster.pod("anywhere", SOUND)
    cluster.pod("choosy", SOUND, nodeSelector={"name": "j"})
    assert "not checked: on i, j, doctor asks only 8" in cluster.explain("anywhere", "warning")
    said = cluster.explain("choosy", "warning")
    assert "by the kubelet's seccompDefault on j" in said and "not checked" not in said


@pytest.mark.parametrize("node", ["a", None])
def test_a_pod_that_names_the_profile_hears_that_its_node_has_no_directory_for_it(node):
    cluster = Cluster()
    cluster.node("a", SOUND, report=Report(missing_seccomp_dir="/k/seccomp/hardpoint"))
    cluster.pod("named", SOUND, node, securityContext=OURS)
    cluster.pod("bare", SOUND, node)
    assert "Run `mkdir -p /k/seccomp/hardpoint` on a." in cluster.explain("named", "warning")
    assert "mkdir" not in cluster.explain("bare", "warning")


@pytest.mark.parametrize(
    ("limits", "advertised", "level", "words"),
    [
        (SOUND, {CPUS: 4}, "warning", "but no enclave CPUs"),
        ({SLOTS: 1, "hugepages-1Gi": "1Gi"}, {}, "failure", "Nitro nodes have only hugepages-2Mi"),
        (SOUND | {"hugepages-2Mi": "32Mi"}, {}, "failure", "an enclave needs 64Mi"),
        (SOUND | {"hugepages-2Mi": "9Gi"}, {}, "warning", "4,608 pages of 2Mi"),
    ],
)
def test_limits_with_which_an_enclave_may_not_start(limits, advertised, level, words):
    cluster = Cluster()
    cluster.node("a", {SLOTS: 4, "hugepages-2Mi": "16Gi", **advertised})
    cluster.pod("p", limits)
    cluster.pod("sound", SOUND | advertised)
    assert words in cluster.explain(level=level)
    assert words not in cluster.explain("sound", level)


def test_epc_that_was_meant_as_mebibytes():
    cluster, limits = Cluster(), {"sgx.intel.com/epc": 10, "sgx.intel.com/enclave": 1}
    cluster.node("a", limits)
    cluster.pod("p", limits, "a")
    assert "write 10Mi" in cluster.explain(level="warning")


def test_a_holder_on_a_node_with_no_cpu_pool_is_not_passed():
    cluster = Cluster()
    served = Served(replicas=[Replicas(["nitro_enclaves_0"])], unusable="the CPU pool is empty")
    holds = [Holder(SLOTS, "nitro_enclaves_0", "device-plugin", "default", "p", "app")]
    cluster.node("a", SOUND, report=Report({SLOTS: served}, holds=holds, holds_known=True))
    cluster.pod("p", SOUND, "a", securityContext=OURS)
    assert "cannot use what it holds on a: the CPU pool is empty" in cluster.explain()
    assert SLOTS not in cluster.explain(level="ok")
