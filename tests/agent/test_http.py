import asyncio
import os
import socket

import pytest

from hardpoint.agent import http, page_access
from hardpoint.clients.kube import Client
from hardpoint.controllers.node.mirror import NodeMirror
from tests.fake_api import NODE, NODES, FakeApi
from tests.support import eventually, free_port, http_get


@pytest.mark.parametrize("error", [KeyError, SystemExit])
@pytest.mark.parametrize("path", ["/metrics", "/readyz"])
async def test_a_page_that_raises_is_a_500_and_is_logged_once(path, error, caplog):
    def broken():
        raise error

    port = free_port()
    with http.serving(f"127.0.0.1:{port}", broken, {"/metrics": broken}):
        answers = [await asyncio.to_thread(http_get, port, each) for each in (path, path, "/healthz")]
    assert [status for status, _ in answers] == [500, 500, 200]
    (record,) = caplog.records
    assert path in record.message and "in broken" in record.message


async def test_endless_headers_are_cut_off():
    def ask():
        with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
            connection.sendall(b"GET /healthz HTTP/1.1\r\n" + (b"Padding: ".ljust(34_000) + b"\r\n") * 2)
            return connection.recv(100)

    port = free_port()
    with http.serving(f"127.0.0.1:{port}", list):
        assert (await asyncio.to_thread(ask)).startswith(b"HTTP/1.0 431")


PAGES = {"/report": lambda: (200, b"secret"), "/metrics": lambda: (200, b"open")}


class Stranger:
    """A connection from another machine."""

    def getpeername(self):
        return "192.0.2.7", 40000

    def getsockname(self):
        return "192.0.2.1", 8080


@pytest.mark.parametrize("listen", ["127.0.0.1", ""])
async def test_over_loopback_only_root_and_the_agents_own_user_need_no_key(listen, monkeypatch):
    async def statuses():
        paths = "/report", "/metrics", "/healthz", "/readyz"
        return [(await asyncio.to_thread(http_get, port, path))[0] for path in paths]

    port = free_port()
    with http.serving(f"{listen}:{port}", list, PAGES):
        assert await statuses() == [200] * 4
        monkeypatch.setattr(page_access, "_socket_owner", lambda *_: os.geteuid() + 1337)
        assert await statuses() == [403, 200, 200, 200]


async def test_a_stranger_needs_the_nodes_key_and_deleting_it_makes_a_new_one(tmp_path):
    def key():
        return api.objects(NODES)[NODE]["metadata"].get("annotations", {}).get(page_access.KEY_ANNOTATION, "")

    access = page_access.PageAccess()
    assert not any(access.admits(Stranger(), keys) for keys in ("", " ", "guess"))
    with FakeApi(tmp_path) as api:
        async with Client.connect(api.kubeconfig) as client, asyncio.TaskGroup() as group:
            mirror = NodeMirror(client, NODE)
            tasks = [
                group.create_task(mirror.watch()),
                group.create_task(access.follow_node(mirror, ":8080")),
            ]
            first = await eventually(key)
            await eventually(lambda: access.admits(Stranger(), f"other {first}"))
            assert not any(access.admits(Stranger(), keys) for keys in ("", first[:-1], "\xe9"))
            api.put(NODES, {"metadata": {"name": NODE}, "spec": {}, "status": {}})
            await eventually(lambda: access.admits(Stranger(), key()))
            assert not access.admits(Stranger(), first)
            for task in tasks:
                task.cancel()
        assert api.count("PATCH") == 2
