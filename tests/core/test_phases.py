"""Where each fact leads from each phase of an allocation."""

import pytest

from hardpoint.core.allocations import TRANSITIONS, Allocation, Fact, Phase

# A dot says that it stays as it is.
TABLE = """
                    granted      running      unlisted     terminating  detaching  released
LISTED              running      .            running      running      running    .
ABSENT              .            unlisted     .            .            .          .
STILL_ABSENT        terminating  unlisted     terminating  .            .          .
GIVEN_AGAIN         terminating  terminating  terminating  .            .          .
REFUSED             released     .            .            .            .          .
UNPREPARED          .            terminating  terminating  .            .          .
CONTAINERS_STOPPED  .            .            .            detaching    .          .
DETACHED            .            .            .            .            released   .
"""
PHASES, *ROWS = map(str.split, TABLE.strip().splitlines())


def allocation(phase):
    return Allocation("a.b/c", "id", "device-plugin", Phase(phase), since=1)


def test_the_table_has_every_phase_and_fact():
    assert (list(Phase), [fact.name for fact in Fact]) == (PHASES, [row[0] for row in ROWS])


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[0])
def test_where_a_fact_leads(row):
    fact, *outcomes = row
    for phase, outcome in zip(PHASES, outcomes, strict=True):
        before = allocation(phase)
        after = before.after(Fact[fact], now=2)
        assert after is before if outcome == "." else after.phase == outcome, phase


def test_a_phase_begins_anew_unless_an_absence_was_only_confirmed():
    kept_time = {phase for phase, fact in TRANSITIONS if allocation(phase).after(fact, now=2).since == 1}
    assert kept_time == {Phase.UNLISTED}
    assert allocation("unlisted").after(Fact.LISTED, now=2).since == 2


def test_only_some_phases_count_as_taken_for_the_kubelet():
    assert [phase for phase in Phase if allocation(phase).is_active] == ["granted", "running", "unlisted"]
