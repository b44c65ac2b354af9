"""A new activation in five lines, which then gets CPU and CUDA kernels and fuses like any other.

python samples/new_activation.py
onnxfuse optimize model.onnx --plugin samples/new_activation.py
"""

import onnxfuse
from onnxfuse.extending import function


@onnxfuse.formula("com.example", "Serf")
def serf(x, *, beta=1.0):
    return x * function("erf", function("softplus", beta * x))


MODEL = """
    <ir_version: 10, opset_import: ["": 18, "com.example": 1]>
    layer (float[N,256] x, float[256,256] weight, float[256] bias) => (float[N,256] y) {
        product = MatMul(x, weight)
        active = com.example.Serf<beta=1.5>(product)
        y = Add(active, bias)
    }
"""

if __name__ == "__main__":
    import onnx

    model = onnx.parser.parse_model(MODEL)
    result = onnxfuse.optimize(model, custom_ops=[serf])
    print(result.report)
    print(onnxfuse.verify(model, result.model, custom_ops=[serf]))
