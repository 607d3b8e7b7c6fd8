"""USB serial sticks for real pods: a simulated /sys, beside the node's own /dev and /proc."""

import itertools
import json
import os
import stat
from pathlib import Path

from hardpoint.testing import SimulatedHost
from tests.cluster.lab import pod
from tests.usb import plug_usb

TTY = [{"kind": "tty", "mountPath": "/dev/stick"}]


# The node's sysfs cannot be written, so a copy of its listing by numbers is put over the real one.
WRITABLE_LISTING = """mountpoint -q /sys/dev/char && exit
cp -a /sys/dev/char /run/char; mount -t tmpfs tmpfs /sys/dev/char; mv /run/char/* /sys/dev/char"""


class Sticks:
    def __init__(self, lab, root="host"):
        self.lab, self.host = lab, SimulatedHost(lab.directory / root)
        self.config, self.agent = lab.directory / "config.yaml", None
        self._numbers, self._plugged = itertools.count(2), {}
        for path in ("/dev", "/proc"):
            self.host.directory(path)
            lab.run("mount", "--rbind", path, self.host.path(path))  # only the node sees this
        lab.run("mkdir", "-p", "/dev/bus/usb/001", "/dev/serial/by-id")
        lab.run("sh", "-ec", WRITABLE_LISTING)
        self._node = Path(f"/proc/{lab.start('sleep', 'infinity').pid}/root")

    def plug(self, minor, product, serial=None, numbers=None, vendor="0403", port=None):
        """It is /dev/ttyUSB<minor>. No driver has those numbers, so give others for a stick to be read.

        As in the kernel, sysfs has it before /dev does.
        """
        number, tty, port = next(self._numbers), f"ttyUSB{minor}", port or f"1-{minor + 1}"
        remove = plug_usb(self.host, port, f"{vendor}:{product}", number, serial, [f"{tty}/tty/{tty}"])
        device = self.host.path(f"/sys/bus/usb/devices/{port}").resolve()
        nodes = {
            f"bus/usb/001/{number:03}": ((189, number - 1), device),
            tty: (numbers or (188, minor), device / f"{port}:1.0/{tty}/tty/{tty}"),
        }
        files = []
        for name, (its_numbers, directory) in nodes.items():
            files += self._list_by_numbers(name, its_numbers, directory)
            files.append(self._node / "dev" / name)
            os.mknod(files[-1], stat.S_IFCHR | 0o644, os.makedev(*its_numbers))
        files.append(self._node / f"dev/serial/by-id/{product}-{serial}")
        files[-1].unlink(missing_ok=True)
        files[-1].symlink_to(f"../../{tty}")
        self._plugged[minor] = remove, files

    def _list_by_numbers(self, name, numbers, directory):
        """Gives the links that it made: the agent's, and for a bus node the runtime's too."""
        listed = "sys/dev/char/{}:{}".format(*numbers)
        (directory / "uevent").write_text(f"DEVNAME={name}\n")
        self.host.link(f"/{listed}", f"/{directory.relative_to(self.host.root.resolve())}")
        if not name.startswith("bus/"):
            return [self.host.path(listed)]
        (self._node / listed).unlink(missing_ok=True)
        (self._node / listed).symlink_to(directory)
        return [self.host.path(listed), self._node / listed]

    def unplug(self, minor):
        remove, files = self._plugged.pop(minor)
        for file in reversed(files):
            file.unlink(missing_ok=True)
        remove()

    def configure(self, api, entries, **settings):
        """`entries` has each one's group by name. Each gets a DeviceClass of that name too."""
        devices = [{"name": name, "groups": [group], **settings} for name, group in entries.items()]
        (new := self.config.with_suffix(".new")).write_text(json.dumps({"api": api, "devices": devices}))
        new.replace(self.config)
        if api == "dra":
            self.lab.apply(*(made for name in entries for made in class_and_template(name)))

    def start_agent(self, *flags):
        self.agent = self.lab.start_agent("--host-root", self.host.root, "--config", self.config, *flags)
        self.lab.wait(lambda: self.lab.http_get("/readyz") == "ok\n")

    def numbers(self, name):
        """Of the sticks' device files in a pod."""
        script = "find /dev -type c -exec stat -c %t:%T {} + | grep -E '^b[cd]:'"
        pairs = (line.split(":") for line in self.lab.shell(name, script).split())
        return {(int(major, 16), int(minor, 16)) for major, minor in pairs}

    def clear(self):
        self.lab.delete_pods()
        self.agent.stop()
        for minor in list(self._plugged):
            self.unplug(minor)
        assert "Traceback" not in self.agent.log()


def usb(product, **more):
    return {"usb": [{"vendor": "0403", "product": product, **more}]}


def path(pattern):
    return {"paths": [{"path": pattern}]}


def asking(api, name, entry, **how):
    """A pod that asks for one device of this entry."""
    if api != "dra":
        return pod(name, {f"devic.es/{entry}": 1}, **how)
    made = pod(name, resourceClaims=[{"name": "it", "resourceClaimTemplateName": entry}], **how)
    made["spec"]["containers"][0]["resources"] = {"claims": [{"name": "it"}]}
    return made


def class_and_template(name):
    common = {"apiVersion": "resource.k8s.io/v1", "metadata": {"name": name}}
    expression = f'device.attributes["dra.hardpoint"].resource == "devic.es/{name}"'
    yield common | {"kind": "DeviceClass", "spec": {"selectors": [{"cel": {"expression": expression}}]}}
    requests = [{"name": "it", "exactly": {"deviceClassName": name}}]
    yield common | {"kind": "ResourceClaimTemplate", "spec": {"spec": {"devices": {"requests": requests}}}}
