"""Whether a resource is to be left to a plugin that hardpoint replaces."""

import logging
import time

from hardpoint.api.model import Resource
from hardpoint.kubelet.deviceplugin.directory import REGISTRY, PluginDirectory, answers
from hardpoint.kubelet.deviceplugin.transitions import REPLACED, Fact, Replaced, State, step

log = logging.getLogger(__name__)

_GRACE_SECONDS = 10  # the slowest replaced plugin is back 6 s after a kubelet restart
_LEAVING_SECONDS = 2  # the kubelet goes through its registry once a second


class ReplacedPlugin:
    """Follows one resource. Ask again whenever the plugin directory changes, and on a timer."""

    def __init__(self, directory: PluginDirectory) -> None:
        self._directory = directory
        self._state = State(Replaced.ABSENT)
        self._kubelet: object = None
        self._in_registry = False

    def serves(self, resource: Resource) -> bool:
        directory, before, now = self._directory, self._state.phase, time.monotonic()
        kubelet, socket = directory.kubelet(), directory.replaced_plugin(resource)
        facts = Fact.REPLACED_ALIVE if socket else Fact.REPLACED_GONE
        if socket:
            self._in_registry = socket.startswith(f"{REGISTRY}/")
        elif self._in_registry:
            facts |= Fact.LEFT_REGISTRY
        if kubelet != self._kubelet:
            facts |= Fact.NEW_KUBELET
        elif before is not Replaced.ABSENT and not socket and not answers(directory.kubelet_socket):
            facts |= Fact.NO_KUBELET
        self._kubelet = kubelet
        if phase := step(REPLACED, self._state, facts, now):
            self._state = State(
                phase, now + (_LEAVING_SECONDS if phase is Replaced.LEAVING else _GRACE_SECONDS)
            )
            if before is Replaced.ABSENT:
                log.warning(
                    "%s: left to the plugin at %s; hardpoint takes over when it stops", resource.name, socket
                )
            elif phase is Replaced.ABSENT:
                log.info("%s: the replaced plugin has stopped; taking over", resource.name)
        return self._state.phase is not Replaced.ABSENT
