"""What the chart renders. Needs helm, but no cluster."""

import itertools
import re
import tomllib

import pytest
import yaml

from tests.cluster.charts import CHART, render, template
from tests.cluster.image import NAME
from tests.cluster.webhooks import documented_objects
from tests.support import REPO, load

AGENT = "DaemonSet/hardpoint-agent"
EVERYTHING = f"""
config: {{api: dra}}
pools: {{trading: {{nodeSelector: {{desk: fx}}, config: {{onload: {{mode: exclusive}}}}}}}}
monitoring: {{podMonitor: true, alerts: true}}
onloadInstaller: {{node: n1, source: /var/cache/onload.tgz, sha256: {"a" * 64}}}
"""


def pod_spec(workload):
    return workload["spec"]["template"]["spec"]


def host_mounts(workload):
    """Whether each mounted host path is read-only."""
    spec = pod_spec(workload)
    paths = {each["name"]: each["hostPath"]["path"] for each in spec["volumes"] if "hostPath" in each}
    mounts = spec["containers"][0]["volumeMounts"]
    return {paths[each["name"]]: each.get("readOnly", False) for each in mounts if each["name"] in paths}


def kinds(objects):
    return {each["kind"] for each in objects.values()}


def config_of(objects, name="hardpoint-agent"):
    return load(objects[f"ConfigMap/{name}"]["data"]["config.yaml"])


def test_owner_container_gets_the_cdi_directory_without_dra():
    def mounted(config):
        return "/var/run/cdi" in host_mounts(render(f"dra: {{enabled: false}}\nconfig: {config}")[AGENT])

    assert mounted("{devices: [{name: a, Owner: Container}]}") and not mounted("{sgx: {owner: host}}")


def test_it_renders_the_same_every_time_with_no_hook_and_no_lookup():
    first = template(EVERYTHING)
    assert (first.returncode, first.stdout) == (0, template(EVERYTHING).stdout)
    assert "helm.sh/hook" not in first.stdout
    assert not [path for path in (CHART / "templates").iterdir() if "lookup" in path.read_text()]


def test_the_default_image_is_this_version():
    version = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["version"]
    assert pod_spec(render()[AGENT])["containers"][0]["image"] == f"localhost/hardpoint:{version}" == NAME


def test_by_default_the_agent_has_no_privilege_and_sees_little_of_the_host():
    agent = render()[AGENT]
    assert not {"hostNetwork", "hostPID", "hostIPC"} & pod_spec(agent).keys()
    assert pod_spec(agent)["containers"][0]["securityContext"] == {
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }
    read_only = ["/dev", "/sys", "/proc", "/opt", "/sbin", "/usr", "/var/lib/kubelet/pod-resources"]
    below = [
        "device-plugins",
        "plugins/hardpoint",
        "plugins/dra.hardpoint",
        "plugins_registry",
        "seccomp/hardpoint",
    ]
    writable = ["/var/run/cdi", *(f"/var/lib/kubelet/{name}" for name in below)]
    assert host_mounts(agent) == dict.fromkeys(read_only, True) | dict.fromkeys(writable, False)


@pytest.mark.parametrize(
    ("config", "host_network", "moves"),
    [
        ("{onload: {mode: shared}}", False, False),
        ("{onload: {mode: multus}}", True, False),
        ("{onload: {mode: exclusive}}", True, True),
        ("{Onload: {Mode: Exclusive}}", True, True),
        ("{onload: {mode: exclusive, enabled: 'false'}}", False, False),
    ],
)
def test_a_pool_gets_only_the_privileges_of_its_onload_mode(config, host_network, moves):
    objects = render(f"pools: {{fx: {{nodeSelector: {{desk: fx}}, config: {config}}}}}")
    spec = pod_spec(objects[f"{AGENT}-fx"])
    container = spec["containers"][0]
    assert spec.get("hostNetwork", False) == host_network
    assert (container["ports"][0]["containerPort"] != 8080) == host_network
    assert container["securityContext"]["capabilities"].get("add") == (
        ["NET_ADMIN", "SYS_ADMIN"] if moves else None
    )
    extra = host_mounts(objects[f"{AGENT}-fx"]).keys() - host_mounts(objects[AGENT]).keys()
    assert extra == ({"/run/containerd", "/var/run/netns", "/proc/sys/net"} if moves else set())
    assert "hostNetwork" not in pod_spec(objects[AGENT])


