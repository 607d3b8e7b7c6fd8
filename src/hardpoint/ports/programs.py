"""The BPF programs of a link in this thread's network namespace. XDP's and tcx's follow it through a move."""

import array
import contextlib
import ctypes
import errno
import os
import platform
import struct
from collections.abc import Iterator, Mapping, Sequence

from hardpoint.linux import netlink
from hardpoint.linux.netlink import attribute, attributes

_IFLA_XDP, _XDP_FD, _XDP_FLAGS = 43, 1, 3
# For each hook: the attribute that has its program's ID, and the flag that chooses it.
_XDP_HOOKS = {"XDP": (5, 1 << 2), "generic XDP": (6, 1 << 1), "offloaded XDP": (7, 1 << 3)}
_TCX_HOOKS = {"tcx ingress": 46, "tcx egress": 47}  # from Linux 6.6

# The C library has no wrapper. The second number is that of arm64, riscv64 and newer architectures.
_BPF_SYSTEM_CALL = {"x86_64": 321, "ppc64le": 361, "s390x": 351}.get(platform.machine(), 280)
_ATTACH, _DETACH, _OPEN_PROGRAM, _QUERY = 8, 9, 13, 16
_MOST_ON_A_HOOK = 64


def attached(index: int) -> dict[str, list[int]]:
    """The IDs of its programs, by hook."""
    link = netlink.link_attributes(index)
    xdp = attributes(link.get(_IFLA_XDP, b""))
    found = {
        hook: [netlink.number(xdp[kind])] if kind in xdp else [] for hook, (kind, _) in _XDP_HOOKS.items()
    }
    for hook, number in _TCX_HOOKS.items():
        ids = array.array("I", [0] * _MOST_ON_A_HOOK)
        with contextlib.suppress(OSError):  # an older kernel has no such hook
            _bpf(_QUERY, struct.pack("IIIIQI", index, number, 0, 0, ids.buffer_info()[0], len(ids)))
            found[hook] = [program for program in ids if program]
    return found


def added_since(index: int, recorded: Mapping[str, Sequence[int]]) -> list[tuple[str, int]]:
    """Each program, with its hook, that is not among the `recorded` ones of that hook."""
    present = attached(index)
    hooks = [hook for hook in recorded if hook in present]
    return [(hook, program) for hook in hooks for program in present[hook] if program not in recorded[hook]]


def detach(index: int, hook: str, program: int) -> None:
    try:
        if hook in _XDP_HOOKS:
            _set_xdp(index, hook, -1)
        else:
            with _opened(program) as descriptor:
                _bpf(_DETACH, struct.pack("III", index, descriptor, _TCX_HOOKS[hook]))
    except OSError as error:
        remedy = "; `bpftool link` shows what holds it" if error.errno == errno.EBUSY else ""
        raise OSError(
            error.errno, f"cannot remove {hook} program {program}: {error.strerror}{remedy}"
        ) from error


def attach(index: int, hook: str, program: int) -> None:
    """This works while something else, such as a pin, has kept the program loaded."""
    try:
        with _opened(program) as descriptor:
            if hook in _XDP_HOOKS:
                _set_xdp(index, hook, descriptor)
            else:
                _bpf(_ATTACH, struct.pack("III", index, descriptor, _TCX_HOOKS[hook]))
    except OSError as error:
        raise OSError(
            error.errno, f"cannot attach {hook} program {program} again: {error.strerror}"
        ) from error


def _set_xdp(index: int, hook: str, descriptor: int) -> None:
    _, flag = _XDP_HOOKS[hook]
    content = attribute(_XDP_FD, struct.pack("i", descriptor)) + attribute(_XDP_FLAGS, struct.pack("I", flag))
    netlink.set_link(index, _IFLA_XDP, content)


@contextlib.contextmanager
def _opened(program: int) -> Iterator[int]:
    descriptor = _bpf(_OPEN_PROGRAM, struct.pack("I", program))
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _bpf(command: int, arguments: bytes) -> int:
    buffer = ctypes.create_string_buffer(arguments, 128)  # the kernel writes answers past the arguments
    result = int(ctypes.CDLL(None, use_errno=True).syscall(_BPF_SYSTEM_CALL, command, buffer, len(buffer)))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
