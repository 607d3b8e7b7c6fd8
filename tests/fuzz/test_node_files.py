"""The files that the node's other programs write, and the agent's own after damage: none ends a reader."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hardpoint import Host
from hardpoint._util.state import StateError
from hardpoint.agent.last_config import LAST_CONFIG, find_last_config
from hardpoint.config import Source
from hardpoint.controllers.missing import BASELINES, BaselineStore
from hardpoint.controllers.stored import HARDWARE, StoredState
from hardpoint.core.apply import apply
from hardpoint.core.derive import derive
from hardpoint.core.snapshot import Snapshot
from hardpoint.core.state import State
from hardpoint.linux.addresses import ip_addresses
from hardpoint.linux.interface_use import _storage_servers
from hardpoint.providers import installed
from hardpoint.testing import SimulatedHost
from tests.fuzz.support import fuzz
from tests.model.machine import Entry, Machine

MOUNTS = b"""\
40 1 0:50 / /data rw shared:1 - nfs4 filer:/x rw,clientaddr=10.1.1.1,addr=10.9.0.7
41 1 0:51 / /a\\040b rw - ceph 10.9.0.8:6789,[2001:db8::9]:6789:/ rw,mon_addr=10.9.0.8:6789
42 1 0:52 / /c rw - cifs //filer/c rw,addr=fe80::1%eth0
"""
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=3,
)


@st.composite
def damaged(draw, content):
    cut = draw(st.integers(0, len(content)))
    return content[:cut] + draw(st.binary(max_size=4)) + content[cut + draw(st.integers(0, 20)) :]


def places_in(value):
    """Each container of a JSON document, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places_in(value[key])


def with_one_change(data, content):
    document = json.loads(content)
    container, key = data.draw(st.sampled_from(list(places_in(document))))
    if data.draw(st.booleans()):
        del container[key]
    else:
        container[key] = data.draw(JSON_VALUES)
    return json.dumps(document)


@pytest.fixture(scope="module")
def stored_holders():
    """The boot's ID and hardware.json, with a stale holder on each API."""
    with Machine() as machine:
        for name, stick, api in (("one", "a", "device-plugin"), ("two", "b", "dra")):
            machine.do("edit_entry", name, Entry("glob", api=api))
            machine.do("plug_or_unplug", stick)
        for entry in (0, 1):
            machine.do("start_pod", entry)
        machine.do("plug_or_unplug", "a")
        return machine.node.boot_id, (machine.root / "state" / HARDWARE).read_text()


@fuzz
@given(data=st.data())
def test_changed_holders_are_read_or_set_aside(tmp_path_factory, stored_holders, data):
    boot_id, content = stored_holders
    directory = tmp_path_factory.mktemp("state")
    (directory / HARDWARE).write_text(with_one_change(data, content))
    restored = StoredState(str(directory), boot_id).load({})
    snapshot = derive(apply(State(), restored, 1000), 1000, Snapshot())
    assert len(snapshot.allocations) <= len(restored.allocations) <= 2
    assert list(directory.iterdir())  # Nothing is lost.


@fuzz
@given(damaged(b'{"version":1,"records":{"a/b":{"provider":"p","settings":"s","count":2,"excused":["x"]}}}'))
def test_damaged_baselines_are_read_or_set_aside(tmp_path_factory, content):
    directory = tmp_path_factory.mktemp("state")
    (directory / BASELINES).write_bytes(content)
    try:
        assert len(BaselineStore(str(directory)).load()) <= 1
    except StateError as error:
        assert "format version" in str(error)
    assert [path.read_bytes() for path in directory.iterdir()] == [content]


@fuzz
@given(damaged(b'{"version":1,"records":{"/config.yaml":"ZGV2aWNlczogW2Z1c2Vd"}}'))
def test_a_damaged_last_config_is_read_or_left_out(tmp_path_factory, content):
    directory = tmp_path_factory.mktemp("state")
    (directory / LAST_CONFIG).write_bytes(content)
    found = find_last_config(Source(installed, "/config.yaml", {"state-dir": str(directory)}, {}))
    assert found is None or isinstance(found, bytes)
    assert [path.read_bytes() for path in directory.iterdir()] == [content]


@fuzz
@given(damaged(MOUNTS))
def test_any_mount_table_gives_only_addresses(tmp_path_factory, content):
    host = SimulatedHost(tmp_path_factory.mktemp("host"))
    host.write("/proc/1/mountinfo", "")
    host.path("/proc/1/mountinfo").write_bytes(content)
    servers = [server for server, _ in _storage_servers(Host(host.root))]
    assert servers and ip_addresses(servers) == list(dict.fromkeys(servers))
