"""Opens the nodes of users' own ops to the optimizer.

A formula's nodes become standard ops, so the saved model needs no code of the user's. A Python op's
nodes stay, and get their outputs' types, without which nothing after them could be fused.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from onnxfuse.custom_ops.body import Body, UnsupportedError
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.functions import write_function
from onnxfuse.custom_ops.python_ops import PythonOp
from onnxfuse.custom_ops.spelling import Formula, spell
from onnxfuse.errors import InputError
from onnxfuse.files import weights
from onnxfuse.patterns.editing import Editor, Names, graphs_within
from onnxfuse.patterns.facts.info import Info, Site
from onnxfuse.patterns.facts.walk import SHAPED_LIKE, Scope, Walk
from onnxfuse.patterns.matcher import NamedPattern, Pattern
from onnxfuse.runtime.providers import CPU
from onnxfuse.runtime.registration import checked_ops

type OwnOp = PythonOp | Formula


def python_ops(ops: Iterable[OwnOp]) -> tuple[PythonOp, ...]:
    """Those of `ops` that a model still needs after `apply`."""
    return checked_ops([op for op in ops if not isinstance(op, Formula)])


def apply(model: ir.Model, ops: Sequence[OwnOp]) -> dict[ir.Node, NamedPattern]:
    """Changes `model`. Returns the nodes that formulas became. Those of one node share a name.

    Raises:
        InputError: A formula does not fit one of its nodes.
    """
    by_name: dict[tuple[str, str], OwnOp] = {(op.domain, op.name): op for op in python_ops(ops)}
    for op in ops:
        if by_name.setdefault((op.domain, op.name), op) is not op:
            raise InputError(f"two different custom ops are named {op.domain}::{op.name}")
    nodes = weights.nodes(model) if ops else ()
    own = {node: by_name[key] for node in nodes if (key := (node.domain, node.op_type)) in by_name}
    if not own:
        return {}
    roots = [model.graph, *(function.graph for function in model.functions.values())]
    for root in roots:
        root.sort()
    walk = _TypingWalk(model, own)
    walk.run()
    made: dict[ir.Node, NamedPattern] = {}
    for root in roots:
        names = Names(root)
        for node in [node for graph in graphs_within(root) for node in graph if node in own]:
            op, meanings = own[node], walk.meanings.get(node, set())
            if isinstance(op, Formula) and (meanings or root is model.graph):
                if not meanings:
                    raise _misfit(node, "its domain is not imported, or its inputs have no types")
                if len(meanings) > 1:
                    raise _misfit(node, "its function is called with different types or attributes")
                root.opset_imports.setdefault("", walk.opset)
                word = re.sub("[^A-Za-z0-9]", "", op.name) or "Formula"
                named = NamedPattern(word, "", (), Pattern(), None, Pattern)
                made |= dict.fromkeys(_write_out(node, meanings.pop(), names), named)
            elif len(meanings) > 1:
                for value in node.outputs:
                    value.type = None
    for root in roots:
        used = {node.domain for graph in graphs_within(root) for node in graph}
        used |= {function.domain for function in model.functions.values() if root is model.graph}
        for domain in {op.domain for op in ops} - used:
            root.opset_imports.pop(domain, None)
    return made


class _TypingWalk(Walk):
    """An inference that declares the output types of users' nodes as it reaches them."""

    def __init__(self, model: ir.Model, own: dict[ir.Node, OwnOp]) -> None:
        super().__init__(model, trust_names=False)
        self.own, self.opset = own, model.opset_imports.get("", 18)
        self.meanings: dict[ir.Node, set[Any]] = {}
        """A node's bodies or output types. Inside a function, each call may bring another."""

    def _node(self, site: Site, scope: Scope) -> Any:
        node = site.node
        if (op := self.own.get(node)) is None:
            return super()._node(site, scope)
        meaning: object
        types: Sequence[Any]
        if isinstance(op, Formula):
            if node.op_identifier() in self.model.functions:
                raise _misfit(node, "the model defines that op itself")
            meaning, dtype = _spelled(op, site, scope.opsets.get("", self.opset))
            types = [ir.DataType(dtype)]
        else:
            meaning = types = tuple(_output_type(kind, site) for kind in op.types)
            for value, shape in zip(node.outputs, op.shapes, strict=False):
                if isinstance(shape, int):
                    value.meta[SHAPED_LIKE] = shape
        self.meanings.setdefault(node, set()).add(meaning)
        for value, declared in zip(node.outputs, types, strict=False):
            if declared is not None:
                value.type = ir.TensorType(declared)
        return [Info(value.dtype) for value in node.outputs], None


def _output_type(kind: int | np.dtype[Any], site: Site) -> ir.DataType | None:
    if isinstance(kind, np.dtype):
        return ir.DataType.from_numpy(kind)
    return site.input(kind).dtype if site.has(kind) else None


def _misfit(node: ir.Node, problem: object) -> InputError:
    return InputError(f"the formula {node.op_type} does not fit the node {node.name!r}: {problem}")


def _spelled(formula: Formula, site: Site, opset: int) -> tuple[Body, DType]:
    node = site.node
    if len(node.outputs) != 1:
        raise _misfit(node, "a formula has one output")
    for info, value in zip(site.inputs, node.inputs, strict=True):
        if info and value and info.dtype not in set(map(int, DType)):
            raise _misfit(node, f"the type of {value.name!r} is unknown, or has no kernels")
    types = [DType(info.dtype) if info and info.dtype else None for info in site.inputs]
    attributes = {name: attribute.value for name, attribute in site.attributes.items()}
    try:
        body, dtype = spell(formula.op, types, attributes, opset)
    except UnsupportedError as error:
        raise _misfit(node, error) from error
    if problem := _plain_problem(body):
        raise _misfit(node, f"ONNX Runtime could not run it as ops of opset {opset}: {problem}")
    return body, dtype


@functools.lru_cache(maxsize=256)
def _plain_problem(body: Body) -> str | None:
    """Why ONNX Runtime cannot load a body, which lacks some ops for some types and opsets."""
    function, helper = write_function("formula", body, ()), onnx.helper
    inputs = [
        helper.make_tensor_value_info(name, operand.dtype, None)
        for name, operand in zip(function.input, body.inputs, strict=True)
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in function.output]
    graph = helper.make_graph(function.node, function.name, inputs, outputs)
    model = helper.make_model(graph, ir_version=10, opset_imports=function.opset_import)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        ort.InferenceSession(model.SerializeToString(), options, [CPU], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions have no common base.
        return str(error).rpartition(" : ")[2]
    return None


def _write_out(node: ir.Node, body: Body, names: Names) -> list[ir.Node]:
    """Puts a body's nodes before `node`, which itself becomes the last of them."""
    function = write_function(node.op_type, body, ())
    given = [value for value in node.inputs if value is not None]
    values = dict(zip(function.input, given, strict=True))
    stem, made = node.name or node.op_type, []
    for proto in function.node:
        inputs = [values[name] for name in proto.input]
        attributes = {a.name: ir.serde.deserialize_attribute(a) for a in proto.attribute}
        if list(proto.output) == list(function.output):
            node.domain, node.overload, node.version = "", "", None
            Editor.rewrite(node, proto.op_type, inputs, attributes)
        else:
            name = names.fresh(f"{stem}/{proto.op_type}")
            output = values[proto.output[0]] = ir.Value(name=names.fresh(f"{name}_output"))
            made.append(ir.node(proto.op_type, inputs, attributes, outputs=[output], name=name))
    node.prepend(made)
    return [*made, node]
