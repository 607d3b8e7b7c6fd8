"""Sets CPUs and huge pages aside for enclaves: all that was asked for, or nothing.

A Host remembers what it has read, so each look after a write takes a new one.
"""

import contextlib
import errno
import fcntl
import os
import re
import signal
from collections.abc import Iterator

from hardpoint._util.errors import HardpointError
from hardpoint.linux.cpulist import format_cpu_list
from hardpoint.linux.host import Host, root_of
from hardpoint.linux.quantity import format_binary
from hardpoint.providers.nitro import driver
from hardpoint.providers.nitro.driver import DEVICE, MAX_ENCLAVE_PAGES, POOL
from hardpoint.providers.nitro.plan import (
    Cpus,
    Reservation,
    as_flags,
    check_cpu_list,
    choose_cpus,
    make_plan,
    pool_in_use,
)

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP

_CAP_SYS_ADMIN = 1 << 21


def reserve(root: str, cpus: Cpus, memory: int, page_size: int | None, dry_run: bool) -> list[str]:
    """Returns the lines to tell the operator. Raises HardpointError."""
    with _one_at_a_time(Host(root)):
        plan = make_plan(Host(root), cpus, memory, page_size)
        if not dry_run:
            _carry_out(root, plan)
        return list(_describe(Host(root), plan, dry_run))


@contextlib.contextmanager
def _one_at_a_time(host: Host) -> Iterator[None]:
    """Without this, one run could undo another's work."""
    if host.read(POOL) is None:  # The plan says what its absence means.
        yield
        return
    with open(_real_path(host, POOL), "rb") as pool_file:
        fcntl.flock(pool_file, fcntl.LOCK_EX)
        yield


def _carry_out(root: str, plan: Reservation) -> None:
    """Pages come first: they are what may fall short, and are quick to give back."""
    try:
        if plan.changes_pages:
            _add_pages(root, plan)
        if plan.changes_pool:
            _replace_pool(root, plan)
    except BaseException as error:
        with _uninterrupted():
            outcome = _undo(root, plan)
        if not isinstance(error, HardpointError | OSError | KeyboardInterrupt):
            raise
        raise HardpointError(f"{_explain(error, plan)}. {outcome}") from error


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Bringing CPUs back takes seconds, which invites a second Ctrl-C."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _add_pages(root: str, plan: Reservation) -> None:
    pages = plan.old_pages
    _write(root, pages.count_file, plan.page_count)
    # The kernel gives as many as it can, and reports no error.
    given = (Host(root).read_int(pages.count_file) or 0) * pages.size
    wanted = plan.page_count * pages.size
    if given >= wanted:
        return
    alternatives = []
    if given >= driver.MIN_ENCLAVE_MEMORY:
        alternatives.append(as_flags(plan.cpus, given, pages.size))
    if pages.size > driver.SMALL_PAGE:
        alternatives.append("a smaller --page-size")
    alternatives.append("the same just after a boot")
    raise HardpointError(
        f"{pages.node} gave only {format_binary(given)} of {format_binary(wanted)}, as its memory is "
        f"in use or in pieces. Try {', or '.join(alternatives)}"
    )


def _replace_pool(root: str, plan: Reservation) -> None:
    cpus = choose_cpus(Host(root), plan)
    if cpus is None:
        _set_pool(root, frozenset())
        cpus = choose_cpus(Host(root), plan)
    if cpus is None:
        raise HardpointError("the old pool's CPUs did not come back online: see `dmesg`")
    check_cpu_list(Host(root), cpus)  # The old pool's CPUs show their cores only now.
    _set_pool(root, cpus)


def _set_pool(root: str, cpus: frozenset[int]) -> None:
    try:
        _write(root, POOL, format_cpu_list(cpus))
    except OSError as error:
        # Given an empty list, the driver empties the pool and then refuses the list.
        if cpus or error.errno != errno.EINVAL:
            raise


