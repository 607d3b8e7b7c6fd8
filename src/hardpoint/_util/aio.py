"""Small asyncio tools: waiting for a change, for a retry, for a thread."""

import asyncio
import contextlib
import errno
import logging
import math
import random
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from hardpoint._util.errors import HardpointError
from hardpoint._util.logs import ErrorLog

T = TypeVar("T")


class Wakeup(asyncio.Event):
    """Ends one task's wait early. Any number of `set()` calls before it looks count as one."""

    async def sleep(self, seconds: float | None = None) -> bool:
        """Wait until woken (true) or until `seconds` have passed (false)."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                await self.wait()
        woken = self.is_set()
        self.clear()
        return woken


class Latest(Generic[T]):
    """A value that is replaced over time. Readers see the newest one, not every one."""

    def __init__(self, value: T) -> None:
        self.value = value
        self._listeners: list[Callable[[], object]] = []

    def set(self, value: T) -> None:
        changed = value != self.value
        self.value = value
        if changed:
            for listener in tuple(self._listeners):
                listener()

    def listen(self, listener: Callable[[], object]) -> None:
        self._listeners.append(listener)

    @contextlib.contextmanager
    def listening(self, listener: Callable[[], object]) -> Iterator[None]:
        self.listen(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    async def until(self, condition: Callable[[T], object]) -> T:
        changed = Wakeup()
        with self.listening(changed.set):
            while not condition(self.value):
                await changed.sleep()
        return self.value

    async def values(self) -> AsyncIterator[T]:
        """The value now, then the newest after each change."""
        changed = Wakeup()
        with self.listening(changed.set):
            while True:
                yield self.value
                await changed.sleep()


class Backoff:
    """Doubling delays, jittered so that a fleet does not retry in step."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = self._next = first
        self._longest = longest

    def next(self) -> float:
        delay, self._next = self._next, min(self._next * 2, self._longest)
        return delay * random.uniform(0.5, 1)

    def reset(self) -> None:
        self._next = self._first


class RateLimiter:
    """A rate limit: `burst` at once, then one every `seconds`."""

    def __init__(self, burst: int, seconds: float) -> None:
        self._slack = (burst - 1) * seconds
        self._seconds = seconds
        self._spent_until = 0.0

    def take(self) -> bool:
        now = time.monotonic()
        if self._spent_until - now > self._slack:
            return False
        self._spent_until = max(self._spent_until, now) + self._seconds
        return True

    async def wait(self) -> None:
        while not self.take():
            await asyncio.sleep(self._spent_until - self._slack - time.monotonic())


def in_daemon_thread(function: Callable[[], T]) -> "asyncio.Future[T]":
    """Like asyncio.to_thread, but a call stuck in the kernel cannot keep the process from exiting."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def deliver(settle: Callable[..., None], outcome: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: None if future.done() else settle(outcome))

    def call() -> None:
        try:
            result = function()
        except BaseException as error:
            # A future refuses to hold StopIteration, and a provider's SystemExit must not end the agent.
            ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
            deliver(future.set_exception, error if ordinary else RuntimeError(repr(error)))
        else:
            deliver(future.set_result, result)

    try:
        threading.Thread(target=call, daemon=True).start()
    except RuntimeError as error:  # at the limit of processes or memory
        future.set_exception(OSError(errno.EAGAIN, str(error)))
    return future


class Turns:
    """Runs blocking work on a thread, one piece at a time."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def run(
        self, prepare: Callable[[], Callable[[], T]], then: Callable[[], object] | None = None
    ) -> T:
        """`prepare` gives the work once its turn has come, and `then` follows it. Both run on the event loop.

        A caller that gives up cannot stop the thread, so neither the turn nor `then` depends on the caller.
        """

        def finish(work: "asyncio.Future[T]") -> None:
            work.exception()  # A caller that gave up has said why.
            self._lock.release()
            if then:
                then()

        await self._lock.acquire()
        try:
            working = in_daemon_thread(prepare())
        except BaseException:
            self._lock.release()
            raise
        working.add_done_callback(finish)
        return await asyncio.shield(working)


async def reconcile(
    name: str,
    step: Callable[[], Awaitable[float | None]],
    on: Iterable[Latest[Any]] = (),
    wake: Wakeup | None = None,
    backoff: Backoff | None = None,
) -> None:
    """Run `step` now, and again whenever a value in `on` changes or `wake` is set.

    A step may return the seconds after which it wants to run anyway. If it raises HardpointError or OSError,
    the error is logged once under `name`, and the step is tried again after a growing delay.
    """
    wake = wake or Wakeup()
    backoff = backoff or Backoff(0.5, 60)
    error_log = ErrorLog(logging.getLogger(__name__), name)
    with contextlib.ExitStack() as listeners:
        for value in on:
            listeners.enter_context(value.listening(wake.set))
        while True:
            try:
                delay = await step()
            except (HardpointError, OSError) as error:
                error_log.report(error)
                delay = backoff.next()
                retry_after = getattr(error, "retry_after", None)
                if retry_after is not None:
                    # News does not shorten this wait, so that a fleet spares an API server in trouble.
                    await asyncio.sleep(retry_after + delay)
                    continue
            else:
                error_log.clear()
                backoff.reset()
            await wake.sleep(delay)


async def keep_running(name: str, part: Callable[[], Awaitable[None]]) -> None:
    """A bug in one part must not stop devices being served: log it, and start that part again."""
    backoff = Backoff(1, 60)
    while True:
        began = time.monotonic()
        try:
            return await part()
        except Exception:
            logging.getLogger(__name__).exception("%s failed, and starts again", name)
        if time.monotonic() - began > 60:
            backoff.reset()
        await asyncio.sleep(backoff.next())
