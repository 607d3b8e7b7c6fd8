"""What the DRA driver leaves on a node and in the cluster, for `hardpoint cleanup`."""

from pathlib import Path

from hardpoint.clients.kube import ApiError, Client, url
from hardpoint.config import Options
from hardpoint.kubelet.cdi import CLAIM_SPEC_PREFIX
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.kubelet.dra.slices import SLICES, selector
from hardpoint.kubelet.dra.store import claims_file


def prepared_claims(options: Options) -> list[str]:
    """The claims that have devices, as namespace/name. Raises StateError."""
    records = claims_file(DraPaths(options)).read()
    return sorted(str(record) for record in records.values() if record.devices)


def files(options: Options) -> list[Path]:
    """The files, in the order to unlink them. The patterns also catch half-written and set-aside copies."""
    paths = DraPaths(options)
    return [
        *paths.sockets(),
        *sorted(Path(options.cdi_dir).glob(f"*{CLAIM_SPEC_PREFIX}*")),
        *filter(Path.exists, (paths.sliced, paths.lock)),
        *sorted(paths.claims.parent.glob(f"*{paths.claims.name}*")),
    ]


async def slices(client: Client, node_name: str) -> list[str]:
    """The API paths of this node's slices. Raises ApiError."""
    try:
        listed = await client.list_all(SLICES, fieldSelector=selector(node_name))
    except ApiError as error:
        # A cluster from before DRA has no such collection.
        if error.status != 404:
            raise
        return []
    return [url(SLICES + "/{}", item["metadata"]["name"]) for item in listed]
