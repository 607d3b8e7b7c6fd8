"""The webhook process: listeners, a source of certificates, and a stop that drops no request."""

import asyncio
import contextlib
import logging
import signal
import socket
import ssl
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, Protocol

import uvicorn
import uvloop

from hardpoint._util.listening import listen_on
from hardpoint.webhook import DEFAULT_CONFIGURATION, DEFAULT_LISTEN, DEFAULT_SECRET, DEFAULT_SERVICE
from hardpoint.webhook.app import Routes
from hardpoint.webhook.connections import IDLE_SECONDS, Acceptor, ClientConnection, ConnectionLimits
from hardpoint.webhook.tls import CertificateDirectory, ServingCertificate

# A pod gets SIGTERM while it is still an endpoint of its Service, so reviews keep coming for a moment.
_LAME_DUCK_SECONDS = 3
_FINISH_SECONDS = 10

log = logging.getLogger(__name__)


class _CertificateSource(Protocol):
    not_ready: str

    async def run(self) -> None: ...


def serve(
    *,
    listen: str = DEFAULT_LISTEN,
    cert_dir: str | Path | None = None,
    metrics_listen: str | None = None,
    kubeconfig: str | Path | None = None,
    namespace: str | None = None,
    service: str = DEFAULT_SERVICE,
    secret: str = DEFAULT_SECRET,
    webhook_configuration: str = DEFAULT_CONFIGURATION,
    epc_alias: Collection[str] = (),
) -> None:
    """Serve until SIGTERM or SIGINT. The arguments are the flags of `hardpoint webhook`.

    With `cert_dir`, the API server is never called. Logging is the caller's to configure.
    """
    with contextlib.ExitStack() as sockets:
        secure = sockets.enter_context(listen_on(listen))
        plain = None
        if metrics_listen:
            plain = sockets.enter_context(listen_on(metrics_listen, "--metrics-listen"))
        certificate = ServingCertificate(ssl.PROTOCOL_TLS_SERVER)
        source: _CertificateSource
        if cert_dir:
            source = CertificateDirectory(Path(cert_dir), certificate)
        else:
            # The API client costs memory that --cert-dir does not need, so it is imported late.
            from hardpoint.clients.kube import Client
            from hardpoint.webhook.rotation import CertificateRotator

            client = Client.connect(kubeconfig)
            source = CertificateRotator(
                client,
                certificate,
                namespace=namespace or client.namespace,
                service=service,
                secret=secret,
                configuration=webhook_configuration,
            )
        log.info("listening on %s", listen)
        uvloop.run(_run(secure, plain, certificate, source, epc_alias))
    log.info("stopped")


async def _run(
    secure: socket.socket,
    plain: socket.socket | None,
    certificate: ServingCertificate,
    source: _CertificateSource,
    aliases: Collection[str],
) -> None:
    routes = Routes(
        not_ready=lambda: "stopping" if reviews.should_exit else source.not_ready,
        certificate_expiry=lambda: certificate.expires.timestamp() if certificate.expires else 0,
        aliases=aliases,
    )
    limits = ConnectionLimits()
    reviews: _LimitedServer = _LimitedServer(
        routes.reviews_and_probes, limits, ssl_context_factory=lambda *_: certificate
    )
    probes = _LimitedServer(routes.probes, limits)

    def stop(lame_duck_seconds: int) -> None:
        log.info("stopping")
        reviews.config.timeout_lame_duck = lame_duck_seconds
        reviews.should_exit = True
        # uvicorn's own time-out would cancel each open request, with a traceback.
        loop.call_later(lame_duck_seconds + _FINISH_SECONDS, limits.abort_all)

    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop, _LAME_DUCK_SECONDS)
    loop.add_signal_handler(signal.SIGINT, stop, 0)
    async with asyncio.TaskGroup() as tasks:
        renewing = tasks.create_task(source.run())
        enforcing = tasks.create_task(limits.enforce_deadlines())
        probing = tasks.create_task(probes.serve([plain] if plain else []))
        await reviews.serve([secure])
        probes.should_exit = True
        renewing.cancel()
        limits.abort_all()
        await probing
        enforcing.cancel()


class _LimitedServer(uvicorn.Server):
    def __init__(self, app: Callable[..., Any], limits: ConnectionLimits, **settings: Any) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=ClientConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level=max(logging.ERROR, log.getEffectiveLevel()),  # Any client can cause its warnings.
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=IDLE_SECONDS,
            **settings,
        )
        super().__init__(config)
        self._limits = limits

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        settings = {"config": self.config, "server_state": self.server_state, "app_state": {}}
        acceptors = [Acceptor(listener, self._limits, **settings) for listener in sockets or ()]
        self.servers = acceptors  # type: ignore[assignment]

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handlers serve one server only, and end the process by the signal, not with 0."""
        yield
