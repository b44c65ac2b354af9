"""Replaces matches by calls of users' own ops, once an op has given what the match gives."""

import dataclasses
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from onnxfuse.custom_ops import table
from onnxfuse.custom_ops.body import CPU, CUDA, Operand, Role
from onnxfuse.custom_ops.dtypes import FLOATS, DType
from onnxfuse.custom_ops.python_ops import PythonOp
from onnxfuse.errors import printable
from onnxfuse.measuring import comparing, rounding
from onnxfuse.optimizing.reference import model_of, single_threaded
from onnxfuse.optimizing.report import Refusal, RegionReport, Report
from onnxfuse.optimizing.trials import Arrays, trials
from onnxfuse.patterns.editing import Editor, Names, editable_roots, graphs_within
from onnxfuse.patterns.facts import Facts
from onnxfuse.patterns.planning import Choices
from onnxfuse.patterns.replacements import Candidate, Replacement, candidates, replace
from onnxfuse.runtime import providers
from onnxfuse.runtime.registration import register_ops


def replace_matches(
    model: ir.Model, facts: Facts, choices: Choices, report: Report, check: bool
) -> Choices:
    """Applies the chosen patterns that call an op. Returns `choices` without them."""
    patterns = [
        p for p in choices.patterns if isinstance(p, Replacement) and p.name in choices.enabled
    ]
    counts, nodes = Counter[Replacement](), Counter[Replacement]()
    verdicts: dict[_Comparison, str | None] = {}
    warned = set()
    for root in editable_roots(model) if patterns else ():
        names = Names(root)
        for graph in list(graphs_within(root)):
            editor = Editor(model, root, graph, facts, names, choices.keep)
            for found in candidates(editor, patterns):
                problem = found.obstacle or (_problem(found, editor, verdicts) if check else None)
                if problem is None:
                    reason = f"a call of {found.pattern.op.name} takes its place"
                    report.refusals += _refusals(found.nodes, reason)
                    replace(editor, found)
                    counts[found.pattern] += 1
                    nodes[found.pattern] += len(found.nodes)
                    continue
                reason = f"it does not become {found.pattern.op.name}: {problem}"
                report.refusals += _refusals(found.nodes[-1:], reason)
                if (kind := (found.pattern, found.obstacle is None)) not in warned:
                    warned.add(kind)
                    where = f"{found.pattern.name} matches at {found.nodes[-1].outputs[0].name!r}"
                    warnings.warn(printable(f"{where}, but {reason}"), stacklevel=4)
    for pattern, count in counts.items():
        serves, size = tuple(sorted(pattern.op.functions)), nodes[pattern] // count
        row = RegionReport(
            pattern.op.name, pattern.name, (), serves, count, size, 0, is_checked=check
        )
        report.regions.append(row)
    others = [pattern for pattern in choices.patterns if not isinstance(pattern, Replacement)]
    return dataclasses.replace(choices, patterns=others)


def _refusals(nodes: Sequence[ir.Node], reason: str) -> list[Refusal]:
    return [Refusal.of(node, provider, reason) for node in nodes for provider in (CPU, CUDA)]


@dataclasses.dataclass(frozen=True)
class _Comparison:
    """A match and its call as two models, which take and give half precision as float32."""

    op: PythonOp
    original: bytes
    replaced: bytes
    shapes: tuple[tuple[int, ...] | None, ...]


def _problem(
    found: Candidate, editor: Editor, verdicts: dict[_Comparison, str | None]
) -> str | None:
    facts, op, result = editor.facts, found.pattern.op, found.nodes[-1].outputs[0]
    read = [v for node in found.nodes for v in node.inputs if v and v.producer() not in found.nodes]
    outside = list(dict.fromkeys(read))
    if not all(facts.dtype(value) in set(map(int, DType)) for value in (*outside, result)):
        return "it cannot be checked, since a type is unknown or has no test values"
    types = {value: DType(facts.dtype(value) or 0) for value in (*outside, result)}
    fed = [value for value in outside if facts.constant(value) is None]
    call = ir.serde.serialize_node(ir.node(op.name, [], found.attributes, domain=op.domain))
    originals = [(ir.serde.serialize_node(n), n.inputs, n.outputs) for n in found.nodes]
    imports = {op.domain: 1, **editor.root.opset_imports}
    models = (
        _model(nodes, types, fed, facts, imports)
        for nodes in (originals, [(call, found.inputs, [result])])
    )
    comparison = _Comparison(op, next(models), next(models), tuple(map(facts.example, fed)))
    if comparison not in verdicts:
        # What other ops make of NaN and Inf depends on their order of summing.
        extremes = all((node.domain, node.op_type) in table.ELEMENTWISE for node in found.nodes)
        halves = (comparing.tolerance(dtype.name) for dtype in types.values() if dtype in FLOATS)
        cases = _cases({value: types[value] for value in fed}, facts, extremes)
        verdicts[comparison] = _compare(comparison, cases, max(halves, default=0))
    return verdicts[comparison]


