"""What the pages in docs/reference/ call to fill themselves when the site is built."""

import argparse
import logging
import re
from pathlib import Path
from typing import Any

from metriclab.choices import BUILT_IN
from metriclab.cli.main import build_parser

ROOT = Path(__file__).parents[1]
# Packages whose exports have a reference page of their own.
EXPORTED = re.compile(r"metriclab\.(\w+$|(losses|mining|samplers|evaluation)\.)")


def section(heading: str, language: str, text: str) -> str:
    return f"{heading}\n\n````{language}\n{text.strip()}\n````\n\n"


def file_section(heading: str, path: Path) -> str:
    return section(heading, path.suffix[1:], path.read_text(encoding="utf-8"))


def commands() -> str:
    (subparsers,) = (action for action in build_parser()._actions if action.nargs == argparse.PARSER)
    parsers: Any = subparsers.choices
    return "".join(section(f"## {name}", "text", parser.format_help()) for name, parser in parsers.items())


def configs() -> str:
    text = "".join(file_section(f"## {path.name}", path) for path in sorted(BUILT_IN.glob("*.yaml")))
    for folder in sorted({path.parent for path in BUILT_IN.glob("*/**/*.yaml")}):
        group = folder.relative_to(BUILT_IN).as_posix()
        text += f"## {group}\n\n"
        for path in sorted(folder.glob("*.yaml")):
            name = f"{group}/{path.name}" if path.stem.startswith("_") else f"{group}={path.stem}"
            text += file_section(f"### `{name}`", path)
    return text


def config_targets() -> str:
    text = "".join(path.read_text(encoding="utf-8") for path in BUILT_IN.rglob("*.yaml"))
    targets = sorted(set(re.findall(r"_target_: (metriclab[\w.]+)", text)))
    return "".join(f"::: {target}\n\n" for target in targets if not EXPORTED.match(target))


def examples() -> str:
    return "".join(file_section(f"## {path.name}", path) for path in sorted(ROOT.glob("examples/*.py")))


class FailOnWarning(logging.Handler):
    """Zensical's strict mode checks links, but only prints the warnings about docstrings."""

    def emit(self, record: logging.LogRecord) -> None:
        raise ValueError(record.getMessage())


def define_env(env: Any) -> None:
    logging.basicConfig(level=logging.WARNING, handlers=[FailOnWarning()])
    for macro in (commands, configs, config_targets, examples):
        env.macro(macro)
