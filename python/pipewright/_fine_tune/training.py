"""One rank of a fine-tuning job."""

import argparse
import itertools
import json
import math
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

import pipewright as pw
from pipewright import _C
from pipewright._config import config_from, settings_of
from pipewright._fine_tune import data
from pipewright._hub.reading import folder_of
from pipewright._world import on_rank_0

_MICROBATCHES_PER_PARTITION = 4
_SECONDS_BETWEEN_LINES = 5
_PROMPT_TOKENS, _SAMPLE_TOKENS = 16, 48


def _say(line: object) -> None:
    if pw.World.join().rank() == 0:
        print(str(line).encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding), flush=True)


def _is_causal(described: Any) -> bool:
    is_encoder = type(described) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    is_decoder = getattr(described, "is_decoder", False) or not is_encoder
    return (
        type(described) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and is_decoder and not described.is_encoder_decoder
    )


def find_model(name: str) -> Path:
    """Returns the folder of a causal model that has weights, and downloads that if need be."""
    try:
        described = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        folder = folder_of(name) if _is_causal(described) else None
    except Exception as error:  # the hub and transformers refuse a name in many ways, and none needs a traceback
        cause = str(error).strip().partition("\n")[0]
        raise pw.Error(f"--model {name} is no folder or hub name of a model that transformers knows: {cause}") from None
    if folder is None:
        raise pw.Error(f"{name} is a {described.model_type} model, and not a causal one. Use pipewright.transformers.")
    _C.open_weights(folder)
    return folder


def _build(args: argparse.Namespace, folder: Path, *, on_gpu: bool) -> Any:
    """The model is on the meta device, so that each rank reads only its own weights. Few CPUs are fast in 16 bits."""
    described = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    described.name_or_path = args.model
    most = getattr(described.get_text_config(), "max_position_embeddings", None)
    if most and most < args.sequence_length:
        raise pw.Error(f"{args.model} takes up to {most} tokens. Lower --sequence-length from {args.sequence_length}.")
    dtype = described.dtype if on_gpu and described.dtype else torch.float32
    with torch.device("meta"):
        net = transformers.AutoModelForCausalLM.from_config(described, dtype=dtype, trust_remote_code=False)
    if (folder / "generation_config.json").exists():
        net.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    if args.lora is None:
        return net
    import peft

    lora = peft.LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(net, lora)


