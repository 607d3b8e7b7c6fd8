"""The metrics that a real agent and a real webhook serve, for the reference."""

import asyncio
import http.client
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from hardpoint.testing import AgentProcess, Kubelet, simulate
from hardpoint.testing.agent import reserve_port
from hardpoint.webhook.identity import Identity

# Prometheus's format shows labels only on samples, and an idle agent has none of these metrics.
LABELS_WITHOUT_SAMPLES = {
    "hardpoint_device_held": ("resource", "device", "api", "namespace", "pod", "container"),
    "hardpoint_held_device_fault": ("resource", "device", "namespace", "pod", "container", "fault"),
    "hardpoint_observed_differences": ("resource",),
    "hardpoint_yielded": ("resource",),
}


class Metric(NamedTuple):
    name: str
    labels: list[str]
    meaning: str


def get(port: int, path: str) -> str | None:
    """The body of a good answer from loopback."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.read().decode() if response.status == 200 else None
    except ConnectionError:
        return None
    finally:
        connection.close()


def scrape_when_ready(port: int) -> str:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        text = get(port, "/readyz") and get(port, "/metrics")
        if text:
            return text
        time.sleep(0.05)
    raise TimeoutError(f"port {port} served no metrics")


async def scrape_agent(directory: Path) -> str:
    host = simulate(directory / "host")
    host.plug("/dev/fuse")
    host.write("/config.yaml", "devices: [{preset: fuse, count: 1}]")
    flags = ("--config", host.path("/config.yaml"))
    async with Kubelet(directory) as kubelet, AgentProcess(host, kubelet, *flags) as agent:
        await kubelet.until_allocatable("devic.es/fuse", 1)
        return await asyncio.to_thread(scrape_when_ready, agent.port)


def scrape_webhook(directory: Path) -> str:
    identity = Identity.issue("localhost", datetime.now(UTC))
    (directory / "tls.crt").write_bytes(identity.certificate)
    (directory / "tls.key").write_bytes(identity.key)
    with reserve_port() as tls, reserve_port() as plain:
        port = plain.getsockname()[1]
        addresses = (f"--listen=127.0.0.1:{tls.getsockname()[1]}", f"--metrics-listen=127.0.0.1:{port}")
        flags = (f"--cert-dir={directory}", "--log-level=error", *addresses)
        with subprocess.Popen([sys.executable, "-m", "hardpoint", "webhook", *flags]) as process:
            try:
                return scrape_when_ready(port)
            finally:
                process.kill()


def served_metrics() -> list[Metric]:
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # A socket's path must be short.
        text = asyncio.run(scrape_agent(Path(name))) + scrape_webhook(Path(name))

    metrics = []
    for family in text_string_to_metric_families(text):
        if not family.name.startswith(("hardpoint_", "generic_device_plugin_")):
            continue
        if family.name.endswith("_created"):  # The library adds this beside a counter.
            continue
        if family.samples:
            labels = family.samples[0].labels.keys() - {"le"}
        elif family.name in LABELS_WITHOUT_SAMPLES:
            labels = set(LABELS_WITHOUT_SAMPLES[family.name])
        else:
            raise SystemExit(f"add {family.name} to LABELS_WITHOUT_SAMPLES in {__file__}")
        suffix = "_total" if family.type == "counter" else ""
        histogram = " A histogram." if family.type == "histogram" else ""
        metrics.append(Metric(family.name + suffix, sorted(labels), family.documentation + histogram))
    return metrics
