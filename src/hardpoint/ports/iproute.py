"""The part of pyroute2 that changes links.

pyroute2's `__init__` imports all of the library, with SQLite, which doubles its 5 MiB and its time to load.
So that file is run only if something in this process, such as another provider, asks for one of its names.
"""

import importlib.util
import sys

__all__ = ["IPRoute", "NetlinkError"]


def _defer_init(name: str) -> None:
    spec = None if name in sys.modules else importlib.util.find_spec(name)
    if spec is None or spec.loader is None:
        return
    loader = spec.loader
    package = importlib.util.module_from_spec(spec)

    def missing(attribute: str) -> object:
        if importlib.util.find_spec(f"{name}.{attribute}"):
            raise AttributeError(attribute)  # Python then imports that submodule.
        del package.__dict__["__getattr__"]
        loader.exec_module(package)
        return getattr(package, attribute)

    package.__dict__["__getattr__"] = missing
    sys.modules[name] = package


_defer_init("pyroute2")

from pyroute2.iproute import IPRoute  # noqa: E402
from pyroute2.netlink.exceptions import NetlinkError  # noqa: E402
