"""The manual names only keys, files and headings that exist."""

import re

import pytest

from cohort_rl.commands import COMMANDS
from tests.cases import ROOT
from trainer.config.keys import defaults, is_under
from trainer.config.verl_keys import NO_EFFECT, RENAMED, UNSUPPORTED

DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *DOCS]
MODULES = {"trainer.algorithms", *(command.module for command in COMMANDS.values())}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_keys_and_links_exist(page):
    text = page.read_text().replace("`A.", "`actor_rollout_ref.actor.")
    links = re.findall(r"\]\(([^)#]+)[^)]*\)", text)
    assert [link for link in links if "://" not in link and not (page.parent / link).exists()] == []

    known = [*defaults(), *NO_EFFECT, *UNSUPPORTED, *RENAMED]
    keys = re.findall(r"(?<![\w./])(?:data|actor_rollout_ref|reward|algorithm|trainer|eval)(?:\.\w+)+", text)
    keys = {key for key in keys if key not in MODULES and not key.endswith((".md", ".py"))}
    assert keys or page.name in ("README.md", "architecture.md")
    assert [key for key in keys if not any(is_under(key, k) or is_under(k, key) for k in known)] == []


def anchors(page):
    """As GitHub makes them of headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_headings(page):
    links = re.findall(r"\]\(([\w./]*)#([^)]*)\)", page.read_text())
    assert [
        (file, name) for file, name in links if name not in anchors(page.parent / (file or page.name))
    ] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_paths_into_the_source_exist(page):
    paths = re.findall(r"`((?:trainer|workers|reward|data_prep|tests|conf)/[\w/.]*)`", page.read_text())
    # Metrics are also named reward/<component>/mean.
    assert [
        path for path in paths if path.endswith((".py", ".yaml", "/")) and not (ROOT / path).exists()
    ] == []


def test_the_readmes_table_has_every_page():
    table = PAGES[0].read_text().partition("## Docs")[2]
    assert [page.name for page in DOCS if f"(docs/{page.name})" not in table] == []
