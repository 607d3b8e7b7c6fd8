import asyncio
import sys
from types import SimpleNamespace

import pytest

from hardpoint._util.errors import ConfigError
from hardpoint.agent.config_map import ConfigMapWatch
from hardpoint.cli.own_agent import source_in_force
from hardpoint.config.lint import refuse_new_lint
from hardpoint.testing import simulate
from tests.fake_api import FakeApi
from tests.support import eventually, hardpoint, http_get, load, metric, reported

NITRO = "aws.ec2.nitro/nitro_enclaves"
FUSE = "devic.es/fuse"


def fuse(count):
    return f"devices: [{{name: fuse, groups: [{{count: {count}, paths: [{{path: /dev/fuse}}]}}]}}]\n"


@pytest.fixture(autouse=True)
def hardware(host):
    simulate(host.root, "nitro").plug("/dev/fuse")


async def test_a_config_maps_swap_is_applied_and_other_streams_are_left_alone(kubelet, start_agent, tmp_path):
    def swap(version, text):
        (tmp_path / version).mkdir()
        (tmp_path / version / "c.yaml").write_text(text)
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").rename(tmp_path / "..data")

    swap("..1", fuse(3))
    (tmp_path / "c.yaml").symlink_to("..data/c.yaml")
    await start_agent("--config", tmp_path / "c.yaml")
    await kubelet.until_allocatable(FUSE, 3)
    swap("..2", fuse(2))
    await kubelet.until_allocatable(FUSE, 2)
    assert len(kubelet.devices[FUSE]) == 2  # gone at once, not listed as lost
    swap("..3", "devices: []")
    await kubelet.until_allocatable(FUSE, 0)
    swap("..4", fuse(5))
    await kubelet.until_allocatable(FUSE, 5)
    assert sorted(kubelet.registrations) == [NITRO, FUSE, FUSE]


async def test_a_bad_edit_is_reported_and_the_old_config_kept(kubelet, start_agent, tmp_path):
    agent = await start_agent(config=fuse(3))
    await kubelet.until_allocatable(FUSE, 3)
    (tmp_path / "config.yaml").write_text(fuse("many"))
    await eventually(lambda: metric(agent.port, "hardpoint_config_valid") == 0)
    await eventually(lambda: "devices[0].groups[0].count" in reported(agent.port, "configRefusal"))
    (tmp_path / "config.yaml").unlink()
    await eventually(lambda: "No such file" in reported(agent.port, "configRefusal"))
    assert kubelet.allocatable(FUSE) == 3

    (tmp_path / "config.yaml").write_text(fuse(4))
    await kubelet.until_allocatable(FUSE, 4)
    assert metric(agent.port, "hardpoint_config_valid") == 1


async def test_a_change_of_api_waits_for_a_restart(kubelet, start_agent, tmp_path):
    agent = await start_agent(config="")
    await kubelet.until_allocatable(NITRO, 4)
    (tmp_path / "config.yaml").write_text("nitro: {api: dra, maxEnclaves: 2}")
    await kubelet.until_allocatable(NITRO, 2)
    assert reported(agent.port, "resources")[NITRO]["api"] == "device-plugin"
    await eventually(lambda: reported(agent.port, "pending") == ["the api of nitro"])
    doctor = await asyncio.to_thread(
        hardpoint, "doctor", "--plugin-directory", kubelet.plugin_directory, "--listen", f":{agent.port}"
    )
    assert "failure  config: the agent has not applied a change of the api of nitro" in doctor.stdout


