"""Exports models of several kinds for `models.py`: `export_models.py FOLDER [NAME...]`.

Needs torch, transformers and onnxscript. The weights are random, which does not change the speed.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from torch import nn

Export = tuple[nn.Module, dict[str, torch.Tensor]]


class Call(nn.Module):
    """A model behind a function from tensors to tensors."""

    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.model, *inputs)


def encoder(config: Any, *shape: int) -> Export:
    """Any model of transformers' from one float tensor to its last hidden state."""
    model = hf.AutoModel.from_config(config)
    model = model.get_encoder() if config.is_encoder_decoder else model
    return Call(model, lambda m, x: m(x).last_hidden_state), {"x": torch.randn(shape)}


def conv(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    """Conv, BatchNorm, SiLU."""
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.SiLU())


class SplitStage(nn.Module):
    """A detector's stage: half of the channels go through residual units, and all are joined."""

    def __init__(self, width: int) -> None:
        super().__init__()
        half = width // 2
        self.first, self.last = conv(half, width, 3, 2), conv(4 * half, width)
        self.units = nn.ModuleList(
            nn.Sequential(conv(half, half, 3), conv(half, half, 3)) for _ in range(2)
        )

    def forward(self, x: torch.Tensor) -> Any:
        parts = list(self.first(x).chunk(2, 1))
        for unit in self.units:
            parts.append(parts[-1] + unit(parts[-1]))
        return self.last(torch.cat(parts, 1))


def detector() -> Export:
    """A small one-stage detector, with its boxes decoded."""

    def decode(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
        boxes, scores = model(x).flatten(2).split([4, 80], 1)
        return torch.cat([(boxes.sigmoid() * 2) ** 2 * 32, scores.sigmoid()], 1).transpose(1, 2)

    stages = [
        conv(3, 16, 3, 2),
        *(SplitStage(width) for width in (32, 64, 128, 256)),
        nn.Conv2d(256, 84, 1),
    ]
    return Call(nn.Sequential(*stages), decode), {"x": torch.randn(1, 3, 640, 640)}


def decoder(cached: int, key_heads: int) -> Export:
    """One step of a Llama with eight heads, after `cached` tokens."""
    layers = 8
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "vocab_size": 8000}
    config = hf.LlamaConfig(
        num_hidden_layers=layers, num_attention_heads=8, num_key_value_heads=key_heads, **sizes
    )

    def step(model: nn.Module, ids: torch.Tensor, mask: torch.Tensor, *past: torch.Tensor) -> Any:
        cache = hf.DynamicCache()
        for layer in range(layers):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(ids, attention_mask=mask, past_key_values=cache).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    inputs = {
        "input_ids": torch.tensor([[7]]),
        "attention_mask": torch.ones(1, cached + 1, dtype=torch.int64),
    }
    inputs |= {f"past_{n}": torch.randn(1, key_heads, cached, 64) for n in range(2 * layers)}
    return Call(hf.LlamaForCausalLM(config), step), inputs


SMALL = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
MODELS: dict[str, Callable[[], Export]] = {
    "detector": detector,
    "mobilenet": lambda: encoder(hf.MobileNetV2Config(initializer_range=0.2), 1, 3, 224, 224),
    "efficientnet": lambda: encoder(
        hf.EfficientNetConfig(
            width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, initializer_range=0.3
        ),
        1,
        3,
        224,
        224,
    ),
    "convnext": lambda: encoder(hf.ConvNextConfig(), 1, 3, 224, 224),
    "vit": lambda: encoder(hf.ViTConfig(**SMALL), 1, 3, 224, 224),
    "swin": lambda: encoder(hf.SwinConfig(attn_implementation="eager"), 1, 3, 224, 224),
    "whisper": lambda: encoder(hf.WhisperConfig(), 1, 80, 3000),
    "wav2vec2": lambda: encoder(hf.Wav2Vec2Config(num_hidden_layers=6, **SMALL), 1, 32000),
    "decoder": lambda: decoder(127, 4),
    "decoder_long": lambda: decoder(4095, 2),
}


def main(folder: str, *names: str) -> None:
    """Writes `model.onnx` and `inputs.npz` into a folder for each model."""
    for name in names or MODELS:
        torch.manual_seed(0)
        (module, inputs), target = MODELS[name](), Path(folder, name)
        target.mkdir(parents=True, exist_ok=True)
        settings = {"input_names": list(inputs), "external_data": False, "verbose": False}
        torch.onnx.export(module.eval(), tuple(inputs.values()), target / "model.onnx", **settings)
        np.savez(target / "inputs.npz", **{key: tensor.numpy() for key, tensor in inputs.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
