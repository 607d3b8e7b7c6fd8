"""A core with one provider, whose scans a test writes by hand."""

from hardpoint import Device, Provider, Resource, Scan
from hardpoint.api.identity import Hardware
from hardpoint.core import events
from hardpoint.core.allocations import Holder
from hardpoint.core.apply import apply
from hardpoint.core.derive import derive
from hardpoint.core.grants import ContainerRequest, grant_to_container
from hardpoint.core.snapshot import Snapshot
from hardpoint.core.state import State

ONE, TWO = "a.b/one", "a.b/two"


def device(id, *hardware, **settings):
    return Device(id, hardware=hardware, **settings)


def char(numbers, shareable=False, companion=False):
    return Hardware("char", numbers, shareable, companion)


class Core:
    def __init__(self, resources, restored=()):
        """`resources` has each one's devices by its name."""
        self.now, self.kubelet = 100, "first"
        self.state, self.snapshot = State(links="/links"), Snapshot()
        self.send(events.Restored(restored, {}))
        self.configure(resources)

    def send(self, event):
        self.now += 0.001
        self.state = apply(self.state, event, self.now)
        self.snapshot = derive(self.state, self.now, self.snapshot)

    def configure(self, resources):
        """As after an edit of the config, so nothing of the last scan is listed as lost."""
        provider = Provider()
        self.send(events.Configured({}))
        self.send(events.Configured({"things": provider}))
        scan = Scan([Resource(name, devices) for name, devices in resources.items()])
        self.send(events.Scanned("things", provider, scan))

    def grant(self, resource, id, checkpoint=""):
        self.now += 0.1
        request = ContainerRequest(resource, [id], checkpoint)
        self.send(grant_to_container(self.state, self.snapshot, request, self.now)[0])

    def answer(self, pods, recorded=None, *, after=0.1, version="1", synced=True):
        """The kubelet answers. `pods` has each listed pod's devices, and is None if PodResources is silent.

        `recorded` has the same for the checkpoint, and is None if that cannot be read.
        """
        self.now += after
        listed = checkpoint = None
        if pods is not None:
            holders = [Holder(*held, "device-plugin", "ns", pod, "app") for pod in pods for held in pods[pod]]
            listed = events.PodList(frozenset(("ns", pod) for pod in pods), holders, synced=synced)
        if recorded is not None:
            grants = [
                events.RecordedGrant(f"uid-{pod}", "app", resource, (id,))
                for pod, devices in recorded.items()
                for resource, id in devices
            ]
            checkpoint = events.Checkpoint(version, grants)
        self.send(events.KubeletAsked(self.now, self.kubelet, listed, checkpoint))

    def see_running(self, *pods):
        self.send(events.ContainersRead(self.now, {(f"uid-{pod}", "app"): 1 for pod in pods}))

    def hold(self, *devices):
        """Each goes to a pod of its own, whose admission is then over."""
        for held in devices:
            self.grant(*held)
        pods = {f"pod{index}": [held] for index, held in enumerate(devices)}
        self.answer(pods, pods, after=10)

    @property
    def phases(self):
        return [allocation.phase for allocation in self.snapshot.allocations]

    @property
    def kept_back(self):
        """The devices that are present, and that no new pod may have."""
        offers = self.snapshot.offers.items()
        return {(name, id) for name, offer in offers for id in offer.statuses if offer.present(id)}
