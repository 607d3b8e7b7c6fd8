"""Reading Pods, Nodes, claims and slices as the scheduler does. Nothing here does I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hardpoint.api.model import DRA_DRIVER
from hardpoint.linux.quantity import parse_quantity

Object = dict[str, Any]


def dig(source: Any, *keys: str) -> Any:
    """The value under these nested keys, or None if one of them is missing."""
    for key in keys:
        source = (source or {}).get(key)
    return source


def name_of(item: Object) -> str:
    return str(item["metadata"]["name"])


def namespace_of(item: Object) -> str:
    return str(item["metadata"]["namespace"])


def full_name(item: Object) -> str:
    return f"{namespace_of(item)}/{name_of(item)}"


def labels_of(item: Object) -> dict[str, str]:
    return dig(item, "metadata", "labels") or {}


def annotations_of(item: Object) -> dict[str, str]:
    return dig(item, "metadata", "annotations") or {}


def is_extended(resource: str) -> bool:
    return "/" in resource and "kubernetes.io/" not in resource


def is_huge_pages(resource: str) -> bool:
    return resource.startswith("hugepages-")


def amounts(quantities: Mapping[str, str] | None) -> dict[str, int]:
    """The extended resources and huge pages among these quantities."""
    return {
        name: int(parse_quantity(value))
        for name, value in (quantities or {}).items()
        if is_extended(name) or is_huge_pages(name)
    }


def containers(pod: Object) -> list[Object]:
    return [*(pod["spec"].get("initContainers") or ()), *pod["spec"]["containers"]]


def holding_containers(pod: Object, resource: str) -> list[Object]:
    """An init container that is no sidecar passes its devices on, so it holds only if no other asks."""
    asking = [container for container in containers(pod) if resource in limits(container)]
    passing = [
        container["name"]
        for container in pod["spec"].get("initContainers") or ()
        if container.get("restartPolicy") != "Always"
    ]
    lasting = [container for container in asking if container["name"] not in passing]
    return lasting or asking[-1:]


def limits(container: Object) -> dict[str, int]:
    asked = amounts(dig(container, "resources", "limits"))
    return {name: number for name, number in asked.items() if number}


def requested(pod: Object) -> Counter[str]:
    """The most that a pod uses at once. An init container's devices pass on to later containers."""
    sidecars: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in pod["spec"].get("initContainers") or ():
        in_use = sidecars + Counter(limits(container))
        peak |= in_use
        if container.get("restartPolicy") == "Always":
            sidecars = in_use
    running = sidecars.copy()
    for container in pod["spec"]["containers"]:
        running.update(limits(container))
    return peak | running


def asks_for_devices(pod: Object) -> bool:
    return bool(pod["spec"].get("resourceClaims")) or any(map(is_extended, requested(pod)))


def condition(item: Object, kind: str) -> Object:
    """The status condition of this type, or an empty one."""
    conditions = dig(item, "status", "conditions") or ()
    return next((found for found in conditions if found["type"] == kind), {})


def reason_and_message(state: Object) -> str:
    """As much as a condition, or the state of a container, has of the two."""
    return ": ".join(filter(None, (state.get("reason"), state.get("message"))))


def is_ready(item: Object) -> bool:
    return condition(item, "Ready").get("status") == "True"


def phase(pod: Object) -> str:
    return dig(pod, "status", "phase") or ""


def was_refused(pod: Object) -> bool:
    """Whether the kubelet failed this pod at admission."""
    reason = dig(pod, "status", "reason") or ""
    return phase(pod) == "Failed" and (reason == "UnexpectedAdmissionError" or reason.startswith("OutOf"))


def controller_of(pod: Object) -> Object:
    """The reference to the pod's controller, or an empty one."""
    owners = pod["metadata"].get("ownerReferences") or ()
    return next((owner for owner in owners if owner.get("controller")), {})


def container_statuses(pod: Object) -> list[Object]:
    status = pod.get("status") or {}
    return [*(status.get("initContainerStatuses") or ()), *(status.get("containerStatuses") or ())]


def missing_labels(spec: Object, node: Object) -> list[str]:
    """The parts of a pod's nodeSelector that this node lacks, as `key=value`."""
    labels = labels_of(node)
    selector = spec.get("nodeSelector") or {}
    return [f"{key}={value}" for key, value in selector.items() if labels.get(key) != value]


def selects(spec: Object, node: Object) -> bool:
    return not missing_labels(spec, node) and fits_affinity(spec, node)


def affinity_terms(spec: Object) -> list[Object]:
    """A pod's required node affinity. A node must match one of the terms, if there are any."""
    required = dig(spec, "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    return dig(required, "nodeSelectorTerms") or []


def fits_affinity(spec: Object, node: Object) -> bool:
    terms = affinity_terms(spec)
    return not terms or any(_fits_term(term, node) for term in terms)


def _fits_term(term: Object, node: Object) -> bool:
    if not term:
        return False
    fields = {"metadata.name": name_of(node)}
    by_label = all(matches(test, labels_of(node)) for test in term.get("matchExpressions") or ())
    by_field = all(matches(test, fields) for test in term.get("matchFields") or ())
    return by_label and by_field


def matches(expression: Object, labels: Mapping[str, str]) -> bool:
    value = labels.get(expression["key"])
    values = expression.get("values") or []
    match expression["operator"]:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
    try:
        difference = int(value or "") - int(values[0])
    except ValueError:
        return False
    return difference > 0 if expression["operator"] == "Gt" else difference < 0


def untolerated(spec: Object, node: Object) -> Iterator[Object]:
    """The node's taints that keep this pod off it."""
    tolerations = spec.get("tolerations") or ()
    for taint in dig(node, "spec", "taints") or ():
        if taint["effect"] == "PreferNoSchedule":
            continue
        if not any(_tolerates(toleration, taint) for toleration in tolerations):
            yield taint


def _tolerates(toleration: Object, taint: Object) -> bool:
    for field in ("key", "effect"):
        if toleration.get(field) and toleration[field] != taint[field]:
            return False
    if toleration.get("operator") == "Exists":
        return True
    return bool(toleration.get("value", "") == taint.get("value", ""))


def allocated(claim: Object) -> list[Object]:
    """The claim's devices from our driver. Administrative access holds nothing."""
    results = dig(claim, "status", "allocation", "devices", "results") or ()
    return [result for result in results if result["driver"] == DRA_DRIVER and not result.get("adminAccess")]


def attribute(device: Object, name: str) -> str:
    """A string attribute of a device in a slice."""
    return dig(device, "attributes", name, "string") or ""


def sliced_devices(slices: Iterable[Object]) -> dict[str, list[Object]]:
    """One node's devices by resource. The scheduler reads only the pool's newest generation."""
    specs = [resource_slice["spec"] for resource_slice in slices]
    newest = max((spec["pool"]["generation"] for spec in specs), default=0)
    devices = defaultdict(list)
    for spec in specs:
        if spec["pool"]["generation"] != newest:
            continue
        for device in spec.get("devices") or ():
            devices[attribute(device, "resource")].append(device)
    return dict(devices)
