"""List the commands."""

import ast
from pathlib import Path

COMMANDS = (
    "train_resunet",
    "reconstruct",
    "evaluate_resunet",
    "train_skyreconnet",
    "inpaint",
    "simulate",
    "figures",
    "benchmark",
)

if __name__ == "__main__":
    print("usage: python -m pipelines.COMMAND [--help]\n")
    for name in COMMANDS:
        source = Path(__file__).with_name(f"{name}.py").read_text(encoding="utf-8")
        print(f"  {name:<19}{str(ast.get_docstring(ast.parse(source))).splitlines()[0]}")
