import asyncio
import base64
import contextlib
import http.client
import json
import ssl
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hardpoint._util.errors import HardpointError
from hardpoint.cli.terminal import console, text

if TYPE_CHECKING:
    from hardpoint.testing import Kubelet, SimulatedHost

NITRO = "aws.ec2.nitro/nitro_enclaves"
ENCLAVE = "sgx.intel.com/enclave"
ONLOAD = "amd.com/onload"
CONFIG = "devices: [{name: fuse, groups: [{count: 10, paths: [{path: /dev/fuse}]}]}]"


@click.command("demo")
def command() -> None:
    """Show the main job, with no root and no cluster."""
    # Not $TMPDIR, which can be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="hardpoint-", dir="/tmp") as directory:
        try:
            asyncio.run(_demo(Path(directory)))
        except TimeoutError as error:
            raise HardpointError(
                " ".join(["the demo", str(error), *getattr(error, "__notes__", ())])
            ) from error


def _heading(title: str) -> None:
    console().print(text(title, "bold"))


def _row(subject: str, outcome: str, style: str = "") -> None:
    console().print(text(f"  {subject:30}"), text(outcome, style), soft_wrap=True)


@contextlib.contextmanager
def _timed(subject: str, kubelet: "Kubelet") -> Iterator[None]:
    before, began = kubelet.allocatable(NITRO), time.perf_counter()
    yield
    milliseconds = (time.perf_counter() - began) * 1000
    _row(subject, f"allocatable {before} -> {kubelet.allocatable(NITRO)} in {milliseconds:.0f} ms")


async def _demo(directory: Path) -> None:
    from hardpoint.testing import AgentProcess, Kubelet, simulate

    host = simulate(directory / "host", "nitro", "sgx", "onload")
    host.plug("/dev/fuse")
    (directory / "config.yaml").write_text(CONFIG)
    async with (
        Kubelet(directory) as kubelet,
        AgentProcess(host, kubelet, "--config", directory / "config.yaml"),
    ):
        _heading("The real agent finds a simulated node's hardware, and tells an embedded kubelet")
        await kubelet.until(lambda: len(kubelet.devices) == 5)
        for resource in sorted(kubelet.devices):
            _row(resource, f"{kubelet.allocatable(resource)} healthy")
        await _enclaves(kubelet)
        await _faults(host, kubelet)
        await _sgx(kubelet, directory)

        _heading("A pod asks for amd.com/onload: 1")
        grant = await kubelet.admit("trader", ONLOAD)
        _row("trader", f"gets {' '.join(node.target for node in grant.nodes)}", "green")
        _row("", f"{len(grant.mounts)} libraries, LD_PRELOAD={grant.env['LD_PRELOAD']}", "green")


async def _enclaves(kubelet: "Kubelet") -> None:
    from hardpoint.testing import AdmissionError

    _heading("Five pods ask for a Nitro enclave")
    for pod in (f"enclave-{number}" for number in range(1, 6)):
        try:
            grant = await kubelet.admit(pod, NITRO)
        except AdmissionError as error:
            _row(pod, f"refused: {error}", "yellow")
        else:
            _row(pod, f"gets {grant.host_paths[0]} as {kubelet.pods[pod][NITRO][0]}", "green")


async def _faults(host: "SimulatedHost", kubelet: "Kubelet") -> None:
    _heading("Things go wrong")
    with _timed("/dev/nitro_enclaves unplugged", kubelet):
        host.remove("/dev/nitro_enclaves")
        await kubelet.until_allocatable(NITRO, 0)
    with _timed("plugged in again", kubelet):
        host.plug("/dev/nitro_enclaves")
        await kubelet.until_allocatable(NITRO, 4)
    await kubelet.stop()
    with _timed("kubelet restarted", kubelet):
        await kubelet.start()
        await kubelet.until(lambda: all(map(kubelet.allocatable, kubelet.devices)))


async def _sgx(kubelet: "Kubelet", directory: Path) -> None:
    from hardpoint.webhook.mutation import patched

    _heading("A pod asks for sgx.intel.com/epc: 10Mi, and nothing else")
    pod = {"spec": {"containers": [{"name": "app", "resources": {"limits": {"sgx.intel.com/epc": "10Mi"}}}]}}
    limits = patched(pod, await _ask_webhook(pod, directory))["spec"]["containers"][0]["resources"]["limits"]
    _row("the real webhook, over TLS", f"adds {ENCLAVE}: {limits[ENCLAVE]}")
    grant = await kubelet.admit("signer", ENCLAVE, int(limits[ENCLAVE]))
    _row("signer", f"gets {grant.host_paths[0]}", "green")


async def _ask_webhook(pod: dict[str, Any], directory: Path) -> Any:
    """The patch from a `hardpoint webhook` of our own."""
    from hardpoint.testing.agent import reserve_port
    from hardpoint.webhook.identity import Identity

    identity = Identity.issue("localhost", datetime.now(UTC))
    (directory / "tls.crt").write_bytes(identity.certificate)
    (directory / "tls.key").write_bytes(identity.key)
    reservation = reserve_port()
    port = reservation.getsockname()[1]
    flags = ["--listen", f"127.0.0.1:{port}", "--cert-dir", str(directory), "--log-level", "error"]
    webhook = await asyncio.create_subprocess_exec(sys.executable, "-m", "hardpoint", "webhook", *flags)
    request = {"uid": "demo", "operation": "CREATE", "kind": {"version": "v1", "kind": "Pod"}, "object": pod}
    review = json.dumps({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request})
    trust = ssl.create_default_context(cadata=identity.ca.decode())
    try:
        while webhook.returncode is None:
            connection = http.client.HTTPSConnection("localhost", port, timeout=30, context=trust)
            with contextlib.closing(connection), contextlib.suppress(OSError):  # It is not listening yet.
                connection.request("POST", "/mutate--v1-pod", review, {"Content-Type": "application/json"})
                return json.loads(base64.b64decode(json.load(connection.getresponse())["response"]["patch"]))
            await asyncio.sleep(0.02)
        raise HardpointError("the webhook did not start")
    finally:
        with contextlib.suppress(ProcessLookupError):
            webhook.kill()  # A graceful stop would wait for requests that will not come.
        await webhook.wait()
        reservation.close()
