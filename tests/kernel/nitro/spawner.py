"""Runs in the guest: starts `hardpoint` commands as forks of a process that has already imported them.

Those imports take twenty seconds in the guest, and the tests start a dozen agents and commands.
"""

import contextlib
import importlib
import multiprocessing
import os
import pkgutil
import sys
import threading
import time
import traceback

import hardpoint.cli
from hardpoint.providers import installed

_MODULES = ("httpcore2", "hardpoint.cli.agent", "hardpoint.cli.nitro", "hardpoint.providers.nitro.reserve")
_PACKAGES = ("hardpoint.agent", "hardpoint.clients", "hardpoint.kubelet")


class Spawner:
    """Make it before any thread or event loop, which a fork must not inherit."""

    def __init__(self):
        _import_commands()
        self._lock = threading.Lock()
        self._connection, other_end = multiprocessing.Pipe()
        if os.fork() == 0:
            self._connection.close()
            with contextlib.suppress(EOFError):
                while True:
                    function, arguments = other_end.recv()
                    other_end.send(function(*arguments))
            os._exit(0)

    def start(self, arguments, log):
        return Process(self, self.call(_fork, arguments, log))

    def call(self, function, *arguments):
        """Calls it in the commands' parent."""
        with self._lock:
            self._connection.send((function, arguments))
            return self._connection.recv()


class Process:
    """It has those methods of a Popen that the tests use."""

    def __init__(self, spawner, pid):
        self._spawner, self._pid, self._status = spawner, pid, None

    def send_signal(self, number):
        os.kill(self._pid, number)

    def poll(self):
        if self._status is None:
            self._status = self._spawner.call(_exit_status, self._pid)
        return self._status

    def wait(self):
        while self.poll() is None:
            time.sleep(0.2)
        return self._status


def _import_commands():
    names = list(_MODULES)
    for package in map(importlib.import_module, _PACKAGES):
        names += [module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    for name in names:
        importlib.import_module(name)
    dict(installed([]))


def _fork(arguments, log):
    pid = os.fork()
    if pid:
        return pid
    status = 99
    try:
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        sys.argv = ["hardpoint", *arguments]
        hardpoint.cli.main()
    except SystemExit as end:
        status = end.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def _exit_status(pid):
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None
