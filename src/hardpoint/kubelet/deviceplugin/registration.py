"""Keeps one resource registered with the kubelet: finds facts for `transitions`, and acts on phases."""

import asyncio
import contextlib
import logging
import math
import os
import time
from collections.abc import Awaitable
from typing import NamedTuple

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


class _Accepted(NamedTuple):
    stream: object  # the server's token for the stream that the kubelet opened
    options: wire.DevicePluginOptions  # what the kubelet was told


class Registration:
    def __init__(
        self, server: DevicePluginServer, directory: PluginDirectory, unready: dict[str, str]
    ) -> None:
        self.wake = Wakeup()
        self._server = server
        self._name = server.name
        self._directory = directory
        self._unready = unready
        self._listener = self._new_listener()
        self._error_log = ErrorLog(log, server.name)
        self._replaced = ReplacedPlugin(directory)
        self._backoff = Backoff(0.004, 2)
        self._state = State(Phase.STARTING)
        self._kubelet: object = None  # the identity of its socket at the last attempt
        self._attempt: asyncio.Task[_Accepted] | None = None
        self._attempt_began = 0.0
        # Other plugins' sockets for this resource, dead or alive, each with its identity.
        self._other_sockets: set[tuple[str, tuple[int, int]]] = set()
        self._other_was_alive = False  # since the attempt began, or since SHARED was last entered

    async def run(self) -> None:
        try:
            with (
                self._directory.sockets.listening(self._sockets_changed),
                self._server.streams.listening(self.wake.set),
            ):
                while True:
                    await self._step_or_back_off()
        finally:
            self._cancel_attempt()
            await self._server.end_streams()
            self._listener.close()
            for by_resource in (self._unready, metrics.REGISTERED, metrics.YIELDED):
                by_resource.pop(self._name, None)

    async def _step_or_back_off(self) -> None:
        """An error that got out would end the other resources' streams too."""
        try:
            await self._step()
        except Exception as error:
            self._error_log.report(f"registering failed, and is tried again: {error!r}")
            self._state = State(Phase.BACKING_OFF, time.monotonic() + self._backoff.next())
            await self.wake.sleep(POLL_SECONDS / 2)

    async def _step(self) -> None:
        facts = self._facts()
        before = self._state.phase
        phase = step(REGISTRATION, self._state, facts, time.monotonic())
        if phase:
            await self._enter(phase, facts)
        if self._state.phase is before:
            # A plugin that is killed leaves its socket, so its end makes no event.
            poll = POLL_SECONDS / 2 if self._other_sockets or before in _YIELDED else math.inf
            await self.wake.sleep(min(self._state.deadline - time.monotonic(), poll))

    def _facts(self) -> Fact:
        is_replaced_alive = self._replaced.serves(self._server.offer.resource)
        facts = Fact.REPLACED_ALIVE if is_replaced_alive else Fact.REPLACED_GONE
        if self._directory.kubelet() != self._kubelet:
            facts |= Fact.NEW_KUBELET
        if self._other_was_alive or self._sibling_answers():
            facts |= Fact.OTHER_ALIVE
        if not self._other_sockets:
            facts |= Fact.OTHERS_GONE
        return facts | self._outcome_of_attempt()

    def _outcome_of_attempt(self) -> Fact:
        if not (self._attempt and self._attempt.done()):
            return Fact(0)
        if self._attempt.exception():
            return Fact.REFUSED
        accepted = self._attempt.result()
        is_connected = accepted.stream in self._server.streams.value and self._listener.intact
        if is_connected and accepted.options == self._server.options:
            return Fact.ACCEPTED
        return Fact.ACCEPTED | Fact.BROKEN

    async def _enter(self, phase: Phase, facts: Fact) -> None:
        seconds = math.inf
        problem = "registering"
        match phase:
            case Phase.STARTING:
                self._cancel_attempt()
                if Fact.NEW_KUBELET in facts:
                    self._backoff.reset()
            case Phase.REGISTERING:
                await self._begin_attempt()
            case Phase.SERVING:
                self._directory.kubelet_probe.note_answer()
                metrics.REGISTRATIONS[self._name] += 1
                self._error_log = ErrorLog(log, self._name)
                log.info("%s: registered with the kubelet", self._name)
            case Phase.SHARED:
                self._other_was_alive = False
                seconds = _LISTEN_SECONDS
            case Phase.BACKING_OFF if self._state.phase is Phase.REGISTERING:
                problem = self._why_refused()
                self._error_log.report(problem)
                seconds = self._backoff.next()
            case Phase.BACKING_OFF:
                seconds = self._pause_after_serving(is_broken=Fact.BROKEN in facts)
        self._state = State(phase, time.monotonic() + seconds)
        self._server.mute(phase is Phase.MUTED)
        self._publish(phase, problem)
        if phase is Phase.BACKING_OFF:
            await self._server.end_streams()

    def _publish(self, phase: Phase, problem: str) -> None:
        metrics.REGISTERED[self._name] = phase in _REGISTERED
        metrics.YIELDED[self._name] = phase in _YIELDED
        if phase in (*_REGISTERED, *_YIELDED):
            self._unready.pop(self._name, None)
        else:
            self._unready[self._name] = problem

    def _why_refused(self) -> str:
        error = self._attempt.exception() if self._attempt else None
        cause = error if isinstance(error, RpcError | OSError) else f"registering failed: {error!r}"
        return f"waiting for the kubelet at {self._directory.kubelet_socket}: {cause}"

    def _pause_after_serving(self, is_broken: bool) -> float:
        why = "its stream or socket has gone" if is_broken else "another plugin has gone"
        log.info("%s: registering again: %s", self._name, why)
        # A kubelet that hangs up on every registration at once gets longer and longer pauses.
        if not is_broken or time.monotonic() - self._attempt_began > _STREAM_SECONDS:
            self._backoff.reset()
        return self._backoff.next()

    async def _begin_attempt(self) -> None:
        self._kubelet = self._directory.kubelet()
        self._attempt_began = time.monotonic()
        binding = asyncio.create_task(self._bind())
        self._attempt = asyncio.create_task(self._register(binding))
        self._attempt.add_done_callback(self._attempt_ended)
        # No step is taken until the socket is bound, since a cancellation half way would leak it.
        await asyncio.wait([binding])

    def _attempt_ended(self, attempt: "asyncio.Task[_Accepted]") -> None:
        if not attempt.cancelled():
            attempt.exception()  # asyncio would log an error that nobody has asked for
        self.wake.set()

    def _cancel_attempt(self) -> None:
        if self._attempt:
            self._attempt.cancel()
        self._attempt = None

    def _new_listener(self) -> Listener:
        return Listener(self._directory.new_socket(self._name), self._server.routes)

    async def _bind(self) -> None:
        if self._kubelet is None:
            raise RpcError("no such socket")
        await self._server.end_streams()
        self._sockets_changed()
        self._other_was_alive = self._sibling_answers()
        # The new socket comes first, or another agent could take the gap for this one's end.
        with contextlib.closing(self._listener):
            self._listener = self._new_listener()
            await self._listener.bind()

    async def _register(self, binding: Awaitable[None]) -> _Accepted:
        await binding
        options = self._server.options
        endpoint = os.path.basename(self._listener.path)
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
        return _Accepted(opened[0], options)

    def _sockets_changed(self) -> None:
        """A plugin can register and be gone between two polls, so a new socket is a sign of life too."""
        siblings = map(os.path.basename, self._directory.siblings(self._name))
        replaced = self._directory.named(self._server.offer.resource.replaces)
        sockets = {(name, self._directory.sockets.value[name]) for name in (*siblings, *replaced)}
        if sockets - self._other_sockets:
            self._other_was_alive = True
        self._other_sockets = sockets
        self.wake.set()

    def _sibling_answers(self) -> bool:
        return any(map(answers, self._directory.siblings(self._name)))
