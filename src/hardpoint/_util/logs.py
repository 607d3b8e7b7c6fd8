"""Logs on stderr, as text or JSON, always one line to a record."""

import logging
import time

import msgspec

LEVELS = {
    "all": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "none": logging.CRITICAL + 1,
}


def printable(text: str) -> str:
    """Escape what could forge a log line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        when = f"{second}.{int(record.msecs):03}Z"
        level = record.levelname.lower()
        message = printable(super().format(record))
        if not self._as_json:
            return f"{when} {level:7} {message}"
        line = {"time": when, "level": level, "message": message, **getattr(record, "fields", {})}
        return msgspec.json.encode(line).decode()


def configure(level: str, log_format: str) -> None:
    """A record's `extra={"fields": {...}}` becomes keys of its JSON line."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=log_format == "json"))
    logging.basicConfig(handlers=[handler], level=max(LEVELS[level], logging.WARNING), force=True)
    logging.getLogger("hardpoint").setLevel(LEVELS[level])


class ErrorLog:
    """Logs a lasting problem once, and once more when it is over."""

    def __init__(self, log: logging.Logger, subject: str) -> None:
        self._log = log
        self._subject = subject
        self._reported: set[str] = set()
        self._began = 0.0

    @property
    def seconds_failing(self) -> float:
        return time.monotonic() - self._began if self._reported else 0

    def report(self, problem: object) -> None:
        text = str(problem)
        if not self._reported:
            self._began = time.monotonic()
        if text not in self._reported:
            if len(self._reported) > 100:
                self._reported.clear()
            self._reported.add(text)
            self._log.warning("%s: %s", self._subject, text)

    def clear(self) -> None:
        if self._reported:
            self._reported.clear()
            self._log.info("%s: working again", self._subject)
