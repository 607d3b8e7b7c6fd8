"""The order of a lease's calls. tests/cluster has the real plugins."""

import contextlib
import subprocess
import sys

import pytest

from hardpoint.ports import ipam
from tests.support import wait_for

PLUGIN = """#!/bin/sh
cd "${0%/*}"
if [ "$CNI_COMMAND" = ADD ]; then touch began; until [ -e go ]; do sleep 0.05; done; fi
echo "$CNI_COMMAND" >>calls
"""


def test_no_release_overtakes_an_add_that_has_outlived_its_agent(tmp_path):
    (tmp_path / "slow").write_text(PLUGIN)
    (tmp_path / "slow").chmod(0o755)
    lease = ipam.Lease(str(tmp_path), {"type": "slow"}, "sandbox", "/netns", "feed0", {})
    script = f"from hardpoint.ports.ipam import *; take({lease!r})"
    with subprocess.Popen([sys.executable, "-c", script]) as agent:
        wait_for((tmp_path / "began").exists)
        agent.kill()
    try:
        with pytest.raises(OSError, match="still running"):
            ipam.release(lease)
    finally:
        (tmp_path / "go").touch()

    def released():
        with contextlib.suppress(OSError):
            return ipam.release(lease) is None

    wait_for(released)
    assert (tmp_path / "calls").read_text().split() == ["ADD", "DEL"]
