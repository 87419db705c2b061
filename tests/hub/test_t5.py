"""A published T5, fine-tuned through the Python front."""

import json
import re
import sys

import pytest
import torch
import transformers

import pipewright as pw
from tests.jobs import ROOT, launchers, succeed

NAME = "google-t5/t5-small"


def sections():
    """The manual's sections, each with its heading as its summary."""
    pages = "\n".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))
    return [
        {"text": text[:300], "summary": title}
        for title, text in re.findall(r"^#+ (.*)\n\n(\w.*(?:\n.+)*)", pages, re.MULTILINE)
    ]


def test_it_follows_the_plain_loss_curve_and_generates_the_same_tokens():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    batches = []
    for step in range(10):
        rows = (sections() * 2)[4 * step : 4 * step + 4]
        batch = tokenizer(
            [row["text"] for row in rows],
            text_target=[row["summary"] for row in rows],
            padding=True,
            return_tensors="pt",
        )
        batches.append(dict(batch, labels=batch["labels"].masked_fill(batch["labels"] == 0, -100)))

    def fine_tune(spread):
        net = transformers.T5ForConditionalGeneration.from_pretrained(NAME)
        optimizer = torch.optim.AdamW(net.parameters(), 1e-4)
        model = pw.DistributedModel(pw.World.join(), net, microbatches=2) if spread else None
        losses = []
        for batch in batches:
            if spread:
                losses.append(model.train_step(batch, lambda part: net(**part).loss).loss)
                model.update(optimizer)
            else:
                loss = net(**batch).loss
                loss.backward()
                losses.append(loss.item())
                optimizer.step()
                optimizer.zero_grad()

        def generate():
            return net.generate(batches[0]["input_ids"], attention_mask=batches[0]["attention_mask"], max_new_tokens=30)

        return losses, (model.run(generate) if spread else generate()).tolist()

    expected_losses, expected_tokens = fine_tune(False)
    for losses, tokens in pw.launch(lambda: fine_tune(True), 2):
        print(f"largest error of a loss: {max(abs(a - b) for a, b in zip(losses, expected_losses, strict=True)):.1e}")
        assert losses == pytest.approx(expected_losses, abs=1e-3)
        assert tokens == expected_tokens


def test_the_example_trains_resumes_and_leaves_a_model(tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text("\n".join(map(json.dumps, sections()[:6])))
    command = (
        *launchers(2)["pipewright"],
        sys.executable,
        ROOT / "examples/summarize.py",
        data,
        data,
        "--batch-size=4",
        f"--output={tmp_path}",
    )
    first, second = (succeed(*command, f"--steps={steps}", seconds=900).out for steps in (2, 6))
    assert second.startswith("step 3:")
    before, after = (float(re.search(r"held-out loss (\S+)", out)[1]) for out in (first, second))
    assert after < before
    assert not transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, output_loading_info=True)[1]["missing_keys"]
