"""`onnxfuse verify`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from onnxfuse.commands.run_options import Inputs, Json, Plugin, Provider, Shape, parse_shapes


def verify(
    a: Annotated[Path, typer.Argument(help="The original model.")],
    b: Annotated[Path, typer.Argument(help="The model to check against it.")],
    inputs: Inputs = None,
    shape: Shape = None,
    provider: Provider = None,
    plugin: Plugin = None,
    as_json: Json = False,
) -> None:
    """Check that two models compute the same thing. Exits with 1 if they do not."""
    shapes = parse_shapes(shape)
    from onnxfuse import plugins
    from onnxfuse.measuring import verification

    result = verification.verify(
        a,
        b,
        inputs=inputs,
        shapes=shapes,
        provider=provider and provider.value,
        custom_ops=plugins.load(plugin or ()).custom_ops,
    )
    typer.echo(json.dumps(result.to_dict(), indent=2) if as_json else result)
    if not result.ok:
        raise typer.Exit(1)
