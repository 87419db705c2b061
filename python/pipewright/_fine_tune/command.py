"""Reads the flags, checks what can be checked at once, and starts the ranks."""

import argparse
import importlib.util
import math
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pipewright._config import config_from, settings_of
from pipewright._error import Error
from pipewright._fine_tune import data
from pipewright._world import World

_USAGE = "pipewright train [-n N] --model FOLDER_OR_HUB_NAME --data FILE [FLAGS]"
_DESCRIPTION = (
    "Starts N ranks, fine-tunes a causal language model of transformers on them with AdamW, and prints a sample of "
    "what it then writes."
)


def _at_least(least: float, kind: Callable[[str], Any] = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more, not {text}")
        return value

    return number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("pipewright train", _USAGE, _DESCRIPTION, allow_abbrev=False)

    def add(flag: str, value: str, kind: Any, default: Any, text: str, **more: Any) -> None:
        text += "" if default in (None, "") else f" (default: {default})"
        parser.add_argument(flag, metavar=value, type=kind, default=default, help=text, **more)

    add("-n", "N", _at_least(1), None, "number of ranks to start")
    add("--model", "NAME", str, None, "folder or hub name of the model and its tokenizer", required=True)
    add("--data", "FILE", Path, None, "UTF-8 text, or JSON Lines if it ends in .jsonl", required=True)
    add("--lora", "RANK", _at_least(1), None, "train a LoRA adapter, of rank 16 or RANK", nargs="?", const=16)
    parser.add_argument("--merge", action="store_true", help="save the model with the adapter merged into it")
    add("--output", "DIR", Path, None, "folder for the model, or the adapter, and the tokenizer")
    add("--config", "CONFIG", str, "", "config file, or the settings themselves (default: one pipeline)")
    add("--steps", "N", _at_least(1), 300, "number of optimizer steps")
    add("--warmup-steps", "N", _at_least(0), None, "number of steps in which the rate rises (default: a twentieth)")
    add("--batch-size", "N", _at_least(1), 16, "number of rows in a batch, over all replicas")
    add("--accumulate", "N", _at_least(1), 1, "number of batches in a step")
    add("--sequence-length", "N", _at_least(2), 128, "most tokens in a row")
    add("--learning-rate", "RATE", _at_least(0, float), None, "peak rate (default: 5e-5, or 2e-4 with --lora)")
    add("--seed", "N", _at_least(0), 0, "number that seeds the adapter, the batches and dropout")
    add("--eval-data", "FILE", Path, None, "file of held-out data to report the loss on")
    add("--eval-every", "N", _at_least(1), 100, "number of steps between evaluations")
    add("--checkpoint-dir", "DIR", Path, None, "folder to save checkpoints in, and to resume from")
    add("--checkpoint-every", "N", _at_least(1), 100, "number of steps between checkpoints")
    parser.add_argument("--checkpoint-in-background", action="store_true", help="train on while a copy is written")
    add("--prompt", "TEXT", str, None, "start of the sample (default: the start of the data)")
    return parser


def _check(args: argparse.Namespace, ranks: int) -> None:
    for library in ("transformers", *(["peft"] if args.lora else [])):
        if importlib.util.find_spec(library) is None:
            raise Error(f"this needs {library}. Install it with `pip install {library}`.")
    if args.merge and not (args.lora and args.output):
        raise Error("--merge saves a model with its adapter merged. Add --lora and --output, or leave it out.")
    settings_of(config_from(args.config), resolved_for_ranks=ranks)
    for file in filter(None, (args.data, args.eval_data)):
        if file.is_fifo():
            raise Error(f"{file} is a pipe, which only one rank could read. Name a file.")
        data.read(file)
    if args.output and Path(args.model).is_dir() and args.output.resolve() == Path(args.model).resolve():
        raise Error(f"--output is the folder of --model, whose weights would be lost. Name another than {args.output}.")
    try:
        for folder in filter(None, (args.output, args.checkpoint_dir)):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise Error(f"cannot write into {folder}: {error.strerror}. Name another folder.") from None


def _run(args: argparse.Namespace) -> None:
    world = World.join()
    if args.n not in (None, world.size()) and world.size() > 1:
        raise Error(f"-n is {args.n}, but a launcher has already started {world.size()} ranks. Leave -n out.")
    _check(args, args.n or world.size())

    from pipewright._fine_tune import training

    folder = training.find_model(args.model)
    if args.n in (None, world.size()):
        training.fine_tune(args, folder)
        return
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # The ranks have nothing left to download.
    launcher = os.environ["PIPEWRIGHT_COMMAND"]
    os.execv(launcher, [launcher, "launch", f"-n={args.n}", "--", sys.executable, *sys.orig_argv[1:]])


def main() -> None:
    args = _parser().parse_args()
    try:
        _run(args)
    except Error as error:
        if World.join().size() > 1:
            sys.tracebacklimit = 0
            raise
        sys.exit(f"pipewright: {error}")
