"""Any config is refused in one short line that names the file, or gives providers that can scan."""

import pytest
from hypothesis import given

from hardpoint import Held, Host
from hardpoint._util.errors import ConfigError
from hardpoint.config import Source
from hardpoint.providers import installed
from hardpoint.sources.validation import well_formed
from hardpoint.testing import simulate
from tests.fuzz.support import each_value_replaced, fuzz, mistyped
from tests.support import load

PROVIDERS = installed([])
CONFIG = """\
domain: example.com
listen: 127.0.0.1:8080
rescanInterval: 1.5
scanTimeout: 1m30s
configMap: hardpoint-agent
startupTaint: example.com/starting
expect: example.com/fuse=1
nitro:
  maxEnclaves: 2
  advertiseCpus: true
sgx:
  enclaveLimit: 3
  epcBytes: 94Mi
  api: dra
devices:
  - name: modem
    usb: "1199:9071"
    interface: 2
    recovery: replace
    replaceAfter: 5m
    allowInUse: false
  - name: fuse
    groups:
      - count: 3
        paths:
          - path: /dev/fuse
            mountPath: /dev/in/
            permissions: rw
            limit: 2
      - usb:
          - vendor: 0403
            serial: A1
            nodes:
              - kind: tty
                mountPath: /dev/stick
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    host = simulate(tmp_path_factory.mktemp("host"), "nitro", "sgx")
    host.plug("/dev/fuse")
    return host.root


def check(content, root):
    try:
        config = Source(lambda _: PROVIDERS, "config.yaml", environ={}).load(content)
    except ConfigError as error:
        assert str(error).startswith("config.yaml"), content
        return
    for provider in config.providers.values():
        scan = provider.scan(Host(root), Held())
        assert len(well_formed(scan, Host(root)).resources) == len(scan.resources), content


def test_every_odd_value_in_every_place(root):
    for content in each_value_replaced(CONFIG):
        check(content, root)


@fuzz
@given(content=mistyped(CONFIG))
def test_several_slips_at_once(root, content):
    check(content, root)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("```yaml\nsgx: {}\n```", "line 1 has a Markdown fence"),
        ("domain: a.b\nnitro:\N{NO-BREAK SPACE}\n  maxEnclaves: 1", "line 2 has a non-breaking"),
        ('// why\n{\n"sgx": {"enabled": true}\n}', "line 1 has a comment"),
        ("{{- if .Values.sgx }}\nsgx: {}", "line 1 has .*template"),
    ],
)
def test_what_pasting_leaves_behind_is_named(text, words):
    with pytest.raises(ConfigError, match=words):
        load(text)
