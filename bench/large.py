"""Trains GPT-2 with 774M parameters on eight ranks, and prints the peak resident memory of the fullest."""

import argparse
import resource
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.large", description=__doc__)
    parser.add_argument("--config", default="memory_limit=2GiB")
    config = parser.parse_args().config
    with tempfile.TemporaryDirectory() as folder:
        command = [str(ROOT / "build/default/bin/pipewright"), "train", "-n=8", "--model=gpt2-large"]
        command += [f"--data={ROOT / 'README.md'}", "--batch-size=8", "--sequence-length=64", "--learning-rate=1e-5"]
        command += [f"--config={config}", f"--checkpoint-dir={folder}"]
        # The second start resumes from the first one's checkpoint.
        for steps in (3, 4):
            subprocess.run([*command, f"--steps={steps}"], check=True)
    print(f"peak of the fullest rank: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    main()
