"""The package's exceptions. Each message is one line that names the file and the cause."""

__all__ = ["InputError", "ModelError", "OnnxFuseError", "OutputError", "ProviderError"]


class OnnxFuseError(Exception):
    """The base of every error that onnxfuse raises on purpose."""

    def __str__(self) -> str:
        # Messages quote models and other libraries, whose text may hold line breaks and escapes.
        line = " ".join(part.strip() for part in super().__str__().splitlines())
        return printable(line)


class ModelError(OnnxFuseError):
    """A model, or its weights, cannot be read or run."""


class InputError(OnnxFuseError):
    """The inputs, shapes or options given do not fit the model."""


class OutputError(OnnxFuseError):
    """A result cannot be written."""


class ProviderError(OnnxFuseError):
    """The execution provider asked for cannot work on this machine."""


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a terminal does not obey them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
