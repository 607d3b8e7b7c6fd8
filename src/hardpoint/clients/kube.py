"""The one client of the API server. Objects are plain dicts.

Dicts keep fields that this release does not know, and spare the memory of generated models.
"""

import asyncio
import contextlib
import os
import random
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx2
import msgspec

from hardpoint._util.aio import Backoff
from hardpoint._util.errors import ConfigError, HardpointError
from hardpoint._util.logs import ErrorLog
from hardpoint.clients.credentials import Access, CredentialError, NoClusterError, service_account_access
from hardpoint.linux.addresses import is_loopback

Object = dict[str, Any]

MERGE_PATCH = "application/merge-patch+json"
JSON_PATCH = "application/json-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"
_TIMEOUT = 15
_PAGE = 500
_SHORTEST_WATCH_SECONDS = 5  # a watch that ends sooner was cut by something on the way
_LONGEST_BACKOFF_SECONDS = 60


class ApiError(HardpointError):
    """The API server refused (`status` is its HTTP code) or did not answer (`status` is 0)."""

    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


def url(template: str, *names: str) -> str:
    """Fill each `{}` of an API path with an escaped name."""
    return template.format(*(quote(name, safe="") for name in names))


def _find_access(kubeconfig: str | Path | None, context: str | None) -> Access:
    listed = os.environ.get("KUBECONFIG") or "~/.kube/config"
    if kubeconfig:
        paths = [os.path.expanduser(kubeconfig)]
    else:
        candidates = [os.path.expanduser(path) for path in listed.split(os.pathsep)]
        paths = [path for path in candidates if os.path.exists(path)]
    if paths:
        from hardpoint.clients.kubeconfig import kubeconfig_access

        return kubeconfig_access(paths, context)
    if "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise NoClusterError(f"{listed} does not exist")
    return service_account_access()


