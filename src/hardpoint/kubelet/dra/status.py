"""Keeps claims with attached devices in step with the API server: their status out, their pods in."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from msgspec import to_builtins

from hardpoint._util.aio import Backoff, Latest, Wakeup
from hardpoint._util.errors import HardpointError
from hardpoint._util.logs import ErrorLog, printable
from hardpoint.api.model import DRA_DRIVER, dra_device_name
from hardpoint.clients.kube import APPLY_PATCH, Client, Object, url
from hardpoint.inventory.handover import Handover
from hardpoint.inventory.table import Delivery
from hardpoint.kubelet.dra.allocation import reserved_for
from hardpoint.kubelet.dra.prepared import CLAIM, PreparedClaims
from hardpoint.kubelet.dra.records import ClaimRecord

log = logging.getLogger(__name__)

_POLL_SECONDS = 2
_MAX_IPS = 16  # the API server's limit
_MAX_MESSAGE = 1024


async def keep_status(
    pool: str, prepared: PreparedClaims, handover: Handover, clients: Latest[Client | None]
) -> None:
    error_log, wake, retry = ErrorLog(log, "updating claims"), Wakeup(), Backoff(_POLL_SECONDS, 60)
    settled: dict[str, list[Object]] = {}  # by UID: as written, of claims whose devices are all in a pod
    with handover.deliveries.listening(wake.set), prepared.records.listening(wake.set):
        while True:
            client, failed = await clients.until(bool), False
            assert client
            records = {uid: each for uid, each in (prepared.records.value or {}).items() if each.attached}
            wanted = {uid: _entries(uid, records[uid], pool, handover.deliveries.value) for uid in records}
            settled = {uid: entries for uid, entries in settled.items() if wanted.get(uid) == entries}
            for uid in records.keys() - settled.keys():
                try:
                    await _update(client, prepared, uid, records[uid], wanted[uid])
                except HardpointError as error:
                    error_log.report(f"{records[uid]}: {error}")
                    failed = True
                else:
                    if all(each["conditions"][0]["status"] == "True" for each in wanted[uid]):
                        settled[uid] = wanted[uid]
            if not failed:
                error_log.clear()
                retry.reset()
            await wake.sleep(retry.next() if records.keys() - settled.keys() else None)


async def _update(
    client: Client, prepared: PreparedClaims, uid: str, record: ClaimRecord, entries: list[Object]
) -> None:
    path = url(CLAIM, record.namespace, record.name)
    claim = await client.find(path)
    if not (claim and claim["metadata"]["uid"] == uid and (claim.get("status") or {}).get("allocation")):
        return
    # The kubelet prepares a claim once, however many pods have it in turn.
    if (pods := reserved_for(claim)) and pods != record.pods:
        await prepared.set_pods(uid, pods)
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    present = {
        each["device"]: each for each in claim["status"].get("devices") or () if each["driver"] == DRA_DRIVER
    }
    stamped = [_stamped(each, present.get(each["device"], {}), now) for each in entries]
    if any(present.get(each["device"]) != each for each in stamped):
        body = {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceClaim",
            "metadata": {"name": record.name, "uid": uid},
            "status": {"devices": stamped},
        }
        await client.patch(f"{path}/status", body, APPLY_PATCH, fieldManager=DRA_DRIVER, force="true")


def _entries(uid: str, record: ClaimRecord, pool: str, deliveries: Mapping[str, Delivery]) -> list[Object]:
    entries = []
    for each in record.attached:
        delivery = found if (found := deliveries.get(each.id)) and found.claim == uid else Delivery(uid)
        if sandbox := delivery.sandbox:
            status, reason, message = "True", "Attached", f"it is in pod {sandbox.pod}"
        elif delivery.problem:
            status, reason, message = "False", "AttachFailed", printable(delivery.problem)[:_MAX_MESSAGE]
        else:
            status, reason, message = "False", "NoSandbox", "it waits for its pod's sandbox"
        entry: dict[str, Any] = {
            "driver": DRA_DRIVER,
            "pool": pool,
            "device": dra_device_name(each.resource, each.id),
            "conditions": [{"type": "Ready", "status": status, "reason": reason, "message": message}],
        }
        if network := delivery.network:
            data = to_builtins(network) | {"ips": list(network.ips[:_MAX_IPS])}
            entry["networkData"] = {key: value for key, value in data.items() if value}
        entries.append(entry)
    return entries


def _stamped(entry: Object, before: Object, now: str) -> Object:
    (condition,) = entry["conditions"]
    same = (each for each in before.get("conditions") or () if each["status"] == condition["status"])
    since = next((each["lastTransitionTime"] for each in same), now)
    return entry | {"conditions": [condition | {"lastTransitionTime": since}]}
