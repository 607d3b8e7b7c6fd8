"""Writes docs/reference.md from reference.template.md and the program itself. `make schema` runs it.

In the template, `{{commands}}` stands for the table that the function of that name makes, and
`{{webhook:MAX_BYTES}}` for that constant, from whichever module of that package defines it.
Tables have no padding, so that two changes seldom conflict.
"""

import importlib
import pkgutil
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import click
import msgspec
import yaml
from msgspec import inspect

from hardpoint import Provider, cli
from hardpoint.config.sections import short_forms
from hardpoint.linux.quantity import UNITS
from hardpoint.providers import BUILT_IN
from tools.served_metrics import served_metrics

REPO = Path(__file__).resolve().parent.parent
PAGE = REPO / "docs/reference.md"
TEMPLATE = REPO / "tools/reference.template.md"

NOTICE = "<!-- `make schema` writes this page. Edit tools/reference.template.md, or the source. -->\n\n"
SECTION_PAGES = {
    "nitro": "enclaves.md#nitro",
    "sgx": "enclaves.md#sgx",
    "onload": "onload.md",
    "pci": "ports.md",
    "devices": "devices.md",
}

Row = Sequence[str]


def table(headings: Row, rows: Iterable[Row]) -> str:
    lines = []
    for row in (headings, ["---"] * len(headings), *rows):
        cells = [cell.replace("|", "\\|") for cell in row]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def code(words: Iterable[object]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def leaf_commands(
    group: click.Group = cli.hardpoint, prefix: str = ""
) -> Iterator[tuple[str, click.Command]]:
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        assert command
        if isinstance(command, click.Group) and name != "compat":  # The migration page has compat's.
            yield from leaf_commands(command, f"{name} ")
        else:
            yield prefix + name, command


def commands() -> str:
    rows = []
    for name, command in leaf_commands():
        arguments = command.collect_usage_pieces(click.Context(command))[1:]
        rows.append((code([" ".join([name, *arguments])]), command.get_short_help_str(limit=200)))
    return table(("`hardpoint …`", "Does"), rows)


def describe_option(option: click.Option) -> tuple[str, str, str]:
    """The flag as it is typed, its default and its meaning."""
    usage = " ".join(filter(None, [", ".join(option.opts), option.metavar]))
    meaning, _, default = (option.help or "").partition("[default: ")
    default = default.removesuffix("]")
    if isinstance(option.default, str):
        default = option.default
    if isinstance(option.type, click.Choice):
        meaning = f"{meaning.strip()} One of {code(option.type.choices)}."
    return code([usage]), "required" if option.required else default, meaning.strip()


def agent_options() -> list[click.Option]:
    agent = dict(leaf_commands())["agent"]
    return [option for option in agent.params if isinstance(option, click.Option)]


def options() -> str:
    return table(("Flag", "Default", "Meaning"), map(describe_option, agent_options()))


def flags() -> str:
    listed_as_options = set(map(describe_option, agent_options()))
    commands_by_flag = defaultdict(list)
    for name, command in leaf_commands():
        for option in command.params:
            if isinstance(option, click.Option) and not option.hidden:
                commands_by_flag[describe_option(option)].append(name)
    rows = [
        (flag[0], code(names), *flag[1:])
        for flag, names in commands_by_flag.items()
        if flag not in listed_as_options
    ]
    return table(("Flag", "Of", "Default", "Meaning"), rows)


def describe_type(kind: inspect.Type) -> str:
    match kind:
        case inspect.Metadata(extra={"unit": unit}):
            return f"{describe_type(kind.type)} {unit}, or with a unit as in {UNITS[unit].example}"
        case inspect.Metadata():
            return describe_type(kind.type)
        case inspect.UnionType():
            members = [member for member in kind.types if not isinstance(member, inspect.NoneType)]
            return ", or ".join(dict.fromkeys(map(describe_type, members)))
        case inspect.LiteralType():
            return code(kind.values)
        case inspect.BoolType():
            return "boolean"
        case inspect.IntType() | inspect.FloatType():
            if kind.ge is not None and kind.le is not None:
                return f"{kind.ge:,} to {kind.le:,}"
            return "number"
        case inspect.CollectionType():
            return "list"
        case inspect.DictType() | inspect.StructType():
            return "mapping"
    return "text"


def describe_default(field: msgspec.structs.FieldInfo) -> str:
    if field.required:
        return "required"
    if isinstance(field.default, bool):
        return code([str(field.default).lower()])
    if isinstance(field.default, int | float | str) and field.default != "":
        return code([field.default])
    return ""


def nested_structs(kind: inspect.Type, suffix: str = "") -> Iterator[tuple[str, type[msgspec.Struct]]]:
    """The mappings that a value of this type can hold, each with the `[]` that leads to it."""
    match kind:
        case inspect.StructType():
            yield suffix, kind.cls
        case inspect.Metadata():
            yield from nested_structs(kind.type, suffix)
        case inspect.CollectionType():
            yield from nested_structs(kind.item_type, f"{suffix}[]")
        case inspect.UnionType():
            for member in kind.types:
                yield from nested_structs(member, suffix)


def key_rows(
    struct: type[msgspec.Struct], prefix: str, listed: dict[type[msgspec.Struct], str]
) -> Iterator[Row]:
    """A mapping that several keys take is spelled out once. `listed` has the first key of each."""
    common = Provider.__struct_fields__ if prefix else ()
    for field in msgspec.structs.fields(struct):
        if field.name in common:
            continue
        key = prefix + field.encode_name
        kind = inspect.type_info(field.type)
        takes = describe_type(kind)
        inner_rows: list[Row] = []
        for suffix, inner in nested_structs(kind):
            if inner in listed:
                takes = f"as `{listed[inner]}`"
            else:
                listed[inner] = key
                inner_rows += key_rows(inner, f"{key}{suffix}.", listed)
        # The file's `domain` fills in an entry's.
        default = "`--domain`" if field.name == "domain" else describe_default(field)
        yield code([key]), takes, default
        yield from inner_rows


def condense(rows: Collection[Row]) -> Iterator[Row]:
    """An optional mapping or list needs no row if its keys have theirs. Alike keys in it share one."""
    paths = [row[0].strip("`") for row in rows]
    parents = {path.rpartition(".")[0].removesuffix("[]") for path in paths}
    kept = [(path, *row[1:]) for path, row in zip(paths, rows, strict=True) if path not in parents or row[2]]

    def kind(row: Row) -> Row:
        parent = row[0].rpartition(".")[0]
        return parent if "." in parent else row[0], *row[1:]  # A section's own keys stay whole, for a search.

    for (_, takes, default), alike in groupby(kept, kind):
        first, *others = (row[0] for row in alike)
        yield code([first, *(path.rpartition(".")[2] for path in others)]), takes, default


def keys() -> str:
    headings = ("Key", "Takes", "Default")
    listed: dict[type[msgspec.Struct], str] = {}
    parts = ["Every section and entry takes these:", table(headings, key_rows(Provider, "", listed))]
    for section, location in BUILT_IN.items():
        provider = pkgutil.resolve_name(location)
        is_list = "name" in provider.__struct_fields__
        prefix = f"{section}[]." if is_list else f"{section}."
        rows: dict[str, Row] = {}
        for form in (*short_forms(provider).values(), provider):
            for row in key_rows(form, prefix, listed):
                rows.setdefault(row[0], row)
        for choice in short_forms(provider):
            key, takes, _ = rows[code([prefix + choice])]
            rows[key] = key, takes, ""  # Only the form that it chooses requires it.
        parts += [f"### [{section}]({SECTION_PAGES[section]})", table(headings, condense(rows.values()))]
    return "\n\n".join(parts)


def constant(package: str, name: str) -> str:
    """Searches the package, so that the template outlasts a move of the constant between modules."""
    source = REPO / "src"
    definition = re.compile(rf"^(_?{name})(?:: \w+)? = ", re.MULTILINE)
    values = []
    for path in source.joinpath("hardpoint", *package.split(".")).rglob("*.py"):
        found = definition.search(path.read_text())
        if found:
            module = ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__")
            values.append(getattr(importlib.import_module(module), found[1]))
    if len(values) != 1:
        raise SystemExit(f"{TEMPLATE} names {package}:{name}, which has {len(values)} definitions: mend that")
    (value,) = values
    if not name.endswith("BYTES"):
        return f"{value:,}"
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if value % size == 0:
            return f"{value // size} {unit}"
    return f"{value:,} bytes"


def metrics() -> str:
    rows = [(code([metric.name]), code(metric.labels), metric.meaning) for metric in served_metrics()]
    return table(("Metric", "Labels", "Meaning"), sorted(rows))


def alerts() -> str:
    groups = yaml.safe_load((REPO / "charts/hardpoint/alerts.yaml").read_text())["groups"]
    rules = [rule for group in groups for rule in group["rules"]]
    rows = []
    for rule in rules:
        runbook = rule["annotations"]["runbook_url"].removeprefix("docs/")
        name = f"[{code([rule['alert']])}]({runbook})"
        rows.append((name, code([" ".join(rule["expr"].split())]), rule.get("for", "")))
    return table(("Alert", "Fires when", "For"), rows)


def page() -> str:
    tables = {make.__name__: make for make in (commands, flags, options, keys, metrics, alerts)}

    def fill(placeholder: re.Match[str]) -> str:
        if ":" in placeholder[1]:
            return constant(*placeholder[1].split(":"))
        return tables[placeholder[1]]()

    return NOTICE + re.sub(r"\{\{(.+?)\}\}", fill, TEMPLATE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
