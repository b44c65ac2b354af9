"""`onnxfuse doctor`."""

import typer

from onnxfuse.errors import printable


def doctor() -> None:
    """Run one kernel on each provider, and say how to repair what does not work.

    Exits with 1 if something is broken. Having no GPU is not broken.
    """
    from onnxfuse.diagnosis import diagnose

    findings = list(diagnose())
    for finding in findings:
        typer.echo(f"{finding.state:<8}{finding.subject}: {printable(finding.detail)}")
    if any(finding.state == "broken" for finding in findings):
        raise typer.Exit(1)
