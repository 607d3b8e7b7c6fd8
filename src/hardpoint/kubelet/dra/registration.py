"""The driver's two sockets. There is no call to make: the kubelet finds the one in plugins_registry."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping

from grpclib.const import Handler

from hardpoint._util import metrics
from hardpoint._util.aio import Backoff, Latest, Wakeup
from hardpoint._util.errors import ConfigError
from hardpoint._util.logs import ErrorLog
from hardpoint._util.watching import Watcher
from hardpoint.api.model import DRA_DRIVER
from hardpoint.clients.grpc import Listener, Service
from hardpoint.clients.proto import pluginregistration_pb2 as wire
from hardpoint.kubelet.deviceplugin.directory import POLL_SECONDS, answers
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.linux.host import trail_to

log = logging.getLogger(__name__)

REGISTRATION = Service(wire.DESCRIPTOR, "Registration")
_SERVICES = ("v1.DRAPlugin", "v1alpha1.DRAResourceHealth", "v1.DRAResourceHealth")
_PATIENT_POLLS = 10  # a running kubelet calls within a second or two


class Registrar:
    def __init__(self, paths: DraPaths, routes: Mapping[str, Handler], unready: dict[str, str]) -> None:
        self.accepted = Latest(0)  # how often the kubelet has accepted the present socket
        self._paths = paths
        self._unready = unready
        self._driver = Listener(paths.endpoint, routes)
        self._registration = Listener(
            paths.registration,
            REGISTRATION.routes(GetInfo=self._get_info, NotifyRegistrationStatus=self._notify),
        )
        self._error_log = ErrorLog(log, DRA_DRIVER)
        self._backoff = Backoff(1, 60)
        self._refused = False
        self._wake = Wakeup()

    async def run(self, watcher: Watcher) -> None:
        waiting = f"waiting for the kubelet to find the socket in {self._paths.registry}"
        polls = 0
        try:
            with watcher.subscribe(self._wake.set) as watching:
                while True:
                    if self._refused:
                        self._registration.close()  # only a new socket is tried again
                        await asyncio.sleep(self._backoff.next())
                        self._refused = False
                    watching.follow(trail_to([self._driver.path, self._registration.path]))
                    if not (self._driver.intact and self._registration.intact):
                        self._mark_unready(waiting)
                        await self._bind()
                    polls = 0 if self.accepted.value else polls + 1
                    if polls == _PATIENT_POLLS:
                        self._error_log.report(f"{waiting}; check --kubelet-root")
                    if self.accepted.value:
                        await self._wake.sleep(watching.patience(POLL_SECONDS))
                    else:  # deaf, or a socket that cannot be made would wake us for ever
                        await asyncio.sleep(POLL_SECONDS)
        finally:
            self._registration.close()
            self._driver.close()
            self.accepted.set(0)
            self._unready.pop(DRA_DRIVER, None)
            metrics.REGISTERED.pop(DRA_DRIVER, None)

    async def _bind(self) -> None:
        self._registration.close()
        try:
            self._paths.check_length()
            for directory in (self._paths.home, self._paths.registry):
                directory.mkdir(parents=True, exist_ok=True)
            for path in self._paths.sockets():
                if not answers(str(path)):  # a killed agent's
                    with contextlib.suppress(FileNotFoundError):
                        path.unlink()
            await self._driver.bind()
            await self._registration.bind()
        except (OSError, ConfigError) as error:
            self._mark_unready(problem := f"cannot make a socket for {self._paths.registry}: {error}")
            self._error_log.report(problem)

    async def _get_info(self, _: wire.InfoRequest) -> wire.PluginInfo:
        return wire.PluginInfo(
            type="DRAPlugin", name=DRA_DRIVER, endpoint=self._driver.path, supported_versions=_SERVICES
        )

    async def _notify(self, status: wire.RegistrationStatus) -> wire.RegistrationStatusResponse:
        self._refused = not status.plugin_registered
        self._wake.set()
        if status.plugin_registered:
            log.info("%s: registered with the kubelet", DRA_DRIVER)
            metrics.count_registration(DRA_DRIVER)
            metrics.REGISTERED[DRA_DRIVER] = True
            self._unready.pop(DRA_DRIVER, None)
            self._error_log.clear()
            self._backoff.reset()
            self.accepted.set(self.accepted.value + 1)
        else:
            self._mark_unready(problem := f"the kubelet refused the driver: {status.error}")
            self._error_log.report(problem)
        return wire.RegistrationStatusResponse()

    def _mark_unready(self, why: str) -> None:
        self._unready[DRA_DRIVER] = why
        self.accepted.set(0)
        metrics.REGISTERED[DRA_DRIVER] = False
