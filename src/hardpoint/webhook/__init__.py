"""The SGX admission webhook.

The defaults of its flags are here, so that `--help` does not have to import the server. `mutation` is pure,
and imports neither the server nor cryptography.
"""

DEFAULT_LISTEN = ":9443"
DEFAULT_SERVICE = "hardpoint-webhook"
DEFAULT_SECRET = "hardpoint-webhook-tls"
DEFAULT_CONFIGURATION = "hardpoint"

CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
