import json

import msgspec

from hardpoint import Finding
from hardpoint.cli.status.gathering import Status
from tests.support import REPO


def test_the_documented_json_has_exactly_the_keys_that_are_printed():
    blocks = (REPO / "docs" / "operating.md").read_text().split("```json\n")[1:]
    for block, shape in zip(blocks, (dict[str, list[Finding]], Status), strict=True):
        documented = json.loads(block.split("```")[0])
        assert msgspec.to_builtins(msgspec.convert(documented, shape)) == documented
