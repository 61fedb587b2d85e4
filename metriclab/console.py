"""Notes and progress bars. They go to standard error, which leaves standard output to results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# Paths and labels are the user's text, so nothing is read as markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_said: ContextVar[set[str]] = ContextVar("said")


def say(text: str) -> None:
    console.print(text)


def say_once(text: str) -> None:
    """Say `text`, unless it has been said within the present `without_repeats`."""
    if text not in (said := _said.get(set())):
        said.add(text)
        say(text)


@contextmanager
def without_repeats() -> Iterator[None]:
    token = _said.set(set())
    try:
        yield
    finally:
        _said.reset(token)


@contextmanager
def progress_bar(title: str | None, done: int = 0) -> Iterator[Callable[[int, int], None]]:
    """Yield `report(done, total)`. The bar shows only with a title, on a terminal, and clears itself."""
    if title is None or not console.is_terminal:
        yield lambda done, total: None
        return
    columns = (
        TextColumn(title),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
    )
    with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(title, total=None, completed=done)
        yield lambda done, total: bar.update(task, completed=done, total=total)
