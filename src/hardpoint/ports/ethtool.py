"""What a driver keeps for an interface of this thread's network namespace, as `ethtool` shows it.

Settings come in groups. A group is a list of 32-bit words, mostly the kernel's own structure, without what
merely reports a limit or a state.
"""

import array
import contextlib
import errno
import fcntl
import functools
import os
import socket
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

Words = list[int]

_ETHTOOL, _SET_TIMESTAMPING, _GET_TIMESTAMPING = 0x8946, 0x89B0, 0x89B1  # ioctl requests
_GET_FEATURES, SET_FEATURES = 0x3A, 0x3B
_GET_LINK_MODES, _SET_LINK_MODES = 0x4C, 0x4D
_GET_RSS, _SET_RSS = 0x46, 0x47
_GET_HASH_FIELDS, _SET_HASH_FIELDS, _COUNT_QUEUES = 0x29, 0x2A, 0x2D
_COUNT_RULES, _GET_RULE, _LIST_RULES, _DELETE_RULE, _INSERT_RULE = 0x2E, 0x2F, 0x30, 0x31, 0x32

_LINK_MODES = struct.Struct("IBBBBBBBb32x")  # ethtool_link_settings, between its command and its masks
_UNKNOWN_SPEED, _UNKNOWN_DUPLEX = 0xFFFFFFFF, 0xFF
_RSS_HEADER = 5  # words: the context, the sizes of the table and the key, the hash function, and a spare one
_TABLE_UNCHANGED = 0xFFFFFFFF
_FLOW_TYPES = (1, 2, 3, 4, 5, 6, 7, 8, 16, 17)  # TCP, UDP, SCTP, IPsec and plain IP, of both families
# An ethtool_rxnfc has a flow type, two words of data, a rule, and a count of rules.
_RULE_START, _RULE_SIZE, _LOCATION, _RULE_COUNT = 3, 42, 40, 45


class SettingGroup(NamedTuple):
    read: Callable[[str], Words]
    write: Callable[[str, Words], None]
    affects_traffic: bool = True
    # The words that `read` zeroes. An older record may have them filled in.
    reported: Sequence[int] = ()


def read_all(name: str) -> dict[str, Words]:
    """Each group that the driver has."""
    found = {}
    for title, group in GROUPS.items():
        with contextlib.suppress(OSError):
            found[title] = group.read(name)
    return found


def restore(name: str, title: str, words: Words) -> None:
    """Writes the group if it differs. What a driver cannot write at all, no pod can have changed."""
    group = GROUPS[title]
    try:
        if group.read(name) != _zeroed(words, group.reported):
            group.write(name, words)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise OSError(error.errno, f"cannot set its {title}: {error.strerror}") from error


def call(name: str, command: int, words: Sequence[int]) -> Words:
    return _ioctl(name, _ETHTOOL, [command, *words])[1:]


def feature_blocks(name: str) -> list[Words]:
    """For each 32 features: which can change, which are wanted, which are on, and which never change."""
    (count,) = call(name, _GET_FEATURES, [0])
    words = call(name, _GET_FEATURES, [count, *[0] * 4 * count])[1:]
    return [words[start : start + 4] for start in range(0, len(words), 4)]


def _ioctl(name: str, request: int, words: Sequence[int]) -> Words:
    data = array.array("I", words)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
        fcntl.ioctl(any_socket, request, struct.pack("16sP16x", os.fsencode(name), data.buffer_info()[0]))
    return data.tolist()


def _zeroed(words: Words, places: Sequence[int]) -> Words:
    return [0 if place in places else word for place, word in enumerate(words)]


def _plain(
    get: int, put: int, size: int, reported: Sequence[int] = (), affects_traffic: bool = True
) -> SettingGroup:
    """One that is read and written as a single structure of `size` words."""

    def read(name: str) -> Words:
        return _zeroed(call(name, get, [0] * size), reported)

    def write(name: str, words: Words) -> None:
        present = call(name, get, [0] * size)
        call(name, put, [present[place] if place in reported else words[place] for place in range(size)])

    return SettingGroup(read, write, affects_traffic, reported)


