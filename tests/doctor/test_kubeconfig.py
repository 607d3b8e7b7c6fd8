"""Kubeconfigs as laptops have them, against an HTTPS server on loopback."""

import asyncio
import base64
import contextlib
import json
import os
import ssl
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from hardpoint._util.errors import ConfigError
from hardpoint.clients import credentials
from hardpoint.clients.kube import ApiError, Client

NAME = "api.cluster.test"
NOWHERE = {"server": "https://127.0.0.1:1"}
PLUGIN = """
import json, os, pathlib, sys
info = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
assert info["spec"]["cluster"].keys() == {"server", "tls-server-name"}
calls = pathlib.Path(os.environ["CALLS"])
calls.write_text(calls.read_text() + "x" if calls.exists() else "x")
statuses = json.loads(sys.argv[1])
status = statuses[min(len(calls.read_text()), len(statuses)) - 1]
print(json.dumps({"apiVersion": info["apiVersion"], "kind": "ExecCredential", "status": status}))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        seen = {
            "token": self.headers.get("Authorization"),
            "certificate": bool(self.connection.getpeercert()),
        }
        if acting := [f"{key}: {value}" for key, value in self.headers.items() if "Impersonate" in key]:
            seen["as"] = acting
        self.send_response(401 if seen["token"] == "Bearer expired" else 200)
        self.end_headers()
        self.wfile.write(json.dumps(seen).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    (tmp_path / ".kube").mkdir()
    return tmp_path / ".kube"


@pytest.fixture
def cluster(home):
    """The kubeconfig's entry for it. One self-signed certificate is its own, the CA and the client's."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
        .add_extension(
            x509.SubjectAlternativeName([x509.DNSName(NAME), x509.DNSName("localhost")]), critical=False
        )
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (home / "ca.crt").write_bytes(certificate.public_bytes(pem))
    (home / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(home / "ca.crt", home / "key")
    tls.load_verify_locations(home / "ca.crt")
    tls.verify_mode = ssl.CERT_OPTIONAL
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        address = f"https://127.0.0.1:{server.server_port}"
        yield {"server": address, "certificate-authority": "ca.crt", "tls-server-name": NAME}
        server.shutdown()


def document(cluster, user):
    return {
        "current-context": "work",
        "contexts": [{"name": "work", "context": {"cluster": "c", "user": "u", "namespace": "team"}}],
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": user}],
    }


def plugin(home, version, *statuses):
    (home / "login").write_text(f"#!{sys.executable}{PLUGIN}")
    (home / "login").chmod(0o755)
    settings = {"apiVersion": f"client.authentication.k8s.io/{version}", "command": "./login"}
    env = [{"name": "CALLS", "value": str(home / "calls")}]
    settings["provideClusterInfo"] = True
    return {"exec": settings | {"args": [json.dumps(statuses)], "env": env, "interactiveMode": "Never"}}


async def ask(home, cluster, user, times=1):
    (home / "config").write_text(yaml.safe_dump(document(cluster, user)))
    async with Client.connect(None) as client:
        return (await asyncio.gather(*(client.get("/") for _ in range(times))))[-1]


IN_A_POD = """
import asyncio, pathlib, sys
from hardpoint.clients import credentials, kube

async def main(account):
    credentials.SERVICE_ACCOUNT = account
    async with kube.Client.connect(None) as client:
        for token in ("first", "rotated"):
            pathlib.Path(account, "token").write_text(token)
            print(client.namespace, (await client.get("/"))["token"])
    print(*{"lightkube", "yaml", "hardpoint.clients.kubeconfig"} & sys.modules.keys())

asyncio.run(main(sys.argv[1]))
"""


def test_a_pod_needs_only_its_token_and_ca_and_loads_no_kubeconfig_code(home, cluster, monkeypatch):
    (home / "namespace").write_text("hardpoint")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "localhost")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", cluster["server"].rpartition(":")[2])
    said = subprocess.check_output([sys.executable, "-c", IN_A_POD, home], text=True)
    assert said.splitlines() == ["hardpoint Bearer first", "hardpoint Bearer rotated", ""]


def test_a_pod_with_no_service_account_has_no_cluster(home, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "localhost")
    monkeypatch.setattr(credentials, "SERVICE_ACCOUNT", str(home))
    with pytest.raises(credentials.NoClusterError, match="pass --kubeconfig"):
        Client.connect(None)


async def test_a_token_file_that_has_gone_is_named(home, cluster):
    with pytest.raises(ApiError, match=r"cannot read the token in .*/gone"):
        await ask(home, cluster, {"tokenFile": "gone"})


async def test_an_auth_providers_token_is_used(home, cluster):
    user = {"auth-provider": {"name": "oidc", "config": {"id-token": "t"}}}
    assert (await ask(home, cluster, user))["token"] == "Bearer t"


async def test_the_default_file_as_windows_saves_it(home, cluster):
    text = yaml.safe_dump(document(cluster, {"token": "t"}))
    (home / "config").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    async with Client.connect(None) as client:
        assert (client.namespace, (await client.get("/"))["token"]) == ("team", "Bearer t")


