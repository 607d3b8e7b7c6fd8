"""How a device is. Code compares the kind or the reason; the message is for people."""

from enum import StrEnum

from msgspec import Struct


class Kind(StrEnum):
    HEALTHY = "healthy"
    UNHEALTHY = "unhealthy"  # there, and does not work
    LOST = "lost"  # a scan no longer finds it
    WITHHELD = "withheld"  # works, but a pod has its hardware by another name
    WITHDRAWN = "withdrawn"  # left out on purpose, by the config or by its provider
    CORDONED = "cordoned"  # taken out of service by an operator, whatever else is true of it

    @property
    def is_fault(self) -> bool:
        return self in (Kind.UNHEALTHY, Kind.LOST)

    @property
    def word(self) -> str:
        """For people, a lost device is unhealthy too: its message tells the two apart."""
        return "unhealthy" if self.is_fault else self.value


class Condition(Struct, frozen=True):
    kind: Kind
    reason: str = ""  # one CamelCase word, as in Kubernetes
    message: str = ""

    @property
    def schedulable(self) -> bool:
        return self.kind is Kind.HEALTHY


HEALTHY = Condition(Kind.HEALTHY)
RETURNED = "Returned"  # This is the reason of a lost device whose holder has found it before a scan has.
