"""Kubeconfig files. Only a process that has one loads this module.

lightkube has the format, TLS, and the static kinds of credentials. This adds what it lacks and kubectl has:
merging several files, `proxy-url`, `tls-server-name`, impersonation, and `exec` plugins of version v1.
"""

import asyncio
import os
import ssl
import sys
import tempfile
from collections.abc import AsyncGenerator, Sequence
from typing import Any
from urllib.parse import quote

import httpx2
import msgspec
import yaml
from lightkube.config import client_adapter, models

from hardpoint._util.documents import check_limits, json_as_yaml, read_limited, yaml_errors
from hardpoint._util.errors import ConfigError
from hardpoint.clients.credentials import Access, CredentialError, TokenFile

_MAX_BYTES = 16 * 2**20
_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class _Cluster(models.Cluster):
    proxy_url: str | None = msgspec.field(default=None, name="proxy-url")
    tls_server_name: str | None = msgspec.field(default=None, name="tls-server-name")


class _Exec(models.UserExec):
    interactive_mode: str | None = msgspec.field(default=None, name="interactiveMode")
    provide_cluster_info: bool = msgspec.field(default=False, name="provideClusterInfo")


class _User(models.User):
    exec: _Exec | None = None
    as_user: str = msgspec.field(default="", name="as")
    as_uid: str = msgspec.field(default="", name="as-uid")
    as_groups: list[str] = msgspec.field(default=[], name="as-groups")
    as_user_extra: dict[str, list[str]] = msgspec.field(default={}, name="as-user-extra")


class _Named(msgspec.Struct):
    """An item of a file's lists. Only the ones in use are looked at further."""

    name: str | int | float
    cluster: dict[str, Any] | None = None
    user: dict[str, Any] | None = None
    context: dict[str, Any] | None = None


class _File(msgspec.Struct, rename="kebab"):
    current_context: str | int | float | None = None
    clusters: list[_Named] | None = None
    users: list[_Named] | None = None
    contexts: list[_Named] | None = None


def kubeconfig_access(paths: Sequence[str], context_name: str | None) -> Access:
    """For the named context, or else the current one. Raises ConfigError."""
    try:
        merged = _MergedFiles(paths)
        context = merged.look_up("context", context_name or merged.current_context)
        cluster_fields = merged.look_up("cluster", context.get("cluster"))
        user_fields = merged.look_up("user", context["user"]) if "user" in context else {}
        if not str(cluster_fields.get("server")).startswith(("https://", "http://")):
            raise ValueError(f"cluster {context['cluster']!r} needs a server that starts with https://")
        cluster = msgspec.convert(cluster_fields, _Cluster)
        user = msgspec.convert(user_fields, _User)
        tls = client_adapter.verify_cluster(cluster, user, abs_file=lambda path: path)
        return Access(
            cluster.server,
            str(context.get("namespace", "default")),
            tls,
            _auth(user, cluster, tls),
            cluster.proxy_url,
            cluster.tls_server_name,
            _impersonation_headers(user),
        )
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"{os.pathsep.join(paths)}: not a usable kubeconfig: {error}") from error