class Client:
    def __init__(self, access: Access) -> None:
        # From Python 3.13 on, this flag refuses the CAs of older clusters, which kubectl accepts.
        access.tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self.namespace = access.namespace
        self._extensions = {"sni_hostname": access.tls_name} if access.tls_name else None
        self._http = httpx2.AsyncClient(
            base_url=access.server,
            verify=access.tls,
            auth=access.auth,
            proxy=access.proxy,
            trust_env=not is_loopback(httpx2.URL(access.server).host),  # as kubectl treats HTTPS_PROXY
            timeout=_TIMEOUT,
            headers=[(b"User-Agent", b"hardpoint"), *access.headers],
        )
        self.host = self._http.base_url.host

    @classmethod
    def connect(cls, kubeconfig: str | Path | None, context: str | None = None) -> Self:
        """With this kubeconfig; else $KUBECONFIG or ~/.kube/config; else the pod's service account."""
        access = _find_access(kubeconfig, context)
        try:
            return cls(access)
        except (ValueError, TypeError, httpx2.InvalidURL) as error:
            proxy = "its proxy-url" if access.proxy else "the proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY"
            raise ConfigError(f"cannot use the kubeconfig's server, or {proxy}: {error}") from error

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def get(self, path: str, headers: Mapping[str, str] | None = None, /, **params: str) -> Object:
        return await self._send("GET", path, params=params, headers=headers)

    async def find(self, path: str) -> Object | None:
        """Like `get`, with None for an object that does not exist."""
        try:
            return await self.get(path)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def list_all(
        self, path: str, keep: Callable[[Object], object] | None = None, /, **params: str
    ) -> list[Object]:
        """`keep` sifts each page as it comes, so that a large cluster's pods are never all in memory."""
        items: list[Object] = []
        query = {"limit": str(_PAGE), **params}
        while True:
            page = await self.get(path, **query)
            items += filter(keep, page["items"] or [])
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                return items

    async def create(self, path: str, body: Object, **params: str) -> Object:
        return await self._send("POST", path, body, params=params)

    async def replace(self, path: str, body: Object) -> Object:
        return await self._send("PUT", path, body)

    async def patch(self, path: str, body: object, content_type: str = MERGE_PATCH, **params: str) -> Object:
        return await self._send("PATCH", path, body, content_type, params)

    async def delete(self, path: str, uid: str = "") -> None:
        """An object that is already gone is a success. With `uid`, a namesake is spared, with status 409."""
        try:
            await self._send("DELETE", path, {"preconditions": {"uid": uid}} if uid else None)
        except ApiError as error:
            if error.status != 404:
                raise

    async def mirror(self, path: str, error_log: ErrorLog, **params: str) -> AsyncIterator[dict[str, Object]]:
        """The collection by name: once listed, then after every change. Retries for ever, with backoff."""
        backoff = Backoff(0.5, _LONGEST_BACKOFF_SECONDS)
        while True:
            began = time.monotonic()
            try:
                async with contextlib.aclosing(
                    self._list_and_watch(path, params, error_log, backoff)
                ) as states:
                    async for objects in states:
                        yield objects
            except ApiError as error:
                # Status 410 says that our version is too old, which is routine.
                if error.status != 410:
                    error_log.report(error)
                if time.monotonic() - began > _LONGEST_BACKOFF_SECONDS:
                    backoff.reset()
                await asyncio.sleep(error.retry_after + backoff.next())

    async def _list_and_watch(
        self, path: str, params: Mapping[str, str], error_log: ErrorLog, backoff: Backoff
    ) -> AsyncGenerator[dict[str, Object], None]:
        """Ends only by an ApiError."""
        # Version 0 is served from the API server's cache, which spares etcd a fleet's relists.
        listed = await self.get(path, resourceVersion="0", **params)
        objects = {item["metadata"]["name"]: item for item in listed["items"] or []}
        yield dict(objects)
        version = listed["metadata"]["resourceVersion"]
        while True:
            opened = time.monotonic()
            async for kind, item in self._watch(path, version, params, error_log):
                version = item["metadata"]["resourceVersion"]
                if kind == "BOOKMARK":
                    continue
                if kind == "DELETED":
                    objects.pop(item["metadata"]["name"], None)
                else:
                    objects[item["metadata"]["name"]] = item
                yield dict(objects)
            if time.monotonic() - opened < _SHORTEST_WATCH_SECONDS:
                await asyncio.sleep(backoff.next())

    async def _watch(
        self, path: str, version: str, params: Mapping[str, str], error_log: ErrorLog
    ) -> AsyncIterator[tuple[str, Object]]:
        seconds = random.randint(300, 600)
        query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        query |= {"resourceVersion": version, **params}
        timeout = httpx2.Timeout(_TIMEOUT, read=seconds + _TIMEOUT)
        with _as_api_errors():
            async with self._http.stream(
                "GET", path, params=query, timeout=timeout, extensions=self._extensions
            ) as response:
                if not response.is_success:
                    await response.aread()
                    raise _refusal(response)
                error_log.clear()
                async for line in _lines(response):
                    event = msgspec.json.decode(line, type=_WatchEvent)
                    if event.type == "ERROR":
                        raise ApiError(
                            event.object.get("code", 500), event.object.get("message", "watch failed")
                        )
                    yield event.type, event.object

    async def _send(
        self,
        method: str,
        path: str,
        body: object = None,
        content_type: str = "application/json",
        params: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Object:
        content = None if body is None else msgspec.json.encode(body)
        with _as_api_errors():
            response = await self._http.request(
                method,
                path,
                params=params,
                content=content,
                headers={"Content-Type": content_type, **(headers or {})},
                extensions=self._extensions,
            )
            if not response.is_success:
                raise _refusal(response)
            return msgspec.json.decode(response.content, type=Object)


class _WatchEvent(msgspec.Struct):
    type: str
    object: Object


async def _lines(response: httpx2.Response) -> AsyncIterator[bytearray]:
    """httpx2 would also end a line at U+0085, which the API server does not escape in a string."""
    pending = bytearray()
    async for chunk in response.aiter_bytes():
        pending += chunk
        if b"\n" in chunk:
            *lines, pending = pending.split(b"\n")
            for line in lines:
                yield line
    if pending:
        yield pending


@contextlib.contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        yield
    except CredentialError as error:
        raise ApiError(0, str(error)) from error
    except (httpx2.HTTPError, OSError) as error:
        raise ApiError(0, f"the API server does not answer ({str(error) or type(error).__name__})") from error
    except msgspec.DecodeError as error:
        raise ApiError(0, "the API server's answer is not the JSON expected") from error


def _refusal(response: httpx2.Response) -> ApiError:
    try:
        message = msgspec.json.decode(response.content, type=Object).get("message")
    except msgspec.DecodeError:
        message = None
    wait = response.headers.get("Retry-After", "")
    return ApiError(
        response.status_code,
        f"the API server answered {response.status_code}: {message or response.reason_phrase}",
        min(int(wait), 300) if wait.isdecimal() else 0,
    )
