"""Draws images/speed.svg, the README's chart, from the tables of performance.md."""

import math
from html import escape
from pathlib import Path

HERE = Path(__file__).parent
# A label, and how its row in a table starts. The speed-up is the row's fourth cell.
ROWS = {
    "Add, Mish, Add": "Mish chain, float32 [8,256,56,56]",
    "Bias, residual, layer norm": "bias, residual, layer norm, float32 [1024,8,768]",
    "Rotary embedding": "rotary, float32",
    "RMS norm": "RMS norm, float32 [1024,8,768]",
    "Add, Relu, Add": "Relu chain, float32 [8,256,56,56]",
    "Scale, mask, softmax": "scale, mask, softmax, float32 [2,12,512,512]",
    "Kokoro": "kokoro",
    "ConvNeXt": "convnext",
    "SmolLM2, 18 tokens": "smollm | [2,9]",
    "SmolLM2, 128 tokens": "smollm | [1,128]",
    "MiniLM, 19 tokens": "minilm | [1,19]",
    "MiniLM, 1,024 tokens": "minilm | [8,128]",
    "ResNet-50": "resnet50",
}
SINGLE_REGIONS = 6
LEFT, DOUBLING, STEP, TOP = 200, 88, 24, 58


def chart() -> str:
    """Bars on a logarithmic axis that starts at ONNX Runtime's speed."""
    lines = (HERE / "performance.md").read_text("utf-8").splitlines()
    height = TOP + STEP * (len(ROWS) + 1) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {height}" width="720" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        '<text x="16" y="24" font-weight="600">Speed-up over ONNX Runtime, on two CPU cores: '
        '<tspan fill="#0969da">one region</tspan>, '
        '<tspan fill="#1a7f37">whole models</tspan></text>',
    ]
    for power in range(6):
        x = LEFT + DOUBLING * power
        parts.append(f'<path d="M{x} {TOP - 6}V{height - 12}" stroke="#d0d7de"/>')
        parts.append(f'<text x="{x}" y="{TOP - 11}" text-anchor="middle">{2**power}x</text>')
    for number, (label, start) in enumerate(ROWS.items()):
        ratio = float(next(line for line in lines if line.startswith(f"| {start}")).split("|")[4])
        is_model = number >= SINGLE_REGIONS
        y, width = TOP + STEP * number + 14 * is_model, max(DOUBLING * math.log2(ratio), 1)
        colour = "#1a7f37" if is_model else "#0969da"
        parts += [
            f'<text x="{LEFT - 10}" y="{y + 13}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{width:.0f}" height="17" fill="{colour}"/>',
            f'<text x="{LEFT + width + 6:.0f}" y="{y + 13}">{ratio:.2f}x</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (HERE / "images" / "speed.svg").write_text(chart(), "utf-8")
