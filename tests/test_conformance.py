"""The onnx package's own test cases for every elementwise op, run through our kernels."""

import re
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from direct import body_of, run_directly
from onnx.backend.test.case.node import collect_testcases

from onnxfuse.custom_ops.body import UnsupportedError
from onnxfuse.custom_ops.dtypes import DType
from onnxfuse.custom_ops.lowering import lower
from onnxfuse.custom_ops.table import ELEMENTWISE

BATCH = 8
LEFT_TO_ONNX_RUNTIME = re.compile(
    r"test_(batchnorm_.*training_mode|(de)?quantizelinear_blocked.*|pow_types_int.*"
    r"|(div|mod)_(mixed_sign_)?u?int.*|mod_broadcast|bitcast_.*bool.*)"
)


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    inputs: list
    outputs: list

    @property
    def op(self):
        return ELEMENTWISE["", self.model.graph.node[0].op_type]

    @property
    def opset(self):
        return self.model.opset_import[0].version

    @property
    def is_flat(self):
        """Whether nothing is broadcast but single values, so that any length will do."""
        shape = self.outputs[0].shape
        read = [x for position, x in enumerate(self.inputs) if position not in self.op.type_only]
        return 0 not in shape and all(x.shape == shape or x.size == 1 for x in read)


def is_ours(model):
    values = (*model.graph.input, *model.graph.output)
    return (
        len(model.graph.node) == 1
        and (model.graph.node[0].domain, model.graph.node[0].op_type) in ELEMENTWISE
        and all(value.type.tensor_type.elem_type in set(DType) for value in values)
    )


@pytest.fixture(scope="module")
def cases():
    def arrays(values):
        is_proto = isinstance(values[0], onnx.TensorProto)
        return list(map(onnx.numpy_helper.to_array if is_proto else np.asarray, values))

    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases()
    return [
        Case(case.name, case.model, *map(arrays, case.data_sets[0]))
        for case in found
        if case.model and is_ours(case.model) and "_expanded" not in case.name
    ]


def side_by_side(batch):
    """One model that holds each case's node."""
    merged = onnx.helper.make_graph([], "merged", [], [])
    for case in batch:
        merged.MergeFrom(onnx.compose.add_prefix_graph(case.model.graph, case.name))
    opset = onnx.helper.make_opsetid("", max(case.opset for case in batch))
    return onnx.helper.make_model(merged, opset_imports=[opset])


def assert_conforms(case, actual, expected):
    assert actual.dtype == expected.dtype, case.name
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, case.name)
    else:
        # The standard's own tolerances, or one rounding of a half-precision type.
        rtol = 2**-7 if actual.dtype.name == "bfloat16" else 1e-3
        wide = (array.astype(np.float64) for array in (actual, expected))
        np.testing.assert_allclose(*wide, rtol=rtol, atol=1e-7, err_msg=case.name)


def test_the_standards_cases_pass(runner, cases):
    accepted = [case for case in cases if not LEFT_TO_ONNX_RUNTIME.fullmatch(case.name)]
    for case in (case for case in accepted if not case.is_flat):
        (actual,) = run_directly(runner, case.model, case.inputs, case.outputs[0].shape)
        assert_conforms(case, actual, case.outputs[0])

    # Compiling takes the time, so the others share kernels.
    flat = [case for case in accepted if case.is_flat]
    for start in range(0, len(flat), BATCH):
        batch = flat[start : start + BATCH]
        length = max(case.outputs[0].size for case in batch)
        inputs = [
            array if position in case.op.per_axis else np.resize(array, length)
            for case in batch
            for position, array in enumerate(case.inputs)
        ]
        outputs = run_directly(runner, side_by_side(batch), inputs)
        for case, actual in zip(batch, outputs, strict=True):
            assert_conforms(case, actual, np.resize(case.outputs[0], length))


def test_the_other_cases_are_refused(cases):
    refused = [case for case in cases if LEFT_TO_ONNX_RUNTIME.fullmatch(case.name)]
    assert refused
    for case in refused:
        with pytest.raises(UnsupportedError):
            lower(body_of(case.model))


def test_every_standard_op_has_a_case(cases):
    ours = {name for domain, name in ELEMENTWISE if not domain and onnx.defs.has(name)}
    assert {case.op.name for case in cases} == ours
