"""The driver's two sockets. There is no call to make: the kubelet finds the one in plugins_registry."""

import asyncio
import functools
import logging
from collections.abc import Mapping

from grpclib.const import Handler

from hardpoint._util import metrics
from hardpoint._util.aio import Backoff, Latest, Wakeup, reconcile
from hardpoint._util.errors import ConfigError
from hardpoint._util.logs import ErrorLog
from hardpoint._util.watching import Subscription, Watcher
from hardpoint.api.model import DRA_DRIVER
from hardpoint.clients.grpc import Listener, Service
from hardpoint.clients.proto import pluginregistration_pb2 as wire
from hardpoint.kubelet.deviceplugin.directory import POLL_SECONDS, answers
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.linux.host import watch_set_for

log = logging.getLogger(__name__)

REGISTRATION = Service(wire.DESCRIPTOR, "Registration")
_SERVICES = ("v1.DRAPlugin", "v1alpha1.DRAResourceHealth", "v1.DRAResourceHealth")
# A running kubelet calls within a second or two.
_POLLS_BEFORE_WARNING = 10


class Registrar:
    def __init__(self, paths: DraPaths, routes: Mapping[str, Handler], unready: dict[str, str]) -> None:
        # This counts how often the kubelet has accepted the present socket.
        self.accepted = Latest(0)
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
        self._unanswered_polls = 0
        self._wake = Wakeup()

    async def run(self, watcher: Watcher) -> None:
        self._unanswered_polls = 0
        try:
            with watcher.subscribe(self._wake.set) as subscription:
                keep_sockets = functools.partial(self._keep_sockets, subscription)
                await reconcile(DRA_DRIVER, keep_sockets, wake=self._wake)
        finally:
            self._registration.close()
            self._driver.close()
            self.accepted.set(0)
            self._unready.pop(DRA_DRIVER, None)
            metrics.REGISTERED.pop(DRA_DRIVER, None)

    async def _keep_sockets(self, subscription: Subscription) -> float:
        if self._refused:
            # The kubelet tries again only when it sees a new socket.
            self._registration.close()
            await asyncio.sleep(self._backoff.next())
            self._refused = False

        waiting = f"waiting for the kubelet to find the socket in {self._paths.registry}"
        subscription.follow(watch_set_for([self._driver.path, self._registration.path]))
        if not (self._driver.intact and self._registration.intact):
            self._mark_unready(waiting)
            await self._bind()
        if self.accepted.value:
            self._unanswered_polls = 0
            return subscription.timeout(POLL_SECONDS)

        self._unanswered_polls += 1
        if self._unanswered_polls == _POLLS_BEFORE_WARNING:
            self._error_log.report(f"{waiting}; check --kubelet-root")
        # No event ends this wait, or each failed try to make a socket would start the next one at once.
        await asyncio.sleep(POLL_SECONDS)
        return 0

    async def _bind(self) -> None:
        self._registration.close()
        try:
            self._paths.check_length()
            for directory in (self._paths.home, self._paths.registry):
                directory.mkdir(parents=True, exist_ok=True)
            self._remove_dead_sockets()
            await self._driver.bind()
            await self._registration.bind()
        except (OSError, ConfigError) as error:
            self._report(f"cannot make a socket for {self._paths.registry}: {error}")

    def _remove_dead_sockets(self) -> None:
        """An agent that was killed leaves its sockets behind."""
        for path in self._paths.sockets():
            if not answers(str(path)):
                path.unlink(missing_ok=True)

    async def _get_info(self, _: wire.InfoRequest) -> wire.PluginInfo:
        return wire.PluginInfo(
            type="DRAPlugin", name=DRA_DRIVER, endpoint=self._driver.path, supported_versions=_SERVICES
        )

    async def _notify(self, status: wire.RegistrationStatus) -> wire.RegistrationStatusResponse:
        self._refused = not status.plugin_registered
        self._wake.set()
        if status.plugin_registered:
            log.info("%s: registered with the kubelet", DRA_DRIVER)
            metrics.REGISTRATIONS[DRA_DRIVER] += 1
            metrics.REGISTERED[DRA_DRIVER] = True
            self._unready.pop(DRA_DRIVER, None)
            self._error_log.clear()
            self._backoff.reset()
            self.accepted.set(self.accepted.value + 1)
        else:
            self._report(f"the kubelet refused the driver: {status.error}")
        return wire.RegistrationStatusResponse()

    def _report(self, problem: str) -> None:
        self._mark_unready(problem)
        self._error_log.report(problem)

    def _mark_unready(self, why: str) -> None:
        self._unready[DRA_DRIVER] = why
        self.accepted.set(0)
        metrics.REGISTERED[DRA_DRIVER] = False
