"""The manual's examples run, and its tables and links are true."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import yaml

from hardpoint import __all__ as public_names
from tests.support import REPO, clean_environment, hardpoint, load
from tools import reference

PAGES = [*sorted(REPO.glob("*.md")), *sorted((REPO / "docs").glob("*.md"))]


def page(name):
    return (REPO / "docs" / name).read_text()


def blocks(text, language):
    found = re.findall(rf"^ *```{language}\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
    return [textwrap.dedent(block) for block in found]


def examples(language, wanted):
    return [
        pytest.param(block, id=f"{path.stem}-{number}")
        for path in PAGES
        for number, block in enumerate(blocks(path.read_text(), language))
        if wanted(block)
    ]


@pytest.mark.parametrize("config", examples("yaml", lambda block: block.startswith("# config.yaml")))
def test_each_config_loads_without_a_warning(config):
    assert load(config).warnings == ()


@pytest.mark.parametrize(
    "transcript", examples("console", lambda block: re.match(r"\$ (hardpoint sim|echo)", block))
)
def test_each_transcript_that_needs_no_cluster_is_real(transcript, tmp_path):
    environment = clean_environment(HARDPOINT_KUBELET_ROOT=str(tmp_path), HARDPOINT_STATE_DIR=str(tmp_path))
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    for step in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]:
        command, _, expected = step.partition("\n")
        done = subprocess.run(
            command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.stdout + done.stderr == expected


@pytest.mark.parametrize("values", examples("yaml", lambda block: block.startswith("# values.yaml")))
def test_each_values_file_passes_the_strict_check(values):
    done = hardpoint("check", "--strict", "-", stdin=values)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("manifest", examples("yaml", lambda block: "apiVersion" in block))
def test_no_recipe_is_a_bare_pod_which_a_reboot_would_fail(manifest):
    assert "Pod" not in [document.get("kind") for document in yaml.safe_load_all(manifest)]


def commands(start):
    """Of every page but the tutorial, which a cluster test runs."""
    text = "\n".join(path.read_text() for path in PAGES if path.stem != "tutorial")
    found = re.findall(rf"^ *({start} .*)", text, re.MULTILINE)
    assert found
    return found


def test_an_upgrade_keeps_the_image_that_the_install_named():
    """The one upgrade without --reuse-values passes all of the release's values."""
    upgrades = [command for command in commands("helm upgrade") if "--reuse-values" not in command]
    assert upgrades == ["helm upgrade hardpoint charts/hardpoint -n hardpoint -f current.yaml"]
    assert commands("helm get values") == ["helm get values hardpoint -n hardpoint -o yaml > current.yaml"]


def test_only_hardpoints_image_is_built_from_the_checkout():
    """.dockerignore hides every file that it does not need."""
    from_here = [command for command in commands("docker (?:buildx )?build") if "." in command.split()]
    assert [command for command in from_here if "-f Containerfile " not in command] == []


def test_the_provider_guide_shows_the_example_and_its_test_passes():
    provider, *_, test = blocks(page("providers.md"), "python")
    assert provider == (REPO / "examples/provider/hardpoint_tpm.py").read_text()
    environment = clean_environment(PYTHONPATH=str(REPO / "examples/provider"))
    assert subprocess.run([sys.executable, "-c", test], env=environment).returncode == 0


def test_every_public_name_is_described():
    assert [name for name in public_names if f"`{name}" not in page("providers.md")] == []


def test_the_reference_is_as_the_program_is():
    assert reference.PAGE.read_text() == reference.page(), "run `make schema`"


def test_every_key_of_the_reference_is_explained_on_a_page():
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", reference.keys(), re.MULTILINE))
    keys = re.findall(r"\w+", first_cells)
    prose = "\n".join(path.read_text() for path in PAGES if path.stem not in ("reference", "CHANGELOG"))
    assert {"maxEnclaves", "coalesce", "txUsecs"} <= set(keys)
    assert [key for key in keys if not re.search(rf"`{key}`|\b{key}:", prose)] == []


def leads_somewhere(target, anchor):
    if not (target.exists() and anchor):
        return target.exists()
    text = re.sub(r"(?s)```.*?```", "", target.read_text())  # A comment in an example is no heading.
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\(.*?\)", "", text), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(path):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", path.read_text()):
        if not leads_somewhere(path.parent / file if file else path, anchor):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_pages_that_remedies_alerts_and_comments_name_exist():
    directories = ("src", "charts", "examples", "systemd", "benchmarks", "tools")
    files = [path for name in directories for path in (REPO / name).rglob("*") if path.is_file()]
    named = set()
    for path in [REPO / "Makefile", *files]:
        if path.suffix != ".pyc":
            named.update(re.findall(r"(docs/[\w/-]+\.md)#?([\w-]*)", path.read_text(errors="replace")))
    assert ("docs/enclaves.md", "karpenter") in named
    assert [(file, anchor) for file, anchor in named if not leads_somewhere(REPO / file, anchor)] == []


def test_each_alert_leads_to_a_section_of_the_manual():
    (group,) = yaml.safe_load((REPO / "charts/hardpoint/alerts.yaml").read_text())["groups"]
    for rule in group["rules"]:
        file, anchor = rule["annotations"]["runbook_url"].split("#")
        assert file.startswith("docs/") and leads_somewhere(REPO / file, anchor), rule["alert"]


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/\w+\.md)\)", (REPO / "README.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(f"docs/{path.name}" for path in (REPO / "docs").glob("*.md"))
