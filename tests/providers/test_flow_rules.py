"""No emulated card has flow rules, so a model of a driver answers here, in the kernel's structures."""

import ctypes
import struct

from hardpoint.ports import ethtool

COUNT, GET, LIST, DELETE, INSERT = range(0x2E, 0x33)


class FlowSpec(ctypes.Structure):
    _fields_ = (
        ("flow_type", ctypes.c_uint32),
        ("fields_and_masks", ctypes.c_uint8 * 144),
        ("ring_cookie", ctypes.c_uint64),
        ("location", ctypes.c_uint32),
    )


class Rxnfc(ctypes.Structure):
    _fields_ = (
        ("cmd", ctypes.c_uint32),
        ("flow_type", ctypes.c_uint32),
        ("data", ctypes.c_uint64),
        ("fs", FlowSpec),
        ("rule_cnt", ctypes.c_uint32),
        ("rule_locs", ctypes.c_uint32 * 8),
    )


def driver_with(queues):
    """`queues` has the queue that each rule steers to, by the rule's location."""

    def ioctl(name, request, words):
        given = struct.pack(f"{len(words)}I", *words)
        call = Rxnfc.from_buffer_copy(given.ljust(ctypes.sizeof(Rxnfc), b"\0"))
        if call.cmd == LIST:
            assert call.rule_cnt >= len(queues)
            call.rule_locs[: len(queues)] = list(queues)
        elif call.cmd == GET:
            call.fs.ring_cookie = queues[call.fs.location]
        elif call.cmd == DELETE:
            del queues[call.fs.location]
        elif call.cmd == INSERT:
            queues[call.fs.location] = call.fs.ring_cookie
        if call.cmd in (COUNT, LIST):
            call.rule_cnt = len(queues)
        return list(struct.unpack_from(f"{len(words)}I", bytes(call)))

    return ioctl


def test_a_pods_rules_go_and_the_nodes_come_back(monkeypatch):
    queues = {7: 2, 3: 0, 9: 1}
    monkeypatch.setattr(ethtool, "_ioctl", driver_with(queues))
    saved = ethtool.GROUPS["flow rules"].read("ens1f0")
    del queues[3]
    queues |= {7: 3, 5: 1}
    ethtool.restore("ens1f0", "flow rules", saved)
    assert queues == {7: 2, 3: 0, 9: 1}
