"""The agent's /metrics, from its counters and the snapshot."""

from collections.abc import Collection, Iterator, Mapping

from prometheus_client import REGISTRY, Counter, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hardpoint._util import counters, metrics
from hardpoint.api.conditions import Kind
from hardpoint.config import DEVICES
from hardpoint.core.snapshot import Fault, Snapshot

GAUGES = {
    "hardpoint_registered": ("1 while the kubelet is listening for this resource.", metrics.REGISTERED),
    "hardpoint_yielded": ("1 while this resource is left to a replaced plugin.", metrics.YIELDED),
    "hardpoint_observed_differences": (
        "Healthy device IDs that only hardpoint or only the kubelet has.",
        metrics.OBSERVED_DIFFERENCES,
    ),
}


def render(snapshot: Snapshot, config_valid: bool) -> bytes:
    # rate() misses a counter's first step unless it starts at 0.
    for name in snapshot.offers:
        for metric in (counters.ALLOCATIONS, counters.ALLOCATION_ERRORS, counters.DURATIONS):
            metric.labels(name)
    for result in ("success", "failure"):
        counters.CONFIG_RELOADS.labels(result)

    class Agent(Collector):
        def collect(self) -> Iterator[Metric]:
            yield from REGISTRY.collect()
            yield from _devices(snapshot)
            yield _faults(snapshot.faults)
            for name, (meaning, gauge) in GAUGES.items():
                yield _family(GaugeMetricFamily, name, meaning, gauge.copy())  # The loop runs meanwhile.
            meaning = "0 while the config file is bad and an older one is in use."
            yield GaugeMetricFamily("hardpoint_config_valid", meaning, config_valid)
            yield from _generic_device_plugin(snapshot)

    return generate_latest(Agent())


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily], name: str, meaning: str, values: Mapping[str, float]
) -> Metric:
    family = kind(name, meaning, labels=["resource"])
    for resource, value in sorted(values.items()):
        family.add_metric([resource], value)
    return family


def _devices(snapshot: Snapshot) -> Iterator[Metric]:
    devices = GaugeMetricFamily("hardpoint_devices", "Devices, by health.", labels=["resource", "health"])
    for name, offer in snapshot.offers.items():
        counts = dict.fromkeys((kind.word for kind in Kind), 0) | {"healthy": len(offer.schedulable)}
        for condition in offer.conditions.values():
            counts[condition.kind.word] += 1
        for health, count in counts.items():
            devices.add_metric([name, health], count)
    yield devices

    missing = dict.fromkeys(snapshot.baselines, 0)
    missing |= {name: shortfall.count for name, shortfall in snapshot.shortfalls.items()}
    meaning = "How many fewer devices there are than this node has had, or than `expect` asks for."
    yield _family(GaugeMetricFamily, "hardpoint_devices_missing", meaning, missing)

    labels = ["resource", "device", "api", "namespace", "pod", "container"]
    held = GaugeMetricFamily(
        "hardpoint_device_held", "1 for each device that a container holds.", labels=labels
    )
    rows = {
        (*holder.device, holder.api, holder.namespace, holder.pod, holder.container)
        for holder in snapshot.holders
        if holder.pod
    }
    for row in sorted(row for row in rows if row[0] in snapshot.offers):
        held.add_metric(row, 1)
    yield held

    yield GaugeMetricFamily(
        "hardpoint_warnings", "Warnings that `hardpoint scan` prints.", len(snapshot.warnings)
    )


def _faults(faults: Collection[Fault]) -> Metric:
    labels = ["resource", "device", "namespace", "pod", "container", "fault"]
    meaning = "1 for each held device that is lost or unhealthy, or whose container is stale."
    family = GaugeMetricFamily("hardpoint_held_device_fault", meaning, labels=labels)
    alarming = ((fault.holder, fault.kind) for fault in faults if not fault.cordoned)
    rows = {
        (*holder.device, holder.namespace, holder.pod, holder.container, kind) for holder, kind in alarming
    }
    for row in sorted(rows):
        family.add_metric(row, 1)
    return family


def _generic_device_plugin(snapshot: Snapshot) -> Iterator[Metric]:
    """The names that dashboards for generic-device-plugin use."""
    offers = {name: offer for name, offer in snapshot.offers.items() if offer.key.startswith(f"{DEVICES}/")}
    if not offers:
        return
    present = {name: sum(map(offer.present, offer.devices)) for name, offer in offers.items()}
    given, registrations = _totals(counters.ALLOCATIONS), _totals(counters.REGISTRATIONS)
    allocations = {name: given[name] for name in offers}
    restarts = {name: max(registrations.get(name, 0) - 1, 0) for name in offers}
    prefix = "generic_device_plugin"
    yield _family(GaugeMetricFamily, f"{prefix}_devices", "Devices that are present.", present)
    yield _family(CounterMetricFamily, f"{prefix}_allocations", "Containers given devices.", allocations)
    yield _family(CounterMetricFamily, f"{prefix}_restarts", "Registrations after the first.", restarts)


def _totals(counter: Counter) -> dict[str, float]:
    samples = (sample for family in counter.collect() for sample in family.samples)
    return {sample.labels["resource"]: sample.value for sample in samples}
