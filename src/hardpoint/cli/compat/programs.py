"""The programs that hardpoint can stand in for: the flags of each, and the config that they amount to.

Each provider is imported where it is used, so that a node loads only the one that it runs.
"""

import os
from typing import Any

from hardpoint._util.errors import ConfigError
from hardpoint._util.gosyntax import boolean
from hardpoint.cli.compat.goflags import Flag, integer
from hardpoint.cli.compat.invocation import GO_LOGGING, VERSION, Invocation, Program
from hardpoint.config import DEVICES, PCI, Source
from hardpoint.config.text import parse
from hardpoint.webhook import DEFAULT_LISTEN

# AWS's Nitro Enclaves plugin, and Intel's SGX plugin and webhook.

_CERT_DIR = "/tmp/k8s-webhook-server/serving-certs"
_SGX_KEYS = {
    "enclave-limit": "enclaveLimit",
    "provision-limit": "provisionLimit",
    "dcap-infra-resources": "dcapInfraResources",
}


def _nitro(given: Invocation) -> Source:
    from hardpoint.providers.nitro import MaxEnclaves, Nitro

    class AsAws(Nitro, frozen=True):
        """It offers and grants exactly what AWS's plugin does."""

        grants_vsock_and_cid = False

        max_enclaves: MaxEnclaves = 4

    # The provider reads the plugin's variables itself.
    return given.source("nitro", AsAws, {})


def _sgx(given: Invocation) -> Source:
    from hardpoint.providers.sgx import Sgx

    return given.source("sgx", Sgx, given.settings(_SGX_KEYS))


