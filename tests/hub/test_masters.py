"""A published model that comes in bf16, fine-tuned at a rate that bf16 weights cannot follow."""

import pytest
import torch
import transformers

import pipewright as pw
from tests.jobs import ROOT

NAME = "HuggingFaceTB/SmolLM2-135M"
STEPS = 20


def test_its_loss_falls_as_with_fp32_weights_under_autocast():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer((ROOT / "CONTRIBUTING.md").read_text(), return_tensors="pt").input_ids[0, :48].view(2, -1)

    net = transformers.AutoModelForCausalLM.from_pretrained(NAME).train()
    assert net.dtype == torch.bfloat16
    optimizer = torch.optim.AdamW(net.parameters(), 1e-5)
    model = pw.DistributedModel(pw.World.join(), net, bf16=True, microbatches=2)
    ours = []
    for _ in range(STEPS):
        ours.append(model.train_step(ids, lambda part: net(part, labels=part).loss).loss)
        model.update(optimizer)

    plain = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-5)
    theirs = []
    for _ in range(STEPS):
        with torch.autocast("cpu", torch.bfloat16):
            loss = plain(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        theirs.append(loss.item())

    print(f"The loss goes from {ours[0]:.4f} to {ours[-1]:.4f}, and from {theirs[0]:.4f} to {theirs[-1]:.4f} in fp32.")
    assert ours[0] - ours[-1] == pytest.approx(theirs[0] - theirs[-1], rel=0.05)
