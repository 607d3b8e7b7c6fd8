"""Who may read the agent's pages, which name pods, paths and serial numbers.

The API server's proxy passes on nothing of who is asking, so a client proves that it may read the cluster by
sending a key. The key is a random annotation of the Node. An agent that has never seen one, because it has no
API access, takes its pod's UID. Root on the node needs no key over loopback.
"""

import hmac
import ipaddress
import os
import re
import secrets
import socket
import struct
from typing import TYPE_CHECKING

from hardpoint._util.aio import reconcile
from hardpoint._util.gosyntax import split_address
from hardpoint.linux.addresses import is_loopback

if TYPE_CHECKING:
    from hardpoint.controllers.node.mirror import NodeMirror

KEY_ANNOTATION = "hardpoint/page-key"
KEY_HEADER = "Hardpoint-Keys"  # It has every key that the client knows, with spaces between them.
REFUSAL = "this page needs the Node's page key"

_KEY = re.compile(r"[-\w]{32,128}", re.ASCII)
# The kubelet mounts these two files from a directory that is named for the pod's UID.
_KUBELET_MOUNT = re.compile(
    r"^(?:\S+ ){3}\S*/([-0-9a-f]{32,36})/(?:etc-hosts /etc/hosts|containers/\S+ /dev/termination-log) ",
    re.MULTILINE,
)


class PageAccess:
    def __init__(self) -> None:
        self._key = _pod_uid()

    def admits(self, connection: socket.socket, offered_keys: str) -> bool:
        key = self._key.encode()
        if any(hmac.compare_digest(offered.encode(), key) for offered in offered_keys.split()):
            return True
        return _loopback_user(connection) in (0, os.geteuid())

    async def follow_node(self, mirror: "NodeMirror", listen: str) -> None:
        """Takes the Node's key, and gives it a new one if it has none. A node's agents share one key."""
        if not _reaches_the_network(listen):
            return

        async def take_key() -> None:
            node = await mirror.current()
            if node is None:
                return
            key = (node["metadata"].get("annotations") or {}).get(KEY_ANNOTATION, "")
            if not _KEY.fullmatch(key):
                key = secrets.token_urlsafe(24)
                await mirror.write_limit.wait()
                await mirror.patch_status({"metadata": {"annotations": {KEY_ANNOTATION: key}}})
            self._key = key

        await reconcile("publishing the page key", take_key, on=[mirror.latest])


def _reaches_the_network(listen: str) -> bool:
    if not listen:
        return False
    host, _ = split_address(listen)
    return not is_loopback(host)


def _pod_uid() -> str:
    """This works in any pod, such as a replaced plugin's. Outside a pod it is empty."""
    try:
        with open("/proc/self/mountinfo", errors="replace") as mounts:
            found = _KUBELET_MOUNT.search(mounts.read())
    except FileNotFoundError:  # `scan --host-root` also runs where there is no /proc.
        return ""
    return found[1] if found else ""


def _loopback_user(connection: socket.socket) -> int | None:
    """Who owns the other end. Loopback proves little, as a mesh's sidecar sends strangers through it."""
    peer_host, peer_port, *_ = connection.getpeername()
    own_host, own_port, *_ = connection.getsockname()
    peer = _plain_address(peer_host)
    if not peer.is_loopback:
        return None
    own = _plain_address(own_host)
    tables = {"tcp" if peer.version == 4 else "tcp6": b""}
    if peer.version == 4:
        tables["tcp6"] = bytes(10) + b"\xff\xff"  # An IPv6 socket may speak IPv4.
    for table, prefix in tables.items():
        ends = [_as_in_proc(prefix + peer.packed, peer_port), _as_in_proc(prefix + own.packed, own_port)]
        owner = _socket_owner(f"/proc/self/net/{table}", ends)
        if owner is not None:
            return owner
    return None


def _plain_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address


def _as_in_proc(address: bytes, port: int) -> str:
    words = struct.unpack(f"={len(address) // 4}I", address)
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"


def _socket_owner(table: str, ends: list[str]) -> int | None:
    try:
        with open(table) as rows:
            for row in rows:
                fields = row.split()
                # A socket that has been closed has no inode, and shows as root's.
                if fields[1:3] == ends and fields[9] != "0":
                    return int(fields[7])
    except FileNotFoundError:  # The kernel has no IPv6.
        pass
    return None
