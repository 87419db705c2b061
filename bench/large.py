"""Trains GPT-2 with 774M parameters under one layout after another, and prints the peak resident memory of each."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FIRST_STEPS = 3


def train(layout: str, steps: int, folder: str) -> float:
    """Trains up to that step from the folder's checkpoint, saves, and returns the fullest rank's peak in GiB."""
    ranks, _, config = layout.partition(":")
    command = [str(ROOT / "build/default/bin/pipewright"), "train", f"-n={ranks}", "--model=gpt2-large"]
    command += [f"--data={ROOT / 'README.md'}", "--batch-size=8", "--sequence-length=64", "--learning-rate=1e-5"]
    command += [f"--config={config or '{}'}", f"--checkpoint-dir={folder}", f"--steps={steps}"]
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
    if status != 0:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return usage.ru_maxrss / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.large", description=__doc__)
    parser.add_argument("--config", default="memory_limit=2GiB", help="run this twice on 8 ranks")
    parser.add_argument("layouts", nargs="*", metavar="RANKS:CONFIG", help="each resumes from the one before")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for steps, layout in enumerate(arguments.layouts or [f"8:{arguments.config}"] * 2, FIRST_STEPS):
            print(f"{layout}: the fullest rank peaked at {train(layout, steps, folder):.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
