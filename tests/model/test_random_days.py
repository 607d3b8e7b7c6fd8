"""The oracle has no objection to any day that can be drawn."""

from collections import Counter

import pytest

from tests.model.machine import STEPS_A_DAY, random_day, shortest
from tests.soak.support import SEED

PARTS = 4
QUICK_STEPS, SOAK_STEPS, SOAK_PARTS = 720, 1_000_000, 20


def pytest_generate_tests(metafunc):
    steps, parts = (SOAK_STEPS, SOAK_PARTS) if metafunc.config.getoption("--soak") else (QUICK_STEPS, PARTS)
    days = range(100_000 * SEED, 100_000 * SEED + -(-steps // STEPS_A_DAY))
    metafunc.parametrize("seeds", [days[part::parts] for part in range(parts)])


@pytest.mark.timeout(3600)
def test_random_days(seeds):
    counts = Counter()
    for seed in seeds:
        try:
            counts += random_day(seed)
        except Exception as error:
            error.add_note(f"random_day({seed}) comes down to:\n{shortest(error)}")
            raise
    print(dict(counts))
    assert counts["steps"] == len(seeds) * STEPS_A_DAY
    assert counts["starts"] > counts["grants"] > counts["steps"] / 50
