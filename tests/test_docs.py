"""The manual's links lead somewhere, and its training commands are ones that metriclab accepts."""

import re
import shlex
from pathlib import Path

import pytest

from metriclab.cli.main import build_parser
from metriclab.experiments.config import compose_config
from metriclab.experiments.overrides import key_of, values_of

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def text_of(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


BLOCKS = "\n".join(block for page in PAGES for block in text_of(page).split("```")[1::2])


@pytest.mark.parametrize("command", sorted(set(re.findall(r"(?m)^metriclab .*", BLOCKS.replace("\\\n", "")))))
def test_commands_are_accepted(command):
    args, rest = build_parser().parse_known_args(shlex.split(command, comments=True)[1:])
    assert not any(word.startswith("-") for word in rest)
    if command.split()[1] in ("train", "check") and not args.config_dir:
        first_job = [
            values_of(item)[0] for item in args.overrides + rest if not key_of(item).startswith("hydra")
        ]
        assert compose_config(first_job)["loss"]
