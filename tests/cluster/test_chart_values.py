"""The chart in other people's hands: as a subchart, and with the values that charts commonly have."""

import json
import re
import shutil

import pytest

from hardpoint.testing import plug
from tests.cluster.charts import CHART, render, template
from tests.cluster.test_chart_rendering import AGENT, EVERYTHING, host_mounts, kinds, pod_spec
from tests.support import hardpoint

WEBHOOK = "Deployment/hardpoint-webhook"
RUNTIME = "/run/containerd"


def test_as_a_subchart(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts" / "hardpoint")
    dependency = {"name": "hardpoint", "version": "*", "condition": "hardpoint.enabled"}
    parent = {"apiVersion": "v2", "name": "platform", "version": "1.0.0", "dependencies": [dependency]}
    (tmp_path / "Chart.yaml").write_text(json.dumps(parent))
    own = {"config": {"devices": ["fuse"]}}
    assert render({"global": {"a": 1}, "hardpoint": own | {"enabled": True}}, chart=tmp_path) == render(own)
    assert render({"hardpoint": {"enabled": False}}, chart=tmp_path) == {}
    assert "condition: hardpoint.enabled" in template("enabled: false").stderr


def test_common_labels_reach_every_object_and_pod_and_no_selector():
    more = "commonLabels: {team: 'true', app.kubernetes.io/name: other}\nnetworkPolicy: {enabled: true}"
    objects = render(EVERYTHING + more, "--set", "monitoring.dashboard=true,openshift=true")
    pods = [item["spec"]["template"] for item in objects.values() if "template" in item.get("spec", {})]
    assert len(pods) == 4
    for item in (*objects.values(), *pods):
        labels = item["metadata"]["labels"]
        assert (labels["team"], labels["app.kubernetes.io/name"]) == ("true", "hardpoint"), item
    assert "team" not in objects[AGENT]["spec"]["selector"]["matchLabels"]


def test_the_webhooks_values():
    assert not {"PodDisruptionBudget", "NetworkPolicy"} & kinds(render())
    affinity = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}}
    selector = {"matchLabels": {"sgx": "yes"}}
    values = {"affinity": affinity, "namespaceSelector": selector, "timeoutSeconds": 3}
    values |= {"hostNetwork": True, "port": 10260, "metricsPort": 10261, "podDisruptionBudget": True}
    objects = render({"webhook": values})
    spec = pod_spec(objects[WEBHOOK])
    (container,) = spec["containers"]
    (hook,) = objects["MutatingWebhookConfiguration/hardpoint"]["webhooks"]
    assert (spec["affinity"], spec["hostNetwork"]) == (affinity, True)
    assert container["args"][1:] == ["--listen=:10260", "--metrics-listen=:10261"]
    assert [port["containerPort"] for port in container["ports"]] == [10260, 10261]
    assert objects[WEBHOOK]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0
    assert (hook["namespaceSelector"], hook["timeoutSeconds"]) == (selector, 3)
    assert "PodDisruptionBudget" in kinds(objects)


def test_a_network_policy_never_keeps_the_api_server_from_the_webhook():
    peers = [{"ipBlock": {"cidr": "192.0.2.0/24"}}]
    objects = render({"networkPolicy": {"enabled": True, "from": peers}})

    def sources(name):
        rules = objects[f"NetworkPolicy/hardpoint-{name}"]["spec"]["ingress"]
        return {rule["ports"][0]["port"]: rule.get("from") for rule in rules}

    assert (sources("agent"), sources("webhook")) == ({"http": peers}, {"http": peers, "https": None})


def test_the_runtimes_socket_goes_to_the_pools_whose_files_can_move():
    fixed = ["KVM", {"preset": "vhost-net"}, {"name": "a", "path": "/dev/net/tun", "mountPath": "/dev/t"}]
    fixed.append({"name": "b", "groups": [{"paths": [{"path": "/dev/fuse"}]}]})
    configs = {
        "no-entries": {},
        "no-fixed": {"devices": fixed},
        "preset": {"devices": ["kvm", "serial"]},
        "usb": {"devices": [{"name": "a", "usb": "10c4:ea60"}]},
        "path": {"devices": [{"name": "a", "path": "/dev/ttyUSB0"}]},
        "long-path": {"devices": [{"name": "a", "groups": [{"paths": [{"path": "/dev/sd*"}]}]}]},
        "long-usb": {"devices": [{"name": "a", "groups": [{"usb": [{"vendor": "1", "product": "2"}]}]}]},
        "pci": {"pci": [{"name": "a", "selectors": [{"vendors": ["8086"]}]}]},
    }
    pools = {name: {"config": config} for name, config in configs.items()}
    pools["no-withheld"] = pools["usb"] | {"runtimeSocket": False}
    pools["no-observing"] = pools["usb"] | {"observe": True}
    objects = render({"pools": {name: pool | {"nodeSelector": {"a": name}} for name, pool in pools.items()}})
    given = {name for name in pools if RUNTIME in host_mounts(objects[f"{AGENT}-{name}"])}
    assert given == {name for name in pools if not name.startswith("no-")}


