"""What the chart renders for `pci` entries. Needs helm, but no cluster."""

import pytest

from tests.cluster.charts import render, template
from tests.cluster.test_chart_rendering import AGENT, config_of, host_mounts, pod_spec

INFO, NRI = "/var/run/k8s.cni.cncf.io/devinfo/dp", "/var/run/nri"


def values(keys, vendor='"8086"'):
    return f"config: {{pci: [{{name: intel.com/fast, selectors: [{{vendors: [{vendor}]}}], {keys}}}]}}"


@pytest.mark.parametrize(
    ("keys", "host_network", "capabilities", "mounts"),
    [
        ("enabled: false", False, [], set()),
        ("deviceType: accelerator", False, [], set()),
        ("", True, [], {INFO}),
        ("vf: {vlan: 100}", True, ["NET_ADMIN"], {INFO}),
        ("vf: {}, api: dra", True, ["NET_ADMIN"], {NRI}),
        ("Mode: Exclusive", True, ["NET_ADMIN", "SYS_ADMIN"], set()),
        ("mode: exclusive, api: dra", True, ["NET_ADMIN", "NET_RAW", "SYS_ADMIN"], {NRI}),
    ],
)
def test_an_entry_gets_only_the_privileges_that_it_needs(keys, host_network, capabilities, mounts):
    objects = render(values(keys))
    spec = pod_spec(objects[AGENT])
    assert spec.get("hostNetwork", False) == host_network
    assert spec["containers"][0]["securityContext"]["capabilities"].get("add", []) == capabilities
    assert host_mounts(objects[AGENT]).keys() & {INFO, NRI} == mounts
    assert ("DeviceClass/fast.intel.com" in objects) == ("dra" in keys)
    assert "DeviceClass/onload-port.dra.hardpoint" not in objects
    assert config_of(objects).warnings == ()


def test_an_id_that_helm_would_read_as_a_number_and_an_unknown_mode_are_refused():
    assert "string" in template(values("", vendor="0100")).stderr
    assert "/config/pci/0/mode" in template(values("mode: shared")).stderr
