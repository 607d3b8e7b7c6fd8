"""Files as each release wrote them: 0.1.0 is commit 9234405, and 0.2.0 is 502aad4. They are never edited."""

import json
import re
from pathlib import Path

RELEASES = ("0.1.0", "0.2.0")
FIRST, LATEST = RELEASES[0], RELEASES[-1]


def released_path(name, release):
    return Path(__file__).with_name(release) / name


def released(name, release=FIRST):
    text = released_path(name, release).read_text()
    return json.loads(text) if name.endswith(".json") else text.splitlines()


def restore(name, release, target, inodes=None):
    """Put a state file in place, as if written since this machine's last boot, which would void it.

    `inodes` has this run's inode number for each recorded one.
    """
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    text = re.sub(r'"bootId":"[^"]+"', f'"bootId":"{boot}"', released_path(name, release).read_text())
    if inodes:
        text = re.sub(r"(?<=,)\d+(?=\])", lambda number: str(inodes.get(int(number[0]), number[0])), text)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(text)
    return target


def restore_attachments(state_dir, release=FIRST):
    """Gives the one attachment that is in the file."""
    restore("attachments.json", release, state_dir / "attachments.json")
    (record,) = released("attachments.json", release)["records"].values()
    return record["attachment"]


def without_additions(present, promised):
    """`present` without the keys that `promised` lacks, at any depth. Lists keep all their items."""
    if isinstance(present, dict) and isinstance(promised, dict):
        return {key: without_additions(present[key], promised[key]) for key in promised if key in present}
    if isinstance(present, list) and isinstance(promised, list):
        return [*map(without_additions, present, promised), *present[len(promised) :]]
    return present
