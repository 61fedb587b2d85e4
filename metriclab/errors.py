"""The two failures that the command line reports in a line, without a traceback."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class InputError(ValueError):
    """A path, name, value or file from the user is wrong.

    The message names the thing, the cause and the way out. The command line prints it without a traceback,
    and exits with 2.

    Examples:
        >>> import metriclab
        >>> from metriclab.errors import InputError
        >>> try:
        ...     metriclab.load("no/such/run")
        ... except InputError as error:
        ...     print(error)
        There is no run folder at no/such/run.
    """


class RunError(RuntimeError):
    """A run started and could not finish, as when its loss becomes NaN or its embeddings collapse.

    It also covers a sweep with failed jobs, and a model that cannot be exported. The command line prints the
    message without a traceback, and exits with 1.
    """


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    choices = sorted(known)
    message = f"Unknown {kind} '{name}'."
    if nearest := get_close_matches(str(name), choices, n=1):
        message += f" Did you mean '{nearest[0]}'?"
    if 0 < len(choices) <= 25:
        message += f" Choices: {', '.join(choices)}."
    return InputError(message)


def root_cause(error: BaseException) -> BaseException:
    """The first error of a chain, which libraries wrap in their own."""
    return root_cause(error.__cause__) if error.__cause__ else error


def first_line(error: BaseException) -> str:
    """The gist of another library's message."""
    return str(error).strip().partition("\n")[0]


def listed(items: Sequence[str], limit: int = 200) -> list[str]:
    """Indented lines for the first `limit` items, and a count of the rest."""
    rest = [f"and {len(items) - limit:,} more"] if len(items) > limit else []
    return [f"  {item}" for item in [*items[:limit], *rest]]
