"""A Python function as an op: what its signature and its declarations say."""

import functools
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, SupportsIndex

import ml_dtypes  # noqa: F401  (gives NumPy the names below)
import numpy as np
from numpy.typing import DTypeLike

from onnxfuse.custom_ops.body import CPU, CUDA
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.parameters import parameters_of

_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
NUMPY_TYPES = {dtype.value: np.dtype(dtype.name) for dtype in DType}
"""The element types that a Python op can take and give, by their numbers in ONNX."""
NUMPY_TYPES |= {number: np.dtype(name) for number, name in enumerate(_FLOAT8, start=17)}
OUT = "out"
# ONNX Runtime is given one overload for each combination of these inputs' types.
_MOST_TYPING_INPUTS = 2

type Shape = str | Callable[..., Sequence[int]]
"""The name of the input whose shape an output has, or a function of the inputs that gives it."""


@dataclass(frozen=True)
class Signature:
    """A function's parameters, as an op's."""

    inputs: tuple[str, ...]
    required_inputs: int
    is_variadic: bool
    """Whether the last input stands for any number of them."""
    attributes: Mapping[str, bool]
    """Whether each is required."""
    takes_out: bool


def signature_of(function: Callable[..., Any]) -> Signature:
    """Positional parameters are inputs. Those after `*` are attributes, except for `out`."""
    parameters = parameters_of(function).values()
    inputs = [p for p in parameters if p.kind <= Parameter.VAR_POSITIONAL]
    keywords = {p.name: p.default is p.empty for p in parameters if p.kind is p.KEYWORD_ONLY}
    for parameter in parameters:
        if parameter.kind is Parameter.VAR_KEYWORD:
            raise TypeError(f"**{parameter.name} cannot be filled: name each attribute")
    for parameter in inputs:
        if parameter.name == OUT or not any(
            parameter.default is v for v in (None, parameter.empty)
        ):
            raise TypeError(
                f"put {parameter.name!r} after a * in the signature, or it is an input, "
                "whose default can only be None"
            )
    is_variadic = any(p.kind is p.VAR_POSITIONAL for p in inputs)
    return Signature(
        tuple(p.name for p in inputs),
        sum(p.default is p.empty for p in inputs) - is_variadic,
        is_variadic,
        {name: is_required for name, is_required in keywords.items() if name != OUT},
        OUT in keywords,
    )


def check_names(domain: str, name: str) -> None:
    """Raises `ValueError` unless these can name an op of a user's."""
    if not re.fullmatch(r"(?!ai\.onnx$|ai\.onnxfuse\b)[\w.-]+", domain):
        raise ValueError(f"an op needs a domain of your own, like 'com.example', not {domain!r}")
    if not re.fullmatch(r"[\w.-]+", name):
        raise ValueError(f"{name!r} is not a name for an op")


class PythonOp:
    """An op made by `custom_op`. Calling it calls its function."""

    def __init__(
        self,
        function: Callable[..., Any],
        domain: str,
        name: str,
        dtype: DTypeLike | list[DTypeLike] | None = None,
        shape: Shape | list[Shape] | None = None,
        providers: Collection[str] = (CPU, CUDA),
    ) -> None:
        check_names(domain, name)
        functools.update_wrapper(self, function, updated=())
        self.domain, self.name, self.signature = domain, name, signature_of(function)
        self._function = function
        counts = {len(given) for given in (dtype, shape) if isinstance(given, list | tuple)} or {1}
        if len(counts) > 1 or 0 in counts:
            raise ValueError(f"{name}'s dtype and shape need one entry for each output")
        (count,) = counts
        self.types = tuple(map(self._type, _for_each(dtype, count)))
        """For each output, its type, or the position of the input whose type it has."""
        self.shapes = () if shape is None else tuple(map(self._shape, _for_each(shape, count)))
        """If declared: for each output, an input's position or a function."""
        if len({kind for kind in self.types if isinstance(kind, int)}) > _MOST_TYPING_INPUTS:
            raise ValueError(f"{name}'s outputs can take their types from two inputs at most")
        self.functions: dict[str, Callable[..., Any]] = {}
        for provider in [providers] if isinstance(providers, str) else providers:
            self.on(provider)(function)

    def on[Function: Callable[..., Any]](self, provider: str) -> Callable[[Function], Function]:
        """A decorator that gives the op a function of its own for "cpu" or "cuda"."""
        if provider not in (CPU, CUDA):
            raise ValueError(f"unknown provider {provider!r}; choose cpu or cuda")

        def add(function: Function) -> Function:
            own, first = signature_of(function), self.signature
            forms = {
                (len(s.inputs), s.required_inputs, s.is_variadic, frozenset(s.attributes))
                for s in (own, first)
            }
            if len(forms) > 1:
                raise TypeError(f"{self.name}'s functions must take the same inputs and attributes")
            if own.takes_out and not self.shapes:
                raise TypeError(f"{self.name} takes `out`, so it must declare its output's shape")
            self.functions[provider] = function
            return function

        return add

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(*arguments, **keywords)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # As a decorator's result, this has taken the name under which its function would travel.
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_global else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<custom op {self.domain}::{self.name}>"

    def _position(self, name: str) -> int:
        inputs, required = self.signature.inputs, self.signature.required_inputs
        if name not in inputs[: required or self.signature.is_variadic]:
            raise ValueError(f"{name!r} is not one of {self.name}'s required inputs")
        return inputs.index(name)

    def _type(self, given: Any) -> int | np.dtype[Any]:
        if given is None and not self.signature.inputs:
            raise ValueError(f"{self.name} has no input, so it must declare its output's dtype")
        if given is None or (isinstance(given, str) and given in self.signature.inputs):
            return self._position(given or self.signature.inputs[0])
        dtype: np.dtype[Any] = np.dtype(given)
        if dtype not in NUMPY_TYPES.values():
            raise ValueError(f"{self.name} cannot give {dtype}: it is not a numeric ONNX type")
        return dtype

    def _shape(self, given: Shape) -> int | Callable[..., Sequence[int]]:
        if not callable(given):
            return self._position(given)
        if unknown := signature_of(given).attributes.keys() - self.signature.attributes.keys():
            raise TypeError(f"{min(unknown)!r} is not an attribute of {self.name}")
        return given


def _for_each(given: Any, count: int) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given] * count
