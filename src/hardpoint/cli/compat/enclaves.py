"""AWS's Nitro Enclaves plugin, and Intel's SGX plugin and webhook."""

from typing import Any

from hardpoint._util.gosyntax import boolean
from hardpoint.cli.compat.goflags import Flag, integer
from hardpoint.cli.compat.program import GO_LOGGING, VERSION, Invocation, Program
from hardpoint.config import Source
from hardpoint.providers.nitro import MaxEnclaves, Nitro
from hardpoint.providers.sgx import Sgx
from hardpoint.webhook import defaults

_CERT_DIR = "/tmp/k8s-webhook-server/serving-certs"
_SGX_KEYS = {
    "enclave-limit": "enclaveLimit",
    "provision-limit": "provisionLimit",
    "dcap-infra-resources": "dcapInfraResources",
}


class _AsAws(Nitro, frozen=True):
    """It offers and grants exactly what AWS's plugin does."""

    grants_vsock_and_cid = False

    max_enclaves: MaxEnclaves = 4


def _nitro(given: Invocation) -> Source:
    return given.source("nitro", _AsAws, {})  # the provider reads the plugin's variables itself


def _sgx(given: Invocation) -> Source:
    return given.source("sgx", Sgx, given.settings(_SGX_KEYS))


def _webhook(given: Invocation) -> dict[str, Any]:
    metrics = given.flags.get("metrics-addr", "0")  # controller-runtime's word for "off"
    return {
        "listen": given.options.get("listen") or defaults.LISTEN,
        "cert_dir": given.options.get("cert-dir") or _CERT_DIR,
        "metrics_listen": given.options.get("metrics-listen") or (None if metrics == "0" else metrics),
    }


NITRO = Program(
    "Replace AWS's Nitro Enclaves plugin.\n\nReads MAX_ENCLAVES_PER_NODE and ENCLAVE_CPU_ADVERTISEMENT.",
    VERSION | GO_LOGGING,
    _nitro,
)
SGX = Program(
    "Replace Intel's SGX plugin.\n\nWithout a limit flag, the count is PODS_PER_CORE times the CPUs, or 110.",
    {
        "enclave-limit": Flag("How many sgx.intel.com/enclave to offer.", integer),
        "provision-limit": Flag("How many sgx.intel.com/provision to offer.", integer),
        "dcap-infra-resources": Flag("Also offer sgx.intel.com/qe and sgx.intel.com/registration.", boolean),
        **GO_LOGGING,
    },
    _sgx,
)
SGX_WEBHOOK = Program(
    f"Replace Intel's SGX admission webhook.\n\nServes on {defaults.LISTEN}, with the files in {_CERT_DIR}.",
    {
        "metrics-addr": Flag("Serve health and metrics here, without TLS. [default: 0, off]"),
        # It never calls the API server, and every replica serves.
        "enable-leader-election": Flag(convert=boolean),
        "kubeconfig": Flag(),
        **GO_LOGGING,
    },
    _webhook,
    own=("listen", "cert-dir", "metrics-listen", "log-level", "log-format"),
)
