"""The file format: a region as a model-local function, whose body is the original ops."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, helper, numpy_helper

from onnxfuse.custom_ops.body import (
    CPU,
    Attribute,
    Body,
    Call,
    Literal,
    Operand,
    Role,
    UnsupportedError,
)
from onnxfuse.custom_ops.dtypes import DType

FORMAT_VERSION = 1
"""Recorded as the version with which a model imports its functions' domain."""
DRAFT_DOMAIN = "ai.onnxfuse"
"""Stands for the domain until all functions are known. The real one adds their digest."""
INPUTS_KEY = "onnxfuse.inputs"
PROVIDERS_KEY = "onnxfuse.providers"
REPLACED_KEY = "onnxfuse.replaced"
WIDENED_KEY = "onnxfuse.widened"
BIAS_KEY = "onnxfuse.bias"
TRANSFORM_KEY = "onnxfuse.transform"
LARGEST_LITERAL = 1024
_MOST_VISITS = 1 << 14
"""Nodes and their operands, with each function counted as often as it is called."""
_MOST_NESTING = 4


def is_fused_domain(domain: str) -> bool:
    """Whether a domain holds functions of ours."""
    return domain.startswith(DRAFT_DOMAIN + ".")


def domain_for(functions: Iterable[FunctionProto]) -> str:
    """The domain that names these functions and no others.

    Loaders share one options object among models, where a name must mean one computation.
    """

    def outside(domain: str) -> str:
        return "ours" if domain == DRAFT_DOMAIN or is_fused_domain(domain) else domain

    def canonical(attribute: AttributeProto) -> object:
        if attribute.type == AttributeProto.TENSOR and not attribute.t.external_data:
            tensor = attribute.t
            return tensor.data_type, list(tensor.dims), numpy_helper.to_array(tensor).tobytes()
        value = helper.get_attribute_value(attribute)
        return value if isinstance(value, int | float | bytes) else attribute.SerializeToString()

    content = [
        (
            function.name,
            list(function.input),
            list(function.output),
            sorted((outside(entry.domain), entry.version) for entry in function.opset_import),
            sorted(
                pair for pair in metadata_of(function).items() if pair[0].startswith("onnxfuse.")
            ),
            [
                (
                    *(outside(node.domain), node.op_type, list(node.input), list(node.output)),
                    *sorted((a.name, repr(canonical(a))) for a in node.attribute),
                )
                for node in function.node
            ],
        )
        for function in sorted(functions, key=lambda function: function.name)
    ]
    return f"{DRAFT_DOMAIN}.{hashlib.sha256(ascii(content).encode()).hexdigest()[:16]}"


def metadata_of(function: FunctionProto) -> dict[str, str]:
    """A function's metadata."""
    return {entry.key: entry.value for entry in function.metadata_props}


def providers_of(function: FunctionProto) -> list[str]:
    """The providers on which a function's kernel pays."""
    return metadata_of(function).get(PROVIDERS_KEY, "").split()


def literal_of(array: np.ndarray[Any, Any]) -> Literal:
    """A small array as a constant of a body."""
    if array.dtype.name not in DType.__members__ or array.size > LARGEST_LITERAL:
        raise UnsupportedError(
            f"a constant of type {array.dtype.name} and shape {array.shape} is not supported"
        )
    dtype = DType[array.dtype.name]
    return Literal(dtype, array.shape, tuple(array.astype(dtype.widened.name).ravel().tolist()))


