"""Who races on which workload."""

from collections.abc import Sequence
from typing import Any

from bench.race.contestant import CONTESTANTS, OURS, SHARDED, Entry
from bench.race.workload import Workload

BY_HAND_MODELS = ("llama_chat", "bert")


def applies(contestant: str, workload: Workload) -> bool:
    match contestant:
        case "pipelining":
            return not workload.from_transformers
        case "by_hand":
            return workload.model in BY_HAND_MODELS
        case "fsdp2" | "dtensor":
            return workload.model == "llama"
        case "python":
            return workload.from_transformers or workload.model == "gpt2"
    return True


def line_up(
    workload: Workload, named: Sequence[str] | None, configs: Sequence[dict[str, Any]] | None, linear: str | None
) -> list[Entry]:
    """The last three are the flags --contestants, --config and --linear."""
    only_if_named = ["python", *SHARDED] if workload.from_transformers else ["python", "compiled"]
    contestants = named or [contestant for contestant in CONTESTANTS if contestant not in only_if_named]
    peers = [{"linear": linear} if linear else {}]
    return [
        Entry(contestant, settings)
        for contestant in contestants
        if applies(contestant, workload)
        for settings in ((configs or [{}]) if contestant in OURS else peers)
    ]
