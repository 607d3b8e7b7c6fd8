"""What a pod asks for through DRA, and what is wrong with the way it asks."""

import re
from collections import Counter
from dataclasses import dataclass, field

from hardpoint.api.model import DRA_DRIVER, Finding
from hardpoint.cli.cluster.objects import Object, allocated, containers, dig, name_of, namespace_of, phase
from hardpoint.cli.cluster.queries import DRA, list_if_allowed
from hardpoint.cli.doctor.findings import closest, failure, warning
from hardpoint.clients.kube import ApiError, Client, url

_RESOURCE_TEST = re.compile(r"""\bresource["'\]]*\s*==\s*["']([^"']+)["']""")

Classes = dict[str, Object]  # DeviceClasses by name.


@dataclass
class Claims:
    findings: list[Finding] = field(default_factory=list)
    wanted: Counter[str] = field(default_factory=Counter)  # What unallocated claims ask for, by resource.
    narrowed: list[str] = field(default_factory=list)  # Claims that take only some devices of a resource.
    devices: list[str] = field(default_factory=list)  # Allocated devices, by their names in the slices.
    mapped: set[str] = field(default_factory=set)  # Resources that a class offers to plain limits.
    # What each request brings, by the pod's name for the claim and then by request. None means uncertain.
    requests: dict[str, dict[str, Counter[str] | None]] = field(default_factory=dict)

    def brought(self, uses: list[Object]) -> Counter[str] | None:
        """What a container gets by its `resources.claims`, or None if that is uncertain."""
        used: set[tuple[str, str]] = set()
        for use in uses:
            if use["name"] not in self.requests:
                return None
            names = [name for name in self.requests[use["name"]] if use.get("request") in (None, "", name)]
            used.update((use["name"], name) for name in names)
        total: Counter[str] = Counter()
        for claim, request in used:
            amount = self.requests[claim][request]
            if amount is None:
                return None
            total += amount
        return total


async def read_claims(client: Client, pod: Object, gaps: list[str]) -> Claims:
    listed = await list_if_allowed(client, f"{DRA}/deviceclasses", gaps=gaps)
    classes = None if listed is None else {name_of(device_class): device_class for device_class in listed}
    claims = Claims()
    for device_class in listed or ():
        if device_class["spec"].get("extendedResourceName"):
            claims.mapped.add(device_class["spec"]["extendedResourceName"])
    used = {
        use["name"] for container in containers(pod) for use in dig(container, "resources", "claims") or ()
    }

    for entry in pod["spec"].get("resourceClaims") or ():
        subject = f"claim {entry['name']}"
        if entry["name"] not in used:
            remedy = f"Add `claims: [{{name: {entry['name']}}}]` under the container's resources."
            claims.findings.append(failure(subject, "no container uses it, so none gets its devices", remedy))
        kind, name = _source_of(entry, pod)
        path = url(f"{DRA}/namespaces/{{}}/{kind.lower()}s/{{}}", namespace_of(pod), name)
        try:
            claim = await client.find(path)
        except ApiError as error:
            if error.status != 403:
                raise
            gaps.append(f"your role cannot get {kind.lower()}s")
            continue
        if claim:
            _add_claim(claims, entry["name"], claim, classes)
        elif phase(pod) == "Pending":  # A finished pod's claims are deleted.
            cause = f"there is no {kind} {name} in the namespace {namespace_of(pod)}"
            claims.findings.append(failure(subject, cause, "Create it there, or correct the name."))
    return claims


def _source_of(entry: Object, pod: Object) -> tuple[str, str]:
    """The kind and the name of the object that has this entry's requests."""
    if entry.get("resourceClaimName"):
        return "ResourceClaim", entry["resourceClaimName"]
    for status in dig(pod, "status", "resourceClaimStatuses") or ():
        if status["name"] == entry["name"] and status.get("resourceClaimName"):
            return "ResourceClaim", status["resourceClaimName"]
    return "ResourceClaimTemplate", entry["resourceClaimTemplateName"]


def _add_claim(claims: Claims, name: str, claim: Object, classes: Classes | None) -> None:
    spec = claim["spec"].get("spec", claim["spec"])  # A template wraps the claim's spec in its own.
    requests = dig(spec, "devices", "requests") or ()
    claims.requests[name] = {request["name"]: _amount(request, classes or {}) for request in requests}
    if dig(claim, "status", "allocation"):
        claims.devices += [result["device"] for result in allocated(claim)]
    elif classes is not None:
        for request in requests:
            _add_unallocated_request(claims, f"claim {name}", request, classes)


def _selectors(option: Object, device_class: Object) -> str:
    """The text of every CEL expression that a device must meet."""
    selectors = [*(device_class["spec"].get("selectors") or ()), *(option.get("selectors") or ())]
    return " ".join(dig(selector, "cel", "expression") or "" for selector in selectors)


def _amount(request: Object, classes: Classes) -> Counter[str] | None:
    option = request.get("exactly")
    if not option or option["deviceClassName"] not in classes:
        return None
    selectors = _selectors(option, classes[option["deviceClassName"]])
    if DRA_DRIVER not in selectors:
        return Counter()
    resources = set(_RESOURCE_TEST.findall(selectors))
    if len(resources) != 1 or option.get("adminAccess") or option.get("allocationMode") == "All":
        return None
    return Counter({resources.pop(): option.get("count") or 1})


def _add_unallocated_request(claims: Claims, subject: str, request: Object, classes: Classes) -> None:
    options = request.get("firstAvailable") or [request["exactly"]]
    for option in options:
        name = option["deviceClassName"]
        if name not in classes:
            near = closest(name, classes)
            has_ours = any(DRA_DRIVER in _selectors({}, other) for other in classes.values())
            remedy = "Create it, or install the chart with dra.enabled=true."
            if near:
                remedy = f"Write {near}."
            elif has_ours:
                remedy = (
                    "See `kubectl get deviceclasses`. The chart makes one for each entry with `api: dra`."
                )
            claims.findings.append(failure(subject, f"there is no DeviceClass {name}", remedy))
            continue
        selectors = _selectors(option, classes[name])
        if DRA_DRIVER not in selectors:
            cause = f"DeviceClass {name} is not of {DRA_DRIVER}"
            claims.findings.append(warning(subject, cause, "Ask that class's driver."))
            continue
        resources = set(_RESOURCE_TEST.findall(selectors))
        is_certain = len(resources) == 1 and len(options) == 1
        if is_certain and not option.get("adminAccess"):
            claims.wanted[resources.pop()] += option.get("count") or 1
        is_choosy = "selectors" in option or "capacity" in option or option.get("allocationMode") == "All"
        if is_choosy or not is_certain:
            claims.narrowed.append(subject)
