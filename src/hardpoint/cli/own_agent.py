"""What a command asks of the agent that runs beside it."""

import contextlib
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from hardpoint._util.errors import HardpointError
from hardpoint._util.gosyntax import split_address
from hardpoint.config import Options, Source
from hardpoint.providers import installed

_CONFIG_SECONDS = 2


def read_page(listen: str, path: str, seconds: float) -> bytes:
    """Raises HardpointError."""
    import httpx2

    host, port = split_address(listen)
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    try:
        # The agent wants no key from root over loopback, whichever of the node's addresses it listens on.
        transport = httpx2.HTTPTransport(local_address="::1" if ":" in host else "127.0.0.1")
        with httpx2.Client(transport=transport, trust_env=False, timeout=seconds) as client:
            answer = client.get(httpx2.URL(scheme="http", host=host, port=port, path=path))
        return answer.raise_for_status().content
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise HardpointError(f"no agent gives {path} at {listen} ({type(error).__name__})") from error


def source_in_force(flags: Mapping[str, Any]) -> Source:
    """In the pod of an agent that watches its ConfigMap, the mounted file may be a minute behind."""
    source = Source.from_flags(installed, flags)
    if source.environ.get("HARDPOINT_CONFIG_MAP") and source.path == source.environ.get("HARDPOINT_CONFIG"):
        listen = source.environ.get("HARDPOINT_LISTEN") or Options().listen
        with contextlib.suppress(HardpointError):
            return replace(source, content=read_page(listen, "/config", _CONFIG_SECONDS))
    return source
