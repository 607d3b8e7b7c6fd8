"""The few fields of a pod that the mutation reads. All others are skipped, so no patch can touch them."""

from typing import Annotated, Any

import msgspec

EPC = "sgx.intel.com/epc"
ENCLAVE = "sgx.intel.com/enclave"
PROVISION = "sgx.intel.com/provision"
QUOTE_PROVIDER = "sgx.intel.com/quote-provider"
MAX_CONTAINERS = 1000


class _PodPart(msgspec.Struct, rename="camel", gc=False):
    """None stands for both absent and null: a JSON patch's `add` treats them alike."""


class Named(_PodPart):
    name: str | None = None


class VolumeMount(_PodPart):
    name: str | None = None
    mount_path: str | None = None


class Resources(_PodPart):
    limits: dict[str, Any] | None = None
    requests: dict[str, Any] | None = None


class Container(_PodPart):
    name: str | None = None
    restart_policy: str | None = None
    resources: Resources | None = None
    env: list[Named] | None = None
    volume_mounts: list[VolumeMount] | None = None


_Containers = Annotated[list[Container], msgspec.Meta(max_length=MAX_CONTAINERS)]


class Spec(_PodPart):
    containers: _Containers | None = None
    init_containers: _Containers | None = None
    volumes: list[Named] | None = None


class Annotations(_PodPart):
    quote_provider: str | None = msgspec.field(default=None, name=QUOTE_PROVIDER)
    epc: Any = msgspec.field(default=None, name=EPC)


class Metadata(_PodPart):
    name: str | None = None
    generate_name: str | None = None
    annotations: Annotations | None = None


class PodFields(_PodPart):
    metadata: Metadata | None = None
    spec: Spec | None = None

    @property
    def quote_provider(self) -> str:
        annotations = self.metadata.annotations if self.metadata else None
        return (annotations.quote_provider or "") if annotations else ""
