"""`hardpoint onload` as a process, running stand-ins for the vendor's scripts on a simulated host."""

import asyncio
import contextlib
import functools
import http.server
import re
import shlex
import signal
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from hardpoint import Host, onload_installer
from hardpoint._util.errors import HardpointError
from hardpoint.api.model import DRA_DRIVER, dra_device_name
from hardpoint.clients.grpc import Listener
from hardpoint.clients.podresources import POD_RESOURCES, socket_path
from hardpoint.clients.proto import podresources_pb2 as wire
from hardpoint.onload_installer import guards
from hardpoint.testing.onload_host import hide_interface, show_interface
from tests.installer.release import KERNEL, NEW, OLD, Node, sha256
from tests.support import HARDPOINT, REPO, clean_environment, eventually, hardpoint, http_get, wait_for

SLOTS = "amd.com/onload"
UPGRADE = ["build", "unload locked", "uninstall locked", "install locked", "reload locked"]


@pytest.fixture
def node(host, short_path, tmp_path):
    return Node(host.root, short_path / "hardpoint", tmp_path)


def places(node):
    found = {"HOST_ROOT": node.host.root, "STATE_DIR": node.state_dir, "KUBELET_ROOT": node.state_dir.parent}
    return {f"HARDPOINT_{name}": str(path) for name, path in found.items()}


def onload(node, *args):
    done = hardpoint("onload", *args, env=places(node))
    assert "Traceback" not in done.stderr
    return done


def install(node, *args, tarball=None):
    tarball = tarball or node.release()
    return onload(node, "install", tarball, "--sha256", sha256(tarball), *args)


@contextlib.contextmanager
def installing(node):
    tarball = node.release()
    command = [*HARDPOINT, "onload", "install", tarball, "--sha256", sha256(tarball)]
    with (node.directory / "stderr").open("w") as log:
        process = subprocess.Popen(command, env=clean_environment(**places(node)), stderr=log)
    try:
        yield process
    finally:
        for hold in node.host.path("/control").glob("*.hold"):
            hold.unlink()
        process.kill()
        process.wait()


def refused(node, done, reason, calls=()):
    assert (done.returncode, node.calls, node.loaded) == (1, list(calls), OLD)
    assert reason in done.stderr
    assert not (node.state_dir / "onload-build").exists()


