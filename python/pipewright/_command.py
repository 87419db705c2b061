"""The `pipewright` command, which is a program inside the package."""

import os
import sys
from pathlib import Path


def main() -> None:
    os.environ.setdefault("PIPEWRIGHT_PYTHON", sys.executable)  # `plan --model` comes back to this package
    os.execv(Path(__file__).parent / "bin/pipewright", sys.argv)
