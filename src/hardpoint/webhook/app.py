"""The webhook's routes, as plain ASGI applications."""

import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, get_args

import prometheus_client as prometheus

from hardpoint._util.logs import printable
from hardpoint.webhook import review

Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[Mapping[str, Any]], Awaitable[None]]
Response = tuple[int, bytes, bytes]  # These are the status, the content type and the body.

REVIEW_PATHS = ("/mutate--v1-pod", "/pods-sgx")
_PROBE_PATHS = ("/healthz", "/health", "/readyz", "/metrics")


class Routes:
    def __init__(
        self,
        *,
        not_ready: Callable[[], str],
        certificate_expiry: Callable[[], float],
        aliases: Collection[str] = (),
    ) -> None:
        self._aliases = aliases
        self._not_ready = not_ready
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        reviews = prometheus.Counter(
            "hardpoint_webhook_reviews", "Admission reviews, by result.", ["result"], registry=registry
        )
        self._reviews = {name: reviews.labels(name) for name in (*get_args(review.Result), "malformed")}
        self._duration = prometheus.Histogram(
            "hardpoint_webhook_review_duration_seconds",
            "Time to answer a review, once its body has arrived.",
            buckets=(0.0001, 0.001, 0.01, 0.1, 1),
            registry=registry,
        )
        prometheus.Gauge(
            "hardpoint_webhook_certificate_expiry_timestamp_seconds",
            "When the certificate being served expires; 0 while there is none.",
            registry=registry,
        ).set_function(certificate_expiry)

    async def reviews_and_probes(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> None:
        if scope["path"] not in REVIEW_PATHS:
            await self.probes(scope, receive, send)
        elif scope["method"] != "POST":
            await _respond(send, _text(405, "POST an AdmissionReview"), (b"allow", b"POST"))
        else:
            await _respond(send, self._review(await _read_body(scope, receive)))

    async def probes(self, scope: Mapping[str, Any], _: Receive, send: Send) -> None:
        path = scope["path"]
        if path not in _PROBE_PATHS:
            await _respond(send, _text(404, "not found"))
        elif scope["method"] not in ("GET", "HEAD"):
            await _respond(send, _text(405, "use GET"), (b"allow", b"GET, HEAD"))
        elif path == "/metrics":
            metrics = prometheus.generate_latest(self._registry)
            await _respond(send, (200, b"text/plain; version=0.0.4; charset=utf-8", metrics))
        elif path == "/readyz" and self._not_ready():
            await _respond(send, _text(503, self._not_ready()))
        else:
            await _respond(send, _text(200, "ok"))

    def _review(self, body: bytes | None) -> Response:
        if body is None:
            self._reviews["malformed"].inc()
            return _text(413, f"larger than the limit of {review.MAX_BYTES // 2**20} MiB")
        started = time.perf_counter()
        try:
            result, answer = review.answer(body, self._aliases)
        except review.MalformedReview as error:
            self._reviews["malformed"].inc()
            return _text(400, str(error))
        self._reviews[result].inc()
        self._duration.observe(time.perf_counter() - started)
        return 200, b"application/json", answer


async def _read_body(scope: Mapping[str, Any], receive: Receive) -> bytes | None:
    """None if it is too large. The server then discards the rest, so the client can read the refusal."""
    for name, value in scope["headers"]:
        if name == b"content-length" and float(value) > review.MAX_BYTES:
            return None
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            return b""
        body += message["body"]
        if len(body) > review.MAX_BYTES:
            return None
        if not message.get("more_body"):
            return bytes(body)


def _text(status: int, text: str) -> Response:
    return status, b"text/plain; charset=utf-8", f"{printable(text)}\n".encode()


async def _respond(send: Send, response: Response, *extra_headers: tuple[bytes, bytes]) -> None:
    status, content_type, body = response
    headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), *extra_headers]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
