"""What `hardpoint doctor` finds of the webhook, and of the pods that it should have changed."""

from collections.abc import Collection, Iterator

from hardpoint.api.declaration import Pod
from hardpoint.api.model import Finding
from hardpoint.clients.kube import ApiError, Client, Object, url
from hardpoint.webhook import CONFIGURATIONS
from hardpoint.webhook.mutation import lasting_mistakes
from hardpoint.webhook.pod import ENCLAVE, EPC

NAME = "sgx.mutator.webhooks.intel.com"
_SEE_PODS = "See its pods: `kubectl get pods -A -l app.kubernetes.io/component=webhook`."

# This pod is within the Restricted level of Pod Security, so that no namespace refuses it for that.
_PROBE = {
    "metadata": {"generateName": "hardpoint-doctor-"},
    "spec": {
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [
            {
                "name": "probe",
                "image": "localhost/never-pulled",
                "resources": {"limits": {EPC: "1Mi"}},
                "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            }
        ],
    },
}


def needs_webhook(resources: Collection[str]) -> bool:
    return EPC in resources


def origin_of_limit(resource: str) -> str:
    """A sentence, with a space before it, if a pod may have this limit without having asked for it."""
    if resource != ENCLAVE:
        return ""
    return f" The webhook adds this limit to every container that asks for {EPC}."


def unmutated(pod: Pod) -> list[str]:
    """The containers that have enclave memory but no device to use it with."""
    return [name for name, asked in pod.limits.items() if EPC in asked and ENCLAVE not in asked]


def check_pod(pod: Pod) -> Iterator[Finding]:
    cause = f"has {EPC} but no {ENCLAVE}, so no /dev/sgx_enclave: the pod was admitted without the webhook"
    remedy = "Once the webhook works, delete the pod and create it again: only new pods are changed."
    for name in unmutated(pod):
        yield Finding("failure", f"container {name}", cause, remedy)
    for mistake in lasting_mistakes(pod.manifest):
        yield Finding("warning", "SGX", mistake, "Correct that, and create the pod again.")


async def check_webhook(client: Client, namespace: str) -> Finding:
    """Create a pod as a dry run, for which the API server calls the webhook and stores nothing."""
    refusal = ""
    try:
        pod = await client.create(url("/api/v1/namespaces/{}/pods", namespace), _PROBE, dryRun="All")
    except ApiError as error:
        refusal = "your role cannot create pods" if "cannot create resource" in str(error) else str(error)
    else:
        if ENCLAVE in pod["spec"]["containers"][0]["resources"]["limits"]:
            return Finding("ok", "webhook", f"gives SGX pods in the namespace {namespace} their devices")
    if f'failed calling webhook "{NAME}"' in refusal:
        remedy = _SEE_PODS
        if "x509" in refusal:
            remedy = "Its certificate does not match the caBundle: read its log, or cert-manager's."
        return Finding("failure", "webhook", f"SGX pods are refused: {refusal}", remedy)

    hooks = await _registrations(client)
    if hooks == []:
        cause = f"not installed, so a pod that asks only for {EPC} gets no device"
        return Finding("warning", "webhook", cause, "Install the chart with webhook.enabled=true.")
    if refusal:
        remedy = "Run `hardpoint doctor` with a kubeconfig that may create pods: it only does a dry run."
        return Finding("warning", "webhook", f"not checked: {refusal}", remedy)
    return _bypassed(hooks[0] if hooks else {}, namespace)


async def _registrations(client: Client) -> list[Object] | None:
    """None if they cannot be read."""
    try:
        configurations = await client.list_all(CONFIGURATIONS)
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        return None
    hooks = [hook for configuration in configurations for hook in configuration.get("webhooks") or ()]
    return [hook for hook in hooks if hook["name"] == NAME]


def _bypassed(hook: Object, namespace: str) -> Finding:
    causes, remedies = [], []
    if hook.get("failurePolicy") == "Ignore":
        causes.append("it does not answer, which failurePolicy: Ignore hides")
        remedies.append(f"{_SEE_PODS} Set webhook.failurePolicy to Fail.")
    if hook.get("namespaceSelector") or hook.get("objectSelector"):
        causes.append("its selectors leave them out")
        remedies.append("Compare the selectors in `kubectl get mutatingwebhookconfigurations -o yaml`.")
    cause = f"SGX pods in the namespace {namespace} are admitted unchanged"
    if causes:
        cause += f": {', or '.join(causes)}"
    return Finding("failure", "webhook", cause, " ".join(remedies) or _SEE_PODS)
