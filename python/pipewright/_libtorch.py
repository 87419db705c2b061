"""Loads PyTorch's libraries, and makes sure that they are the ones that the engine was built against."""

import json
import os
import re
from pathlib import Path

import torch

_PACKAGE = Path(__file__).parent
# Only a wheel from `make wheel` has this record of its PyTorch. Any other build was made where it runs.
_RECORD = _PACKAGE / "wheel.json"
_wheel = json.loads(_RECORD.read_text()) if _RECORD.exists() else None


def show_to_programs() -> None:
    """Lets the programs that this process starts find a PyTorch that is not beside the wheel, where they look."""
    site = Path(torch.__file__).parents[1]
    if _wheel and not site.samefile(_PACKAGE.parent):
        folders = [str(site / folder) for folder in _wheel["folders"]]
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")]))


def _check() -> None:
    built = (_PACKAGE / "libtorch_version.txt").read_text().strip()
    fits = re.findall(r"\d+", torch.__version__)[:3] == built.split(".")
    remedy = "Install Pipewright again, with --no-cache-dir."
    if _wheel:
        built = _wheel["version"]
        fits &= _wheel["cuda"] in (None, (torch.version.cuda or "").split(".")[0])
        remedy = (
            f"Run `pip uninstall torch && pip install {_wheel['requirement']}`. To keep your PyTorch, build Pipewright "
            "against it instead, as docs/install.md describes."
        )
    if not fits:
        raise ImportError(
            f"Pipewright was built against PyTorch {built}, but PyTorch {torch.__version__} is installed. {remedy}"
        )


_check()
