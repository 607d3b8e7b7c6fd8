"""A model of EC2's Nitro Enclaves PCI function, which QEMU takes from this process over vfio-user.

    hypervisor.py SOCKET BOOKS

Linux's own driver binds to it. The model only keeps the books of slots, CPUs and memory: no enclave code
runs. After each change it writes them to the JSON file BOOKS. SIGUSR1 crashes the oldest running enclave.
"""

import enum
import errno
import itertools
import json
import os
import signal
import socket
import struct
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

MAX_ENCLAVES = 4
MAX_MEMORY_REGIONS = 4096  # of one enclave
FIRST_AUTOMATIC_CID = 16


class Command(enum.IntEnum):
    """What the driver asks of the hypervisor."""

    ENCLAVE_START = 1
    ENCLAVE_STOP = 3
    SLOT_ALLOC = 4
    SLOT_FREE = 5
    SLOT_ADD_MEM = 6
    SLOT_ADD_VCPU = 7
    SLOT_INFO = 10


class State(enum.IntEnum):
    INIT = 0
    RUNNING = 2
    STOPPED = 0xFFFF


@dataclass
class Slot:
    uid: int = 0
    cid: int = 0
    state: State = State.INIT
    cpus: list[int] = field(default_factory=list)
    memory: int = 0


class Hypervisor:
    def __init__(self, books):
        self._books = books
        self._slots = {}
        self._uids = itertools.count(1)
        self._write_books()

    def execute(self, command, request):
        """The reply to one command, as the driver reads it."""
        try:
            status, slot = 0, self._apply(command, request)
        except OSError as error:
            status, slot = -error.errno, Slot()
        if command != Command.SLOT_ADD_MEM:  # there may be thousands, and another command follows them
            self._write_books()
        counts = len(self._slots), MAX_MEMORY_REGIONS, slot.memory, len(slot.cpus)
        flags = 0
        return struct.pack("<i4x7QH", status, slot.uid, slot.cid, *counts, flags, slot.state)

    def crash_oldest(self):
        self._running()[0].state = State.STOPPED
        self._write_books()

    def _apply(self, command, request):
        if command == Command.SLOT_ALLOC:
            return self._allocate()
        (uid,) = struct.unpack_from("<Q", request)
        if uid not in self._slots:
            raise OSError(errno.ENOENT, "no such slot")
        slot = self._slots[uid]
        match command:
            case Command.SLOT_ADD_MEM:
                _address, size = struct.unpack_from("<QQ", request, 8)
                slot.memory += size
            case Command.SLOT_ADD_VCPU:
                slot.cpus += struct.unpack_from("<I", request, 8)
            case Command.ENCLAVE_START:
                self._start(slot, *struct.unpack_from("<Q", request, 8))
            case Command.ENCLAVE_STOP:
                slot.state = State.STOPPED
            case Command.SLOT_FREE:
                del self._slots[uid]
            case Command.SLOT_INFO:
                pass
            case _:
                raise OSError(errno.EINVAL, "no such command")
        return slot

    def _allocate(self):
        if len(self._slots) == MAX_ENCLAVES:
            raise OSError(errno.ENOSPC, "every slot is taken")
        slot = Slot(next(self._uids))
        self._slots[slot.uid] = slot
        return slot

    def _start(self, slot, cid):
        cid = cid or FIRST_AUTOMATIC_CID + slot.uid
        if any(other.cid == cid for other in self._running()):
            raise OSError(errno.EEXIST, "the CID is taken")
        slot.cid, slot.state = cid, State.RUNNING

    def _running(self):
        return [slot for slot in self._slots.values() if slot.state == State.RUNNING]

    def _write_books(self):
        slots = [asdict(slot) | {"state": slot.state.name} for slot in self._slots.values()]
        draft = self._books.with_suffix(".new")
        draft.write_text(json.dumps(slots))
        draft.replace(self._books)


