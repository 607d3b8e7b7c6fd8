"""The API server's paths that the commands share, and lists that a user's role may forbid."""

from collections.abc import Callable

from hardpoint._util.errors import HardpointError
from hardpoint.api.model import DRA_DRIVER
from hardpoint.cli.cluster.objects import Object
from hardpoint.clients.kube import ApiError, Client, url

DRA = "/apis/resource.k8s.io/v1"
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


class NoSuchNodeError(HardpointError):
    def __init__(self, name: str) -> None:
        super().__init__(f"there is no Node {name}; see `kubectl get nodes`")


def pods_in(namespace: str) -> str:
    return url("/api/v1/namespaces/{}/pods", namespace)


def pod_path(namespace: str, name: str) -> str:
    return url("/api/v1/namespaces/{}/pods/{}", namespace, name)


async def list_if_allowed(
    client: Client,
    path: str,
    keep: Callable[[Object], object] | None = None,
    *,
    gaps: list[str] | None = None,
    selector: str = "",
) -> list[Object] | None:
    """None, and a line in `gaps`, if the role forbids it. A cluster without that API has no such objects."""
    by_field = {"fieldSelector": selector} if selector else {}
    try:
        return await client.list_all(path, keep, **by_field)
    except ApiError as error:
        if error.status == 404:
            return []
        if error.status != 403:
            raise
        if gaps is not None:
            gaps.append(f"your role cannot list {path.rpartition('/')[2]}")
        return None


async def our_slices(client: Client, node: str = "") -> list[Object] | None:
    """The ResourceSlices of this node, or of all. None if the role forbids it."""
    selector = f"spec.driver={DRA_DRIVER}" + (f",spec.nodeName={node}" if node else "")
    return await list_if_allowed(client, f"{DRA}/resourceslices", selector=selector)


async def warning_events(
    client: Client, namespace: str, selector: str, gaps: list[str] | None = None
) -> list[Object]:
    """The warnings that match a field selector, the newest first. An empty namespace means all."""
    path = url("/api/v1/namespaces/{}/events", namespace) if namespace else "/api/v1/events"
    events = await list_if_allowed(client, path, gaps=gaps, selector=f"type=Warning,{selector}")
    return sorted(events or (), key=last_seen, reverse=True)


def last_seen(event: Object) -> str:
    return event.get("lastTimestamp") or event.get("eventTime") or ""
