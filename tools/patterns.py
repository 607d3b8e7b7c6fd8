"""Regular expressions for the spellings that the agent takes, in the syntax that Go and JavaScript share."""

from collections.abc import Iterable

from hardpoint.config.binding import fold

_SPACE = "[\\s\N{NO-BREAK SPACE}]*"


def stripped(pattern: str) -> str:
    """Matches all of a text, with any space around it."""
    return f"^{_SPACE}({pattern}){_SPACE}$"


def any_case(words: Iterable[str]) -> str:
    spellings = ["".join(map(_either_case, word)) for word in words]
    return stripped("|".join(spellings))


def any_spelling(*keys: str) -> str:
    """Matches each key in any letter case, with '-' and '_' anywhere in it."""
    spellings = ["[-_]*".join(["", *map(_either_case, fold(key)), ""]) for key in keys]
    return stripped("|".join(spellings))


def _either_case(character: str) -> str:
    if character.isalpha():
        return f"[{character.lower()}{character.upper()}]"
    return f"\\{character}" if character in r"^$\.*+?()[]{}|" else character


def numerals(low: int, high: int | None) -> str:
    """Matches the whole numbers from `low`, which is not negative, to `high`."""
    most_digits = len(str(low if high is None else high))
    choices = []
    for digits in range(len(str(low)), most_digits + 1):
        first = max(low, 10 ** (digits - 1)) if digits > 1 else low
        last = 10**digits - 1 if high is None else min(high, 10**digits - 1)
        choices.append(_between(str(first), str(last)))
    if high is None:
        choices.append(f"[1-9][0-9]{{{most_digits},}}")
    return "|".join(choices)


def _between(low: str, high: str) -> str:
    """`low` and `high` have the same number of digits."""
    if low == high:
        return low
    rest = len(low) - 1
    zeros = "0" * rest
    if (low[1:], high[1:]) == (zeros, "9" * rest):
        return f"[{low[0]}-{high[0]}]" + (f"[0-9]{{{rest}}}" if rest else "")
    if low[0] == high[0]:
        return low[0] + _between(low[1:], high[1:])
    # Split the range at a round number, so that each half has a simpler form.
    split = high[0] + zeros if low[1:] == zeros else f"{int(low[0]) + 1}{zeros}"
    before_split = str(int(split) - 1).zfill(len(low))
    return f"({_between(low, before_split)}|{_between(split, high)})"