async def test_several_files_merge_and_the_first_wins(home, cluster, tmp_path, monkeypatch):
    first = {
        "current-context": "work",
        "clusters": None,
        "users": [{"name": "u", "user": {"tokenFile": "token"}}],
    }
    second = document(cluster, {"token": "shadowed"}) | {"current-context": "other"}
    second["contexts"].append({"name": "other", "context": {"cluster": "c"}})
    (tmp_path / "first").write_text(json.dumps(first))
    (tmp_path / "token").write_text("first\n")
    (tmp_path / "empty").touch()
    (home / "second").write_text(json.dumps(second))
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/absent::{tmp_path}/empty:{tmp_path}/first:~/.kube/second")
    for context, token in ((None, "Bearer first"), ("other", None)):
        async with Client.connect(None, context) as client:
            assert (await client.get("/"))["token"] == token


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
async def test_a_plugin_runs_once_and_again_when_its_token_expires(home, cluster, version):
    user = plugin(home, version, {"token": "expired"}, {"token": "fresh"})
    assert (await ask(home, cluster, user, times=4))["token"] == "Bearer fresh"
    assert (home / "calls").read_text() == "xx"


async def test_client_certificates_from_the_file_and_from_a_plugin(home, cluster):
    certificate, key = (home / "ca.crt").read_text(), (home / "key").read_text()
    inline = {"client-certificate-data": base64.b64encode(certificate.encode()).decode(), "client-key": "key"}
    for user in (inline, plugin(home, "v1", {"clientCertificateData": certificate, "clientKeyData": key})):
        assert await ask(home, cluster, user) == {"token": None, "certificate": True}


async def test_impersonation_is_passed_on(home, cluster):
    user = {"as": "jo", "as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"a.b/c": ["d"]}}
    assert (await ask(home, cluster, user))["as"] == [
        f"Impersonate-{each}" for each in ("User: jo", "Uid: 7", "Group: a", "Group: b", "Extra-a.b%2Fc: d")
    ]


@pytest.fixture
async def socks(cluster):
    """A SOCKS5 proxy that leads every name to the test's server. Its URL, and the names asked for."""
    names = []

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(4096):
                writer.write(data)

    async def serve(reader, writer):
        await reader.read(100)
        writer.write(b"\5\0")
        names.append((await reader.read(300))[5:-2].decode())
        writer.write(b"\5\0\0\1" + bytes(6))
        far = await asyncio.open_connection("127.0.0.1", cluster["server"].rpartition(":")[2])
        await asyncio.gather(copy(reader, far[1]), copy(far[0], writer))

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"socks5://127.0.0.1:{server.sockets[0].getsockname()[1]}", names


async def test_a_socks_proxy_is_used_but_the_environments_not_for_loopback(home, cluster, socks, monkeypatch):
    proxy, names = socks
    far = cluster | {"server": f"https://{NAME}"}
    assert (await ask(home, far | {"proxy-url": proxy}, {"token": "t"}))["token"] == "Bearer t"
    monkeypatch.setenv("HTTPS_PROXY", proxy)
    for each in (far, cluster, cluster | {"server": cluster["server"].replace("127.0.0.1", "localhost")}):
        assert (await ask(home, each, {"token": "t"}))["token"] == "Bearer t"
    assert names == [NAME, NAME]


async def test_a_server_with_another_name_is_not_trusted(home, cluster):
    with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
        await ask(home, cluster | {"tls-server-name": "other.test"}, {"token": "t"})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"command": "no-such-plugin", "installHint": "Install\nthe plugin"},
            "cannot be run.*Install the plugin",
        ),
        ({"command": "false"}, "exit status 1"),
        ({"command": "true"}, "printed no ExecCredential"),
    ],
)
async def test_a_broken_plugin_is_named(home, cluster, settings, words):
    with pytest.raises(ApiError, match=words):
        await ask(home, cluster, {"exec": plugin(home, "v1")["exec"] | settings})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no context is chosen"),
        ("a: [", "not valid YAML"),
        ("[1]", "not a usable kubeconfig"),
        ("[" * 100, "nested deeper"),
        ("current-context: gone\ncontexts: [{name: here}]", "no context 'gone'; it has here"),
        (json.dumps(document({}, {})), "needs a server"),
        (
            json.dumps(document({"server": "https://127.0.0.1:1", "certificate-authority": "gone"}, {})),
            "No such file",
        ),
        (json.dumps(document({"server": "https://127.0.0.1:port"}, {})), "Invalid port"),
        (json.dumps(document(NOWHERE, {"as-groups": ["a"]})), "need `as`"),
        (json.dumps(document(NOWHERE, {"as": "a\r\nb"})), "control character"),
        (json.dumps(document(NOWHERE, {"as": "a", "as-groups": "b"})), "as-groups"),
        (json.dumps(document(NOWHERE | {"proxy-url": "socks4://127.0.0.1:1"}, {})), "proxy-url"),
    ],
)
def test_a_bad_file_gets_a_message(home, content, words):
    (home / "config").write_text(content)
    with pytest.raises(ConfigError, match=words):
        Client.connect(None)
