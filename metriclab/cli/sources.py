"""The images that `embed`, `evaluate` and `index` take: a path, `data=` settings as in training, or both."""

import argparse
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from metriclab.cli.serving import printable
from metriclab.errors import InputError
from metriclab.paths import existing, is_npz, require_images

if TYPE_CHECKING:
    from metriclab.data.samples import Samples
    from metriclab.serving import Model

_SETTING = re.compile(r"\+*data(?:\.([\w.]+))?=(.*)", re.DOTALL)
_FOR_ALL_READERS = ("root", "_target_", "skip_broken", "set_aside", "detect_catch_all")


def add_source_arguments(parser: argparse.ArgumentParser, what: str = "a folder or a CSV") -> None:
    text = f"{what}; and settings as in training, such as data.label_depth=1, or data=cars data.root=PATH"
    parser.add_argument("overrides", nargs="*", metavar="IMAGES", help=text)
    parser.add_argument("--config-dir", type=Path, metavar="DIR", help="a folder with your own data config")


@dataclass(frozen=True)
class Source:
    """What was typed after RUN. Only a `_target_` that is typed or chosen here is ever imported."""

    root: str | None
    kind: str | None  # the choice of `data=`
    settings: dict[str, Any]
    config_dir: Path | None

    @classmethod
    def of(cls, args: argparse.Namespace) -> Self | None:
        typed = {match[1]: match for match in map(_SETTING.fullmatch, args.overrides) if match}
        paths = [word for word in args.overrides if not _SETTING.fullmatch(word)]
        for word in (word for word in paths if re.match(r"[+\w.]+=", word)):
            existing(word, "folder or CSV", "The only settings here are data= and data.NAME=.")
        paths += [typed["root"][2].strip("'\"")] if "root" in typed else []
        if len(paths) > 1:
            raise InputError(f"Give one folder or CSV, not both {paths[0]} and {paths[1]}.")
        kind = typed[None][2] if None in typed else None
        if not paths and not kind:
            if typed:
                raise InputError("Name the images too: a folder or a CSV, or data=KIND data.root=PATH.")
            return None
        root = paths[0] if paths else None
        if root is not None and "download" not in typed:
            require_images(root)
        words = [match[0] for name, match in typed.items() if name not in (None, "root")]
        return cls(root, kind, _composed(root, kind, words, typed, args) if typed else {}, args.config_dir)

    @property
    def skips_broken(self) -> bool:
        return bool(self.settings.get("skip_broken"))

    def read(self, model: "Model", root: str | Path | None = None, scored: bool = False) -> "Samples":
        """Read the source, or `root` in the same way, and say what was found.

        Folders that are to be `scored` must pass training's test of their labels too.
        """
        from metriclab.console import say
        from metriclab.data.readers.images import READERS, call_reader, kind_of, reader_settings, settings_for
        from metriclab.serving.scoring import describe_classes

        aside = None if root else self.settings.get("set_aside")  # a gallery need not have those labels
        root, settings = root or self.root, self.settings
        kind = self.kind or kind_of(Path(str(root)).expanduser())
        if own := "_target_" in settings:
            from metriclab.experiments.components import add_import_paths, locate

            add_import_paths(self.config_dir)
            reader = locate(settings, "data")
        else:
            reader = READERS[kind]
        arguments = settings_for(reader, settings)
        # An index remembers what was typed, as it does the run's settings.
        model.data_settings |= reader_settings(settings)
        if own:
            samples = model.read(
                call_reader(reader, arguments | ({"root": root} if root else {})), set_aside=aside
            )
        else:
            samples = model.read(str(root), self.kind, set_aside=aside, **arguments)
            if scored and kind == "folder" and any(samples.labels):
                call_reader(reader, settings_for(reader, model.data_settings) | {"root": root})
            if idle := sorted(settings.keys() - arguments.keys() - set(_FOR_ALL_READERS)):
                say(f"Only training uses {', '.join(f'data.{key}' for key in idle)}, not this command.")
        unit = "images" if samples.vectors is None else "vectors"
        name = f" of {samples.benchmark.name}" if samples.benchmark else ""
        for text in (
            *samples.notes,
            f"Found {len(samples):,} {unit}{name} in {describe_classes(samples.labels)}.",
        ):
            say(printable(text))
        return samples


def _composed(
    root: str | None, kind: str | None, words: list[str], typed: dict[Any, Any], args: argparse.Namespace
) -> dict[str, Any]:
    """The typed settings' values. A built-in reader's defaults stay out, so that the run's own hold."""
    from metriclab.data.readers.images import READERS, kind_of
    from metriclab.experiments.config import compose_config

    kind = kind or ("vectors" if is_npz(root) else kind_of(Path(str(root)).expanduser()))
    overrides = [f"data={kind}", *([f"data.root={root}"] if root else []), *words]
    data = compose_config(overrides, args.config_dir)["data"]
    if not isinstance(data.get("set_aside", []), list):
        raise InputError("data.set_aside must be a list, as in 'data.set_aside=[unknown]'.")
    names = {name.partition(".")[0] for name in typed if name} - {"root"}
    own = kind not in READERS or "_target_" in names
    return {key: data[key] for key in data if key in names or (own and key not in _FOR_ALL_READERS[2:])}
