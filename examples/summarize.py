"""Fine-tunes a summarisation model from the Hugging Face hub.

    pipewright launch -n 2 -- python examples/summarize.py train.jsonl held_out.jsonl

Each line of a file is {"text": ..., "summary": ...}. Run it again, and it resumes.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import torch
import transformers

import pipewright as pw

Rows = list[dict[str, str]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("held_out", type=Path)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--config", default="microbatches=4,bf16=true,stop_on_signal=true")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("summarizer"))
    return parser.parse_args()


def read_rows(file: Path) -> Rows:
    return [json.loads(line) for line in file.read_text(encoding="utf-8-sig").split("\n") if line.strip()]


def main() -> None:
    args = parse_arguments()
    train, held_out = read_rows(args.train), read_rows(args.held_out)
    world = pw.World.join()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    net = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.model).train()
    optimizer = torch.optim.AdamW(net.parameters(), 3e-4)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
    model = pw.DistributedModel(world, net, args.config)

    def say(text: str) -> None:
        if world.rank() == 0:
            print(text, flush=True)

    def encode(rows: Rows) -> Any:
        texts, summaries = ["summarize: " + row["text"] for row in rows], [row["summary"] for row in rows]
        batch = tokenizer(
            texts, text_target=summaries, padding=True, truncation=True, max_length=512, return_tensors="pt"
        )
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        return batch

    def own_part(rows: Rows) -> Any:
        return pw.slice_batch(encode(rows), model.replica_slice())

    def loss(batch: Any) -> Any:
        return net(**batch).loss

    if resumed := model.resume(args.output, optimizer):
        scheduler.load_state_dict(json.loads(resumed.user_data[0]))
    while (step := scheduler.last_epoch) < args.steps:
        draw = random.Random(step)
        for left in reversed(range(args.accumulate)):
            result = model.train_step(own_part(draw.choices(train, k=args.batch_size)), loss, accumulate=left > 0)
        model.clip_grad_norm(1.0)
        model.update(optimizer)
        scheduler.step()
        say(f"step {step + 1}: loss {result.loss:.3f}")
        if (step + 1) % 50 == 0 or step + 1 == args.steps or result.stop_requested:
            model.save_checkpoint(args.output, optimizer, user_data=json.dumps(scheduler.state_dict()))
        if result.stop_requested:
            return

    net.eval()
    starts = range(0, len(held_out), args.batch_size)
    results = [model.eval_step(own_part(held_out[start : start + args.batch_size]), loss) for start in starts]
    say(f"held-out loss {sum(r.loss * r.weight for r in results) / sum(r.weight for r in results):.3f}")

    sample = encode(held_out[:2])
    tokens = model.run(lambda: net.generate(sample.input_ids, attention_mask=sample.attention_mask, max_new_tokens=40))
    say("\n".join(tokenizer.batch_decode(tokens, skip_special_tokens=True)))

    model.save_weights(args.output / "model.safetensors")
    if world.rank() == 0:
        net.config.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
