"""Run the commands and Python blocks of Markdown pages, from a folder outside the checkout."""

import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# The long commands run whole, but on few skies.
SHORTENED = {
    "train_resunet": "--stages 2 --epochs 1 --steps-per-epoch 4 --test-skies 12",
    "figures": "--count 4",
}


def examples(page: Path) -> list[list[str]]:
    found = []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "python":
            found.append(["-c", block])
        for line in block.replace("\\\n", "").splitlines():
            if match := re.search(r"python (-m pipelines\.?(\w*)[^#]*)", line):
                found.append(shlex.split(f"{match[1]} {SHORTENED.get(match[2], '')}"))
    return found


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copytree("data", Path(scratch, "data"), ignore=shutil.ignore_patterns("runs"))
            for arguments in examples(page):
                print(f"\n{page}: python", *arguments, flush=True)
                subprocess.run([sys.executable, *arguments], cwd=scratch, check=True)
