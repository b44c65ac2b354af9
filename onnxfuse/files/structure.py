"""Checks that a ModelProto is a well-formed graph, before anything is built on it.

Unlike onnx.checker, these accept what ONNX Runtime accepts: unsorted nodes, unknown ops, missing
shapes. They read no op schema.
"""

import graphlib
import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence

import onnx
import onnx_ir as ir

from onnxfuse.errors import ModelError

# Protocol Buffers stops reading at 100 nested messages, and a subgraph takes three.
MAX_SUBGRAPH_DEPTH = 30
MAX_CALL_DEPTH = 64
# Forty functions that each call the next twice are a small file that no runtime can load.
MAX_INLINED_NODES = 20_000_000

_TYPES = {dtype.value: dtype for dtype in ir.DataType if dtype}

Body = onnx.GraphProto | onnx.FunctionProto


def check(model: onnx.ModelProto) -> bool:
    """Raise ModelError for a malformed model. Return whether its nodes are in running order."""
    if not model.HasField("graph"):
        raise ModelError("is not an ONNX model, or is truncated: it has no graph")
    if not model.opset_import:
        raise ModelError("is truncated or malformed: it imports no opset")
    if model.training_info:
        raise ModelError("holds training_info, which onnxfuse cannot keep; export it for inference")
    for owner in (model, *model.functions):
        _require_text(owner.domain, *(opset.domain for opset in owner.opset_import))
    roots: list[Body] = [model.graph, *model.functions]
    ordered = [_check_names(root, ChainMap(), 0) for root in roots]
    _check_calls(model)
    for tensor in tensors(model):
        _check_size(tensor)
    return all(ordered)


def bodies(*roots: Body) -> Iterator[Body]:
    """`roots` and every subgraph in them."""
    pending = list(roots)
    for body in pending:
        yield body
        pending += _held(_attributes(body))


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Each initializer and tensor attribute, in subgraphs and functions too."""
    pending: list[Body] = [model.graph, *model.functions]
    for body in pending:
        pending += _held(attributes := _attributes(body))
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
        else:
            attributes.extend(body.attribute_proto)
        for attribute in attributes:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors


def _attributes(body: Body) -> list[onnx.AttributeProto]:
    return [attribute for node in body.node for attribute in node.attribute]


def _held(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _describe(node: onnx.NodeProto) -> str:
    return f"node {node.name!r}" if node.name else f"a {node.op_type!r} node"


def _check_names(body: Body, outer: ChainMap[str, bool], depth: int) -> bool:
    """Each name has one source. A scope maps a name to whether its node has been passed."""
    if depth > MAX_SUBGRAPH_DEPTH:
        raise ModelError(f"nests subgraphs more than {MAX_SUBGRAPH_DEPTH} deep")
    local: dict[str, bool] = {}
    if isinstance(body, onnx.GraphProto):
        _declare([value.name for value in body.input], local, passed=True)
        local |= {tensor.name: True for tensor in body.initializer}
        local |= {tensor.values.name: True for tensor in body.sparse_initializer}
        outputs = [value.name for value in body.output]
        if depth and body.sparse_initializer:
            raise ModelError("has a sparse initializer in a subgraph, which onnxfuse cannot keep")
    else:
        _declare(body.input, local, passed=True)
        outputs = list(body.output)
    if "" in local:
        raise ModelError("is malformed: an input or initializer has no name")
    nodes = [(node, node.output[:]) for node in body.node]
    _declare([name for _, made in nodes for name in made if name], local, passed=False)

    scope, ordered = outer.new_child(local), True
    for node, made in nodes:
        for name in node.input[:]:
            if name and not local.get(name):
                if name not in scope:
                    raise ModelError(f"{_describe(node)} reads {name!r}, which nothing produces")
                ordered &= scope[name]
        if node.attribute:
            if not all(attribute.type for attribute in node.attribute):
                raise ModelError(f"{_describe(node)} has an attribute without a type")
            for subgraph in _held(node.attribute):
                ordered &= _check_names(subgraph, scope, depth + 1)
            _require_text(*(attribute.name for attribute in node.attribute))
        _require_text(node.name, node.op_type, node.domain)
        for name in made:
            local[name] = True
    for name in outputs:
        if not name or name not in local:
            raise ModelError(f"output {name!r} of graph {body.name!r} is not produced in it")
    return ordered


def _declare(names: Sequence[str], scope: dict[str, bool], *, passed: bool) -> None:
    _require_text(*names)
    for name in names:
        if name in scope:
            raise ModelError(f"value {name!r} is produced twice")
        scope[name] = passed


def _require_text(*names: str | bytes) -> None:
    for name in names:
        if isinstance(name, bytes):
            raise ModelError(f"is damaged: the name {name!r} is not UTF-8")


def _check_calls(model: onnx.ModelProto) -> None:
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    if len(functions) < len(model.functions):
        raise ModelError("defines a function twice")
    calls = {
        key: [(n.domain, n.op_type, n.overload) for body in bodies(function) for n in body.node]
        for key, function in functions.items()
    }
    try:
        order = list(graphlib.TopologicalSorter(calls).static_order())
    except graphlib.CycleError as error:
        raise ModelError(f"function {error.args[1][0][1]!r} is recursive") from None
    depth: dict[tuple[str, str, str], int] = {}
    size: dict[tuple[str, str, str], int] = {}
    for key in order:
        callees = calls.get(key, [])
        depth[key] = max((depth[callee] + 1 for callee in callees), default=0)
        size[key] = sum(size[callee] for callee in callees) or 1
        if depth[key] > MAX_CALL_DEPTH:
            raise ModelError(f"nests function calls more than {MAX_CALL_DEPTH} deep")
        if size[key] > MAX_INLINED_NODES:
            raise ModelError(f"function {key[1]!r} expands to over {MAX_INLINED_NODES:,} nodes")


def _check_size(tensor: onnx.TensorProto) -> None:
    if (dtype := _TYPES.get(tensor.data_type)) is None:
        raise ModelError(f"tensor {tensor.name!r} has the unknown type {tensor.data_type}")
    if min(tensor.dims, default=0) < 0:
        raise ModelError(f"tensor {tensor.name!r} has a negative dimension")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        for entry in tensor.external_data:
            _require_text(entry.value)
            if entry.key not in ("basepath", "checksum", "length", "location", "offset"):
                raise ModelError(
                    f"tensor {tensor.name!r} has the unknown external key {entry.key!r}"
                )
        return
    count = math.prod(tensor.dims)
    if dtype == ir.DataType.STRING:
        complete = len(tensor.string_data) == count
    else:
        try:
            data = tensor.raw_data or ir.serde.TensorProtoTensor(tensor).tobytes()
            complete = len(data) == (count * dtype.bitwidth + 7) // 8
        except AssertionError, ValueError:  # The data is in the field of another type.
            complete = False
    if not complete:
        raise ModelError(f"tensor {tensor.name!r} does not hold the {count:,} values of its shape")
