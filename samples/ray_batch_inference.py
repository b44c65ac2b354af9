"""Batch inference with Ray Data, on a Ray cluster that is running.

    pip install "ray[data]"
    ray start --head
    python samples/ray_batch_inference.py samples/residual_block.onnx

The model is fused once, here. Its session travels by pickle, and each actor loads it for its own
machine. The rows are random, so every input must be float32 with the batch as its first axis.
"""

import argparse

import numpy as np
import onnxruntime as ort
import ray

import onnxfuse


class Predictor:
    """One actor's copy of the model."""

    def __init__(self, session: onnxfuse.InferenceSession) -> None:
        self.session = session
        self.inputs = [value.name for value in session.get_inputs()]
        self.outputs = [value.name for value in session.get_outputs()]

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        results = self.session.run(None, {name: batch[name] for name in self.inputs})
        kernels = np.full(len(batch["id"]), len(self.session.regions))
        return {
            "id": batch["id"],
            "kernels": kernels,
            **dict(zip(self.outputs, results, strict=True)),
        }


def random_row(row: dict[str, int], shapes: dict[str, list[int]]) -> dict[str, object]:
    """Stands for reading and decoding one example."""
    generator = np.random.default_rng(row["id"])
    return row | {name: generator.standard_normal(shape, "f4") for name, shape in shapes.items()}


def predict(model: str, rows: int, actors: int) -> ray.data.Dataset:
    """The model's outputs for `rows` random rows."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1  # as many as the CPUs that Ray reserves for an actor
    session = onnxfuse.InferenceSession(onnxfuse.optimize(model), options)
    shapes = {
        value.name: [size if isinstance(size, int) else 8 for size in value.shape[1:]]
        for value in session.get_inputs()
    }
    examples = ray.data.range(rows).map(random_row, fn_args=(shapes,))
    return examples.map_batches(
        Predictor,
        fn_constructor_args=(session,),
        batch_size=8,
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_cpus=1,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Batch inference with Ray Data.")
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--actors", type=int, default=1)
    arguments = parser.parse_args()
    if not ray.is_initialized():
        ray.init(address="auto")
    results = predict(arguments.model, arguments.rows, arguments.actors).materialize()
    print(f"{results.count()} rows, through {results.min('kernels')} fused kernels")
