"""`onnxfuse compile`."""

from pathlib import Path
from typing import Annotated

import typer


def compile(
    model: Annotated[Path, typer.Argument(help="A fused model.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="LIBRARY", help="Such as libmodel.so.")
    ],
    cpu: Annotated[
        str,
        typer.Option(
            metavar="LEVELS",
            help="Instruction sets: x86-64, x86-64-v2, -v3, -v4, armv8-a or native. "
            "By default, all of this architecture's; the best is picked at load time.",
            show_default=False,
        ),
    ] = "",
    cuda: Annotated[
        str,
        typer.Option(metavar="sm_80,sm_90", help="GPUs to add kernels for.", show_default=False),
    ] = "",
    cc: Annotated[str, typer.Option(metavar="PROGRAM", help="The C compiler that links.")] = "cc",
) -> None:
    """Write a library that runs a fused model's kernels in C++, C#, Java or a server."""
    from onnxfuse.runtime import compiling

    typer.echo(compiling.compile(model, output, cpu=cpu, cuda=cuda, cc=cc))