def test_only_a_pool_with_ipam_sees_the_plugins_and_their_leases():
    values = """
        host: {cniBinDir: /usr/lib/cni}
        config: {onload: {mode: exclusive, network: {keep: true}}}
        pools:
          fx:
            nodeSelector: {desk: fx}
            config: {onload: {pools: [{name: feed, ports: [a], network: {IPAM: {type: host-local}}}]}}
    """
    objects = render(values)
    extra = host_mounts(objects[f"{AGENT}-fx"]).items() - host_mounts(objects[AGENT]).items()
    assert extra == {("/usr/lib/cni", True), ("/var/lib/cni/networks", False)}
    variables = pod_spec(objects[f"{AGENT}-fx"])["containers"][0]["env"]
    assert {"name": "HARDPOINT_CNI_BIN_DIR", "value": "/usr/lib/cni"} in variables


def test_a_pool_inherits_what_it_does_not_set():
    objects = render("""
        config: {sgx: {legacyPaths: true, epcBytes: 4253024256}}
        agent: {rollOnConfigChange: true, extraHostPaths: [/srv/a, /dev/kvm]}
        pools:
          canary:
            nodeSelector: {canary: "true"}
            tolerations: []
            rollOnConfigChange: false
            image: {tag: next}
            config: {sgx: {legacyPaths: false}}
    """)
    canary = objects[f"{AGENT}-canary"]
    sgx = config_of(objects, "hardpoint-agent-canary").providers["sgx"]
    assert (sgx.legacy_paths, sgx.epc_bytes) == (False, 4253024256)
    assert (pod_spec(canary)["containers"][0]["image"], pod_spec(canary)["tolerations"]) == (
        "localhost/hardpoint:next",
        [],
    )
    assert host_mounts(canary)["/srv/a"] and "/dev/kvm" not in host_mounts(canary)
    assert pod_spec(objects[AGENT])["containers"][0]["image"] == NAME
    assert (
        load(objects[AGENT]["spec"]["template"]["metadata"]["annotations"]["hardpoint/config"])
        .providers["sgx"]
        .legacy_paths
    )


def test_every_node_is_in_exactly_one_pool_and_the_first_name_wins():
    selectors = {
        "a": {"x": "1", "y": "1"},
        "b": {"x": "1", "z": "1"},
        "c": {"x": "2"},
        "d": {"y": "2", "z": "2"},
    }
    objects = render({"pools": {name: {"nodeSelector": each} for name, each in selectors.items()}})

    def runs_on(spec, labels):
        (required,) = spec["affinity"]["nodeAffinity"].values()
        return spec.get("nodeSelector", {}).items() <= labels.items() and any(
            all(
                (labels.get(each["key"]) in each["values"]) == (each["operator"] == "In")
                for each in term["matchExpressions"]
            )
            for term in required["nodeSelectorTerms"]
        )

    for values in itertools.product(["1", "2", None], repeat=3):
        labels = dict(zip("xyz", values, strict=True)) | {"kubernetes.io/os": "linux"}
        first = [f"{AGENT}-{name}" for name, each in selectors.items() if each.items() <= labels.items()]
        running = [
            name
            for name, each in objects.items()
            if name.startswith(AGENT) and runs_on(pod_spec(each), labels)
        ]
        assert running == [*first, AGENT][:1], labels


def test_webhook_dra_and_policy_can_each_be_left_out():
    everything = kinds(render())
    assert everything - kinds(render("dra: {enabled: false}")) == {"DeviceClass"}
    assert everything - kinds(render(kubernetes="v1.33.4-eks-1")) == {"DeviceClass"}
    assert everything - kinds(render("policy: {enabled: false}")) == {
        "ValidatingAdmissionPolicy",
        "ValidatingAdmissionPolicyBinding",
    }
    without = render("{dra: {enabled: false}, webhook: {enabled: false}}")
    del without["ClusterRole/hardpoint-view"], without["ClusterRole/hardpoint-cordon"]
    assert not re.search("resource.k8s.io|webhook", str(without))


def test_an_observer_can_write_nothing_on_the_node_and_brings_no_webhook():
    objects = render("{agent: {observe: true}, config: {onload: {mode: exclusive}}}")
    assert all(host_mounts(objects[AGENT]).values())
    assert pod_spec(objects[AGENT])["containers"][0]["securityContext"]["capabilities"] == {"drop": ["ALL"]}
    assert "MutatingWebhookConfiguration" not in kinds(objects)


