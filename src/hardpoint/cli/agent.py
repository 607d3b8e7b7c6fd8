import gc
from collections.abc import Mapping
from typing import Any

import click

from hardpoint.api.provider import Provider
from hardpoint.cli import execute, options
from hardpoint.config import Registry, Source
from hardpoint.providers import installed

# With the default of 700 new objects, collecting takes much of a large scan. The older generations are
# collected as often as by default, or their garbage would fragment the heap.
_COLLECTION_THRESHOLDS = 2000, 3, 3


def _command(registry: Registry) -> click.Command:
    @click.command("agent")
    @options.flags(*options.ALL)
    def agent(**flags: Any) -> None:
        """Serve this node's hardware to the kubelet.

        Needs no configuration. Each flag is also HARDPOINT_<NAME> in the environment.
        """
        # What imports make lasts as long as the process, so collecting it only slows the start.
        gc.disable()
        from hardpoint.agent.main import run_agent

        gc.freeze()
        gc.set_threshold(*_COLLECTION_THRESHOLDS)
        gc.enable()
        run_agent(Source.from_flags(registry, flags))

    return agent


def run_with(providers: Mapping[str, type[Provider]]) -> None:
    execute(_command(lambda _: providers))


command = _command(installed)
