"""Input past each limit of docs/reference.md is refused by the real program, under memory and CPU caps."""

import contextlib
import json
import resource
import socket
import subprocess

import pytest

from hardpoint.testing import simulate
from tests.soak.support import WIDGET, WIDGETS
from tests.support import HARDPOINT, clean_environment, eventually, http_get, metric, reported, warns
from tests.webhook.pods import container, pod, review
from tests.webhook.test_server import PATH, running

MIB = 2**20
CAPS = {resource.RLIMIT_DATA: 192 * MIB, resource.RLIMIT_CPU: 20}


def cap(process):
    for kind, limit in CAPS.items():
        resource.prlimit(process.pid, kind, (limit, limit))


def run_capped(*args):
    """Exit status and stderr."""
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*HARDPOINT, *args], env=clean_environment(), **pipes) as process:
        cap(process)
        errors = process.communicate()[1]
    return process.returncode, errors


def devices(entries, count=1, path="/dev/a"):
    group = f"{{count: {count}, paths: [{{path: '{path}'}}]}}"
    return "devices:\n" + "".join(f"- {{name: d{number}, groups: [{group}]}}\n" for number in range(entries))


def aliases(layers, around):
    return "a0: &a0 [x]\n" + "".join(
        f"a{n + 1}: &a{n + 1} {around.format(f'*a{n}')}\n" for n in range(layers)
    )


# The text is made late, and None stands for an endless file.
YAML = {
    "nesting": (lambda: "a: " + "[" * 500_000, "limit of 64 levels"),
    "nesting through aliases": (lambda: aliases(40, "[" * 50 + "{0}" + "]" * 50), "limit of 64 levels"),
    "aliases": (lambda: aliases(40, "[{0}, {0}, {0}]"), "each use of an alias"),
    "aliases to text": (lambda: f"a: &a {'x' * 500_000}\nb: [{'*a,' * 100_000}]", "each use of an alias"),
}
CONFIGS = YAML | {
    "size": (None, "limit of 1 MiB"),
    "values": (lambda: f"a: [{'a,' * 490_000}]", "limit of 50,000 values"),
    "entries": (lambda: devices(257), "limit of 256 entries"),
    "count": (lambda: devices(1, 10**12), "<= 50000"),
    "all counts": (lambda: devices(4, 50_000), "limit of 50,000,"),
    "path depth": (lambda: devices(1, path="/a" * 65), "limit of 64 directories"),
    "glob length": (lambda: devices(1, path="/" + "*a" * 400_000), "limit of 1,024 characters"),
}
MANIFESTS = {name: YAML[name] for name in ("nesting", "aliases")} | {
    "size": (None, "limit of 16 MiB"),
    "JSON nesting": (lambda: "[" * 100_000, "limit of 64 levels"),
    "JSON values": (lambda: f'{{"kind": "A", "a": [{"[]," * 5_000_000}1]}}', "limit of 500,000 values"),
}


@pytest.mark.parametrize(
    ("command", "text", "words"),
    [
        pytest.param(command, *case, id=f"{command}: {name}")
        for command, cases in (("check", CONFIGS), ("mutate", MANIFESTS))
        for name, case in cases.items()
    ],
)
def test_a_file_past_a_limit(tmp_path, command, text, words):
    if text:
        (tmp_path / "file").write_text(text())
    status, errors = run_capped(command, tmp_path / "file" if text else "/dev/zero")
    assert (status, errors.count("\n"), words in errors) == (2, 1, True), errors[-1000:]


async def test_a_running_agent_keeps_its_config_when_the_new_one_is_past_a_limit(
    kubelet, start_agent, widgets, tmp_path
):
    agent = await start_agent(config=WIDGETS)
    cap(agent.process)
    await kubelet.until_allocatable(WIDGET, 4)
    for refused, (text, words) in enumerate(CONFIGS.values(), 1):
        (tmp_path / "new").write_text(text() if text else " " * 4 * MIB)
        (tmp_path / "new").rename(tmp_path / "config.yaml")
        await eventually(
            lambda n=refused: metric(agent.port, "hardpoint_config_reloads_total", result="failure") == n
        )
        await eventually(lambda words=words: words in reported(agent.port, "configRefusal"))
    assert (widgets.are_advertised(), kubelet.registrations) == (True, [WIDGET])


@pytest.mark.parametrize(
    ("path", "count", "words"),
    [("/dev/a*", 50_000, "4 MiB, or 100,000 devices"), ("/loops" + "/*" * 30, 1, "limit of 100,000 paths")],
    ids=["devices", "glob"],
)
async def test_a_resource_past_a_limit_is_refused_alone(host, kubelet, start_agent, path, count, words):
    simulate(host.root, "nitro")
    for number in range(500):
        host.plug(f"/dev/a{number}")
        host.link(f"/loops/{number}", "/loops")
    agent = await start_agent("--scan-timeout", "100", config=devices(1, count, path))
    cap(agent.process)
    await eventually(lambda: warns(agent.port, words) or agent.process.poll(), timeout=100)
    await kubelet.until_allocatable("aws.ec2.nitro/nitro_enclaves", 4)
    assert (agent.process.poll(), len(kubelet.registrations)) == (None, 1)


async def test_idle_connections_make_room_for_a_probe(kubelet, start_agent, widgets):
    agent = await start_agent(config=WIDGETS)
    await kubelet.until_allocatable(WIDGET, 4)
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(("127.0.0.1", agent.port))) for _ in range(100)]
        assert http_get(agent.port, "/healthz")[0] == 200
        for connection in idle:
            connection.setblocking(False)
        assert [connection.recv(1) for connection in idle[:37]] == [b""] * 37
        with pytest.raises(BlockingIOError):
            idle[-1].recv(1)


def with_field(field):
    return review({**pod(), "future": "FIELD"}).replace(b'"FIELD"', field)


def test_a_review_past_a_limit(tmp_path):
    bodies = [
        ((b" " * MIB for _ in range(200)), 413, "limit of 8 MiB"),  # in chunks, with no length to go by
        (with_field(b"[" * 100_000 + b"]" * 100_000), 400, "limit of 256 levels"),
        (with_field(b"[" + b"{}," * 2_500_000 + b"1]"), 400, "limit of 200,000 objects"),
        (review(pod(*[container()] * 1001)), 400, "<= 1000"),
    ]
    with running(tmp_path) as webhook:
        cap(webhook.process)
        for body, expected, words in bodies:
            status, text = webhook.request(PATH, body)
            assert (status, words in text) == (expected, True), text
        assert json.loads(webhook.request()[1])["response"]["allowed"]