def test_the_webhook_is_registered_and_permitted_as_its_page_says():
    objects = render()
    for documented in documented_objects():
        rendered = objects[f"{documented['kind']}/{documented['metadata']['name']}"]
        for webhook in documented.get("webhooks", []):
            webhook["rules"][0]["scope"] = "*"
        assert [rendered.get(key) for key in ("rules", "webhooks")] == [
            documented.get(key) for key in ("rules", "webhooks")
        ]
    lenient = render("webhook: {failurePolicy: Ignore}")["MutatingWebhookConfiguration/hardpoint"]
    assert lenient["webhooks"][0]["failurePolicy"] == "Ignore"


def test_with_cert_manager_the_webhook_mounts_its_certificate_and_has_no_permissions():
    objects = render("webhook: {certManager: {enabled: true}}")
    certificate, spec = (
        objects["Certificate/hardpoint-webhook"]["spec"],
        pod_spec(objects["Deployment/hardpoint-webhook"]),
    )
    assert certificate["dnsNames"] == ["hardpoint-webhook.hardpoint.svc"]
    assert spec["volumes"][0]["secret"]["secretName"] == certificate["secretName"]
    assert (
        f"--cert-dir={spec['containers'][0]['volumeMounts'][0]['mountPath']}" in spec["containers"][0]["args"]
    )
    assert f"Issuer/{certificate['issuerRef']['name']}" in objects
    assert "Secret" not in kinds(objects) and "Role/hardpoint-webhook" not in objects
    assert "Issuer" not in kinds(render("webhook: {certManager: {enabled: true, issuerRef: {name: ours}}}"))


def test_device_classes_are_the_examples_and_one_for_each_device_entry():
    entries = "[{name: fuse, domain: devic.es}, {name: stick, domain: devic.es}, {Name: My_TTY, groups: []}]"
    objects = render(
        f"{{dra: {{extendedResources: true}}, config: {{api: dra, domain: example.com, devices: {entries}}}}}"
    )
    classes = {
        each["metadata"]["name"]: each["spec"] for each in objects.values() if each["kind"] == "DeviceClass"
    }
    for documented in yaml.safe_load_all((REPO / "examples/dra/deviceclasses.yaml").read_text()):
        assert classes.pop(documented["metadata"]["name"]) == documented["spec"]
    ((name, spec),) = classes.items()
    assert (
        re.fullmatch(r"my-tty-\w{6}\.example\.com", name)
        and spec["extendedResourceName"] == "example.com/My_TTY"
    )


def test_only_a_pool_with_ports_through_dra_gets_nri_claim_status_and_their_classes():
    plain = render("config: {api: dra, onload: {mode: exclusive, api: device-plugin}}")
    assert "nri" in str(render("config: {api: dra, onload: {mode: exclusive}}")[AGENT])
    assert not re.search("nri|resourceclaims/status|solarflare", str(plain))
    config = yaml.safe_load((REPO / "examples/onload/dra-config.yaml").read_text())
    config["onload"]["sharedQueues"] = True
    objects = render({"pools": {"ports": {"nodeSelector": {"desk": "fx"}, "config": config}}})
    pool = objects["DaemonSet/hardpoint-agent-ports"]
    assert host_mounts(pool).keys() - host_mounts(plain[AGENT]).keys() == {"/var/run/nri", "/run/onload"}
    writers = [name for name, each in objects.items() if "resourceclaims/status" in str(each.get("rules"))]
    assert writers == [f"ClusterRole/{pod_spec(pool)['serviceAccountName']}"]
    assert pod_spec(objects[AGENT])["serviceAccountName"] != pod_spec(pool)["serviceAccountName"]
    for documented in yaml.safe_load_all((REPO / "examples/onload/dra-classes.yaml").read_text()):
        assert objects[f"DeviceClass/{documented['metadata']['name']}"]["spec"] == documented["spec"]

    pools = [{"Name": "a", "ports": ["a0"]}, {"name": "example.org/b", "ports": ["b0"]}]
    renamed = {"mode": "exclusive", "api": "dra", "resource-name": "example.com/nic", "pools": pools}
    added = {
        name for name in render({"config": {"onload": renamed}}).keys() - plain.keys() if "Class" in name
    }
    assert added == {f"DeviceClass/{name}" for name in ("nic.example.com", "a.example.com", "b.example.org")}


def test_another_packages_provider_gets_its_device_classes():
    added = "dra: {classes: {tpm.example.com: {resource: example.com/tpm, selector: 'a || b'}}}"
    objects = render(added)
    (selector,) = objects["DeviceClass/tpm.example.com"]["spec"]["selectors"]
    assert selector["cel"]["expression"].endswith('resource == "example.com/tpm" && (a || b)')
    assert objects.keys() - render().keys() == {"DeviceClass/tpm.example.com"}


