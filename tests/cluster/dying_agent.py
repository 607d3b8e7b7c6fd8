"""The agent, killed with SIGKILL right after its Nth change to a link, a lease or the state file.

dying_agent.py FUSE [FLAGS]      write N into the file FUSE at any time, to light it; or a function's name
"""

import os
import signal
import sys
from pathlib import Path

from hardpoint._util.state import StateFile
from hardpoint.cli import main
from hardpoint.ports import ipam
from hardpoint.ports.iproute import IPRoute

fuse = Path(sys.argv[1])


def burning(function, is_change=lambda *_: True):
    def call(self, *args, **keywords):
        was_lit = fuse.exists()  # A test may see this change, and light the next fuse, before it returns.
        result = function(self, *args, **keywords)
        if is_change(*args) and was_lit and fuse.exists():
            left = fuse.read_text()
            if left in ("1", function.__name__):
                fuse.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            if left.isdigit():
                fuse.write_text(str(int(left) - 1))
        return result

    return call


def through_netlink(name):
    return lambda self, *args, **keywords: IPRoute.__getattr__(self, name)(*args, **keywords)


for name in ("put", "remove"):
    setattr(StateFile, name, burning(getattr(StateFile, name)))
for name in ("link", "addr", "route", "rule"):
    setattr(IPRoute, name, burning(through_netlink(name), lambda verb: verb not in ("get", "dump")))
ipam.take, ipam.release = burning(ipam.take), burning(ipam.release)
sys.argv[1] = "agent"
main()
