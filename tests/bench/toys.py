"""The race's models at sizes that train in milliseconds, and without dropout."""

from bench.race.contestant import ROOT
from bench.race.workload import Workload

PROGRAMS = ROOT / "build/default/bin"
OPTIONS = {
    "gpt2": {"vocabulary": 50, "sequence": 6, "width": 16, "layers": 3, "heads": 2, "dropout": 0.0},
    "encoder_decoder": {"vocabulary": 50, "sequence": 6, "width": 16, "layers": 2, "heads": 2, "dropout": 0.0},
    "unet": {"channels": 3, "classes": 4, "side": 10, "width": 4, "depth": 2},
    "lstm": {"vocabulary": 50, "sequence": 6, "width": 16, "layers": 4, "dropout": 0.0},
}
TOYS = {
    model: Workload(model, batch=8, steps_per_turn=2, options=options, learning_rate=1e-2)
    for model, options in OPTIONS.items()
}

LAYERS = {"width": 16, "feed_forward": 24, "layers": 2, "heads": 4}
TEXT = LAYERS | {"vocabulary": 50, "sequence": 16}
TRANSFORMERS_OPTIONS = {
    "llama": TEXT | {"key_heads": 2},
    "llama_chat": TEXT | {"key_heads": 2},
    "lora": TEXT | {"key_heads": 2, "rank": 2},
    "bert": TEXT | {"dropout": 0.0},
    "t5": TEXT | {"target": 5, "layers": 1, "dropout": 0.0},
    "vit": LAYERS | {"side": 8, "patch": 4, "classes": 5},
}
TRANSFORMERS_TOYS = {
    model: Workload(model, batch=8, steps_per_turn=2, options=options, learning_rate=1e-2)
    for model, options in TRANSFORMERS_OPTIONS.items()
}