def _undo(root: str, plan: Reservation) -> str:
    """Returns a sentence on how the node is left."""
    pages, failures = plan.old_pages, []
    # A list that the driver refuses also ends the old pool.
    if plan.changes_pool and driver.cpu_pool(Host(root)).cpus != plan.old_pool:
        try:
            _set_pool(root, plan.old_pool)
        except OSError as error:
            failures.append(f"the CPU pool {format_cpu_list(plan.old_pool)} ({error.strerror})")
    if plan.changes_pages and Host(root).read_int(pages.count_file) != pages.total:
        try:
            _write(root, pages.count_file, pages.total)
        except OSError as error:
            failures.append(f"{pages.total} in {pages.count_file} ({error.strerror})")
    return f"Could not put back {' and '.join(failures)}" if failures else "The node is as it was"


def _explain(error: BaseException, plan: Reservation) -> str:
    if not isinstance(error, OSError):
        return str(error) or "interrupted"
    # The driver gives the same error for a pool in use and for a lack of CAP_SYS_ADMIN.
    if error.errno == errno.EPERM and error.filename == POOL and plan.old_pool and _is_administrator():
        return str(pool_in_use(plan.old_pool))
    if error.errno in (errno.EPERM, errno.EACCES, errno.EROFS):
        remedy = "run as root, with CAP_SYS_ADMIN and a writable /sys"
        return f"cannot write {error.filename} ({error.strerror}): {remedy}"
    return f"the kernel refuses the write to {error.filename} ({error.strerror}): see `dmesg`"


def _is_administrator() -> bool:
    status = Host().read("/proc/self/status") or ""
    effective = re.search(r"^CapEff:\s*(\w+)", status, re.MULTILINE)
    return bool(effective and int(effective[1], 16) & _CAP_SYS_ADMIN)


def _describe(host: Host, plan: Reservation, dry_run: bool) -> Iterator[str]:
    verb = "would be" if dry_run else "now"
    yield _describe_pool(host, plan, verb)
    yield from _describe_pages(host, plan, verb)

    changes = {"CPUs": plan.changes_pool, "huge pages": plan.changes_pages}
    changed = " and ".join(name for name, is_changed in changes.items() if is_changed)
    if changed:
        advice = "it would need a restart" if dry_run else "restart it"
        yield f"The kubelet counts {changed} only when it starts: if it is running, {advice}."
    absence = host.device_problem(DEVICE)
    if absence and host.exists("/dev"):  # The chart's init container has only /sys.
        yield f"No enclave can start yet, as {absence}: see `hardpoint doctor`."


def _describe_pool(host: Host, plan: Reservation, verb: str) -> str:
    node = plan.old_pages.node
    before = format_cpu_list(plan.old_pool) or "none"
    if not plan.changes_pool:
        return f"CPU pool: already {before} on {node}"
    chosen = plan.cpus if isinstance(plan.cpus, frozenset) else choose_cpus(host, plan)
    after = format_cpu_list(chosen) if chosen else f"{plan.cpus} CPUs"
    return f"CPU pool: {verb} {after} on {node}, in place of {before}"


def _describe_pages(host: Host, plan: Reservation, verb: str) -> Iterator[str]:
    pages = plan.old_pages
    before, after = format_binary(pages.total_bytes), format_binary(plan.page_count * pages.size)
    if plan.changes_pages:
        yield f"{pages.resource}: {verb} {after} on {pages.node}, in place of {before}"
    else:
        yield f"{pages.resource}: already {before} on {pages.node}"
    if pages.total > plan.page_count:
        advice = f"write {plan.page_count} to {pages.count_file}"
        yield f"That is more than {after}. If nothing needs the rest, {advice}."
    if plan.page_count > MAX_ENCLAVE_PAGES:
        yield f"One enclave can have at most {format_binary(MAX_ENCLAVE_PAGES * pages.size)} of that."
    for other in driver.huge_pages(host):
        if other.total and other.size == pages.size and other.node != pages.node:
            amount = format_binary(other.total_bytes)
            yield f"{other.node} has {amount} more, which the kubelet counts and no enclave can use."


def _real_path(host: Host, path: str) -> str:
    resolved = host.resolve(path)
    if resolved is None:  # A dangling link must not be followed out of the root.
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return root_of(host).rstrip("/") + resolved


def _write(root: str, path: str, value: object) -> None:
    try:
        with open(_real_path(Host(root), path), "wb", buffering=0) as file:
            file.write(f"{value}\n".encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from error
