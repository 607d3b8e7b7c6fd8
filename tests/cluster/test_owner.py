"""Pods of user 1000, and device files that this user may not open on the host."""

import pytest

from tests.cluster.sticks import TTY, asking, path, usb

pytestmark = pytest.mark.shared_cluster

USER = {
    "securityContext": {"runAsUser": 1000, "runAsGroup": 1000},
    "command": "trap exit TERM; until rm /dev/shm/exit 2>/dev/null; do sleep 0.1; done",
}
ENTRIES = {"stick": usb("6001", nodes=TTY), "widget": path("/dev/widget") | {"count": 2}}
# No driver has the stick's numbers. So that error comes only once its mode and the device cgroup agree.
STICK = "1000:109 660 {} No such device or address"
WIDGET = "1000:109 660 {} opens"


@pytest.fixture
def sticks(sticks):
    plug(sticks, 0, 5)
    return sticks


def plug(sticks, stick, widget):
    """Takes their minors. The stick's path changes with its minor, and the widget's does not."""
    sticks.plug(stick, "6001", "A", (60, stick))
    script = f"""cd /dev; chown 0:109 ttyUSB{stick}; chmod 660 ttyUSB{stick}
        mknod -m 660 new c 1 {widget}; chown 7:109 new; mv new widget"""
    sticks.lab.run("sh", "-ec", script)


def seen(lab, name, file=None):
    """Owner, mode and minor in the pod, and what an open gives."""
    file = f"/dev/{file or name}"
    script = f"echo $(stat -c '%u:%g %a %T' {file}; (head -c 1 {file} >/dev/null && echo opens) 2>&1)"
    return lab.shell(name, script, check=False).replace(f"head: {file}: ", "")


def restart_after_a_replug(lab, sticks):
    sticks.unplug(0)
    plug(sticks, 1, 9)
    specs = "cat /var/run/cdi/*hardpoint*"
    lab.wait(lambda: all(f'"minor":{n}' in lab.run("sh", "-c", specs, check=False).stdout for n in (1, 9)))
    for name in ENTRIES:
        lab.shell(name, "touch /dev/shm/exit", check=False)
    lab.wait(lambda: [seen(lab, name) for name in ENTRIES] == [STICK.format(1), WIDGET.format(9)], 60)


@pytest.mark.core(dra=True)
def test_through_dra(lab, sticks):
    sticks.configure("dra", ENTRIES, owner="container")
    sticks.start_agent()
    lab.run_pods(*(asking("dra", name, name, **USER) for name in ENTRIES))
    assert [seen(lab, name) for name in ENTRIES] == [STICK.format(0), WIDGET.format(5)]
    restart_after_a_replug(lab, sticks)


@pytest.mark.core
def test_on_the_device_plugin_api_a_pod_keeps_the_owner_that_it_was_admitted_with(lab, sticks):
    sticks.configure("device-plugin", ENTRIES, owner="container")
    sticks.start_agent()
    lab.run_pods(*(asking("device-plugin", name, name, **USER) for name in ENTRIES))
    assert [seen(lab, name) for name in ENTRIES] == [STICK.format(0), WIDGET.format(5)]

    sticks.agent.kill()
    lab.run("sh", "-c", "rm /var/run/cdi/hardpoint-*")
    sticks.configure("device-plugin", {"stick": ENTRIES["stick"], "renamed": ENTRIES["widget"]})
    sticks.start_agent()
    restart_after_a_replug(lab, sticks)
    lab.run_pods(asking("device-plugin", "later", "renamed", **USER))
    assert seen(lab, "later", "widget") == "7:109 660 9 Permission denied"
