"""`onnxfuse unfuse`."""

from pathlib import Path
from typing import Annotated

import typer


def unfuse(
    model: Annotated[Path, typer.Argument(help="A fused model.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the result.")],
) -> None:
    """Put back the nodes that fusion replaced, for tools that mishandle functions."""
    from onnxfuse import errors
    from onnxfuse.files import loading, saving
    from onnxfuse.inspecting import unfusing

    saving.check_writable(output)
    plain = loading.load(model)
    calls = unfusing.unfuse_in_place(plain, str(model))
    saving.save(plain, output)
    restored = sum(len(call.nodes) for call in calls)
    path = errors.printable(str(output))
    typer.echo(f"Wrote {path}. Fused nodes removed: {len(calls):,}. Nodes restored: {restored:,}.")