def write_function(
    name: str, body: Body, providers: Collection[str], versions: Mapping[str, int] | None = None
) -> FunctionProto:
    """A body as a function in the draft domain. `versions` are those of other domains, if not 1."""
    count = len(body.inputs) + sum(call.outputs for call in body.calls)
    names = [f"x{n}" if n < len(body.inputs) else f"t{n - len(body.inputs)}" for n in range(count)]
    for position, number in enumerate(body.outputs):
        names[number] = f"y{position}"
    nodes, made = [], len(body.inputs)
    for call in body.calls:
        inputs = ["" if number is None else names[number] for number in call.inputs]
        node = helper.make_node(
            call.op_type, inputs, names[made : made + call.outputs], domain=call.domain
        )
        node.attribute.extend(_write_attribute(key, value) for key, value in call.attributes)
        nodes.append(node)
        made += call.outputs
    domains = sorted({call.domain for call in body.calls} - {""})
    imports = [("", body.opset)] + [(domain, (versions or {}).get(domain, 1)) for domain in domains]
    function = helper.make_function(
        DRAFT_DOMAIN,
        name,
        names[: len(body.inputs)],
        [names[number] for number in body.outputs],
        nodes,
        [helper.make_opsetid(*entry) for entry in imports],
    )
    operands = (o.dtype.name + ("" if o.role is Role.TENSOR else f":{o.role}") for o in body.inputs)
    function.metadata_props.add(key=INPUTS_KEY, value=" ".join(operands))
    function.metadata_props.add(key=PROVIDERS_KEY, value=" ".join(sorted(providers)))
    if body.is_widened:
        function.metadata_props.add(key=WIDENED_KEY, value=CPU)
    return function


def _write_attribute(name: str, value: Attribute) -> AttributeProto:
    if isinstance(value, Literal):
        array = np.array(value.items, helper.tensor_dtype_to_np_dtype(value.dtype))
        return helper.make_attribute(name, numpy_helper.from_array(array.reshape(value.shape)))
    return helper.make_attribute(
        name, value, attr_type=AttributeProto.INTS if value == () else None
    )


def read_body(function: FunctionProto, functions: Iterable[FunctionProto] = ()) -> Body:
    """A function's body, with those of its domain's `functions` that it calls written out."""
    callable_ = {
        (other.domain, other.name): other for other in functions if other.domain == function.domain
    }
    calls: list[Call] = []
    made, visited = len(function.input), 0

    def write_out(current: FunctionProto, arguments: Sequence[int | None], depth: int) -> list[int]:
        nonlocal made, visited
        if depth > _MOST_NESTING or _opset_of(current) != _opset_of(function):
            raise UnsupportedError("its functions are nested wrongly")
        values = dict(zip(current.input, arguments, strict=True))
        for node in current.node:
            inputs = tuple(values[name] if name else None for name in node.input)
            if (inner := callable_.get((node.domain, node.op_type))) is not None:
                outputs: Sequence[int] = write_out(inner, inputs, depth + 1)
            else:
                attributes = tuple(sorted((a.name, _read_attribute(a)) for a in node.attribute))
                domain = "" if node.domain == "ai.onnx" else node.domain
                calls.append(Call(node.op_type, inputs, attributes, len(node.output), domain))
                outputs = range(made, made := made + len(node.output))
            values.update(zip(node.output, outputs, strict=True))
            visited += 1 + len(inputs) + len(outputs)
            if visited > _MOST_VISITS or not outputs:
                raise UnsupportedError("its body is too large")
        return [int(values[name]) for name in current.output]  # type: ignore[arg-type]

    try:
        described = [word.partition(":") for word in metadata_of(function)[INPUTS_KEY].split()]
        inputs = tuple(
            Operand(DType[dtype], Role(role or Role.TENSOR)) for dtype, _, role in described
        )
        outputs = write_out(function, range(len(inputs)), 0)
        is_widened = metadata_of(function).get(WIDENED_KEY) == CPU
        return Body(inputs, tuple(calls), tuple(outputs), _opset_of(function), is_widened)
    except (KeyError, ValueError, TypeError) as error:
        raise UnsupportedError("its function is malformed") from error


def _opset_of(function: FunctionProto) -> int:
    return int({entry.domain: entry.version for entry in function.opset_import}[""])


def _read_attribute(attribute: AttributeProto) -> Attribute:
    if attribute.ref_attr_name or attribute.t.data_location == onnx.TensorProto.EXTERNAL:
        raise UnsupportedError("an attribute's value is not in the function")
    value = helper.get_attribute_value(attribute)
    match attribute.type:
        case AttributeProto.INT | AttributeProto.FLOAT:
            return value  # type: ignore[no-any-return]
        case AttributeProto.INTS | AttributeProto.FLOATS:
            return tuple(value)
        case AttributeProto.STRING:
            return str(value.decode())
        case AttributeProto.TENSOR:
            return literal_of(numpy_helper.to_array(value))
    raise UnsupportedError(f"the attribute {attribute.name!r} is of a kind that no kernel takes")