@pytest.mark.parametrize(
    ("distribution", "directory"),
    [
        ("openshift", "/var/lib/cni/bin"),
        ("k3s", "/var/lib/rancher/k3s/data/current/bin"),
        ("microk8s", "/var/snap/microk8s/current/opt/cni/bin"),
    ],
)
def test_each_distribution_has_its_cni_directory(distribution, directory):
    values = "config: {onload: {mode: exclusive, network: {ipam: {type: host-local}}}}"
    objects = render(values, "-f", CHART / "distributions" / f"{distribution}.yaml")
    assert directory in host_mounts(objects[AGENT])


def test_only_a_change_that_needs_a_restart_replaces_the_agents():
    def pods(config):
        return render({"config": config})[AGENT]["spec"]["template"]

    plain = pods({"devices": ["kvm"]})
    assert pods({"devices": ["kvm", {"preset": "tun", "api": "device-plugin"}], "logLevel": "debug"}) == plain
    changed = [{"devices": [{"preset": "kvm", "API": "DRA"}]}, {"api": "dra"}, {"nitro": {"api": "dra"}}]
    changed += [{"api": "dra", "nitro": {"api": "device-plugin"}}, {"scanTimeout": 9}]
    assert len({str(plain), *(str(pods(config)) for config in changed)}) == 1 + len(changed)


def test_check_and_helm_agree_on_what_suggest_prints(host, tmp_path):
    plug(host, "0403:6001", serial="0012")
    host.plug("/dev/fuse")
    for output, is_values in (("text", False), ("values", True)):
        printed = hardpoint("suggest", "--host-root", host.root, "-o", output).stdout
        (tmp_path / "values.yaml").write_text(printed)
        checked = hardpoint("check", "--strict", tmp_path / "values.yaml")
        assert (checked.returncode == 0, template(printed).returncode == 0) == (is_values, is_values)


def test_alerts_link_to_the_operators_copy_of_the_manual():
    def runbooks(docs_url):
        objects = render({"monitoring": {"alerts": True, "docsUrl": docs_url}})
        (group,) = objects["PrometheusRule/hardpoint"]["spec"]["groups"]
        return [rule["annotations"]["runbook_url"] for rule in group["rules"]]

    site = "https://git.example.com/hardpoint/-/blob/main/"
    assert runbooks(f"{site}docs") == runbooks(f"{site}docs/") == [site + path for path in runbooks("")]
    assert "the URL of a directory" in template("monitoring: {docsUrl: git.example.com}").stderr


def test_expect_with_and_without_a_startup_taint():
    config = {"config": {"expect": "devic.es/serial=2"}}
    assert "HARDPOINT_EXPECT" not in str(render(config | {"agent": {"startupTaint": {"key": "a"}}}))
    assert "expect=devic.es/serial=2" in str(render(config)[AGENT])
    both = {"agent": {"startupTaint": {"key": "a", "expect": ["a.b/c"]}}}
    assert "keep one" in template(config | both).stderr
    # An agent could not start with a name that has no domain.
    assert "DOMAIN/NAME" in template({"config": {"expect": "a.b/c, zigbee=1"}}).stderr
    assert "DOMAIN/NAME" in template({"agent": {"startupTaint": {"key": "a", "expect": ["zigbee"]}}}).stderr


def test_no_refusal_quotes_a_regular_expression():
    def patterns_shown(schema):
        if isinstance(schema, list):
            return [pattern for item in schema for pattern in patterns_shown(item)]
        if not isinstance(schema, dict):
            return []
        own = [schema["pattern"]] if isinstance(schema.get("pattern"), str) else []
        return own + patterns_shown([value for key, value in schema.items() if key != "if"])

    assert patterns_shown(json.loads((CHART / "values.schema.json").read_text())) == []
    refusal = template("{host: {kubeletRoot: var}, config: {devices: [{preset: kvm, count: many}]}}").stderr
    assert re.search(r"kubeletRoot.*an absolute path", refusal)
    assert re.search(r"count.*a whole number from 0 to", refusal)