def _complete(config: pw.Config, args: argparse.Namespace, dtype: torch.dtype) -> pw.Config:
    ranks, chosen = pw.World.join().size(), settings_of(config)
    resolved = settings_of(config, resolved_for_ranks=ranks)
    partitions = int(resolved["partitions"])
    rows = max(args.batch_size * partitions * int(resolved["tensor_parallel_degree"]) // ranks, 1)
    is_cut = partitions > 1 and chosen.get("layout") != "auto"
    defaults = {
        "microbatches": min(rows, _MICROBATCHES_PER_PARTITION * partitions) if is_cut else None,
        "seed": args.seed,
        "stop_on_signal": args.checkpoint_dir is not None,
    }
    if not chosen.keys() & {"bf16", "fp16"}:
        defaults |= {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    return pw.Config(config, **{name: value for name, value in defaults.items() if name not in chosen})


def _rate(args: argparse.Namespace, step: int) -> float:
    """It rises to its peak, and then falls along a cosine to a tenth of that."""
    peak: float = (2e-4 if args.lora else 5e-5) if args.learning_rate is None else args.learning_rate
    warmup: int = args.steps // 20 if args.warmup_steps is None else args.warmup_steps
    if step < warmup:
        return peak * (step + 1) / warmup
    return peak * (0.55 + 0.45 * math.cos(math.pi * (step - warmup) / max(args.steps - warmup - 1, 1)))


class _Job:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args = args
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise pw.Error(f"{args.model} has no tokenizer that loads: {error}") from None
        if self.tokenizer.vocab_size <= len(self.tokenizer.all_special_ids):
            raise pw.Error(f"{args.model} has no tokenizer. Save that of its base model into the folder.")
        self.rows, summary = data.tokenize(args.data, self.tokenizer, args.sequence_length)
        self.held_out = data.tokenize(args.eval_data, self.tokenizer, args.sequence_length)[0] if args.eval_data else []
        _say(summary)

        torch.manual_seed(args.seed)
        config = config_from(args.config)
        self.net = _build(args, folder, on_gpu=_C.has_gpu() and settings_of(config).get("device") != "cpu")
        self.model = pw.DistributedModel(pw.World.join(), self.net, _complete(config, args, self.net.dtype))
        report = self.model.load_weights(folder, strict=False)
        if report.missing:
            raise pw.Error(f"{args.model} lacks the weights {report.missing[:3]}. Name a whole language model.")
        trainable = [parameter for parameter in self.net.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(trainable, betas=(0.9, 0.95), weight_decay=0.01)

    def loss(self, batch: dict[str, torch.Tensor]) -> Any:
        return self.net(**batch, use_cache=False).loss

    def own_part(self, rows: list[data.Row]) -> dict[str, torch.Tensor] | None:
        own = self.model.replica_slice().rows(rows)
        return data.collate(own) if own else None

    def resume(self) -> int:
        """Returns the steps that are done."""
        resumed = self.model.resume(self.args.checkpoint_dir, self.optimizer) if self.args.checkpoint_dir else None
        if resumed is None:
            return 0
        saved = json.loads(resumed.user_data[0])
        if saved["model"] != self.args.model:
            raise pw.Error(f"{self.args.checkpoint_dir} is of --model {saved['model']}. Name another --checkpoint-dir.")
        _say(f"resumed after step {saved['step']}")
        return int(saved["step"])

    def save_checkpoint(self, step: int) -> None:
        self.model.save_checkpoint(
            self.args.checkpoint_dir,
            self.optimizer,
            user_data=json.dumps({"model": self.args.model, "step": step}),
            background=self.args.checkpoint_in_background,
            frozen=self.args.lora is None,
        )

    def evaluate(self) -> float:
        self.net.eval()
        size = self.args.batch_size
        batches = (self.own_part(self.held_out[i : i + size]) for i in range(0, len(self.held_out), size))
        results = [self.model.eval_step(batch, self.loss) for batch in batches]
        return sum(one.loss * one.weight for one in results) / sum(one.weight for one in results)

    def step(self, number: int, batches: list[list[data.Row]]) -> tuple[float, bool]:
        """Returns the loss, and whether a signal has asked the job to stop."""
        self.net.train()
        results = [
            self.model.train_step(self.own_part(rows), self.loss, accumulate=i + 1 < len(batches))
            for i, rows in enumerate(batches)
        ]
        self.model.clip_grad_norm(1.0)
        self.optimizer.param_groups[0]["lr"] = _rate(self.args, number)
        self.model.update(self.optimizer)
        loss = sum(one.loss * one.weight for one in results) / sum(one.weight for one in results)
        return loss, results[-1].stop_requested

    def train(self) -> bool:
        """Returns whether all steps are done."""
        args, first = self.args, self.resume()
        rows = itertools.islice(data.shuffled(self.rows, args.seed), first * args.accumulate * args.batch_size, None)
        longest = sorted(self.rows, key=lambda row: len(row.ids))[-1:] * args.batch_size
        if first == 0:
            self.net.train()
            self.model.prepare(self.own_part(longest), self.loss, self.optimizer)
            _say(self.model.plan())
        losses, tokens, shown = [], 0, time.monotonic()
        for step in range(first + 1, args.steps + 1):
            batches = [list(itertools.islice(rows, args.batch_size)) for _ in range(args.accumulate)]
            loss, must_stop = self.step(step - 1, batches)
            losses.append(loss)
            tokens += sum(len(row.ids) for batch in batches for row in batch)
            if step in (first + 1, args.steps) or time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
                _say(f"step {step}/{args.steps}  loss {loss:.4f}  {tokens / (time.monotonic() - shown):.0f} tokens/s")
                tokens, shown = 0, time.monotonic()
            if args.checkpoint_dir and (must_stop or step == args.steps or step % args.checkpoint_every == 0):
                self.save_checkpoint(step)
            if must_stop and step < args.steps:
                self.model.wait_for_checkpoint()
                _say(f"stopped after step {step}")
                return False
            if self.held_out and (step == args.steps or step % args.eval_every == 0):
                _say(f"step {step}: held-out loss {self.evaluate():.4f}")
        if losses:
            _say(f"first loss {losses[0]:.4f}, last loss {losses[-1]:.4f}")
        self.model.wait_for_checkpoint()
        return True

    def save(self) -> None:
        self.model.save_pretrained(self.args.output, merge=self.args.merge)
        on_rank_0(lambda: self.tokenizer.save_pretrained(self.args.output))
        _say(f"saved the {'adapter' if self.args.lora and not self.args.merge else 'model'} in {self.args.output}")

    def sample(self) -> str:
        first = self.rows[0]
        prompt = first.ids[None, : first.first_label or min(_PROMPT_TOKENS, len(first.ids) // 2)].long()
        if self.args.prompt:
            prompt = self.tokenizer(self.args.prompt, return_tensors="pt").input_ids
        most = getattr(self.net.config.get_text_config(), "max_position_embeddings", None) or math.inf
        prompt = prompt[:, -int(min(prompt.size(1), most - 1)) :]
        options = {"max_new_tokens": min(_SAMPLE_TOKENS, most - prompt.size(1)), "do_sample": False, "pad_token_id": 0}
        self.net.eval()
        tokens = self.model.run(
            lambda: self.net.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **options)
        )
        text: str = self.tokenizer.decode(tokens[0])
        return "".join(one if one.isprintable() or one in "\n\t" else repr(one)[1:-1] for one in text)


def fine_tune(args: argparse.Namespace, folder: Path) -> None:
    warnings.filterwarnings("ignore", "Pipewright: the adapter .* starts as a new one")
    job = _Job(args, folder)
    if not job.train():
        return
    if args.output:
        job.save()
    _say(f"sample:\n{job.sample()}")
