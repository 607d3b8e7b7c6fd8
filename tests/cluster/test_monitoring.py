"""The chart's alert rules and dashboard, on a real Prometheus that scrapes a real agent and webhook.

The kubelet is the embedded one. The scrape config is the PodMonitor's, written out as its operator would.
"""

import json
import math
import re
import subprocess

import pytest

from hardpoint.testing import AdmissionError
from tests.cluster import prometheus
from tests.cluster.charts import render
from tests.support import HARDPOINT, clean_environment, eventually, free_port

SERIAL = "devic.es/serial"
CONFIG = "devices: [{name: serial, groups: [{paths: [{path: /dev/ttyUSB*}]}]}]"


@pytest.fixture(scope="module")
def chart():
    return render("monitoring: {podMonitor: true, alerts: true, dashboard: true}")


def issue_certificate(directory, days):
    request = f"openssl req -x509 -newkey rsa:2048 -nodes -days {days} -subj /CN=webhook -keyout k -out c"
    subprocess.run(request.split(), cwd=directory, capture_output=True, check=True)
    (directory / "k").rename(directory / "tls.key")
    (directory / "c").rename(directory / "tls.crt")


def hurried(groups):
    """The chart's rules, with seconds in place of their minutes."""
    text = re.sub(r'"for": "\d+m"', '"for": "2s"', json.dumps(groups))
    return json.loads(text.replace("[15m]", "[15s]"))


@pytest.fixture
def webhook_port(chart, tmp_path):
    """Of a webhook whose certificate ends tomorrow."""
    issue_certificate(tmp_path, days=1)
    port = free_port()
    ports = "--listen", f"127.0.0.1:{free_port()}", "--metrics-listen", f"127.0.0.1:{port}"
    command = [*HARDPOINT, "webhook", "--cert-dir", tmp_path, *ports]
    with subprocess.Popen(command, env=clean_environment()) as process:
        yield port
        process.kill()


def scrape_config(chart, ports):
    monitor = chart["PodMonitor/hardpoint"]["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    job = monitor["selector"]["matchLabels"][monitor["jobLabel"]]
    labels = {"namespace": "hardpoint", "container": "agent", "__meta_kubernetes_pod_node_name": "n1"}
    return {
        "job_name": job,
        "honor_labels": endpoint["honorLabels"],
        "static_configs": [
            {"targets": [f"127.0.0.1:{port}"], "labels": labels | {"pod": pod}} for pod, port in ports.items()
        ],
        "relabel_configs": [
            {"source_labels": each["sourceLabels"], "target_label": each["targetLabel"]}
            for each in endpoint["relabelings"]
        ],
    }


def filled(expression, node=".*"):
    """As Grafana sends it."""
    for name, value in {"$node": node, "$resource": ".*", "$__rate_interval": "5m"}.items():
        expression = expression.replace(name, value)
    return expression


@pytest.mark.timeout(400)
async def test_each_alert_fires_with_its_fault_and_ends_with_it_and_each_panel_shows_it(
    chart, host, kubelet, start_agent, webhook_port, tmp_path
):
    host.plug("/dev/ttyUSB0")
    host.plug("/dev/ttyUSB1")
    agent = await start_agent(config=CONFIG)
    await kubelet.until_allocatable(SERIAL, 2)
    groups = chart["PrometheusRule/hardpoint"]["spec"]["groups"]
    dashboard = json.loads(chart["ConfigMap/hardpoint-dashboard"]["data"]["hardpoint.json"])
    panels = {each["title"]: [target["expr"] for target in each["targets"]] for each in dashboard["panels"]}
    scraping = scrape_config(chart, {"agent": agent.port, "webhook": webhook_port})

    with prometheus.running(tmp_path, scraping, hurried(groups)) as server:

        def alerts():
            found = [alert for alert in server.ask("alerts")["alerts"] if alert["state"] == "firing"]
            return {each["labels"]["alertname"]: each["annotations"]["summary"] for each in found}

        def values(title, node=".*"):
            found = (each for expression in panels[title] for each in server.query(filled(expression, node)))
            return [value for _, value in found]

        expected = {"HardpointWebhookCertificateExpiring": "webhook has no certificate"}

        async def raised(**more):
            expected.update(more)
            await eventually(lambda: alerts().keys() == expected.keys(), 90)
            assert {name: text for name, text in alerts().items() if expected[name] not in text} == {}

        async def ended(*names):
            for name in names:
                del expected[name]
                seen_to_end.add(name)
            await raised()

        seen_to_end = set()
        await eventually(lambda: server.query("hardpoint_allocation_errors_total"), 90)
        await raised()
        counters = list(panels)[:5]
        await eventually(lambda: [values(each) for each in counters] == [[0]] * 5)

        (held,) = (await kubelet.admit("zigbee", SERIAL)).host_paths
        host.remove(held)
        await raised(
            HardpointDeviceUnhealthy=f"1 of {SERIAL} on n1",
            HardpointHardwareMissing=f"1 of {SERIAL} on n1 are missing",
            HardpointPodDeviceFault=f"The {SERIAL} of default/zigbee on n1 is lost",
        )
        with pytest.raises(AdmissionError):
            await kubelet.allocate(SERIAL, ["unknown"])
        (tmp_path / "config.yaml").write_text("devices: 7")
        await raised(
            HardpointAllocationsRefused=f"on n1 were refused {SERIAL}", HardpointConfigInvalid="on n1"
        )

        def shown(expression):
            return any(not math.isnan(value) for _, value in server.query(filled(expression)))

        assert [each for expressions in panels.values() for each in expressions if not shown(each)] == []
        assert [values(each) for each in counters] == [[0], [1], [1], [0], [1]]
        assert (values("Healthy and held"), values("Healthy and held", node="other")) == ([1, 1], [])
        ((holder, _),) = server.query(filled(*panels["Holders"]))
        assert (holder["namespace"], holder["pod"], holder["node"]) == ("default", "zigbee", "n1")
        for variable, value in zip(dashboard["templating"]["list"][1:], ("n1", SERIAL), strict=True):
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
            assert server.ask(f"label/{label}/values", **{"match[]": series}) == [value]

        await ended("HardpointAllocationsRefused")
        kubelet.delete("zigbee")
        host.plug(held)
        (tmp_path / "config.yaml").write_text(CONFIG)
        issue_certificate(tmp_path, days=30)
        await ended(*expected)

        await kubelet.stop()
        await raised(HardpointNotRegistered="n1 is not listening")
        assert values("Resources not registered") == [1]
        await kubelet.start()
        await ended("HardpointNotRegistered")

        await agent.stop()
        await raised(HardpointDown="agent on n1")
        assert values("Not answering") == [1]
        host.remove(held)
        await start_agent("--listen", f"127.0.0.1:{agent.port}", config=CONFIG)
        expected["HardpointHardwareMissing"] = f"1 of {SERIAL} on n1 are missing"
        await ended("HardpointDown")

    assert {rule["alert"] for group in groups for rule in group["rules"]} == seen_to_end
