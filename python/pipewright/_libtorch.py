"""Loads PyTorch's libraries, and makes sure that they are the ones that the engine was built against."""

import re
from pathlib import Path

import torch

_built = Path(__file__).with_name("libtorch_version.txt").read_text().strip()
if re.findall(r"\d+", torch.__version__)[:3] != _built.split("."):
    raise ImportError(
        f"Pipewright was built against PyTorch {_built}, but PyTorch {torch.__version__} is installed. Install "
        "Pipewright again, with --no-cache-dir."
    )
