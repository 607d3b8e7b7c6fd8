"""The figures that /metrics shows. They are plain values, so only a scrape loads prometheus_client."""

import bisect
import math
from collections import Counter, defaultdict

DURATION_BOUNDS = (0.0001, 0.001, 0.01, 0.1, 1, 10, math.inf)  # in seconds


class Durations:
    def __init__(self) -> None:
        self.counts = [0] * len(DURATION_BOUNDS)  # Each duration counts under the first bound that it fits.
        self.total_seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(DURATION_BOUNDS, seconds)] += 1
        self.total_seconds += seconds


# The present state, by resource.
REGISTERED: dict[str, int] = {}
YIELDED: dict[str, int] = {}
OBSERVED_DIFFERENCES: dict[str, int] = {}

# What has happened since the start, by resource.
REGISTRATIONS: Counter[str] = Counter()
ALLOCATIONS: Counter[str] = Counter()
ALLOCATION_ERRORS: Counter[str] = Counter()
DURATIONS: defaultdict[str, Durations] = defaultdict(Durations)

CONFIG_RELOADS = Counter(success=0, failure=0)


def count_allocation(resource: str, seconds: float, given: int, refused: bool) -> None:
    DURATIONS[resource].add(seconds)
    if refused:
        ALLOCATION_ERRORS[resource] += 1
    else:
        ALLOCATIONS[resource] += given
