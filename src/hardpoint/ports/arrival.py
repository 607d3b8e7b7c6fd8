"""One start of a container: what its ports share on their way into the pod, and their last steps there."""

import errno
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from hardpoint.api.model import NetworkData, Sandbox
from hardpoint.linux.netdev import spare_name
from hardpoint.ports import announcing, health, identity, ipam, links, netns, pod_network, reservations
from hardpoint.ports.links import Link, Socket
from hardpoint.ports.network import Wanted, link_name
from hardpoint.ports.record import InPod, PortRecord, SavedChild, SavedLink, without_prefixes
from hardpoint.ports.reservations import AddressReservation


class Arrival:
    """Call it in the node's network namespace, where IPAM plugins must run. `pod` leads to the pod's."""

    def __init__(
        self,
        sandbox: Sandbox,
        namespace: int,
        pod: Socket,
        records: Mapping[str, PortRecord],
        reserved: Mapping[str, AddressReservation],
        cni_bin_dir: str,
        save: Callable[[str, PortRecord], None],
    ) -> None:
        self.sandbox = sandbox
        self.namespace = namespace
        self.pod = pod
        self.records = dict(records)  # as they are on disk, by device ID
        self._earlier = records
        self._reserved = reserved
        self._cni_bin_dir = cni_bin_dir
        self._save = save

    def store(self, device_id: str, record: PortRecord) -> None:
        if record != self.records.get(device_id):
            self._save(device_id, record)
            self.records[device_id] = record

    def reserve(self, device_id: str, record: PortRecord, own_link: int = 0) -> None:
        """Raises ValueError if something else on the node has one of its addresses."""
        wanted = AddressReservation(str(self.sandbox), without_prefixes(record.in_pod))
        reservations.reserve(device_id, wanted, self._reserved, own_link)

    def choose_name(self, port: Wanted, taken: set[str]) -> str:
        """Raises ValueError if its name is taken, since its container's variable already has that name."""
        if port.name in taken and not self._may_take_spare_name(port):
            remedy = "" if port.network.name else "; give it another with network.name"
            cause = "the pod has another interface of that name"
            raise ValueError(f"{port.id} cannot be named {port.name}: {cause}{remedy}")
        return links.free_name(port.name, spare_name(port.driver, port.id), taken)

    def _may_take_spare_name(self, port: Wanted) -> bool:
        if port.bond:  # The variable names the bond.
            return True
        if port.network.name:
            return False
        is_coming_back = port.id in self._earlier
        has_sibling = any(
            isinstance(record, SavedChild) and record.pod and record.pod.name == port.name
            for record in self.records.values()
        )
        return is_coming_back or has_sibling

    def plan_network(self, port: Wanted, name: str) -> InPod:
        """With the lease that it is going to take. Raises ValueError."""
        if port.network.ipam is None:
            return InPod(port.driver, name, port.network, bond=port.bond)
        sandbox = self.sandbox
        arguments = {
            "K8S_POD_NAMESPACE": sandbox.namespace,
            "K8S_POD_NAME": sandbox.pod,
            "K8S_POD_UID": sandbox.uid,
            "K8S_POD_INFRA_CONTAINER_ID": sandbox.id,
        }
        interface = link_name(port.bond or name, port.network.vlan)
        lease = ipam.Lease(
            self._cni_bin_dir, port.network.ipam, sandbox.id, sandbox.netns, interface, arguments
        )
        ipam.check_installed(lease)
        return InPod(port.driver, name, replace(port.network, ipam=None), lease, port.bond)

    def finish(self, device_ids: list[str]) -> dict[str, NetworkData]:
        """Gives those ports, which are in the pod by now, the networks in their records."""
        ports = self._find(device_ids)
        addressed = {}  # the port itself, its bond, or a VLAN
        for device_id, port in ports.items():
            health.note(device_id, port)
            with netns.inside(self.namespace):
                addressed[device_id] = pod_network.raise_links(self.pod, port, self._in_pod(device_id))

        unleased = [device_id for device_id in ports if self._in_pod(device_id).awaits_lease]
        if unleased:  # a plugin such as dhcp talks over the link
            health.await_carrier(self.pod, ports)
        for device_id in unleased:
            self._take_lease(device_id)

        announcements: dict[int, list[str]] = {}
        for device_id, port in ports.items():
            for index, own in self._configure(device_id, port, addressed[device_id]):
                announcements.setdefault(index, []).extend(own)
        announcing.announce(self.sandbox, announcements)
        if not unleased:
            health.await_carrier(self.pod, ports)
        return {
            device_id: NetworkData(link.name, link.mac, self.records[device_id].in_pod)
            for device_id, link in addressed.items()
        }

    def _in_pod(self, device_id: str) -> InPod:
        wanted = self.records[device_id].pod
        assert wanted, "a record gets its network before it is stored"
        return wanted

    def _find(self, device_ids: list[str]) -> dict[str, Link]:
        present = links.all_links(self.pod)
        ports = {}
        for device_id in device_ids:
            port = identity.in_pod(present, self.records[device_id])
            if port is None:
                raise OSError(errno.ENODEV, f"{device_id} is not in the pod after its move")
            ports[device_id] = port
        return ports

    def _take_lease(self, device_id: str) -> None:
        wanted = self._in_pod(device_id)
        assert wanted.lease
        if device_id in self._earlier:  # an agent was killed, perhaps after it had taken one
            ipam.release(wanted.lease)
        record = replace(self.records[device_id], pod=replace(wanted, lease=ipam.take(wanted.lease)))
        self.reserve(device_id, record)
        self.store(device_id, record)

    def _configure(self, device_id: str, port: Link, addressed: Link) -> list[tuple[int, list[str]]]:
        """What is kept goes on the port, as on the node. Gives each link's index with its addresses."""
        record, wanted = self.records[device_id], self._in_pod(device_id)
        if wanted.network.keep and isinstance(record, SavedLink):
            pod_network.add_kept(self.pod, port, record)
        pod_network.add_given(self.pod, addressed, wanted)
        kept = [address.local for address in record.kept]
        return [(port.ifindex, kept), (addressed.ifindex, without_prefixes(wanted.given))]
