import sys
from pathlib import Path

import numpy as np
import pytest

from scripts.benchmarks.harness import Absent, Bench, Disagreement, Shortfall, Timed, close, command, no_worse
from scripts.benchmarks.page import write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the harness reads /proc")


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, tmp_path, quick=True)


@pytest.mark.parametrize("wrong", [[1, 2.01], [1, np.nan], [[1, 2]], 1.5])
def test_sides_that_disagree_get_no_row(bench, wrong):
    with pytest.raises(Disagreement, match="Adding: the answers differ"):
        bench.compare("Adding", lambda: [1, 2], {"right": lambda: [1, 2], "wrong": lambda: wrong}, close)
    assert not bench.rows


def test_a_lesser_answer_gets_no_ratio(bench):
    bench.compare("Work", lambda: 1, {"peer": lambda: 2}, lambda *_: Shortfall("too low"))
    assert "| none |" in bench.rows[0] and "×" not in bench.rows[0]


def test_a_far_higher_error_is_a_disagreement():
    assert no_worse(2, 3) == "error 2.00 against 3.00"
    with pytest.raises(Disagreement):
        no_worse(3, 2)


def test_sides_take_turns_until_their_limit(bench):
    calls, bench.quick = [], False

    def side(name, seconds):
        return lambda: calls.append(name) or Timed(1, [seconds])

    assert bench.compare("Work", side("ours", 3), {"peer": side("peer", 12)}, close, limit=5) == [4]
    assert calls == ["ours", "peer", "ours"]
    assert bench.rows[0].startswith("| Work | peer | 3.00 s ±0% (2) | 12.00 s | 4.00× |")


def test_memory_is_each_sides_own(bench):
    sides = {"command": command("-c", "print(1)", read=int), "large": lambda: np.ones(25_000_000).max()}
    bench.compare("Work", lambda: 1, sides, close)
    (ours, process), (_, large) = (map(int, row.split("|")[6:8]) for row in bench.rows)
    assert ours < 50 and process < 50 and 150 < large < 250


def test_a_failed_command_and_absent_data_are_named(bench):
    with pytest.raises(RuntimeError, match="no luck"):
        command("-c", "raise SystemExit('no ' + 'luck')")()
    with pytest.raises(Absent, match="tables"):
        bench.need("tables")


def test_writing_keeps_the_prose_and_the_other_tables(bench, tmp_path):
    before = "# Page ×\n<!-- table: a-gpu -->\nkept\n<!-- end: a-gpu -->\nProse.\n<!-- table: a -->"
    after, page = "<!-- end: a -->\nMore prose.\n", tmp_path / "page.md"
    page.write_text(f"{before}\nstale\n{after}", encoding="utf-8")
    bench.compare("Fresh", lambda: 1, {}, None)
    write(page, "a", bench)
    text = page.read_text(encoding="utf-8")
    assert text.startswith(before) and text.endswith(after)
    assert "| Fresh |" in text and "stale" not in text
    write(page, "a", bench)
    write(page, "new", bench)
    assert page.read_text(encoding="utf-8").startswith(f"{text}\n## new\n")


def test_every_section_has_its_place_in_the_manual():
    root = Path(__file__).parents[2]
    page = (root / "docs/benchmarks.md").read_text(encoding="utf-8")
    sections = [path.stem for path in root.glob("scripts/benchmarks/sections/*.py")]
    assert sections and [name for name in sections if f"<!-- table: {name} -->" not in page] == []
