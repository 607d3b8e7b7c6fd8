"""Common device files, by the names that the kernel's drivers give them."""

from collections.abc import Mapping
from typing import Literal

from hardpoint.api.model import DRA_DRIVER, Filesystem
from hardpoint.linux.host import Host
from hardpoint.providers.files.cameras import Cameras
from hardpoint.providers.files.cards import Cards
from hardpoint.providers.files.groups import Group
from hardpoint.providers.files.paths import PathSpec

Preset = Literal[
    "kvm",
    "tun",
    "fuse",
    "vhost-net",
    "vhost-vsock",
    "render",
    "video",
    "sound",
    "serial",
    "tpm",
    "tdx",
    "sev",
]

_EVERY_POD = 110  # This is the kubelet's default limit of pods, for files whose every open is independent.
# A CSI camera's sensor is a sub-device. A TV card has the other two.
_V4L_EXTRAS = ("/dev/v4l-subdev*", "/dev/vbi[0-9]*", "/dev/radio[0-9]*")

_CONFIGFS = "/sys/kernel/config"
_REPORTS = f"{_CONFIGFS}/tsm/report"


class _ConfidentialGuest(Group, frozen=True):
    """Since Linux 6.7, such a guest gives its quotes through one directory of configfs."""

    def filesystems(self, host: Host) -> tuple[Filesystem, ...]:
        if not host.exists(_REPORTS):
            return ()
        # A container's sysfs has no place to mount it, and the rest of configfs is not for pods. So it goes
        # inside a small tmpfs. A runtime without CDI leaves out both, and the container still starts.
        return (
            Filesystem(f"{DRA_DRIVER}/tsm=parent", "tmpfs", _CONFIGFS, ("noexec", "mode=755", "size=4k")),
            Filesystem(f"{DRA_DRIVER}/tsm=reports", "bind", _REPORTS, ("bind", "rw"), source=_REPORTS),
        )


def _paths(*patterns: str) -> tuple[PathSpec, ...]:
    return tuple(map(PathSpec, patterns))


PRESETS: Mapping[Preset, tuple[Group, ...]] = {
    "kvm": (Group(_paths("/dev/kvm"), count=_EVERY_POD),),
    "tun": (Group(_paths("/dev/net/tun"), count=_EVERY_POD),),
    "fuse": (Group(_paths("/dev/fuse"), count=_EVERY_POD),),
    # It moves packets to and from a tap, which the same process opens.
    "vhost-net": (Group(_paths("/dev/vhost-net", "/dev/net/tun"), count=_EVERY_POD),),
    "vhost-vsock": (Group(_paths("/dev/vhost-vsock"), count=_EVERY_POD),),
    # Not card*, which also drives the displays. Its users share the GPU's time and memory.
    "render": (Group(_paths("/dev/dri/renderD*"), count=10),),
    # A USB camera has a second video file, for metadata, which is of no use alone.
    "video": (
        Cameras(
            _paths("/dev/video[0-9]*", "/dev/media[0-9]*"),
            card=r"^/sys/devices/(?!virtual/)(.+?)(/video4linux)?/[^/]+$",
            sysfs={
                "/dev/video[0-9]*": "/sys/class/video4linux",
                "/dev/media[0-9]*": "/sys/bus/media/devices",
                **dict.fromkeys(_V4L_EXTRAS, "/sys/class/video4linux"),
            },
            extras=_paths(*_V4L_EXTRAS),
        ),
    ),
    # ALSA's mixing needs the timer. Not seq, which reaches every card's MIDI ports.
    "sound": (
        Cards(
            _paths("/dev/snd/controlC*", "/dev/snd/pcmC*", "/dev/snd/hwC*", "/dev/snd/midiC*"),
            card=r"C(\d+)",
            common=_paths("/dev/snd/timer"),
            extras=_paths("/dev/snd/umpC*", "/dev/snd/comprC*"),  # These are MIDI 2.0 and compressed audio.
        ),
    ),
    # Not ttyS* or ttyAMA*: they exist with nothing attached, and one is often the console.
    "serial": (Group(_paths("/dev/ttyUSB*")), Group(_paths("/dev/ttyACM*"))),
    # The kernel's resource manager. Only one process at a time can open tpm0.
    "tpm": (Group(_paths("/dev/tpmrm*"), count=_EVERY_POD),),
    "tdx": (_ConfidentialGuest(_paths("/dev/tdx_guest"), count=_EVERY_POD),),
    "sev": (_ConfidentialGuest(_paths("/dev/sev-guest"), count=_EVERY_POD),),
}