def _model(
    nodes: Sequence[tuple[onnx.NodeProto, Sequence[ir.Value | None], Sequence[ir.Value]]],
    types: Mapping[ir.Value, DType],
    fed: Sequence[ir.Value],
    facts: Facts,
    imports: Mapping[str, int],
) -> bytes:
    """`types` has the values that are read, and then the result. Names are by position."""
    names = {value: f"v{number}" for number, value in enumerate(types)}
    *outside, result = types
    make, protos = onnx.helper.make_node, []
    for value in outside:
        if (array := facts.constant(value)) is not None:
            protos.append(
                make("Constant", [], [names[value]], value=onnx.numpy_helper.from_array(array))
            )
        else:
            protos.append(make("Cast", [f"x{fed.index(value)}"], [names[value]], to=types[value]))
    for source, inputs, outputs in nodes:
        for value in outputs:
            names.setdefault(value, f"v{len(names)}" if value.name else "")
        sides = ([names[v] if v else "" for v in side] for side in (inputs, outputs))
        protos.append(make(source.op_type, next(sides), next(sides), domain=source.domain))
        protos[-1].attribute.extend(source.attribute)
    protos.append(make("Cast", [names[result]], ["y"], to=types[result].widened))
    given = {f"x{number}": int(types[value].widened) for number, value in enumerate(fed)}
    opsets = [onnx.helper.make_opsetid(*entry) for entry in imports.items()]
    model = model_of(protos, given, {"y": types[result].widened}, opsets)
    model.graph.value_info.append(
        onnx.helper.make_tensor_value_info(names[result], types[result], None)
    )
    return bytes(model.SerializeToString())


def _cases(types: Mapping[ir.Value, DType], facts: Facts, extremes: bool) -> Iterator[Arrays]:
    """Inputs of shapes that the model allows: an op may count on whatever its pattern asked for."""
    sources = [
        (value, Operand(dtype, Role.HOST if facts.is_shape_data(value) else Role.TENSOR))
        for value, dtype in types.items()
    ]
    tried = set()
    for cases in trials(sources, facts, extremes=extremes, most=math.inf):
        shapes = tuple(array.shape for array in cases[0])
        pairs = {
            pair
            for value, shape in zip(types, shapes, strict=True)
            for pair in zip(facts.shape(value) or (), shape, strict=False)
        }
        is_allowed = all(dim == size for dim, size in pairs if isinstance(dim, int))
        if is_allowed and len(dict(pairs)) == len(pairs) and shapes not in tried:
            tried.add(shapes)
            yield from cases


def _compare(comparison: _Comparison, cases: Iterator[Arrays], precision: float) -> str | None:
    op, options, sessions, was_tried = comparison.op, single_threaded(), {}, False
    places = [p for p in op.functions if p == CPU or providers.cuda_problem() is None]
    if not places:
        return "its op runs on CUDA alone, so it cannot be checked here"
    register_ops(options, [op])

    def run(model: bytes, place: str, arrays: Arrays) -> Arrays:
        if (model, place) not in sessions:
            chosen = providers.resolve(place)
            sessions[model, place] = ort.InferenceSession(
                model, options, chosen, enable_fallback=False
            )
        with np.errstate(all="ignore"):
            return list(
                sessions[model, place].run(None, {f"x{n}": x for n, x in enumerate(arrays)})
            )

    for arrays in cases:
        try:
            (expected,) = run(comparison.original, CPU, arrays)
        except Exception:  # ONNX Runtime's exceptions have no common base.
            continue
        was_tried |= expected.size > 0
        for place in places:
            try:
                (actual,) = run(comparison.replaced, place, arrays)
            except Exception as error:
                return f"on {place.upper()}, it fails: {str(error).strip().splitlines()[-1]}"
            if problem := rounding.judge(actual, expected, precision).problem:
                return f"on {place.upper()}, its result {problem}"
    return None if was_tried else "no inputs were found on which to check it"
