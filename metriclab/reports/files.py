"""Writes a report in the format that its file's extension names."""

from collections.abc import Sequence
from pathlib import Path

from metriclab.outputs import Kind, output_file
from metriclab.reports import tables
from metriclab.reports.comparison import Comparison
from metriclab.storage import atomic_write

PAGES = (".html", ".htm")
_TEXTS = {".md": tables.as_markdown, ".tex": tables.as_latex, ".txt": tables.as_text}
_SIGNATURES = (
    rb"<!doctype html>(.*\n){,9}<title>[^<]* metriclab</title>",
    rb".*: (test|validation) scores on [\d,]+ .*\s+(\| )?Run +(\| )?Seeds",
    rb"(### )?Side by side: (test|validation) scores on \d+ data sets\s+(\| )?Run ",
    rb"% Needs \\usepackage\{booktabs,graphicx\}\.",
    rb'"data","split","part","run","seeds",',
)
REPORT = Kind("a report", rb"\A(%b)" % b"|".join(_SIGNATURES), (*PAGES, ".md", ".csv", ".tex", ".txt"))


def write_comparison(comparison: Comparison, path: Path) -> None:
    """Write a comparison in the format that the extension of `path` names."""
    suffix, path = path.suffix.lower(), output_file(path, REPORT)
    if suffix == ".csv":
        tables.write_spreadsheet(comparison, path)
    elif suffix in PAGES:
        from metriclab.reports.pages import comparison_page

        _write(path, comparison_page(comparison))
    else:
        _write(path, _TEXTS[suffix](comparison).rstrip("\n") + "\n")


def write_run_page(run: Path, path: Path, metrics: Sequence[str] = ()) -> None:
    """Write one run's report as an HTML file.

    Args:
        run: The run's folder.
        path: The file to write. It may replace an earlier report, but no other file.
        metrics: The scores at the top of the page, as for `run_page`.

    Raises:
        InputError: If `path` holds something other than a report, or as for `run_page`.
    """
    from metriclab.reports.pages import run_page

    _write(output_file(path, REPORT), run_page(run, metrics))


def _write(path: Path, text: str) -> None:
    with atomic_write(path) as scratch:
        # A file name need not be valid UTF-8.
        scratch.write_text(text, encoding="utf-8", errors="replace")
