"""Loads the ops, formulas and patterns in the Python files that a user names."""

import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxfuse.custom_ops.python_ops import PythonOp
from onnxfuse.custom_ops.spelling import Formula
from onnxfuse.errors import InputError
from onnxfuse.patterns.catalog import BUILT_IN
from onnxfuse.patterns.matcher import NamedPattern
from onnxfuse.patterns.replacements import Replacement


@dataclass(frozen=True)
class Plugins:
    """What the files define or import at their top level, in order."""

    custom_ops: tuple[PythonOp | Formula, ...]
    patterns: tuple[NamedPattern, ...]


def load(paths: Iterable[Path]) -> Plugins:
    """Runs each file once.

    Raises:
        InputError: A file cannot be read, raises an exception, or holds nothing of use.
    """
    found: dict[int, Any] = {}
    for path in {path.resolve(): path for path in paths}.values():
        own = [
            v
            for v in _run(path).values()
            if isinstance(v, PythonOp | Formula | NamedPattern) and v not in BUILT_IN
        ]
        own += [value.op for value in own if isinstance(value, Replacement)]
        if not own:
            raise InputError(f"{path}: this plugin holds no custom op, formula or pattern")
        found |= {id(value): value for value in own}
    ops = tuple(value for value in found.values() if isinstance(value, PythonOp | Formula))
    return Plugins(ops, tuple(v for v in found.values() if isinstance(v, NamedPattern)))


def _run(path: Path) -> dict[str, Any]:
    # Not the file's own name, which could hide a module such as `random`.
    name = f"onnxfuse_plugin_{path.stem}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.machinery.ModuleSpec(name, loader, origin=str(path))
    spec.has_location = True
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except Exception as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise InputError(f"{place}: the plugin failed: {type(error).__name__}: {error}") from error
    return vars(module)
