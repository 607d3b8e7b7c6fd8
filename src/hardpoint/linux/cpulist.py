"""The kernel's CPU list format: `1,3`, `2,3,6-9`, `2-15:2/4`."""

import re
from collections.abc import Iterable

MAX_CPUS = 8192  # This is the kernel's largest NR_CPUS.
_NUMBER = "[0-9]{1,5}"
# A range with a stride takes the first `used` CPUs of every `group`.
_ITEM = re.compile(
    f"(?P<first>{_NUMBER})(?:-(?P<last>{_NUMBER})(?::(?P<used>{_NUMBER})/(?P<group>{_NUMBER}))?)?"
)


def parse_cpu_list(text: str) -> frozenset[int]:
    """Raises ValueError."""
    cpus: set[int] = set()
    for item in set(text.replace(",", " ").split()):
        match = _ITEM.fullmatch(item)
        if not match:
            raise ValueError(f"{item[:40]!r} is not a CPU or a range of CPUs")
        first, last = int(match["first"]), int(match["last"] or match["first"])
        used, group = int(match["used"] or 1), int(match["group"] or 1)
        if not (first <= last < MAX_CPUS and used <= group and group):
            raise ValueError(f"{item!r} is not a possible range of CPUs")
        cpus.update(cpu for cpu in range(first, last + 1) if (cpu - first) % group < used)
    return frozenset(cpus)


def format_cpu_list(cpus: Iterable[int]) -> str:
    """With ranges, as the kernel writes it."""
    members = set(cpus)
    firsts = sorted(cpu for cpu in members if cpu - 1 not in members)
    lasts = sorted(cpu for cpu in members if cpu + 1 not in members)
    ranges = zip(firsts, lasts, strict=True)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)