STICK = """\
note: mine
devices:
  - name: stick
    owned-by: me
    groups:
      - usb: [{vendor: "0403", product: "6001", serial: A1}]
"""


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (STICK.replace("serial", "seriall"), "line 6: .*seriall: unknown key; did you mean serial"),
        (STICK.replace("groups", "grups"), "did you mean groups"),
        (STICK.replace("devices", "devcies"), "did you mean devices"),
        (STICK + "  - {name: other, owned-by: me}", r"line 7: devices\[1\].owned-by"),
        (STICK.replace("A1", ""), "serial: has no value"),
        (STICK.partition("\n  - name")[0], "devices: has no value"),
        (STICK.partition("\n      - usb")[0], "groups: has no value"),
        *((empty, "holds no setting") for empty in ("", "\ufeff\r\n", "# devices: []\n", "---\n", "{}\n")),
    ],
)
def test_a_change_may_not_bring_a_slip_that_a_start_lets_pass(text, words):
    with pytest.raises(ConfigError, match=words):
        refuse_new_lint(load(STICK).lint, load(text).lint)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (STICK, "# moved down\n" + STICK.replace("devices:", "devices:\n  - name: first")),
        (STICK, "devices: []"),
        ("", "# still nothing"),
        ("nitro:\nsgx: {}", "nitro:\nsgx: {enabled: false}"),
    ],
)
def test_a_slip_that_is_in_use_already_stops_no_change(before, after):
    assert refuse_new_lint(load(before).lint, load(after).lint) is None


async def test_a_slip_or_a_slow_write_takes_no_device_away(kubelet, start_agent, tmp_path):
    agent, file = await start_agent(config=f"note: mine\n{fuse(3)}"), tmp_path / "config.yaml"
    await kubelet.until_allocatable(FUSE, 3)
    for text, words in ((fuse(3).replace("groups", "grups"), "grups"), ("# nothing\n", "no setting")):
        file.write_text(text)
        await eventually(lambda words=words: words in reported(agent.port, "configRefusal"))
        assert (metric(agent.port, "hardpoint_config_valid"), kubelet.allocatable(FUSE)) == (0, 3)

    with file.open("w") as slowly:
        for line in ["note: mine\n", *["# valid so far, with no devices\n"] * 30, fuse(4)]:
            print(line, end="", file=slowly, flush=True)
            await asyncio.sleep(0.03)
    await kubelet.until_allocatable(FUSE, 4)
    assert metric(agent.port, "hardpoint_config_valid") == 1
    assert kubelet.registrations.count(FUSE) == 1


FRAGILE_AGENT = """
import os
from hardpoint import Device, Provider, Resource, Scan, run

class Fragile(Provider, frozen=True):
    count: int = 1

    def __post_init__(self):
        if self.count > 1 and os.path.exists(os.environ["FAULT"]):
            raise KeyError("not a ConfigError")

    def scan(self, host, held):
        return Scan([Resource("example.com/fragile", [Device(str(n)) for n in range(self.count)])])

run(fragile=Fragile)
"""


async def test_a_reload_that_fails_in_any_other_way_is_reported_and_tried_again(
    kubelet, start_agent, tmp_path
):
    fault = tmp_path / "fault"
    fault.touch()
    command = [sys.executable, "-c", FRAGILE_AGENT]
    agent = await start_agent(config="fragile: {count: 1}", command=command, env={"FAULT": str(fault)})
    await kubelet.until_allocatable("example.com/fragile", 1)
    (tmp_path / "config.yaml").write_text("fragile: {count: 2}")
    await eventually(lambda: metric(agent.port, "hardpoint_config_valid") == 0)
    await eventually(lambda: "not a ConfigError" in reported(agent.port, "configRefusal"))
    assert kubelet.allocatable("example.com/fragile") == 1

    fault.unlink()
    await kubelet.until_allocatable("example.com/fragile", 2)
    assert metric(agent.port, "hardpoint_config_valid") == 1


SLIPS = {
    "bad": fuse("many"),
    "gone": None,
    "empty": "\n",
    "misspelt": fuse(3).replace("count", "cuont"),
    "unusable": fuse(2) + "kubeconfig: /nowhere\n",
}


