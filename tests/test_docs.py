"""The manual's links lead somewhere, and the options that it names exist."""

import re

import pytest

from benchmarks import render
from elip.cli import COMMANDS
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_its_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", render.PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_that_the_benchmarks_wrote(page):
    assert "<!-- figures: " in page.read_text()
    assert render.rendered(page) == page.read_text(), "Run `python -m benchmarks.render`."


def test_the_commands_shown_take_their_options(elip):
    shown = re.findall(r"(?:elip|launch\.sh) ([a-z][^`#\n]*)", "\n".join(page.read_text() for page in PAGES))
    for command in COMMANDS:
        options = {
            option for line in shown if line.startswith(f"{command} ") for option in re.findall(r"--[a-z-]+", line)
        }
        assert options <= set(re.findall(r"--[a-z-]+", elip(*command.split(), "--help"))), command
