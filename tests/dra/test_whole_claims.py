"""A container that names a whole claim gets its requests as if they were one."""

from hardpoint.testing import simulate
from tests.dra.test_claims import CPUS, STICKS, plug_stick, slot, stick
from tests.dra_kubelet import cdi_devices, claim, result, until_published
from tests.support import eventually


def cdi_names(outcome, request=""):
    """What the kubelet gives a container that names this request, or the whole claim."""
    devices = [device for device in outcome.devices if not request or request in device.request_names]
    return [name for device in devices for name in device.cdi_device_ids]


def given(agent, outcome, request=""):
    """Its files and its variables. As in a runtime, a later edit wins."""
    specs, files, variables = cdi_devices(agent.cdi_dir), {}, {}
    for name in cdi_names(outcome, request):
        files |= {node["path"]: node["hostPath"] for node in specs[name].get("deviceNodes", ())}
        variables |= dict(entry.split("=", 1) for entry in specs[name].get("env", ()))
    return files, variables


async def test_variables_describe_all_requests(host, api, kubelet, start_driver):
    simulate(host.root, "nitro")
    agent = await start_driver(config="nitro: {advertiseCpus: true}")
    cpus = [result(CPUS, f"nitro_enclaves_cpus_{number}", "ab"[number % 2]) for number in range(4)]
    claim(api, "both", slot(0, request="a"), slot(1, request="b"), *cpus)
    (outcome,) = await kubelet.prepare("both")
    assert given(agent, outcome)[1] == {
        "NITRO_ENCLAVES_CID": "1000",
        "NITRO_ENCLAVES_CIDS": "1000,1001",
        "NITRO_ENCLAVES_CPUS": "4",
    }
    assert given(agent, outcome, "b")[1] == {"NITRO_ENCLAVES_CID": "1001", "NITRO_ENCLAVES_CPUS": "2"}


async def test_its_variables_outlast_an_edit_of_the_config(host, api, kubelet, start_driver):
    simulate(host.root, "nitro")
    agent = await start_driver(config="nitro: {advertiseCpus: true}")
    cpus = [result(CPUS, f"nitro_enclaves_cpus_{number}", "ab"[number % 2]) for number in range(4)]
    claim(api, "both", *cpus)
    (outcome,) = await kubelet.prepare("both")
    await agent.stop()
    (spec,) = agent.cdi_dir.glob("*uid-both*")
    spec.unlink()
    agent = await start_driver(config="nitro: {advertiseCpus: false}")
    await eventually(spec.exists)
    assert given(agent, outcome)[1] == {"NITRO_ENCLAVES_CPUS": "4"}


async def test_another_claim_does_not_change_which_file_comes_first(host, api, kubelet, start_driver):
    plug_stick(host, 2, "A", "ttyUSB0")
    plug_stick(host, 3, "B", "ttyUSB1")
    agent = await start_driver(config=STICKS)
    first, second = await stick(api, "A", among=2), await stick(api, "B", among=2)
    claim(api, "monitor", second | {"adminAccess": True})
    claim(api, "both", first | {"request": "a"}, second | {"request": "b"})
    await kubelet.prepare("monitor")
    (outcome,) = await kubelet.prepare("both")
    assert given(agent, outcome)[0] == {"/dev/stick": "/dev/ttyUSB0", "/dev/stick.1": "/dev/ttyUSB1"}


async def test_each_file_gets_a_path_of_its_own_and_follows_a_replug(host, api, kubelet, start_driver):
    unplug = plug_stick(host, 2, "A", "ttyUSB0")
    plug_stick(host, 3, "B", "ttyUSB1")
    agent = await start_driver(config=STICKS)
    first, second = await stick(api, "A", among=2), await stick(api, "B", among=2)
    claim(api, "both", first | {"request": "a"}, second | {"request": "b"})
    (outcome,) = await kubelet.prepare("both")
    assert given(agent, outcome)[0] == {"/dev/stick": "/dev/ttyUSB0", "/dev/stick.1": "/dev/ttyUSB1"}
    assert given(agent, outcome, "b")[0] == {"/dev/stick": "/dev/ttyUSB1"}

    unplug()
    await eventually(lambda: list(cdi_devices(agent.cdi_dir)) == cdi_names(outcome, "b"))
    plug_stick(host, 4, "A", "ttyUSB2")
    await eventually(lambda: list(cdi_devices(agent.cdi_dir)) == cdi_names(outcome))
    assert given(agent, outcome)[0] == {"/dev/stick": "/dev/ttyUSB2", "/dev/stick.1": "/dev/ttyUSB1"}


async def test_paths_that_cannot_be_numbered_start_only_containers_with_one_request(
    host, api, kubelet, start_driver
):
    host.plug("/dev/w0")
    host.plug("/dev/w1")
    agent = await start_driver(config="devices: [{name: widget, path: /dev/w*, mountPath: /dev/widget}]")
    ids = await until_published(api, 2)
    claim(api, "both", *(result("devic.es/widget", id, name) for id, name in zip(ids, "ab", strict=True)))
    (outcome,) = await kubelet.prepare("both")
    assert list(given(agent, outcome, "b")[0]) == ["/dev/widget"]
    unresolvable = set(cdi_names(outcome)) - cdi_devices(agent.cdi_dir).keys()
    assert unresolvable == {"dra.hardpoint/claim=uid-both_requests.have.colliding.paths"}
