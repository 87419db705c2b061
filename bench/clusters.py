"""Plans large models on H100s from their config.json: with the layout free, and pinned to published runs."""

import dataclasses
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from bench.race.report import markdown_table

COMMAND = str(Path(__file__).resolve().parents[1] / "build/default/bin/pipewright")


def _llama(layers: int, width: int, inner: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": width // 128,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "max_position_embeddings": 8192,
    }


MODELS = {
    "Llama 3 8B": _llama(32, 4096, 14336),
    "Llama 3 70B": _llama(80, 8192, 28672),
    "Llama 3 405B": _llama(126, 16384, 53248),
    "GPT-2 1.56B": {"model_type": "gpt2", "n_layer": 48, "n_embd": 1600, "n_head": 25}
    | dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0),
}


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    ranks: int
    batch: int
    config: str = ""
    length: int = 8192
    published: str = ""


REPLICAS = "partitions=1,tensor_parallel_degree=1"
CASES = [
    Case("Llama 3 8B", 8, 128),
    Case("Llama 3 70B", 64, 128),
    Case("Llama 3 405B", 512, 512),
    Case("Llama 3 8B", 8, 16, f"{REPLICAS},sharded_data_parallel_degree=8,microbatches=1", published="torchtitan"),
    Case(
        "Llama 3 70B",
        256,
        512,
        "partitions=1,tensor_parallel_degree=8,sharded_data_parallel_degree=32,microbatches=1",
        published="torchtitan",
    ),
    Case(
        "Llama 3 8B",
        8,
        128,
        f"{REPLICAS},sharded_data_parallel_degree=8,microbatches=16",
        published="Megatron-Bridge",
    ),
    Case(
        "Llama 3 70B",
        64,
        128,
        "partitions=8,tensor_parallel_degree=4,virtual_stages=5,pipeline=interleaved,sharded_data_parallel_degree=1,"
        "shard_optimizer_state=true,microbatches=64",
        published="Megatron-Bridge",
    ),
    Case(
        "GPT-2 1.56B",
        8,
        1024,
        f"{REPLICAS},sharded_data_parallel_degree=1,shard_optimizer_state=true,microbatches=8",
        length=1024,
        published="llm.c",
    ),
]


def _row(case: Case) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODELS[case.model]))
        flags = {"model": folder, "sequence-length": case.length, "batch-size": case.batch, "hardware": "h100"}
        flags["config"] = f"bf16=true,static_mode=true,{case.config}"
        if case.published:
            flags["config"] = f"offload_optimizer=false,offload_activations=false,{flags['config']}"
        command = [COMMAND, "plan", "--json", f"-n={case.ranks}", *(f"--{key}={value}" for key, value in flags.items())]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            chosen = json.load(process.stdout)["chosen"]
            usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - start
    cells = [case.published or "-", case.model, str(case.ranks), f"{seconds:.0f}", f"{usage.ru_maxrss / 2**20:.2f}"]
    if "impossible" in chosen:
        return [*cells, "-", "-", "-", chosen["impossible"]]
    layout = f"{chosen['config']}; {chosen['pipeline']}, {chosen['recomputed_stages']} stages recomputed"
    speed = [f"{chosen['tokens_per_second']:.0f}", f"{chosen['share_of_peak']:.0%}"]
    return [*cells, *speed, f"{chosen['peak_bytes'] / 2**30:.1f}", layout]


def main() -> None:
    header = [
        "pinned to",
        "model",
        "GPUs",
        "planning, s",
        "planning, GiB",
        "tokens/s/GPU",
        "of peak",
        "GiB a GPU",
        "layout",
    ]
    print(markdown_table(header, [_row(case) for case in CASES]))


if __name__ == "__main__":
    main()
