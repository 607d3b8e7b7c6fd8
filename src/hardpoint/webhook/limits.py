"""What each container of a pod asks of SGX, checked and in bytes. No I/O.

An alias is another plugin's name for EPC, which counts MiB. It is read here as the EPC that it stands for.
"""

import functools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from hardpoint._util.logs import printable
from hardpoint.linux.quantity import MAX_INT64, format_binary, is_likely_mebibytes, parse_quantity
from hardpoint.webhook.pod import EPC, Container, Resources, Spec

_DOMAIN = "sgx.intel.com"
_MIB = 2**20


class DeniedError(Exception):
    """The pod must be refused, for this reason."""


class SgxContainer(msgspec.Struct):
    """A container that names an SGX resource."""

    fields: Container
    resources: Resources  # These are as the pod has them.
    pointer: str  # This is its place in the pod, for a JSON patch.
    limits: dict[str, int]  # These are only SGX's, with the aliases replaced.
    aliases: Sequence[str]
    warnings: list[str]
    # A pod starts in steps: one for each init container, then one for all the others.
    first_step: int
    last_step: float

    def runs_with(self, other: "SgxContainer") -> bool:
        return self.first_step <= other.last_step and other.first_step <= self.last_step


def sgx_containers(spec: Spec, aliases: Collection[str]) -> list[SgxContainer]:
    """They come in the order in which they start. Raises DeniedError."""
    found = []
    init_containers = spec.init_containers or ()
    for index, container in enumerate(init_containers):
        last_step = math.inf if container.restart_policy == "Always" else index
        found.append(_read(container, f"/spec/initContainers/{index}", aliases, index, last_step))
    for index, container in enumerate(spec.containers or ()):
        found.append(_read(container, f"/spec/containers/{index}", aliases, len(init_containers), math.inf))
    return [container for container in found if container]


def peak_epc(containers: Sequence[SgxContainer]) -> int:
    """What the scheduler reserves: the most that is in use at any one step. Raises DeniedError."""
    peak = staying = 0
    for container in containers:
        in_use = staying + container.limits[EPC]
        peak = max(peak, in_use)
        if container.last_step == math.inf:
            staying = in_use
    if peak > MAX_INT64:
        raise DeniedError(f'the pod\'s total of "{EPC}" must be at most {MAX_INT64}')
    return peak


def quoted(text: str | None) -> str:
    """The API server drops a warning with a control character, and may cut one past 256 characters."""
    return '"' + printable((text or "")[:80])[:80] + '"'


def _read(
    container: Container, pointer: str, aliases: Collection[str], first_step: int, last_step: float
) -> SgxContainer | None:
    resources = container.resources
    if not resources:
        return None
    written = resources.limits or {}
    try:
        limits = _checked_limits(written, resources.requests or {}, aliases)
        if not limits:
            return None
        used_aliases = [name for name in limits if name in aliases] if aliases else []
        if any(limits[name] for name in used_aliases):
            doubts = list(_doubts_of_aliases(limits, used_aliases))
            limits = _without_aliases(limits, used_aliases)
        else:
            used_aliases = []  # To those plugins, 0 means no SGX.
            doubts = _doubts_of_size(limits[EPC], written[EPC]) if EPC in limits else []
    except DeniedError as reason:
        raise DeniedError(f"container {quoted(container.name)}: {reason}") from None
    warnings = [f"container {quoted(container.name)}: {doubt}" for doubt in doubts]
    return SgxContainer(container, resources, pointer, limits, used_aliases, warnings, first_step, last_step)


def _checked_limits(
    limits: Mapping[str, Any], requests: Mapping[str, Any], aliases: Collection[str]
) -> dict[str, int]:
    """A limit alone is enough: the API server copies it into the request."""
    amounts = {
        name: _amount(name, value)
        for name, value in limits.items()
        if name.startswith(_DOMAIN) or name in aliases
    }
    for name, value in requests.items():
        is_sgx = name.startswith(_DOMAIN) or name in aliases
        if is_sgx and _amount(name, value) != amounts.get(name):
            raise DeniedError(
                f"'limits' and 'requests' for {quoted(name)} must be equal "
                "as extended resources cannot be overcommitted"
            )
    return amounts


def _amount(name: str, value: object) -> int:
    try:
        amount, denominator = _as_fraction("0" if value is None else str(value).strip())
    except ValueError as error:
        raise DeniedError(f"{quoted(name)}: {error}") from None
    if denominator != 1:
        raise DeniedError(f"resource quantity isn't of integral type for {quoted(name)}")
    if amount < 0:
        raise DeniedError(f"{quoted(name)} must not be negative")
    if amount > MAX_INT64:
        raise DeniedError(f"{quoted(name)} must be at most {MAX_INT64}")
    return amount


@functools.lru_cache(maxsize=256)
def _as_fraction(text: str) -> tuple[int, int]:
    """Exact arithmetic is slow, and a cluster uses few distinct sizes."""
    return parse_quantity(text).as_integer_ratio()


def _without_aliases(limits: Mapping[str, int], aliases: Sequence[str]) -> dict[str, int]:
    """Several names in one container describe the same memory, so the largest counts."""
    largest = max(aliases, key=lambda name: limits[name])
    size = limits[largest] * _MIB
    if size > MAX_INT64:
        raise DeniedError(f"{quoted(largest)} is in MiB, and must be at most {MAX_INT64 // _MIB}")
    others = {name: amount for name, amount in limits.items() if name not in aliases}
    return others | {EPC: max(size, limits.get(EPC, 0))}


def _doubts_of_aliases(limits: Mapping[str, int], aliases: Sequence[str]) -> Iterator[str]:
    sizes = {limits[name] * _MIB for name in aliases}
    if EPC in limits:
        sizes.add(limits[EPC])
    if len(sizes) > 1:
        yield f"it asks for different amounts of EPC under several names; {format_binary(max(sizes))} counts"
    for name in aliases:
        if limits[name] >= _MIB:
            size = format_binary(limits[name] * _MIB)
            yield f"{quoted(name)} is in MiB, so it asks for {size}; leave out the unit"


def _doubts_of_size(epc: int, written: object) -> list[str]:
    if epc == 0:  # Intel's webhook gives it the device too.
        return [f"{EPC} is 0, so it gets the enclave device and the scheduler counts none of its memory"]
    if is_likely_mebibytes(epc, str(written)):
        return [f"{EPC} counts bytes, so it asks for only {epc} of them; for MiB, write {epc}Mi"]
    return []
