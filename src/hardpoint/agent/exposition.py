"""The agent's /metrics, from its counters and the snapshot."""

import itertools
from collections.abc import Collection, Iterator, Mapping

from prometheus_client import REGISTRY, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from hardpoint._util import metrics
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
    """It runs beside the event loop, so it copies each figure before it goes through it."""

    class Agent(Collector):
        def collect(self) -> Iterator[Metric]:
            yield from REGISTRY.collect()
            yield from _counters(snapshot)
            yield _durations(snapshot)
            yield from _devices(snapshot)
            yield _faults(snapshot.faults)
            for name, (meaning, gauge) in GAUGES.items():
                yield _family(GaugeMetricFamily, name, meaning, gauge.copy())
            meaning = "0 while the config file is bad and an older one is in use."
            yield GaugeMetricFamily("hardpoint_config_valid", meaning, config_valid)
            yield from _generic_device_plugin(snapshot)

    return generate_latest(Agent())


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    meaning: str,
    values: Mapping[str, float],
    label: str = "resource",
) -> Metric:
    family = kind(name, meaning, labels=[label])
    for key, value in sorted(values.items()):
        family.add_metric([key], value)
    return family


def _counters(snapshot: Snapshot) -> Iterator[Metric]:
    # rate() misses a counter's first step unless it starts at 0.
    zeroes = dict.fromkeys(snapshot.offers, 0)
    meaning = "Containers or claims that were given devices."
    yield _family(CounterMetricFamily, "hardpoint_allocations", meaning, zeroes | metrics.ALLOCATIONS)
    meaning = "Requests for devices that were refused."
    yield _family(
        CounterMetricFamily, "hardpoint_allocation_errors", meaning, zeroes | metrics.ALLOCATION_ERRORS
    )
    meaning = "Registrations with the kubelet."
    yield _family(CounterMetricFamily, "hardpoint_registrations", meaning, dict(metrics.REGISTRATIONS))
    meaning = "Changes of the config file."
    yield _family(CounterMetricFamily, "hardpoint_config_reloads", meaning, metrics.CONFIG_RELOADS, "result")


def _durations(snapshot: Snapshot) -> Metric:
    meaning = "Time taken to answer a request for devices."
    family = HistogramMetricFamily("hardpoint_allocation_duration_seconds", meaning, labels=["resource"])
    bounds = list(map(floatToGoString, metrics.DURATION_BOUNDS))
    by_resource = dict.fromkeys(snapshot.offers, metrics.Durations()) | metrics.DURATIONS
    for resource, durations in sorted(by_resource.items()):
        buckets = list(zip(bounds, itertools.accumulate(durations.counts), strict=True))
        family.add_metric([resource], buckets, durations.total_seconds)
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
    allocations = {name: metrics.ALLOCATIONS[name] for name in offers}
    restarts = {name: max(metrics.REGISTRATIONS[name] - 1, 0) for name in offers}
    prefix = "generic_device_plugin"
    yield _family(GaugeMetricFamily, f"{prefix}_devices", "Devices that are present.", present)
    yield _family(CounterMetricFamily, f"{prefix}_allocations", "Containers given devices.", allocations)
    yield _family(CounterMetricFamily, f"{prefix}_restarts", "Registrations after the first.", restarts)
