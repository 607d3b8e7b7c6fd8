"""What the replaced programs have in common: logging flags, and hardpoint's own flags beside theirs."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hardpoint._util.errors import ConfigError
from hardpoint._util.gosyntax import boolean
from hardpoint.api.provider import Provider
from hardpoint.cli import options
from hardpoint.cli.compat import goflags
from hardpoint.cli.compat.goflags import Flag, integer
from hardpoint.config import Source

_DEBUG_VERBOSITY = 4  # what Kubernetes components call debug

# All of glog's and klog's. Only -v has an effect: logs always go to stderr.
GO_LOGGING = {
    "v": Flag(f"{_DEBUG_VERBOSITY} or more is --log-level debug.", integer),
    **dict.fromkeys(("logbuflevel", "log_file_max_size"), Flag(convert=integer)),
    **dict.fromkeys(("stderrthreshold", "alsologtostderrthreshold", "vmodule", "log_backtrace_at"), Flag()),
    **dict.fromkeys(("log_dir", "log_file", "log_link"), Flag()),
    **dict.fromkeys(
        ("logtostderr", "alsologtostderr", "one_output", "legacy_stderr_threshold_behavior"),
        Flag(convert=boolean),
    ),
    **dict.fromkeys(("add_dir_header", "skip_headers", "skip_log_headers"), Flag(convert=boolean)),
}
VERSION = {"version": Flag("Print hardpoint's version and exit.", boolean)}


class Invocation(NamedTuple):
    flags: dict[str, Any]  # the replaced program's, if given
    arguments: list[str]
    options: dict[str, Any]  # hardpoint's, if given as a flag or as HARDPOINT_<NAME>
    environ: Mapping[str, str]
    warnings: list[str]

    def settings(self, keys: Mapping[str, str]) -> dict[str, Any]:
        """The flags that were given, under their config keys."""
        return {key: self.flags[flag] for flag, key in keys.items() if flag in self.flags}

    def source(self, section: str, kind: type[Provider], settings: object) -> Source:
        """An agent for one provider. It opens no port unasked, as the replaced program opened none."""
        overrides = {"listen": "", **self.options, section: settings}
        return Source(lambda _: {section: kind}, overrides.pop("config", None), overrides, self.environ)


class Program(NamedTuple):
    summary: str
    flags: Mapping[str, Flag]
    prepare: Callable[[Invocation], Source | dict[str, Any]]  # an agent's config, or the webhook's arguments
    own: Sequence[str] = options.ALL  # which of hardpoint's flags it takes too
    arguments: Sequence[str] = ()
    interspersed: bool = False

    def read(self, words: Sequence[str], environ: Mapping[str, str]) -> Invocation:
        for word in words:
            if re.search("[\ud800-\udfff]", word):
                raise ConfigError(f"{word[:60]!r} is not valid UTF-8")
        known = {
            **dict.fromkeys(("h", "help"), Flag(convert=boolean)),
            **{name: Flag(convert=boolean if name == "observe" else str) for name in self.own},
            **self.flags,
        }
        given, arguments = goflags.parse(words, known, self.interspersed)
        flags = {name: value for name, value in given.items() if name not in self.own}
        return Invocation(
            flags, arguments, self._own_options(given, environ), environ, self._warnings(flags, arguments)
        )

    def _own_options(self, given: Mapping[str, Any], environ: Mapping[str, str]) -> dict[str, Any]:
        """A flag of hardpoint's beats -v, which beats a variable."""
        variables = {name: environ.get(options.environment_name(name)) for name in self.own}
        chosen: dict[str, Any] = {name: value for name, value in variables.items() if value}
        if given.get("v", 0) >= _DEBUG_VERBOSITY:
            chosen["log-level"] = "debug"
        return chosen | {name: given[name] for name in self.own if name in given}

    def _warnings(self, flags: Mapping[str, Any], arguments: Sequence[str]) -> list[str]:
        ignored = [name for name in ("log_dir", "log_file") if flags.get(name)]
        warnings = [f"-{name} is ignored: logs go to stderr" for name in ignored]
        if arguments and not self.arguments:
            warnings.append(
                f"ignored, as by the replaced program: {' '.join(arguments)[:200]!r} "
                "(a boolean flag takes its value only as -flag=value)"
            )
        return warnings
