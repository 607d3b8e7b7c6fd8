"""The webhook's own certificate: shared by replicas through a Secret, and trusted through the caBundle.

Replicas need no leader. Each write names the version it read, so one wins and the others read again.
A rotation keeps the previous identity beside the new one, and goes in an order that fails no request:
trust both, wait for every API server to notice, serve the new one, and much later drop the previous.
"""

import asyncio
import base64
import logging
import time
from datetime import UTC, datetime

from hardpoint._util.aio import Backoff, Wakeup
from hardpoint._util.errors import HardpointError
from hardpoint._util.logs import ErrorLog
from hardpoint.clients.kube import JSON_PATCH, ApiError, Client, Object, url
from hardpoint.webhook import CONFIGURATIONS
from hardpoint.webhook.identity import NO_IDENTITY, Identity
from hardpoint.webhook.tls import ServingCertificate

SERVE_AFTER_SECONDS = 10
RETIRE_AFTER_SECONDS = 3600
_RECHECK_SECONDS = 300
_PAUSE_SECONDS = 0.25  # Passes are this far apart, in case another program keeps undoing our writes.
_PREVIOUS = "previous-"

log = logging.getLogger(__name__)


class CertificateRotator:
    def __init__(
        self,
        client: Client,
        serving: ServingCertificate,
        *,
        namespace: str,
        service: str,
        secret: str,
        configuration: str,
    ) -> None:
        self._client = client
        self._serving = serving
        self._namespace = namespace
        self._service = service
        self._secret = secret
        self._configuration = configuration
        self._host = f"{service}.{namespace}.svc"
        self._secrets = url("/api/v1/namespaces/{}/secrets", namespace)
        self._secret_path = self._secrets + url("/{}", secret)
        self._configuration_path = CONFIGURATIONS + url("/{}", configuration)
        self._served = NO_IDENTITY
        self._trusted_since: dict[Identity, float] = {}
        self._changed = Wakeup()
        self._absent = ErrorLog(log, "webhook configuration")
        # A replica stays ready once it is: an API server that is down must not take it out of service.
        self.not_ready = "no certificate yet"

    async def run(self) -> None:
        async with self._client, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch(self._secrets, self._secret))
            tasks.create_task(self._watch(CONFIGURATIONS, self._configuration))
            error_log, backoff = ErrorLog(log, "certificate"), Backoff(0.5, 30)
            while True:
                try:
                    wait = await self._reconcile()
                    self.not_ready = ""
                    error_log.clear()
                    backoff.reset()
                except HardpointError as error:
                    wait = backoff.next()
                    another_replica_won = isinstance(error, ApiError) and error.status == 409
                    if not another_replica_won:
                        error_log.report(error)
                        if self.not_ready:
                            self.not_ready = str(error)
                await asyncio.sleep(_PAUSE_SECONDS)
                await self._changed.sleep(wait)

    async def _watch(self, collection: str, name: str) -> None:
        error_log = ErrorLog(log, f"watching {name}")
        async for _ in self._client.mirror(collection, error_log, fieldSelector=f"metadata.name={name}"):
            self._changed.set()

    async def _reconcile(self) -> float:
        """Make one pass. Gives the seconds until the next is due."""
        # Read afresh and in this order, so that a replica never writes a bundle older than the one it saw.
        configuration = await self._client.find(self._configuration_path)
        secret = await self._client.find(self._secret_path)
        now = datetime.now(UTC)
        newest, previous = await self._renew(secret, now)
        if self._served not in (newest, previous):
            self._serve(newest if previous is NO_IDENTITY else previous)

        try:
            if configuration is None:
                self._absent.report(f"{self._configuration} does not exist, so no pod is sent here")
            else:
                self._absent.clear()
                await self._set_bundle(configuration, newest.ca + previous.ca)
        except HardpointError:
            self._trusted_since.clear()
            raise
        self._trusted_since = {newest: self._trusted_since.get(newest, time.monotonic())}
        seconds_until_served = SERVE_AFTER_SECONDS - self._trusted_for(newest)
        if previous is not NO_IDENTITY and seconds_until_served > 0:
            return seconds_until_served
        self._serve(newest)
        return min(_RECHECK_SECONDS, (newest.renewal - now).total_seconds())

    async def _renew(self, secret: Object | None, now: datetime) -> tuple[Identity, Identity]:
        """The newest and the previous identity, as the Secret holds them when this returns."""
        data = (secret or {}).get("data") or {}
        stored = Identity.from_secret(data), Identity.from_secret(data, _PREVIOUS)
        newest, previous = (self._if_valid(identity, now) for identity in stored)
        if newest is NO_IDENTITY or now >= newest.renewal:
            # If the Secret was emptied, the certificate in memory bridges the change.
            candidates = (newest, self._if_valid(self._served, now), previous)
            previous = next((identity for identity in candidates if identity is not NO_IDENTITY), NO_IDENTITY)
            newest = Identity.issue(self._host, now)
        elif self._trusted_for(newest) > RETIRE_AFTER_SECONDS:
            previous = NO_IDENTITY
        if (newest, previous) != stored:
            await self._store(secret, newest.to_secret() | previous.to_secret(_PREVIOUS))
            change = "dropped the previous" if newest == stored[0] else "issued a"
            log.info("%s certificate in Secret %s/%s", change, self._namespace, self._secret)
        return newest, previous

    async def _store(self, secret: Object | None, data: dict[str, str | None]) -> None:
        if secret is None:
            body = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": self._secret}}
            present = {key: value for key, value in data.items() if value}
            await self._client.create(self._secrets, {**body, "data": present})
        else:
            unchanged = {"resourceVersion": secret["metadata"]["resourceVersion"]}
            await self._client.patch(self._secret_path, {"metadata": unchanged, "data": data})

    async def _set_bundle(self, configuration: Object, bundle: bytes) -> None:
        """Set it only in webhooks that call our Service: the configuration may hold others."""
        ours = {
            index: webhook["clientConfig"]
            for index, webhook in enumerate(configuration.get("webhooks") or ())
            if self._is_our_service(webhook["clientConfig"].get("service") or {})
        }
        if not ours:
            raise HardpointError(
                f"no webhook of the configuration {self._configuration} calls the Service "
                f"{self._namespace}/{self._service}; check --namespace and --service"
            )
        encoded = base64.b64encode(bundle).decode()
        patch = [
            {"op": "add", "path": f"/webhooks/{index}/clientConfig/caBundle", "value": encoded}
            for index, client_config in ours.items()
            if client_config.get("caBundle") != encoded
        ]
        if patch:
            version = configuration["metadata"]["resourceVersion"]
            unchanged = {"op": "replace", "path": "/metadata/resourceVersion", "value": version}
            await self._client.patch(self._configuration_path, [unchanged, *patch], JSON_PATCH)
            log.info("set the caBundle of %s", self._configuration)

    def _is_our_service(self, service: Object) -> bool:
        return (service.get("namespace"), service.get("name")) == (self._namespace, self._service)

    def _if_valid(self, identity: Identity, now: datetime) -> Identity:
        return identity if identity.is_valid(self._host, now) else NO_IDENTITY

    def _trusted_for(self, identity: Identity) -> float:
        now = time.monotonic()
        return now - self._trusted_since.get(identity, now)

    def _serve(self, identity: Identity) -> None:
        self._serving.use(identity.certificate, identity.key)
        self._served = identity
