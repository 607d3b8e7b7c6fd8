"""How to reach an API server. A pod needs only its service account's token and CA."""

import os
import ssl
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple

import httpx2

from hardpoint._util.errors import ConfigError, HardpointError

SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


class NoClusterError(ConfigError):
    """There is neither a kubeconfig nor a service account."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"no access to a cluster: {cause}; pass --kubeconfig FILE")


class CredentialError(HardpointError):
    """No token or certificate could be had for a request."""


class Access(NamedTuple):
    server: str
    namespace: str
    tls: ssl.SSLContext
    auth: httpx2.Auth | None
    proxy: str | None = None
    tls_name: str | None = None
    headers: Sequence[tuple[bytes, bytes]] = ()


class TokenFile(httpx2.Auth):
    """Reads the file for each request, since the kubelet replaces the token before it expires."""

    def __init__(self, path: str) -> None:
        self._path = path

    def auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response, None]:
        try:
            token = Path(self._path).read_text(errors="replace").strip()
        except OSError as error:
            raise CredentialError(f"cannot read the token in {self._path}: {error.strerror}") from error
        request.headers["Authorization"] = f"Bearer {token}"
        yield request


def service_account_access() -> Access:
    """For a process that has KUBERNETES_SERVICE_HOST in its environment. Raises NoClusterError."""
    host = os.environ["KUBERNETES_SERVICE_HOST"]
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    try:
        namespace = Path(SERVICE_ACCOUNT, "namespace").read_text().strip()
        tls = ssl.create_default_context(cafile=f"{SERVICE_ACCOUNT}/ca.crt")
    except OSError as error:
        raise NoClusterError(f"the service account in {SERVICE_ACCOUNT} cannot be read ({error})") from error
    return Access(server, namespace, tls, TokenFile(f"{SERVICE_ACCOUNT}/token"))