def _webhook(given: Invocation) -> dict[str, Any]:
    metrics = given.flags.get("metrics-addr", "0")  # controller-runtime's word for "off"
    return {
        "listen": given.options.get("listen") or DEFAULT_LISTEN,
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
    f"Replace Intel's SGX admission webhook.\n\nServes on {DEFAULT_LISTEN}, with the files in {_CERT_DIR}.",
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


# sfc-device-plugin, which gives pods whole ports, and AMD's Onload plugin, which shares them.

# In order: the variable that the stock start.sh takes each argument from, and its config key.
_SFC_ARGUMENTS = {
    "ONLOAD_VERSION": "version",
    "REG_EXP_SFC": "match",
    "SOCKET_NAME": "socketName",
    "RESOURCE_NAME": "resourceName",
    "K8S_API": None,  # the service account says where the API server is, and whom to trust
    "NODE_LABEL_ONLOAD_VERSION": "annotationKey",
}
# Each is also the config key's name.
_AMD_FLAGS = {
    "maxPods": Flag("How many amd.com/onload to offer. [default: 100]", integer),
    "needNic": Flag("Offer nothing without a card. [default: true]", boolean),
    "setPreload": Flag("Set LD_PRELOAD in the container. [default: true]", boolean),
    "mountOnload": Flag("Mount the onload script; needs -setPreload=false.", boolean),
    "hostOnloadPath": Flag("Root of Onload's files on the host. [default: /opt/onload]"),
    "baseMountPath": Flag("Root of Onload's files in the container. [default: /opt/onload]"),
    "libMountPath": Flag("Of the libraries, below -baseMountPath. [default: /usr/lib64]"),
    "binMountPath": Flag("Of the script, below -baseMountPath. [default: /usr/bin]"),
}


def _onload_source(given: Invocation, settings: dict[str, Any]) -> Source:
    from hardpoint.providers.onload import Onload

    return given.source("onload", Onload, settings)


def _sfc(given: Invocation) -> Source:
    values = given.arguments or [given.environ.get(name, "") for name in _SFC_ARGUMENTS]
    if len(values) != len(_SFC_ARGUMENTS):
        raise ConfigError(
            f"got {len(values)} arguments; give these six, or none and the variables of the same names: "
            + " ".join(_SFC_ARGUMENTS)
        )
    for name, value in zip(_SFC_ARGUMENTS, values, strict=True):
        if value == f"$({name})":
            raise ConfigError(f"Kubernetes left {value} as it is, so the container's env lacks {name}")
    settings = {
        key: value for key, value in zip(_SFC_ARGUMENTS.values(), values, strict=True) if key and value
    }
    return _onload_source(given, {"mode": "exclusive", **settings})


def _amd(given: Invocation) -> Source:
    settings = given.settings({name: name for name in _AMD_FLAGS})
    return _onload_source(given, {"mode": "shared", **settings})


SFC = Program(
    "Replace sfc-device-plugin.\n\nMoves whole ports into pods. Without arguments, reads the variables of "
    "the same names. K8S_API is ignored.",
    GO_LOGGING,
    _sfc,
    arguments=tuple(_SFC_ARGUMENTS),
    interspersed=True,
)
ONLOAD = Program("Replace AMD's Onload device plugin.", _AMD_FLAGS | GO_LOGGING, _amd)


# squat/generic-device-plugin.

_CONFIG_DIRECTORIES = ("/etc/generic-device-plugin", ".")
_CONFIG_NAMES = ("config.json", "config.yaml", "config.yml", "config")
_VARIABLES = {
    "domain": "DOMAIN",
    "plugin-directory": "PLUGIN_DIRECTORY",
    "listen": "LISTEN",
    "log-level": "LOG_LEVEL",
}


def _generic(given: Invocation) -> Source:
    from hardpoint.providers.files import ExactDeviceFiles

    texts = given.flags.get("device", [])
    if given.environ.get("DEVICE") and not texts:
        raise ConfigError("the variable DEVICE cannot name a device; use --device or --config")
    variables = {name: given.environ.get(variable) or None for name, variable in _VARIABLES.items()}
    devices = [_device(text, f"--device number {number}") for number, text in enumerate(texts, 1)]
    overrides = {"log-format": "json", **variables, **given.options, DEVICES: devices or None}
    path = overrides.pop("config", None) or _default_config()
    source = Source(lambda _: {DEVICES: ExactDeviceFiles}, path, overrides, given.environ)
    # A pipe cannot be read twice, so it is left to the agent.
    if not devices and (path is None or os.path.isfile(path)) and not source.load().providers:
        where = f"{path} lists none" if path else f"{_CONFIG_DIRECTORIES[0]}/config.yaml does not exist"
        raise ConfigError(f"no device to serve: there is no --device, and {where}")
    return source


def _device(text: str, place: str) -> object:
    device = parse(text.encode(), place)
    if not isinstance(device, dict):
        raise ConfigError(f"{place}: write one device, as in {{name: fuse, groups: [{{paths: [...]}}]}}")
    return device


def _default_config() -> str | None:
    paths = (f"{directory}/{name}" for directory in _CONFIG_DIRECTORIES for name in _CONFIG_NAMES)
    return next(filter(os.path.isfile, paths), None)


GENERIC = Program(
    "Replace generic-device-plugin.\n\n"
    f"Reads {', '.join(_VARIABLES.values())} and VERSION. Without --config, looks for config.yaml in "
    f"{_CONFIG_DIRECTORIES[0]}, then in the working directory.",
    {"device": Flag("One device, as YAML or JSON. Repeatable; replaces the file's list.", repeats=True)}
    | VERSION,
    _generic,
    interspersed=True,
)


# The SR-IOV network device plugin: the flags of its program, and of its image's script.

_SRIOV_CONFIG = "/etc/pcidp/config.json"


def _sriov(given: Invocation) -> Source:
    from hardpoint.config.sriov import SriovSource
    from hardpoint.providers.pci import Pci

    class AsSriov(Pci, frozen=True):
        is_compat = True

    overrides = {"listen": "", **given.options}
    # A number is the script's flag of that name, which is 10 in the stock DaemonSet.
    if overrides.get("log-level", "").isdecimal():
        del overrides["log-level"]
    return SriovSource(
        lambda _: {PCI: AsSriov},
        given.flags.get("config-file") or _SRIOV_CONFIG,
        overrides,
        given.environ,
        prefix=given.flags.get("resource-prefix"),
        own_config=overrides.pop("config", None),
    )


SRIOV = Program(
    "Replace the SR-IOV network device plugin.",
    {
        "config-file": Flag(f"Its JSON file. [default: {_SRIOV_CONFIG}]"),
        "resource-prefix": Flag("For resources that name none. [default: intel.com]"),
        "use-cdi": Flag(convert=boolean),
        "log-dir": Flag(),
    }
    | GO_LOGGING,
    _sriov,
)

PROGRAMS = {
    "nitro": NITRO,
    "sgx": SGX,
    "sgx-webhook": SGX_WEBHOOK,
    "sfc": SFC,
    "onload": ONLOAD,
    "generic": GENERIC,
    "sriov": SRIOV,
}
