"""The certificate that is served, which can be replaced at any time, and following it in a directory."""

import asyncio
import ctypes
import logging
import os
import ssl
from datetime import datetime
from pathlib import Path
from typing import Any

from cryptography import x509

from hardpoint._util.errors import ConfigError
from hardpoint._util.logs import ErrorLog

_POLL_SECONDS = 1
_MAX_FILE_BYTES = 2**20
_MFD_CLOEXEC = 1

log = logging.getLogger(__name__)


def _memfd() -> int:
    """This calls libc, since a Python built for old systems, as conda-forge's is, lacks `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"tls", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def server_context(certificate: bytes, key: bytes) -> ssl.SSLContext:
    """Both are PEM. Raises ValueError unless they are a pair."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("ECDHE+AESGCM:ECDHE+CHACHA20")
    # `ssl` reads keys only from files, and the pod has no directory to write to.
    with open(_memfd(), "wb") as memory:
        memory.write(certificate + b"\n" + key)
        memory.flush()
        try:
            # Without a password, OpenSSL would prompt for that of an encrypted key.
            context.load_cert_chain(f"/proc/self/fd/{memory.fileno()}", password="")
        except ssl.SSLError as error:
            raise ValueError("not a PEM certificate and its unencrypted key") from error
    return context


class ServingCertificate(ssl.SSLContext):
    """Hands each new connection to the newest context. Loading into a live one could fail halfway."""

    expires: datetime | None = None
    _current: ssl.SSLContext | None = None
    _pair = (b"", b"")

    def use(self, certificate: bytes, key: bytes) -> None:
        if self._current and (certificate, key) == self._pair:
            return
        context = server_context(certificate, key)
        self.expires = x509.load_pem_x509_certificates(certificate)[0].not_valid_after_utc
        self._current, self._pair = context, (certificate, key)
        log.info("serving a certificate that is valid until %s", self.expires.isoformat())

    def wrap_bio(self, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        return ssl.SSLContext.wrap_bio(self._current or self, *args, **kwargs)


class CertificateDirectory:
    """tls.crt and tls.key, which something else issues and rotates."""

    not_ready = ""

    def __init__(self, directory: Path, serving: ServingCertificate) -> None:
        self._directory = directory
        self._serving = serving
        self._load()

    async def run(self) -> None:
        """Polls, which works whether files are rewritten, renamed or, as the kubelet does, relinked."""
        error_log = ErrorLog(log, "keeping the last good certificate")
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                self._load()
                error_log.clear()
            except ConfigError as error:
                error_log.report(error)

    def _load(self) -> None:
        try:
            self._serving.use(self._read("tls.crt"), self._read("tls.key"))
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot use tls.crt and tls.key in {self._directory}: {error}") from error

    def _read(self, name: str) -> bytes:
        with (self._directory / name).open("rb") as file:
            return file.read(_MAX_FILE_BYTES)
