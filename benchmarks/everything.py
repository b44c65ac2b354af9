"""Runs every benchmark with the peers that are installed, and prints one Markdown page.

Models are as `models.py` takes them; `export_models.py` makes some.
"""

import subprocess
import sys
from pathlib import Path

from harness import arguments, chosen_providers


def main() -> None:
    """Each benchmark gets a process of its own, so that none inherits another's memory."""
    parser = arguments(__doc__)
    parser.add_argument("models", nargs="*", help="default: the samples")
    given = parser.parse_args()
    provider = "cuda" if len(chosen_providers(given.provider)) > 1 else "cpu"
    shared = [
        "--provider",
        provider,
        "--threads",
        str(given.threads),
        "--seconds",
        str(given.seconds),
    ]
    for title, script, options in (
        ("Single regions", "regions", [*shared, "--peers"]),
        ("Shapes that never repeat", "new_shapes", shared),
        ("Products on the CPU", "products", shared),
        ("Whole models", "models", [*shared, "--peers", *given.models]),
        ("Their regions", "model_regions", [*shared, *given.models]),
        ("Nodes left", "nodes", ["--peers", *given.models]),
        ("Start-up", "start_up", [*shared, *given.models]),
        ("Very large models", "large_models", []),
        ("Arrays", "arrays", shared),
        ("Python ops", "python_ops", shared),
        ("A compiled library", "library", shared),
        ("diff", "diffs", []),
        ("The cost model", "costs", shared),
    ):
        print(f"\n## {title}\n", flush=True)
        subprocess.run(
            [sys.executable, Path(__file__).with_name(f"{script}.py"), *options], check=True
        )


if __name__ == "__main__":
    main()
