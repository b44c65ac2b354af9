"""What a model's regions are compiled for."""

from dataclasses import dataclass, field

from onnxfuse.custom_ops.body import CPU, CUDA
from onnxfuse.custom_ops.cuda.gpus import Gpus
from onnxfuse.custom_ops.native.machine import Processor, this_processor


@dataclass(frozen=True)
class Target:
    """A processor, which also runs the host function, and perhaps GPUs."""

    gpus: Gpus | None = None
    processor: Processor = field(default_factory=this_processor)

    @property
    def provider(self) -> str:
        """The provider whose regions are registered."""
        return CUDA if self.gpus else CPU