class _MergedFiles:
    """The first file to set a name, or the current context, wins."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.current_context = ""
        self._by_kind: dict[str, dict[str, dict[str, Any]]] = {"cluster": {}, "user": {}, "context": {}}
        for path in paths:
            file = _read(path)
            self.current_context = self.current_context or str(file.current_context or "")
            for kind, by_name in self._by_kind.items():
                for item in getattr(file, f"{kind}s") or ():
                    fields = getattr(item, kind) or {}
                    by_name.setdefault(str(item.name), _with_absolute_paths(fields, path))

    def look_up(self, kind: str, name: object) -> dict[str, Any]:
        by_name = self._by_kind[kind]
        if str(name) not in by_name:
            problem = f"there is no {kind} {str(name)!r}" if name else f"no {kind} is chosen"
            raise ValueError(f"{problem}; it has {', '.join(sorted(by_name)) or 'none'}")
        return by_name[str(name)]


def _read(path: str) -> _File:
    try:
        with open(path, "rb") as stream:
            content = json_as_yaml(read_limited(stream, path, _MAX_BYTES))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}; name a readable kubeconfig") from error
    check_limits(content, path)
    with yaml_errors(path):
        return msgspec.convert(yaml.load(content, yaml.CSafeLoader) or {}, _File)


def _with_absolute_paths(fields: dict[str, Any], path: str) -> dict[str, Any]:
    """Relative paths start at the file that holds them. Empty fields are dropped."""
    directory = os.path.dirname(os.path.abspath(path))
    fields = {key: value for key, value in fields.items() if value not in ("", None)}
    for key in fields.keys() & _PATH_KEYS:
        fields[key] = os.path.join(directory, fields[key])
    plugin = fields.get("exec")
    if isinstance(plugin, dict) and os.sep in str(plugin.get("command")):
        fields["exec"] = plugin | {"command": os.path.join(directory, plugin["command"])}
    return fields


def _auth(user: _User, cluster: _Cluster, tls: ssl.SSLContext) -> httpx2.Auth | None:
    if user.token_file:
        return TokenFile(user.token_file)
    if user.auth_provider:
        # kubectl refreshes this token in the file.
        settings = msgspec.convert(user.auth_provider.get("config"), dict[str, str])
        if "id-token" not in settings:
            raise ValueError("its auth-provider has no id-token; log in with kubectl first")
        return client_adapter.BearerAuth(settings["id-token"])
    if user.exec and not user.token:
        return _ExecAuth(user.exec, cluster, tls)
    return client_adapter.user_auth(user)


def _impersonation_headers(user: _User) -> list[tuple[bytes, bytes]]:
    pairs = [("User", user.as_user), ("Uid", user.as_uid)]
    pairs += [("Group", group) for group in user.as_groups]
    for key, values in user.as_user_extra.items():
        pairs += [(f"Extra-{quote(key, safe='')}", value) for value in values]
    pairs = [(name, value) for name, value in pairs if value]
    if pairs and not user.as_user:
        raise ValueError("as-uid, as-groups and as-user-extra need `as`, the user to act as")
    if not all(value.isprintable() for _, value in pairs):
        raise ValueError("`as`, or a key that goes with it, holds a control character")
    return [(f"Impersonate-{name}".encode(), value.strip().encode()) for name, value in pairs]


class _Status(msgspec.Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""


class _ExecCredential(msgspec.Struct):
    status: _Status


class _ExecAuth(httpx2.Auth):
    """Runs a plugin, such as `aws eks get-token`, at the first request and when the server refuses its token.

    lightkube's refuses version v1, sets no KUBERNETES_EXEC_INFO, takes no certificate, and hides a prompt to
    log in.
    """

    def __init__(self, plugin: _Exec, cluster: _Cluster, tls: ssl.SSLContext) -> None:
        self._plugin = plugin
        self._cluster = cluster
        self._tls = tls
        self._status: _Status | None = None
        # A plugin may open a browser, so requests that come together share one run.
        self._running = asyncio.Lock()

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        refused = None
        for _ in range(2):
            status = await self._status_other_than(refused)
            if status.token:
                request.headers["Authorization"] = f"Bearer {status.token}"
            response = yield request
            if response.status_code != 401:
                return
            refused = status

    async def _status_other_than(self, refused: _Status | None) -> _Status:
        async with self._running:
            if self._status is None or self._status is refused:
                self._status = await self._run()
                self._load_certificate(self._status)
            return self._status

    async def _run(self) -> _Status:
        plugin = self._plugin
        subject = f"the kubeconfig's credential plugin {plugin.command}"
        interactive = plugin.interactive_mode != "Never" and sys.stdin is not None and sys.stdin.isatty()
        try:
            process = await asyncio.create_subprocess_exec(
                plugin.command,
                *plugin.args or (),
                env=self._environment(interactive),
                stdin=None if interactive else asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
            )
        except OSError as error:
            hint = " ".join((plugin.installHint or "install it").split())
            raise CredentialError(f"{subject} cannot be run: {error.strerror}; {hint}") from error
        output, _ = await process.communicate()
        if process.returncode:
            raise CredentialError(f"{subject} failed with exit status {process.returncode}")
        try:
            return msgspec.json.decode(output, type=_ExecCredential).status
        except msgspec.DecodeError as error:
            raise CredentialError(f"{subject} printed no ExecCredential: {error}") from error

    def _environment(self, interactive: bool) -> dict[str, str]:
        spec: dict[str, Any] = {"interactive": interactive}
        if self._plugin.provide_cluster_info:
            spec["cluster"] = msgspec.structs.replace(self._cluster, certificate_auth=None)
        request = {"apiVersion": self._plugin.apiVersion, "kind": "ExecCredential", "spec": spec}
        variables = {variable.name: variable.value for variable in self._plugin.env or ()}
        return os.environ | variables | {"KUBERNETES_EXEC_INFO": msgspec.json.encode(request).decode()}

    def _load_certificate(self, status: _Status) -> None:
        if not status.client_certificate_data:
            return
        # The ssl module loads a certificate only from a file.
        with tempfile.NamedTemporaryFile("w") as pair:
            print(status.client_certificate_data, status.client_key_data, sep="\n", file=pair, flush=True)
            self._tls.load_cert_chain(pair.name)
