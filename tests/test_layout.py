"""The three packages import in one direction."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [("custom_ops", ["custom_ops"]), ("patterns", ["patterns", "custom_ops"])],
)
def test_a_package_imports_only_those_below_it(folder, allowed):
    ours = [
        (str(path.relative_to(ROOT)), name)
        for path in (ROOT / folder).rglob("*.py")
        for name in imports_of(path)
        if name.partition(".")[0] == "onnxfuse"
    ]
    prefixes = tuple(f"onnxfuse.{package}." for package in allowed)

    assert ours
    assert [(path, name) for path, name in ours if not f"{name}.".startswith(prefixes)] == []
