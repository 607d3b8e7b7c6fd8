"""`nitro reserve` on machines that the real driver's guest cannot be: large, in use, or short of memory."""

import errno
import os
import re
import signal

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from hardpoint import Host
from hardpoint._util.errors import HardpointError
from hardpoint.cli import nitro
from hardpoint.linux.cpulist import format_cpu_list, parse_cpu_list
from hardpoint.linux.quantity import parse_quantity
from hardpoint.providers.nitro import reserve
from hardpoint.providers.nitro.driver import CPU_DIRECTORY, MODULE, NODE_DIRECTORY, POOL
from hardpoint.providers.nitro.plan import make_plan
from hardpoint.testing import SimulatedHost, simulate
from tests.support import hardpoint

MI, GI = 2**20, 2**30


class Kernel:
    """Two NUMA nodes of four cores. CPU n shares a core with n + 8. Writes follow the driver's rules."""

    def __init__(self, host):
        self.host, self.pool, self.writes = host, frozenset(), 0
        self.enclaves, self.most_pages, self.stuck = False, 10**6, set()
        host.plug("/dev/nitro_enclaves")
        for node in (0, 1):
            host.write(f"{NODE_DIRECTORY}/node{node}/meminfo", f"Node {node} MemFree:  {(8 << node) * MI} kB")
            for size in (2 * MI, GI):
                host.write(self.file(node, size), 0)
        for cpu in range(16):
            host.link(f"{CPU_DIRECTORY}/cpu{cpu}/node{cpu % 8 // 4}", f"{NODE_DIRECTORY}/node{cpu % 8 // 4}")
        self._take(frozenset())

    def file(self, node, size):
        return f"{NODE_DIRECTORY}/node{node}/hugepages/hugepages-{size // 1024}kB/nr_hugepages"

    def state(self):
        counts = {
            (n, size): Host(self.host.root).read_int(self.file(n, size))
            for n in (0, 1)
            for size in (2 * MI, GI)
        }
        return format_cpu_list(self.pool), {key: count for key, count in counts.items() if count}

    def write(self, _root, path, value):
        self.writes += 1
        if path != POOL:
            self.host.write(path, min(value, self.most_pages))
            return
        if self.enclaves:
            raise OSError(errno.EPERM, os.strerror(errno.EPERM), path)
        self._take(frozenset())
        cpus = parse_cpu_list(value)
        whole = all((cpu + 8) % 16 in cpus for cpu in cpus)
        if not whole or 0 in cpus or len({cpu % 8 // 4 for cpu in cpus}) != 1:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), path)
        if cpus & self.stuck:
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY), path)
        self._take(cpus)

    def _take(self, cpus):
        self.pool = cpus
        self.host.write(POOL, format_cpu_list(cpus))
        self.host.write(f"{CPU_DIRECTORY}/online", format_cpu_list(set(range(16)) - cpus))
        for cpu in range(16):
            self.host.write(
                f"{CPU_DIRECTORY}/cpu{cpu}/topology/thread_siblings_list", f"{cpu % 8},{cpu % 8 + 8}"
            )
            if cpu in cpus:
                self.host.remove(f"{CPU_DIRECTORY}/cpu{cpu}/topology")

    def reserve(self, cpus, memory, page_size=None, dry_run=False):
        return "\n".join(reserve.reserve(str(self.host.root), cpus, memory, page_size, dry_run))


@pytest.fixture
def kernel(host, monkeypatch):
    made = Kernel(host)
    monkeypatch.setattr(reserve, "_write", made.write)
    monkeypatch.setattr(reserve, "_is_administrator", lambda: True)
    return made


@pytest.mark.parametrize(
    ("cpus", "memory", "state"),
    [
        (2, 768 * MI, ("1,9", {(0, 2 * MI): 384})),
        (6, 4 * GI, ("1-3,9-11", {(0, GI): 4})),
        (8, GI, ("4-7,12-15", {(1, GI): 1})),
        (2, 12 * GI, ("4,12", {(1, GI): 12})),
    ],
)
def test_whole_cores_and_pages_on_the_first_numa_node_with_room(kernel, cpus, memory, state):
    assert f"would be {state[0]}" in kernel.reserve(cpus, memory, dry_run=True) and not kernel.writes
    assert "restart it" in kernel.reserve(cpus, memory)
    assert (kernel.state(), kernel.writes) == (state, 2)
    assert "restart" not in kernel.reserve(cpus, memory) and kernel.writes == 2


def test_the_pool_grows_and_shrinks_and_pages_are_never_taken_away(kernel):
    kernel.reserve(2, 2 * GI)
    kernel.reserve(6, 2 * GI)
    assert "would be 4 CPUs" in kernel.reserve(4, GI, dry_run=True)
    assert "more than 1Gi" in kernel.reserve(4, GI)
    assert kernel.state() == ("1-2,9-10", {(0, GI): 2})


def test_the_numa_node_that_has_pages_from_boot_is_chosen(kernel):
    kernel.host.write(kernel.file(1, GI), 2)
    assert "counts CPUs only" in kernel.reserve(2, 2 * GI)
    assert kernel.state() == ("4,12", {(1, GI): 2})


