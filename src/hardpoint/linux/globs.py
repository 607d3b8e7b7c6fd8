"""Globs with the rules of Go's path.Match, which generic-device-plugin configs are written in.

Unlike fnmatch: `[^a]` negates and `[!a]` does not, a backslash escapes, and a malformed pattern is an error.
"""

import functools
import re
from collections import deque

MAX_LENGTH = 1024  # a file's name has at most 255 bytes
_MEMBER = r"(\\[^/\x00]|[^-\]\\/\x00])"
# What an absolute pattern looks like, for the JSON Schema.
SYNTAX = rf"/([^\[\\\x00]|\\[^/\x00]|\[\^?({_MEMBER}(-{_MEMBER})?)+\])*"


def has_wildcards(pattern: str) -> bool:
    return any(special in pattern for special in "*?[\\")


@functools.lru_cache(maxsize=1024)
def compile_glob(pattern: str) -> re.Pattern[str]:
    """A regular expression to `fullmatch` one path component. Raises ValueError."""
    if len(pattern) > MAX_LENGTH:
        raise ValueError(f"a part of it is longer than the limit of {MAX_LENGTH:,} characters")
    first, *starred = _chunks(pattern)
    if not starred:
        return re.compile(first, re.DOTALL)
    # Atomic groups take each chunk's leftmost match, so that many stars cannot make matching exponential.
    middle = "".join(f"(?>.*?{chunk})" for chunk in starred[:-1])
    return re.compile(f"{first}{middle}.*{starred[-1]}", re.DOTALL)


def _chunks(pattern: str) -> list[str]:
    """A regular expression for each part between stars."""
    chunks = [""]
    rest = deque(pattern)
    while rest:
        if _take(rest, "*"):
            chunks.append("")
        elif _take(rest, "?"):
            chunks[-1] += "."
        elif _take(rest, "["):
            chunks[-1] += _character_class(rest)
        else:
            chunks[-1] += re.escape(_literal(rest))
    return chunks


def _take(rest: deque[str], character: str) -> bool:
    """Remove the next character if it is this one."""
    if rest and rest[0] == character:
        rest.popleft()
        return True
    return False


def _literal(rest: deque[str]) -> str:
    if _take(rest, "\\") and not rest:
        raise ValueError("a backslash has nothing after it")
    return rest.popleft()


def _character_class(rest: deque[str]) -> str:
    is_negated = _take(rest, "^")
    ranges: list[tuple[str, str]] = []
    while not (ranges and _take(rest, "]")):
        low = _member(rest)
        high = _member(rest) if _take(rest, "-") else low
        ranges.append((low, high))
    members = "".join(f"{re.escape(low)}-{re.escape(high)}" for low, high in ranges if low <= high)
    if not members:
        return "." if is_negated else "(?!)"
    return f"[^{members}]" if is_negated else f"[{members}]"


def _member(rest: deque[str]) -> str:
    if not rest:
        raise ValueError("a '[' is never closed")
    if rest[0] in "-]":
        raise ValueError(f"a {rest[0]!r} inside '[...]' needs a backslash before it here")
    return _literal(rest)
