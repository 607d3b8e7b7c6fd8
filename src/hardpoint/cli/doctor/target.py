"""What `--pod` names: a pod, as NAME, NAMESPACE/NAME or pod/NAME, or a controller, as deploy/NAME."""

from hardpoint._util.errors import ConfigError
from hardpoint.api.model import Finding
from hardpoint.cli.cluster.objects import Object, full_name, is_ready, name_of, namespace_of, phase
from hardpoint.cli.cluster.queries import pod_path
from hardpoint.cli.doctor.findings import failure, failures, ok
from hardpoint.cli.doctor.pod import LocalReports, explain_pod
from hardpoint.cli.doctor.scheduled import explain_from_node
from hardpoint.cli.doctor.workloads import ControllerKind, check_controllers, controller_kind, pods_of
from hardpoint.cli.scope import Scope, report_here
from hardpoint.clients.credentials import NoClusterError
from hardpoint.clients.kube import ApiError, Client
from hardpoint.core.names import abridged

_POD_WORDS = ("po", "pod", "pods")


async def check_target(scope: Scope, prefix: str, name: str) -> list[Finding]:
    """`prefix` is what came before the slash. On a node that cannot read pods, this tells what one holds."""
    kind = controller_kind(prefix)
    names_a_kind = prefix in _POD_WORDS or kind is not None
    namespace = scope.namespace if names_a_kind else prefix or scope.namespace
    try:
        async with scope.connect() as client:
            if names_a_kind and not namespace and await _pod_exists(client, prefix, name):
                return await _explain(scope, client, prefix, name)  # A namespace is called `job`, say.
            if scope.all_namespaces and not namespace:
                namespace = await _find_namespace(client, kind, name)
            namespace = namespace or client.namespace
            if kind:
                return await _explain_controller(scope, client, kind, namespace, name)
            return await _explain(scope, client, namespace, name)
    except (ApiError, NoClusterError) as error:
        if not scope.on_node or kind:
            raise
        forbidden = isinstance(error, ApiError) and error.status == 403
        why = "this role cannot read pods" if forbidden else str(error)
        return explain_from_node(await report_here(scope.config), namespace or "default", name, why)


async def _explain(scope: Scope, client: Client, namespace: str, name: str) -> list[Finding]:
    local_reports: LocalReports = (
        {scope.node_name: lambda: report_here(scope.config)} if scope.on_node else {}
    )
    return await explain_pod(client, scope.config.kinds, namespace, name, local_reports, scope.progress)


async def _pod_exists(client: Client, namespace: str, name: str) -> bool:
    try:
        return await client.find(pod_path(namespace, name)) is not None
    except ApiError as error:
        if error.status != 403:
            raise
        return False


async def _find_namespace(client: Client, kind: ControllerKind | None, name: str) -> str:
    path = f"/apis/{kind.group}/v1/{kind.kind.lower()}s" if kind else "/api/v1/pods"
    found = await client.list_all(path, fieldSelector=f"metadata.name={name}")
    if len(found) > 1:
        raise ConfigError(
            f"several have that name, so choose one with -n: {abridged(list(map(full_name, found)))}"
        )
    return namespace_of(found[0]) if found else ""


async def _explain_controller(
    scope: Scope, client: Client, kind: ControllerKind, namespace: str, name: str
) -> list[Finding]:
    """As kubectl does, this picks one of its pods. It is the one most likely to be in trouble."""
    subject = f"{kind.kind} {namespace}/{name}"
    controller = await client.find(kind.path(namespace, name))
    if controller is None:
        return [failure(subject, "does not exist", f"See `kubectl -n {namespace} get {kind.kind.lower()}s`.")]
    findings = await check_controllers(client, namespace, name)
    pods = await pods_of(client, controller)
    if not pods:
        remedy = f"See `kubectl -n {namespace} describe {kind.kind.lower()} {name}`."
        return findings if failures(findings) else [*findings, failure(subject, "has no pod", remedy)]
    pod = max(pods, key=_interest)
    findings.append(ok(subject, f"has {abridged(list(map(name_of, pods)))}; this is about {name_of(pod)}"))
    return findings + await _explain(scope, client, namespace, name_of(pod))


def _interest(pod: Object) -> tuple[bool, bool, str]:
    is_current = "deletionTimestamp" not in pod["metadata"] and phase(pod) not in ("Succeeded", "Failed")
    return is_current, not is_ready(pod), pod["metadata"].get("creationTimestamp", "")
