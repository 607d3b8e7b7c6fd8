"""`hardpoint suggest`: `devices` entries for the hardware that a node has and does not serve."""

from typing import Any

from msgspec import Struct

from hardpoint.api.model import Api


class Suggestion(Struct, frozen=True):
    name: str
    what: str  # This is for people, and holds the device's own strings.
    keys: dict[str, Any] = {}  # The entry's other keys. A preset has none.


class Suggestions(Struct, frozen=True):
    """The agent's /suggestions."""

    domain: str
    entries: list[Suggestion] = []
    left_out: list[str] = []  # Each device that looks likely, with the reason.
    api: Api = "device-plugin"  # A new entry would be served through this.
    configured: list[Any] = []  # The entries that the config file has already, with each scalar as text.
