"""Keeps one resource registered with the kubelet: finds facts for `transitions`, and acts on phases."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Awaitable

from hardpoint._util import metrics
from hardpoint._util.aio import Backoff, Wakeup
from hardpoint._util.logs import ErrorLog
from hardpoint.clients.grpc import Listener, RpcError, dial
from hardpoint.clients.proto import deviceplugin_pb2 as wire
from hardpoint.kubelet.deviceplugin.directory import POLL_SECONDS, PluginDirectory, answers
from hardpoint.kubelet.deviceplugin.replaced import ReplacedPlugin
from hardpoint.kubelet.deviceplugin.server import REGISTRATION as KUBELET
from hardpoint.kubelet.deviceplugin.server import DevicePluginServer
from hardpoint.kubelet.deviceplugin.transitions import REGISTRATION, Fact, Phase, State, step

log = logging.getLogger(__name__)

_REGISTER_SECONDS = 15  # the kubelet takes up to 10 to dial back
_STREAM_SECONDS = 5
_LISTEN_SECONDS = 0.25  # a socket shows a moment before it answers

_REGISTERED = (Phase.SERVING, Phase.SHARED)
_YIELDED = (Phase.YIELDED, Phase.MUTED)


class Registration:
    def __init__(
        self, server: DevicePluginServer, directory: PluginDirectory, unready: dict[str, str]
    ) -> None:
        self.wake = Wakeup()
        self._server = server
        self._name = server.name
        self._directory = directory
        self._unready = unready
        self._listener = Listener(directory.socket_for(server.name), server.routes)
        self._error_log = ErrorLog(log, server.name)
        self._replaced = ReplacedPlugin(directory)
        self._backoff = Backoff(0.004, 2)
        self._state = State(Phase.STARTING)
        self._kubelet: object = None
        self._attempt: asyncio.Task[tuple[object, wire.DevicePluginOptions]] | None = None
        self._began = 0.0
        self._others: set[tuple[str, object]] = set()  # other plugins' sockets for it, dead or alive
        self._sighted = False  # one gave a sign of life, since the attempt began or the last step

    async def run(self) -> None:
        try:
            with (
                self._directory.sockets.listening(self._sockets_changed),
                self._server.streams.listening(self.wake.set),
            ):
                while True:
                    try:
                        await self._step()
                    except Exception as error:  # raising would end the other resources' streams too
                        self._error_log.report(f"registering failed, and is tried again: {error!r}")
                        self._state = State(Phase.BACKING_OFF, time.monotonic() + self._backoff.next())
                        await self.wake.sleep(POLL_SECONDS / 2)
        finally:
            if self._attempt:
                self._attempt.cancel()
            await self._server.end_streams()
            self._listener.close()
            for by_resource in (self._unready, metrics.REGISTERED, metrics.YIELDED):
                by_resource.pop(self._name, None)

    async def _step(self) -> None:
        facts, before = self._facts(), self._state.phase
        if phase := step(REGISTRATION, self._state, facts, time.monotonic()):
            await self._enter(phase, facts)
        if self._state.phase is before:
            poll = POLL_SECONDS / 2 if self._others or before in _YIELDED else math.inf
            await self.wake.sleep(min(self._state.deadline - time.monotonic(), poll))

    def _facts(self) -> Fact:
        replaced = self._replaced.serves(self._server.offer.resource)
        holding = {
            Fact.NEW_KUBELET: self._directory.kubelet() != self._kubelet,
            Fact.REPLACED_ALIVE: replaced,
            Fact.REPLACED_GONE: not replaced,
            Fact.OTHER_ALIVE: self._sighted or self._sibling_answers(),
            Fact.OTHERS_GONE: not self._others,
        }
        if self._attempt and self._attempt.done():
            if self._attempt.exception():
                holding[Fact.REFUSED] = True
            else:
                stream, options = self._attempt.result()
                intact = stream in self._server.streams.value and self._listener.intact
                holding |= {Fact.ACCEPTED: True, Fact.BROKEN: not intact or options != self._server.options}
        return Fact(sum(fact.value for fact, holds in holding.items() if holds))

    async def _enter(self, phase: Phase, facts: Fact) -> None:
        before, seconds, problem = self._state.phase, math.inf, "registering"
        match phase:
            case Phase.STARTING:
                if self._attempt:
                    self._attempt.cancel()
                self._attempt = None
                if Fact.NEW_KUBELET in facts:
                    self._backoff.reset()
            case Phase.REGISTERING:
                self._kubelet = self._directory.kubelet()
                binding = asyncio.create_task(self._bind())
                self._began, self._attempt = time.monotonic(), asyncio.create_task(self._register(binding))
                self._attempt.add_done_callback(
                    lambda task: task.cancelled() or task.exception()
                )  # heard or not
                self._attempt.add_done_callback(lambda _: self.wake.set())
                await asyncio.wait([binding])  # a new kubelet must not cancel it, which would leak its socket
            case Phase.SERVING:
                metrics.count_registration(self._name)
                self._error_log = ErrorLog(log, self._name)
                log.info("%s: registered with the kubelet", self._name)
            case Phase.SHARED:
                self._sighted, seconds = False, _LISTEN_SECONDS
            case Phase.BACKING_OFF if before is Phase.REGISTERING:
                error = self._attempt and self._attempt.exception()
                cause = error if isinstance(error, RpcError | OSError) else f"registering failed: {error!r}"
                problem = f"waiting for the kubelet at {self._directory.kubelet_socket}: {cause}"
                self._error_log.report(problem)
                seconds = self._backoff.next()
            case Phase.BACKING_OFF:
                why = "its stream or socket has gone" if Fact.BROKEN in facts else "another plugin has gone"
                log.info("%s: registering again: %s", self._name, why)
                if Fact.BROKEN not in facts or time.monotonic() - self._began > _STREAM_SECONDS:
                    self._backoff.reset()  # else the kubelet may be hanging up on every registration
                seconds = self._backoff.next()
        self._state = State(phase, time.monotonic() + seconds)
        self._server.mute(phase is Phase.MUTED)
        metrics.REGISTERED[self._name], metrics.YIELDED[self._name] = phase in _REGISTERED, phase in _YIELDED
        self._unready[self._name] = problem
        if phase in (*_REGISTERED, *_YIELDED):
            del self._unready[self._name]
        elif phase is Phase.BACKING_OFF:
            await self._server.end_streams()

    async def _bind(self) -> None:
        if self._kubelet is None:
            raise RpcError("no such socket")
        await self._server.end_streams()
        self._sockets_changed()
        self._sighted = self._sibling_answers()
        await self._listener.bind()

    async def _register(self, binding: Awaitable[None]) -> tuple[object, wire.DevicePluginOptions]:
        """Gives the token of the stream that the kubelet opens, and the options that it was told."""
        await binding
        options, endpoint = self._server.options, os.path.basename(self._listener.path)
        request = wire.RegisterRequest(
            version="v1beta1", endpoint=endpoint, resource_name=self._name, options=options
        )
        streams = self._server.streams
        earlier = set(streams.value)
        opened: list[object] = []  # also holds a stream that has ended again by the time we look
        with streams.listening(lambda: opened.extend(set(streams.value) - earlier)):
            with dial(self._directory.kubelet_socket) as channel:
                await KUBELET.call(channel, "Register", request, _REGISTER_SECONDS)
            try:
                async with asyncio.timeout(_STREAM_SECONDS):
                    await streams.until(lambda _: opened)
            except TimeoutError:
                raise RpcError("it accepted the registration but asked for no devices") from None
        return opened[0], options

    def _sockets_changed(self) -> None:
        """A plugin can register and be gone between two polls, so a new socket is a sign of life too."""
        siblings = map(os.path.basename, self._directory.siblings(self._name))
        names = [*siblings, *self._directory.named(self._server.offer.resource.replaces)]
        before, self._others = self._others, {(name, self._directory.sockets.value[name]) for name in names}
        self._sighted |= bool(self._others - before)
        self.wake.set()

    def _sibling_answers(self) -> bool:
        return any(map(answers, self._directory.siblings(self._name)))
