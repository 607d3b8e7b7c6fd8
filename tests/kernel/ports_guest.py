"""Runs in the guest: the providers' hooks, as the agent calls them. Importing them once saves minutes.

ports_guest.py DIRECTORY      each line in the FIFO DIRECTORY/calls gets a reply in the FIFO DIRECTORY/replies
"""

import base64
import json
import logging.handlers
import os
import sys
from pathlib import Path

import msgspec
from pyroute2 import WireGuard

from hardpoint import Attachment, Device, Held, Host, Sandbox
from hardpoint.providers.onload import Onload
from hardpoint.providers.pci import Pci

provider, attachments = Onload(mode="exclusive"), {}
logging.getLogger("hardpoint").addHandler(logged := logging.handlers.BufferingHandler(1000))


def attach(address, name, pod):
    _attach(provider, [Device(address, attributes={"interface": name})], pod)


def scan(entry):
    """`entry` is a `pci` entry in JSON. Gives each device's problem, and the warnings."""
    found = _pci(entry).scan(Host(), _held())
    return {device.id: device.problem for device in found.resources[0].devices}, found.warnings


def lend(entry, pod, *ids):
    """Gives the container's variables."""
    (resource,) = _pci(entry).scan(Host(), _held()).resources
    devices = [device for device in resource.devices if device.id in ids]
    _attach(_pci(entry), devices, pod)
    return resource.grant(devices).env


def _pci(entry):
    return msgspec.json.decode(entry, type=Pci)


def _held():
    return Held(frozenset(("a/b", id) for id in attachments), True, attachments)


def _attach(lender, devices, pod):
    path = f"/run/netns/{pod}"
    sandbox = Sandbox(pod, "default", pod, pod, path, os.stat(path).st_ino)

    def save(device, saved):
        attachments[device.id] = Attachment("a/b", device.id, sandbox, json.loads(msgspec.json.encode(saved)))

    lender.attach(Host(cni_bin_dir="/usr/lib/cni"), _held(), devices, sandbox, {}, save)


def check(address):
    return provider.check_attachment(Host(), attachments[address])


def release(address):
    provider.release(Host(), attachments[address])
    del attachments[address]


def add_wireguard_peer(link, address, mark):
    peer = {"public_key": base64.b64encode(bytes(range(32))), "endpoint_addr": address, "endpoint_port": 51}
    with WireGuard() as wireguard:
        wireguard.set(link, fwmark=int(mark), peer=peer)


def as_released(address):
    """0.1.0 saved no more proof than the PCI address, the MACs and the index."""
    attachments[address].saved["origin"] = None


if __name__ == "__main__":
    while line := Path(sys.argv[1], "calls").read_text().strip():
        name, *args = line.split()
        try:
            reply = {"result": globals()[name](*args)}
        except Exception as error:
            reply = {"error": repr(error)}
        reply["logged"] = [record.getMessage() for record in logged.buffer]
        logged.flush()
        Path(sys.argv[1], "replies").write_text(json.dumps(reply))
