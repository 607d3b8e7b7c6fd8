"""What no Debian 12 program can do to a link without a compiler. It imports little, as the guest is slow.

link_tools.py LINK ACTION...
    xdp, tcx        attach a program that drops everything
    held-xdp        the same through a BPF link, which lasts until this process ends
    stamp           turn on hardware timestamps
    limits          lower the sizes of GSO and GRO for IPv4 alone
    show            print the timestamping, those sizes and the number of tcx programs
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
import time

_LOAD, _ATTACH, _QUERY, _LINK_CREATE = 5, 8, 16, 28
_TC_PROGRAM, _XDP_PROGRAM = 3, 6
_XDP_HOOK, _TCX_INGRESS = 37, 46
_GENERIC = 2
_GET_LINK, _SET_LINK = 18, 19
_IPV4_LIMITS = (63, 64)


def _bpf(command, arguments):
    buffer = ctypes.create_string_buffer(arguments, 128)
    number = 321 if os.uname().machine == "x86_64" else 280
    result = ctypes.CDLL(None, use_errno=True).syscall(number, command, buffer, len(buffer))
    assert result >= 0, os.strerror(ctypes.get_errno())
    return result, buffer.raw


def _returning(verdict, kind):
    code = ctypes.create_string_buffer(struct.pack("BxxxiBxxxi", 0xB7, verdict, 0x95, 0))
    licence = ctypes.create_string_buffer(b"Apache-2.0")
    return _bpf(_LOAD, struct.pack("IIQQ", kind, 2, ctypes.addressof(code), ctypes.addressof(licence)))[0]


def _timestamping(name, request, *values):
    config = (ctypes.c_int * 3)(*values)
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, request, struct.pack("16sP16x", name.encode(), ctypes.addressof(config)))
    return list(config)


def _ask(request, body):
    """Gives the first answer, which is the acknowledgement if there is no other."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as kernel:
        kernel.send(struct.pack("IHH8x", 16 + len(body), request, 5) + body)
        return kernel.recv(65536)


def _set_link(body):
    assert struct.unpack_from("16xi", _ask(_SET_LINK, body)) == (0,)


def _ipv4_limits(index):
    link = _ask(_GET_LINK, struct.pack("4xi8x", index))
    places = [link.index(struct.pack("HH", 8, kind)) for kind in _IPV4_LIMITS]
    return [struct.unpack_from("4xI", link, place)[0] for place in places]


def _act(name, action):
    index = socket.if_nametoindex(name)
    if action == "xdp":
        _set_link(struct.pack("4xi8xHHHHi", index, 12, 43, 8, 1, _returning(1, _XDP_PROGRAM)))
    elif action == "limits":
        for kind in _IPV4_LIMITS:
            _set_link(struct.pack("4xi8xHHI", index, 8, kind, 8192))
        assert _ipv4_limits(index) == [8192, 8192]
    elif action == "held-xdp":
        _bpf(_LINK_CREATE, struct.pack("IIII", _returning(1, _XDP_PROGRAM), index, _XDP_HOOK, _GENERIC))
        print("attached", flush=True)
        time.sleep(600)
    elif action == "tcx":
        _bpf(_ATTACH, struct.pack("III", index, _returning(2, _TC_PROGRAM), _TCX_INGRESS))
    elif action == "stamp":
        _timestamping(name, 0x89B0, 0, 1, 12)  # all that is sent, and the PTP events that are received
    else:
        _, answer = _bpf(_QUERY, struct.pack("II", index, _TCX_INGRESS))
        print("timestamping", _timestamping(name, 0x89B1), "tcx", *struct.unpack_from("24xI", answer))
        print("IPv4 limits", *_ipv4_limits(index))


if __name__ == "__main__":
    for word in sys.argv[2:]:
        _act(sys.argv[1], word)
