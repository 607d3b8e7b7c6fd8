"""Getting the vendor's tarball, proving that it is the one asked for, and unpacking it safely."""

import contextlib
import hashlib
import http.client
import logging
import os
import re
import shutil
import tarfile
import time
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple
from urllib.parse import urlsplit

from hardpoint._util.errors import ConfigError, HardpointError

log = logging.getLogger(__name__)

MAX_BYTES = 2**30
MAX_UNPACKED_BYTES = 4 * 2**30
MAX_MEMBERS = 100_000
_CHUNK = 2**18
_STALL_SECONDS = 60
_PROGRESS_SECONDS = 2
_RELEASE = re.compile(r"(?:open|enterprise|cloud)?onload-(\w[\w.+-]*?)(?:\.tgz|\.tar\.gz)?", re.ASCII | re.I)
_SCRIPTS = ("scripts/onload_build", "scripts/onload_install")


def version_in(name: str) -> str | None:
    """Of a tarball or its top directory."""
    match = _RELEASE.fullmatch(name)
    return match[1] if match else None


class Tarball(NamedTuple):
    location: str
    shown: str  # without a URL's query, which may hold a token
    sha256: str
    remote: bool

    @classmethod
    def parse(cls, location: str, sha256: str) -> "Tarball":
        """`sha256` may be a whole line of sha256sum's. Raises ConfigError."""
        first_word = next(iter(sha256.lower().split()), "")
        digest = first_word.removeprefix("sha256:")
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            what = "an MD5 sum" if re.fullmatch(r"[0-9a-f]{32}", digest) else "not a SHA-256"
            raise ConfigError(f"--sha256 {sha256[:80]!r} is {what}; give the 64 digits that sha256sum prints")
        if "://" not in location:
            if not os.path.isfile(location):
                raise ConfigError(f"{location}: no such file; name a tarball, or an http or https URL")
            return cls(location, location, digest, remote=False)
        try:
            url = urlsplit(location.strip())
        except ValueError as error:
            raise ConfigError(f"the tarball's URL is not valid: {error}") from error
        if url.scheme not in ("http", "https") or not url.hostname or url.username is not None:
            raise ConfigError("the tarball's URL must be http or https, with a host and no user name")
        return cls(location.strip(), f"{url.scheme}://{url.netloc}{url.path}", digest, remote=True)

    def fetch(self, copy: Path) -> None:
        """A local file is copied too, so that what is unpacked is what was verified."""
        log.info("fetching %s", self.shown)
        try:
            with self._open() as (stream, size), copy.open("wb") as file:
                found = _copy(stream, file, size)
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = error.reason if type(error) is urllib.error.URLError else error
            raise HardpointError(f"cannot fetch {self.shown}: {reason}") from error
        if found != self.sha256:
            raise HardpointError(f"{self.shown} has the SHA-256 {found}, not {self.sha256}")
        log.info("its SHA-256 is right")

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], int | None]]:
        if self.remote:
            with urllib.request.urlopen(self.location, timeout=_STALL_SECONDS) as response:
                yield response, response.length
        else:
            with open(self.location, "rb") as file:
                yield file, os.fstat(file.fileno()).st_size


def _copy(stream: IO[bytes], file: IO[bytes], size: int | None) -> str:
    """Gives the SHA-256 of what was copied."""
    digest = hashlib.sha256()
    copied = 0
    reported = time.monotonic()
    while max(copied, size or 0) <= MAX_BYTES:
        chunk = stream.read(_CHUNK)
        if not chunk:
            if size is not None and copied < size:
                raise ValueError(f"it ended after {copied:,} of {size:,} bytes")
            return digest.hexdigest()
        digest.update(chunk)
        copied += file.write(chunk)
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            reported = time.monotonic()
            log.info("  %.1f MiB%s", copied / 2**20, f" of {size / 2**20:.1f}" if size else "")
    raise ValueError(f"larger than the limit of {MAX_BYTES // 2**30} GiB")


def unpack(tarball: Path, directory: Path) -> Path:
    """Into a new directory. Gives the release's top directory."""
    directory.mkdir()
    try:
        with tarfile.open(tarball) as archive:
            _extract(archive, directory)
    except tarfile.ReadError as error:
        is_zip = zipfile.is_zipfile(tarball)
        cause = "it is a zip file; give the .tgz inside it" if is_zip else "it is no whole tarball"
        raise HardpointError(f"cannot unpack it: {cause}") from error
    except (tarfile.TarError, EOFError, zlib.error, OSError, ValueError, OverflowError) as error:
        raise HardpointError(f"cannot unpack it: {error}") from error
    tops = list(directory.iterdir())
    if len(tops) != 1 or not version_in(tops[0].name):
        raise HardpointError("it is not an Onload release, which has one top directory, onload-VERSION")
    for script in _SCRIPTS:
        if not (tops[0] / script).is_file():
            raise HardpointError(f"it is not an Onload source release: it has no {script}")
    return tops[0]


def _extract(archive: tarfile.TarFile, directory: Path) -> None:
    """tarfile's safe filter is missing before Python 3.11.4, and lets absolute paths in as relative."""
    links: dict[Path, str] = {}
    size = 0
    for count, member in enumerate(archive, 1):
        size += member.size
        if count > MAX_MEMBERS or size > MAX_UNPACKED_BYTES:
            raise ValueError(f"over the limit of {MAX_MEMBERS:,} files or {MAX_UNPACKED_BYTES // 2**30} GiB")
        path = _inside(directory, member.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if member.isdir():
            path.mkdir(exist_ok=True)
        elif member.issym():
            links[path] = member.linkname
        elif member.islnk():
            os.link(_inside(directory, member.linkname), path)
        else:
            _extract_file(archive, member, path)
    # Symlinks come last, so that nothing is written through one.
    _make_links(links, directory)


def _extract_file(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    content = archive.extractfile(member) if member.isfile() else None
    if content is None:
        raise ValueError(f"{member.name!r} is a device or a pipe")
    with path.open("wb") as file:
        shutil.copyfileobj(content, file)
    path.chmod(0o755 if member.mode & 0o111 else 0o644)
    # make decides what to build by these times.
    os.utime(path, (member.mtime, member.mtime))


def _make_links(links: dict[Path, str], directory: Path) -> None:
    for path, target in links.items():
        path.symlink_to(target)
    for path, target in links.items():
        name = path.relative_to(directory)
        top = Path(os.path.realpath(directory), name.parts[0])
        if target.startswith("/") or not Path(os.path.realpath(path)).is_relative_to(top):
            raise ValueError(f"the link {str(name)!r} leaves the directory")


def _inside(directory: Path, name: str) -> Path:
    parts = PurePosixPath(name).parts
    if name.startswith("/") or ".." in parts or len(parts) > 64:
        raise ValueError(f"the path {name[:200]!r} is absolute, holds '..' or is over 64 levels deep")
    return directory.joinpath(*parts)
