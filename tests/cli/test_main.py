import pkgutil
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from metriclab import load
from metriclab.cli import commands
from metriclab.cli.main import COMMANDS, main
from metriclab.data.readers.csv import read_csv
from metriclab.data.readers.folder import read_folder
from metriclab.data.readers.vectors import read_vectors
from metriclab.errors import InputError
from metriclab.serving import Index

MISTAKES = {
    "trian": "Did you mean 'train'?",
    "--verbose": "Unrecognized arguments: --verbose",
    "train --batch-size 32": "as in batch_size=32",
    "train --seed=1": "as in seed=1",
    "train --fast seed=1": "no option --fast",
    "embed runs/shop photos": "required: -o/--output. See `metriclab embed --help`",
    "evaluate a.npz --jsn": "--jsn. See `metriclab evaluate --help`",
    "train photos": "data=folder data.root=photos",
    "train data=photos.csv": "data=csv data.root=photos.csv",
    "train data=csv data.root=photos": "Try data=folder",
    "check data=folder data.root=photos.csv": "Try data=csv",
    "train -m seed=0,1 data=folder data.root=fotos/x": "no data at fotos/x",
    "tune data=folder data.root=photo": "Did you mean photos?",
    "train data=cub data.root=birds": "data.download=true",
    "train init_from=runs/shpo1": "no run folder",
    "train init_from=runs/stopped": "has not finished",
    "train batch_size=big": "batch_size must be a valid integer",
    "train trainer.max_steps=-1": "trainer.max_steps must be 0 or more",
    "train data.val_fraction=half": "data.val_fraction must be a valid number",
    "train optimizer.lr=fast": "optimizer.lr must be a valid number",
    "train -m seed=0,1 batch_size=big": "batch_size must be a valid integer",
    "tune 'loss.margin=interval(0,1)' per_class=many": "per_class must be a valid integer",
    "train time_limit=soon": "time_limit must be a length of time",
    "evaluate a.npz --gallery photos": "photos is a folder",
    "embed runs photos -o a.npz": "such as runs/shop",
    "embed photos runs/shop -o a.npz": "photos is not a run",
    "embed runs/shop '' -o a.npz": "no folder or CSV at ''",
    "evaluate runs/shop photos --gallery nowhere": "no folder or CSV at nowhere",
    "evaluate a.npz b.npz": "--gallery",
    "export runs/stopped -o a.onnx": "has not finished",
    "export runs/shop/model.json -o a.onnx": "folder, runs/shop.",
    "index runs/shops photos -o a.index": "Did you mean runs/shop?",
    "search runs/shop photos/a.jpg": "metriclab index runs/shop IMAGES -o INDEX",
    "search photos/a.jpg shop.index": "The index comes first",
}


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for file in map(Path, ("photos/a.jpg", "photos.csv", "runs/shop/model.json", "runs/stopped/run.json")):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()


def test_every_command_is_offered():
    assert sorted(COMMANDS) == [module.name for module in pkgutil.iter_modules(commands.__path__)]


@pytest.mark.parametrize(
    ("line", "shown"), [("", "commands:"), ("help", "commands:"), ("help fit", "--target")]
)
def test_help_is_found_without_its_flag(line, shown, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(line.split())
    assert shown in capsys.readouterr().out


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.removeprefix("metriclab ")[0].isdigit()


def test_usual_mistakes_get_a_line_with_the_way_out_before_torch_is_loaded(desk):
    code = (
        "import sys; from metriclab.cli.main import main;"
        f"print({{main(words) for words in {list(map(shlex.split, MISTAKES))}}}, 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout == "{2} False\n"
    for line, message in zip(done.stderr.splitlines(), MISTAKES.values(), strict=True):
        assert message in line


@pytest.mark.parametrize(
    ("function", "path", "line"),
    [
        (load, "runs/shops", "export {} -o a.onnx"),
        (load, "runs", "embed {} photos -o a.npz"),
        (load, "runs/stopped", "index {} photos -o a.index"),
        (load, "runs/shop/model.json", "evaluate {} photos"),
        (load, "~nobody-here/run", "export {} -o a.onnx"),
        (Index, "runs/shop", "search {} photos"),
        (Index, "photos/a.jpg", "index {}"),
        (read_folder, "photo", "train data=folder data.root={}"),
        (read_folder, "photos.csv", "train data=folder data.root={}"),
        (read_csv, "photos", "train data=csv data.root={}"),
        (read_vectors, "a.npz", "train data=vectors data.root={}"),
    ],
)
def test_python_refuses_a_wrong_path_in_the_words_of_the_command(desk, capsys, function, path, line):
    with pytest.raises(InputError) as refusal:
        function(path)
    assert main(line.format(path).split()) == 2
    assert capsys.readouterr().err == f"error: {refusal.value}\n"
