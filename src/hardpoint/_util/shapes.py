"""What the JSON Schema says of a setting's text. The setting's own class checks it, with a better message."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta


def shape(pattern: str = "", *, quoted: bool = False) -> Meta:
    """`pattern` is for all of the text, in the syntax that Go, JavaScript and Python share.

    `quoted` is for text that Helm would alter if it took it for a number: 0403 would reach the agent as 259.
    """
    return Meta(extra={"pattern": pattern, "quoted": quoted})


# A setting with one of these also takes a duration, such as 5m, or a quantity, such as 64Mi.
IN_SECONDS = Meta(extra={"unit": "seconds"})
IN_BYTES = Meta(extra={"unit": "bytes"})

# A node lists a shared device once for each pod that may have it. This many fit in the chart's 128Mi.
MAX_COPIES = 50_000
Copies = Annotated[int, Meta(ge=0, le=MAX_COPIES, extra={"copies": True})]

_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"

Domain = Annotated[str, shape(rf"{_LABEL}(\.{_LABEL})*")]
Name = Annotated[str, shape(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")]  # of a resource, in its domain
PathOrEmpty = Annotated[str, shape(r"(/[^\x00]*)?")]
Json = Annotated[dict[str, Any], "json"]  # for another program, so its numbers and booleans are not text

_VARIABLE = r"[A-Za-z_][-A-Za-z0-9_.]*"

Env = Mapping[Annotated[str, shape(_VARIABLE)], Annotated[str, shape(r"[^\x00]*")]]


def check_env(env: Env) -> None:
    for name, value in env.items():
        if not re.fullmatch(_VARIABLE, name):
            raise ValueError(f"env: {name[:60]!r} is not a variable's name; write one such as TZ or LIB_2")
        if "\0" in value:
            raise ValueError(f"env: {name} holds a NUL character; remove it")
