"""`pipewright train --weights`, on folders that transformers wrote."""

import re

import numpy
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.jobs import PIPEWRIGHT, run, succeed

TRAIN = (PIPEWRIGHT, "train", "--steps=1", "--batch-size=1", "--sequence-length=8")


@pytest.fixture
def net(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 300, "n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 1.0}
    rates = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))
    net.save_pretrained(tmp_path)
    return net


def test_the_tied_weight_may_be_stored_under_either_name_but_has_one_value(net, tmp_path):
    ids = torch.arange(290, 299)[None]
    numpy.save(tmp_path / "ids.npy", ids.numpy())
    command = (*TRAIN, "--weights", tmp_path, "--data", tmp_path / "ids.npy")
    others = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tied = others.pop("transformer.wte.weight")
    for names in (["lm_head.weight"], ["lm_head.weight", "transformer.wte.weight"]):
        save_file(others | {name: tied.clone() for name in names}, tmp_path / "model.safetensors")
        loss = float(re.search(r"first loss ([\d.]+)", succeed(*command).out)[1])
        assert loss == pytest.approx(net(ids, labels=ids).loss.item(), abs=1e-3)
    save_file(others | {"lm_head.weight": tied + 1, "transformer.wte.weight": tied}, tmp_path / "model.safetensors")
    assert "has different weights for" in run(*command).last_words


@pytest.mark.usefixtures("net")
def test_text_is_refused_unless_the_weights_have_learnt_bytes(tmp_path):
    text = tmp_path / "book.txt"
    text.write_text("A pipeline is as fast as its slowest stage.")
    refused = run(*TRAIN, "--weights", tmp_path, "--data", text)
    assert refused.status == 1
    assert re.fullmatch(r"pipewright: cannot train on \S+book.txt: .* Tokenize it first.*\n", refused.err)

    succeed(*TRAIN, "--weights", tmp_path, "--data", text, "--dtype=uint8", "--output", tmp_path / "bytes")
    succeed(*TRAIN, "--weights", tmp_path / "bytes", "--data", text)
