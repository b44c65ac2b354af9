"""The options shared by the commands that run models."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from onnxfuse.errors import InputError


class ProviderName(enum.StrEnum):
    CPU = "cpu"
    CUDA = "cuda"


Provider = Annotated[
    ProviderName | None, typer.Option(help="Where to run. By default, CUDA where it works.")
]
Inputs = Annotated[
    Path | None,
    typer.Option(metavar="FILE.npz", help="Arrays by input name. By default they are generated."),
]
Shape = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=1,128",
        help="The shape of a generated input, or the size of a named dimension. May be repeated.",
    ),
]
Plugin = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="FILE.py",
        help="Run this file, and use its ops, formulas and patterns. May be repeated.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def parse_shapes(options: list[str] | None) -> dict[str, list[int]]:
    shapes = {}
    for option in options or ():
        name, _, text = option.rpartition("=")
        sizes = [size.strip() for size in text.replace("x", ",").split(",")] if text else []
        if not name or not all(size.isdecimal() for size in sizes):
            raise InputError(f"--shape takes NAME=SIZES, such as input_ids=1,128, not {option!r}")
        shapes[name] = list(map(int, sizes))
    return shapes


Only = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Use only these, of what `onnxfuse patterns` lists."),
]
Skip = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Leave these out.")]
Keep = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Keep a node or value visible.")
]


def split_names(options: list[str] | None) -> list[str]:
    return [name.strip() for option in options or () for name in option.split(",")]
