"""What an x86 processor says of itself, through the CPUID instruction. That needs no privilege."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hardpoint.linux.host import BUNDLE, Host, boot_id, record

RECORD = f"{BUNDLE}/cpuid"

_NUMBER = "0x([0-9a-f]{1,8})"
_LINE = re.compile(f"{_NUMBER} {_NUMBER}: eax={_NUMBER} ebx={_NUMBER} ecx={_NUMBER} edx={_NUMBER}")


class Registers(NamedTuple):
    eax: int = 0
    ebx: int = 0
    ecx: int = 0
    edx: int = 0


Leaves = Mapping[tuple[int, int], Registers]  # The key is a leaf and its subleaf.


def read_leaves(host: Host, wanted: Iterable[tuple[int, int]]) -> Leaves:
    """Those that the host's processor has. Raises OSError if it cannot be asked."""
    recorded = host.read(RECORD)
    if recorded is not None:
        return _parse_leaves(recorded)
    if host.read("/proc/sys/kernel/random/boot_id") != boot_id():
        raise OSError("the host root does not have this machine's /proc")
    try:
        from cpuid_native import get_cpuid_count
    except ImportError as error:
        raise OSError(
            f"cpuid-native, which `pip install hardpoint[cpuid]` adds, is missing ({error})"
        ) from error
    leaves = {}
    for leaf, subleaf in wanted:
        is_supported, *registers = get_cpuid_count(leaf, subleaf)
        if is_supported:
            leaves[leaf, subleaf] = Registers(*registers)
    record(host, RECORD, format_leaves(leaves).encode())
    return leaves


def _parse_leaves(text: str) -> Leaves:
    leaves = {}
    for numbers in _LINE.findall(text):
        leaf, subleaf, *registers = (int(number, 16) for number in numbers)
        leaves[leaf, subleaf] = Registers(*registers)
    return leaves


def format_leaves(leaves: Leaves) -> str:
    """As `cpuid -r` prints them."""
    return "".join(
        f"{leaf:#010x} {subleaf:#04x}: eax={eax:#010x} ebx={ebx:#010x} ecx={ecx:#010x} edx={edx:#010x}\n"
        for (leaf, subleaf), (eax, ebx, ecx, edx) in leaves.items()
    )
