"""What can be proven about a model's values: types, symbolic shapes and small contents."""

from onnxfuse.patterns.facts.dims import Dim
from onnxfuse.patterns.facts.queries import Facts, infer

__all__ = ["Dim", "Facts", "infer"]
