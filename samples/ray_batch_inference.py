"""Batch inference with Ray Data, on a Ray cluster that is running.

    pip install "ray[data]"
    ray start --head
    python samples/ray_batch_inference.py samples/residual_block.onnxtxt

The model is fused once, here. Its session travels by pickle, and each actor loads it for its own
machine. The data is random float32: rows for the inputs whose first axis is open, and one array
for each of the others.
"""

import argparse

import numpy as np
import onnxruntime as ort
import ray

import onnxfuse


class Predictor:
    """One actor's copy of the model."""

    def __init__(self, session: onnxfuse.InferenceSession, fixed: dict[str, np.ndarray]) -> None:
        self.session, self.fixed = session, fixed
        self.inputs = [value.name for value in session.get_inputs() if value.name not in fixed]
        self.outputs = [value.name for value in session.get_outputs()]

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        results = self.session.run(None, self.fixed | {name: batch[name] for name in self.inputs})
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
    shapes, fixed = {}, {}
    for value in session.get_inputs():
        sizes = [size if isinstance(size, int) else 8 for size in value.shape]
        if isinstance(value.shape[0], int):
            fixed[value.name] = np.random.default_rng(0).standard_normal(sizes, "f4")
        else:
            shapes[value.name] = sizes[1:]
    examples = ray.data.range(rows).map(random_row, fn_args=(shapes,))
    return examples.map_batches(
        Predictor,
        fn_constructor_args=(session, fixed),
        batch_size=8,
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_cpus=1,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Batch inference with Ray Data.")
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--actors", type=int, default=1)
    arguments = parser.parse_args()
    if not ray.is_initialized():
        ray.init(address="auto")
    results = predict(arguments.model, arguments.rows, arguments.actors).materialize()
    print(f"{results.count()} rows, through {results.min('kernels')} fused kernels")
