"""A promised file is found again after its hardware has been renumbered. The trees are as in sysfs."""

import pytest

from hardpoint import Device, Grant
from hardpoint.api.file_finder import FileFinder
from hardpoint.core.following import follow, query_for
from hardpoint.core.links import link_target, path_in_container
from hardpoint.core.promises import promises_for
from hardpoint.linux.host import NUMBERS, Host
from hardpoint.sources.files import read_files

USB = "/sys/devices/pci0000:00/0000:00:14.0/usb1"
ADDRESS = "0000:3b:00.0"
FUNCTION = f"/sys/devices/pci0000:3a/0000:3a:00.0/{ADDRESS}"


class Tree:
    def __init__(self, host):
        self.host, self._made = host, []

    def file(self, name, numbers, directory, kind="char"):
        self.host.plug(f"/dev/{name}")
        self.host.write(f"{NUMBERS}/dev/{name}", f"{kind[0]} {numbers}")
        self.host.write(f"{directory}/dev", numbers)
        self.host.write(f"{directory}/uevent", f"MAJOR={numbers.partition(':')[0]}\nDEVNAME={name}")
        self.link(f"/sys/dev/{kind}/{numbers}", directory)
        self._made += f"/dev/{name}", directory

    def link(self, path, target):
        self.host.link(path, target)
        self._made.append(path)

    def usb_device(self, port, number, serial="S1"):
        home = f"{USB}/{port}"
        facts = {"idVendor": "0403", "idProduct": "6011", "serial": serial, "busnum": 1, "devnum": number}
        for name, value in facts.items():
            self.host.write(f"{home}/{name}", value)
        self.link(f"/sys/bus/usb/devices/{port}", home)
        self.file(f"bus/usb/001/{number:03}", f"189:{number - 1}", home)
        return home

    def clear(self):
        """Every device goes."""
        while self._made:
            path = self._made.pop()
            if self.host.path(path).is_symlink() or self.host.path(path).exists():
                self.host.remove(path)

    def promise(self, *paths, function=""):
        finder = FileFinder(Host(self.host.root))
        device = Device(
            "id", Grant.of(*paths), files={path: finder.identify(path, function) for path in paths}
        )
        return promises_for("a.b/c", device, {}, by_cdi=True)

    def follow(self, promises):
        return follow(promises, read_files(Host(self.host.root), query_for(promises), 0), now=1)

    def found(self, promises):
        """Where each is now; None if it is away."""
        return [promise.file and promise.file.path for promise in self.follow(promises)]


@pytest.fixture
def tree(host):
    return Tree(host)


def quad_adapter(tree, port, number, minors, serial="S1"):
    home = tree.usb_device(port, number, serial)
    for interface, minor in enumerate(minors):
        tty = f"ttyUSB{minor}"
        tree.file(tty, f"188:{minor}", f"{home}/{port}:1.{interface}/{tty}/tty/{tty}")


def test_each_port_of_a_quad_adapter_stays_that_port(tree):
    quad_adapter(tree, "1-1", 2, [0, 1, 2, 3])
    promises = tree.promise("/dev/ttyUSB0", "/dev/ttyUSB3")
    tree.clear()
    quad_adapter(tree, "1-1", 3, [0, 1, 2, 3], serial="another")
    assert tree.found(promises) == [None, None]
    quad_adapter(tree, "1-4.2", 4, [11, 10, 9, 8])
    assert tree.found(promises) == ["/dev/ttyUSB11", "/dev/ttyUSB8"]


def test_the_ports_of_one_interface_are_told_apart_by_their_order(tree):
    def plug(number, minors):
        home = tree.usb_device("1-1", number)
        for minor in minors:
            tree.file(f"ttyUSB{minor}", f"188:{minor}", f"{home}/1-1:1.0/ttyUSB{minor}/tty/ttyUSB{minor}")

    plug(2, [0, 1])
    promises = tree.promise("/dev/ttyUSB0", "/dev/ttyUSB1")
    tree.clear()
    plug(3, [9, 10])
    assert tree.found(promises) == ["/dev/ttyUSB9", "/dev/ttyUSB10"]


def test_a_link_breaks_at_a_replug_though_every_name_returns(tree):
    quad_adapter(tree, "1-1", 2, [0])
    target = link_target(tree.promise("/dev/ttyUSB0")[0].last)
    assert Host(tree.host.root).resolve(target) == "/dev/ttyUSB0"
    tree.clear()
    quad_adapter(tree, "1-1", 3, [0])
    assert Host(tree.host.root).resolve(target) is None


def test_a_cameras_picture_is_not_taken_for_its_metadata(tree):
    def plug(port, number, picture, metadata, media):
        interface = f"{tree.usb_device(port, number)}/{port}:1.0"
        for minor in (picture, metadata):
            tree.file(f"video{minor}", f"81:{minor}", f"{interface}/video4linux/video{minor}")
        tree.file(f"media{media}", f"243:{media}", f"{interface}/media{media}")
        tree.file(
            f"input/event{number}", f"13:{64 + number}", f"{interface}/input/input{number}/event{number}"
        )

    plug("1-1", 2, 0, 1, 0)
    promises = tree.promise("/dev/video0", "/dev/video1", "/dev/media0", "/dev/input/event2")
    tree.clear()
    plug("1-2", 7, 1, 2, 3)
    assert tree.found(promises) == ["/dev/video1", "/dev/video2", "/dev/media3", "/dev/input/event7"]


