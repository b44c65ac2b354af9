"""`optimize` as a pass for onnx-ir's pass managers."""

from typing import Any

import onnx_ir as ir

from onnxfuse.optimizing.pipeline import optimize
from onnxfuse.optimizing.report import Report


class FusePass(ir.passes.FunctionalPass):
    """Gives a fused copy of a model. It takes the keywords of `onnxfuse.optimize`.

    Put it last: passes that inline or rewrite functions undo the fusion.
    """

    def __init__(self, **options: Any) -> None:
        self.options = options
        self.report: Report | None = None
        """What its latest call did."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        """Fuses a copy, and says whether that differs from `model`."""
        result = optimize(model, **self.options)
        self.report = report = result.report
        shapes = [[value.shape for value in m.graph.inputs] for m in (model, result.model)]
        modified = (
            bool(report.regions or report.cleanup)
            or report.nodes_before != report.nodes_after
            or list(model.functions) != list(result.model.functions)
            or shapes[0] != shapes[1]
        )
        return ir.passes.PassResult(result.model, modified)
