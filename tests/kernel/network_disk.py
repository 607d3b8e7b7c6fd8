"""Runs in the guest: /dev/nbd0, served over TCP from another network namespace, until it is killed.

network_disk.py NAMESPACE ADDRESS
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
import threading

_SET_SOCKET, _SET_SIZE, _RUN = 0xAB00, 0xAB02, 0xAB03
_REQUEST = struct.Struct("!4xxxH8sQI")
_READ, _WRITE = 0, 1
SIZE = 2**20


def _serve(listener):
    disk, (connection, _) = bytearray(SIZE), listener.accept()
    requests = connection.makefile("rb")
    while header := requests.read(_REQUEST.size):
        kind, cookie, start, length = _REQUEST.unpack(header)
        if kind == _WRITE:
            disk[start : start + length] = requests.read(length)
        data = disk[start : start + length] if kind == _READ else b""
        connection.sendall(struct.pack("!II", 0x67446698, 0) + cookie + data)


def _main(namespace, address):
    client = socket.socket()
    with open(namespace) as far:
        assert ctypes.CDLL(None).setns(far.fileno(), 0) == 0
    listener = socket.create_server((address, 0))
    threading.Thread(target=_serve, args=[listener], daemon=True).start()
    client.connect(listener.getsockname())
    disk = os.open("/dev/nbd0", os.O_RDWR)
    fcntl.ioctl(disk, _SET_SOCKET, client.fileno())
    fcntl.ioctl(disk, _SET_SIZE, SIZE)
    client.close()  # only the kernel has it now
    fcntl.ioctl(disk, _RUN)


if __name__ == "__main__":
    _main(*sys.argv[1:])
