"""Applies `network.sysctls` and `network.ethtool`, inside the pod. The port's record has what to put back."""

import array
import errno
from collections.abc import Mapping
from fnmatch import fnmatchcase

from msgspec import Struct
from msgspec.structs import fields

from hardpoint.ports import ethtool, sysctls
from hardpoint.ports.network import Ethtool

# For each key of `ethtool`: its group, and the place of each setting among that group's words.
_PLACES = {
    "channels": ("channels", {"rx": 4, "tx": 5, "other": 6, "combined": 7}),
    "rings": ("rings", {"rx": 4, "tx": 7}),
    "coalesce": (
        "coalescing",
        {"rxUsecs": 0, "rxFrames": 1, "txUsecs": 4, "txFrames": 5, "adaptiveRx": 9, "adaptiveTx": 10},
    ),
}
# The short names of `ethtool -K`, each with a glob for the kernel's own.
_SHORT_NAMES = {
    "rx": "rx-checksum",
    "tx": "tx-checksum-*",
    "sg": "tx-scatter-gather*",
    "tso": "tx-tcp*-segmentation",
    "gso": "tx-generic-segmentation",
    "gro": "rx-gro",
    "lro": "rx-lro",
    "rxvlan": "rx-vlan-hw-parse",
    "txvlan": "tx-vlan-hw-insert",
    "ntuple": "rx-ntuple-filter",
    "rxhash": "rx-hashing",
}
_GET_STRINGS, _FEATURE_NAMES, _NAME_BYTES = 0x1B, 4, 32


def set_sysctls(link: str, values: Mapping[str, str | int]) -> None:
    """IFNAME stands for `link`, whose name may have a dot."""
    for key, value in values.items():
        _, *parts = key.split(".")
        sysctls.write("/".join(link if part == "IFNAME" else part for part in parts), str(value))


def set_ethtool(name: str, wanted: Ethtool) -> None:
    """Only what differs is written, since a driver may reset the link. An OSError names the key."""
    for key, (title, places) in _PLACES.items():
        settings = _given(getattr(wanted, key))
        if not settings:
            continue
        group = ethtool.GROUPS[title]
        try:
            present = group.read(name)
            words = list(present)
            for setting, value in settings.items():
                words[places[setting]] = int(value)
            if words != present:
                group.write(name, words)
        except OSError as error:
            asked = ", ".join(f"{setting}: {value}" for setting, value in settings.items())
            raise OSError(
                error.errno, f"cannot set ethtool.{key} of {name} to {asked}: {error.strerror}"
            ) from error
    if wanted.features:
        _set_features(name, wanted.features)


def _given(settings: Struct | None) -> dict[str, int]:
    values = (
        {field.encode_name: getattr(settings, field.name) for field in fields(settings)} if settings else {}
    )
    return {key: value for key, value in values.items() if value is not None}


def _set_features(name: str, wanted: Mapping[str, bool]) -> None:
    """Features go by the bits of one large number."""
    changeable, _ = _features(name)
    known = _feature_names(name)
    masks = {}
    for feature in wanted:
        pattern = _SHORT_NAMES.get(feature.lower(), feature.lower())
        bits = sum(1 << bit for bit, own in enumerate(known) if fnmatchcase(own, pattern))
        if not bits:
            raise OSError(errno.EINVAL, f"ethtool.features: there is no {feature}; `ethtool -k` lists them")
        masks[feature] = bits
    to_change = to_turn_on = 0
    for feature, mask in masks.items():
        to_change |= mask & changeable
        to_turn_on |= mask & changeable if wanted[feature] else 0
    words = [len(known) // 32]
    for shift in range(0, len(known), 32):
        words += to_change >> shift & 0xFFFFFFFF, to_turn_on >> shift & 0xFFFFFFFF
    ethtool.call(name, ethtool.SET_FEATURES, words)

    _, active = _features(name)
    for feature, mask in masks.items():
        if bool(active & mask) != wanted[feature]:
            state = "on" if wanted[feature] else "off"
            raise OSError(
                errno.EOPNOTSUPP, f"ethtool.features: the driver of {name} will not turn {feature} {state}"
            )


def _features(name: str) -> tuple[int, int]:
    """Those that can change, and those that are on."""
    changeable = active = 0
    for number, (can_change, _, is_on, _) in enumerate(ethtool.feature_blocks(name)):
        changeable |= can_change << 32 * number
        active |= is_on << 32 * number
    return changeable, active


def _feature_names(name: str) -> list[str]:
    """One for each bit of each block."""
    count = 32 * len(ethtool.feature_blocks(name))
    words = ethtool.call(name, _GET_STRINGS, [_FEATURE_NAMES, 0, *[0] * (count * _NAME_BYTES // 4)])
    text = array.array("I", words[2:]).tobytes().decode()
    return [text[start : start + _NAME_BYTES].rstrip("\0") for start in range(0, len(text), _NAME_BYTES)]
