"""What the DRA driver leaves on a node and in the cluster, for `hardpoint cleanup`."""

from pathlib import Path

from hardpoint.clients.kube import ApiError, Client, url
from hardpoint.config import Options
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.kubelet.dra.pool import SLICES, selector
from hardpoint.kubelet.dra.records import claims_file
from hardpoint.kubelet.dra.store import SPEC_PREFIX


def prepared_claims(options: Options) -> list[str]:
    """Each as namespace/name. Raises StateError."""
    return sorted(str(record) for record in claims_file(DraPaths(options)).read().values() if record.devices)


def files(options: Options) -> list[Path]:
    """In the order to unlink them. The patterns also catch half-written and set-aside copies."""
    paths = DraPaths(options)
    return [
        *paths.sockets(),
        *sorted(Path(options.cdi_dir).glob(f"*{SPEC_PREFIX}*")),
        *filter(Path.exists, (paths.sliced, paths.lock)),
        *sorted(paths.claims.parent.glob(f"*{paths.claims.name}*")),
    ]


async def slices(client: Client, node_name: str) -> list[str]:
    """API paths. Raises ApiError."""
    try:
        listed = await client.list_all(SLICES, fieldSelector=selector(node_name))
    except ApiError as error:
        if error.status != 404:  # a cluster from before DRA
            raise
        return []
    return [url(SLICES + "/{}", item["metadata"]["name"]) for item in listed]