@pytest.mark.parametrize("slip", SLIPS.values(), ids=SLIPS)
async def test_a_slip_keeps_no_agent_from_starting_while_a_pod_holds_a_device(
    kubelet, start_agent, tmp_path, slip
):
    file = tmp_path / "c.yaml"
    file.write_text(fuse(3))
    agent = await start_agent("--config", file)
    await kubelet.until_allocatable(FUSE, 3)
    await kubelet.admit("holder", FUSE)
    copy = agent.state_dir / "last-config.json"
    await eventually(copy.exists)
    await agent.stop()
    await kubelet.until_allocatable(FUSE, 0)

    file.write_text(slip) if slip else file.unlink()
    agent = await start_agent("--config", file)
    await kubelet.until_allocatable(FUSE, 3)
    status, why = http_get(agent.port, "/readyz")
    assert (status, "in force" in why, metric(agent.port, "hardpoint_config_valid")) == (503, True, 0)

    file.write_text(fuse(4))
    await kubelet.until_allocatable(FUSE, 4)
    await eventually(lambda: http_get(agent.port, "/readyz")[0] == 200)

    # With no holder there is nothing to protect, so a bad file stops the agent's start.
    kubelet.delete("holder")
    await eventually(lambda: not copy.exists())
    await agent.stop()
    file.write_text(fuse("many"))
    refused = hardpoint("agent", "--config", file, "--state-dir", agent.state_dir)
    assert (refused.returncode != 0, "count" in refused.stderr) == (True, True)


async def test_a_config_maps_edit_does_not_wait_for_its_volume(kubelet, start_agent, tmp_path, monkeypatch):
    def edit(text):
        item = {"metadata": {"name": "own"}, "data": {"config.yaml": text}}
        api.put("/api/v1/namespaces/default/configmaps", item)

    with FakeApi(tmp_path) as api:
        edit(fuse(1))
        agent = await start_agent(*api.flags, "--config-map", "own", config=fuse(1))
        for count in (2, 3):
            edit(fuse(count))
            await kubelet.until_allocatable(FUSE, count)
        in_its_pod = {
            "HARDPOINT_CONFIG": str(tmp_path / "config.yaml"),
            "HARDPOINT_CONFIG_MAP": "own",
            "HARDPOINT_LISTEN": f"127.0.0.1:{agent.port}",
        }
        assert source_in_force({"config": in_its_pod["HARDPOINT_CONFIG"]}).read() == fuse(1).encode()
        for name, value in in_its_pod.items():
            monkeypatch.setenv(name, value)
        assert source_in_force({"config": in_its_pod["HARDPOINT_CONFIG"]}).read() == fuse(3).encode()
        edit(fuse("many"))
        await eventually(lambda: metric(agent.port, "hardpoint_config_valid") == 0)
        assert kubelet.allocatable(FUSE) == 3
        edit(fuse(1))
        await kubelet.until_allocatable(FUSE, 1)
        assert api.count(containing="configmaps") == 2  # one list and one watch

        api.delete("/api/v1/namespaces/default/configmaps", "own")
        await eventually(lambda: "no ConfigMap default/own" in reported(agent.port, "configRefusal"))
        assert kubelet.allocatable(FUSE) == 1


async def test_a_watch_that_keeps_failing_leaves_the_config_to_the_file(monkeypatch):
    now, contents = [0], []
    monkeypatch.setattr("hardpoint._util.logs.time", SimpleNamespace(monotonic=lambda: now[0]))

    async def mirror(path, error_log, **_):
        yield {"own": {"data": {"config.yaml": "new"}}}
        error_log.report("forbidden")
        for now[0] in (60, 121):
            contents.append(watch.content)
        error_log.clear()
        contents.append(watch.content)

    watch = ConfigMapWatch("own", "config.yaml", lambda: None)
    await watch.run(SimpleNamespace(namespace="default", mirror=mirror))
    assert (contents, watch.content) == ([b"new", None, b"new"], None)
