"""How the config chooses PCI functions.

A `Pattern` names functions by where they are: `0000:3b:00.0`, `ens1f*`, or `ens1f0#0,2-7` for a card's
virtual functions. Onload's `ports` and `exclude` are lists of patterns. A `Selector` has patterns under three
of its keys, and its other keys say what a function is. They are the SR-IOV network device plugin's keys, and
`classes`.
"""

import functools
import re
from collections.abc import Callable, Container, Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Literal, NamedTuple

from msgspec import Struct

from hardpoint._util.shapes import shape
from hardpoint.linux.pci import PciFunction

DeviceType = Literal["netDevice", "accelerator"]
Hex = Annotated[str, shape(quoted=True)]

MAX_ITEMS = 4096

_CLASSES = {"netDevice": ("02",), "accelerator": ("12", "0b40")}  # QAT's class is that of a co-processor.
_BRIDGE_CLASS = "06"
_ADDRESS = re.compile(r"([0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_INTERFACE = re.compile(r"[^\s/:,#]{1,128}")
_SPAN = re.compile(r"([0-9]{1,5})(?:-([0-9]{1,5}))?")
_EVERY_NUMBER = (range(2**16),)


class Pattern(NamedTuple):
    name: str  # A whole PCI address, or a glob for interface names. Both are in lower case.
    vf_numbers: tuple[range, ...] = ()  # If there are any, `name` is that of the functions' parent.

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        """Raises ValueError."""
        name, numbers = _split(text)
        if _ADDRESS.fullmatch(name.lower()):
            return cls(parse_address(name), numbers)
        if not _INTERFACE.fullmatch(name):
            raise ValueError(
                f"{text[:80]!r} names no port; write one to an item, as 0000:3b:00.0, ens1f0 or ens1f0#0-3"
            )
        return cls(name.lower(), numbers)

    @property
    def is_address(self) -> bool:
        return ":" in self.name

    @property
    def needs_interface(self) -> bool:
        """Whether it can only match a function whose own interface is on the node."""
        return not self.vf_numbers and not self.is_address

    def matches(self, function: PciFunction) -> bool:
        """A function goes by its first interface, and a parent by any of its ports."""
        if not self.vf_numbers:
            if self.is_address:
                return self.name == function.address
            return self._is_one_of(function.interface_names[:1])
        if function.parent is None or not any(function.vf_number in span for span in self.vf_numbers):
            return False
        if self.is_address:
            return self.name == function.parent.address
        return self._is_one_of([port.name for port in function.parent.ports])

    def _is_one_of(self, interface_names: Sequence[str]) -> bool:
        return any(fnmatchcase(name.lower(), self.name) for name in interface_names)


class Selector(Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True):
    """Every key must match, and any one of its items will do."""

    vendors: tuple[Hex, ...] = ()
    devices: tuple[Hex, ...] = ()
    classes: tuple[Hex, ...] = ()
    drivers: tuple[str, ...] = ()
    pci_addresses: tuple[str, ...] = ()
    pf_names: tuple[str, ...] = ()
    root_devices: tuple[str, ...] = ()
    acpi_indexes: tuple[str, ...] = ()
    link_types: tuple[str, ...] = ()
    is_rdma: bool = False
    need_vhost_net: bool = False

    def __post_init__(self) -> None:
        if not _conditions(self):
            raise ValueError("an empty selector would match every function; add a key, such as vendors")

    @property
    def parents(self) -> list[Pattern]:
        """If it is only for the virtual functions of some cards, the patterns that name those cards."""
        if self.root_devices:
            return [_parse_root_device(item) for item in self.root_devices]
        return [_parse_pf_name(item) for item in self.pf_names]


class Condition(NamedTuple):
    """One key of a selector."""

    key: str
    holds: Callable[[PciFunction], bool]
    describe: Callable[[PciFunction], str]  # Says what a function has instead, for people.


class Matcher:
    """A selector together with its entry's `deviceType`."""

    def __init__(self, selector: Selector, device_type: DeviceType | None) -> None:
        self.selector = selector
        self.conditions = [_device_type(selector, device_type), *_conditions(selector)]

    def matches(self, function: PciFunction, ignoring: Container[str] = ()) -> bool:
        return self.obstacle(function, ignoring) is None

    def obstacle(self, function: PciFunction, ignoring: Container[str] = ()) -> str | None:
        """The first key that rules the function out."""
        for key, holds, _ in self.conditions:
            if key not in ignoring and not holds(function):
                return key
        return None

    def failures(self, function: PciFunction) -> list[Condition]:
        return [condition for condition in self.conditions if not condition.holds(function)]


def parse_address(text: str) -> str:
    """A PCI address as sysfs has it. Raises ValueError."""
    address = _ADDRESS.fullmatch(text.lower())
    if not address:
        raise ValueError(f"{text[:60]!r} is not a PCI address, such as 0000:3b:02.0")
    has_domain = bool(address[1])
    return address[0] if has_domain else f"0000:{address[0]}"


def _conditions(selector: Selector) -> list[Condition]:
    """Those that cost the least to read come first. Raises ValueError, which names the key."""
    keys: list[tuple[str, tuple[str, ...], Callable[[str, Sequence[str]], Condition]]] = [
        ("vendors", selector.vendors, functools.partial(_one_of, _parse_id, _vendor)),
        ("devices", selector.devices, functools.partial(_one_of, _parse_id, _device)),
        ("classes", selector.classes, _in_classes),
        ("pciAddresses", selector.pci_addresses, functools.partial(_one_of, parse_address, _address)),
        ("rootDevices", selector.root_devices, functools.partial(_under, _parse_root_device)),
        ("pfNames", selector.pf_names, functools.partial(_under, _parse_pf_name)),
        ("drivers", selector.drivers, functools.partial(_one_of, _parse_word, _driver)),
        ("acpiIndexes", selector.acpi_indexes, functools.partial(_one_of, _parse_word, _acpi_index)),
        ("linkTypes", selector.link_types, functools.partial(_one_of, _parse_word, _link_type)),
    ]
    conditions = []
    for key, items, make_condition in keys:
        if len(items) > MAX_ITEMS:
            raise ValueError(f"{key}: more than the limit of {MAX_ITEMS:,} items")
        try:
            if items:
                conditions.append(make_condition(key, items))
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    if selector.is_rdma:
        conditions.append(Condition("isRdma", _has_rdma, lambda function: "no RDMA device"))
    return conditions


def _device_type(selector: Selector, device_type: DeviceType | None) -> Condition:
    """`vendors: ["8086"]` must not take the chipset, while a class, a model or an address is exact."""
    is_exact = selector.classes or selector.devices or selector.pci_addresses
    if device_type is None and is_exact:
        return Condition("deviceType", lambda function: not _is_of_class(function, _BRIDGE_CLASS), _class)
    return _in_classes("deviceType", _CLASSES[device_type or "netDevice"])


def _one_of(
    parse: Callable[[str], str], fact: Callable[[PciFunction], str], key: str, items: Sequence[str]
) -> Condition:
    wanted = {parse(item) for item in items}
    return Condition(
        key, lambda function: fact(function) in wanted, lambda function: fact(function) or "none"
    )


def _in_classes(key: str, items: Sequence[str]) -> Condition:
    wanted = [_parse_hex(item, "(?:[0-9a-f]{2}){1,3}", "a class, such as 12 or 0b40") for item in items]
    return Condition(key, lambda function: _is_of_class(function, *wanted), _class)


def _under(parse: Callable[[str], Pattern], key: str, items: Sequence[str]) -> Condition:
    patterns = [parse(item) for item in items]

    def holds(function: PciFunction) -> bool:
        return any(pattern.matches(function) for pattern in patterns)

    def describe(function: PciFunction) -> str:
        parent = function.parent
        if parent is None:
            return "no parent, since it is not a virtual function"
        if patterns[0].is_address:
            return f"{parent.address}#{function.vf_number}"
        name = parent.ports[0].name if parent.ports else "a parent with no interface"
        return f"{name}#{function.vf_number}"

    return Condition(key, holds, describe)


def _vendor(function: PciFunction) -> str:
    return f"{function.vendor:04x}"


def _device(function: PciFunction) -> str:
    return f"{function.device:04x}"


def _class(function: PciFunction) -> str:
    return f"class {function.class_code >> 8:04x}"


def _address(function: PciFunction) -> str:
    return function.address


def _driver(function: PciFunction) -> str:
    return function.driver.lower()


def _acpi_index(function: PciFunction) -> str:
    return function.read("acpi_index")


def _link_type(function: PciFunction) -> str:
    return function.link_type


def _has_rdma(function: PciFunction) -> bool:
    return bool(function.rdma.names)


def _is_of_class(function: PciFunction, *prefixes: str) -> bool:
    return f"{function.class_code:06x}".startswith(prefixes)


def _split(text: str) -> tuple[str, tuple[range, ...]]:
    """The name before a pattern's `#`, and the numbers after it."""
    name, has_numbers, numbers = text.partition("#")
    if not has_numbers:
        return name.strip(), ()
    if numbers.strip() == "*":
        return name.strip(), _EVERY_NUMBER
    spans = []
    for part in numbers.split(","):
        found = _SPAN.fullmatch(part.strip())
        span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else None
        if not span:
            raise ValueError(f"{text[:60]!r} names no virtual function; after '#' write 2, 0-3, 0,2-7 or *")
        spans.append(span)
    return name.strip(), tuple(spans)


def _parse_root_device(text: str) -> Pattern:
    name, numbers = _split(text)
    return Pattern(parse_address(name), numbers or _EVERY_NUMBER)


def _parse_pf_name(text: str) -> Pattern:
    name, numbers = _split(text)
    if name.isdecimal():  # YAML ends an item at a comma, and so has made an item of one number.
        raise ValueError(
            f'{name[:60]!r} is not an interface; put an item with commas in quotes: "ens1f0#0,2"'
        )
    return Pattern(_parse_word(name), numbers or _EVERY_NUMBER)


def _parse_id(text: str) -> str:
    return _parse_hex(text, "[0-9a-f]{4}", "four hex digits, as `lspci -n` shows them")


def _parse_hex(text: str, form: str, meaning: str) -> str:
    digits = text.lower().removeprefix("0x")
    if not re.fullmatch(form, digits):
        raise ValueError(f"{text[:60]!r} is not {meaning}")
    return digits


def _parse_word(text: str) -> str:
    if not re.fullmatch(r"[^\s/,*?\[]{1,128}", text):
        raise ValueError(f"{text[:60]!r} is not a name; write one to an item, with no wildcard")
    return text.lower()