def test_names_that_differ_only_in_case_punctuation_or_domain_get_classes_of_their_own():
    entries = [{"name": name} for name in ("net_tun", "net-tun", "net.tun", "Net-Tun", "X")]
    entries.append({"name": "net_tun", "domain": "smarter-devices"})
    objects = render({"config": {"api": "dra", "devices": entries}})
    classes = [
        name for name in objects if re.fullmatch(r"DeviceClass/[-a-z0-9]+\.(devic\.es|smarter-devices)", name)
    ]
    assert len(classes) == len(entries) and "DeviceClass/net-tun.devic.es" in classes


@pytest.mark.parametrize(("recovery", "verbs"), [("restart", ["get"]), ("Replace", ["get", "create"])])
def test_only_a_pool_that_asks_for_recovery_gets_the_runtime_and_pods(recovery, verbs):
    objects = render(
        f"pools: {{home: {{nodeSelector: {{a: b}}, config: {{sgx: {{recovery: {recovery}}}}}}}}}"
    )

    def privileges(workload):
        rules = objects[f"ClusterRole/{pod_spec(objects[workload])['serviceAccountName']}"]["rules"]
        on_pods = [verb for rule in rules if "pods" in rule["resources"][0] for verb in rule["verbs"]]
        return "/run/containerd" in host_mounts(objects[workload]), on_pods

    assert (privileges(AGENT), privileges(f"{AGENT}-home")) == ((False, []), (True, verbs))
    assert ("ValidatingAdmissionPolicy/hardpoint-agent-pods" in objects) == ("create" in verbs)


def test_a_pool_may_announce_addresses_once_its_config_has_a_network():
    spec = pod_spec(render("config: {onload: {mode: exclusive, network: {}}}")[AGENT])
    assert "NET_RAW" in spec["containers"][0]["securityContext"]["capabilities"]["add"]


def test_alerts_name_only_metrics_that_exist():
    (group,) = render(EVERYTHING)["PrometheusRule/hardpoint"]["spec"]["groups"]
    source = "".join(path.read_text() for path in (REPO / "src").rglob("*.py"))
    names = {name for rule in group["rules"] for name in re.findall(r"hardpoint_\w+", rule["expr"])}
    assert names and not [name for name in names if f'"{name.removesuffix("_total")}"' not in source]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("agent: {obserev: true}", "obserev"),
        ("pools: {fx: {config: {}}}", "nodeSelector"),
        ("pools: {default: {nodeSelector: {a: b}}}", "default"),
        ("pools: {a: {nodeSelector: {x: z}}, b: {nodeSelector: {x: z, w: z}}}", "pool b would get no node"),
        ("config: {devices: [{name: u, groups: [{usb: [{vendor: 0403, product: '6001'}]}]}]}", "vendor"),
        ("config: {onload: {version: 8.10}}", "version"),
        ("config: {kubelet-root: /data}", "set the value host.kubeletRoot"),
        ("agent: {env: {HARDPOINT_LISTEN: ':9000'}}", "set the value agent.hostNetworkPort"),
        ("config: {onload: {mode: exclusiv}}", "'shared', 'exclusive', 'multus'"),
        ("image: {repository: 'example.com:5000/hardpoint:0.1.0'}", "repository"),
        ("agent: {extraHostPaths: [/var/lib/kubelet/pods]}", "holds pods' secrets"),
        ("agent: {extraHostPaths: [/]}", "holds the kubelet's root"),
        ("agent: {extraHostPaths: [/var/lib/]}", "holds the kubelet's root"),
        ("agent: {startupTaint: {key: example.com/starting}}", "needs both key and expect"),
        ("agent: {observe: true, cleanup: true}", "set only one"),
        ("{config: {nitro: {api: dra}}, dra: {enabled: false}}", "needs dra.enabled"),
        ("onloadInstaller: {node: n1, source: /onload.tgz}", "needs source and sha256"),
        (
            {"pools": {f"p{n}": {"nodeSelector": {f"a{n}": "1", f"b{n}": "1"}} for n in range(9)}},
            "more than 256",
        ),
    ],
)
def test_bad_values_are_refused_with_the_cause(values, message):
    done = template(values)
    assert done.returncode and message in done.stderr


def test_the_values_in_the_manual_render_and_hold_valid_configs():
    blocks = [
        block.split("```")[0] for block in (REPO / "docs/install.md").read_text().split("```yaml\n")[1:]
    ]
    assert blocks
    for block in blocks:
        objects = render(block)
        for name in (each["metadata"]["name"] for each in objects.values() if each["kind"] == "ConfigMap"):
            assert config_of(objects, name).warnings == ()
