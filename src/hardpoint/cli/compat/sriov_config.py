"""An agent's config, from the SR-IOV network device plugin's config.json."""

from collections.abc import Mapping

from hardpoint.api.provider import Provider
from hardpoint.config import PCI, Config, Source
from hardpoint.config.sriov import load_resource_list
from hardpoint.providers.pci import Pci


class _Sriov(Pci, frozen=True):
    is_compat = True


def registry(_: list[str]) -> Mapping[str, type[Provider]]:
    return {PCI: _Sriov}


class SriovSource(Source, frozen=True, kw_only=True):
    """`path` is config.json, and so that is the file which the agent reloads."""

    prefix: str | None
    own_config: str | None

    def load(self, content: bytes | None = None) -> Config:
        rest = Source(self.registry, self.own_config, self.overrides, self.environ)
        content = self.read() if content is None else content
        return load_resource_list(content, str(self.path), self.prefix, rest)
