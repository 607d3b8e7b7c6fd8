"""`hardpoint compat sriov`."""

import json
import re

import pytest

from hardpoint import Held, Host
from hardpoint._util.errors import ConfigError
from hardpoint.cli.compat.programs import PROGRAMS
from hardpoint.config.lint import refuse_new_lint
from hardpoint.testing import pci_host, simulate
from tests.old_sriov_plugin import old_sriov_plugin
from tests.support import HARDPOINT, eventually, hardpoint, reported

VF = [f"0000:18:01.{number}" for number in range(6)]
RESOURCE = "intel.com/dpdk-a"


def load(content, *words):
    program = PROGRAMS["sriov"]
    return program.prepare(program.read(words, {})).load(content)


def listing(*resources):
    return json.dumps({"resourceList": resources}, indent="\t").encode()


def named(selectors, **keys):
    return {"resourceName": "a", "selectors": selectors, **keys}


def test_it_chooses_what_that_plugin_chooses(host):
    simulate(host.root, "pci")
    pci_host.plug_function(host, "0000:6b:00.0", "8086:4940", "vfio-pci", "0b4000")
    content = listing(
        {
            "ResourceName": "a",
            "selectors": {"pfNames": ["ens2f0#0", "ens2f0#1"], "IsRdma": False},
            "SelectorObj": None,
        },
        named(
            [{"devices": ["101e"], "pKeys": []}, {"devices": ["0d5c"]}], resourcePrefix="b.io", isRdma=True
        ),
        named({"vendors": ["8086"], "pfNames": ["x"]}, resourceName="fec", deviceType="accelerator"),
    )
    config = load(
        b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"), "--log-level=10", "-resource-prefix", "a.io"
    )
    scans = [each.scan(Host(host.root), Held(known=True)) for each in config.providers.values()]
    assert {it.name: [each.id for each in it.devices] for scan in scans for it in scan.resources} == {
        "a.io/a": [VF[0]],
        "b.io/a": ["0000:d8:01.0", "0000:d8:01.1"],
        "a.io/fec": [pci_host.ACCELERATOR],
    }
    ignored = [each.split(": ")[1] for each in config.warnings]
    assert ignored == [
        "resourceList[0].selectors.pfNames[1]",
        "resourceList[1].isRdma",
        "resourceList[2].selectors.pfNames",
    ]
    assert config.options.log_level == "info"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (listing(named({key: ["x"]})), f"{key} is not supported")
            for key in ("ddpProfiles", "pKeys", "auxTypes")
        ),
        (listing(named([{"vdpaType": "vhost"}])), "vdpaType is not supported"),
        (listing(named({"vendors": ["15b3"]}, deviceType="auxNetDevice")), "auxNetDevice is not supported"),
        (
            listing(named({"vendors": ["15b3"]}, deviceType="gpu")),
            "resourceList[0].deviceType: 'gpu' will not do",
        ),
        (listing(named({}, deviceType="accelerator")), "an empty selector"),
        (listing(named({"vendors": "8086"})), "expected a list"),
        (listing(named("all")), "expected 'key: value'"),
        (listing({"resourceName": "a"}), "selectors is missing"),
        (listing(named({"isRdma": True}, resourceName=["a"])), "write text"),
        (listing(named({"isRdma": True}), named({"isRdma": True})), "[1].resourceName: this name is used"),
        (b'{"resourceList": [\n{},]}', "line 2: this is not JSON"),
        (b"", "not JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"kind": "ConfigMap"}', "resourceList is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_it_refuses(content, message):
    with pytest.raises(ConfigError, match=f"^/etc/pcidp/config.json.*{re.escape(message)}"):
        load(content)


def test_a_running_agent_refuses_a_mistyped_key_which_would_widen_a_selector():
    def lint(**keys):
        return load(listing(named({"drivers": ["iavf"], **keys}, isRdma=True))).lint

    refuse_new_lint(lint(), lint(pfNames=["ens2f0"], linkTypes=None))
    with pytest.raises(ConfigError, match=r"selectors.pfName: unknown key; did you mean pfNames"):
        refuse_new_lint(lint(), lint(pfName=["ens2f0"]))


def test_other_commands_take_the_file_too(host):
    simulate(host.root, "pci")
    content = listing(named({"drivers": ["vfio-pci"], "isRdma": False}, excludeTopology=False))
    (file := host.path("/config.json")).write_bytes(b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"))
    assert "pci/intel.com/a" in hardpoint("check", "--strict", file).stdout
    listed = hardpoint("scan", "--host-root", host.root, "--config", file, "--domain", "a.io").stdout
    assert re.findall(r"a\.io/a +1 +(\S+) +healthy", listed) == VF[4:]


def test_any_text_of_the_file_can_be_sent_in_a_variable(host):
    simulate(host.root, "pci")
    extra = {"token": "é\ud800\0"}
    (entry,) = load(listing(named({"isRdma": True}, additionalInfo={"*": extra}))).providers.values()
    (resource,) = entry.scan(Host(host.root), Held(known=True)).resources
    sent = resource.grant(resource.devices[:1]).env["PCIDEVICE_INTEL_COM_A_INFO"].encode()
    assert [each["extra"] for each in json.loads(sent).values()] == [extra]


async def test_it_waits_for_that_plugin_takes_over_and_follows_the_file(host, kubelet, start_agent, tmp_path):
    simulate(host.root, "pci")
    (file := tmp_path / "config.json").write_bytes(
        listing(named({"drivers": ["vfio-pci"]}, resourceName="dpdk-a"))
    )
    info = host.path(f"/var/run/k8s.cni.cncf.io/devinfo/dp/intel.com-dpdk-a-{VF[4]}-device.json")
    async with old_sriov_plugin(kubelet.root, RESOURCE, VF[4:]):
        agent = await start_agent("compat", "sriov", "-config-file", file, "--use-cdi", command=HARDPOINT)
        await eventually(lambda: (reported(agent.port, "resources") or {}).get(RESOURCE, {}).get("leftTo"))
        assert not kubelet.devices and not info.exists()
    await kubelet.until_allocatable(RESOURCE, 2)
    info.unlink()  # as that plugin does, after it has closed its socket

    grant = await kubelet.admit("a", RESOURCE)
    assert grant.host_paths == ("/dev/vfio/10", "/dev/vfio/vfio")
    assert grant.env["PCIDEVICE_INTEL_COM_DPDK-A"] == grant.env["PCIDEVICE_INTEL_COM_DPDK_A"] == VF[4]
    assert VF[4] in json.loads(grant.env["PCIDEVICE_INTEL_COM_DPDK-A_INFO"])
    await eventually(info.exists)

    file.write_bytes(listing(named({"isRdma": True})))
    await kubelet.until_allocatable("intel.com/a", 2)
    await eventually(lambda: not info.exists())
