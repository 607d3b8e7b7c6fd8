"""The tutorial and the recipes, as they are written, with the built image."""

import re
import sys
from pathlib import Path

import pytest
import yaml

from tests.cluster.charts import Release, render
from tests.cluster.lab import IMAGE, NODE, pod
from tests.cluster.sticks import Sticks
from tests.support import REPO, load


def blocks(page, language):
    text = (REPO / "docs" / page).read_text()
    return re.findall(rf"^ *```{language}\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)


def recipes(file):
    texts = [text for text in blocks("tutorial.md", "yaml") if text.startswith(f"# {file}")]
    return [document for text in texts for document in yaml.safe_load_all(text)]


@pytest.fixture(scope="module")
def release(lab, tmp_path_factory):
    return Release(lab, tmp_path_factory.getbasetemp())


def test_the_api_server_takes_every_manifest(lab):
    manifests = []
    for path in (REPO / "docs").glob("*.md"):
        for text in blocks(path.name, "yaml"):
            manifests += [found for found in yaml.safe_load_all(text) if found.keys() >= {"kind", "metadata"}]
    assert {"Deployment", "ResourceClaimTemplate"} <= {manifest["kind"] for manifest in manifests}
    lab.kubectl("create", "--dry-run=server", "-f", "-", stdin=yaml.safe_dump_all(manifests))


def test_the_tutorial(lab, release):
    lab.run("mknod", "-m", "666", "/dev/fuse", "c", 10, 229)  # the lab's /dev starts empty
    lab.run("ctr", "-n", "k8s.io", "images", "tag", f"docker.io/{IMAGE}", "docker.io/library/busybox:1.37")
    (lab.directory / "charts").symlink_to(REPO / "charts")
    _, *steps = blocks("tutorial.md", "sh")
    said = [lab.run("bash", "-ec", f'cd "$0"\n{step}', lab.directory).stdout for step in steps]
    _, suggested, _, opened, status, _ = said
    assert "fuse" in yaml.safe_load(suggested)["devices"]
    assert opened.endswith("opened\n")
    assert "default/mounter" in status


def entries_of(values):
    return set(load(render(values)["ConfigMap/hardpoint-agent"]["data"]["config.yaml"]).providers)


def test_the_recipes(lab, release):
    sticks = Sticks(lab)
    sticks.plug(0, "ea60", "A", (1, 5), vendor="10c4")
    lab.run("mkdir", "/dev/net", "/dev/dri")
    lab.run("mknod", "/dev/net/tun", "c", 10, 200)
    for name, minor in (("dri/renderD128", 7), ("kvm", 8), ("vhost-net", 9)):
        lab.run("mknod", "-m", "660", f"/dev/{name}", "c", 1, minor)
    devices = [entry for each in recipes("values.yaml") for entry in each["config"]["devices"]]
    on_this_node = {"webhook": {"enabled": False}, "host": {"root": str(sticks.host.root)}}
    release.deploy(on_this_node | {"config": {"devices": devices}})

    workloads = recipes("workload.yaml")
    for each in workloads:
        spec = each["spec"].get("template", each)["spec"]
        for container in spec.get("containers", ()):
            container.update(image=IMAGE, command=["sleep", "3600"])
        for volume in spec.get("volumes", ()):
            if "hostPath" in volume:
                volume["hostPath"]["path"] = str(lab.directory / volume["name"])
    lab.apply(*workloads)

    opened = {
        "zigbee": "/dev/zigbee",
        "transcoder": "/dev/dri/renderD128",
        "vpn": "/dev/net/tun",
        "guest": "/dev/kvm",
    }
    for name, path in opened.items():
        lab.kubectl("rollout", "status", f"deployment/{name}", "--timeout=150s")
        assert lab.shell(f"deployment/{name}", f"exec 3<>{path} && echo opened") == "opened"
    assert lab.shell("deployment/transcoder", "id -u") == "1000"
    lab.wait(
        lambda: lab.get("quota", "devices")["status"].get("used", {}).get("requests.devic.es/kvm") == "1"
    )
    assert "exceeded quota" in lab.apply(pod("second", {"devic.es/kvm": 1}), check=False).stderr

    # From a laptop, through the API server: the recipes' entries, and what they leave unserved.
    sticks.plug(1, "7523", "B", (1, 3), vendor="1a86")
    laptop = {"PATH": f"{Path(sys.executable).parent}:{lab.environment['PATH']}"}
    said = lab.kubectl("hardpoint", "suggest", "--node-name", NODE, env=laptop).stdout
    stick = {"name": "usb-1a86-7523", "usb": "1a86:7523:B", "mountPath": "/dev/serial/usb-1a86-7523"}
    entries = yaml.safe_load(said)["config"]["devices"]
    unserved = [entry for entry in entries[len(devices) :] if entry != "fuse"]
    assert unserved == [stick | {"recovery": "restart"}]

    # Helm and `check` take it as it is printed, and no resource is lost by that.
    (lab.directory / "suggested.yaml").write_text(said)
    lab.hardpoint("check", "--strict", lab.directory / "suggested.yaml")
    assert entries_of(said) > entries_of(release.values)