class PciFunction:
    """The function 1d0f:e4c1: its configuration space, its registers and its two interrupts."""

    MSIX_BAR, REGISTER_BAR, CONFIG = 0, 3, 7  # as VFIO numbers regions
    VECTORS = REPLY_VECTOR, EVENT_VECTOR = 0, 1
    _COMMAND, _REQUEST, _REPLY = 0x04, 0x10, 0x100  # in the registers
    _PCI_COMMAND, _MSIX_CAPABILITY = 0x04, 0x40  # in the configuration space

    def __init__(self, hypervisor):
        self._hypervisor = hypervisor
        self.eventfds = {}  # by vector
        self.regions = {
            self.MSIX_BAR: bytearray(4096),
            self.REGISTER_BAR: bytearray(4096),
            self.CONFIG: self._config_space(),
        }

    def _config_space(self):
        space = bytearray(256)
        has_capabilities, class_and_revision = 0x10, 0x07800001
        struct.pack_into("<HH2xHI", space, 0, 0x1D0F, 0xE4C1, has_capabilities, class_and_revision)
        space[0x34] = self._MSIX_CAPABILITY
        msix, table, pending_bits = 0x11, self.MSIX_BAR, 0x800 | self.MSIX_BAR
        last_vector = len(self.VECTORS) - 1
        struct.pack_into("<BxHII", space, self._MSIX_CAPABILITY, msix, last_vector, table, pending_bits)
        return space

    def write(self, region, offset, data):
        if region == self.CONFIG and offset not in (self._PCI_COMMAND, self._MSIX_CAPABILITY + 2):
            return  # the rest is read-only, or is QEMU's to emulate
        memory = self.regions[region]
        memory[offset : offset + len(data)] = data
        if (region, offset) == (self.REGISTER_BAR, self._COMMAND):
            reply = self._hypervisor.execute(data[0], memory[self._REQUEST : self._REPLY])
            memory[self._REPLY : self._REPLY + len(reply)] = reply
            self.interrupt(self.REPLY_VECTOR)

    def interrupt(self, vector):
        os.eventfd_write(self.eventfds[vector], 1)


class Message(enum.IntEnum):
    """Those of vfio-user whose answer has content, or that have an effect."""

    VERSION = 1
    DMA_UNMAP = 3
    DEVICE_GET_INFO = 4
    DEVICE_GET_REGION_INFO = 5
    DEVICE_GET_IRQ_INFO = 7
    DEVICE_SET_IRQS = 8
    REGION_READ = 9
    REGION_WRITE = 10


_HEADER = struct.Struct("<HHIII")  # ID, message, size, flags, error
_ACCESS = struct.Struct("<QII")  # offset, region, count
_IS_REPLY, _WANTS_NO_REPLY = 0x01, 0x10
_MSIX_INDEX = 2
_MAX_DESCRIPTORS = 8


def answer(function, message, body, descriptors):
    match message:
        case Message.VERSION:
            capabilities = json.dumps({"capabilities": {"max_msg_fds": _MAX_DESCRIPTORS}})
            return body[:4] + capabilities.encode() + b"\0"
        case Message.DMA_UNMAP:
            return body
        case Message.DEVICE_GET_INFO:
            is_resettable_pci, regions, interrupt_kinds = 0b11, 9, 5
            return struct.pack("<4I", 16, is_resettable_pci, regions, interrupt_kinds)
        case Message.DEVICE_GET_REGION_INFO:
            (region,) = struct.unpack_from("<I", body, 8)
            size = len(function.regions.get(region, b""))
            read_and_write = 0b11 if size else 0
            return struct.pack("<4I2Q", 32, read_and_write, region, 0, size, 0)
        case Message.DEVICE_GET_IRQ_INFO:
            (index,) = struct.unpack_from("<I", body, 8)
            takes_eventfds, count = 1, len(function.VECTORS) if index == _MSIX_INDEX else 0
            return struct.pack("<4I", 16, takes_eventfds, index, count)
        case Message.DEVICE_SET_IRQS:
            index, first_vector = struct.unpack_from("<2I", body, 8)
            if index == _MSIX_INDEX:
                function.eventfds.update(enumerate(map(os.dup, descriptors), first_vector))
        case Message.REGION_READ:
            offset, region, count = _ACCESS.unpack_from(body)
            return body[: _ACCESS.size] + function.regions[region][offset : offset + count]
        case Message.REGION_WRITE:
            offset, region, _ = _ACCESS.unpack_from(body)
            function.write(region, offset, body[_ACCESS.size :])
            return body[: _ACCESS.size]
    return b""


def serve(qemu, function):
    """Returns when QEMU ends."""
    while True:
        header, descriptors, _, _ = socket.recv_fds(qemu, _HEADER.size, _MAX_DESCRIPTORS, socket.MSG_WAITALL)
        if not header:
            return
        number, message, size, flags, _ = _HEADER.unpack(header)
        body = qemu.recv(size - _HEADER.size, socket.MSG_WAITALL) if size > _HEADER.size else b""
        reply = answer(function, message, body, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        if not flags & _WANTS_NO_REPLY:
            qemu.sendall(_HEADER.pack(number, message, _HEADER.size + len(reply), _IS_REPLY, 0) + reply)


def main(socket_path, books):
    hypervisor = Hypervisor(Path(books))
    function = PciFunction(hypervisor)

    def crash(*_):
        hypervisor.crash_oldest()
        function.interrupt(function.EVENT_VECTOR)

    signal.signal(signal.SIGUSR1, crash)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(socket_path)
        listener.listen()
        qemu, _ = listener.accept()
    serve(qemu, function)


if __name__ == "__main__":
    main(*sys.argv[1:])
