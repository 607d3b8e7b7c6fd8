"""Helpers that tests of every kind share."""

import asyncio
import atexit
import inspect
import json
import os
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from hardpoint import Held, Host, Provider, Resource
from hardpoint.config import Source
from hardpoint.core.snapshot import Offer
from hardpoint.providers import installed
from hardpoint.testing.agent import reserve_port

REPO = Path(__file__).resolve().parent.parent
HARDPOINT = [sys.executable, "-m", "hardpoint"]
# As the image and the systemd unit set it, for whatever measures memory.
MALLOC = dict(re.findall(r"^ENV (MALLOC_\w+)=(\w+)", (REPO / "Containerfile").read_text(), re.MULTILINE))
_POLL = 0.02


def clean_environment(**extra):
    """Keeps the developer's own cluster and settings away from the product."""
    kept = {name: os.environ[name] for name in ("PATH", "LANG", "TMPDIR") if name in os.environ}
    return {**kept, "HOME": "/nonexistent", "COLUMNS": "200", **extra}


def hardpoint(*args, env=None, stdin=None, timeout=60):
    """Run a command to its end, as a user would."""
    return subprocess.run(
        [*HARDPOINT, *map(str, args)],
        env=clean_environment(**(env or {})),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )


def wait_for(condition, timeout=30, poll=_POLL):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s: {_source(condition)}"
        time.sleep(poll)
    return value


async def eventually(condition, timeout=30):
    """`wait_for` that lets the event loop run. The condition may be async."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s: {_source(condition)}"
        await asyncio.sleep(_POLL)


def _source(function):
    return inspect.getsource(function).strip() if inspect.isfunction(function) else repr(function)


def free_port():
    """Stays reserved until this process ends, so that no test beside this one gets it too."""
    reservation = reserve_port()
    atexit.register(reservation.close)
    return reservation.getsockname()[1]


def http_get(port, path):
    """Status and body from loopback; status 0 if nothing listens."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}", timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


def metric(port, name, **labels):
    """One sample's value from /metrics, or None."""
    return sample(http_get(port, "/metrics")[1], name, **labels)


def sample(exposition, name, **labels):
    for family in text_string_to_metric_families(exposition):
        for each in family.samples:
            if each.name == name and labels.items() <= each.labels.items():
                return each.value
    return None


def reported(port, field):
    """A field of /report, which may be a second old. Empty until the agent answers."""
    status, body = http_get(port, "/report")
    return json.loads(body)[field] if status == 200 else ""


def holders_state(agent):
    """The files in its state directory, but for the count of what the node has had."""
    return [path for path in agent.state_dir.iterdir() if "baselines.json" not in path.name]


def warns(port, words):
    return any(words in warning["message"] for warning in reported(port, "warnings"))


def load(config="", environ=None, **overrides):
    """The Config for this YAML text."""
    return Source(installed, "config.yaml", overrides, environ or {}).load(config.encode())


def scan(host, config="", key=None, environ=None, held=None):
    """One provider's Scan. `key` may be left out if the config has one `devices` entry."""
    providers = load(config, environ).providers
    key = key or next(name for name in providers if name.startswith("devices/"))
    return providers[key].scan(Host(host.root), held or Held(known=True))


def offer_of(devices):
    """`devices` are by ID, and all of them are free."""
    return Offer(Resource("devic.es/any", tuple(devices.values())), "device-plugin", "", Provider())