@pytest.mark.parametrize("bus", ["usb", "pci"])
def test_a_sound_card_keeps_its_playback_and_capture_under_another_number(tree, bus):
    names = ["controlC{}", "pcmC{}D0c", "pcmC{}D0p", "pcmC{}D1p", "pcmC{}D10p"]

    def plug(card, number):
        owner = FUNCTION if bus == "pci" else f"{tree.usb_device('1-1', number)}/1-1:1.0"
        tree.link(f"/sys/bus/pci/devices/{ADDRESS}", FUNCTION)
        for minor, name in enumerate((name.format(card) for name in names), 10 * number):
            tree.file(f"snd/{name}", f"116:{minor}", f"{owner}/sound/card{card}/{name}")

    plug(1, 2)
    promises = tree.promise(*(f"/dev/snd/{name.format(1)}" for name in names))
    tree.clear()
    plug(12, 3)
    assert tree.found(promises) == [f"/dev/snd/{name.format(12)}" for name in names]


def disk(tree, name, first_minor, unit, wwid):
    directory = f"{unit}/block/{name}"
    tree.file(name, f"8:{first_minor}", directory, "block")
    tree.link(f"{directory}/device", unit)
    tree.host.write(f"{unit}/wwid", wwid)
    tree.link(f"/sys/block/{name}", directory)
    for number in (1, 2):
        tree.file(f"{name}{number}", f"8:{first_minor + number}", f"{directory}/{name}{number}", "block")
        tree.host.write(f"{directory}/{name}{number}/partition", number)


def test_a_disk_and_its_partition_are_found_by_its_wwid(tree):
    disk(tree, "sdb", 16, f"{FUNCTION}/host1/target1:0:0/1:0:0:0", "naa.5001")
    promises = tree.promise("/dev/sdb", "/dev/sdb2")
    tree.clear()
    disk(tree, "sdb", 16, f"{FUNCTION}/host1/target1:0:0/1:0:0:0", "naa.5002")
    assert tree.found(promises) == [None, None]
    assert all(promise.earlier[0].taken for promise in tree.follow(promises))
    disk(tree, "sdc", 32, f"{FUNCTION}/host1/target1:0:3/1:0:3:0", "naa.5001")
    assert tree.found(promises) == ["/dev/sdc", "/dev/sdc2"]


def test_a_usb_disk_and_its_partition_are_found_by_the_sticks_serial(tree):
    def plug(name, first_minor, number):
        unit = f"{tree.usb_device('1-1', number)}/1-1:1.0/host{number}/target{number}:0:0/{number}:0:0:0"
        disk(tree, name, first_minor, unit, "the same in every enclosure")

    plug("sdb", 16, 2)
    promises = tree.promise("/dev/sdb", "/dev/sdb1", "/dev/sdb2")
    tree.clear()
    plug("sdc", 32, 3)
    assert tree.found(promises) == ["/dev/sdc", "/dev/sdc1", "/dev/sdc2"]


def vfio_group(tree, address, group, minor):
    function = f"/sys/devices/pci0000:3a/0000:3a:00.0/{address}"
    tree.host.directory(function)
    tree.link(f"/sys/bus/pci/devices/{address}", function)
    tree.link(f"/sys/kernel/iommu_groups/{group}/devices/{address}", function)
    tree.link(f"{function}/iommu_group", f"/sys/kernel/iommu_groups/{group}")
    tree.file(f"vfio/{group}", f"240:{minor}", f"/sys/devices/virtual/vfio/{group}")


def test_a_renumbered_vfio_group_is_given_at_its_new_number(tree):
    vfio_group(tree, ADDRESS, 10, 0)
    promises = tree.promise("/dev/vfio/10", function=ADDRESS)
    target = link_target(promises[0].last)
    tree.clear()
    vfio_group(tree, "0000:3b:00.1", 10, 0)
    vfio_group(tree, ADDRESS, 40, 1)
    (promise,) = tree.follow(promises)
    assert path_in_container("/dev/vfio/10", promise.file) == promise.file.path == "/dev/vfio/40"
    assert promise.earlier[0].taken
    assert Host(tree.host.root).resolve(target) is None


def rdma_files(tree, **numbers):
    """Gives their paths."""
    places = {"uverbs": "infiniband_verbs", "umad": "infiniband_mad", "issm": "infiniband_mad", "ptp": "ptp"}
    tree.link(f"/sys/bus/pci/devices/{ADDRESS}", FUNCTION)
    paths = []
    for major, (kind, place) in enumerate(places.items(), 230):
        if kind in numbers:
            file = f"{kind}{numbers[kind]}"
            name = file if kind == "ptp" else f"infiniband/{file}"
            tree.file(name, f"{major}:{numbers[kind]}", f"{FUNCTION}/{place}/{file}")
            paths.append(f"/dev/{name}")
    return paths


def test_when_one_rdma_file_goes_no_other_takes_its_place(tree):
    promises = tree.promise(*rdma_files(tree, uverbs=0, umad=0, issm=0, ptp=1), function=ADDRESS)
    tree.clear()
    rest = rdma_files(tree, umad=2, issm=2, ptp=0)
    assert tree.found(promises) == [None, *rest]
    returned = rdma_files(tree, uverbs=2)
    assert tree.found(promises) == returned + rest
