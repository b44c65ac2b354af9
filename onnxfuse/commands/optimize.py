"""`onnxfuse optimize`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from onnxfuse import collector
from onnxfuse.commands.run_options import Json, Keep, Only, Plugin, Skip, parse_shapes, split_names
from onnxfuse.errors import printable


@collector.retired()
def optimize(
    model: Annotated[Path, typer.Argument(help="The model to fuse.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="By default, MODEL with .fused.onnx for its ending."),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=1,128", help="Fix an input's shape. May be repeated."),
    ] = None,
    only: Only = None,
    skip: Skip = None,
    keep: Keep = None,
    plugin: Plugin = None,
    ort_ops: Annotated[
        bool,
        typer.Option(
            "--ort-ops", help="Save attention as ONNX Runtime's own op, for other loaders."
        ),
    ] = False,
    check: Annotated[bool, typer.Option(help="Run each kernel against its original ops.")] = True,
    as_json: Json = False,
) -> None:
    """Fuse a model, and check each new kernel."""
    shapes = parse_shapes(shape)
    from onnxfuse import plugins
    from onnxfuse.files import saving
    from onnxfuse.optimizing import pipeline

    own = plugins.load(plugin or ())
    destination = output or model.parent / f"{model.stem}.fused.onnx"
    if model.is_file():  # otherwise the model's own fault is the one to name
        saving.check_writable(destination)
    result = pipeline.optimize(
        model,
        shapes=shapes,
        only=split_names(only),
        skip=split_names(skip),
        keep=keep or (),
        patterns=own.patterns,
        custom_ops=own.custom_ops,
        ort_ops=ort_ops,
        check=check,
    )
    result.save(destination)
    needs_ops = any(op.domain in result.model.opset_imports for op in own.custom_ops)
    ops = ", custom_ops=[...]" if needs_ops else ""
    run = f"session = onnxfuse.InferenceSession({str(destination)!r}{ops})"
    if as_json:
        typer.echo(
            json.dumps({"output": str(destination), "run": run} | result.report.to_dict(), indent=2)
        )
    else:
        typer.echo(f"{result.report}\n\nSaved {printable(str(destination))}. To run it:")
        typer.echo(f"  import onnxfuse; {run}")
