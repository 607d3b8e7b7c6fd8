"""State files under kill -9, a second writer and damage. For a full disk, see tests/cluster."""

import contextlib
import json
import subprocess
import sys
import time

import pytest

from hardpoint import Attachment, Sandbox
from hardpoint._util.state import StateFile
from hardpoint.config import Options
from hardpoint.core import claims
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.kubelet.dra.store import claims_file
from hardpoint.ports.attach import records as attachments
from hardpoint.testing import AdmissionError, simulate
from tests.soak.support import WIDGETS
from tests.support import eventually, hardpoint, wait_for

NIC = "solarflare/smartNIC"

# Counts upwards for ever, and says each number once it is stored. All writers share one CDI spec.
WRITER = """
import itertools, json, os, pathlib, sys
from hardpoint._util.state import StateFile, write_atomically

directory, name = pathlib.Path(sys.argv[1]), sys.argv[2]
state = StateFile(directory / "state" / "counts.json", tuple[int, str], version=1)
for count in itertools.count(state.read().get(name, [0])[0] + 1):
    state.put(name, (count, name * (count % 7 * 2000)))
    os.write(1, b"%d\\n" % count)
    write_atomically(directory / "cdi" / "spec.json", json.dumps([name] * (count % 5 * 9000)).encode())
"""


def test_two_writers_killed_at_random_lose_no_record_and_tear_no_file(soak, tmp_path):
    state = StateFile(tmp_path / "state" / "counts.json", tuple[int, str], version=1)
    spec = tmp_path / "cdi" / "spec.json"

    def said(name):
        return [int(line) for line in (tmp_path / name).read_text().split()]

    for _ in range(soak.pick(4, 150)):
        with contextlib.ExitStack() as stack:
            writers = []
            for name in "ab":
                output = stack.enter_context((tmp_path / name).open("w"))
                command = [sys.executable, "-c", WRITER, tmp_path, name]
                writers.append(stack.enter_context(subprocess.Popen(command, stdout=output)))
                stack.callback(writers[-1].kill)
            wait_for(lambda: said("a")[1:] and said("b")[1:])
            for writer in soak.random.sample(writers, 2):
                until = time.monotonic() + soak.random.uniform(0, 0.05)
                while time.monotonic() < until:
                    assert len(set(json.loads(spec.read_text()))) <= 1
                assert writer.poll() is None
                writer.kill()
        for name in "ab":
            assert state.read()[name][0] - said(name)[-1] in (0, 1)
    for name in "ab":
        state.remove(name)
    assert list(state.path.parent.iterdir()) == []


def moved_port(state_dir):
    sandbox = Sandbox("5a", "default", "pod", "uid", "/run/netns/absent", 1)
    attachment = Attachment(NIC, "0000:3b:00.0", sandbox, {"name": "ens1f0é"})
    file = attachments.state_file(Options(state_dir=str(state_dir)))
    file.put(
        attachment.id,
        attachments.AttachmentRecord("onload", attachments.boot_id(), attachment, complete=True),
    )
    return file


def prepared_claim(state_dir):
    file = claims_file(DraPaths(Options(state_dir=str(state_dir))))
    file.put("uid", claims.ClaimRecord("default", "claim", (claims.Claimed("main", "example.com/a", "é"),)))
    return file


both_stores = pytest.mark.parametrize("store", [moved_port, prepared_claim])


@both_stores
def test_a_file_cut_at_any_byte_is_set_aside_whole(store, tmp_path):
    file = store(tmp_path)
    whole = file.path.read_bytes()
    # A power cut can also leave the right length, with zeros in it.
    damaged = [whole[:length].ljust(size, b"\0") for length in range(len(whole)) for size in (0, len(whole))]
    for content in damaged:
        file.path.write_bytes(content)
        assert file.read() == {}
    assert sorted(aside.read_bytes() for aside in tmp_path.iterdir()) == sorted(damaged)


async def test_the_agent_reports_truncated_files_and_serves(soak, kubelet, start_agent, widgets):
    state_dir, cut = kubelet.root / "hardpoint", {}
    for file in (moved_port(state_dir), prepared_claim(state_dir)):
        whole = file.path.read_bytes()
        file.path.write_bytes(cut.setdefault(file.path, whole[: soak.random.randrange(len(whole))]))
    agent = await start_agent(config=WIDGETS)
    await eventually(widgets.are_advertised)
    for path, content in cut.items():
        (aside,) = state_dir.glob(f"{path.name}.damaged-*")
        assert aside.read_bytes() == content
        assert aside.name in agent.log()


async def test_a_newer_releases_files_are_kept_and_stop_only_what_needs_them(
    host, kubelet, start_agent, widgets
):
    simulate(host.root, "onload")
    state_dir = kubelet.root / "hardpoint"
    paths = [store(state_dir).path for store in (moved_port, prepared_claim)]
    for path in paths:
        path.write_text(newer := '{"version": 2, "records": [{"of": "another shape"}]}')
    agent = await start_agent(config=f"{WIDGETS}\nonload: {{mode: exclusive}}")
    await eventually(lambda: widgets.are_advertised() and kubelet.allocatable(NIC))
    with pytest.raises(AdmissionError, match="format version 2"):
        await kubelet.admit("pod", NIC)
    assert await agent.stop() == 0

    scan = hardpoint("scan", "--host-root", host.root, "--state-dir", state_dir, "--kubelet-root", host.root)
    assert scan.returncode == 0
    for path in paths:
        assert path.read_text() == newer
        assert all(f"{path} has format version 2" in text for text in (agent.log(), scan.stderr))
