"""What a pod that asks for enclave memory (EPC) also needs, as a JSON patch. No I/O.

Each container with an EPC limit gets the enclave device. The pod's quote provider decides who also gets
the provision device, and whether they share aesmd's socket. A second pass over the result changes nothing.
"""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from hardpoint.linux.quantity import format_binary
from hardpoint.webhook.limits import DeniedError, SgxContainer, peak_epc, quoted, sgx_containers
from hardpoint.webhook.pod import ENCLAVE, EPC, PROVISION, QUOTE_PROVIDER, PodFields, Spec

Operation = dict[str, Any]

AESMD = "aesmd"
_SOCKET_VOLUME = "aesmd-socket"
_SOCKET_DIRECTORY = "/var/run/aesmd"
_SOCKET_SPELLINGS = (_SOCKET_DIRECTORY, f"{_SOCKET_DIRECTORY}/")
_SOCKET_VARIABLE = "SGX_AESM_ADDR"


class Outcome(msgspec.Struct, frozen=True):
    """A pod is refused if `denial`, the reason, is not empty. It then has no patch."""

    patch: list[Operation] = []
    warnings: list[str] = []
    denial: str = ""


def mutate(pod: Mapping[str, Any], aliases: Collection[str] = ()) -> Outcome:
    """The webhook's answer to a pod or pod template, which is left as it is. `aliases` count EPC in MiB."""
    try:
        return mutate_fields(msgspec.convert(pod, PodFields), aliases)
    except msgspec.ValidationError as error:
        return Outcome(denial=f"not a valid pod: {error}")


def mutate_fields(pod: PodFields, aliases: Collection[str] = ()) -> Outcome:
    spec = pod.spec or Spec()
    try:
        containers = sgx_containers(spec, aliases)
        epc_containers = [container for container in containers if EPC in container.limits]
        total = peak_epc(epc_containers)
    except DeniedError as reason:
        return Outcome(denial=str(reason))

    patch: list[Operation] = []
    warnings: list[str] = []
    provider = _named(epc_containers, pod.quote_provider)
    for container in containers:
        if container.aliases:
            patch += _replace_aliases(container)
        devices = _devices_for(container, provider)
        patch += _set_to_one(container, devices)
        warnings += container.warnings
        warnings += _warn_of_direct_use(container, devices)
    if pod.quote_provider == AESMD:
        patch += _share_socket(spec, epc_containers, provider)
    else:
        warnings += _warn_of_unknown_provider(pod, provider)
    if total:
        patch += _annotate(pod, format_binary(total))
    return Outcome(patch, warnings)


def lasting_mistakes(manifest: Mapping[str, Any]) -> list[str]:
    """Those of the webhook's warnings that still matter once the pod is admitted."""
    try:
        pod = msgspec.convert(manifest, PodFields)
        containers = sgx_containers(pod.spec or Spec(), ())
    except (msgspec.ValidationError, DeniedError):
        return []
    epc_containers = [container for container in containers if EPC in container.limits]
    mistakes = [warning for container in epc_containers for warning in container.warnings]
    if pod.quote_provider != AESMD:
        mistakes += _warn_of_unknown_provider(pod, _named(epc_containers, pod.quote_provider))
    return mistakes


def patched(pod: Mapping[str, Any], patch: Sequence[Operation]) -> dict[str, Any]:
    """A copy of the pod with a patch from `mutate` applied."""
    result = copy.deepcopy(dict(pod))
    for operation in patch:
        *parents, last = (step.replace("~1", "/") for step in operation["path"].split("/")[1:])
        parent: Any = result
        for step in parents:
            parent = parent[int(step) if isinstance(parent, list) else step]
        if operation["op"] == "remove":
            del parent[last]
        elif last == "-":
            parent.append(copy.deepcopy(operation["value"]))
        else:
            parent[last] = copy.deepcopy(operation["value"])
    return result


def _named(containers: Sequence[SgxContainer], name: str) -> SgxContainer | None:
    for container in containers:
        if name and container.fields.name == name:
            return container
    return None


