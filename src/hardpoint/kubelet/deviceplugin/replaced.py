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
        socket = self._directory.replaced_plugin(resource)
        now = time.monotonic()
        phase = step(REPLACED, self._state, self._facts(socket), now)
        if phase:
            if self._state.phase is Replaced.ABSENT:
                log.warning(
                    "%s: left to the plugin at %s; hardpoint takes over when it stops", resource.name, socket
                )
            elif phase is Replaced.ABSENT:
                log.info("%s: the replaced plugin has stopped; taking over", resource.name)
            seconds = _LEAVING_SECONDS if phase is Replaced.LEAVING else _GRACE_SECONDS
            self._state = State(phase, now + seconds)
        return self._state.phase is not Replaced.ABSENT

    def _facts(self, socket: str | None) -> Fact:
        """`socket` is the replaced plugin's, if it answers."""
        if socket:
            facts = Fact.REPLACED_ALIVE
            self._in_registry = socket.startswith(f"{REGISTRY}/")
        elif self._in_registry:
            facts = Fact.REPLACED_GONE | Fact.LEFT_REGISTRY
        else:
            facts = Fact.REPLACED_GONE
        kubelet = self._directory.kubelet()
        has_vanished = not socket and self._state.phase is not Replaced.ABSENT
        if kubelet != self._kubelet:
            facts |= Fact.NEW_KUBELET
        elif has_vanished and not answers(self._directory.kubelet_socket):
            facts |= Fact.NO_KUBELET
        self._kubelet = kubelet
        return facts
