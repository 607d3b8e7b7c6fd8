"""Kubernetes quantities, such as `10Mi` and `1500m`, and durations, such as `1h30m`, in exact arithmetic."""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

MAX_INT64 = 2**63 - 1
_MOST_MEBIBYTES = 256 * 1024  # No device that is counted in bytes has more than 256Gi.

_MAX_LENGTH = 128
_MAX_EXPONENT = 256  # beyond it, no number of that length is between a nano and MAX_INT64
_NANOS = 10**9
_BINARY = ("", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei")
_DECIMAL = {"n": -9, "u": -6, "m": -3, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_GRAMMAR = re.compile(r"([+-]?)([0-9]*)(?:\.([0-9]*))?(?:([KMGTPE]i)|([numkMGTPE])|[eE]([+-]?[0-9]+))?")
_SECONDS: dict[str, Fraction | int] = {"ms": Fraction(1, 1000), "s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
_DURATION_PART = rf"({_NUMBER})(ms|s|m|h|d)"


def parse_quantity(value: str | int | float | None) -> Fraction:
    """The value that the API server reads, with None as 0. Raises ValueError for what is no quantity."""
    text = "0" if value is None else str(value).strip()
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"a quantity has at most {_MAX_LENGTH} characters, not {len(text)}")
    match = _GRAMMAR.fullmatch(text)
    if not text or not match:
        raise ValueError(
            f"{text!r} is not a quantity; write a number and a case-sensitive suffix, as in 512Ki, 10Mi or 1G"
        )
    sign, whole, decimals, binary, decimal, exponent = match.groups("")
    # Kubernetes reads `Mi` and `.` as 0.
    digits = int(whole + decimals or "0")
    power = int(exponent or _DECIMAL.get(decimal, 0)) - len(decimals)
    if digits and power > _MAX_EXPONENT:
        raise ValueError(f"{text!r} is too large")
    power = max(-_MAX_EXPONENT, min(power, _MAX_EXPONENT))
    nanos = math.ceil(digits * 1024 ** _BINARY.index(binary) * _NANOS * Fraction(10) ** power)
    if binary:
        nanos = min(nanos, MAX_INT64 * _NANOS)
    return Fraction(-nanos if sign == "-" else nanos, _NANOS)


def parse_duration(text: str) -> Fraction:
    """The seconds in a duration as kubectl takes it, which may also have days. Raises ValueError."""
    if len(text) > _MAX_LENGTH or not re.fullmatch(f"({_DURATION_PART})+", text):
        raise ValueError(f"{text[:_MAX_LENGTH]!r} is not a duration; write it as in 90s, 5m or 1h30m")
    parts = re.findall(_DURATION_PART, text)
    return sum((Fraction(number) * _SECONDS[unit] for number, unit in parts), Fraction(0))


class Notation(NamedTuple):
    """A way to write a setting other than as a plain number."""

    syntax: str  # a regular expression that Go, JavaScript and Python read alike
    parse: Callable[[str], Fraction]
    example: str


# By what the plain number counts.
UNITS = {
    "seconds": Notation(f"({_DURATION_PART})+", parse_duration, "90s or 5m"),
    "bytes": Notation(f"{_NUMBER}([KMGTPE]i|[kMGTPE])", parse_quantity, "64Mi"),
}


def is_likely_mebibytes(size: int, written: str = "") -> bool:
    """Whether a size in bytes is so small, and so written, that it was probably meant as MiB."""
    return size <= _MOST_MEBIBYTES and not written.strip().endswith("i")


def format_binary(amount: int) -> str:
    """A whole number as Kubernetes writes it with binary suffixes: `1536Ki`, never `1.5Mi`."""
    # Below 1024, Kubernetes falls back on decimal suffixes.
    if abs(amount) == 1000:
        return f"{amount // 1000}k"
    divisions = 0
    while amount and amount % 1024 == 0 and divisions < len(_BINARY) - 1:
        amount //= 1024
        divisions += 1
    return f"{amount}{_BINARY[divisions]}"