def _replace_aliases(container: SgxContainer) -> Iterator[Operation]:
    resources = container.resources
    epc = format_binary(container.limits[EPC])
    for kind, quantities in (("limits", resources.limits or {}), ("requests", resources.requests or {})):
        pointer = f"{container.pointer}/resources/{kind}"
        aliases = [name for name in container.aliases if name in quantities]
        for name in aliases:
            yield {"op": "remove", "path": f"{pointer}/{_escaped(name)}"}
        if aliases or EPC in quantities:
            yield _add(f"{pointer}/{_escaped(EPC)}", epc)


def _devices_for(container: SgxContainer, provider: SgxContainer | None) -> tuple[str, ...]:
    if container is provider:
        return (ENCLAVE, PROVISION)
    return (ENCLAVE,) if EPC in container.limits else ()


def _set_to_one(container: SgxContainer, devices: Sequence[str]) -> Iterator[Operation]:
    pointer = f"{container.pointer}/resources"
    requests = container.resources.requests
    for name in devices:
        limit_differs = container.limits.get(name) != 1
        if limit_differs:
            yield _add(f"{pointer}/limits/{_escaped(name)}", "1")
        if requests is not None and (limit_differs or name not in requests):
            yield _add(f"{pointer}/requests/{_escaped(name)}", "1")
    if devices and requests is None:
        yield _add(f"{pointer}/requests", dict.fromkeys(devices, "1"))


def _warn_of_direct_use(container: SgxContainer, devices: Sequence[str]) -> Iterator[str]:
    for name in (ENCLAVE, PROVISION):
        if name not in container.limits:
            continue
        if name in devices and container.limits[name] == 1:
            continue  # That may be the webhook's own value, from a first pass.
        effect = "; it is set to 1" if name in devices else ""
        subject = f"container {quoted(container.fields.name)}"
        yield f"{subject}: {name} should not be used in Pod spec directly{effect}"


def _warn_of_unknown_provider(pod: PodFields, provider: SgxContainer | None) -> Iterator[str]:
    if pod.quote_provider and not provider:
        yield (
            f'{QUOTE_PROVIDER} is {quoted(pod.quote_provider)}, which is neither "{AESMD}" nor a container '
            f"with an {EPC} limit, so the pod gets no quotes"
        )


def _share_socket(
    spec: Spec, containers: Sequence[SgxContainer], aesmd: SgxContainer | None
) -> Iterator[Operation]:
    is_mounted = False
    for container in containers:
        mounts, env = container.fields.volume_mounts, container.fields.env
        is_mounted |= any(mount.name == _SOCKET_VOLUME for mount in mounts or ())
        if all(mount.mount_path not in _SOCKET_SPELLINGS for mount in mounts or ()):
            is_mounted = True
            socket_mount = {"name": _SOCKET_VOLUME, "mountPath": _SOCKET_DIRECTORY}
            yield _append(f"{container.pointer}/volumeMounts", mounts, socket_mount)
        if all(variable.name != _SOCKET_VARIABLE for variable in env or ()):
            yield _append(f"{container.pointer}/env", env, {"name": _SOCKET_VARIABLE, "value": "1"})

    if not is_mounted or any(volume.name == _SOCKET_VOLUME for volume in spec.volumes or ()):
        return
    is_sidecar = aesmd and any(other is not aesmd and other.runs_with(aesmd) for other in containers)
    if is_sidecar:
        source = {"emptyDir": {"medium": "Memory"}}
    else:
        source = {"hostPath": {"path": _SOCKET_DIRECTORY, "type": "DirectoryOrCreate"}}
    yield _append("/spec/volumes", spec.volumes, {"name": _SOCKET_VOLUME, **source})


def _annotate(pod: PodFields, total: str) -> Iterator[Operation]:
    if pod.metadata is None:
        yield _add("/metadata", {"annotations": {EPC: total}})
    elif pod.metadata.annotations is None:
        yield _add("/metadata/annotations", {EPC: total})
    elif pod.metadata.annotations.epc != total:
        yield _add(f"/metadata/annotations/{_escaped(EPC)}", total)


def _append(pointer: str, existing: Sequence[object] | None, item: object) -> Operation:
    return _add(pointer, [item]) if existing is None else _add(f"{pointer}/-", item)


def _add(pointer: str, value: object) -> Operation:
    """`add` also replaces a key that is there."""
    return {"op": "add", "path": pointer, "value": value}


def _escaped(key: str) -> str:
    return key.replace("/", "~1")
