"""The `video` preset gives a camera's sensor to the receiver that it is wired to, and to no other."""

import itertools

from tests.support import scan
from tests.usb import plug_usb

TREE = "/sys/firmware/devicetree/base"


class Board:
    def __init__(self, host):
        self.host = host
        self._numbers = itertools.count(0x20A)  # Its bytes are not text.

    def add(self, device, *names):
        for name in names:
            is_media = name.startswith("media")
            home = f"/sys/devices/platform/{device}/{name if is_media else f'video4linux/{name}'}"
            self.host.directory(home)
            self.host.link(f"/sys/{'bus/media/devices' if is_media else 'class/video4linux'}/{name}", home)
            self.host.plug(f"/dev/{name}")

    def refer(self, node, key, target):
        if not self.host.path(f"{TREE}/{target}/phandle").exists():
            self.host.write(f"{TREE}/{target}/phandle", next(self._numbers).to_bytes(4))
        self.host.write(f"{TREE}/{node}/{key}", self.host.path(f"{TREE}/{target}/phandle").read_bytes())
        for device in (node.partition("/")[0], target.partition("/")[0]):
            self.host.link(f"/sys/devices/platform/{device}/of_node", f"{TREE}/{device}")

    def wire(self, first, second):
        self.refer(first, "remote-endpoint", second)
        self.refer(second, "remote-endpoint", first)

    def scan(self):
        return scan(self.host, "devices: [video]")

    def ids(self):
        return [device.id for device in self.scan().resources[0].devices]

    def files(self):
        devices = self.scan().resources[0].devices
        return [" ".join(device.grant.host_paths).replace("/dev/", "") for device in devices]


def test_each_receiver_has_its_own_sensor_and_keeps_its_id(host):
    board = Board(host)
    board.add("csi0", "video0", "media0")
    board.add("csi1", "video1", "media1")
    board.add("codec", "video2", "media2")
    ids = board.ids()
    for number, part in enumerate(("csi0", "front", "lens", "bridge", "back", "flash")):
        board.add(part, f"v4l-subdev{number}")
    board.wire("front/port/endpoint", "csi0/port/endpoint")
    board.refer("front", "lens-focus", "lens")
    board.wire("back/port/endpoint", "bridge/ports/port@0/endpoint")
    board.wire("bridge/ports/port@1/endpoint", "csi1/ports/port@0/endpoint@1")
    board.refer("back", "flash-leds", "flash/led-0")
    assert board.files() == [
        "video0 media0 v4l-subdev0 v4l-subdev1 v4l-subdev2",
        "video1 media1 v4l-subdev3 v4l-subdev4 v4l-subdev5",
        "video2 media2",
    ]
    assert board.ids() == ids and not board.scan().warnings

    board.refer("front", "flash-leds", "flash/led-1")
    assert board.files()[:2] == [
        "video0 media0 v4l-subdev0 v4l-subdev1 v4l-subdev2",
        "video1 media1 v4l-subdev3 v4l-subdev4",
    ]


def test_with_no_device_tree_a_sensor_goes_only_to_a_sole_receiver(host):
    board = Board(host)
    plug_usb(host, "1-1", "046d:0825", 2, nodes=["video4linux/video0", "media0"])
    board.add("ipu", "video1", "media1")
    board.add("i2c-3/sensor", "v4l-subdev0")
    assert board.files() == ["video0 media0", "video1 media1 v4l-subdev0"]

    board.add("tv", "video2", "media2")
    board.add("tv/i2c-9/9-0044", "v4l-subdev1")
    assert board.files() == ["video0 media0", "video1 media1", "video2 media2 v4l-subdev1"]
    (warning,) = board.scan().warnings
    assert "/dev/v4l-subdev0 is left out, as it may be wired to /dev/video1 or /dev/video2" in warning
