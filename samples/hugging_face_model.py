"""Fuses an ONNX model from the Hugging Face Hub, by its name.

python samples/hugging_face_model.py    # needs huggingface_hub; downloads 90 MB
"""

from huggingface_hub import hf_hub_download

import onnxfuse

original = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

result = onnxfuse.optimize(original)
result.save("minilm.fused.onnx")
print(result.report)
print(onnxfuse.verify(original, "minilm.fused.onnx"))
