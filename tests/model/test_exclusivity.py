"""Never two holders, free hardware is always offered again, and recovery stops only what is stale."""

import contextlib

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from tests.model.machine import Entry, Machine
from tests.soak.support import SEED

STEPS, SEEDS = 50, 4
APIS = ("device-plugin", "dra")


def switch_the_rule_off(monkeypatch):
    """Exclusivity then follows the ID alone."""
    monkeypatch.setattr("hardpoint.core.offers._withheld", lambda *_: {})
    monkeypatch.setattr("hardpoint.core.offers._still_running", lambda *_: {})
    monkeypatch.setattr("hardpoint.core.grants.is_in_the_way", lambda *_: False)
    monkeypatch.setattr("hardpoint.providers.files.units.Holders.held_hardware", lambda _: [])


def explore(number, steps):
    """Shrinking a failure would take minutes, so it is printed whole."""
    Machine.steps = Machine.grants = Machine.recoveries = 0
    chosen = settings(
        max_examples=steps // STEPS + 2,
        stateful_step_count=STEPS,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    while Machine.steps < steps:
        run_state_machine_as_test(seed(number + Machine.steps)(lambda: Machine()), settings=chosen)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("number", range(SEEDS))
def test_random_days(request, number):
    explore(1000 * SEED + number, (100_000 if request.config.getoption("--soak") else 2400) // SEEDS)
    assert Machine.grants > Machine.steps / 200


def test_without_the_rule_random_days_find_two_holders(monkeypatch):
    switch_the_rule_off(monkeypatch)
    monkeypatch.setattr(Machine, "check_offers", lambda _: None)
    monkeypatch.setattr(Machine, "check_reports", lambda _: None)
    with pytest.raises(AssertionError, match="two holders"):
        explore(0, 2400)


def truncated_claims(machine, _):
    machine.truncate_claims(restarted=True)
    machine.force_delete_pod(0, noticed=True)


# While a pod holds the stick `a`: how the entry finds it, and what happens.
UPSETS = {
    "twin": ("nodes", lambda machine, _: machine.plug_or_unplug("twin", 0)),
    "second-dongle": ("bundle", lambda machine, _: machine.plug_or_unplug("b", 0)),
    "renamed": ("glob", lambda machine, _: machine.rename_entry("one", "two")),
    "respelt": ("glob", lambda machine, api: machine.edit_entry("one", Entry("by-id", 1, api))),
    "two-entries": ("glob", lambda machine, api: machine.edit_entry("two", Entry("nodes", 1, api))),
    "truncated-claims": ("glob", truncated_claims),
}


@pytest.mark.parametrize("rule", ["on", "off"])
@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("upset", UPSETS)
def test_each_ordinary_event_gives_two_holders_only_without_the_rule(monkeypatch, upset, api, rule):
    if rule == "off":
        switch_the_rule_off(monkeypatch)
    (spelling, happen), machine = UPSETS[upset], Machine()
    with contextlib.ExitStack() as stack:
        stack.callback(machine.teardown)
        machine.begin(Entry(spelling, 1, api), "a")
        machine.start_another_pod(0, 0)
        happen(machine, api)
        if rule == "off":
            stack.enter_context(pytest.raises(AssertionError, match="two holders"))
        for entry in (0, 0, 1, 1):
            machine.start_another_pod(entry, 0)
            machine.check_offers()
        assert len(machine.node.pods) == len(machine.sticks)
