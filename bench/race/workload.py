"""What the race trains."""

import dataclasses
import json
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.race import RANKS

TRANSFORMERS_MODELS = ("llama", "llama_chat", "lora", "bert", "t5", "vit")
MAX_GRADIENT_NORM = 1.0  # only those models are clipped


@dataclasses.dataclass(frozen=True)
class Workload:
    model: str
    batch: int
    steps_per_turn: int
    options: dict[str, Any]
    learning_rate: float = 1e-4
    planner_microbatches: int = RANKS
    planner_cuts: Sequence[str] = ()
    device: str = "cpu"  # or "gpu"

    @property
    def from_transformers(self) -> bool:
        return self.model in TRANSFORMERS_MODELS

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def microbatch_counts(self) -> list[int]:
        """Those that give every rank work and cut the batch evenly, as the peer's pipeline requires."""
        return [count for count in range(RANKS, self.batch + 1) if self.batch % count == 0]


def load_workloads() -> dict[str, Workload]:
    entries = tomllib.loads(Path(__file__).with_name("workloads.toml").read_text())
    return {name: Workload(**entry) for name, entry in entries.items()}


def load_cpp_workloads() -> dict[str, Workload]:
    """Those whose model is one of `models/`."""
    return {name: workload for name, workload in load_workloads().items() if not workload.from_transformers}
