"""Reads the parameters of a function that a user may have written."""

import annotationlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Annotations are not evaluated: they may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=annotationlib.Format.STRING).parameters
