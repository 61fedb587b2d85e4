"""Each page's commands and Python examples run, in order, in one folder. Training is cut short."""

import re
import shlex
from pathlib import Path

import pytest

from metriclab.choices import config_groups
from metriclab.cli.main import main

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# These need more than one computer has, so their settings are only printed.
ELSEWHERE = re.compile(r"trainer\.devices=|launcher=slurm")
# The runs that a page takes for granted.
EARLIER = {
    "evaluation.md": "metriclab train data=folder data.root=photos run_dir=runs/shop",
    "reports.md": """metriclab train -m loss=contrastive,lmnn seed=0,1 run_dir=runs/losses
        metriclab train -m miner=random,hard seed=0,1 run_dir=runs/miners
        metriclab train data=cub data.root=CUB_200_2011 run_dir=runs/birds""",
}


def cut_short(words):
    """The overrides to add to a command. Of two for one setting, the later counts."""
    named = dict(word.partition("=")[::2] for word in words)
    extra = ["trainer.max_steps=2", "batch_size=16", "trainer.accelerator=cpu"]
    if "data.root" not in named:
        extra += ["data.classes=30", "data.per_class=6"]
    elif named.get("backbone") == "dinov2_small":  # with random weights, it gives all images one embedding
        extra += ["data.image_size=28"]
    elif "backbone" in named or named.get("experiment") in config_groups()["experiment"]:
        extra += ["backbone.pretrained=false", "data.image_size=28"]
    else:
        extra += ["backbone=tiny"]
    extra += ["per_class=4"] * (named.get("experiment") == "stochastic_class_paper")  # to fit the batch
    extra += ["data.download=false"] * ("data.download" in named)
    return extra + ["tune.trials=2", "tune.seeds=1"] * (words[0] == "tune")


def run_commands(text):
    for line in re.findall(r"(?m)(?:^ *|-m +)metriclab (.*)", text.replace("\\\n", "")):
        words = shlex.split(line, comments=True)
        if ELSEWHERE.search(line):
            words.append("--cfg")
        elif words[0] in ("train", "tune", "check"):
            words += cut_short(words)
        assert main(words) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run(page, workspace):
    run_commands(EARLIER.get(page.name, ""))
    names = {}
    for language, code in re.findall(r"(?s)```(\w*)\n(.*?)```", page.read_text(encoding="utf-8")):
        if file := re.search(r"(?m)^# (mine/\S+)$", code):
            (workspace / file[1]).parent.mkdir(parents=True, exist_ok=True)
            (workspace / file[1]).write_text(code, encoding="utf-8")
        elif "from oml import" in code:  # open-metric-learning is not installed
            compile(code, str(page), "exec")
        elif language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "sh":
            run_commands(code)
        else:
            assert not re.search(r"(?m)^metriclab ", code), "mark the block as sh, so that it is run"
