"""Links object files into a shared library, through a C compiler."""

import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

_C_LIBRARY = ("libc.so.6", "libm.so.6", "libdl.so.2")


class LinkError(RuntimeError):
    """The C compiler is missing, or failed."""


def link(objects: Iterable[bytes], export: str, compiler: str) -> bytes:
    """A shared library that shows one symbol, and needs only the C library."""
    with tempfile.TemporaryDirectory(prefix="onnxfuse-") as name:
        folder = Path(name)

        def write(name: str, content: bytes) -> str:
            (folder / name).write_bytes(content)
            return str(folder / name)

        def run(output: str, *arguments: str) -> str:
            _run(compiler, ["-shared", *arguments], folder / output)
            return str(folder / output)

        inputs = [write(f"{number}.o", code) for number, code in enumerate(objects)]
        if sys.platform == "darwin":
            flags = [f"-Wl,-exported_symbol,_{export}"]
        elif sys.platform == "win32":
            flags = [write("exports.def", f"EXPORTS\n{export}\n".encode())]
        else:
            # Linking against this machine's glibc would demand its versions of each function.
            # Empty libraries of the same names leave the choice to the machine that loads ours.
            nothing = write("nothing.s", b"")
            stand_ins = [run(n, "-nostdlib", nothing, f"-Wl,-soname,{n}") for n in _C_LIBRARY]
            script = write("exports.map", f"{{ global: {export}; local: *; }};".encode())
            flags = ["-nostdlib", "-Wl,-z,now,-z,relro,--no-as-needed", *stand_ins]
            flags += ["-Xlinker", f"--version-script={script}"]
        return Path(run("library.so", *inputs, *flags)).read_bytes()


def _run(compiler: str, arguments: list[str], output: Path) -> None:
    command = [compiler, *arguments, "-o", str(output)]
    try:
        done = subprocess.run(command, input="", capture_output=True, errors="replace")
    except OSError as error:
        raise LinkError(
            f"linking needs a C compiler, and {compiler!r} cannot be run ({error.strerror}); "
            "install gcc or clang, or name one with --cc"
        ) from error
    if done.returncode or not output.exists():
        raise LinkError(f"{compiler!r} could not link the library: {done.stderr[-500:].strip()}")
