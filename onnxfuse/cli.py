"""The command line. Each command imports what it needs only when it runs."""

import sys
import warnings
from typing import Annotated

import typer

import onnxfuse
from onnxfuse import progress
from onnxfuse.commands import bench, compile, diff, doctor, explain, optimize, unfuse, verify
from onnxfuse.errors import OnnxFuseError, printable

app = typer.Typer(
    help="Fuse an ONNX model's small ops into fast kernels for ONNX Runtime.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    optimize.optimize,
    verify.verify,
    bench.bench,
    diff.diff,
    explain.explain,
    explain.patterns,
    unfuse.unfuse,
    compile.compile,
    doctor.doctor,
):
    app.command()(command)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        typer.echo(f"onnxfuse {onnxfuse.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    """Runs a command. A fault in the input is one line, and the exit status 2."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
    try:
        with progress.enabled():
            app(prog_name="onnxfuse")
    except OnnxFuseError as error:
        typer.echo(f"onnxfuse: {error}", err=True)
        sys.exit(2)