@pytest.mark.parametrize("seen_beforehand", [True, False])
def test_a_pool_that_enclaves_use_is_left_alone(kernel, seen_beforehand):
    kernel.reserve(4, GI)
    kernel.enclaves, before = True, kernel.state()
    kernel.host.write(f"{MODULE}/refcnt", int(seen_beforehand))
    for cpus in (2, 6):
        with pytest.raises(HardpointError, match="enclaves use the CPU pool 1-2,9-10"):
            kernel.reserve(cpus, 2 * GI, dry_run=seen_beforehand)
    assert "already" in kernel.reserve(4, GI)
    assert kernel.state() == before


@pytest.mark.parametrize(
    ("fault", "words"),
    [({"most_pages": 3}, "only 3Gi of 4Gi.* --cpus 4 --memory 3Gi"), ({"stuck": {2}}, "busy.*dmesg")],
)
def test_getting_only_a_part_undoes_all(kernel, fault, words):
    kernel.reserve(2, GI)
    before = kernel.state()
    vars(kernel).update(fault)
    with pytest.raises(HardpointError, match=f"{words}.*The node is as it was"):
        kernel.reserve(4, 4 * GI)
    assert kernel.state() == before


def test_an_interruption_undoes_all(kernel, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(reserve, "_replace_pool", interrupt)
    with pytest.raises(HardpointError, match="interrupted"):
        kernel.reserve(2, GI)
    assert kernel.state() == ("", {})


@pytest.fixture
def command(monkeypatch):
    """In this process, whose signal handlers are then put back."""
    monkeypatch.delenv("HARDPOINT_HOST_ROOT", raising=False)
    handlers = {each: signal.signal(each, signal.SIG_DFL) for each in reserve.STOP_SIGNALS}
    yield lambda root: CliRunner().invoke(nitro.reserve, ["--cpus=4", "--memory=2Gi", f"--host-root={root}"])
    for each, handler in handlers.items():
        signal.signal(each, handler)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_undoes_all_and_more_do_not_stop_that(kernel, command, monkeypatch, stop):
    kernel.reserve(2, GI)
    before = kernel.state()

    def write(root, path, value):
        kernel.write(root, path, value)
        if path == POOL:
            assert signal.getsignal(stop) != signal.SIG_DFL
            signal.raise_signal(stop)

    monkeypatch.setattr(reserve, "_write", write)
    assert str(command(kernel.host.root).exception) == "interrupted. The node is as it was"
    assert kernel.state() == before


def test_an_empty_host_root_is_not_this_machine(command, monkeypatch):
    monkeypatch.setattr(reserve, "reserve", lambda *_: ["reserved"])
    assert "is not a directory" in str(command("").exception)


def test_no_write_follows_a_link_out_of_the_root(tmp_path):
    host, outside = simulate(tmp_path / "root", "nitro"), tmp_path / "outside"
    outside.write_text("kept")
    count = host.path(f"{NODE_DIRECTORY}/node0/hugepages/hugepages-2048kB/nr_hugepages")
    count.unlink()
    count.symlink_to(outside)
    with pytest.raises(HardpointError, match="No such file"):
        reserve.reserve(str(host.root), 4, 128 * MI, None, False)
    assert outside.read_text() == "kept"


def test_a_pool_that_another_program_set_meanwhile_is_not_undone(kernel, monkeypatch):
    kernel.reserve(2, GI)

    def fall_short(root, _planned):
        kernel.write(root, POOL, "2,10")
        raise HardpointError("too few")

    monkeypatch.setattr(reserve, "_add_pages", fall_short)
    with pytest.raises(HardpointError, match="too few"):
        kernel.reserve(2, 2 * GI)
    assert kernel.state()[0] == "2,10"


def test_the_nearest_request_leaves_a_pool_in_use_where_it_is(kernel):
    kernel.reserve(2, GI)
    kernel.enclaves = True
    kernel.host.write(f"{MODULE}/refcnt", 1)
    with pytest.raises(HardpointError, match="enclaves use"):
        kernel.reserve(3, GI)
    with pytest.raises(HardpointError, match="The nearest is --cpus 2 --memory 8Gi"):
        kernel.reserve(2, 20 * GI)
    kernel.reserve(2, 8 * GI)
    assert kernel.state() == ("1,9", {(0, GI): 8})


def test_pages_that_a_moved_pool_leaves_behind_are_named(kernel):
    kernel.reserve(2, GI)
    assert "node0 has 1Gi more, which the kubelet counts and no enclave can use" in kernel.reserve(8, GI)


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    return Host(Kernel(SimulatedHost(tmp_path_factory.mktemp("host"))).host.root)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 12), st.integers(1, 20_000), st.sampled_from([None, MI, 2 * MI, GI, 16 * GI]))
def test_the_nearest_request_is_possible(idle, cpus, mebibytes, page_size):
    try:
        made = make_plan(idle, cpus, mebibytes * MI, page_size)
    except HardpointError as error:
        nearest = re.search(r"--cpus (\d+) --memory (\w+) --page-size (\w+)$", str(error)).groups()
        made = make_plan(idle, *(int(parse_quantity(each)) for each in nearest))
    assert made.cpus % 2 == 0 and made.page_count * made.old_pages.size >= 64 * MI


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--memory=512"], 2, "as in 512Mi"),
        (["--memory=4GB"], 2, "is not a quantity"),
        (["--memory=32Mi"], 1, "The nearest is --cpus 4 --memory 64Mi"),
        (["--memory=32Mi", "--warn-only"], 0, "warning: not possible"),
    ],
)
def test_the_commands_refusals(host, flags, status, words):
    done = hardpoint("nitro", "reserve", "--cpus=4", *flags, "--host-root", simulate(host.root, "nitro").root)
    assert (done.returncode, words in done.stderr, done.stdout) == (status, True, ""), done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "either --cpus or --cpu-pool"),
        (["--cpus=2", "--cpu-pool=3,7"], "either --cpus or --cpu-pool"),
        (["--cpu-pool="], "names no CPU"),
        (["--cpu-pool=3;7"], "is not a CPU"),
    ],
)
def test_the_command_takes_one_way_of_naming_cpus(host, flags, words):
    done = hardpoint("nitro", "reserve", "--memory=1Gi", *flags, "--host-root", host.root)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr


