"""Runs the command lines in docs/migration.md."""

import http.client
import json
import re
import ssl
import subprocess
from datetime import UTC, datetime

import pytest
import yaml

from hardpoint.cli.compat.programs import PROGRAMS
from hardpoint.testing import simulate
from hardpoint.webhook.identity import Identity
from tests.support import HARDPOINT, REPO, clean_environment, free_port, http_get, wait_for
from tests.webhook.pods import pod, review

SGX = "sgx.intel.com"
# For each program, what each of its command lines must offer.
OFFERS = {
    "nitro": [{"aws.ec2.nitro/nitro_enclaves": 4}],
    "sgx": [
        {f"{SGX}/enclave": 110, f"{SGX}/provision": 110},
        {f"{SGX}/enclave": 20, f"{SGX}/provision": 5, f"{SGX}/qe": 1, f"{SGX}/registration": 1},
    ],
    "sfc": [{"solarflare/smartNIC": 2}, {"solarflare/smartNIC": 2}],
    "onload": [{"amd.com/onload": 100}, {"amd.com/onload": 20}],
    "sriov": [{"intel.com/dpdk": 2}],
    "generic": [{"squat.ai/fuse": 10}],
}
# What sfc-device-plugin's ConfigMap supplies, for the simulated host's Onload.
SFC_VARIABLES = {
    "ONLOAD_VERSION": "8.1.2.26",
    "REG_EXP_SFC": r"(?m)[\r\n]+^.*SFC[6-9].*$",
    "SOCKET_NAME": "sfcNIC",
    "RESOURCE_NAME": "solarflare/smartNIC",
    "K8S_API": "http://127.0.0.1:1",
    "NODE_LABEL_ONLOAD_VERSION": "device.sfc.onload-version",
}


def containers(name):
    """A block with only a container's keys changes the page's first patch."""
    page = (REPO / "docs/migration.md").read_text()
    found = []
    for block in map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)):
        if "spec" in block:
            found.append(block["spec"]["template"]["spec"]["containers"][0])
        else:
            found.append(found[0] | block)
    return [container for container in found if container["args"][1] == name]


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_program_has_a_patch_that_raises_its_memory_limit(name):
    patched = containers(name)[0]
    assert (patched["image"], patched["args"][:2]) == ("localhost/hardpoint", ["compat", name])
    assert patched["resources"]["limits"]["memory"] == ("128Mi" if name == "sgx-webhook" else "96Mi")


@pytest.mark.parametrize("name", OFFERS)
async def test_the_plugins(name, host, kubelet, start_agent):
    simulate(host.root, "nitro", "sgx", "onload").plug("/dev/fuse")
    own = []
    if name == "sriov":
        dpdk = {"resourceName": "dpdk", "selectors": {"drivers": ["vfio-pci"]}}
        simulate(host.root, "pci").write("/config.json", json.dumps({"resourceList": [dpdk]}))
        own = ["--config-file", host.path("/config.json")]
    for container, offers in zip(containers(name), OFFERS[name], strict=True):
        args = [
            re.sub(r"\$\((\w+)\)", lambda found: SFC_VARIABLES[found[1]], each) for each in container["args"]
        ]
        # The last one wins, so no documented --host-root is read.
        agent = await start_agent(*args, *own, "--host-root", host.root, command=HARDPOINT, env=SFC_VARIABLES)
        for resource, count in offers.items():
            await kubelet.until_allocatable(resource, count)
        assert kubelet.devices.keys() == offers.keys()
        assert await agent.stop() == 0


def test_the_webhook_has_intels_port_and_certificate_path():
    program = PROGRAMS["sgx-webhook"]
    assert program.prepare(program.read(["--metrics-addr=0", "--enable-leader-election"], {})) == {
        "listen": ":9443",
        "cert_dir": "/tmp/k8s-webhook-server/serving-certs",
        "metrics_listen": None,
    }


def test_the_webhook(tmp_path):
    (container,) = containers("sgx-webhook")
    identity, port, plain_port = Identity.issue("localhost", datetime.now(UTC)), free_port(), free_port()
    (tmp_path / "tls.crt").write_bytes(identity.certificate)
    (tmp_path / "tls.key").write_bytes(identity.key)
    env = clean_environment(HARDPOINT_CERT_DIR=str(tmp_path), HARDPOINT_LISTEN=f"127.0.0.1:{port}")
    command = [*HARDPOINT, *container["args"], "-v=2", f"--metrics-addr=127.0.0.1:{plain_port}"]
    with subprocess.Popen(command, env=env) as process:
        try:
            wait_for(lambda: http_get(plain_port, "/readyz")[0] == 200)
            context = ssl.create_default_context(cadata=identity.ca.decode())
            connection = http.client.HTTPSConnection("localhost", port, context=context, timeout=30)
            connection.request("GET", container["readinessProbe"]["httpGet"]["path"])
            assert connection.getresponse().read() == b"ok\n"
            connection.request("POST", "/pods-sgx?timeout=10s", review(pod()))
            assert json.load(connection.getresponse())["response"]["patch"]
            connection.close()
        finally:
            process.kill()