def _read_offloads(name: str) -> Words:
    """The number of blocks of 32, and for each which features can change and which of those are wanted."""
    blocks = feature_blocks(name)
    words = [len(blocks)]
    for changeable, wanted, _, _ in blocks:
        words += changeable, wanted & changeable
    return words


def _write_offloads(name: str, words: Words) -> None:
    call(name, SET_FEATURES, words)


class _LinkModes(NamedTuple):
    speed: int
    duplex: int
    connector: int
    phy_address: int
    autonegotiation: int
    mdio: int
    crossover_state: int
    crossover: int
    mask_size: int

    def words(self) -> Words:
        return array.array("I", _LINK_MODES.pack(*self)).tolist()


def _ask_link_modes(name: str, mask_size: int = 0) -> tuple[_LinkModes, Words]:
    """With the masks of supported, advertised and the partner's modes, one after another."""
    question = _LinkModes(0, 0, 0, 0, 0, 0, 0, 0, mask_size).words()
    answer = call(name, _GET_LINK_MODES, [*question, *[0] * 3 * mask_size])
    modes = _LinkModes(*_LINK_MODES.unpack_from(array.array("I", answer)))
    if modes.mask_size < 0:  # this is how the kernel tells the right size
        return _ask_link_modes(name, -modes.mask_size)
    return modes, answer[len(question) :]


def _read_link_modes(name: str) -> Words:
    modes, masks = _ask_link_modes(name)
    advertised = masks[modes.mask_size : 2 * modes.mask_size]
    forced = (_UNKNOWN_SPEED, _UNKNOWN_DUPLEX) if modes.autonegotiation else (modes.speed, modes.duplex)
    return [modes.autonegotiation, modes.crossover, *forced, *advertised]


def _write_link_modes(name: str, words: Words) -> None:
    autonegotiation, crossover, speed, duplex, *advertised = words
    modes, masks = _ask_link_modes(name)
    modes = modes._replace(autonegotiation=autonegotiation, crossover=crossover)
    if speed != _UNKNOWN_SPEED:
        modes = modes._replace(speed=speed, duplex=duplex)
    masks[modes.mask_size : 2 * modes.mask_size] = advertised
    call(name, _SET_LINK_MODES, [*modes.words(), *masks])


