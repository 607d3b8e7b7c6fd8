"""What the last release showed its users is kept. Additions pass; removals and changes fail."""

import pytest

from hardpoint.config import Source
from hardpoint.config.values import load_pools
from hardpoint.providers import installed
from tests.released.commands import commands
from tests.released.files import LATEST, released, without_additions
from tests.released.hardware import CONFIGS, full_host, scan, without_wording
from tests.released.metrics import agent_metrics, webhook_metrics
from tests.support import load

EXAMPLES = released("examples.json", LATEST)


def broken(name, present):
    return [fact for fact in released(name, LATEST) if fact not in present]


def test_commands_and_flags():
    assert broken("commands.txt", commands()) == []


async def test_the_agents_metrics(short_path):
    assert broken("agent-metrics.txt", await agent_metrics(short_path)) == []


def test_the_webhooks_metrics(tmp_path):
    assert broken("webhook-metrics.txt", webhook_metrics(tmp_path)) == []


@pytest.mark.parametrize("name", [name for name in EXAMPLES if EXAMPLES[name].startswith("# config.yaml")])
def test_each_config_of_the_manual_loads_without_a_warning(name):
    assert load(EXAMPLES[name]).warnings == ()


@pytest.mark.parametrize("name", [name for name in EXAMPLES if EXAMPLES[name].startswith("# values.yaml")])
def test_each_values_file_of_the_manual_loads_without_a_warning(name):
    pools = load_pools(Source(installed, "values.yaml", environ={}), EXAMPLES[name].encode())
    assert pools["default"].warnings == ()


@pytest.mark.parametrize("config", CONFIGS)
def test_scan_gives_the_same_resources_device_ids_and_files(host, config):
    promised = without_wording(released(f"scan-{config}.json", LATEST))
    present = without_wording(scan(full_host(host.root), config))
    assert without_additions(present, promised) == promised


@pytest.mark.parametrize(
    ("present", "passes"),
    [
        ({"devices": [{"id": "a", "new": 1}], "new": 1}, True),
        ({"devices": [{"id": "b"}]}, False),
        ({"devices": [{}]}, False),
        ({"devices": []}, False),
        ({"devices": [{"id": "a"}, {"id": "b"}]}, False),
    ],
)
def test_only_a_new_key_counts_as_an_addition(present, passes):
    promised = {"devices": [{"id": "a"}]}
    assert (without_additions(present, promised) == promised) == passes
