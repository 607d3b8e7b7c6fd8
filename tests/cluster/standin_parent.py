"""Stands in for the driver that keeps virtual functions' settings, since the lab's kernel has none.

An agent loads it as `sitecustomize`. Each function's VLAN shows in vf-N in the agent's state directory.
"""

import os
import struct
from pathlib import Path

from hardpoint.linux import sriov

_FUNCTIONS = 8


def _file(number):
    return Path(os.environ["HARDPOINT_STATE_DIR"], f"vf-{number}")


def _read_vfs(_parent):
    vlans = [int(_file(number).read_text()) if _file(number).exists() else 0 for number in range(_FUNCTIONS)]
    return {number: {sriov.VfAttribute.VLAN: struct.pack("II", vlan, 0)} for number, vlan in enumerate(vlans)}


def _write_vf(_parent, number, kind, value):
    assert kind == sriov.VfAttribute.VLAN
    partial = _file(number).with_name(f".vf-{number}")
    partial.write_text(str(struct.unpack("II", value)[0]))
    partial.replace(_file(number))


sriov.read_vfs, sriov.write_vf = _read_vfs, _write_vf
