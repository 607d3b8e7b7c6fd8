"""Enclaves on Linux's own driver, in containers that have only what the agent granted."""

import signal

import pytest

from hardpoint.testing import AdmissionError
from tests.enclave_pods import CPUS, MISTAKES, NO_CPUS, PAGES, RECIPE_LIMITS, SLOT, SOUND
from tests.kernel.nitro.machine import FOUR_CORES, SMALL_PAGES, TOOLS, enclave_pod
from tests.kernel.test_simulation import differences, simulate

DRIVER = "/sys/bus/pci/drivers/nitro_enclaves"


def test_four_enclaves_run_at_once_and_each_pod_that_goes_makes_room(vm, node):
    slots = {name: node.start_enclave(enclave_pod(name)) for name in "abcd"}
    assert sorted(slot["cid"] for slot in slots.values()) == [1000, 1001, 1002, 1003]
    assert sorted(slot["cpus"] for slot in slots.values()) == [[2, 3], [4, 5], [6, 7], [8, 9]]
    assert vm.free_pages() == 0
    with pytest.raises(AdmissionError, match="Insufficient"):
        node.start_pod(enclave_pod("fifth"))

    for name, how in {"b": signal.SIGTERM, "c": signal.SIGKILL}.items():
        node.delete_pod(name, how)
        assert (len(vm.slots()), vm.free_pages()) == (3, 32)
        successor = node.start_enclave(enclave_pod(f"after-{name}"))
        assert (successor["cid"], successor["cpus"]) == (slots[name]["cid"], slots[name]["cpus"])
    assert [slot["state"] for slot in vm.slots()] == ["RUNNING"] * 4


def test_a_container_cannot_reach_its_neighbours_enclave(vm, node):
    theirs = node.start_enclave(enclave_pod("neighbour"))
    command = ["enclave", "reach", str(theirs["uid"]), str(theirs["cpus"][0])]
    assert node.run_pod(enclave_pod("curious", command=command)).splitlines() == [
        "NE_START_ENCLAVE on the file: errno 25",
        "NE_ADD_VCPU on the file: errno 25",
        "mmap of the file: errno 19",
        "NE_CREATE_VM: a new slot",
        "NE_ADD_VCPU of the neighbour's CPU: errno 257",
    ]
    assert vm.slots() == [theirs]


def test_only_its_own_pod_sees_an_enclave_crash(vm, node):
    node.start_enclave(enclave_pod("crashing"))
    survivor = node.start_enclave(enclave_pod("surviving"))
    vm.crash_oldest_enclave()
    node.wait_for_exit("crashing")
    assert node.exit_statuses() == {"crashing": 1, "surviving": None}
    assert node.output("crashing").endswith("the enclave has ended")
    assert vm.slots() == [survivor]


def test_no_enclave_notices_the_agent_stop_or_be_killed(vm, node, agent_flags):
    first = node.start_enclave(enclave_pod("first"))
    for how in (signal.SIGTERM, signal.SIGKILL):
        node.stop_agent(how)
        node.start_agent(*agent_flags)
    node.wait_offered(SLOT, 4)
    second = node.start_enclave(enclave_pod("second"))
    assert vm.slots() == [first, second]
    assert node.exit_statuses() == {"first": None, "second": None}


def test_health_follows_the_driver(vm, node):
    address = vm.shell('cd "$1"; ls -d 0000:*', DRIVER)
    vm.shell('echo "$2" >"$1/unbind"', DRIVER, address)
    try:
        node.wait_offered(SLOT, 0)
    finally:
        vm.shell('echo "$2" >"$1/bind"', DRIVER, address)
    node.wait_offered(SLOT, 4)
    assert node.start_enclave(enclave_pod("after"))["state"] == "RUNNING"


def test_the_recipe_starts_an_enclave_on_a_page_from_the_boot(node):
    pod = enclave_pod("recipe", RECIPE_LIMITS)
    assert node.diagnose(pod) == []
    assert node.start_enclave(pod)["memory"] == 2**30


def test_a_proxy_can_open_vsock(node):
    assert node.run_pod(enclave_pod("proxy", command=["enclave", "local-cid"])) == "local CID 1"


def test_qemu_starts_an_enclave_from_the_variables(vm, node):
    launch = """
        lib=/qemu/usr/lib/x86_64-linux-gnu
        exec $lib/ld-linux-x86-64.so.2 --library-path $lib /qemu/usr/bin/qemu-system-x86_64 -display none \
          -accel nitro,enclave-cid=$NITRO_ENCLAVES_CID -M nitro -smp $NITRO_ENCLAVES_CPUS -m 128M \
          -kernel /bin/enclave -initrd /bin/enclave"""
    pod = enclave_pod("qemu", {SLOT: 1, CPUS: 4, PAGES: "128Mi"}, ["sh", "-ec", launch])
    pod["spec"]["volumes"] += [
        {"name": "qemu", "hostPath": {"path": str(TOOLS / "nitro")}},
        {"name": "tmp", "emptyDir": {}},
    ]
    pod["spec"]["containers"][0]["volumeMounts"] += [
        {"name": "qemu", "mountPath": "/qemu"},
        {"name": "tmp", "mountPath": "/tmp"},
    ]
    node.start_pod(pod)

    def running():
        return [slot for slot in vm.slots() if slot["state"] == "RUNNING"]

    vm.wait(lambda: running() or node.output("qemu"))
    started = [(slot["cid"], len(slot["cpus"]), slot["memory"]) for slot in running()]
    assert started == [(1000, 4, 128 * 2**20)], node.output("qemu")


