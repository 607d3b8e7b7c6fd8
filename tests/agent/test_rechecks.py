"""The timer asks the kernel what a scan asked, and the scan is repeated only if an answer differs."""

import fcntl
import os

import pytest

from hardpoint import Held, Host
from hardpoint.agent.context import Context
from hardpoint.linux.host import poll, questions_of
from hardpoint.linux.polling import Recheck
from hardpoint.linux.sysfs import link_in, names_in, text_in
from hardpoint.providers.nitro import POOL, Nitro
from hardpoint.providers.onload import Onload
from hardpoint.providers.sgx import Sgx
from hardpoint.testing import simulate
from tests.support import eventually, load


def relink(host):
    host.path("/sys/a/link").unlink()
    host.path("/sys/a/link").symlink_to("other")


def rewrite(host):
    host.write("/sys/a/vendor", "2")


def add_directory(host):
    host.path("/sys/a/new").mkdir()


CHANGES = {
    "content": (lambda seen: seen.read("/sys/a/vendor"), rewrite),
    "content, read directly": (lambda seen: text_in(seen, "/sys/a", "vendor"), rewrite),
    "listing": (lambda seen: seen.listdir("/sys/a"), add_directory),
    "listing, read directly": (lambda seen: names_in(seen, "/sys/a"), add_directory),
    "link": (lambda seen: seen.resolve("/sys/a/link"), relink),
    "link, read directly": (lambda seen: link_in(seen, "/sys/a", "link"), relink),
    "arrival": (lambda seen: seen.exists("/sys/a/new/below"), add_directory),
    "removal": (lambda seen: seen.exists("/sys/a/vendor"), lambda host: host.remove("/sys/a")),
    "mode": (lambda seen: seen.stat("/etc/file"), lambda host: host.path("/etc/file").chmod(0o700)),
    "size": (lambda seen: seen.stat("/etc/file"), lambda host: host.write("/etc/file", "longer")),
    "status of a directory": (
        lambda seen: (seen.stat("/sys/a"), seen.read("/sys/a/vendor")),
        lambda host: host.path("/sys/a").chmod(0o711),
    ),
}


@pytest.mark.parametrize(("read", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_of_what_was_read_is_found_and_no_other(host, read, change):
    for path in ("/sys/a/vendor", "/sys/a/other", "/etc/file"):
        host.write(path, "1")
    host.path("/sys/a/link").symlink_to("vendor")
    seen = Host(host.root)
    seen.resolve("/sys/a")
    read(seen)
    recheck = Recheck(seen)
    host.write("/sys/unrelated/file", "1")
    host.write("/etc/unrelated", "1")
    assert not recheck.finds_change()
    change(host)
    assert recheck.finds_change()


def test_a_root_that_appears_is_found(tmp_path):
    seen = Host(tmp_path / "root")
    seen.exists("/dev")
    recheck = Recheck(seen)
    assert not recheck.finds_change()
    (tmp_path / "root").mkdir()
    assert recheck.finds_change()


def test_a_lock_that_is_taken_is_found(host, tmp_path):
    with open(tmp_path / "work.lock", "w") as lock:
        seen = Host(host.root, tmp_path)
        seen.maintenance("work")
        recheck = Recheck(seen)
        assert not recheck.finds_change()
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert recheck.finds_change()


def test_a_scan_that_got_two_answers_to_one_question_is_repeated():
    seen, answers = Host(), [1, 2]
    poll(seen, answers.pop)
    assert questions_of(seen).are_repeatable
    poll(seen, answers.pop)
    assert not questions_of(seen).are_repeatable


def test_what_lasts_as_long_as_its_device_is_not_read_again(monkeypatch):
    seen, opened = Host(), []
    seen.read("/sys/class/mem/null/dev")
    seen.read("/sys/class/mem/null/uevent")
    real_open = os.open
    monkeypatch.setattr(os, "open", lambda path, *rest: opened.append(path) or real_open(path, *rest))
    is_changed = Recheck(seen).finds_change()
    monkeypatch.undo()
    assert (is_changed, opened) == (False, ["/sys/devices/virtual/mem/null/uevent"])


@pytest.mark.parametrize("provider", [Nitro(), Sgx(), Onload()], ids=["nitro", "sgx", "onload"])
def test_a_provider_at_rest_needs_no_scan(host, provider):
    simulate(host.root, "nitro", "sgx", "onload")
    seen = Host(host.root)
    provider.scan(seen, Held())
    assert questions_of(seen).are_repeatable
    assert not Recheck(seen).finds_change()


async def test_the_timer_scans_only_after_a_change(host, tmp_path, monkeypatch):
    simulate(host.root, "nitro")
    config = load("", hostRoot=str(host.root), stateDir=str(tmp_path / "state"), rescanInterval=0.05)
    calls, scan, finds_change = [], Nitro.scan, Recheck.finds_change
    monkeypatch.setattr(Nitro, "scan", lambda *args: calls.append("scan") or scan(*args))
    monkeypatch.setattr(Recheck, "finds_change", lambda it: calls.append("check") or finds_change(it))
    monkeypatch.setattr("hardpoint._util.watching.Subscription.hears_events", True)
    context = Context(config.options)
    context.sources.scans.configure({"nitro": config.providers["nitro"]})
    try:
        await eventually(lambda: calls[-5:] == ["check"] * 5)
        calls.clear()
        host.write(POOL, "")
        await eventually(lambda: "scan" in calls)
    finally:
        context.sources.scans.configure({})
