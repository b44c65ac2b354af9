"""`onnxfuse bench`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from onnxfuse.commands.run_options import Inputs, Json, Plugin, Provider, Shape, parse_shapes


def bench(
    a: Annotated[Path, typer.Argument(help="The baseline model.")],
    b: Annotated[
        Path | None, typer.Argument(help="The model to time against it. By default, A fused.")
    ] = None,
    inputs: Inputs = None,
    shape: Shape = None,
    provider: Provider = None,
    threads: Annotated[
        int | None, typer.Option(help="CPU threads. By default, one for each core.")
    ] = None,
    seconds: Annotated[float, typer.Option(help="How long to time for.")] = 3.0,
    plugin: Plugin = None,
    as_json: Json = False,
) -> None:
    """Time a model against its fused form, or against another model."""
    shapes = parse_shapes(shape)
    from onnxfuse import plugins
    from onnxfuse.measuring import benchmarking

    own = plugins.load(plugin or ())
    result = benchmarking.bench(
        a,
        b,
        inputs=inputs,
        shapes=shapes,
        provider=provider and provider.value,
        threads=threads,
        seconds=seconds,
        custom_ops=own.custom_ops,
        patterns=own.patterns,
    )
    typer.echo(json.dumps(result.to_dict(), indent=2) if as_json else result)
