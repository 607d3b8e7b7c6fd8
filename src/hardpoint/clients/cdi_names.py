"""The CDI names in a device plugin's grant. The kubelet records them, so they must never change."""

from enum import StrEnum

from hardpoint.api.model import short_hash

KIND = "deviceplugin.hardpoint/owner"


class Use(StrEnum):
    """Why a grant names one of its device files by CDI. The value starts the name."""

    NUMBER = "number-"  # The container must have the file at the path of its present number.
    ALONE = "alone-"  # The grant has nothing else for the file.
    OWNER = ""  # The file is to belong to the container's user.


def device_name(use: Use, resource: str, host_path: str, container_path: str) -> str:
    """Its name within the spec."""
    return use + short_hash(resource, host_path, container_path)


def use_of(qualified_name: str) -> Use | None:
    """None for a name of another kind."""
    kind, _, name = qualified_name.partition("=")
    return next(use for use in Use if name.startswith(use)) if kind == KIND else None
