"""`onnxfuse diff`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from onnxfuse.commands.run_options import Json


def diff(
    a: Annotated[Path, typer.Argument(help="The model before.")],
    b: Annotated[Path, typer.Argument(help="The model after.")],
    as_json: Json = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a page that draws each region.")
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="List every node and region, however many there are.")
    ] = False,
) -> None:
    """Compare two models by structure. Exits with 0 if they are the same, and 1 if not."""
    from rich.console import Console

    from onnxfuse import collector, diffing
    from onnxfuse.errors import OutputError
    from onnxfuse.files import saving

    if html:
        saving.check_writable(html)
        if html.resolve() in (a.resolve(), b.resolve()):
            raise OutputError(f"{html}: is one of the models being compared")
    with collector.retired():
        result = diffing.diff(a, b)
    if html:
        saving.replace_file(html, result.to_html().encode())
    if as_json:
        typer.echo(json.dumps(result.to_dict(), indent=2))
    else:
        Console(soft_wrap=True).print(result.to_text(everything))
    raise typer.Exit(0 if result.same else 1)