def _read_rss(name: str) -> Words:
    """The header, the table of queues, and the key."""
    _, table_size, key_bytes, _, _ = call(name, _GET_RSS, [0] * _RSS_HEADER)
    room = [0] * (table_size + (key_bytes + 3) // 4)
    return call(name, _GET_RSS, [0, table_size, key_bytes, 0, 0, *room])


def _write_rss(name: str, words: Words) -> None:
    """A driver may refuse a part that it cannot change, so each part is written only if it differs."""
    _, table_size, key_bytes, function, _ = words[:_RSS_HEADER]
    table = slice(_RSS_HEADER, _RSS_HEADER + table_size)
    key = slice(table.stop, None)
    present = _read_rss(name)
    if present[key] != words[key] or present[3] != function:
        call(name, _SET_RSS, [0, _TABLE_UNCHANGED, key_bytes, function, 0, *words[key]])
    if present[table] == words[table]:
        return
    # A table that is written counts as set by hand, and then no longer follows the number of channels.
    call(name, _SET_RSS, [0] * _RSS_HEADER)
    if not _is_drivers_own(name, words[table]) and _read_rss(name)[table] != words[table]:
        call(name, _SET_RSS, [0, table_size, 0, 0, 0, *words[table]])


def _is_drivers_own(name: str, table: Words) -> bool:
    """That one is spread evenly over all queues, or is empty until the link is first set up."""
    queues = _classify(name, _COUNT_QUEUES)[1]
    shares = [table.count(queue) for queue in range(queues)]
    return not any(table) or max(shares) - min(shares) <= 1


def _write_channels(name: str, words: Words) -> None:
    """An RSS table that was set by hand forbids fewer channels, and keeps the driver from making its own."""
    with contextlib.suppress(OSError):
        call(name, _SET_RSS, [0] * _RSS_HEADER)
    _CHANNELS.write(name, words)


def _classify(name: str, command: int, start: Sequence[int] = (), rules: int = 0) -> Words:
    """`start` is the beginning of an ethtool_rxnfc. It gets room for the locations of so many `rules`."""
    words = [*start, *[0] * (_RULE_COUNT - len(start)), rules, *[0] * (rules + 1)]
    return call(name, command, words)


def _read_hash_fields(name: str) -> Words:
    """For each flow type, which fields choose the queue."""
    words = [0] * len(_FLOW_TYPES)
    for place, flow_type in enumerate(_FLOW_TYPES):
        with contextlib.suppress(OSError):
            words[place] = _classify(name, _GET_HASH_FIELDS, [flow_type])[1]
    return words


def _write_hash_fields(name: str, words: Words) -> None:
    for flow_type, present, wanted in zip(_FLOW_TYPES, _read_hash_fields(name), words, strict=True):
        if present != wanted:
            _classify(name, _SET_HASH_FIELDS, [flow_type, wanted])


def _read_rules(name: str) -> Words:
    """The rules, one after another. Some drivers refuse to count them while the `ntuple` feature is off."""
    try:
        count = _classify(name, _COUNT_RULES)[_RULE_COUNT]
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        return []
    listing = _classify(name, _LIST_RULES, rules=count) if count else []
    words = []
    for location in sorted(listing[_RULE_COUNT + 1 :][:count]):
        answer = _classify(name, _GET_RULE, [*[0] * (_RULE_START + _LOCATION), location])
        words += answer[_RULE_START:_RULE_COUNT]
    return words


def _write_rules(name: str, words: Words) -> None:
    def split(rules: Words) -> list[Words]:
        return [rules[start : start + _RULE_SIZE] for start in range(0, len(rules), _RULE_SIZE)]

    present, wanted = split(_read_rules(name)), split(words)
    for rule in present:
        if rule not in wanted:
            _classify(name, _DELETE_RULE, [0] * _RULE_START + rule)
    for rule in wanted:
        if rule not in present:
            _classify(name, _INSERT_RULE, [0] * _RULE_START + rule)


def _write_timestamping(name: str, words: Words) -> None:
    _ioctl(name, _SET_TIMESTAMPING, words)


_CHANNELS = _plain(0x3C, 0x3D, 8, reported=range(4))
_read_timestamping = functools.partial(_ioctl, request=_GET_TIMESTAMPING, words=[0, 0, 0])

# In the order in which to restore them, since one may limit or reset those after it.
GROUPS = {
    "offloads": SettingGroup(_read_offloads, _write_offloads),
    "private flags": _plain(0x27, 0x28, 1),
    "flow rules": SettingGroup(_read_rules, _write_rules),
    "channels": _CHANNELS._replace(write=_write_channels),
    "rings": _plain(0x10, 0x11, 8, reported=range(4)),
    "RSS": SettingGroup(_read_rss, _write_rss),
    "hash fields": SettingGroup(_read_hash_fields, _write_hash_fields),
    "coalescing": _plain(0x0E, 0x0F, 22),
    "pause frames": _plain(0x12, 0x13, 3),
    "link modes": SettingGroup(_read_link_modes, _write_link_modes),
    "error correction": _plain(0x50, 0x51, 3, reported=[0]),
    "timestamping": SettingGroup(_read_timestamping, _write_timestamping),
    "energy saving": _plain(0x44, 0x45, 9, reported=[0, 2, 3], affects_traffic=False),
    "Wake-on-LAN": _plain(0x05, 0x06, 4, reported=[0], affects_traffic=False),
    "message level": _plain(0x07, 0x08, 1, affects_traffic=False),
}
