"""The op table, the kernel IR, the CPU and CUDA back ends, and the bridge to ONNX Runtime."""
