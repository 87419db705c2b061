"""Traces a `transformers` language model from its config.json alone. `pipewright plan --model` runs this."""

import argparse
import sys
from typing import Any

import torch

import pipewright as pw
from pipewright._config import settings_of


def _model_class(config: Any) -> Any:
    import transformers

    causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    masked = transformers.MODEL_FOR_MASKED_LM_MAPPING
    tables = (transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, causal, masked)
    classes = [table[type(config)] for table in tables if type(config) in table]
    if not classes:
        raise pw.Error(f"a {config.model_type} model does not train on tokens alone. Trace its step with pw.trace.")
    return next((kind for kind in classes if kind.__name__ in (config.architectures or ())), classes[0])


def trace_model(name: str, sequence_length: int, batch_size: int, config: pw.Config, ranks: int) -> pw.Trace:
    import transformers

    described = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    described.use_cache = False
    # Weights that are published in 16 bits are trained in mixed precision, unless the config says how.
    if not settings_of(config).keys() & {"bf16", "fp16"}:
        precision = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(described.dtype)
        config = config if precision is None else pw.Config(config).set(precision, True)
    with torch.device("meta"):
        net = _model_class(described)._from_config(described, dtype=torch.float32).train()

    # The last id is no model's padding, whose rows could be skipped.
    last_id = net.get_input_embeddings().num_embeddings - 1
    ids = torch.full((1, sequence_length), last_id).expand(batch_size, -1)
    return pw.trace(net, ids, lambda rows: net(input_ids=rows, labels=rows).loss, config, ranks=ranks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--config", "--output"):
        parser.add_argument(flag, required=True)
    for flag in ("--sequence-length", "--batch-size", "--ranks"):
        parser.add_argument(flag, type=int, required=True)
    args = parser.parse_args()
    try:
        trace = trace_model(args.model, args.sequence_length, args.batch_size, pw.Config(args.config), args.ranks)
        trace.save(args.output)
    except Exception as error:  # transformers refuses a config.json in many ways, and none needs a traceback
        sys.exit(f"pipewright: {error}")
