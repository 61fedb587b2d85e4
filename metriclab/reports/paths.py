"""Paths as a report shows them. Reports are passed around, so the folders above the runs stay out."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

_ABSOLUTE = re.compile(r"/|\\\\|[A-Za-z]:[\\/]")
_USUAL_HOMES = r"(?:/home|/Users|[A-Za-z]:/Users)/[^/]+"  # for runs from another machine
_FOLDERS_IN_TEXT = re.compile(r"(?<![\w.:/\\~-])(?:~|[A-Za-z]:)?[/\\]+(?:[^\s/\\]+[/\\]+)+")


def is_absolute(value: object) -> bool:
    return isinstance(value, str) and bool(_ABSOLUTE.match(value))


def relative(paths: Iterable[str]) -> dict[str, str]:
    """Each absolute path below the deepest folder that holds them all. A home folder that is left is `~`."""
    parts = {path: path.replace("\\", "/").split("/") for path in paths}
    shared = len(os.path.commonprefix([each[:-1] for each in parts.values()]))  # noqa: RUF071 (of lists)
    homes: dict[str, str] = {}
    pattern, names = rf"(?:{_own_home()}|{_USUAL_HOMES})(?=/|$)", {}
    for path, each in parts.items():
        kept = each[shared:]
        if (home := re.match(pattern, "/".join(each))) and (depth := home[0].count("/") + 1) > shared:
            kept = [homes.setdefault(home[0], f"~{len(homes) + 1}" if homes else "~"), *each[depth:]]
        names[path] = "/".join(kept)
    return names


def shortened(path: str) -> str:
    """A relative path as it is, and an absolute one as its last name."""
    return f".../{relative([path])[path]}" if is_absolute(path) else path


def without_folders(text: str) -> str:
    """A message in which each absolute path is cut to its last name."""
    return _FOLDERS_IN_TEXT.sub(".../", without_home(text))


def without_home(text: str) -> str:
    return re.sub(rf"(?<![\w.])(?:{_own_home()})(?![\w-])", "~", text)


def _own_home() -> str:
    spellings = {home.as_posix() for home in (Path.home(), Path.home().resolve()) if home.name}
    return "|".join(map(re.escape, sorted(spellings))).replace("/", r"(?:/|\\+)") or "(?!)"  # as on Windows
