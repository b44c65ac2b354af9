"""The body of a fused function as a plain list of steps, with the functions it calls inlined."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxfuse.custom_ops.functions import is_fused_domain
from onnxfuse.errors import ModelError
from onnxfuse.patterns.editing import subgraphs

# Far above what the optimizer writes. A few nested functions can stand for millions of nodes.
MAX_STEPS = 10_000


@dataclass(frozen=True)
class Step:
    """One node of a body. Values are numbered: the inputs first, then each step's outputs."""

    node: ir.Node
    inputs: tuple[int | None, ...]
    outputs: range


@dataclass(frozen=True)
class FlatBody:
    """What a fused function computes, in the order of `onnxfuse.replaced`."""

    function: ir.Function
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    callees: tuple[ir.Function, ...]
    """The functions that it calls, directly or not."""

    @property
    def functions(self) -> list[ir.Function]:
        return [self.function, *self.callees]


class Bodies:
    """Flattens each of a model's fused functions once."""

    def __init__(self, functions: Mapping[ir.OperatorIdentifier, ir.Function]) -> None:
        self._functions = functions
        self._flat: dict[ir.OperatorIdentifier, FlatBody] = {}

    def called_by(self, call: ir.Node) -> FlatBody:
        """The body that a fused node runs. Raises `ModelError` if it is missing or damaged."""
        key = call.op_identifier()
        if key not in self._flat:
            if key not in self._functions:
                raise _damaged(call.op_type, "is missing from the model")
            self._flat[key] = self._flatten(self._functions[key])
        body = self._flat[key]
        if len(call.inputs) != len(body.function.inputs) or len(call.outputs) > len(body.outputs):
            raise _damaged(call.op_type, "is called with the wrong number of inputs or outputs")
        return body

    def _flatten(self, function: ir.Function) -> FlatBody:
        numbers = {value: number for number, value in enumerate(function.inputs)}
        steps: list[Step] = []
        callees: dict[ir.Function, None] = {}

        def number(value: ir.Value) -> int:
            if value not in numbers:
                raise _damaged(function.name, "reads a value that it does not compute")
            return numbers[value]

        def add(node: ir.Node, inputs: list[int | None]) -> range:
            start = steps[-1].outputs.stop if steps else len(function.inputs)
            steps.append(Step(node, tuple(inputs), range(start, start + len(node.outputs))))
            return steps[-1].outputs

        for node in function:
            if subgraphs(node) or any(a.is_ref() for a in node.attributes.values()):
                raise _damaged(function.name, "holds a subgraph or an attribute reference")
            inputs = [None if value is None else number(value) for value in node.inputs]
            if is_fused_domain(node.domain):
                inner = self.called_by(node)
                callees |= dict.fromkeys(inner.functions)
                for step in inner.steps:
                    inputs += add(
                        step.node, [None if i is None else inputs[i] for i in step.inputs]
                    )
                results = zip(node.outputs, (inputs[i] for i in inner.outputs), strict=False)
                numbers.update((value, i) for value, i in results if i is not None)
            else:
                numbers.update(zip(node.outputs, add(node, inputs), strict=True))
            if len(steps) > MAX_STEPS:
                raise _damaged(function.name, f"stands for more than {MAX_STEPS:,} nodes")
        return FlatBody(
            function, tuple(steps), tuple(map(number, function.outputs)), tuple(callees)
        )


def _damaged(name: str, fault: str) -> ModelError:
    return ModelError(f"the fused function {name!r} {fault}")
