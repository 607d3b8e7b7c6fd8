"""Says which config is in force: the one to start with, and then each changed file that is good."""

import asyncio
import contextlib
import functools
import logging
import os
from typing import NamedTuple

from msgspec.structs import asdict, replace

from hardpoint._util import logs, metrics
from hardpoint._util.aio import Latest, Wakeup, in_daemon_thread, reconcile
from hardpoint._util.errors import ConfigError, HardpointError
from hardpoint._util.watching import Subscription
from hardpoint.agent.config_map import ConfigMapWatch
from hardpoint.agent.context import Context, check_host_root
from hardpoint.agent.last_config import find_last_config, keep_last_config
from hardpoint.api.provider import Provider
from hardpoint.config import Config, Source
from hardpoint.config.lint import refuse_new_lint
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.linux.host import watch_set_for

log = logging.getLogger(__name__)

_LIVE_OPTIONS = ("domain", "log_level", "log_format")
# A file that is half written may be valid, so it must stay the same for this long.
_QUIET_SECONDS = 0.5
_POLL_SECONDS = 60
_UNREADY = "the config"


class FirstConfig(NamedTuple):
    config: Config
    content: bytes
    refusal: str = ""  # why it is the last agent's, and not the file's


def first_config(source: Source) -> FirstConfig:
    """Raises ConfigError for a bad file, unless pods hold devices under an earlier one."""
    last = _last_in_force(source)
    try:
        content = source.read()
        config = _load_for_agent(source, content)
        if last:
            refuse_new_lint(last.config.lint, config.lint)
    except ConfigError as error:
        if last is None:
            raise
        return last._replace(refusal=str(error))
    return FirstConfig(config, content)


def _last_in_force(source: Source) -> FirstConfig | None:
    content = find_last_config(source)
    if content is not None:
        with contextlib.suppress(ConfigError):  # The flags or the host may have changed since.
            return FirstConfig(_load_for_agent(source, content), content)
    return None


def _load_for_agent(source: Source, content: bytes) -> Config:
    """An edit gets the same checks as a start, so that the next agent can start with what is in force."""
    config = source.load(content)
    options = config.options
    check_host_root(options)
    if any(provider.api == "dra" for provider in config.providers.values()):
        DraPaths(options).check_length()
    if options.kubeconfig and not os.path.isfile(options.kubeconfig):
        raise ConfigError(f"--kubeconfig {options.kubeconfig}: no such file")
    return config


class Reloader:
    def __init__(self, context: Context, source: Source, first: FirstConfig) -> None:
        config = first.config
        # These are the providers in use. If they are not the file's, `refusal` says why.
        self.providers = config.providers
        self.refusal = first.refusal
        # These settings have changed in the file, and take effect only at a restart.
        self.pending: list[str] = []
        self._context = context
        self.source = source
        self._lint = config.lint
        self._apis = {key: provider.api for key, provider in config.providers.items()}
        # This is what was last applied or refused: the file's bytes, or why they could not be read.
        self._handled: bytes | str | None = None if first.refusal else first.content
        self._in_force = Latest(first.content)
        self._wake = Wakeup()
        key = os.path.basename(source.path or "")
        self._config_map = ConfigMapWatch(config.options.config_map, key, self._wake.set)
        if first.refusal:  # This stops a rollout, as an agent that did not start would.
            context.unready[_UNREADY] = f"the last agent's is in force: {first.refusal}"

    @property
    def in_force(self) -> Source:
        return replace(self.source, content=self._in_force.value)

    async def keep_on_disk(self) -> None:
        context, path = self._context, self.source.path
        if path is not None:
            await keep_last_config(context.core, context.options.state_dir, path, self._in_force)

    async def watch_config_map(self) -> None:
        if self._context.options.config_map:
            await self._context.connection.with_each_client(self._config_map.run)

    async def run(self) -> None:
        path = self.source.path
        # A pipe cannot be read twice.
        if path is None or (os.path.exists(path) and not os.path.isfile(path)):
            return
        wake = self._wake
        with self._context.watcher.subscribe(wake.set) as subscription:
            await reconcile("reloading", functools.partial(self._check, path, subscription), wake=wake)

    async def _check(self, path: str, subscription: Subscription) -> float:
        # Each link on the way is watched, which shows a ConfigMap's swap too.
        if subscription.follow(watch_set_for([path])):
            subscription.wake()
        content = await self._read_when_quiet()
        if content != self._handled:
            await self._reload(content)
        return subscription.interval(_POLL_SECONDS)

    async def _read_when_quiet(self) -> bytes | str:
        previous = self._handled
        content = self._read()
        while content != previous:
            await asyncio.sleep(_QUIET_SECONDS)
            previous = content
            content = self._read()
        return content

    def _read(self) -> bytes | str:
        watched = self._config_map.content
        try:
            return self.source.read() if watched is None else watched
        except ConfigError as error:
            return str(error)

    async def _reload(self, content: bytes | str) -> None:
        self._handled = content
        try:
            await self._apply(content)
        except ConfigError as error:
            self._refuse(str(error))
            log.error("keeping the previous config: %s", error)
        except Exception as error:
            # The file may be blameless, as when no thread can be started. So it is tried again.
            self._handled = None
            self._refuse(f"{self.source.path} could not be applied: {error!r}")
            raise HardpointError(f"keeping the previous config: {self.refusal}") from error
        else:
            log.info("applied the changed %s", self.source.path)
            self.refusal = ""
            self._context.unready.pop(_UNREADY, None)
            metrics.CONFIG_RELOADS["success"] += 1

    def _refuse(self, reason: str) -> None:
        self.refusal = reason
        metrics.CONFIG_RELOADS["failure"] += 1

    async def _apply(self, content: bytes | str) -> None:
        if isinstance(content, str):
            raise ConfigError(content)
        config = await in_daemon_thread(lambda: _load_for_agent(self.source, content))
        refuse_new_lint(self._lint, config.lint)
        providers = {key: self._keeping_api(key, provider) for key, provider in config.providers.items()}

        self._context.sources.scans.configure(providers)
        self._in_force.set(content)
        self.providers = providers
        self._lint = config.lint
        self._apis |= {key: provider.api for key, provider in providers.items()}

        logs.configure(config.options.log_level, config.options.log_format)
        for warning in config.warnings:
            log.warning("%s", warning)
        options_in_use = asdict(self._context.options)
        pending = [
            f"the api of {key}" for key in providers if providers[key].api != config.providers[key].api
        ]
        for name, value in asdict(config.options).items():
            if name not in _LIVE_OPTIONS and value != options_in_use[name]:
                log.warning("the new %s takes effect at the next restart", name.replace("_", "-"))
                pending.append(name.replace("_", "-"))
        self.pending = pending

    def _keeping_api(self, key: str, provider: Provider) -> Provider:
        """The provider on the API that it has had since the agent started."""
        api = self._apis.get(key, provider.api)
        if api == provider.api:
            return provider
        needs_restart = ConfigError(
            f"{self.source.path}: {key}: these settings need a restart, to change api"
        )
        if api == "dra" and provider.dra_obstacle():
            raise needs_restart
        log.warning("%s: the new api takes effect at the next restart", key)
        try:
            return replace(provider, api=api)
        except ValueError as error:
            raise needs_restart from error
