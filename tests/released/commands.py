"""Commands, arguments and flags as --help shows them, as one fact to a line."""

import re

from tests.support import hardpoint


def commands(*words):
    done = hardpoint(*words, "--help")
    assert done.returncode == 0, done.stderr
    name = " ".join(["hardpoint", *words])
    usage, *paragraphs = done.stdout.split("\n\n")
    choices = re.findall(r"[\w-]+", "".join(re.findall(r"\{.*\}", usage)))
    facts = [name]
    facts += [f"{name} takes the choice {choice}" for choice in choices]
    for paragraph in paragraphs:
        title, _, body = paragraph.partition("\n")
        rows = re.split(r"\n  (?=\S)", f"\n{body}")[1:]
        if title == "Commands:":
            facts += [fact for row in rows for fact in commands(*words, row.split()[0])]
        elif title.startswith(("Options", "Flags")):
            facts += [f"{name} {fact}" for row in rows for fact in _flag(row)]
        elif not title.startswith(" "):  # a list of bare flags
            facts += [f"{name} {flag}" for flag in body.split()]
    return facts


def _flag(row):
    spelling, text = re.split(r"\s{2,}|$", row.strip(), maxsplit=1)
    flags = re.findall(r"(?:^|, )(-[\w-]+)", spelling)
    value = spelling.rpartition(flags[-1] + " ")[2] if " " in spelling.rpartition(", ")[2] else ""
    for flag in flags:
        yield flag + " VALUE" * bool(value) + " is required" * ("[required]" in text)
    if value.startswith("[") and value.endswith("]"):
        yield from (f"{flags[-1]} takes {choice}" for choice in value.strip("[]").split("|"))
    if default := re.search(r"\[default:\s+(\S+)\]", text):  # one of several words is only a description
        yield f"{flags[-1]} defaults to {default[1]}"
