"""Builds the Containerfile with no registry: on a Debian base made here, from wheels fetched beforehand."""

import contextlib
import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support import REPO

NAME = "localhost/hardpoint:0.3.0"  # the chart's default
CACHE = Path(os.environ.get("TMPDIR", "/var/tmp"), "lab-cluster", "image")
_SUITE, _PYTHON = "bookworm", "3.11"


def _run(*command, **how):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **how)
    assert done.returncode == 0, f"{command}: {done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout.strip()


@contextlib.contextmanager
def _locked(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _cached(name, make):
    """`make(path)` fills a path, which gets its name only when complete."""
    path = CACHE / name
    with _locked(CACHE / f"{name}.lock"):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                os.chmod(scratch, 0o755)
                make(Path(scratch, name))
                Path(scratch, name).rename(path)
    return path


def _install_tools():
    if not (shutil.which("buildah") and shutil.which("mmdebstrap")):
        install = ["apt-get", "install", "-y", "--no-install-recommends", "buildah", "mmdebstrap"]
        with _locked(CACHE.parent / "install.lock"):  # lab-cluster's
            _run("apt-get", "update")
            _run(*install, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"})


def _make_base(path):
    mirrors = _run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian")
    _run(
        "mmdebstrap",
        "--variant=essential",
        "--include=python3,python3-venv,libstdc++6",
        _SUITE,
        path,
        mirrors.split()[0],
    )


def _fetch_wheels(path):
    pins = REPO / "requirements" / "runtime.txt"
    wanted = ["--only-binary", ":all:", "--python-version", _PYTHON, "-r", pins, "hatchling", "packaging"]
    _run(sys.executable, "-m", "pip", "download", "--dest", path, *wanted)
    (path / "pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")


def build(directory):
    """An archive, built once for all workers. `directory` is pytest's base directory for this one."""
    archive = (directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory) / "hardpoint-image.tar"
    with _locked(archive.with_suffix(".lock")):
        if not archive.exists():
            _build(archive.with_suffix(".part"))
            archive.with_suffix(".part").rename(archive)
    return archive


def _build(archive):
    _install_tools()
    base = _cached(f"{_SUITE}.tar", _make_base)
    pins = hashlib.sha256((REPO / "requirements" / "runtime.txt").read_bytes()).hexdigest()[:12]
    wheels = _cached(f"wheels-{pins}", _fetch_wheels)
    with tempfile.TemporaryDirectory(dir=CACHE) as store:
        storage = ["--storage-driver", "vfs", "--root", f"{store}/root", "--runroot", f"{store}/run"]
        buildah = functools.partial(
            _run, "buildah", *storage, env=os.environ | {"BUILDAH_ISOLATION": "chroot"}
        )
        container = buildah("from", "scratch")
        buildah("add", container, base, "/")
        buildah("config", "--env", "PATH=/usr/sbin:/usr/bin", container)
        buildah("commit", "--rm", container, "localhost/base")
        volumes = ["-v", f"{wheels}:/wheels:ro", "-v", f"{wheels}/pip.conf:/etc/pip.conf:ro"]
        buildah("build", "--pull-never", "--build-arg", "BASE=localhost/base", *volumes, "-t", NAME, REPO)
        buildah("push", NAME, f"docker-archive:{archive}:{NAME}")