def test_the_tdx_preset_gives_the_directory_for_quotes_and_no_more_of_configfs(vm, node):
    """This guest has the containers for it. Its kernel has the directory, but no TDX behind it."""
    vm.shell(
        """modprobe -a tsm netconsole
        mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
        [ -e /dev/tdx_guest ] || mknod /dev/tdx_guest c 1 5"""
    )
    node.configure("devices: [tdx]")
    node.wait_offered("devic.es/tdx", 110)
    script = "cd /sys/kernel/config; echo * */*; mkdir tsm/report/quote 2>&1"
    pod = enclave_pod("attesting", {"devic.es/tdx": 1}, ["sh", "-c", script])
    del pod["spec"]["securityContext"]
    listing, attempt = node.run_pod(pod).splitlines()
    assert listing == "tsm tsm/report"
    assert attempt.endswith("No such device or address")  # The kernel's own answer, with no TDX.


def predicts(causes, words):
    return any(words in cause for cause in causes)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_failure_that_doctor_predicts_happens(node, name):
    mistake = MISTAKES[name]
    pod = enclave_pod(name, mistake.limits)
    assert predicts(node.diagnose(pod), mistake.warning)
    assert node.run_pod(pod) == mistake.failure


def test_a_pod_that_asks_for_no_cpus_may_find_none(node):
    node.start_enclave(enclave_pod("large", SOUND | {CPUS: 8}))
    pod = enclave_pod("no-cpus", NO_CPUS.limits)
    assert predicts(node.diagnose(pod), NO_CPUS.warning)
    assert node.run_pod(pod) == NO_CPUS.failure


def test_pages_of_a_size_that_the_node_lacks_cannot_be_mapped(vm, node):
    pod = enclave_pod("wrong-size")
    vm.shell('echo 0 >"$1/nr_hugepages"', SMALL_PAGES)
    try:
        assert predicts(node.diagnose(pod), "the Nitro nodes have only hugepages-1Gi")
        assert node.run_pod(pod) == "mmap: errno 12"
    finally:
        vm.shell('echo 128 >"$1/nr_hugepages"', SMALL_PAGES)


ONE_CORE = ("--cpu-pool=6-7", "--memory=256Mi")


def test_a_pool_in_use_is_left_alone(vm, node):
    holder = node.start_enclave(enclave_pod("holder"))
    status, output = node.reserve(*ONE_CORE)
    assert (status, vm.pool(), vm.slots()) == (1, "2-9", [holder])
    assert "enclaves use the CPU pool 2-9" in output
    assert "hugepages-1Gi: already 1Gi on node0" in node.reserve("--cpus=8", "--memory=1Gi")[1]


@pytest.fixture
def _pool_restored(vm, node):
    yield
    for name in node.exit_statuses():
        node.delete_pod(name)
    assert (node.reserve(*FOUR_CORES)[0], vm.pool()) == (0, "2-9")


@pytest.mark.usefixtures("_pool_restored")
def test_a_free_pool_is_resized_and_the_slots_follow_it(vm, node):
    assert (node.reserve(*ONE_CORE)[0], vm.pool()) == (0, "6-7")
    node.configure("nitro: {owner: container}")
    node.wait_offered(CPUS, 0)
    node.wait_offered(SLOT, 1)
    assert node.start_enclave(enclave_pod("only", NO_CPUS.limits))["cpus"] == [6, 7]

    node.configure("nitro: {owner: container, maxEnclaves: 4}")
    node.wait_offered(SLOT, 4)
    pod = enclave_pod("too-few-cores", NO_CPUS.limits)
    assert predicts(node.diagnose(pod, max_enclaves=4, advertise_cpus=False), "1 core for 4 slots")
    assert node.run_pod(pod) == NO_CPUS.failure


def test_the_simulated_host_is_laid_out_as_this_one(vm, host):
    simulate(host, "nitro")
    address = vm.shell('cd "$1"; ls -d 0000:*', DRIVER)
    names = {"0000:00:02.0": address, r"cpu[347]\b": "cpu0", r"cpu1\b": "cpu2"}
    assert differences(vm, host, names, {"vendor", "device", "class"}, skipped=None) == {}
