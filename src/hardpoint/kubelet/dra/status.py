"""Keeps claims with attached devices in step with the API server: their status out, their pods in."""

import time
from collections.abc import Mapping
from typing import Any

from msgspec import to_builtins

from hardpoint._util.aio import Backoff, Latest, reconcile
from hardpoint._util.errors import HardpointError
from hardpoint._util.logs import printable
from hardpoint.api.model import DRA_DRIVER, dra_device_name
from hardpoint.clients.kube import APPLY_PATCH, Client, Object, url
from hardpoint.core.claims import AttachOutcome, Claimed, ClaimRecord
from hardpoint.core.snapshot import Snapshot
from hardpoint.kubelet.dra.allocation import reserved_for
from hardpoint.kubelet.dra.prepared import CLAIM, PreparedClaims
from hardpoint.loop import CoreLoop

_MAX_IPS = 16  # This is the API server's limit.
_MAX_MESSAGE = 1024

_Wanted = tuple[ClaimRecord, list[Object]]  # a claim, and the entries of its status


class ClaimStatus:
    def __init__(
        self, pool: str, core: CoreLoop, prepared: PreparedClaims, clients: Latest[Client | None]
    ) -> None:
        self._prepared = prepared
        self._clients = clients
        self._wanted = core.select(lambda snapshot: _wanted(pool, snapshot))
        self._last_wanted: Mapping[str, _Wanted] = {}
        # By UID: as written, for claims whose devices are all in a pod.
        self._settled: dict[str, _Wanted] = {}
        self._poll = Backoff(2, 60)

    async def run(self) -> None:
        await reconcile(
            "updating claims", self._step, on=[self._wanted, self._clients], backoff=Backoff(2, 60)
        )

    async def _step(self) -> float | None:
        """A claim whose device waits is read again, less and less often, since it may get another pod."""
        client, wanted = self._clients.value, self._wanted.value
        if client is None:
            return None
        if wanted != self._last_wanted:
            self._last_wanted = wanted
            self._poll.reset()
        self._settled = {uid: written for uid, written in self._settled.items() if wanted.get(uid) == written}
        failures = []
        for uid in wanted.keys() - self._settled.keys():
            record, entries = wanted[uid]
            try:
                await self._update(client, uid, record, entries)
            except HardpointError as error:
                failures.append(f"{record}: {error}")
                continue
            if all(entry["conditions"][0]["status"] == "True" for entry in entries):
                self._settled[uid] = wanted[uid]
        if failures:
            raise HardpointError("; ".join(failures))
        return self._poll.next() if wanted.keys() - self._settled.keys() else None

    async def _update(self, client: Client, uid: str, record: ClaimRecord, entries: list[Object]) -> None:
        path = url(CLAIM, record.namespace, record.name)
        claim = await client.find(path)
        if not (claim and claim["metadata"]["uid"] == uid and (claim.get("status") or {}).get("allocation")):
            return
        pods = reserved_for(claim)
        # The kubelet prepares a claim once, however many pods have it in turn.
        if pods and pods != record.pods:
            await self._prepared.set_pods(uid, pods)
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        existing = claim["status"].get("devices") or ()
        ours = {entry["device"]: entry for entry in existing if entry["driver"] == DRA_DRIVER}
        stamped = [_stamped(entry, ours.get(entry["device"], {}), now) for entry in entries]
        if any(ours.get(entry["device"]) != entry for entry in stamped):
            body = {
                "apiVersion": "resource.k8s.io/v1",
                "kind": "ResourceClaim",
                "metadata": {"name": record.name, "uid": uid},
                "status": {"devices": stamped},
            }
            await client.patch(f"{path}/status", body, APPLY_PATCH, fieldManager=DRA_DRIVER, force="true")


def _wanted(pool: str, snapshot: Snapshot) -> dict[str, _Wanted]:
    return {
        uid: (
            record,
            [_entry(pool, claimed, _outcome(snapshot, uid, claimed)) for claimed in record.attached],
        )
        for uid, record in (snapshot.claims or {}).items()
        if record.attached
    }


def _outcome(snapshot: Snapshot, uid: str, claimed: Claimed) -> AttachOutcome:
    outcome = snapshot.outcomes.get(claimed.id)
    return outcome if outcome and outcome.claim_uid == uid else AttachOutcome(uid)


def _entry(pool: str, claimed: Claimed, outcome: AttachOutcome) -> Object:
    if outcome.sandbox:
        status, reason, message = "True", "Attached", f"it is in pod {outcome.sandbox.pod}"
    elif outcome.problem:
        status, reason, message = "False", "AttachFailed", printable(outcome.problem)[:_MAX_MESSAGE]
    else:
        status, reason, message = "False", "NoSandbox", "it waits for its pod's sandbox"
    entry: dict[str, Any] = {
        "driver": DRA_DRIVER,
        "pool": pool,
        "device": dra_device_name(*claimed.device),
        "conditions": [{"type": "Ready", "status": status, "reason": reason, "message": message}],
    }
    if outcome.network:
        data = to_builtins(outcome.network) | {"ips": list(outcome.network.ips[:_MAX_IPS])}
        entry["networkData"] = {key: value for key, value in data.items() if value}
    return entry


def _stamped(entry: Object, before: Object, now: str) -> Object:
    (condition,) = entry["conditions"]
    unchanged = (old for old in before.get("conditions") or () if old["status"] == condition["status"])
    since = next((old["lastTransitionTime"] for old in unchanged), now)
    return entry | {"conditions": [condition | {"lastTransitionTime": since}]}
