"""Writes a report in the format that its file's extension names."""

from pathlib import Path

from metriclab.errors import InputError
from metriclab.reports import tables
from metriclab.reports.comparison import Comparison
from metriclab.storage import replacing

PAGES = (".html", ".htm")
_TEXTS = {".md": tables.as_markdown, ".tex": tables.as_latex, ".txt": tables.as_text}


def require_known_format(path: Path) -> None:
    if path.is_dir() or path.suffix.lower() not in (*PAGES, *_TEXTS, ".csv"):
        raise InputError(
            f"Cannot write a report to {path}. Name a file that ends in .html, .md, .csv, .tex or .txt."
        )


def write_comparison(comparison: Comparison, path: Path) -> None:
    require_known_format(path)
    if (suffix := path.suffix.lower()) == ".csv":
        tables.write_spreadsheet(comparison, path)
    elif suffix in PAGES:
        from metriclab.reports.pages import comparison_page

        _write(path, comparison_page(comparison))
    else:
        _write(path, _TEXTS[suffix](comparison).rstrip("\n") + "\n")


def write_run_page(run: Path, path: Path) -> None:
    from metriclab.reports.pages import run_page

    _write(path, run_page(run))


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        # A file name need not be valid UTF-8.
        scratch.write_text(text, encoding="utf-8", errors="replace")
