"""A block of your own as one named region, whose kernels onnxfuse writes.

python samples/own_pattern.py
onnxfuse optimize model.onnx --plugin samples/own_pattern.py
"""

import onnxfuse
from onnxfuse.extending import Op, one_of

Sigmoid, HardSigmoid = Op("Sigmoid"), Op("HardSigmoid")


@onnxfuse.pattern("Highway")
def highway(logits, transformed, carried):
    """gate * transformed + (1 - gate) * carried."""
    gate = one_of(Sigmoid, HardSigmoid)(logits)
    return gate * transformed + (1 - gate) * carried


MODEL = """
    <ir_version: 10, opset_import: ["": 18]>
    layer (float[N,256] x, float[256,256] u, float[256,256] w) => (float[N,256] y) {
        one = Constant<value_float=1.0>()
        logits = MatMul(x, u)
        transformed = MatMul(x, w)
        gate = Sigmoid(logits)
        rest = Sub(one, gate)
        kept = Mul(x, rest)
        changed = Mul(gate, transformed)
        y = Add(kept, changed)
    }
"""

if __name__ == "__main__":
    import onnx

    model = onnx.parser.parse_model(MODEL)
    result = onnxfuse.optimize(model, patterns=[highway])
    print(result.report)
    print(onnxfuse.verify(model, result.model))
