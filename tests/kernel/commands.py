"""Runs in the guest: many `hardpoint` commands for the price of one start of Python.

Takes a JSON file of steps by name, and prints each one's status and output with the state that it left.
"""

import ctypes
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

import hardpoint.cli.doctor.overview
import hardpoint.cli.doctor.pod
import hardpoint.cli.nitro
import hardpoint.cli.scan
import hardpoint.providers.nitro.reserve
from hardpoint.providers import installed

STATE = {
    "pool": "/sys/module/nitro_enclaves/parameters/ne_cpus",
    "offline": "/sys/devices/system/cpu/offline",
    "near": "/sys/devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages",
    "far": "/sys/devices/system/node/node1/hugepages/hugepages-2048kB/nr_hugepages",
}
_CAPABILITY_VERSION_3 = 0x20080522


def keep_capabilities(mask):
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)(mask, mask)
    assert ctypes.CDLL(None).capset(header, sets) == 0


def run(args, capabilities=None):
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        if not (child := os.fork()):
            status = 99
            try:
                os.dup2(out.fileno(), 1)
                os.dup2(err.fileno(), 2)
                if capabilities is not None:
                    keep_capabilities(capabilities)
                sys.argv[1:] = args
                hardpoint.cli.main()
            except SystemExit as end:
                status = end.code
            except BaseException:
                traceback.print_exc()
            finally:
                sys.stdout.flush()
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        out.seek(0), err.seek(0)
        state = {name: Path(path).read_text().strip() for name, path in STATE.items()}
        return {"status": status, "out": out.read(), "err": err.read(), "state": state}


if __name__ == "__main__":
    dict(installed([]))
    steps = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps({name: run(**step) for name, step in steps.items()}))
