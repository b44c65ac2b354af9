"""`onnxfuse explain` and `onnxfuse patterns`."""

import enum
import json
from pathlib import Path
from typing import Annotated

import typer

from onnxfuse.commands.run_options import Json, Keep, Only, Plugin, Skip, split_names
from onnxfuse.errors import InputError, printable


class Language(enum.StrEnum):
    CUDA = "cuda"
    LLVM = "llvm"


def explain(
    model: Annotated[Path, typer.Argument(help="A model, fused or not.")],
    node: Annotated[
        str | None, typer.Argument(help="A node, a value or a region. By default, all.")
    ] = None,
    source: Annotated[
        Language | None, typer.Option(help="Print the kernel of NODE's region instead.")
    ] = None,
    only: Only = None,
    skip: Skip = None,
    keep: Keep = None,
    plugin: Plugin = None,
    as_json: Json = False,
) -> None:
    """Say why nodes are, or are not, fused on each provider."""
    if source and node is None:
        raise InputError("--source needs a node, a value or a region")
    from onnxfuse import plugins
    from onnxfuse.inspecting import explaining

    own = plugins.load(plugin or ())
    explanation = explaining.explain(
        model,
        node,
        only=split_names(only),
        skip=split_names(skip),
        keep=keep or (),
        patterns=own.patterns,
        custom_ops=own.custom_ops,
    )
    if source:
        typer.echo(explanation.source(source))
    else:
        typer.echo(json.dumps(explanation.to_dict(), indent=2) if as_json else explanation)


def patterns(as_json: Json = False) -> None:
    """List the patterns and stages that --only and --skip take."""
    from onnxfuse.optimizing.selection import descriptions

    described = descriptions()
    if as_json:
        typer.echo(json.dumps(described, indent=2))
        return
    for name, text in described.items():
        typer.echo(f"{name:<{max(map(len, described)) + 2}}{printable(text)}")
