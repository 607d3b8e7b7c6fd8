"""A config document as typed: every scalar stays text until its field says what it is.

So `vendor: 0403` is not octal, `version: 201811` is not a number, and `count: "10"` is `count: 10`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hardpoint._util.errors import ConfigError

if TYPE_CHECKING:
    import yaml

MAX_VALUES = 50_000  # so that no reload can take the agent past its memory limit


class Section(dict[str, Any]):
    """A mapping that knows where each key was written."""

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[str, str] = {}
        self.bare: set[str] = set()  # the keys whose values have no quotes

    def inherit(self, base: "Section") -> None:
        """Take the keys of `base` that this lacks, as YAML's '<<' does."""
        for name in base.keys() - self.keys():
            self[name] = base[name]
            self.places[name] = base.places[name]
            if name in base.bare:
                self.bare.add(name)


class Retyped(str):
    """What Helm passes on of text that it took for a number or a boolean."""

    typed: str

    def __new__(cls, text: str, typed: str) -> "Retyped":
        retyped = super().__new__(cls, text)
        retyped.typed = typed
        return retyped


def parse(content: bytes, source: str, unquoted: Callable[[str], str] = str) -> Any:
    """Gives Sections, lists, strings and None. Text with no quotes goes through `unquoted`."""
    # A node without a config file never pays for these imports.
    import yaml

    from hardpoint._util.documents import check_limits, json_as_yaml, refuse_non_json, yaml_errors

    if source.lower().endswith(".json"):
        refuse_non_json(content, source)
    content = json_as_yaml(content)
    check_limits(content, source, MAX_VALUES)
    builder = _Builder(source, unquoted)
    with yaml_errors(source):
        documents = [builder.value(node) for node in yaml.compose_all(content, yaml.CSafeLoader)]
    filled = [document for document in documents if document is not None]
    if len(filled) > 1:
        raise ConfigError(f"{source}: holds {len(filled)} YAML documents; remove the '---' between them")
    return filled[0] if filled else None


class _Builder:
    def __init__(self, source: str, unquoted: Callable[[str], str]) -> None:
        self._source = source
        self._unquoted = unquoted

    def value(self, node: "yaml.Node") -> Any:
        if _kind(node) == "scalar":
            return None if node.tag.endswith(":null") else self._text(node)
        if _kind(node) == "sequence":
            return [self.value(item) for item in node.value]
        return self._section(node)

    def _text(self, node: "yaml.Node") -> str:
        if not _is_bare(node):
            return str(node.value)
        # Text copied from a web page can have one. YAML then takes the key and its value for one word.
        if ":\N{NO-BREAK SPACE}" in node.value:
            place = self._place(node)
            raise ConfigError(f"{place}: a non-breaking space follows the ':'; type an ordinary one")
        return self._unquoted(node.value)

    def _place(self, node: "yaml.Node") -> str:
        return f"{self._source}, line {node.start_mark.line + 1}"

    def _section(self, node: "yaml.Node") -> Section:
        section = Section()
        bases: list[Section] = []
        for key, value in node.value:
            place = self._place(key)
            if _kind(key) != "scalar":
                raise ConfigError(f"{place}: a key must be plain text; is this a template not yet filled in?")
            if key.tag.endswith(":merge"):
                bases += self._bases(value, place)
                continue
            name = str(self._text(key))
            if name in section:
                raise ConfigError(f"{place}: {key.value!r} is set twice; remove one")
            section[name] = self.value(value)
            section.places[name] = place
            if _is_bare(value):
                section.bare.add(name)
        for base in bases:
            section.inherit(base)
        return section

    def _bases(self, node: "yaml.Node", place: str) -> list[Section]:
        merged = self.value(node)
        bases = merged if isinstance(merged, list) else [merged]
        if not all(isinstance(base, Section) for base in bases):
            raise ConfigError(f"{place}: '<<' takes a mapping or a list of them")
        return bases


def _kind(node: Any) -> str:
    """One of "scalar", "sequence" and "mapping"."""
    return str(node.id)


def _is_bare(node: Any) -> bool:
    return _kind(node) == "scalar" and not node.style
