"""What stands for the user's own code and objects in a stored config, so that an edit is a difference."""

import ast
import hashlib
import importlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from metriclab.runs.config import Config, hyperparameters

# Libraries also lie outside the environment: after `pip install --user`, or in a cluster's modules.
_INSTALLED = re.compile(rf"^{re.escape(sysconfig.get_path('stdlib'))}|[\\/](site|dist)-packages[\\/]")
_digests: dict[str, str] = {}  # of each module, when it was last seen


def with_code(config: Config) -> Config:
    """`config` with a digest of each of the user's modules that a `_target_` names, and that those import."""
    folders = [*sys.path, config["config_dir"] or ".", "."]
    code: dict[str, str] = {}
    for target in re.findall(r"_target_': '([\w.]+)'", repr(hyperparameters(described(config)))):
        _add_modules(target, folders, code)
    if stale := [name for name, digest in code.items() if _digests.setdefault(name, digest) != digest]:
        for name in code:  # so that the code which runs is the code which is recorded
            compiled = getattr(sys.modules.pop(name, None), "__cached__", None)
            if compiled and name in stale:
                Path(compiled).unlink(missing_ok=True)
        _digests.update(code)
        importlib.invalidate_caches()
    return config | {"code": code}


def described(node: Any) -> Any:
    """A config as plain data. An object becomes its class, its plain attributes and a digest of the rest."""
    if isinstance(node, dict):
        return {key: described(value) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [described(value) for value in node]
    if type(node) in (str, int, float, bool, type(None)):
        return node
    target: Any = node.func if isinstance(node, partial) else node
    kind = target if hasattr(target, "__qualname__") else type(target)
    contents = [re.sub(r" at 0x\w+", "", repr(node))]
    with suppress(OSError, TypeError):  # there is no source for a class that was typed in
        if not kind.__module__.startswith(("torch", "timm", "metriclab")):
            contents.append(inspect.getsource(kind))
    if hasattr(type(target), "named_modules"):  # a module, and not its class
        from metriclab.models.custom import learned_weights  # planning a sweep loads no torch

        contents += [repr(_attributes(part)) for part in target.modules()]
        contents += [repr(weight.flatten()[:8].tolist()) for weight in learned_weights(target)]
    name = f"{kind.__module__}:{kind.__qualname__}"
    return {"_target_": name, **described(_attributes(node)), "digest": _digest("".join(contents))}


def _attributes(node: Any) -> dict[str, Any]:
    """The plain values that an object holds, or that a function is bound to."""
    if isinstance(node, partial):
        held = node.keywords
    elif inspect.isfunction(node):
        held = {**inspect.getclosurevars(node).nonlocals, "defaults": node.__defaults__}
    else:
        held = {} if inspect.isclass(node) else getattr(node, "__dict__", {})
    return {key: held[key] for key in held if _is_plain(held[key]) and key[0] != "_" and key != "training"}


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in (str, int, float, bool)


def _add_modules(dotted: str, folders: list[str], code: dict[str, str]) -> None:
    """Add the modules along a dotted name, without importing them."""
    name, places = "", folders
    for part in dotted.split("."):
        name = f"{name}.{part}".lstrip(".")
        spec = None if name == "metriclab" or not places else PathFinder.find_spec(part, places)
        if spec is None or _INSTALLED.search(spec.origin or ""):
            return
        places = list(spec.submodule_search_locations or ())
        if name not in code and (spec.origin or "").endswith(".py"):
            with suppress(SyntaxError):  # the import will report it
                tree = ast.parse(Path(str(spec.origin)).read_bytes())
                code[name] = _digest(ast.unparse(tree))  # comments and layout change nothing
                for imported in _imports(tree, name if places else name.rpartition(".")[0]):
                    _add_modules(imported, folders, code)


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package.rsplit(".", node.level - 1)[0] if node.level else ""
            yield from (".".join(filter(None, (base, node.module, alias.name))) for alias in node.names)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
