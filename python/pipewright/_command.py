"""The `pipewright` command, which is a program inside the package."""

import os
import sys
from pathlib import Path

from pipewright import _libtorch


def main() -> None:
    os.environ.setdefault("PIPEWRIGHT_PYTHON", sys.executable)  # `plan --model` comes back to this package
    _libtorch.show_to_programs()
    os.execv(Path(__file__).parent / "bin/pipewright", sys.argv)