def test_a_list_takes_exactly_those_cpus_and_pages_on_their_numa_node(kernel):
    cpus = parse_cpu_list("7,15,5,13")
    assert "would be 5,7,13,15 on node1" in kernel.reserve(cpus, GI, dry_run=True) and not kernel.writes
    kernel.reserve(cpus, GI)
    assert "already 5,7,13,15" in kernel.reserve(cpus, GI)
    assert (kernel.state(), kernel.writes) == (("5,7,13,15", {(1, GI): 1}), 2)
    kernel.reserve(parse_cpu_list("6-7,14-15"), GI)
    assert kernel.state() == ("6-7,14-15", {(1, GI): 1})


@pytest.mark.parametrize(
    ("cpus", "words"),
    [
        ("0,8", "CPU 0's core .0,8. must stay"),
        ("3", "The nearest is --cpu-pool 3,11"),
        ("3,4,11,12", "node0 lacks CPU 4,12"),
        ("3,11,16-17", "no CPU 16-17 online"),
        ("1", "whole cores, which have 2 CPUs"),
        ("1,2", "The nearest is --cpu-pool 1-2,9-10. The node is as it was"),
    ],
)
def test_a_list_that_the_driver_would_refuse_changes_nothing(kernel, cpus, words):
    kernel.reserve(4, GI)
    with pytest.raises(HardpointError, match=words):
        kernel.reserve(parse_cpu_list(cpus), 2 * GI)
    assert kernel.state() == ("1-2,9-10", {(0, GI): 1})


def test_a_pool_in_use_is_not_traded_for_other_cpus(kernel):
    kernel.reserve(2, GI)
    kernel.host.write(f"{MODULE}/refcnt", 1)
    with pytest.raises(HardpointError, match="enclaves use the CPU pool 1,9"):
        kernel.reserve(parse_cpu_list("2,10"), GI)
    assert "already 1,9" in kernel.reserve(parse_cpu_list("1,9"), GI)


@pytest.mark.parametrize(
    ("cpus", "memory", "page_size", "nearest"),
    [
        (8, 39900 * MI, None, "--cpus 8 --memory 39Gi --page-size 1Gi"),
        (8, 39900 * MI, 2 * MI, "--cpus 8 --memory 32Gi --page-size 2Mi"),
        (2, 9 * GI, 2 * MI, "--cpus 2 --memory 8Gi --page-size 2Mi"),
    ],
)
def test_more_small_pages_than_enclaves_can_take_are_refused(kernel, cpus, memory, page_size, nearest):
    kernel.host.write(f"{NODE_DIRECTORY}/node1/meminfo", f"Node 1 MemFree:  {64 * MI} kB")
    with pytest.raises(HardpointError, match=f"The nearest is {nearest}"):
        kernel.reserve(cpus, memory, page_size)
    assert not kernel.writes


def test_large_pages_from_the_boot_count_towards_any_size(kernel):
    kernel.host.write(kernel.file(1, GI), 39)
    assert "hugepages-1Gi: already 39Gi on node1" in kernel.reserve(8, 39900 * MI)
    assert kernel.state() == ("4-7,12-15", {(1, GI): 39})


def test_small_pages_that_are_reserved_already_are_not_doubled_by_large_ones(kernel):
    kernel.host.write(kernel.file(0, 2 * MI), 1024)
    kernel.reserve(2, 2 * GI)
    assert kernel.state() == ("1,9", {(0, 2 * MI): 1024})


def test_a_node_without_the_driver_or_a_spare_core(host):
    with pytest.raises(HardpointError, match="modprobe nitro_enclaves"):
        make_plan(Host(host.root), 2, GI, None)
    Kernel(host).host.write(f"{CPU_DIRECTORY}/online", "0,8")
    with pytest.raises(HardpointError, match="larger instance"):
        make_plan(Host(host.root), 2, GI, None)
