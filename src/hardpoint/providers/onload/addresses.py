"""The pod's `sfc-nic-ip` annotation."""

from collections.abc import Mapping, Sequence

from hardpoint.ports.network import IpInterface, parse_address

ANNOTATION = "sfc-nic-ip"
MAX_LENGTH = 4096


def pod_addresses(annotations: Mapping[str, str], pools: Sequence[str]) -> list[IpInterface | None]:
    """`pools` has the pool of each of the pod's ports. Gives each an address, or None. Raises ValueError."""
    text = annotations.get(ANNOTATION, "").strip()
    if not text:
        return [None] * len(pools)
    if len(text) > MAX_LENGTH:
        raise ValueError(f"the annotation {ANNOTATION} is longer than {MAX_LENGTH} characters")
    items = [item.strip() for item in text.split(",")]
    addresses = [
        parse_address(item, f"{item[:60]!r} in the annotation {ANNOTATION}") if item else None
        for item in (_by_pool(items, pools) if "=" in text else items)
    ]
    if len(addresses) != len(pools):
        raise ValueError(
            f"the annotation {ANNOTATION} needs one comma-separated item for each port: "
            f"it has {len(addresses)}, and the pod has {len(pools)}"
        )
    given = [address.ip for address in addresses if address]
    if len(set(given)) < len(given):
        raise ValueError(f"the annotation {ANNOTATION} gives two ports one address")
    return addresses


def _by_pool(items: Sequence[str], pools: Sequence[str]) -> list[str]:
    """In the order of the ports. A name only picks among the ports that the pod already has."""
    placed: dict[int, str] = {}
    for item in filter(None, items):
        name, equals, address = (part.strip() for part in item.partition("="))
        subject = f"{item[:60]!r} in the annotation {ANNOTATION}"
        if not equals:
            raise ValueError(f"{subject} has no pool; write POOL=ADDRESS for every item, or for none")
        ports = [at for at, pool in enumerate(pools) if name.lower() == pool.lower()] or [
            at for at, pool in enumerate(pools) if _last_part(name) == _last_part(pool)
        ]
        if not ports:
            raise ValueError(f"{subject} names no pool of the pod's ports, which are in {', '.join(pools)}")
        if (free := next((at for at in ports if at not in placed), None)) is None:
            raise ValueError(f"{subject} is one more than the pod has ports of that pool")
        placed[free] = address
    return [placed.get(at, "") for at in range(len(pools))]


def _last_part(name: str) -> str:
    return name.rpartition("/")[2].lower()