@pytest.fixture
def server(tmp_path):
    """Serves tmp_path on loopback."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/cut-short":
                self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 100\r\n\r\nabc")
            elif self.path == "/huge":
                self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 9999999999\r\n\r\n")
            elif self.path == "/latest":
                self.wfile.write(f"HTTP/1.0 302 Found\r\nLocation: /onload-{NEW}.tgz\r\n\r\n".encode())
            else:
                super().do_GET()

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_the_documented_commands_upgrade_and_then_remove(node):
    tarball = node.release()
    page = (REPO / "docs/onload.md").read_text()
    results = []
    for line in re.findall(r"^sudo hardpoint onload (.*)", page, re.MULTILINE):
        words = {tarball.name: tarball, "$SUM": sha256(tarball)}
        results.append(onload(node, *(words.get(word, word) for word in shlex.split(line))))
        assert results[-1].stdout in page and results[-1].returncode == 0
    assert [done.stdout.split()[0] for done in results] == ["Would", "Installed", "Removed"]
    assert node.calls == [*UPGRADE, "unload locked", "uninstall locked"]
    assert node.loaded is None
    assert "nothing to do" in onload(node, "uninstall").stdout


def test_a_first_install_from_a_url_that_redirects(node, server):
    assert onload(node, "uninstall").returncode == 0
    line = f"{sha256(node.release(profile=' cloud')).upper()}  onload.tgz\r\n"
    done = onload(node, "install", f"{server}/latest", "--sha256", line)
    assert (done.stdout, node.loaded) == (f"Installed Onload {NEW} cloud\n", f"{NEW} cloud")
    assert node.calls[2:] == ["build", "install locked", "reload locked"]
    assert not (node.state_dir / "onload-build").exists()
    assert "nothing to do" in install(node).stdout


def test_a_healthy_version_is_left_alone_even_in_use_and_a_broken_one_is_installed_again(node):
    node.host.write("/proc/driver/onload/stacks_ul", "0: 1234")
    assert "nothing to do" in install(node, tarball=node.release(OLD, "renamed.tgz")).stdout
    node.host.write("/proc/driver/onload/stacks_ul", b"")
    node.host.write("/usr/lib64/libonload.so", "damaged")
    assert install(node, tarball=node.release(OLD)).returncode == 0
    assert node.calls == UPGRADE


def test_a_dry_run_of_uninstall_runs_nothing(node):
    assert "onload_tool unload, onload_uninstall" in onload(node, "uninstall", "--dry-run").stdout
    assert (node.calls, node.loaded) == ([], OLD)


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("/absent.tgz?token=secret", "404"),
        ("/cut-short", "it ended after 3 of 100 bytes"),
        ("/huge", "larger than the limit of 1 GiB"),
        (f"/onload-{NEW}.tgz", f", not {'0' * 64}. The node's Onload is as it was"),
    ],
)
def test_a_bad_download(node, server, path, reason):
    node.release()
    done = onload(node, "install", server + path, "--sha256", "0" * 64)
    refused(node, done, reason)
    assert "secret" not in done.stderr


@pytest.mark.parametrize(
    ("args", "reason"),
    [
        (["a.tgz"], "Missing option '--sha256'"),
        (["a.tgz", "--sha256", "a" * 32], "is an MD5 sum"),
        (["/nonexistent.tgz", "--sha256", "a" * 64], "no such file"),
        (["file:///a.tgz", "--sha256", "a" * 64], "must be http or https"),
        ([__file__, "--sha256", "a" * 64, "--in-pod"], "leave out --host-root"),
    ],
)
def test_bad_usage(node, args, reason):
    done = onload(node, "install", *args)
    assert (done.returncode, reason in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("release", "command"),
    [
        (
            'ID="rocky"\nID_LIKE="rhel centos fedora"',
            f"run: dnf install -y gcc gawk which kmod libcap-devel kernel-devel-{KERNEL}\n",
        ),
        ("ID=ubuntu", f"run: apt install -y gcc gawk debianutils kmod libcap-dev linux-headers-{KERNEL}\n"),
        ("ID=other", f"{KERNEL} or apt install"),
    ],
)
def test_a_missing_toolchain_is_the_first_complaint(node, release, command):
    node.host.write("/etc/os-release", release)
    for path in ("bin/gcc", "bin/gawk", "bin/which", "bin/depmod", "include/sys/capability.h"):
        node.host.remove(f"/usr/{path}")
    node.host.remove(f"/lib/modules/{KERNEL}")
    refused(node, onload(node, "install", node.release(), "--sha256", "0" * 64), command)


def stack(host, *names):
    for lower, upper in zip(("ens1f1", *names), names, strict=False):
        host.directory(f"/sys/class/net/{upper}")
        host.path(f"/sys/class/net/{lower}/upper_{upper}").symlink_to(f"/sys/class/net/{upper}")


def route_through(host, name):
    host.write("/proc/1/net/ipv6_route", f"{'0' * 32} 00 {'0' * 32} 00 {'0' * 32} 0 0 0 3 {name}")


OBSTACLES = {
    "programs hold 1 Onload stacks": lambda host: host.write("/proc/driver/onload/stacks_ul", "0: 1234"),
    "(ens1f0) is the node's uplink": lambda host: route_through(host, "ens1f0"),
    "uplink: bond0.5 carries": lambda host: (stack(host, "bond0", "bond0.5"), route_through(host, "bond0.5")),
    "(second) is the node's uplink": lambda host: (
        show_interface(host, "0000:3b:00.0", "second", "00:0f:53:00:00:12"),
        route_through(host, "second"),
    ),
    "belongs to Open vSwitch": lambda host: stack(host, "ovs-system"),
    "is in another network namespace": lambda host: hide_interface(host, "0000:3b:00.0", "ens1f0"),
    "came from a package": lambda host: host.remove("/usr/libexec/onload/uninstall_manifest"),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_refusals(node, reason):
    OBSTACLES[reason](node.host)
    refused(node, install(node), reason)
    refused(node, onload(node, "uninstall"), reason)


def test_a_bond_that_is_not_the_uplink_is_no_obstacle(node):
    stack(node.host, "bond0")
    assert install(node, "--dry-run").returncode == 0


@pytest.mark.parametrize(("resource", "id"), [("my.co/slot", "sfc-7"), ("solarflare/feed", "0000:3b:00.1")])
async def test_a_pod_that_holds_onload_under_any_name(node, kubelet, resource, id):
    kubelet.pods = {"trader": {resource: [id]}, "other": {"sgx.intel.com/enclave": ["sgx-enclave-0"]}}
    refused(node, await asyncio.to_thread(install, node), f"as pod default/trader holds {resource}.")


def test_a_driver_is_in_the_way_unless_the_old_onload_installed_it(node):
    node.host.write(driver := f"/lib/modules/{KERNEL}/extra/sfc.ko", "")
    refused(node, install(node), f"will not replace {driver}")
    node.host.write("/usr/libexec/onload/uninstall_manifest", f"/dev/onload\n{driver}")
    assert install(node, "--dry-run").returncode == 0


@pytest.mark.parametrize("device", [(SLOTS, "sfc-3"), ("solarflare/feed", "0000:3b:00.0")])
async def test_a_pod_that_holds_onload_through_a_claim(node, short_path, device):
    async def pods(_):
        listed = wire.ListPodResourcesResponse()
        claim = (
            listed.pod_resources.add(namespace="fx", name="trader")
            .containers.add()
            .dynamic_resources.add(claim_name="fast")
        )
        claim.claim_resources.add(driver_name=DRA_DRIVER, device_name=dra_device_name(*device))
        return listed

    async def allocatable(_):
        return wire.AllocatableResourcesResponse()

    (short_path / "pod-resources").mkdir()
    listener = Listener(
        socket_path(str(short_path)), POD_RESOURCES.routes(List=pods, GetAllocatableResources=allocatable)
    )
    await listener.bind()
    with contextlib.closing(listener):
        refused(node, await asyncio.to_thread(install, node), "pod fx/trader holds the claim fast")


def test_a_kubelet_that_does_not_answer_is_not_taken_for_an_empty_node(node, short_path):
    (short_path / "pod-resources").mkdir()
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(socket_path(str(short_path)))
    refused(node, install(node), "start the kubelet")


def test_a_failed_build_removes_nothing(node):
    node.control("build.fail")
    done = install(node)
    refused(node, done, "The node's Onload is as it was", ["build"])
    assert r"ERROR: \x1b[31mbuild went wrong" in done.stderr
    assert "build went wrong" in (node.state_dir / "onload-install.log").read_text()


@pytest.mark.parametrize(
    ("control", "steps", "reason"),
    [
        ("unload.fail", 2, "may be partly unloaded"),
        ("install.fail", 4, "The node has no working Onload"),
        ("install.quiet", 4, "no 'onload_install: Install complete'"),
        ("reload.fail", 5, "Onload is installed, but does not work"),
    ],
)
def test_a_later_failure_is_reported_once_and_a_second_run_mends_it(node, control, steps, reason):
    fault = node.control(control)
    done = install(node)
    assert (done.returncode, node.calls) == (1, UPGRADE[:steps])
    assert reason in done.stderr
    assert Host(state_dir=node.state_dir).maintenance("onload") == ""
    fault.unlink()
    assert (install(node).returncode, node.loaded) == (0, NEW)


def install_here(node):
    path = node.release()
    machine = onload_installer.Machine(str(node.host.root), str(node.state_dir), in_pod=False)
    tarball = onload_installer.Tarball.parse(str(path), sha256(path))
    return onload_installer.install(machine, tarball, str(node.state_dir.parent), dry_run=False)


def test_a_reload_that_leaves_onload_unhealthy_is_a_failure(node, monkeypatch):
    monkeypatch.setattr(onload_installer, "SETTLE_SECONDS", 0)
    node.host.remove("/dev/sfc_char")
    with pytest.raises(HardpointError, match=r"/dev/sfc_char does not exist.*installed, but does not work"):
        install_here(node)


async def test_a_plugin_that_does_not_see_the_lock(node, kubelet, monkeypatch):
    monkeypatch.setattr(guards, "WITHDRAWAL_SECONDS", 0)
    kubelet.devices[SLOTS] = {"sfc-0": True}
    with pytest.raises(HardpointError, match=f"still offers {SLOTS}: give the agent's --state-dir"):
        await asyncio.to_thread(guards.await_withdrawal, Host(node.host.root), str(kubelet.root))


async def test_the_agent_serves_through_the_build_and_not_while_the_drivers_change(
    node, kubelet, start_agent
):
    node.host.remove("/opt/onload")
    agent = await start_agent("--rescan-interval", "3600")
    await kubelet.until_allocatable(SLOTS, 100)
    build, unload = node.control("build.hold"), node.control("unload.hold")
    with installing(node) as process:
        await eventually(lambda: node.calls == ["build"])
        assert kubelet.allocatable(SLOTS) == 100
        assert "another `hardpoint onload` is running" in onload(node, "uninstall").stderr
        build.unlink()
        await eventually(lambda: len(node.calls) == 2)
        assert kubelet.allocatable(SLOTS) == 0
        await eventually(
            lambda: f"hardpoint is installing version {NEW}" in http_get(agent.port, "/report")[1]
        )
        unload.unlink()
        assert await asyncio.to_thread(process.wait, 60) == 0
    await kubelet.until_allocatable(SLOTS, 100)


async def test_a_pod_that_comes_during_the_build(node, kubelet):
    build = node.control("build.hold")
    with installing(node) as process:
        await eventually(lambda: node.calls)
        kubelet.pods["late"] = {SLOTS: ["sfc-0"]}
        build.unlink()
        assert await asyncio.to_thread(process.wait, 60) == 1
    assert (node.calls, node.loaded) == (["build"], OLD)
    assert "pod default/late holds" in (node.directory / "stderr").read_text()


def test_a_signal_ends_the_build(node):
    node.control("build.hold")
    with installing(node) as process:
        wait_for(lambda: node.calls)
        children = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, check=True).stdout
        process.terminate()
        assert process.wait(60) == 1
        assert not Path(f"/proc/{int(children)}").exists()
    assert (node.loaded, (node.state_dir / "onload-build").exists()) == (OLD, False)


def test_a_signal_does_not_leave_the_node_without_drivers(node):
    hold = node.control("install.hold")
    with installing(node) as process:
        wait_for(lambda: "install locked" in node.calls)
        process.terminate()
        wait_for(lambda: "finishing first" in (node.directory / "stderr").read_text())
        hold.unlink()
        assert (process.wait(60), node.loaded) == (0, NEW)


def test_after_kill_9_the_lock_lasts_as_long_as_the_script_and_a_second_run_finishes(node):
    def maintenance():
        return Host(state_dir=node.state_dir).maintenance("onload")

    node.control("uninstall.hold")
    with installing(node) as process:
        wait_for(lambda: "uninstall locked" in node.calls)
        process.send_signal(signal.SIGKILL)
        process.wait()
        assert maintenance() == f"hardpoint is installing version {NEW}"
    wait_for(lambda: not maintenance())
    assert (install(node).returncode, node.loaded) == (0, NEW)
